"""How a process waits without a seat: as a second claimant, for an automatic rank, or as a spare.

Each of those is a phase that comes before the core's `SEATED`. A spare may see several assemblies
come and go before it gets that far, and tells each new leader what it knows of the last one.
"""

import math
from enum import StrEnum

from msgspec.structs import replace

from .._core.effects import FailAssembly, MoveAssemblyDeadline
from .._core.link import Link
from .._core.member import MOVES as CORE_MOVES
from .._core.member import Move, Moves, Phase, understood
from .._core.worker import Worker
from .._events import Arrived, EndingKind, Joined, StandingBy
from .._services.dispatch import Services
from .._wire import messages as wire
from .._wire.limits import MAX_SECONDS
from .._wire.losses import ProtocolError
from .plan import seats_freed_by


class Unseated(StrEnum):
    CLAIMING = "claiming"
    STANDING_BY = "standing_by"
    SPARE = "spare"


_ANSWERS: dict[Move, str] = {
    **CORE_MOVES[Phase.DIALLING],
    wire.Wait: Unseated.CLAIMING,
    wire.Standby: Unseated.STANDING_BY,
    wire.Retry: Phase.DIALLING,
    "lost": Phase.DIALLING,
}
# "not_needed" is the move of a spare that has heard that the replica ended well.
MOVES: Moves = {
    **CORE_MOVES,
    Phase.DIALLING: _ANSWERS,
    Unseated.CLAIMING: _ANSWERS,
    Unseated.STANDING_BY: {
        wire.Roll: Unseated.STANDING_BY,
        wire.Seat: Phase.SEATED,
        wire.Spare: Unseated.SPARE,
        "lost": Phase.DIALLING,
        "give_up": Phase.GIVING_UP,
        wire.TimedOut: Phase.FAILED,
        "leave": Phase.FAILED,
    },
    Unseated.SPARE: {
        wire.End: Phase.DIALLING,
        "lost": Phase.DIALLING,
        "not_needed": Phase.FAILED,
        "give_up": Phase.FAILED,
        "leave": Phase.FAILED,
    },
    Phase.GIVING_UP: {
        **CORE_MOVES[Phase.GIVING_UP],
        wire.Seat: Phase.GIVING_UP,
        wire.Spare: Phase.FAILED,
    },
}


class SeatingWorker(Worker):
    moves = MOVES
    services: Services

    def __init__(
        self, me: wire.Join, gives_up_at: float, restart_timeout: float, now: float
    ) -> None:
        super().__init__(me, Services(me.nnodes), now)
        self.previous = me.previous  # The last assembly that this process knows of.
        self.verdict_as_spare: wire.End | None = None  # How that one failed.
        self.was_welcomed_back = False  # Whether a leader has begun another assembly since.
        self._claim = me
        self._gives_up_at = gives_up_at
        self._restart_timeout = restart_timeout
        self._has_been_a_spare = False
        self._deadline_is_suspended = False

    def join(self, address: str, found_port_taken: bool, now: float) -> wire.Join:
        """What to ask of the leader that we have just reached, from our end's `address`."""
        join = replace(self._claim, address=address, previous=self.previous)
        if found_port_taken and self.leader is None:
            join = replace(join, found_port_taken=True)
        # A leader that came late must not keep a seat waiting until the survivors give up.
        time_left = max(self._gives_up_at - now, 0)
        if self.previous and self.previous.rank is not None and time_left < MAX_SECONDS:
            join = replace(join, time_left=round(time_left, 3))
        return join

    def hear(self, link: Link, message: wire.Message, now: float) -> None:
        if self.assembled is not None:
            super().hear(link, message, now)
            return
        self._check_rank(message)
        if self.phase is Unseated.SPARE and isinstance(message, wire.End):
            self._hear_verdict_as_spare(understood(message))
            self.close_link(link, now)
            return
        was_over = self.over
        super().hear(link, message, now)
        if not was_over:
            self._after_move(message)
        if self._has_been_a_spare and not link.closed:
            self._suspend_deadline()

    def _check_rank(self, message: wire.Message) -> None:
        me = self.me
        if type(message) is wire.Seated and me.automatic:
            raise ProtocolError("a 'seated' for a worker that claimed no rank")
        if type(message) is wire.Seat and not (me.automatic and 0 < message.rank < me.nnodes):
            raise ProtocolError(f"a 'seat' for rank {message.rank} of {me.nnodes}")

    def _after_move(self, message: wire.Message) -> None:
        """The core has made the move, but knows nothing of these messages."""
        me = self.me
        if isinstance(message, wire.Welcome) and self.verdict_as_spare is not None:
            self.was_welcomed_back = True
        match message:
            case wire.Standby():
                self.effects.append(Arrived(me.host, me.pid))
            case wire.Retry():
                self.why_no_leader = message.detail
            case wire.Seat() if self.phase is Phase.SEATED:
                self.me = replace(me, rank=message.rank)
                self.effects.append(Joined(message.rank, me.host, me.pid))
            case wire.Spare() if self.phase is Unseated.SPARE:
                self.previous = wire.Previous(message.id, message.attempt)
                self.verdict_as_spare, self.was_welcomed_back = None, False
                self._has_been_a_spare = True
                self.effects.append(StandingBy(me.host, me.pid))
            case wire.Spare():  # It crossed our `give_up`.
                self.timed_out = wire.TimedOut(missing=[])

    def _hear_verdict_as_spare(self, verdict: wire.End) -> None:
        if verdict.kind in (EndingKind.FINISHED, EndingKind.SHUTDOWN):
            self.move("not_needed")
            self.effects.append(FailAssembly(verdict))
            return
        assert self.previous is not None
        self.move(wire.End)
        self.previous = replace(self.previous, free=seats_freed_by(verdict))
        self.verdict_as_spare = verdict
        failure = f"failed at seat {verdict.rank} ({verdict.kind})"
        if verdict.kind == EndingKind.RAISED:  # That rank may have reported another's fault.
            failure = f"failed, as seat {verdict.rank} reported,"
        self.why_no_leader = f"the replica {failure} and may re-form"

    def close_link(self, link: Link, now: float) -> None:
        super().close_link(link, now)
        if not self.over:
            self._resume_deadline(now)

    def _suspend_deadline(self) -> None:
        """A spare has no deadline while a leader holds it."""
        if not self._deadline_is_suspended:
            self._deadline_is_suspended = True
            self.effects.append(MoveAssemblyDeadline(math.inf))

    def _resume_deadline(self, now: float) -> None:
        """Once none does, it has only so long to find another."""
        if self._deadline_is_suspended:
            self._deadline_is_suspended = False
            self.effects.append(MoveAssemblyDeadline(now + self._restart_timeout))

    def give_up(self, now: float) -> None:
        if self.phase is Unseated.SPARE:  # In the very instant that it became one.
            self.timed_out = wire.TimedOut(missing=[])
        super().give_up(now)
