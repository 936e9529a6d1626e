"""The leader's decisions: who gets a seat, when all are there, and what the verdict is.

Ranks cannot agree among themselves on who is there or who failed first, because each sees
things happen in another order. So one of them decides for all. Everything that happens reaches
`LeaderState` one thing at a time, and that order is the truth.

Its life has two halves, in which a loss means opposite things:

- While assembling, nobody has started, so a loss is forgiven. The seat is freed, and the worker
  may come back. A scheduler can then restart one slow node without failing the others.
- Once running, the ranks depend on each other. The first loss is the verdict, and all are told.
  Whatever follows is a consequence, and is ignored.

A second claim to a seat is a mistake, or it is the replacement of a holder whose death we have
not noticed yet. Refusing both kinds would fail a job for having restarted quickly, and seating
both would let a mistake evict a healthy rank. So the leader first asks whether the holder lives.

A process that claims no rank waits on the `Bench`. It is given a seat at assembly, or stays there
as a spare. From then on, a seat is a seat, however it was come by.

The leader's own rank is the peer `LOCAL`, with no privileges: it sends and receives the same
messages as any worker. This module knows nothing of bytes or time. `LeaderEndpoint` adds those.
"""

from enum import StrEnum

from msgspec.structs import replace

from .._events import Dropped, EndingKind, Joined, LossReason, RefusalReason, Refused
from .._util.text import clip, to_ranges
from . import messages as wire
from .absences import Absences
from .bench import Bench
from .channels import Relay
from .collectives import Turn
from .effects import LOCAL, Decision, HangUp, Peer, PingHolder, StepDown, Tell
from .limits import MAX_DETAIL_CHARS, MAX_FREE_RANGES, MAX_SPARES
from .losses import ProtocolError
from .member import blame_leader
from .roster import Roster, who_lacks
from .seating import should_give_way
from .terms import disagreement, is_for_the_next_leader

_STILL_BUSY = "it is still in an earlier assembly of the replica"
_RANGES_IN_A_ROLL = 32
_OWN_CAUSES = (EndingKind.LEFT, EndingKind.RAISED, EndingKind.CANCELLED, EndingKind.SHUTDOWN)


class LeaderPhase(StrEnum):
    ASSEMBLING = "assembling"
    RUNNING = "running"
    ENDED = "ended"


MOVES = {
    (LeaderPhase.ASSEMBLING, "assemble"): LeaderPhase.RUNNING,
    (LeaderPhase.ASSEMBLING, "abandon"): LeaderPhase.ENDED,
    (LeaderPhase.RUNNING, "verdict"): LeaderPhase.ENDED,
}


class LeaderState:
    def __init__(self, me: wire.Join) -> None:
        self.me = me
        self.phase = LeaderPhase.ASSEMBLING
        self.claims: dict[Peer, wire.Join] = {LOCAL: me}  # Of those seated, and those waiting.
        self.seats: dict[int, Peer] = {0: LOCAL}  # By rank, in the order of seating.
        self._seated: dict[int, wire.Join] = {0: me}  # Their claims, by rank.
        self.bench = Bench(me)
        self.turn = Turn(me.nnodes)
        self.assembled: wire.Assembled | None = None
        self.verdict: wire.End | None = None
        self._relay: Relay | None = None  # These two, once assembled.
        self._roster: Roster | None = None
        self._stop_requested = False
        self._leaving: set[int] = set()  # The ranks that have given notice.
        self._absences = Absences(me)

    # Seating

    @property
    def full(self) -> bool:
        """Whether there is somebody for every seat."""
        if self.empty_seats:  # Which is quicker to tell than making a plan.
            return False
        return len(self.seats) + len(self.bench.plan(self._seated)) == self.me.nnodes

    @property
    def empty_seats(self) -> int:
        """At least so many workers have yet to come."""
        return max(self.me.nnodes - len(self.seats) - len(self.bench.joins), 0)

    def missing(self) -> set[int]:
        return set(range(self.me.nnodes)).difference(self.seats, self.bench.plan(self._seated))

    def is_seated(self, peer: Peer) -> bool:
        return peer in self.claims and self.seats.get(self.claims[peer].rank) == peer

    def workers(self) -> tuple[Peer, ...]:
        return tuple(self.seats.values())[1:]

    def connected(self) -> tuple[Peer, ...]:
        """The workers, and those on the bench."""
        return (*self.workers(), *self.bench.joins)

    def would_start(self, peer: Peer) -> bool:
        """Whether it has a seat, or would be given one now."""
        return self.is_seated(peer) or peer in self.bench.plan(self._seated).values()

    def welcome(self, kind: type[wire.Welcome]) -> wire.Welcome:
        me = self.me
        return kind(wire.VERSION, me.host, me.pid, me.silence_timeout, me.features)

    def join(self, peer: Peer, join: wire.Join, *, peer_closed: bool = False) -> list[Decision]:
        """`peer_closed` says that the end of the stream was right behind the `join`."""
        if self.phase is LeaderPhase.ENDED or is_for_the_next_leader(self.me, join):
            # Even a misfit: the next leader on this port may be the one that it wants.
            return self._retry((peer,))
        if problem := disagreement(self.me, join):
            return self._refuse(peer, join, *problem)
        if peer_closed:  # It tired of waiting for us, and will have dialled again.
            return [HangUp((peer,))]
        self._absences.came(join)
        holder = self.seats.get(join.rank)
        # If its seat went to an automatic rank, it is late and no duplicate, so it can be a spare.
        is_late = holder is not None and self.claims[holder].automatic
        if join.automatic or (is_late and wire.SEATS in join.features):
            return self._put_on_bench(peer, join)
        if holder is not None:
            self.claims[peer] = join
            return [Tell((peer,), self.welcome(wire.Wait)), PingHolder(peer, holder)]
        return self._seat(peer, join, self.welcome(wire.Seated))

    def _seat(self, peer: Peer, join: wire.Join, word: wire.Message) -> list[Decision]:
        self.claims[peer] = self._seated[join.rank] = join
        self.seats[join.rank] = peer
        self.bench.forget_plan()
        return [Tell((peer,), word), Joined(join.rank, join.host, join.pid)]

    def _put_on_bench(self, peer: Peer, join: wire.Join) -> list[Decision]:
        if self.phase is LeaderPhase.ASSEMBLING and should_give_way(self.me, join):
            return [*self._retry((peer,)), *self._dismiss_everybody("abandon"), StepDown()]
        if not self.bench.has_room_for(join, len(self.seats)):
            return self._retry((peer,), f"it already holds {MAX_SPARES} spares")
        decisions = self.bench.add(peer, join, self.welcome(wire.Standby))
        if self.assembled is not None:
            decisions += self.bench.keep_as_spare(peer, self.assembled)
        return decisions

    def holder_pinged(self, claimant: Peer, holder: Peer, answered: bool) -> list[Decision]:
        if (join := self.claims.pop(claimant, None)) is None:
            return []
        if answered and self.is_seated(holder):
            seated = self.claims[holder]
            return self._refuse(
                claimant,
                join,
                RefusalReason.DUPLICATE,
                f"a worker ({join.host}, pid {join.pid}) claims seat {join.rank}, "
                f"whose holder ({seated.host}, pid {seated.pid}) is alive",
            )
        if self.phase is LeaderPhase.RUNNING:
            # The holder may have an excuse. If not, its silence will end the replica.
            return self._retry((claimant,))
        dropped = self.lost(holder, LossReason.SILENT, "it did not answer a ping")
        return dropped + self.join(claimant, join)

    def turned_away(self, refused: Refused) -> list[Decision]:
        """Remember a refusal, as a likely reason why somebody is missing."""
        self._absences.note(f"refused {refused.host}: {refused.detail}")
        return [refused]

    def roll_call(self) -> list[Decision]:
        missing = to_ranges(ranks := self.missing())
        joined = self.me.nnodes - 1 - len(ranks)
        return [
            Tell(self.connected(), wire.Roll(joined, missing[:_RANGES_IN_A_ROLL])),
            Tell((LOCAL,), wire.Roll(joined, missing)),
        ]

    def assemble(self, replica_id: str, address: str) -> list[Decision]:
        """`address` is the leader's own."""
        assert self.full
        decisions: list[Decision] = []
        for rank, peer in sorted(self.bench.plan(self._seated).items()):
            decisions += self._seat(
                peer, replace(self.bench.take(peer), rank=rank), wire.Seat(rank)
            )
        self.phase = MOVES[self.phase, "assemble"]
        joins = [self._seated[rank] for rank in range(self.me.nnodes)]
        lacking = who_lacks(self.me.features, joins)
        self._relay = Relay(self.me.nnodes, lacking.get(wire.CHANNELS, []))
        self._roster = Roster(joins, address)
        attempt = max(join.attempt for join in joins)
        self.assembled = wire.Assembled(replica_id, attempt, address, lacking)
        decisions.append(self._tell_all(self.assembled))
        for peer in self.bench.joins:
            decisions += self.bench.keep_as_spare(peer, self.assembled)
        return decisions

    # What peers say and do

    def receive(self, peer: Peer, message: wire.Message) -> list[Decision]:
        if self.phase is LeaderPhase.ENDED:
            return []
        on_bench = peer in self.bench.joins
        if not (on_bench or self.is_seated(peer)):  # A claimant has nothing to say but goodbye.
            return [HangUp((peer,))] if self.claims.pop(peer, None) else []
        try:
            if on_bench or self.phase is LeaderPhase.ASSEMBLING:
                return self._receive_waiting(peer, message)
            return self._receive_running(self.claims[peer].rank, message)
        except ProtocolError as error:
            return self.lost(peer, LossReason.PROTOCOL, str(error))

    def lost(self, peer: Peer, reason: LossReason, detail: str) -> list[Decision]:
        if self.phase is LeaderPhase.ENDED:
            return []
        if peer in self.bench.joins:
            self._absences.dropped(peer, self.bench.joins[peer], detail)
            return self.bench.remove(peer, reason, detail)
        if not self.is_seated(peer):
            self.claims.pop(peer, None)
            return []
        join = self.claims[peer]
        if self.phase is LeaderPhase.RUNNING:
            return self._end(reason, join.rank, detail)
        del self.claims[peer], self.seats[join.rank], self._seated[join.rank]
        self.bench.forget_plan()
        self._absences.dropped(peer, join, detail)
        return [HangUp((peer,)), Dropped(join.rank, join.host, join.pid, reason, detail)]

    def _receive_waiting(self, peer: Peer, message: wire.Message) -> list[Decision]:
        """From one that has not started: anybody before assembly, and afterwards a spare."""
        match message:
            case wire.GiveUp() if peer == LOCAL:
                timed_out = self._absences.timed_out(self._seated, self.bench)
                everybody = (*self.connected(), LOCAL)
                return [Tell(everybody, timed_out), *self._dismiss_everybody("abandon")]
            case wire.Leave() if peer == LOCAL:
                return self._dismiss_everybody("abandon")  # Workers dial for the next leader.
            case wire.GiveUp():
                answer = Tell((peer,), self._absences.timed_out(self._seated, self.bench))
                self._absences.gave_up(peer, self.bench.joins.get(peer) or self.claims[peer])
                return [answer, *self.lost(peer, LossReason.LEFT, "its deadline passed")]
            case wire.Leave():
                return self.lost(peer, LossReason.LEFT, message.detail or "it left")
        raise ProtocolError(f"an unexpected {wire.tag(message)!r} before assembly")

    def _receive_running(self, rank: int, message: wire.Message) -> list[Decision]:
        match message:
            case wire.Call():
                return self._call(rank, message)
            case wire.Post() | wire.Credit() if self._relay:
                ranks, passed_on = self._relay.pass_on(rank, message)
                return [Tell(tuple(map(self.seats.__getitem__, ranks)), passed_on)]
            case wire.Who() if self._roster:
                return [Tell((self.seats[rank],), self._roster.next_page(rank))]
            case wire.Stop():
                first, self._stop_requested = not self._stop_requested, True
                return [self._tell_all(message)] if first else []
            case wire.Notice():
                self._leaving.add(rank)
                return []
            case wire.GiveUp():  # It crossed `assembled`. That rank will not start.
                return self._end(EndingKind.CANCELLED, rank, "its deadline passed at assembly")
            case wire.Leave():
                return self._leave(rank, message)
        raise ProtocolError(f"an unexpected {wire.tag(message)!r} after assembly")

    def _call(self, rank: int, call: wire.Call) -> list[Decision]:
        self.turn.add(rank, call)
        if not self.turn.complete:
            return []
        answer = self.turn.answer()
        self.turn = Turn(self.me.nnodes)
        return [self._tell_all(answer)] if answer else self._end(EndingKind.FINISHED, rank, "")

    def _leave(self, rank: int, leave: wire.Leave) -> list[Decision]:
        # The last rank to be done need not call finish(), as there is nobody left to wait for.
        if leave.kind == EndingKind.LEFT and len(self.turn.finishers() | {rank}) == self.me.nnodes:
            return self._end(EndingKind.FINISHED, rank, "")
        if leave.kind in _OWN_CAUSES:
            return self._end(leave.kind, rank, leave.detail, leave.data, leave.exception)
        if leave.kind in (EndingKind.SILENT, EndingKind.PROTOCOL):
            return self._end(leave.kind, 0, blame_leader(rank, leave.detail))
        said = f": {leave.detail}" if leave.detail else ""
        raise ProtocolError(f"it left for the unknown reason {leave.kind!r}{said}")

    # Ending

    def _end(
        self, kind: str, rank: int, detail: str, data: object = None, exception: bool = False
    ) -> list[Decision]:
        """Record the verdict. This is the one place that does."""
        who = self._seated[rank]
        detail = clip(detail, MAX_DETAIL_CHARS)
        leaving = to_ranges(self._leaving)[:MAX_FREE_RANGES]
        self.verdict = wire.End(kind, rank, who.host, who.pid, detail, data, leaving, exception)
        return [Tell((*self.connected(), LOCAL), self.verdict), *self._dismiss_everybody("verdict")]

    def _dismiss_everybody(self, move: str) -> list[Decision]:
        self.phase = MOVES[self.phase, move]
        claimants = tuple(sorted(self.claims.keys() - self.seats.values()))
        for claimant in claimants:
            del self.claims[claimant]
        return [HangUp(self.connected()), *self._retry(claimants)]

    def _tell_all(self, message: wire.Message) -> Tell:
        return Tell((*self.workers(), LOCAL), message)

    def _retry(self, peers: tuple[Peer, ...], why: str = _STILL_BUSY) -> list[Decision]:
        return [Tell(peers, wire.Retry(wire.VERSION, why)), HangUp(peers)] if peers else []

    def _refuse(
        self, peer: Peer, join: wire.Join, why: RefusalReason, detail: str
    ) -> list[Decision]:
        detail = clip(detail, MAX_DETAIL_CHARS)
        last_rank = join.previous.rank if join.previous else None
        rank = last_rank if join.automatic else join.rank
        return [
            Tell((peer,), wire.Refused(wire.VERSION, why, detail)),
            HangUp((peer,)),
            *self.turned_away(Refused(rank, join.host, why, detail)),
        ]
