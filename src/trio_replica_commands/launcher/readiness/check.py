"""What the ways of asking an engine have in common."""

import abc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from trio_replica.launching import Address
from trio_replica_commands.plumbing import leaves

from .reason import Reason


class CheckFailed(Exception):
    """Its text says what is wrong and what to try. It goes to the log and to other nodes.

    Whatever an engine or a command wrote belongs in `quote`, which the health port leaves out.
    """

    def __init__(self, problem: str, *, quote: str = "", advice: str = "") -> None:
        self.reason = Reason(problem + quote + advice, problem + advice)
        super().__init__(self.reason.full)


class GaveUp(Exception):
    """The engine has had all the time, or all the chances, that the user allowed."""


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


def root_cause(error: BaseException) -> BaseException:
    # A failed dial's cause is a group, with an error for each address that was tried.
    while error.__cause__:
        error = leaves(error.__cause__)[-1]
    return error


def describe(error: BaseException) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "nothing is listening there (connection refused)"
    return str(error) or type(error).__name__
