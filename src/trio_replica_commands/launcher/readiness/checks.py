"""Asking an engine once, through a command or a port. HTTP is apart, since it needs h11."""

import abc
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from trio_replica import ChildStuck, open_child
from trio_replica.launching import Address
from trio_replica_commands.plumbing import leaves

from ...signals import signal_name
from ..output.lines import Tail
from .owners import listening_hosts
from .tally import Reason


class CheckFailed(Exception):
    """Its text says what is wrong and what to try. It goes to the log and to other nodes.

    Whatever an engine or a command wrote belongs in `quote`, which the health port leaves out.
    """

    def __init__(self, problem: str, *, quote: str = "", advice: str = "") -> None:
        self.reason = Reason(problem + quote + advice, problem + advice)
        super().__init__(self.reason.full)


class Check(abc.ABC):
    def __init__(self, name: str, public_name: str | None = None) -> None:
        self.name = name  # what messages call it
        self.public_name = public_name or name  # what the health port calls it
        self.peer: Address | None = None  # where its latest run connected to, if anywhere

    @abc.abstractmethod
    async def run(self) -> None:
        """Ask once, and raise `CheckFailed` unless all is well. The caller limits the time."""

    @asynccontextmanager
    async def _connect(self, address: Address) -> AsyncIterator[trio.SocketStream]:
        self.peer = None
        try:
            stream = await trio.open_tcp_stream(*address)
        except (OSError, ValueError) as error:
            raise CheckFailed(describe(root_cause(error))) from None
        async with stream:
            try:
                self.peer = Address(*stream.socket.getpeername()[:2])
            except OSError as error:
                raise CheckFailed(describe(error)) from None
            yield stream


class CommandCheck(Check):
    """--probe-command: one run of a shell command."""

    def __init__(self, command: str, environ: dict[str, str]) -> None:
        super().__init__("--probe-command")  # The command's own text may hold a token.
        self._command = command
        self._environ = environ

    async def run(self) -> None:
        output = Tail()
        try:
            code = await self._run(output)
        except (OSError, ChildStuck) as error:
            raise CheckFailed(str(error)) from None
        if code:
            how = f"exit code {code}" if code > 0 else f"killed by {signal_name(-code)}"
            lines = output.last_lines()
            raise CheckFailed(how, quote=f" ({lines[-1].strip()})" if lines else "")

    async def _run(self, output: Tail) -> int:
        async with (
            open_child(
                ["/bin/sh", "-c", self._command],
                env=self._environ,
                stdin=subprocess.DEVNULL,  # The launcher's own input is for the children.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                grace=0,
            ) as process,
            trio.open_nursery() as nursery,
        ):
            assert process.stdout is not None
            nursery.start_soon(_collect, process.stdout, output)
            code = await process.wait()
            await process.stop()  # What it left in the background would hold the pipe open.
        return code


async def _collect(stream: trio.abc.ReceiveStream, output: Tail) -> None:
    async for data in stream:
        output.write(bytes(data))


class PortCheck(Check):
    """--worker-port: one connection, on which nothing is said."""

    def __init__(self, address: Address, *, is_here: bool) -> None:
        """A worker checks its own port, which `is_here`, and then the leader checks it too."""
        super().__init__(f"--worker-port at {address}")
        self._address = address
        self._is_here = is_here

    async def run(self) -> None:
        try:
            async with self._connect(self._address):
                pass
        except CheckFailed as failure:
            if not self._is_here:
                advice = (
                    "it accepted earlier on its own host, so it has closed, or a firewall blocks it"
                )
                raise CheckFailed(f"{failure}; {advice}") from None
            # Many servers listen on loopback alone unless they are told otherwise.
            if others := (await listening_hosts(self._address.port)) - {self._address.host}:
                raise CheckFailed(
                    f"{failure}; that port is open only at {', '.join(sorted(others))}, "
                    "so have the worker listen at {node_addr}"
                ) from None
            raise


def root_cause(error: BaseException) -> BaseException:
    # A failed dial's cause is a group, with an error for each address that was tried.
    while error.__cause__:
        error = leaves(error.__cause__)[-1]
    return error


def describe(error: BaseException) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "nothing is listening there (connection refused)"
    return str(error) or type(error).__name__
