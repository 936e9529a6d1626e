"""One process: the real decisions, and a stand-in for the trio tasks that carry them out.

The stand-ins follow `_role.py`, `_worker.py` and `_leader.py`, without the clock. Each method is
one step, which no other task can interrupt. Each also keeps a `Record` for the invariants.
"""

from dataclasses import dataclass, replace
from enum import Enum

from trio_replica import LossReason
from trio_replica._protocol import leader as leading
from trio_replica._protocol import messages as wire
from trio_replica._protocol.leader import LOCAL, HangUp, LeaderState, Probe, Send
from trio_replica._protocol.member import MemberState, Phase
from trio_replica._util.text import from_ranges

NNODES = 3


class Violation(Exception):
    """A promise was broken."""


def require(condition, promise):
    if not condition:
        raise Violation(promise)


class Socket(Enum):
    """What a process can do to a connection, other than send a message."""

    HANG_UP = "hang up"
    CLOSE = "close"


@dataclass
class Record:
    """What a process did and saw, taken from its messages and not from its decisions."""

    rank: int
    pid: int
    attempt: int
    assembled: wire.Assembled | None = None
    calls: tuple[wire.Call, ...] = ()
    answers: tuple[wire.Message, ...] = ()
    asked_to_stop: bool = False
    stop_reason: str | None = None
    own_cause: str | None = None
    verdict: wire.End | None = None
    refused: bool = False
    # Once the block is over: `replica.ending`, and the `RankLost` that came out.
    ending: wire.End | None = None
    loss: wire.End | None = None
    # On the leader: who held the seats at assembly, and the first cause that reached it.
    seated: tuple[int, ...] = ()
    first_cause: tuple[str, int] | None = None

    def remains(self):
        """What the checks on other processes still need, once this one is gone."""
        if self.assembled is None:
            return Record(self.rank, self.pid, self.attempt)
        needed = replace(self, answers=(), ending=None, loss=None)
        return needed if self.rank == 0 else replace(needed, verdict=None)


def call_for(op, pid, turn):
    """Each value names its sender and turn, so that a stale or misplaced one shows."""
    if op == "broadcast":
        return wire.Call(op, root=1, value=f"{pid}.{turn}")
    return wire.Call(op, value=f"{pid}.{turn}" if op == "all_gather" else None)


class Rank:
    def __init__(self, rank, pid, attempt):
        self.record = Record(rank, pid, attempt)
        self.member = MemberState(
            wire.Join(wire.VERSION, rank, NNODES, f"host{pid}", pid, 10, attempt=attempt)
        )
        self.alive = True
        self.outbox = []

    # The body

    def call(self, op):
        record = self.record
        record.calls += (call := call_for(op, record.pid, len(record.calls)),)
        self.member.call()
        self.tell_leader(call)

    def stop(self):
        self.record.asked_to_stop = True
        if self.member.request_stop(stop := wire.Stop(f"asked by {self.record.pid}")):
            self.tell_leader(stop)

    def leave(self, kind):
        self.record.own_cause = kind
        if self.member.leave(cause := wire.Leave(kind)):
            self.tell_leader(cause)

    def deadline(self):
        if self.member.give_up():
            self.tell_leader(wire.GiveUp())

    # Following the replica

    def deliver(self, message):
        record, member = self.record, self.member
        member.receive(message)
        record.stop_reason = member.stop_reason
        if member.answer is not None:
            record.answers += (member.answer,)
            member.answer = None
        if isinstance(message, wire.Assembled) and member.phase is Phase.RUNNING:
            record.assembled = member.assembled
        elif isinstance(message, wire.End):
            record.verdict = message
        elif isinstance(message, wire.Refused):
            record.refused = True

    def settle(self):
        """Runs after every step."""
        if self.member.phase is Phase.ENDED:
            self.record.ending = self.member.end
            self.record.loss = self.member.loss(cut_short=self.record.own_cause != "left")


class Worker(Rank):
    def __init__(self, rank, pid, attempt):
        super().__init__(rank, pid, attempt)
        self.peer = None

    def dial(self, peer):
        self.peer = peer
        self.tell_leader(self.member.me)

    def receive(self, peer, message):
        if isinstance(message, wire.Ping):
            self.tell_leader(wire.Pong(message.token))
            return
        self.deliver(message)
        if isinstance(message, wire.Retry):
            self._disconnect()

    def hung_up(self, peer):
        require(not self.record.assembled, "the leader tells every rank before it hangs up")
        self.lost(peer, LossReason.DISCONNECTED)

    def lost(self, peer, reason):
        if last_words := self.member.lost(reason, ""):
            self.tell_leader(last_words)
        self._disconnect()

    def tell_leader(self, message):
        if self.peer is not None:
            self.outbox.append((self.peer, message))

    def _disconnect(self):
        self.tell_leader(Socket.CLOSE)
        self.peer = None

    def settle(self):
        super().settle()
        if self.member.over:
            self._disconnect()
            self.alive = False


class Leader(Rank):
    def __init__(self, rank, pid, attempt):
        super().__init__(rank, pid, attempt)
        self.state = LeaderState(self.member.me)
        self.member.receive(self.state.welcome(wire.Seated))
        self.probes = {}  # (claimant, holder): whether it answered, or None while we wait
        # The rest is for the checks: each connection's claim, and who was told "seated".
        self._joins = {LOCAL: self.member.me}
        self._seated = {0: LOCAL}
        self._finishing = set()

    def assemble(self):
        require(len(self._seated) == NNODES, "nobody enters until everybody is seated")
        self.record.seated = tuple(self._joins[self._seated[rank]].pid for rank in range(NNODES))
        self._apply(self.state.assemble(f"assembly-of-{self.record.pid}"))

    def call_the_roll(self):
        self._apply(self.state.roll_call())

    def receive(self, peer, message):
        if isinstance(message, wire.Join):
            self._joins[peer] = message
            self._apply(self.state.join(peer, message))
        elif isinstance(message, wire.Pong):
            self.probes[message.token, peer] = True
        else:
            self._note_cause(peer, message)
            self._apply(self.state.receive(peer, message))

    def tell_leader(self, message):
        self.receive(LOCAL, message)

    def hung_up(self, peer):
        self.lost(peer, LossReason.DISCONNECTED)

    def lost(self, peer, reason):
        if peer in self._joins:
            self._note_cause(peer, reason)
            self._unseat(peer)
            del self._joins[peer]
            for (claimant, holder), answered in self.probes.items():
                if holder == peer and answered is None:
                    self.probes[claimant, holder] = False
            self._apply(self.state.lost(peer, reason, ""))
        self.outbox.append((peer, Socket.CLOSE))

    def probed(self, claimant, holder):
        answered = bool(self.probes.pop((claimant, holder)))
        was_seated = holder in self._seated.values()
        self._apply(self.state.probed(claimant, holder, answered))
        if answered and was_seated:
            require(holder in self._seated.values(), "a holder that answers keeps its seat")

    def exit(self):
        self.alive = False

    def settle(self):
        super().settle()
        self.state._notes.clear()  # Only prose for error messages, but it multiplies the states.

    def _apply(self, effects):
        dismissed = []
        for effect in effects:
            match effect:
                case Send(peers, message):
                    for peer in peers:
                        self._send(peer, message)
                case HangUp(peers):
                    self.outbox += [(peer, Socket.HANG_UP) for peer in peers]
                    for peer in peers:
                        self._unseat(peer)
                    dismissed += [peer for peer in peers if peer not in self.state.members]
                case Probe(claimant, holder):
                    self.probes[claimant, holder] = None
                    self._send(holder, wire.Ping(claimant))
        # Closing at once, not within a second, keeps a retrying worker's leftovers finite.
        for peer in dismissed:
            self.hung_up(peer)

    def _send(self, peer, message):
        if isinstance(message, wire.Seated):
            holder = self._seated.setdefault(self._joins[peer].rank, peer)
            require(holder == peer and not self.record.seated, "no rank is seated twice")
        elif isinstance(message, wire.TimedOut):
            named, absent = set(from_ranges(message.missing)), {*range(NNODES)} - {*self._seated}
            require(named <= absent and bool(named) == bool(absent), "a timeout names the absent")
        elif isinstance(message, wire.Result | wire.CallFailed):
            self._finishing.clear()
        if peer == LOCAL:
            self.deliver(message)
        else:
            self.outbox.append((peer, message))

    def _unseat(self, peer):
        self._seated = {rank: holder for rank, holder in self._seated.items() if holder != peer}

    def _note_cause(self, peer, news):
        """Work out the verdict afresh from the contract, to compare with the real one."""
        if not self.record.seated or self.record.first_cause or peer not in self._seated.values():
            return
        rank = self._joins[peer].rank
        if isinstance(news, wire.Call) and news.op == "finish":
            self._finishing.add(rank)
        match news:
            case wire.Call() if len(self._finishing) == NNODES:
                self.record.first_cause = ("finished", rank)
            case wire.Leave("left") if len(self._finishing | {rank}) == NNODES:
                self.record.first_cause = ("finished", rank)
            case wire.Leave("silent"):
                self.record.first_cause = ("silent", 0)
            case wire.Leave(kind) | (LossReason() as kind):
                self.record.first_cause = (str(kind), rank)
            case wire.GiveUp():
                self.record.first_cause = ("cancelled", rank)

    @property
    def assembling(self):
        return self.state.phase is leading.Phase.ASSEMBLING
