"""The processes that the leader holds without a seat: those with no rank yet, and the spares.

They are the same thing at different times. A process that claims no rank waits here until there
is somebody for every seat. `plan.py` says who gets which. Whoever is left over stays here as
a spare, and is joined by anybody who comes later.

Nothing depends on a spare, so losing one ends nothing. Nor does it ever enter a live replica,
whose ranks have already built their work on who is there. It is sent the verdict like everybody
else, and after a failure it dials again, to wait here for a seat in the next assembly.
"""

from collections.abc import Mapping

from .._core.link import Link
from .._wire import messages as wire
from .._wire.limits import MAX_SPARES
from .plan import plan_seats


class UnseatedPeers:
    def __init__(self, leader: wire.Join) -> None:
        self.joins: dict[Link, wire.Join] = {}
        self.by_ticket: dict[str, Link] = {}
        self.overdue = False  # Whether the last assembly's ranks have had their time to come back.
        self._leader = leader
        self._plan: dict[int, Link] | None = None  # A cache, as it is asked for after every beat.

    def has_room_for(self, join: wire.Join, seated: int) -> bool:
        # Spares that came first must not be able to keep a survivor out.
        had_a_seat = seated < self._leader.nnodes and join.previous and join.previous.rank
        most = self._leader.nnodes * (2 if had_a_seat else 1) + MAX_SPARES
        return seated + len(self.joins) < most

    def add(self, link: Link, join: wire.Join) -> None:
        if join.automatic:
            self.by_ticket[join.ticket] = link
        self.joins[link] = join
        self.forget_plan()

    def remove(self, link: Link) -> wire.Join:
        join = self.joins.pop(link)
        self.by_ticket.pop(join.ticket, None)
        self.forget_plan()
        return join

    def plan(self, seated: Mapping[int, wire.Join]) -> dict[int, Link]:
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
