"""What the rules want done. They never do it themselves.

A rule that sent its own messages would need a socket, and could fail half-way through a change
of state. So a rule changes its state completely and returns a list of these. `Session.perform`
does them in order on real sockets, and the exhaustive search does them on a model. The public
events, such as `Joined`, are effects too.

A list is performed without a pause. So the leader's verdict has been sent to every worker by the
time that its own body begins to unwind, and a slow cleanup there delays nobody.
"""

from msgspec import Struct

from .._events import Event
from . import messages as wire

# A number for one connection. The leader's own rank has no connection, and goes by `LOCAL`.
Peer = int
LOCAL: Peer = 0
# What a task waits for: a channel by its name, an `ask` by its number, or `None` for all else.
Topic = str | int | None


# On the network


class Dial(Struct):
    """Look up the leader's name and connect. Answer with `connected` or `dial_failed`."""

    peer: Peer


class Send(Struct, gc=False):  # Made by the thousand, and never part of a cycle.
    peer: Peer
    line: bytes


class SendEof(Struct):
    """Close the sending half, once all that was sent has gone. Reading goes on."""

    peer: Peer


class Close(Struct):
    """Close the connection, or cancel the dial."""

    peer: Peer


class WatchHost(Struct):
    """Have the kernel report a peer's host that has not answered for so long. `None` stops it."""

    peer: Peer
    seconds: float | None


# On the block


class CancelBody(Struct):
    """The replica has ended, so the body must stop."""

    reason: str


class Answer(Struct):
    """The collective that the body waits in is complete."""

    message: wire.Result | wire.CallFailed


class Wake(Struct):
    """Something else that the block may be waiting for has happened."""

    topic: Topic = None


class FailAssembly(Struct):
    """The leader has said that this rank will never start. An `End` says so to a spare."""

    message: wire.Refused | wire.TimedOut | wire.End


class SuspendDeadline(Struct):
    """A spare has no deadline while a leader holds it."""


class RestartDeadline(Struct):
    """No leader holds this spare any more, so it has only so long to find one."""


class StepDown(Struct):
    """Stop listening and be a worker, because another process on this host should lead."""


# In the log


class LogStranger(Struct):
    """A connection ended before it had said who it was."""

    host: str
    detail: str


class LogNoLeader(Struct):
    """This worker is still without a leader."""

    cause: str


Effect = (
    (Dial | Send | SendEof | Close | WatchHost)
    | (CancelBody | Answer | Wake | FailAssembly)
    | (SuspendDeadline | RestartDeadline | StepDown)
    | (LogStranger | LogNoLeader | Event)
)


class TellLeader(Struct):
    """A member does not know how its leader is reached. An endpoint's `route` does."""

    message: wire.Message


MemberEffect = TellLeader | Effect


# The leader's decisions are whole messages. `LeaderEndpoint` turns them into the effects above.


class Tell(Struct):
    peers: tuple[Peer, ...]
    message: wire.Message


class HangUp(Struct):
    peers: tuple[Peer, ...]


class PingHolder(Struct):
    """Ping `holder`, and then tell `holder_pinged` whether it answered."""

    claimant: Peer
    holder: Peer


Decision = Tell | HangUp | PingHolder | StepDown | Event
