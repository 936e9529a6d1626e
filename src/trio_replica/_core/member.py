"""What every rank does: where it stands, and what its block comes to.

The leader's own rank is a `Member` like any other. It says and hears the same messages as a worker,
by a function call instead of a connection. So the block behaves alike on all ranks, and a single
node needs no rule of its own.

A rank can learn of the end in three ways: the leader's verdict arrives, the leader is lost, or
the rank itself fails. Often two of them happen at once. If each rank reported whatever it noticed
first, every log would blame somebody else. So a rank with a cause of its own stops its body at
once, but only proposes that cause to the leader, and waits in `LEAVING` for the verdict. Its own
cause stands only if no verdict comes.

All three ways lead to `_end_with`, which is where a loss becomes the cancellation of the body.
"""

import abc
import math
from collections.abc import Mapping
from enum import StrEnum
from typing import ClassVar, Protocol

from msgspec.structs import replace

from .._events import Assembled, Ended, Ending, EndingKind, Joined, Waiting
from .._util.text import clip, from_ranges
from .._wire import messages as wire
from .._wire.limits import MAX_DETAIL_CHARS
from .._wire.losses import PeerLost, ProtocolError
from .effects import CancelBody, Effect, FailAssembly, Peer, Wake
from .link import Link


class Phase(StrEnum):
    DIALLING = "dialling"  # It has no leader yet, or has lost one before assembly.
    SEATED = "seated"  # It waits for the others. This is where the leader itself starts.
    GIVING_UP = "giving_up"  # Its deadline has passed, and it waits to hear who was missing.
    FAILED = "failed"  # Its body will never run.
    RUNNING = "running"
    LEAVING = "leaving"  # It has a cause of its own, and waits for the verdict.
    ENDED = "ended"


# A move is a message from the leader, or one of this rank's own: "lost" (the leader is), "give_up"
# (the deadline for assembly has passed) and "leave" (the block is ending).
Move = type[wire.Message] | str
Moves = Mapping[str, Mapping[Move, str]]

# The moves of a rank that claims a free seat, and the phase that follows each. Any other message is
# for the services, or is a violation.
MOVES: Moves = {
    Phase.DIALLING: {
        wire.Seated: Phase.SEATED,
        wire.Refused: Phase.FAILED,
        "give_up": Phase.FAILED,
        "leave": Phase.FAILED,
    },
    Phase.SEATED: {
        wire.Roll: Phase.SEATED,
        wire.Assembled: Phase.RUNNING,
        "lost": Phase.DIALLING,
        "give_up": Phase.GIVING_UP,
        wire.TimedOut: Phase.FAILED,
        "leave": Phase.FAILED,
    },
    Phase.GIVING_UP: {
        wire.Roll: Phase.GIVING_UP,
        wire.Assembled: Phase.GIVING_UP,
        wire.TimedOut: Phase.FAILED,
        wire.End: Phase.FAILED,
        "lost": Phase.FAILED,
    },
    Phase.RUNNING: {
        "leave": Phase.LEAVING,
        "give_up": Phase.GIVING_UP,  # `assembled` came just as the deadline passed.
        wire.End: Phase.ENDED,
        "lost": Phase.ENDED,
    },
    Phase.LEAVING: {
        wire.End: Phase.ENDED,
        "lost": Phase.ENDED,
    },
    Phase.FAILED: {},
    Phase.ENDED: {},
}

_KNOWN_KINDS = frozenset(EndingKind)


class Services(Protocol):
    """What is built on an assembled replica. It gets each message that the core does not know."""

    def hear_leader(self, member: "Member", message: wire.Message, now: float) -> None:
        """Raises `ProtocolError` if no service knows it either."""


class Member(abc.ABC):
    moves: ClassVar[Moves] = MOVES

    def __init__(self, me: wire.Join, services: Services) -> None:
        self.me = me
        self.services = services
        self.effects: list[Effect] = []
        self.links: dict[Peer, Link] = {}  # Those that are not closed.
        self.deadline = math.inf  # When to call `tick`. Each link has a deadline of its own too.
        self.phase: str = Phase.DIALLING
        self.over = False  # Whether the phase is one that nothing can follow.
        self.assembled: wire.Assembled | None = None
        # IP addresses, once assembled: ours for the other ranks, and the leader's for us.
        self.address = self.leader_host = ""
        self.timed_out: wire.TimedOut | None = None
        # While LEAVING this is our own cause, which the leader may yet overrule.
        self.end: wire.End | None = None
        self.has_verdict = False  # Whether `end` is the leader's word.
        self.end_is_final = False  # A service sets this if no rank is to restart, whatever the end.
        self._entered = False
        self._own_failure: wire.End | None = None

    def move(self, move: Move) -> bool:
        """Make the move, if this phase allows it."""
        phase = self.moves[self.phase].get(move)
        if phase is None:
            return False
        self.phase, self.over = phase, not self.moves[phase]
        return True

    # What the tasks report

    def received(self, link: Link, data: bytes, now: float) -> None:
        try:
            link.feed(data, now)
            while (message := link.next_message(now)) is not None:
                self.hear(link, message, now)
        except ProtocolError as violation:
            self.lost(link, violation, now)

    @abc.abstractmethod
    def hear(self, link: Link, message: wire.Message, now: float) -> None:
        """Act on one message from a peer."""

    @abc.abstractmethod
    def lost(self, link: Link, loss: PeerLost, now: float) -> None:
        """The stream has ended, or the peer was silent or broke the protocol. Close the link."""

    def tick(self, now: float) -> None:
        """Send the beats that are due."""
        self.deadline = math.inf
        for link in self.links.values():
            if now >= link.next_beat:
                link.beat(now)
            self.schedule(link.next_beat)

    def schedule(self, when: float) -> None:
        """Ask for a `tick` no later than `when`."""
        if when < self.deadline:
            self.deadline = when

    def open_link(self, peer: Peer, peer_timeout: float, now: float) -> Link:
        self.links[peer] = link = Link(peer, self.me, peer_timeout, self.effects, now)
        self.schedule(link.next_beat)
        return link

    def close_link(self, link: Link, now: float) -> None:
        if not link.closed:
            link.close(now)
            del self.links[link.peer]
            self.effects.append(Wake())

    # What the leader says

    def hear_leader(self, message: wire.Message, now: float) -> None:
        if self.over:
            return
        has_given_up = self.phase is Phase.GIVING_UP
        if not self.move(type(message)):
            if self.assembled is None:
                raise self.unexpected(message)
            self.services.hear_leader(self, message, now)
            return
        match message:
            case wire.Seated() if self.me.rank != 0:
                self.effects.append(Joined(self.me.rank, self.me.host, self.me.pid))
            case wire.Refused():
                self.effects.append(FailAssembly(message))
            case wire.Roll() if not has_given_up:
                missing = from_ranges(message.missing)
                self.effects.append(Waiting(message.joined, self.me.nnodes, missing))
            case wire.TimedOut():
                self.timed_out = message
                if not has_given_up:
                    self.effects.append(FailAssembly(message))
            case wire.Assembled():
                self.assembled = message
                self.effects.append(Wake())
            case wire.End():
                self.has_verdict = True
                self._end_with(understood(message))

    def unexpected(self, message: wire.Message) -> ProtocolError:
        return ProtocolError(f"an unexpected {wire.tag(message)!r} while {self.phase}")

    # What the block does

    @abc.abstractmethod
    def tell_leader(self, message: wire.Message, now: float) -> None: ...

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether everybody is there, so that `enter` may be called."""

    def enter(self, now: float) -> None:
        """The body is about to run. The verdict may have arrived together with `assembled`."""
        assert self.assembled is not None
        self._entered = True
        self.effects.append(Assembled(self.assembled.id, self.assembled.attempt))
        self._announce_end()

    def give_up(self, now: float) -> None:
        """The deadline for assembly has passed. The leader's answer will say who is missing."""
        if self.move("give_up") and self.phase is Phase.GIVING_UP:
            self.tell_leader(wire.GiveUp(), now)

    def leave(self, cause: wire.Leave, now: float) -> None:
        """This rank has a cause to end the replica."""
        own = verdict_for(self.me, cause)
        if cause.kind in (EndingKind.RAISED, EndingKind.CANCELLED):
            self._own_failure = self._own_failure or own
        if self.move("leave"):
            if self.phase is Phase.LEAVING:
                self._end_with(own)
            self.tell_leader(cause, now)

    @abc.abstractmethod
    def say_goodbye(self, now: float) -> None:
        """The body is over, and the leader has been told why. From now on, `links` only empties."""

    @property
    def is_delivering(self) -> bool:
        """Whether this rank is done, but has yet to write some messages that were sent in time."""
        return any(link.is_delivering for link in self.links.values())

    @property
    def goodbye_may_be_long(self) -> bool:
        """Whether the goodbye waits for more than an answer. Only then may it be cancelled."""
        return self.is_delivering

    def close(self, now: float) -> None:
        """The block is over, even if the goodbye is not. That is no fault of a peer's."""
        if self.phase is Phase.LEAVING:
            self.move("lost")  # No verdict can come now, so our own cause stands.
            self._announce_end()
        for link in list(self.links.values()):
            self.close_link(link, now)

    # The end

    def _end_with(self, end: wire.End) -> None:
        self.end = replace(end, final=True) if self.end_is_final else end
        # Wake before cancelling, so that a call whose answer has come still returns that answer.
        self.effects.append(Wake())
        if end.kind != EndingKind.FINISHED:
            self.effects.append(CancelBody(f"the replica ended: {end.kind}, at rank {end.rank}"))
        self._announce_end()

    def _announce_end(self) -> None:
        if self._entered and self.over and self.ending is not None:
            self.effects.append(Ended(self.ending))

    @property
    def ending(self) -> Ending | None:
        end = self.end
        return None if end is None else Ending(EndingKind(end.kind), end.rank, end.detail)

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end.kind == EndingKind.FINISHED

    def loss(self, *, cut_short: bool) -> wire.End | None:
        """The loss that the block raises, if any, given whether its body was cancelled."""
        if self.end is None or self.end.kind == EndingKind.SHUTDOWN:
            return None
        # A rank that left early has harmed only those whose work it cut short.
        harmless_leaving = self.end.kind == EndingKind.LEFT and not cut_short
        if self.end.kind == EndingKind.FINISHED or harmless_leaving:
            # The replica ended well. But a failure of ours that crossed this verdict still counts.
            return self._own_failure
        return self.end


def verdict_for(who: wire.Join, cause: wire.Leave) -> wire.End:
    return wire.End(
        cause.kind,
        who.rank,
        who.host,
        who.pid,
        clip(cause.detail, MAX_DETAIL_CHARS),
        cause.data,
        exception=cause.exception,
        final=cause.final,
    )


def blame_leader(witness: int, detail: str) -> str:
    """The same words on the worker that lost the leader and, if it hears, on the leader."""
    if not detail.strip():
        return f"the worker in seat {witness} said so, without saying why"
    return clip(f"as the worker in seat {witness} saw it, {detail}", MAX_DETAIL_CHARS)


def understood(verdict: wire.End) -> wire.End:
    """A newer leader may end the replica for a reason that we do not know."""
    if verdict.kind in _KNOWN_KINDS:
        return verdict
    said = f": {verdict.detail}" if verdict.detail else ""
    detail = f"the replica ended for the unknown reason {verdict.kind!r}{said}"
    return replace(verdict, kind=EndingKind.PROTOCOL, detail=detail)
