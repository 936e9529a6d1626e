"""One rank's decisions: where it stands, and what its block comes to.

Every rank has one of these, the leader's own rank included.
"""

from enum import StrEnum

from msgspec.structs import replace

from .._events import EndingKind, LossReason
from .._util.text import clip
from . import messages as wire
from .codec import ProtocolError
from .limits import MAX_DETAIL_CHARS


class Phase(StrEnum):
    DIALLING = "dialling"
    CLAIMING = "claiming"
    SEATED = "seated"
    GIVING_UP = "giving_up"
    FAILED = "failed"
    RUNNING = "running"
    LEAVING = "leaving"
    ENDED = "ended"


# For each phase, where each move leads. A move is a message from the leader, or one of this
# rank's own: "lost" (the connection), "give_up" (the deadline) and "leave" (the block).
MOVES: dict[Phase, dict[str, Phase]] = {
    Phase.DIALLING: {
        "seated": Phase.SEATED,
        "wait": Phase.CLAIMING,
        **dict.fromkeys(["retry", "lost"], Phase.DIALLING),
        **dict.fromkeys(["refused", "give_up", "leave"], Phase.FAILED),
    },
    Phase.CLAIMING: {
        "seated": Phase.SEATED,
        "wait": Phase.CLAIMING,
        **dict.fromkeys(["retry", "lost"], Phase.DIALLING),
        **dict.fromkeys(["refused", "give_up", "leave"], Phase.FAILED),
    },
    Phase.SEATED: {
        "roll": Phase.SEATED,
        "assembled": Phase.RUNNING,
        "lost": Phase.DIALLING,
        "give_up": Phase.GIVING_UP,
        **dict.fromkeys(["timed_out", "leave"], Phase.FAILED),
    },
    Phase.GIVING_UP: {
        **dict.fromkeys(["roll", "assembled", "stop"], Phase.GIVING_UP),
        **dict.fromkeys(["timed_out", "end", "lost"], Phase.FAILED),
    },
    Phase.RUNNING: {
        **dict.fromkeys(["result", "call_failed", "stop"], Phase.RUNNING),
        "leave": Phase.LEAVING,
        "give_up": Phase.GIVING_UP,
        **dict.fromkeys(["end", "lost"], Phase.ENDED),
    },
    Phase.LEAVING: {
        **dict.fromkeys(["result", "call_failed", "stop"], Phase.LEAVING),
        **dict.fromkeys(["end", "lost"], Phase.ENDED),
    },
    Phase.FAILED: {},
    Phase.ENDED: {},
}

_KNOWN_KINDS = frozenset(EndingKind)


def blame_leader(witness: int, detail: str) -> str:
    """The same words on the worker that lost the leader and, if it hears, on the leader."""
    return clip(f"as rank {witness} saw it, {detail}", MAX_DETAIL_CHARS)


class MemberState:
    def __init__(self, me: wire.Join) -> None:
        self.me = me
        self.phase = Phase.DIALLING
        self.leader: wire.Welcome | None = None
        self.assembled: wire.Assembled | None = None
        self.timed_out: wire.TimedOut | None = None
        self.stop_reason: str | None = None
        self.awaiting_answer = False
        self.answer: wire.Result | wire.CallFailed | None = None
        # While LEAVING this is our own cause, which the leader may yet overrule.
        self.end: wire.End | None = None
        self._own_failure: wire.End | None = None
        self._asked_to_stop = False

    @property
    def over(self) -> bool:
        return not MOVES[self.phase]

    def receive(self, message: wire.Message) -> None:
        if self.over:
            return
        # A worker's own moves share names with messages that only the leader may be sent.
        if isinstance(message, wire.Leave | wire.GiveUp) or not self._move(wire.tag(message)):
            raise ProtocolError(f"an unexpected {wire.tag(message)!r} while {self.phase}")
        match message:
            case wire.Result() | wire.CallFailed():
                if not self.awaiting_answer:
                    raise ProtocolError("an answer to no call")
                self.awaiting_answer, self.answer = False, message
            case wire.Welcome():
                self.leader = message
            case wire.Assembled():
                self.assembled = message
            case wire.TimedOut():
                self.timed_out = message
            case wire.Stop() if self.stop_reason is None:
                self.stop_reason = message.detail
            case wire.End() if message.kind in _KNOWN_KINDS:
                self.end = message
            case wire.End():
                detail = f"the replica ended for the unknown reason {message.kind!r}: "
                self.end = replace(
                    message, kind=EndingKind.PROTOCOL, detail=detail + message.detail
                )

    def call(self) -> None:
        assert self.phase is Phase.RUNNING and not self.awaiting_answer
        self.awaiting_answer, self.answer = True, None

    def request_stop(self, stop: wire.Stop) -> bool:
        """Returns whether to tell the leader, which knows whose reason came first."""
        if self.phase is not Phase.RUNNING and self.stop_reason is None:
            self.stop_reason = stop.detail
        first, self._asked_to_stop = not self._asked_to_stop, True
        return first and self.stop_reason is None

    def give_up(self) -> bool:
        """The deadline has passed. Returns whether to tell the leader."""
        return self._move("give_up") and self.phase is Phase.GIVING_UP

    def leave(self, leave: wire.Leave) -> bool:
        """This rank has a cause to end the replica. Returns whether to tell the leader."""
        me = self.me
        own = wire.End(leave.kind, me.rank, me.host, me.pid, leave.detail, leave.data)
        if leave.kind in (EndingKind.RAISED, EndingKind.CANCELLED):
            self._own_failure = self._own_failure or own
        moved = self._move("leave")
        if moved and self.phase is Phase.LEAVING:
            self.end = own
        return moved

    def lost(self, reason: LossReason, detail: str) -> wire.Leave | None:
        """The leader is lost. Returns last words for it, in case it can still hear."""
        if not self._move("lost") or self.phase is not Phase.ENDED:
            return None
        # Our own cause stands, unless it is a shutdown: that needs the leader's word.
        if self.end is not None and self.end.kind != EndingKind.SHUTDOWN:
            return None
        assert self.leader is not None
        last_words = None
        if reason is not LossReason.DISCONNECTED:
            last_words, detail = wire.Leave(reason, detail), blame_leader(self.me.rank, detail)
        self.end = wire.End(reason, 0, self.leader.host, self.leader.pid, detail)
        return last_words

    def loss(self, *, cut_short: bool) -> wire.End | None:
        """The loss that the block raises, if any, given whether its body was cancelled."""
        if self.end is None or self.end.kind == EndingKind.SHUTDOWN:
            return None
        harmless_leaving = self.end.kind == EndingKind.LEFT and not cut_short
        if self.end.kind == EndingKind.FINISHED or harmless_leaving:
            return self._own_failure
        return self.end

    def _move(self, move: str) -> bool:
        phase = MOVES[self.phase].get(move)
        self.phase = phase or self.phase
        return phase is not None
