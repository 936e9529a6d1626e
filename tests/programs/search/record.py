"""What one process did and saw, for the invariants to judge.

A witness watches from outside: the bytes that go in, the effects that come out, what the body
does, and what `Replica` would show the body. It never asks the rules what they decided, so a wrong
decision cannot vouch for itself. It checks on the spot the promises that concern one process.
"""

from dataclasses import dataclass, replace

from msgspec import Raw, Struct

from tests.programs.promises import require
from trio_replica import Assembled, Ended, Ending
from trio_replica._core import effects
from trio_replica._util.text import from_ranges
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import decode, encode
from trio_replica._wire.losses import Disconnected

LOCAL = 0  # In place of a connection's number, for the leader's own rank.


class Dial(Struct):
    """An effect of the driver's own, which stands in for the dialler."""

    peer: int


def hex_of(pid, size):
    """Stands in for random text, so that an id names the leader that made it."""
    return f"{pid:0{2 * size}x}"


def without_padding(data):
    """Padding makes a value bulky. A witness leaves it out, to stay small."""
    return data.replace(b"~", b"")


def call_for(op, record, padding=0):
    """Each value names its sender and turn, so that a stale or misplaced one shows."""
    value = f"{record.pid}.{len(record.calls)}"
    if op == "broadcast":
        value += "~" * padding * (record.rank == 1)
    encoded = wire.NO_VALUE if op in ("barrier", "finish") else Raw(f'"{value}"'.encode())
    return wire.Call(op, root=int(op == "broadcast"), value=encoded)


def peers_are_ready(rules):
    """What `allow_silence` waits for. A link that has no queue has been told of no silence."""
    links = [link for link in rules.links.values() if link.queue]
    return all(rules.services.silence.peer_is_ready(rules, link) for link in links)


def _ending(end):
    return end and Ending(str(end.kind), end.rank, end.detail)


@dataclass
class Record:
    """The part of a witness's knowledge that is compared with the other processes'."""

    rank: int
    pid: int
    attempt: int
    assembled: wire.Assembled | None = None
    calls: tuple[wire.Call, ...] = ()
    answers: tuple[wire.Message, ...] = ()
    asked_to_stop: bool = False
    heard_stop: bool = False
    stop_reason: str | None = None
    own_cause: str | None = None
    verdict: Ending | None = None
    refused: bool = False
    cancelled: bool = False
    # On channels, by the numbers of the letters. See `talker.py`.
    sent: tuple[tuple[int, int], ...] = ()  # each with how many calls came before it
    got: tuple[tuple[int, str, int], ...] | None = None  # read or not, with sender and channel
    taken: tuple[int, ...] = ()
    replied: tuple[int, ...] = ()
    # Once the block is over: `replica.ending`, and the `RankLost` that came out.
    ending: Ending | None = None
    loss: Ending | None = None
    # On the leader: who held the seats at assembly, and the first cause that reached it.
    seated: tuple[int, ...] = ()
    first_cause: tuple[str, int] | None = None

    def remains(self):
        """What the checks on other processes still need, once this one is gone."""
        if self.assembled is None:
            return Record(self.rank, self.pid, self.attempt)
        needed = replace(self, answers=(), cancelled=False, ending=None, loss=None)
        needed.got, needed.taken, needed.replied = None, (), ()
        if self.rank and not self.heard_stop:
            needed.stop_reason = None
        return needed if self.rank == 0 else replace(needed, verdict=None)


class Witness:
    def __init__(self, me):
        self.record = Record(me.rank, me.pid, me.attempt)
        self.gave_up = False
        self.dials = []
        self.sockets = {}  # For each open one, the part of a line that has arrived.
        self.hung_up = []
        self.awaited = []  # What the block could be waiting for.

    # What goes in

    def connected(self, peer):
        if peer in self.dials:
            self.dials.remove(peer)
        self.sockets[peer] = b""

    def dial_failed(self, peer):
        self.dials.remove(peer)

    def received(self, peer, data, loss):
        """Returns the messages that are now complete."""
        *lines, self.sockets[peer] = (self.sockets[peer] + without_padding(data)).split(b"\n")
        messages = [decode(line) for line in lines]
        for message in messages:
            self._reads(peer, message)
        if loss:
            self._loses(peer, loss)
        return messages

    def _reads(self, peer, message):
        if isinstance(message, wire.Assembled) and not self.gave_up:
            self.record.assembled = wire.Assembled(message.id, message.attempt)
        elif isinstance(message, wire.Stop):
            self.record.heard_stop = True
        elif isinstance(message, wire.End):
            self.record.verdict = _ending(message)

    def _loses(self, peer, loss):
        # With channels it may have given us up with `finished` still to come. Its witness knows.
        told = self.record.verdict or not self.record.assembled or self.record.got is not None
        require(told or loss is not EndOfStream, "the leader tells every rank before it hangs up")

    def enters(self):
        require(self.record.assembled, "a worker enters only when the leader says so")

    def does(self, deed):
        match deed:
            case wire.Call():
                self.record.calls += (deed,)
            case wire.Stop():
                self.record.asked_to_stop = True
            case wire.Leave():
                self.record.own_cause = deed.kind
            case wire.GiveUp():
                self.gave_up = True

    # What comes out

    def sees(self, effect):
        record = self.record
        match effect:
            case effects.Send(peer, line):
                self._require_open(peer)
                self._sends(peer, decode(without_padding(line)))
            case effects.SendEof(peer):
                self._require_open(peer)
                self.hung_up.append(peer)
                self._hangs_up(peer)
            case Dial(peer):
                self.dials.append(peer)
            case effects.Close(peer) if peer in self.dials:
                self.dials.remove(peer)
            case effects.Close(peer):
                require(peer in self.sockets, "only what is open is closed")
                del self.sockets[peer]
                self.hung_up = [other for other in self.hung_up if other != peer]
                self._hangs_up(peer)
            case effects.CancelBody():
                record.cancelled = True
            case effects.FailAssembly(message):
                record.refused = isinstance(message, wire.Refused)
            case Assembled(replica_id, attempt):
                entered = wire.Assembled(replica_id, attempt)
                require(record.assembled in (None, entered), "all have the same id and attempt")
                record.assembled = entered
            case Ended(ending) if not self.gave_up:
                record.ending = _ending(ending)

    def _require_open(self, peer):
        require(peer in self.sockets and peer not in self.hung_up, "nothing follows a hang-up")

    def _sends(self, peer, message):
        pass

    def _hangs_up(self, peer):
        pass

    def looks_at(self, rules, new_effects, answer):
        record = self.record
        stop_reason = rules.services.notices.stop_reason(rules)
        if answer:
            record.answers += (decode(without_padding(encode(answer))),)
        conditions = {
            "everybody is there": rules.ready,
            "a call is answered": answer,
            "the replica has ended": rules.end,
            "a stop was requested": stop_reason is not None,
            "the last link is closed": not rules.links,
            "the peers know of the silence": peers_are_ready(rules),
            "all messages are delivered": not rules.is_delivering,
        }
        if effects.Wake() not in new_effects:
            for name in self.awaited:
                require(not conditions[name], f"the block is woken when {name}")
        self.awaited = [name for name, holds in conditions.items() if not holds]
        record.stop_reason = stop_reason
        if record.ending:
            cut_short = record.cancelled and record.own_cause != "left"
            record.loss = _ending(rules.loss(cut_short=cut_short))


class EndOfStream(Disconnected):
    """The peer closed in good order, so all that it sent has arrived."""


class LeaderWitness(Witness):
    """Also follows the seats, and works out the verdict afresh to compare with the real one."""

    def __init__(self, me):
        super().__init__(me)
        self.nnodes = me.nnodes
        self.joins = {LOCAL: me}  # Each connection's claim.
        self.seats = {0: LOCAL}  # Who was told `seated`, and has not been hung up on since.
        self.gone = []  # Seat holders that left, or were lost.
        self.unanswered = {}  # The last ping on each connection, until its pong.
        self.ended = None  # The connection whose end has just been read.
        self.told = []  # Those who have been sent the verdict.
        self.turn = {}

    def enters(self):
        require(len(self.seats) == self.nnodes, "nobody enters until everybody is seated")
        self.record.seated = tuple(self.joins[self.seats[rank]].pid for rank in range(self.nnodes))

    def does(self, deed):
        super().does(deed)
        self._reads(LOCAL, deed)

    def _reads(self, peer, message):
        if peer in self.hung_up:
            return
        match message:
            case wire.Join():
                self.joins[peer] = message
            case wire.Pong(token) if self.unanswered.get(peer) == token:
                del self.unanswered[peer]
            case wire.Call():
                self._note_call(peer, message.op)
            case wire.Leave("left") if self._all_others_finish(peer):
                self._note_cause(peer, "finished")
            case wire.Leave("silent"):
                self._note_cause(peer, "silent", blames_leader=True)
            case wire.Leave(kind):
                self._note_cause(peer, kind)
            case wire.GiveUp():
                self._note_cause(peer, "cancelled")

    def _loses(self, peer, loss):
        self._note_cause(peer, loss.reason)
        self.ended = peer

    def _note_call(self, peer, op):
        self.turn = dict(sorted((self.turn | {peer: op}).items()))
        if len(self.turn) == self.nnodes:
            if set(self.turn.values()) == {"finish"}:
                self._note_cause(peer, "finished")
            self.turn = {}

    def _all_others_finish(self, peer):
        return all(self.turn.get(other) == "finish" for other in {*self.seats.values()} - {peer})

    def _note_cause(self, peer, kind, *, blames_leader=False):
        if peer not in self.seats.values():
            return
        if not self.record.seated:
            self.gone.append(peer)
        elif not self.record.first_cause:
            self.record.first_cause = (str(kind), 0 if blames_leader else self.joins[peer].rank)

    def sees(self, effect):
        super().sees(effect)
        if isinstance(effect, Ended):
            self._gives_verdict(effect.ending)

    def looks_at(self, rules, new_effects, answer):
        super().looks_at(rules, new_effects, answer)
        if self.record.verdict and self.record.verdict.kind != "finished":
            require(len(self.seats) == 1, "no verdict but `finished` waits for a message")

    def _sends(self, peer, message):
        match message:
            case wire.Seated():
                holder = self.seats.setdefault(self.joins[peer].rank, peer)
                require(holder == peer and not self.record.seated, "no rank is seated twice")
            case wire.TimedOut():
                named = set(from_ranges(message.missing))
                absent = set(range(self.nnodes)) - self.seats.keys()
                names_them = named <= absent and bool(named) == bool(absent)
                require(names_them, "a timeout names the absent")
            case wire.Ping(token):
                self.unanswered[peer] = token
            case wire.End():
                self.told.append(peer)
                self._gives_verdict(message)

    def _gives_verdict(self, end):
        require(self.record.verdict in (None, _ending(end)), "there is one verdict")
        self.record.verdict = _ending(end)

    def _hangs_up(self, peer):
        if peer in self.seats.values() and not self.record.seated:
            has_cause = peer in self.gone or LOCAL in self.gone or peer in self.unanswered
            require(has_cause, "a holder that answers keeps its seat")
        elif peer in self.seats.values():
            told = peer in self.told or peer == self.ended
            require(told, "the leader tells every rank before it hangs up")
        self.told = [other for other in self.told if other != peer]
        self.seats = {rank: holder for rank, holder in self.seats.items() if holder != peer}
        self.gone = [other for other in self.gone if other != peer]
        self.ended = None if peer == self.ended else self.ended
        self.joins.pop(peer, None)
        self.unanswered.pop(peer, None)
