"""One child that was started early. The hook's `standby` is the other side."""

import array
import errno
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO

import msgspec
import trio

from trio_replica import Child

from ..job import Job
from ..starting import open_cold
from .command import STANDBY_VARIABLE

_ANSWER_SECONDS = 3  # It listens between any two modules. A slower one is stopped or stuck.
_START_SECONDS = 60
_LINE_BYTES = 1024 * 1024
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Plan(msgspec.Struct, kw_only=True):
    argv: list[str]
    environ: dict[str, str]
    imports: str  # The file in which running children note their imports.
    preload: list[str]
    left_out: list[str]
    volatile: list[str]  # Variables that it does not have yet.


class Importing(msgspec.Struct, tag=True):
    module: str  # It is empty between two.


class Ready(msgspec.Struct, tag=True):
    """It has caught up with the running child. That may happen more than once."""

    modules: list[str]
    memory: int | None


class SteppedAside(msgspec.Struct, tag=True):
    module: str  # The one to leave out from now on, if one is to blame.
    reason: str


class Taken(msgspec.Struct, tag=True):
    """It has heard that its turn has come."""


class Started(msgspec.Struct, tag=True):
    """It is running the script, and will say no more."""


News = Importing | Ready | SteppedAside | Taken | Started


class Standby:
    def __init__(self, process: Child, connection: trio.socket.SocketType) -> None:
        self.process = process
        self.released = trio.Event()  # Whoever took it over has done with it.
        self._connection = connection
        self._is_taken = False
        self._answered = trio.Event()  # Or it never will.

    async def news(self) -> AsyncIterator[News]:
        """All that it says, until it has started or exited."""
        unread = b""
        with suppress(OSError, msgspec.DecodeError):
            while len(unread) < _LINE_BYTES and (data := await self._connection.recv(65536)):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    news = msgspec.json.decode(line, type=News)
                    if isinstance(news, Taken):
                        self._is_taken = True
                    if isinstance(news, Taken | SteppedAside):
                        self._answered.set()
                    yield news
        self._answered.set()

    async def give_its_turn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        stdout: BinaryIO | None,
        stderr: BinaryIO | None,
    ) -> bool:
        """Return whether it has become the child. Somebody must be reading `news`."""
        streams = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
        with trio.move_on_after(_ANSWER_SECONDS), suppress(OSError):
            await _send(self._connection, {"argv": argv, "environ": environ}, streams)
            await self._answered.wait()
        return self._is_taken

    async def was_killed(self) -> bool:
        """For one that has gone: whether that came from outside, as when memory runs out."""
        with trio.move_on_after(_ANSWER_SECONDS):
            return (code := await self.process.wait()) < 0 and -code not in _CRASHES
        return False

    @asynccontextmanager
    async def taken_over(self) -> AsyncIterator[None]:
        """Leaving this block ends the process, as leaving that of `open_child` would."""
        try:
            yield
        finally:
            try:
                with trio.CancelScope(shield=True):
                    await self.process.stop(grace=0)
            finally:
                self.released.set()


@asynccontextmanager
async def open_standby(job: Job, local_rank: int, plan: Plan) -> AsyncIterator[Standby]:
    ours, theirs = trio.socket.socketpair()
    with ours, theirs:
        environ = plan.environ | {STANDBY_VARIABLE: str(theirs.fileno())}
        # Nothing is written to these. They only make Python set its streams up as for pipes.
        pipes = subprocess.PIPE, subprocess.PIPE
        async with open_cold(
            job, local_rank, plan.argv, environ, *pipes, (theirs.fileno(),)
        ) as process:
            theirs.close()
            with trio.move_on_after(_START_SECONDS) as sending:
                await _send(ours, msgspec.to_builtins(plan))
            if sending.cancelled_caught:
                raise TimeoutError(errno.ETIMEDOUT, "it does not answer")
            yield Standby(process, ours)


async def _send(
    connection: trio.socket.SocketType, message: object, descriptors: Sequence[int] = ()
) -> None:
    import json  # Unlike msgspec, it can carry a variable that is not UTF-8.

    line = json.dumps(message).encode() + b"\n"
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    sent = await connection.sendmsg([line], rights if descriptors else [])
    while sent < len(line):
        sent += await connection.send(line[sent:])
