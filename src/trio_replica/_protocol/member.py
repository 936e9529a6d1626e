"""One rank's view of the replica: where it stands, and what its block comes to.

Every rank has a `MemberState`, and the leader's own rank is no exception. It hears the same
messages as a worker does, so the block behaves alike on all ranks, and a single node needs no
special case.

A rank can learn of the end in three ways: the leader's verdict arrives, the leader is lost, or
the rank itself fails. Often two of them happen at once. If each rank reported whatever it noticed
first, every log would blame somebody else. So a rank with a cause of its own stops its body at
once, but only proposes that cause to the leader, and waits in `LEAVING` for the verdict. Its own
cause stands only if no verdict comes.

All three ways lead to `_end_with`, which is where a loss becomes the cancellation of the body.
`MOVES` lists everything that may happen to a rank, and any other message is a violation.
"""

from enum import StrEnum

from msgspec.structs import replace

from .._events import (
    Arrived,
    Assembled,
    Dropped,
    Ended,
    Ending,
    EndingKind,
    Joined,
    LossReason,
    StandingBy,
    Waiting,
)
from .._util.text import clip, from_ranges
from . import messages as wire
from .channels import Mailbox
from .effects import Answer, CancelBody, FailAssembly, MemberEffect, TellLeader, Wake
from .limits import MAX_DETAIL_CHARS
from .losses import ProtocolError
from .roster import RosterCopy
from .seating import seats_freed_by


class MemberPhase(StrEnum):
    DIALLING = "dialling"
    CLAIMING = "claiming"
    STANDING_BY = "standing_by"
    SPARE = "spare"
    SEATED = "seated"
    GIVING_UP = "giving_up"
    FAILED = "failed"
    RUNNING = "running"
    LEAVING = "leaving"
    ENDED = "ended"


# A move is a message from the leader, or one of this rank's own: "lost" (the leader is), "give_up"
# (the deadline has passed), "leave" (the block is ending) and "not_needed" (a spare has heard that
# the replica ended well).
Move = type[wire.Message] | str

_WITHOUT_A_SEAT: dict[Move, MemberPhase] = {
    wire.Seated: MemberPhase.SEATED,
    wire.Wait: MemberPhase.CLAIMING,
    wire.Standby: MemberPhase.STANDING_BY,
    wire.Retry: MemberPhase.DIALLING,
    "lost": MemberPhase.DIALLING,
    wire.Refused: MemberPhase.FAILED,
    "give_up": MemberPhase.FAILED,
    "leave": MemberPhase.FAILED,
}
_TRAFFIC: tuple[Move, ...] = (wire.Stop, wire.Delivery, wire.Credit, wire.Members)
MOVES: dict[MemberPhase, dict[Move, MemberPhase]] = {
    MemberPhase.DIALLING: _WITHOUT_A_SEAT,
    MemberPhase.CLAIMING: _WITHOUT_A_SEAT,
    MemberPhase.STANDING_BY: {
        wire.Roll: MemberPhase.STANDING_BY,
        wire.Seat: MemberPhase.SEATED,
        wire.Spare: MemberPhase.SPARE,
        "lost": MemberPhase.DIALLING,
        "give_up": MemberPhase.GIVING_UP,
        wire.TimedOut: MemberPhase.FAILED,
        "leave": MemberPhase.FAILED,
    },
    MemberPhase.SPARE: {
        wire.End: MemberPhase.DIALLING,
        "lost": MemberPhase.DIALLING,
        "not_needed": MemberPhase.FAILED,
        "give_up": MemberPhase.FAILED,
        "leave": MemberPhase.FAILED,
    },
    MemberPhase.SEATED: {
        wire.Roll: MemberPhase.SEATED,
        wire.Assembled: MemberPhase.RUNNING,
        "lost": MemberPhase.DIALLING,
        "give_up": MemberPhase.GIVING_UP,
        wire.TimedOut: MemberPhase.FAILED,
        "leave": MemberPhase.FAILED,
    },
    MemberPhase.GIVING_UP: {
        wire.Roll: MemberPhase.GIVING_UP,
        wire.Seat: MemberPhase.GIVING_UP,
        wire.Assembled: MemberPhase.GIVING_UP,
        **dict.fromkeys(_TRAFFIC, MemberPhase.GIVING_UP),
        wire.TimedOut: MemberPhase.FAILED,
        wire.Spare: MemberPhase.FAILED,
        wire.End: MemberPhase.FAILED,
        "lost": MemberPhase.FAILED,
    },
    MemberPhase.RUNNING: {
        wire.Result: MemberPhase.RUNNING,
        wire.CallFailed: MemberPhase.RUNNING,
        **dict.fromkeys(_TRAFFIC, MemberPhase.RUNNING),
        "leave": MemberPhase.LEAVING,
        "give_up": MemberPhase.GIVING_UP,
        wire.End: MemberPhase.ENDED,
        "lost": MemberPhase.ENDED,
    },
    MemberPhase.LEAVING: {
        wire.Result: MemberPhase.LEAVING,
        wire.CallFailed: MemberPhase.LEAVING,
        **dict.fromkeys(_TRAFFIC, MemberPhase.LEAVING),
        wire.End: MemberPhase.ENDED,
        "lost": MemberPhase.ENDED,
    },
    MemberPhase.FAILED: {},
    MemberPhase.ENDED: {},
}

_KNOWN_KINDS = frozenset(EndingKind)
_WAITING_WITH_A_LEADER = (MemberPhase.STANDING_BY, MemberPhase.SPARE, MemberPhase.SEATED)


def blame_leader(witness: int, detail: str) -> str:
    """The same words on the worker that lost the leader and, if it hears, on the leader."""
    if not detail.strip():
        return f"the worker in seat {witness} said so, without saying why"
    return clip(f"as the worker in seat {witness} saw it, {detail}", MAX_DETAIL_CHARS)


def _understood(verdict: wire.End) -> wire.End:
    """A newer leader may end the replica for a reason that we do not know."""
    if verdict.kind in _KNOWN_KINDS:
        return verdict
    said = f": {verdict.detail}" if verdict.detail else ""
    detail = f"the replica ended for the unknown reason {verdict.kind!r}{said}"
    return replace(verdict, kind=EndingKind.PROTOCOL, detail=detail)


class MemberState:
    def __init__(self, me: wire.Join) -> None:
        self.me = me
        self.phase = MemberPhase.DIALLING
        self.leader: wire.Welcome | None = None
        self.assembled: wire.Assembled | None = None
        self.timed_out: wire.TimedOut | None = None
        self.stop_reason: str | None = None
        self.stop_was_announced = False  # By the leader, to every rank that could hear it.
        # While LEAVING this is our own cause, which the leader may yet overrule.
        self.end: wire.End | None = None
        self.gave_notice = False
        # The last assembly that this process knows of. A spare may see several come and go.
        self.previous = me.previous
        self.verdict_as_spare: wire.End | None = None  # How that one failed.
        self.mailbox = Mailbox(me)
        self.roster = RosterCopy(me.nnodes)
        self._entered = False
        self._awaiting_answer = False
        self._own_stop_reason: str | None = None
        self._own_failure: wire.End | None = None

    @property
    def over(self) -> bool:
        return not MOVES[self.phase]

    @property
    def ending(self) -> Ending | None:
        end = self.end
        return None if end is None else Ending(EndingKind(end.kind), end.rank, end.detail)

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end.kind == EndingKind.FINISHED

    @property
    def stop_was_requested(self) -> bool:
        return self.stop_reason is not None or self._own_stop_reason is not None

    def as_previous(self) -> wire.Previous:
        """What this rank tells the leader of the next assembly about this one."""
        assert self.assembled is not None
        free = seats_freed_by(self.end)
        return wire.Previous(self.assembled.id, self.assembled.attempt, self.me.rank, free)

    def lacking(self, feature: str) -> tuple[int, ...]:
        """The ranks of an earlier release than `feature`. An earlier leader tells of no others."""
        assert self.leader is not None and self.assembled is not None
        if feature not in self.leader.features:
            return (0,)
        return from_ranges(self.assembled.lacking.get(feature, ()))

    # What the leader says, or fails to

    def receive(self, message: wire.Message) -> list[MemberEffect]:
        if self.over:
            return []
        if self.phase is MemberPhase.SPARE and isinstance(message, wire.End):
            return self._hear_verdict_as_spare(_understood(message))
        me, was_waiting = self.me, self.phase in _WAITING_WITH_A_LEADER
        self._check_rank(message)
        if not self._move(type(message)):
            raise ProtocolError(f"an unexpected {wire.tag(message)!r} while {self.phase}")
        match message:
            case wire.Result() | wire.CallFailed():
                if not self._awaiting_answer:
                    raise ProtocolError("an answer to no call")
                self._awaiting_answer = False
                return [Answer(message)]
            case wire.Delivery() | wire.Credit():
                return [*self.mailbox.receive(message)]
            case wire.Members():
                return [*self.roster.receive(message)]
            case wire.End():
                return self._accept_verdict(_understood(message))
            case wire.Welcome():
                self.leader = message
                if me.rank and isinstance(message, wire.Seated):
                    return [Joined(me.rank, me.host, me.pid)]
                if isinstance(message, wire.Standby):
                    return [Arrived(me.host, me.pid)]
            case wire.Seat() if was_waiting:
                self.me = replace(me, rank=message.rank)
                return [Joined(message.rank, me.host, me.pid)]
            case wire.Spare() if was_waiting:
                self.previous = wire.Previous(message.id, message.attempt)
                self.verdict_as_spare = None
                return [StandingBy(me.host, me.pid)]
            case wire.Refused():
                return [FailAssembly(message)]
            case wire.Spare():  # It crossed our `give_up`.
                self.timed_out = wire.TimedOut(missing=[])
            case wire.Roll() if was_waiting:
                return [Waiting(message.joined, me.nnodes, from_ranges(message.missing))]
            case wire.Assembled():
                self.assembled = message
                return [Wake()]
            case wire.TimedOut():
                self.timed_out = message
                return [FailAssembly(message)] if was_waiting else []
            case wire.Stop():
                self.stop_was_announced = True
                if self.stop_reason is None:
                    self.stop_reason = message.detail
                    return [Wake()]
        return []

    def _check_rank(self, message: wire.Message) -> None:
        me = self.me
        if type(message) is wire.Seated and me.automatic and me.rank != 0:
            raise ProtocolError("a 'seated' for a worker that claimed no rank")
        if type(message) is wire.Seat and not (me.automatic and 0 < message.rank < me.nnodes):
            raise ProtocolError(f"a 'seat' for rank {message.rank} of {me.nnodes}")

    def _accept_verdict(self, verdict: wire.End) -> list[MemberEffect]:
        if verdict.kind == EndingKind.FINISHED and self.stop_reason is None:
            # If we asked to stop, the request crossed this verdict and will get no answer.
            self.stop_reason = self._own_stop_reason
        return self._end_with(verdict)

    def _hear_verdict_as_spare(self, verdict: wire.End) -> list[MemberEffect]:
        if verdict.kind in (EndingKind.FINISHED, EndingKind.SHUTDOWN):
            self._move("not_needed")
            return [FailAssembly(verdict)]
        assert self.previous is not None
        self._move(wire.End)
        self.previous = replace(self.previous, free=seats_freed_by(verdict))
        self.verdict_as_spare = verdict
        return []

    def lost(self, reason: LossReason, detail: str) -> list[MemberEffect]:
        """The connection to the leader has failed."""
        leader, was_waiting = self.leader, self.phase in _WAITING_WITH_A_LEADER
        if not self._move("lost") or leader is None:
            return []
        if was_waiting:
            return [Dropped(0, leader.host, leader.pid, reason, detail)]
        if self.phase is not MemberPhase.ENDED:
            return []
        # Our own cause stands, unless it is a shutdown. That would hide a loss that came first.
        if self.end is not None and self.end.kind != EndingKind.SHUTDOWN:
            return self._end_with(self.end)
        last_words: list[MemberEffect] = []
        if reason is not LossReason.DISCONNECTED:  # The leader may still hear us, and tell others.
            last_words.append(TellLeader(wire.Leave(reason, detail)))
            detail = blame_leader(self.me.rank, detail)
        return last_words + self._end_with(wire.End(reason, 0, leader.host, leader.pid, detail))

    # What the block does

    def enter(self) -> list[MemberEffect]:
        """The body is about to run. The verdict may have arrived together with `assembled`."""
        assert self.assembled is not None
        self._entered = True
        return [Assembled(self.assembled.id, self.assembled.attempt), *self._announce_end()]

    def call(self, call: wire.Call) -> list[MemberEffect]:
        assert self.phase is MemberPhase.RUNNING and not self._awaiting_answer
        self._awaiting_answer = True
        return [TellLeader(call)]

    def request_stop(self, reason: str) -> list[MemberEffect]:
        if self.stop_reason is not None:
            return []
        if self.phase is not MemberPhase.RUNNING:  # There is no leader left to ask.
            self.stop_reason = reason
            return [Wake()]
        if self._own_stop_reason is not None:
            return []
        self._own_stop_reason = reason
        return [TellLeader(wire.Stop(reason))]  # It knows whose reason came first.

    def give_notice(self) -> list[MemberEffect]:
        already_gave, self.gave_notice = self.gave_notice, True
        is_news = self.phase is MemberPhase.RUNNING and not already_gave
        return [TellLeader(wire.Notice())] if is_news else []

    def give_up(self) -> list[MemberEffect]:
        """The deadline for assembly has passed."""
        if self.phase is MemberPhase.SPARE:  # In the very instant that it became one.
            self.timed_out = wire.TimedOut(missing=[])
        has_a_leader = self._move("give_up") and self.phase is MemberPhase.GIVING_UP
        return [TellLeader(wire.GiveUp())] if has_a_leader else []

    def leave(self, leave: wire.Leave) -> list[MemberEffect]:
        """This rank has a cause to end the replica."""
        me = self.me
        own = wire.End(leave.kind, me.rank, me.host, me.pid, leave.detail, leave.data)
        own = replace(own, exception=leave.exception)
        if leave.kind in (EndingKind.RAISED, EndingKind.CANCELLED):
            self._own_failure = self._own_failure or own
        if not self._move("leave"):
            return []
        if self.phase is not MemberPhase.LEAVING:
            return [TellLeader(leave)]
        return [*self._end_with(own), TellLeader(leave)]

    def stop_waiting(self) -> list[MemberEffect]:
        """The teardown was interrupted before the verdict came. That is no fault of the leader."""
        if self.phase is MemberPhase.LEAVING and self._move("lost"):
            return self._announce_end()
        return []

    # The end

    def _end_with(self, end: wire.End) -> list[MemberEffect]:
        self.end = end
        # Waking comes before cancelling, so that what arrived before the end still counts.
        effects: list[MemberEffect] = [Wake()]
        if end.kind != EndingKind.FINISHED:
            effects.append(CancelBody(f"the replica ended: {end.kind}, at rank {end.rank}"))
        return effects + self._announce_end()

    def _announce_end(self) -> list[MemberEffect]:
        ending = self.ending
        return [Ended(ending)] if ending and self._entered and self.over else []

    def loss(self, *, cut_short: bool) -> wire.End | None:
        """The loss that the block raises, if any, given whether its body was cancelled."""
        if self.end is None or self.end.kind == EndingKind.SHUTDOWN:
            return None
        harmless_leaving = self.end.kind == EndingKind.LEFT and not cut_short
        if self.end.kind == EndingKind.FINISHED or harmless_leaving:
            return self._own_failure
        return self.end

    def _move(self, move: Move) -> bool:
        phase = MOVES[self.phase].get(move)
        self.phase = phase or self.phase
        return phase is not None
