"""The processes that the leader holds without a seat: those with no rank yet, and the spares.

They are the same thing at different times. A process that claims no rank waits here until there
is somebody for every seat. `seating.py` says who gets which. Whoever is left over stays here as
a spare, and is joined by anybody who comes later.

Nothing depends on a spare, so losing one ends nothing. Nor does it ever enter a live replica,
whose ranks have already built their work on who is there. It is sent the verdict like everybody
else, and after a failure it dials again, to wait here for a seat in the next assembly.
"""

from collections.abc import Mapping

from .._events import Arrived, Departed, LossReason, StandingBy
from . import messages as wire
from .effects import Decision, HangUp, Peer, Tell
from .limits import MAX_SPARES
from .seating import plan_seats


class Bench:
    def __init__(self, leader: wire.Join) -> None:
        self.joins: dict[Peer, wire.Join] = {}
        self.overdue = False  # Whether the last assembly's ranks have had their time to come back.
        self._leader = leader
        self._by_ticket: dict[str, Peer] = {}
        self._plan: dict[int, Peer] | None = None  # A cache, as it is asked for after every beat.

    def has_room_for(self, join: wire.Join, seated: int) -> bool:
        # Spares that came first must not be able to keep a survivor out.
        had_a_seat = seated < self._leader.nnodes and join.previous and join.previous.rank
        most = self._leader.nnodes * (2 if had_a_seat else 1) + MAX_SPARES
        return seated + len(self.joins) < most

    def add(self, peer: Peer, join: wire.Join, welcome: wire.Welcome) -> list[Decision]:
        decisions: list[Decision] = []
        # A process that lost its connection may be back before we have noticed. It must not be
        # counted twice, or it would be given two seats.
        if (earlier := self._by_ticket.get(join.ticket)) is not None:
            decisions = self.remove(earlier, LossReason.DISCONNECTED, "it dialled again")
        if join.automatic:
            self._by_ticket[join.ticket] = peer
        self.joins[peer] = join
        self.forget_plan()
        return [*decisions, Tell((peer,), welcome), Arrived(join.host, join.pid)]

    def take(self, peer: Peer) -> wire.Join:
        join = self.joins.pop(peer)
        self._by_ticket.pop(join.ticket, None)
        self.forget_plan()
        return join

    def remove(self, peer: Peer, reason: LossReason, detail: str) -> list[Decision]:
        join = self.take(peer)
        return [HangUp((peer,)), Departed(join.host, join.pid, reason, detail)]

    def keep_as_spare(self, peer: Peer, assembled: wire.Assembled) -> list[Decision]:
        join, spare = self.joins[peer], wire.Spare(assembled.id, assembled.attempt)
        return [Tell((peer,), spare), StandingBy(join.host, join.pid)]

    def plan(self, seated: Mapping[int, wire.Join]) -> dict[int, Peer]:
        """Who would get which rank now. Call `forget_plan` whenever `seated` changes."""
        if not self.joins:
            return {}
        if self._plan is None:
            self._plan = plan_seats(self._leader, seated, self.joins, overdue=self.overdue)
        return self._plan

    def forget_plan(self) -> None:
        self._plan = None

    def stop_waiting_for_survivors(self) -> None:
        self.overdue = True
        self.forget_plan()
