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

The leader's own rank is the peer `LOCAL`, with no privileges: it sends and receives the same
messages as any worker. This module knows nothing of bytes or time. `LeaderEndpoint` adds those.
"""

from enum import StrEnum

from msgspec import Struct

from .._events import Dropped, EndingKind, Event, Joined, LossReason, RefusalReason, Refused
from .._util.text import clip, name_process, name_ranks, to_ranges
from . import messages as wire
from .channels import Relay
from .collectives import Turn
from .effects import LOCAL, Peer
from .limits import MAX_DETAIL_CHARS
from .losses import ProtocolError
from .member import blame_leader
from .roster import Roster, who_lacks
from .terms import disagreement

_KEPT_NOTES = 8
_NAMED_RANKS = 32
_RANGES_IN_A_ROLL = 32
_OWN_CAUSES = (EndingKind.LEFT, EndingKind.RAISED, EndingKind.CANCELLED, EndingKind.SHUTDOWN)


class Tell(Struct):
    peers: tuple[Peer, ...]
    message: wire.Message


class HangUp(Struct):
    peers: tuple[Peer, ...]


class PingHolder(Struct):
    """Ping `holder`, and then tell `holder_pinged` whether it answered."""

    claimant: Peer
    holder: Peer


Decision = Tell | HangUp | PingHolder | Event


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
        self.turn = Turn(me.nnodes)
        self.assembled: wire.Assembled | None = None
        self.verdict: wire.End | None = None
        self._relay: Relay | None = None  # These two, once assembled.
        self._roster: Roster | None = None
        self._stop_requested = False
        self._gave_up: set[int] = set()
        self._culprits: wire.Ranges = []  # A cache, as thousands may give up at once.
        self._notes: dict[str, None] = {}

    # Seating

    @property
    def full(self) -> bool:
        return len(self.seats) == self.me.nnodes

    @property
    def empty_seats(self) -> int:
        return self.me.nnodes - len(self.seats)

    def missing(self) -> set[int]:
        return set(range(self.me.nnodes)) - self.seats.keys()

    def is_seated(self, peer: Peer) -> bool:
        return peer in self.claims and self.seats.get(self.claims[peer].rank) == peer

    def workers(self) -> tuple[Peer, ...]:
        return tuple(self.seats.values())[1:]

    def welcome(self, kind: type[wire.Welcome]) -> wire.Welcome:
        me = self.me
        return kind(wire.VERSION, me.host, me.pid, me.silence_timeout, me.features)

    def join(self, peer: Peer, join: wire.Join, *, peer_closed: bool = False) -> list[Decision]:
        """`peer_closed` says that the end of the stream was right behind the `join`."""
        if self.phase is LeaderPhase.ENDED:
            # Even a misfit: the next leader on this port may be the one that it wants.
            return self._retry((peer,))
        if problem := disagreement(self.me, join):
            return self._refuse(peer, join, *problem)
        if peer_closed:  # It tired of waiting for us, and will have dialled again.
            return [HangUp((peer,))]
        self.claims[peer] = join
        if (holder := self.seats.get(join.rank)) is not None:
            return [Tell((peer,), self.welcome(wire.Wait)), PingHolder(peer, holder)]
        self.seats[join.rank] = peer
        self._gave_up.discard(join.rank)
        self._culprits = []
        return [Tell((peer,), self.welcome(wire.Seated)), Joined(join.rank, join.host, join.pid)]

    def holder_pinged(self, claimant: Peer, holder: Peer, answered: bool) -> list[Decision]:
        if (join := self.claims.pop(claimant, None)) is None:
            return []
        if answered and self.is_seated(holder):
            seated = self.claims[holder]
            return self._refuse(
                claimant,
                join,
                RefusalReason.DUPLICATE,
                f"{name_process(join.rank, join.host, join.pid)} claims the seat of "
                f"{name_process(seated.rank, seated.host, seated.pid)}, which is alive",
            )
        if self.phase is LeaderPhase.RUNNING:
            # The holder may have an excuse. If not, its silence will end the replica.
            return self._retry((claimant,))
        dropped = self.lost(holder, LossReason.SILENT, "it did not answer a ping")
        return dropped + self.join(claimant, join)

    def turned_away(self, refused: Refused) -> list[Decision]:
        """Remember a refusal, as a likely reason why somebody is missing."""
        self._note(f"refused {refused.host}: {refused.detail}")
        return [refused]

    def roll_call(self) -> list[Decision]:
        missing = to_ranges(self.missing())
        joined = len(self.seats) - 1
        return [
            Tell(self.workers(), wire.Roll(joined, missing[:_RANGES_IN_A_ROLL])),
            Tell((LOCAL,), wire.Roll(joined, missing)),
        ]

    def assemble(self, replica_id: str, address: str) -> list[Decision]:
        """`address` is the leader's own."""
        assert self.full
        self.phase = MOVES[self.phase, "assemble"]
        joins = [self.claims[self.seats[rank]] for rank in range(self.me.nnodes)]
        lacking = who_lacks(self.me.features, joins)
        self._relay = Relay(self.me.nnodes, lacking.get(wire.CHANNELS, []))
        self._roster = Roster(joins, address)
        attempt = max(join.attempt for join in joins)
        self.assembled = wire.Assembled(replica_id, attempt, address, lacking)
        return [self._tell_all(self.assembled)]

    # What peers say and do

    def receive(self, peer: Peer, message: wire.Message) -> list[Decision]:
        if self.phase is LeaderPhase.ENDED:
            return []
        if not self.is_seated(peer):  # A claimant has nothing to say but goodbye.
            return [HangUp((peer,))] if self.claims.pop(peer, None) else []
        try:
            if self.phase is LeaderPhase.ASSEMBLING:
                return self._receive_assembling(peer, message)
            return self._receive_running(self.claims[peer].rank, message)
        except ProtocolError as error:
            return self.lost(peer, LossReason.PROTOCOL, str(error))

    def lost(self, peer: Peer, reason: LossReason, detail: str) -> list[Decision]:
        if self.phase is LeaderPhase.ENDED:
            return []
        if not self.is_seated(peer):
            self.claims.pop(peer, None)
            return []
        join = self.claims[peer]
        if self.phase is LeaderPhase.RUNNING:
            return self._end(reason, join.rank, detail)
        del self.claims[peer], self.seats[join.rank]
        if join.rank not in self._gave_up:
            self._culprits = []
            self._note(f"dropped {name_process(join.rank, join.host, join.pid)}: {detail}")
        return [HangUp((peer,)), Dropped(join.rank, join.host, join.pid, reason, detail)]

    def _receive_assembling(self, peer: Peer, message: wire.Message) -> list[Decision]:
        match message:
            case wire.GiveUp() if peer == LOCAL:
                return [self._tell_all(self._timed_out()), *self._dismiss_everybody("abandon")]
            case wire.Leave() if peer == LOCAL:
                return self._dismiss_everybody("abandon")  # Workers dial for the next leader.
            case wire.GiveUp():
                answer = Tell((peer,), self._timed_out())
                self._gave_up.add(self.claims[peer].rank)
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
            return self._end(leave.kind, rank, leave.detail, leave.data)
        if leave.kind in (EndingKind.SILENT, EndingKind.PROTOCOL):
            return self._end(leave.kind, 0, blame_leader(rank, leave.detail))
        said = f": {leave.detail}" if leave.detail else ""
        raise ProtocolError(f"it left for the unknown reason {leave.kind!r}{said}")

    # Ending

    def _end(self, kind: str, rank: int, detail: str, data: object = None) -> list[Decision]:
        """Record the verdict. This is the one place that does."""
        who = self.claims[self.seats[rank]]
        detail = clip(detail, MAX_DETAIL_CHARS)
        self.verdict = wire.End(kind, rank, who.host, who.pid, detail, data)
        return [self._tell_all(self.verdict), *self._dismiss_everybody("verdict")]

    def _dismiss_everybody(self, move: str) -> list[Decision]:
        self.phase = MOVES[self.phase, move]
        claimants = tuple(sorted(self.claims.keys() - self.seats.values()))
        for claimant in claimants:
            del self.claims[claimant]
        return [HangUp(self.workers()), *self._retry(claimants)]

    def _timed_out(self) -> wire.TimedOut:
        # Deadlines pass one after another. Whoever waited out theirs is not the cause.
        if not self._culprits:
            self._culprits = to_ranges((self.missing() - self._gave_up) or self._gave_up)
        notes = list(self._notes)
        if self._gave_up:
            many = len(self._gave_up) > _NAMED_RANKS
            who = f"{len(self._gave_up)} ranks" if many else name_ranks(self._gave_up)
            notes.append(f"{who} joined, but reached a deadline earlier")
        return wire.TimedOut(self._culprits, notes)

    def _tell_all(self, message: wire.Message) -> Tell:
        return Tell((*self.workers(), LOCAL), message)

    def _retry(self, peers: tuple[Peer, ...]) -> list[Decision]:
        retry = wire.Retry(wire.VERSION, "it is still in an earlier assembly of the replica")
        return [Tell(peers, retry), HangUp(peers)] if peers else []

    def _refuse(
        self, peer: Peer, join: wire.Join, why: RefusalReason, detail: str
    ) -> list[Decision]:
        detail = clip(detail, MAX_DETAIL_CHARS)
        return [
            Tell((peer,), wire.Refused(wire.VERSION, why, detail)),
            HangUp((peer,)),
            *self.turned_away(Refused(join.rank, join.host, why, detail)),
        ]

    def _note(self, note: str) -> None:
        self._notes[clip(note, 1000)] = None
        if len(self._notes) > _KEPT_NOTES:
            del self._notes[next(iter(self._notes))]
