"""What the leader does with a checked `join`: seat it, hold it without a seat, or test its claim.

A process that claims no rank waits among the `UnseatedPeers`. It is given a seat at assembly, or
stays there as a spare. From then on, a seat is a seat, however it was come by.

A second claim to a seat is a mistake, or it is the replacement of a holder whose death we have
not noticed yet. Refusing both kinds would fail a job for having restarted quickly, and seating
both would let a mistake evict a healthy rank. So the leader first asks whether the holder lives.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from .._core.effects import Peer, StopListening
from .._core.leader import Leader
from .._core.link import Link, Timer
from .._core.member import Phase
from .._events import Arrived, Departed, LossReason, RefusalReason, Refused, StandingBy
from .._services.dispatch import Services
from .._util.text import clip
from .._wire import messages as wire
from .._wire.limits import MAX_DETAIL_CHARS, MAX_SPARES
from .._wire.timers import GRACE_SECONDS
from .absences import Absences
from .plan import should_give_way
from .unseated import UnseatedPeers

STILL_BUSY = "it is still in an earlier assembly of the replica"
_BEFORE_GIVING_UP_SECONDS = 5.0


class Claim(NamedTuple):
    """A second claim to a seat. The `holder` has been pinged, to see if it is alive."""

    link: Link
    join: wire.Join
    holder: Link
    token: int
    timer: Timer


class SeatingLeader(Leader):
    services: Services

    def __init__(
        self, me: wire.Join, id: str, seat_timeout: float, now: float, gives_up_at: float = math.inf
    ) -> None:
        super().__init__(me, Services(me.nnodes), id, now)
        self.unseated = UnseatedPeers(me)
        self.claims: dict[Peer, Claim] = {}  # By claimant.
        self.has_stepped_down = False
        self._absences = Absences(me)
        self._gives_up_at = gives_up_at
        # If we are stalled when this runs out, survivors may be waiting for us to accept them.
        self._seats_held = Timer(now + seat_timeout, grace=me.silence_timeout / 2)
        self.schedule(self._seats_held.deadline)

    # Arriving

    def join(self, peer: Peer, join: wire.Join, own_address: str, now: float) -> Link:
        """Take in a process that has been admitted. It reached us at `own_address`."""
        link = self.open_link(peer, join.silence_timeout, now)
        self.own_addresses[peer] = own_address
        self._place(link, join, now)
        if join.time_left is not None and not link.hung_up:
            self._release_seats_within(join.time_left, now)
        if join.last_in_line and not link.hung_up:
            # Its turn comes when the seats are released, which must be before our own deadline.
            self._release_seats_within(self._gives_up_at - now, now)
        self.review(now)
        return link

    def _place(self, link: Link, join: wire.Join, now: float) -> None:
        self._absences.came(join)
        holder = self.seats.get(join.rank)
        # If its seat went to an automatic rank, it is late and no duplicate, so it can be a spare.
        is_late = holder is not None and self.joins[join.rank].automatic
        if join.automatic or (is_late and wire.SEATS in join.features):
            self._hold(link, join, now)
        elif holder is None:
            self.seat(link, join, self._welcome(wire.Seated), now)
            self.unseated.forget_plan()
        else:
            link.send(self._welcome(wire.Wait), now)
            timer = Timer(now + self.me.silence_timeout, GRACE_SECONDS)
            self.claims[link.peer] = Claim(link, join, holder, holder.ping(now), timer)
            self.schedule(timer.deadline)

    def _welcome(self, kind: type[wire.Welcome]) -> wire.Welcome:
        me = self.me
        return kind(wire.VERSION, me.host, me.pid, me.silence_timeout, me.features)

    def _retry(self, link: Link, why: str, now: float) -> None:
        link.send(wire.Retry(wire.VERSION, why), now)
        self.hang_up(link, now)

    def turned_away(self, refused: Refused) -> None:
        """Report a refusal, and remember it as a likely reason why somebody is missing."""
        self._absences.note(f"refused {refused.host}: {refused.detail}")
        self.effects.append(refused)

    def suspect_other_leaders(self, why: str) -> None:
        """Remember that the missing may be leading too, in case assembly times out."""
        self._absences.other_leaders = why

    @property
    def empty_seats(self) -> int:
        """At least so many workers have yet to come."""
        return max(self.me.nnodes - len(self.joins) - len(self.unseated.joins), 0)

    # Waiting without a seat

    def _hold(self, link: Link, join: wire.Join, now: float) -> None:
        if self.assembled is None and should_give_way(self.me, join):
            self._retry(link, STILL_BUSY, now)
            self._step_down(now)
            return
        if not self.unseated.has_room_for(join, len(self.joins)):
            self._retry(link, f"it already holds {MAX_SPARES} spares", now)
            return
        # A process that lost its connection may be back before we have noticed. It must not be
        # counted twice, or it would be given two seats.
        earlier = self.unseated.by_ticket.get(join.ticket)
        if earlier is not None:
            self._let_go(earlier, LossReason.DISCONNECTED, "it dialled again", now)
        self.unseated.add(link, join)
        link.send(self._welcome(wire.Standby), now)
        self.effects.append(Arrived(join.host, join.pid))
        if self.assembled is not None:
            self._keep_as_spare(link, now)
            self.services.silence.tell_newcomer(self, link, now)

    def _keep_as_spare(self, link: Link, now: float) -> None:
        join, assembled = self.unseated.joins[link], self.assembled
        assert assembled is not None
        link.send(wire.Spare(assembled.id, assembled.attempt), now)
        self.effects.append(StandingBy(join.host, join.pid))

    def _let_go(self, link: Link, reason: LossReason, detail: str, now: float) -> None:
        join = self.unseated.remove(link)
        self.hang_up(link, now)
        self.effects.append(Departed(join.host, join.pid, reason, detail))

    def _step_down(self, now: float) -> None:
        self.has_stepped_down = True
        self.move("leave")
        self.dismiss_everybody(now)
        self.close(now)
        self.effects.append(StopListening())

    def _release_seats_within(self, time_left: float, now: float) -> None:
        """Waiting for one survivor is no use if another gives up meanwhile."""
        latest = now + max(time_left / 2, time_left - _BEFORE_GIVING_UP_SECONDS)
        if latest < self._seats_held.deadline:
            self._seats_held.reset(latest)

    # Second claims

    def _settle(self, claim: Claim, now: float) -> None:
        """The holder has answered, or has gone, or has had its time."""
        link, join, holder = claim.link, claim.join, claim.holder
        del self.claims[link.peer]
        if holder.rank is not None and holder.pings_answered >= claim.token:
            seated = self.joins[join.rank]
            detail = (
                f"a worker ({join.host}, pid {join.pid}) claims seat {join.rank}, "
                f"whose holder ({seated.host}, pid {seated.pid}) is alive"
            )
            detail = clip(detail, MAX_DETAIL_CHARS)
            link.send(wire.Refused(wire.VERSION, RefusalReason.DUPLICATE, detail), now)
            self.hang_up(link, now)
            self.turned_away(Refused(join.rank, join.host, RefusalReason.DUPLICATE, detail))
        elif self.assembled is not None:
            # The holder may have an excuse. If not, its silence will end the replica.
            self._retry(link, STILL_BUSY, now)
        else:
            self.drop(holder, LossReason.SILENT, "it did not answer a ping", now)
            self._place(link, join, now)

    # What these peers add to the core's steps

    def audience(self) -> list[Link]:
        return [*self.seats.values(), *self.unseated.joins]

    def reserved(self) -> Mapping[int, Link]:
        return self.unseated.plan(self.joins)

    def hear_waiting(self, link: Link, message: wire.Message, now: float) -> None:
        if self.claims.pop(link.peer, None):  # A claimant has nothing to say but goodbye.
            self.hang_up(link, now)
        else:
            super().hear_waiting(link, message, now)

    def answer_give_up(self, link: Link, now: float) -> None:
        super().answer_give_up(link, now)
        join = self.unseated.joins[link] if link.rank is None else self.joins[link.rank]
        self._absences.gave_up(join)

    def forgive(self, link: Link, reason: LossReason, detail: str, now: float) -> None:
        self.claims.pop(link.peer, None)
        if link in self.unseated.joins:
            self._absences.dropped(self.unseated.joins[link], detail)
            self._let_go(link, reason, detail, now)
            return
        if link.rank is not None:
            self._absences.dropped(self.joins[link.rank], detail)
            self.unseated.forget_plan()
        super().forgive(link, reason, detail, now)

    def explain_timeout(self) -> wire.TimedOut:
        return self._absences.explain(self.joins, self.unseated)

    def tick(self, now: float) -> None:
        for claim in list(self.claims.values()):
            if claim.timer.expired(now):
                self._settle(claim, now)
        super().tick(now)
        for claim in self.claims.values():
            self.schedule(claim.timer.deadline)

    def review(self, now: float) -> None:
        for claim in list(self.claims.values()):
            if not claim.holder.is_yet_to_answer(claim.token):
                self._settle(claim, now)
        if self.phase is Phase.SEATED and not self.unseated.overdue:
            if self._seats_held.expired(now):
                self.unseated.stop_waiting_for_survivors()
            else:
                self.schedule(self._seats_held.deadline)
        super().review(now)

    def assemble(self, now: float) -> None:
        for rank, link in sorted(self.reserved().items()):
            self.seat(link, replace(self.unseated.remove(link), rank=rank), wire.Seat(rank), now)
        super().assemble(now)
        for link in self.unseated.joins:
            self._keep_as_spare(link, now)

    def dismiss_everybody(self, now: float) -> None:
        for claim in self.claims.values():
            claim.link.send(wire.Retry(wire.VERSION, STILL_BUSY), now)
        self.claims.clear()
        super().dismiss_everybody(now)
