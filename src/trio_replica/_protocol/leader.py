"""The leader's decisions: who gets a seat, when all are there, and what the verdict is.

Each method takes one thing that happened and returns what to do about it. A peer is just a
number for a connection. The leader's own rank is the peer `LOCAL`, with no privileges: it
sends and receives the same messages as any worker.
"""

from enum import StrEnum
from typing import NamedTuple

from .._events import Dropped, EndingKind, Event, Joined, LossReason, RefusalReason, Refused
from .._util.text import clip, name_process, name_ranks, to_ranges
from . import messages as wire
from .codec import ProtocolError
from .limits import MAX_DETAIL_CHARS
from .member import blame_leader
from .terms import disagreement
from .turn import Turn

Peer = int
LOCAL: Peer = 0

_KEPT_NOTES = 8
_NAMED_RANKS = 32
_RANGES_IN_A_ROLL = 32
_OWN_CAUSES = (EndingKind.LEFT, EndingKind.RAISED, EndingKind.CANCELLED, EndingKind.SHUTDOWN)


class Send(NamedTuple):
    peers: tuple[Peer, ...]
    message: wire.Message


class HangUp(NamedTuple):
    peers: tuple[Peer, ...]


class Probe(NamedTuple):
    """Ping `holder`, and tell `probed` whether it answered."""

    claimant: Peer
    holder: Peer


Effect = Send | HangUp | Probe | Event


class Phase(StrEnum):
    ASSEMBLING = "assembling"
    RUNNING = "running"
    ENDED = "ended"


MOVES = {
    (Phase.ASSEMBLING, "assemble"): Phase.RUNNING,
    (Phase.ASSEMBLING, "abandon"): Phase.ENDED,
    (Phase.RUNNING, "verdict"): Phase.ENDED,
}


class LeaderState:
    def __init__(self, me: wire.Join) -> None:
        self.me = me
        self.phase = Phase.ASSEMBLING
        self.seats: dict[int, Peer] = {0: LOCAL}
        self.members: dict[Peer, wire.Join] = {LOCAL: me}
        self.claimants: dict[Peer, wire.Join] = {}
        self.turn = Turn(me.nnodes)
        self.assembled: wire.Assembled | None = None
        self.verdict: wire.End | None = None
        self._stop_requested = False
        self._gave_up: set[int] = set()
        self._culprits: wire.Ranges = []  # A cache, as thousands may give up at once.
        self._notes: dict[str, None] = {}

    # Seating

    @property
    def full(self) -> bool:
        return len(self.seats) == self.me.nnodes

    def missing(self) -> set[int]:
        return set(range(self.me.nnodes)) - self.seats.keys()

    def welcome(self, kind: type[wire.Welcome]) -> wire.Welcome:
        return kind(wire.VERSION, self.me.host, self.me.pid, self.me.silence_timeout)

    def join(self, peer: Peer, join: wire.Join) -> list[Effect]:
        if self.phase is Phase.ENDED:
            # Even a misfit: the next leader on this port may be the one that it wants.
            return self._retry((peer,))
        if problem := disagreement(self.me, join):
            return self._refuse(peer, join, *problem)
        if (holder := self.seats.get(join.rank)) is not None:
            self.claimants[peer] = join
            return [Send((peer,), self.welcome(wire.Wait)), Probe(peer, holder)]
        self.seats[join.rank] = peer
        self.members[peer] = join
        self._gave_up.discard(join.rank)
        self._culprits = []
        return [Send((peer,), self.welcome(wire.Seated)), Joined(join.rank, join.host, join.pid)]

    def probed(self, claimant: Peer, holder: Peer, answered: bool) -> list[Effect]:
        if (join := self.claimants.pop(claimant, None)) is None:
            return []
        if answered and (seated := self.members.get(holder)):
            return self._refuse(
                claimant,
                join,
                RefusalReason.DUPLICATE,
                f"{name_process(join.rank, join.host, join.pid)} claims the seat of "
                f"{name_process(seated.rank, seated.host, seated.pid)}, which is alive",
            )
        if self.phase is Phase.RUNNING:
            # The holder may have an excuse. If not, its silence will end the replica.
            return self._retry((claimant,))
        dropped = self.lost(holder, LossReason.SILENT, "it did not answer a ping")
        return dropped + self.join(claimant, join)

    def turned_away(self, refused: Refused) -> list[Effect]:
        """Remember a refusal, as a likely reason why somebody is missing."""
        self._note(f"refused {refused.host}: {refused.detail}")
        return [refused]

    def roll_call(self) -> list[Effect]:
        missing = to_ranges(self.missing())
        joined = len(self.seats) - 1
        return [
            Send(self._workers(), wire.Roll(joined, missing[:_RANGES_IN_A_ROLL])),
            Send((LOCAL,), wire.Roll(joined, missing)),
        ]

    def assemble(self, replica_id: str) -> list[Effect]:
        assert self.full
        self.phase = MOVES[self.phase, "assemble"]
        attempt = max(join.attempt for join in self.members.values())
        self.assembled = wire.Assembled(replica_id, attempt)
        return [self._tell_all(self.assembled)]

    # What peers say and do

    def receive(self, peer: Peer, message: wire.Message) -> list[Effect]:
        if self.phase is Phase.ENDED or peer not in self.members:
            # A claimant has nothing to say but goodbye.
            return [HangUp((peer,))] if self.claimants.pop(peer, None) else []
        try:
            if self.phase is Phase.ASSEMBLING:
                return self._receive_assembling(peer, message)
            return self._receive_running(self.members[peer].rank, message)
        except ProtocolError as error:
            return self.lost(peer, LossReason.PROTOCOL, str(error))

    def lost(self, peer: Peer, reason: LossReason, detail: str) -> list[Effect]:
        self.claimants.pop(peer, None)
        if self.phase is Phase.ENDED or (join := self.members.get(peer)) is None:
            return []
        if self.phase is Phase.RUNNING:
            return self._end(reason, join.rank, detail)
        del self.members[peer], self.seats[join.rank]
        if join.rank not in self._gave_up:
            self._culprits = []
            self._note(f"dropped {name_process(join.rank, join.host, join.pid)}: {detail}")
        return [HangUp((peer,)), Dropped(join.rank, join.host, join.pid, reason, detail)]

    def _receive_assembling(self, peer: Peer, message: wire.Message) -> list[Effect]:
        match message:
            case wire.GiveUp() if peer == LOCAL:
                return [self._tell_all(self._timed_out()), *self._close("abandon")]
            case wire.Leave() if peer == LOCAL:
                return self._close("abandon")  # Workers dial again, for the next leader.
            case wire.GiveUp():
                answer = Send((peer,), self._timed_out())
                self._gave_up.add(self.members[peer].rank)
                return [answer, *self.lost(peer, LossReason.LEFT, "its deadline passed")]
            case wire.Leave():
                return self.lost(peer, LossReason.LEFT, message.detail or "it left")
        raise ProtocolError(f"an unexpected {wire.tag(message)!r} before assembly")

    def _receive_running(self, rank: int, message: wire.Message) -> list[Effect]:
        match message:
            case wire.Call():
                return self._call(rank, message)
            case wire.Stop():
                first, self._stop_requested = not self._stop_requested, True
                return [self._tell_all(message)] if first else []
            case wire.GiveUp():
                return self._end(EndingKind.CANCELLED, rank, "its deadline passed at assembly")
            case wire.Leave():
                return self._leave(rank, message)
        raise ProtocolError(f"an unexpected {wire.tag(message)!r} after assembly")

    def _call(self, rank: int, call: wire.Call) -> list[Effect]:
        self.turn.add(rank, call)
        if not self.turn.complete:
            return []
        answer = self.turn.answer()
        self.turn = Turn(self.me.nnodes)
        return [self._tell_all(answer)] if answer else self._end(EndingKind.FINISHED, rank, "")

    def _leave(self, rank: int, leave: wire.Leave) -> list[Effect]:
        if leave.kind == EndingKind.LEFT and len(self.turn.finishers() | {rank}) == self.me.nnodes:
            return self._end(EndingKind.FINISHED, rank, "")
        if leave.kind in _OWN_CAUSES:
            return self._end(leave.kind, rank, leave.detail, leave.data)
        if leave.kind in (EndingKind.SILENT, EndingKind.PROTOCOL):
            return self._end(leave.kind, 0, blame_leader(rank, leave.detail))
        raise ProtocolError(f"it left for the unknown reason {leave.kind!r}: {leave.detail}")

    # Ending

    def _end(self, kind: str, rank: int, detail: str, data: object = None) -> list[Effect]:
        """Record the verdict. This is the one place that does."""
        who = self.members[self.seats[rank]]
        detail = clip(detail, MAX_DETAIL_CHARS)
        self.verdict = wire.End(kind, rank, who.host, who.pid, detail, data)
        return [self._tell_all(self.verdict), *self._close("verdict")]

    def _close(self, move: str) -> list[Effect]:
        self.phase = MOVES[self.phase, move]
        claimants, self.claimants = tuple(self.claimants), {}
        return [HangUp(self._workers()), *self._retry(claimants)]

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

    def _workers(self) -> tuple[Peer, ...]:
        return tuple(self.members)[1:]

    def _tell_all(self, message: wire.Message) -> Send:
        return Send((*self._workers(), LOCAL), message)

    def _retry(self, peers: tuple[Peer, ...]) -> list[Effect]:
        retry = wire.Retry(wire.VERSION, "it is still in an earlier assembly of the replica")
        return [Send(peers, retry), HangUp(peers)] if peers else []

    def _refuse(self, peer: Peer, join: wire.Join, why: RefusalReason, detail: str) -> list[Effect]:
        detail = clip(detail, MAX_DETAIL_CHARS)
        return [
            Send((peer,), wire.Refused(wire.VERSION, why, detail)),
            HangUp((peer,)),
            *self.turned_away(Refused(join.rank, join.host, why, detail)),
        ]

    def _note(self, note: str) -> None:
        self._notes[clip(note, 1000)] = None
        if len(self._notes) > _KEPT_NOTES:
            del self._notes[next(iter(self._notes))]
