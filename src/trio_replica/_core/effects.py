"""What the rules want done. They never do it themselves.

A rule that wrote to a socket could fail half-way through a change of state. So a rule changes its
state completely, and leaves these behind. `Block.perform` does them in order, and without a pause.
So the leader's verdict has been sent to every worker by the time that its own body begins to
unwind, and a slow cleanup there delays nobody.

The public events, such as `Joined`, are effects too.
"""

from typing import Any

from msgspec import Struct

from .._events import Event
from .._wire import messages as wire

# Whatever the caller of the rules knows a connection by. The rules only hand it back.
Peer = Any
# What a task waits for. A service may have names of its own, and `None` stands for all else.
Topic = str | int | None


# On a connection


class Send(Struct):
    peer: Peer
    line: bytes


class SendEof(Struct):
    """Close the sending half, once all that was sent has gone. Reading goes on."""

    peer: Peer


class Close(Struct):
    """The rules are done with this connection, so its task should end."""

    peer: Peer


class MoveDeadline(Struct):
    """The link's `deadline` has changed, although nothing was read from it."""

    peer: Peer
    deadline: float


class WatchHost(Struct):
    """Have the kernel report a peer's host that has not answered for so long. `None` stops it."""

    peer: Peer
    seconds: float | None


# On the block


class CancelBody(Struct):
    """The replica has ended, so the body must stop."""

    reason: str


class Wake(Struct):
    """Something that a task may be waiting for has happened."""

    topic: Topic = None


class FailAssembly(Struct):
    """This rank will never start, for the reason in `message`."""

    message: wire.Message


class MoveAssemblyDeadline(Struct):
    """The wait for assembly now ends at another time."""

    deadline: float


class StopListening(Struct):
    """The leader takes no more connections."""


Effect = (
    (Send | SendEof | Close | MoveDeadline | WatchHost)
    | (CancelBody | Wake | FailAssembly | MoveAssemblyDeadline | StopListening)
    | Event
)
