"""Keeping a standby for each of a node's children, and starting a child from it.

A standby is the next attempt's child, started early with the same command. The hook holds it before
Python opens the script, and it imports what is safe meanwhile. Every judgement of what is safe is
made in there. This side only starts standbys, gives them their turn, and logs what they say. It
also gives them up if memory runs short.

Forking every child from one warm parent would take less memory. But a fork loses the threads that
an import started, repeats its random state, and is no child of its own guardian. A standby is an
ordinary process from an ordinary `open_child`, so none of that needs mending.
"""

import array
import logging
import os
import re
import socket
import subprocess
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    suppress,
)
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
import trio

from trio_replica import Child, ChildStuck, open_child, printable

from ..command import is_python, with_its_interpreter
from .room import measure_room

logger = logging.getLogger("trio_replica.run")

# The arguments are the local rank, argv, the environment, stdout, stderr and descriptors to pass.
# Leaving the block must kill the process at once.
OpenCold = Callable[
    [int, list[str], dict[str, str], BinaryIO | int | None, BinaryIO | int | None, tuple[int, ...]],
    AbstractAsyncContextManager[Child],
]

_STANDBY_VARIABLE = "TRIO_REPLICA_STANDBY"
_NOTES_VARIABLE = "TRIO_REPLICA_IMPORTS_FILE"
_HEAD_START_SECONDS = 1  # A child has this long before its standby competes with it for the CPU.
# Where RANK 0 hosts PyTorch's store, a rank that dials before it listens sleeps for half a second.
_RANK_0_LEAD_SECONDS = 0.05
_ANSWER_SECONDS = 3  # A standby listens between any two modules. A slower one is stopped or stuck.
_START_SECONDS = 60
_PROBE_SECONDS = 10
_LINE_BYTES = 1024 * 1024
_OWN_SITECUSTOMIZE = 3  # The probe's exit code for that.


@asynccontextmanager
async def open_warm_starts(
    *,
    command: list[str],
    environs: Sequence[dict[str, str]],
    open_cold: OpenCold,
    volatile: Collection[str],
    unknown_before_assembly: Collection[str],
    preload: Sequence[str],
    re_forms: bool,
    folder: Path,
) -> AsyncIterator[list["WarmStart"]]:
    """Yield a `WarmStart` for each local rank. The block must outlast every child that they start.

    If no child of this job can start warm, the reason is logged and the list is empty.

    `command` and `environs`, one for each local rank, are what is known of the children before
    assembly, with the hook on their PYTHONPATH. `volatile` names the variables that are new in each
    attempt, and `unknown_before_assembly` those others that only an assembly settles. No module
    that reads one is imported early. `folder` must be private, and the caller removes it.
    """
    reason: str | None = "--warm speeds up restarts, and this job has none; add --max-restarts N"
    if re_forms or preload:
        reason = await _why_not_warm(command, environs[0])
    if reason:
        logger.warning(printable(f"starting cold: {reason}"))
        yield []
        return

    async with trio.open_nursery() as nursery:
        pythonpath = environs[0].get("PYTHONPATH")
        node = _Node(nursery, open_cold, volatile, preload, re_forms, folder, pythonpath)
        for local_rank in range(len(environs)):
            node.starts.append(WarmStart(node, local_rank))
        if preload:
            async with trio.open_nursery() as starting:
                for start, environ in zip(node.starts, environs, strict=True):
                    starting.start_soon(start.preload, command, environ, unknown_before_assembly)
        yield node.starts
        nursery.cancel_scope.cancel()


# What a standby is told, and what it says


class _Plan(msgspec.Struct):
    argv: list[str]
    environ: dict[str, str]
    volatile: list[str]  # The variables that it does not have yet.
    preload: list[str]
    notes: str  # The file in which the running child notes its imports.
    left_out: str  # The file in which standbys and children name what must not come early.


class Ready(msgspec.Struct, tag=True):
    """It has caught up with the running child. That may happen more than once."""

    modules: list[str]
    memory: int


class SteppedAside(msgspec.Struct, tag=True):
    module: str  # The one that is left out from now on, if one is to blame.
    reason: str


class Taken(msgspec.Struct, tag=True):
    """It has heard that its turn has come, and will be the child, warm or cold."""


class Started(msgspec.Struct, tag=True):
    """It is running the script, and will say no more."""


News = Ready | SteppedAside | Taken | Started


@dataclass
class _Node:
    """What a node's local ranks share. They speak with one voice in the log."""

    nursery: trio.Nursery
    open_cold: OpenCold
    volatile: Collection[str]
    preload: Sequence[str]
    re_forms: bool
    folder: Path
    pythonpath: str | None  # With this one, the command is known to stop in the hook.
    starts: list["WarmStart"] = field(default_factory=list)
    is_short_of_memory: bool = False  # Once it has been, it keeps no more standbys.
    _is_watching_memory: bool = False
    _said: set[tuple[str, int]] = field(default_factory=set)

    def warn_once(self, text: str, attempt: int = 0) -> None:
        if (text, attempt) not in self._said:
            self._said.add((text, attempt))
            logger.warning(printable(text))

    def announce(self, attempt: int) -> None:
        """Log when all the standbys have caught up, and again if they import more."""
        readies = [start.ready for start in self.starts if start.ready]
        if len(readies) < len(self.starts):
            return
        modules = readies[0].modules
        for ready in readies:
            modules = [name for name in modules if name in ready.modules]
        text = f"the next start is warm: {', '.join(modules)} imported"
        if modules and (text, attempt) not in self._said:
            self._said.add((text, attempt))
            memory = sum(ready.memory for ready in readies)
            extra = {"warm": modules, "warm_bytes": memory}
            logger.info(printable(f"{text}, in {memory / 2**20:.0f} MiB"), extra=extra)

    def has_room_for_standbys(self) -> bool:
        """For those of all the local ranks, since a restart is as slow as its slowest child."""
        room = measure_room(len(self.starts))
        if room is not None:
            yet_to_start = [start for start in self.starts if not start.has_a_standby]
            self._give_up_if(room.shortage(len(yet_to_start)))
        return not self.is_short_of_memory

    def watch_memory(self) -> None:
        """Call this for each new standby. One task watches, for as long as there is any."""
        if not self._is_watching_memory:
            self._is_watching_memory = True
            self.nursery.start_soon(self._watch_memory)

    async def _watch_memory(self) -> None:
        while any(start.has_a_standby for start in self.starts):
            room = measure_room(len(self.starts))
            if room is None:
                break
            self._give_up_if(room.shortage())
            await trio.sleep(room.seconds_until_the_next_look())
        self._is_watching_memory = False

    def _give_up_if(self, shortage: str | None) -> None:
        """This is for good. The next attempt would grow as this one did, and perhaps faster."""
        if shortage is None or self.is_short_of_memory:
            return
        self.is_short_of_memory = True
        for start in self.starts:
            start.give_up_the_standby()
        logger.warning(
            f"starting cold: {shortage}. This node keeps no standby from now on; for warm starts, "
            "give it more memory"
        )


class WarmStart:
    """Starts the children of one local rank, across the attempts."""

    def __init__(self, node: _Node, local_rank: int) -> None:
        self.ready: Ready | None = None  # The last word of the standby that is waiting.
        self._node = node
        self._local_rank = local_rank
        self._attempts = 0
        self._standby: Standby | None = None
        self._is_expected = False  # Whether the log has yet to explain a lack of a standby.
        self._preparing = trio.CancelScope()
        self._left_out: set[str] = set()

    @property
    def has_a_standby(self) -> bool:
        """One whose turn has come is a child, and does not count."""
        return self._standby is not None

    def give_up_the_standby(self) -> None:
        # Without a standby, `_preparing` may hold the block of the running child.
        if self.has_a_standby:
            self._standby, self.ready = None, None
            self._preparing.cancel()

    @asynccontextmanager
    async def open_child(
        self,
        argv: list[str],
        environ: dict[str, str],
        stdout: BinaryIO | None,
        stderr: BinaryIO | None,
    ) -> AsyncIterator[Child]:
        """As `open_cold`, but from the standby if that is fit."""
        node = self._node
        standby, self._standby, self.ready = self._standby, None, None
        self._attempts += 1
        # Each child has notes of its own, so that a standby learns from the latest alone.
        notes = self._make_file(f"imports-{self._local_rank}-{self._attempts}")
        childs_environ = environ | {_NOTES_VARIABLE: notes}
        async with AsyncExitStack() as stack:
            process = None
            if standby:
                await stack.enter_async_context(standby.taken_over())
                is_listening = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
                if environ.get("RANK") != "0" and not is_listening:
                    await trio.sleep(_RANK_0_LEAD_SECONDS)
                if await standby.give_its_turn(argv, childs_environ, stdout, stderr):
                    process = standby.process
                else:
                    self._say_cold("the process that was standing by has gone, or does not answer")
                    with suppress(ChildStuck):  # It has run none of the job, so it holds nothing.
                        await stack.aclose()
            else:
                self._preparing.cancel()
                if self._is_expected and not node.is_short_of_memory:
                    self._say_cold("no process was standing by yet")
            if process is None:
                cold = node.open_cold(self._local_rank, argv, childs_environ, stdout, stderr, ())
                process = await stack.enter_async_context(cold)
            if node.re_forms and environ.get("PYTHONPATH") == node.pythonpath:
                plan = self._plan(argv, environ, node.volatile, notes)
                node.nursery.start_soon(self._prepare, plan, _HEAD_START_SECONDS, self._new_scope())
            yield process

    async def preload(
        self, command: list[str], environ: dict[str, str], unknown: Collection[str]
    ) -> None:
        """Return once there is a standby for the first attempt, or there can be none."""
        plan = self._plan(command, environ, [*self._node.volatile, *unknown], os.devnull)
        await self._node.nursery.start(self._prepare, plan, 0, self._new_scope())

    def _plan(
        self, argv: list[str], environ: dict[str, str], volatile: Collection[str], notes: str
    ) -> _Plan:
        return _Plan(
            argv=argv,
            environ={name: value for name, value in environ.items() if name not in volatile},
            volatile=list(volatile),
            preload=list(self._node.preload),
            notes=notes,
            left_out=self._make_file(f"left-out-{self._local_rank}"),
        )

    def _make_file(self, name: str) -> str:
        path = self._node.folder.absolute() / name  # A script may change directory.
        with suppress(OSError):  # Then the standby fails to open it, and the start is cold.
            path.touch()
        return str(path)

    def _new_scope(self) -> trio.CancelScope:
        self._is_expected = True
        self._preparing = trio.CancelScope()
        return self._preparing

    async def _prepare(
        self,
        plan: _Plan,
        delay: float,
        scope: trio.CancelScope,
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Hold a standby's block open, for as long as it waits and then as it is the child."""
        # If a standby is stuck after it has been a child, its attempt has said so.
        with scope, suppress(ChildStuck):
            await trio.sleep(delay)
            try_again = True
            while try_again and self._node.has_room_for_standbys():
                left_out = self._left_out.copy()  # It is sure to know of these.
                async with AsyncExitStack() as stack:
                    try:
                        opening = _open_standby(self._node.open_cold, self._local_rank, plan)
                        standby = await stack.enter_async_context(opening)
                    except OSError as error:
                        self._say_cold(f"no process could be started to stand by: {error}")
                        return
                    finally:
                        task_status.started()
                        task_status = trio.TASK_STATUS_IGNORED
                    if self._node.is_short_of_memory:  # That was found while this one started.
                        return
                    self._standby = standby
                    self._node.watch_memory()
                    try_again = await self._follow(standby, left_out)
                    if self._standby is not standby:
                        await standby.released.wait()
                        return
                    self._standby, self.ready = None, None
            task_status.started()  # There may have been no room for even one.

    async def _follow(self, standby: "Standby", left_out: set[str]) -> bool:
        """Return, when it has no more to say, whether another standby could do better."""
        async with aclosing(standby.news()) as all_news:
            async for news in all_news:
                match news:
                    case Ready() if standby is self._standby:
                        self.ready = news
                        self._node.announce(self._attempts)
                    case SteppedAside(module="", reason=reason):
                        self._say_cold(reason)
                        return False
                    case SteppedAside(module, reason):
                        self._node.warn_once(f"--warm leaves out {module}: {reason}")
                        self._left_out.add(module)
                        return module not in left_out
                    case Started():
                        return False
        if standby is self._standby:
            self._say_cold("the process that was standing by has died")
        return False

    def _say_cold(self, reason: str) -> None:
        if self._standby is not None:
            self._is_expected = False
        self._node.warn_once(f"starting cold: {reason}", self._attempts)


class Standby:
    """One child that was started early. The hook's `standby` is the other side."""

    def __init__(self, process: Child, connection: trio.socket.SocketType) -> None:
        self.process = process
        self.released = trio.Event()  # Whoever took it over has done with it.
        self._connection = connection
        self._is_taken = False
        self._answered = trio.Event()  # Or it never will.

    async def news(self) -> AsyncGenerator[News, None]:
        """All that it says, until it has started or exited."""
        unread = b""
        with suppress(OSError, msgspec.DecodeError):
            while len(unread) < _LINE_BYTES:
                data = await self._connection.recv(65536)
                if not data:
                    break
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
        argv: list[str],
        environ: dict[str, str],
        stdout: BinaryIO | None,
        stderr: BinaryIO | None,
    ) -> bool:
        """Return whether it has become the child. Somebody must be reading `news`."""
        streams = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
        with trio.move_on_after(_ANSWER_SECONDS), suppress(OSError):
            await _send(self._connection, {"argv": argv, "environ": environ}, streams)
            await self._answered.wait()
        return self._is_taken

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
async def _open_standby(
    open_cold: OpenCold, local_rank: int, plan: _Plan
) -> AsyncIterator[Standby]:
    ours, theirs = trio.socket.socketpair()
    with ours, theirs:
        environ = plan.environ | {_STANDBY_VARIABLE: str(theirs.fileno())}
        pipe = subprocess.PIPE  # Never written to. It makes Python set its streams up as for pipes.
        passed = (theirs.fileno(),)
        async with open_cold(local_rank, plan.argv, environ, pipe, pipe, passed) as process:
            theirs.close()
            with trio.move_on_after(_START_SECONDS) as sending:
                await _send(ours, msgspec.to_builtins(plan))
            if sending.cancelled_caught:
                raise TimeoutError("it does not answer")
            yield Standby(process, ours)


async def _send(
    connection: trio.socket.SocketType, message: object, descriptors: Sequence[int] = ()
) -> None:
    import json  # Unlike msgspec, it can carry a variable that is not UTF-8.

    line = json.dumps(message).encode() + b"\n"
    rights = []
    if descriptors:
        rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)))
    sent = await connection.sendmsg([line], rights)
    while sent < len(line):
        sent += await connection.send(line[sent:])


# Whether a command will stop in our hook. One that did not would run the job before its time.

_SKIPS_THE_HOOK = re.compile(r"-[bBdiOPqRsuvx]*[IES]")
_ENDS_THE_OPTIONS = re.compile(r"[^-]|--?$|-[bBdiOPqRsuvx]*[cm]")
_TAKES_A_VALUE = re.compile(r"-[bBdiOPqRsuvx]*[WX]$|--check-hash-based-pycs$")


async def _why_not_warm(command: list[str], environ: dict[str, str]) -> str | None:
    python, *arguments = with_its_interpreter(command, environ)
    if not is_python(python):
        return f"{command[0]} is not Python; give a Python script, or -m and a module"
    words = iter(arguments)
    for word in words:
        if _SKIPS_THE_HOOK.match(word):
            return f"Python's {word} keeps our hook out"
        if _ENDS_THE_OPTIONS.match(word):
            break
        if _TAKES_A_VALUE.match(word):
            next(words, None)
    else:
        return "the command names no script or module"

    # A program of that name may be a wrapper that replaces PYTHONPATH.
    quiet = subprocess.DEVNULL
    try:
        async with open_child(
            [python, "-c", "raise SystemExit(1)"],
            env=environ | {_STANDBY_VARIABLE: "probe"},
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            grace=0,
        ) as probe:
            with trio.move_on_after(_PROBE_SECONDS):
                code = await probe.wait()
                if code == 0:
                    return None
                if code == _OWN_SITECUSTOMIZE:
                    return "a sitecustomize of your own is on the path, and must not run early"
    except OSError as error:
        return f"{python} could not be started: {error.strerror}"
    return f"{python} does not run our hook; it must be Python 3.8 or later, and heed PYTHONPATH"
