"""The processes that the leader holds without a seat: those with no rank yet, and the spares.

They are the same thing at different times. A process that claims no rank waits here until there
is somebody for every seat. `seating.py` says who gets which. Whoever is left over stays here as
a spare, and is joined by anybody who comes later.

Nothing depends on a spare, so losing one ends nothing. Nor does it ever enter a live replica,
whose ranks have already built their work on who is there. It is sent the verdict like everybody
else, and after a failure it dials again, to wait here for a seat in the next assembly.
"""

import itertools
from collections.abc import Mapping

from .._events import Arrived, Departed, LossReason, StandingBy
from . import messages as wire
from .effects import Decision, HangUp, Peer, Tell
from .limits import MAX_SPARES
from .seating import plan_seats

_NAMED_HOSTS = 32


class Bench:
    def __init__(self, leader: wire.Join) -> None:
        self.joins: dict[Peer, wire.Join] = {}
        self.holders_are_overdue = False
        self._leader = leader
        self._by_ticket: dict[str, Peer] = {}
        self._gave_up: dict[Peer, wire.Join] = {}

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
        return [*decisions, Tell((peer,), welcome), Arrived(join.host, join.pid)]

    def take(self, peer: Peer) -> wire.Join:
        join = self.joins.pop(peer)
        self._by_ticket.pop(join.ticket, None)
        return join

    def remove(self, peer: Peer, reason: LossReason, detail: str) -> list[Decision]:
        join = self.take(peer)
        return [HangUp((peer,)), Departed(join.host, join.pid, reason, detail)]

    def gave_up(self, peer: Peer) -> list[Decision]:
        """Its deadline has passed. It is remembered, so that it is not counted as missing."""
        if len(self._gave_up) < self._leader.nnodes:
            self._gave_up[peer] = self.joins[peer]
        return self.remove(peer, LossReason.LEFT, "its deadline passed")

    def keep_as_spare(self, peer: Peer, assembled: wire.Assembled) -> list[Decision]:
        join, spare = self.joins[peer], wire.Spare(assembled.id, assembled.attempt)
        return [Tell((peer,), spare), StandingBy(join.host, join.pid)]

    def plan(self, fixed: Mapping[int, wire.Join]) -> dict[int, Peer]:
        return plan_seats(self._leader, fixed, self.joins, overdue=self.holders_are_overdue)

    def plan_if_all_had_stayed(self, fixed: Mapping[int, wire.Join]) -> dict[int, Peer]:
        joins = self._gave_up | self.joins
        return plan_seats(self._leader, fixed, joins, overdue=self.holders_are_overdue)

    def notes(self) -> list[str]:
        """For a timeout's message, since a missing rank alone does not say which host it is."""
        if not (count := len(self._gave_up) + len(self.joins)):
            return []
        joins = itertools.chain(self._gave_up.values(), self.joins.values())
        hosts = ", ".join(join.host[:100] for join in itertools.islice(joins, _NAMED_HOSTS))
        more = f" and {count - _NAMED_HOSTS} more" if count > _NAMED_HOSTS else ""
        return [f"those that came without a rank were on {hosts}{more}"]
