"""The leader's decisions: when all are there, and what the verdict is.

Its life has two halves, in which a loss means opposite things:

- While assembling, nobody has started, so a loss is forgiven. The seat is freed, and the worker
  may come back. A scheduler can then restart one slow node without failing the others.
- Once running, the ranks depend on each other. The first loss is the verdict, and all are told.

`drop` is where the two part. Who gets which seat is decided before this, by a subclass in `_seats`
that then calls `seat`. It may hold peers without a seat too, and nothing here depends on those.
"""

import abc
from collections.abc import Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from .._events import Dropped, EndingKind, Joined, LossReason
from .._util.address import is_loopback
from .._util.text import to_ranges
from .._wire import messages as wire
from .._wire.codec import encode
from .._wire.limits import MAX_FREE_RANGES
from .._wire.losses import PeerLost, ProtocolError
from .._wire.timers import FIRST_REMINDER_SECONDS, GOODBYE_SECONDS, REMINDER_SECONDS
from .effects import Peer, StopListening, Wake
from .link import Goodbye, Link, Progress
from .member import Member, Phase, Services, blame_leader, verdict_for

_RANGES_IN_A_ROLL = 32
_OWN_CAUSES = (EndingKind.LEFT, EndingKind.RAISED, EndingKind.CANCELLED, EndingKind.SHUTDOWN)
# Without a limit, a leader that keeps stalling would keep pinging and never assemble.
_MOST_HEADCOUNTS = 2


class LeadersServices(Services, Protocol):
    def hear_rank(self, leader: "Leader", rank: int, message: wire.Message, now: float) -> None:
        """Raises `ProtocolError` if no service knows it either."""


class Leader(Member):
    services: LeadersServices

    def __init__(self, me: wire.Join, services: LeadersServices, id: str, now: float) -> None:
        """`id` is the name that the replica will have, once assembled."""
        super().__init__(me, services)
        self.move(wire.Seated)
        self.joins: dict[int, wire.Join] = {0: me}  # What each seated rank said of itself.
        self.seats: dict[int, Link] = {}  # The workers, by rank.
        self.own_addresses: dict[Peer, str] = {}  # The one at which each peer reached us.
        # Services note these two, and the verdict depends on them.
        self.done: set[int] = set()  # The ranks that only wait for the others to finish.
        self.leaving: set[int] = set()  # Those that will not come back for another assembly.
        self._id = id
        self._next_roll_call = self.deadline = now + FIRST_REMINDER_SECONDS
        self._headcount = Headcount()
        self._delivering: dict[Peer, Link] = {}  # We hang up on these once their queues are empty.
        self._progress = Progress()  # Shared by the workers' goodbyes.

    # Hearing and losing peers

    def received(self, link: Link, data: bytes, now: float) -> None:
        owed_a_pong = link.pings_answered < link.pings_sent
        super().received(link, data, now)
        if link.peer in self._delivering:
            self._progress.at = now  # Its pongs show that its messages are getting through.
            self.hang_up(link, now)
        if self.assembled is None or owed_a_pong:
            self.review(now)

    def hear(self, link: Link, message: wire.Message, now: float) -> None:
        if self.over:
            return
        try:
            if self.assembled is not None and link.rank is not None:
                self._hear_running(link.rank, message, now)
            else:
                self.hear_waiting(link, message, now)
        except ProtocolError as violation:
            self.drop(link, LossReason.PROTOCOL, str(violation), now)

    def lost(self, link: Link, loss: PeerLost, now: float) -> None:
        # A peer that hangs up has read all that we sent. If data is still moving, that counts as
        # progress for the other workers' goodbyes.
        if link.goodbye is not None and now - self._progress.at < GOODBYE_SECONDS:
            link.goodbye.count(0, now)
        self.drop(link, loss.reason, str(loss), now)
        self.close_link(link, now)
        self.own_addresses.pop(link.peer, None)
        self._delivering.pop(link.peer, None)
        if self.assembled is None:
            self.review(now)

    def drop(self, link: Link, reason: LossReason, detail: str, now: float) -> None:
        """A peer has gone, or must go. That is either the verdict or forgiven."""
        if self.over or link.hung_up:
            return
        if self.assembled is not None and link.rank is not None:
            self.end_replica(link.rank, wire.Leave(reason, detail), now)
        else:
            self.forgive(link, reason, detail, now)

    # Assembly

    def seat(self, link: Link, join: wire.Join, word: wire.Message, now: float) -> None:
        """Give a worker the seat `join.rank`, which is empty, and tell it so with `word`."""
        link.rank = join.rank
        self.seats[join.rank], self.joins[join.rank] = link, join
        link.send(word, now)
        self.effects.append(Joined(join.rank, join.host, join.pid))

    def forgive(self, link: Link, reason: LossReason, detail: str, now: float) -> None:
        """Let go of a peer that has not started. It may come back."""
        self.hang_up(link, now)
        if link.rank is not None:
            join = self.joins.pop(link.rank)
            del self.seats[link.rank]
            link.rank = None
            self.effects.append(Dropped(join.rank, join.host, join.pid, reason, detail))

    def hear_waiting(self, link: Link, message: wire.Message, now: float) -> None:
        """A peer that has not started can only take its leave."""
        match message:
            case wire.GiveUp():
                self.answer_give_up(link, now)
                self.forgive(link, LossReason.LEFT, "its deadline passed", now)
            case wire.Leave():
                self.forgive(link, LossReason.LEFT, message.detail or "it left", now)
            case _:
                raise ProtocolError(f"an unexpected {wire.tag(message)!r} before assembly")

    def answer_give_up(self, link: Link, now: float) -> None:
        link.send(self.explain_timeout(), now)

    def audience(self) -> list[Link]:
        """Who is told how assembly is going, and how it all ends. `_seats` adds the spares."""
        return list(self.seats.values())

    def reserved(self) -> Mapping[int, Link]:
        """The empty seats that `_seats` would fill, if we assembled now."""
        return {}

    def missing(self) -> set[int]:
        return set(range(self.me.nnodes)).difference(self.joins, self.reserved())

    @property
    def full(self) -> bool:
        """Whether there is somebody for every seat."""
        if len(self.links) < self.me.nnodes - 1:  # This is quicker to tell, and usually enough.
            return False
        return len(self.joins) + len(self.reserved()) == self.me.nnodes

    @abc.abstractmethod
    def explain_timeout(self) -> wire.TimedOut:
        """Say which ranks never came, and what may be the reason. `_seats` keeps those notes."""

    def tick(self, now: float) -> None:
        is_assembling = self.phase is Phase.SEATED
        if is_assembling:
            if any(link.peer_may_have_given_up(now) for link in self.links.values()):
                self._headcount.is_needed = True
            if now >= self._next_roll_call:
                self._call_the_roll(now)
        super().tick(now)
        if is_assembling:
            self.schedule(self._next_roll_call)
        self.review(now)

    def _call_the_roll(self, now: float) -> None:
        # If this timer is very late, we were stalled, and may have kept a dialler waiting for our
        # answer. During a headcount all seats are taken, so there can be no such dialler.
        if now > self._next_roll_call + REMINDER_SECONDS / 2 and not self._headcount.rounds:
            self._headcount.is_needed = True
        self._next_roll_call = now + REMINDER_SECONDS
        if not self.full:
            missing = self.missing()
            roll = wire.Roll(self.me.nnodes - 1 - len(missing), to_ranges(missing))
            shortened = replace(roll, missing=roll.missing[:_RANGES_IN_A_ROLL])
            self.tell(self.audience(), shortened, now)
            self.hear_leader(roll, now)

    def review(self, now: float) -> None:
        """A peer has come, gone or answered, or time has passed. See if we can assemble now."""
        if self.phase is not Phase.SEATED or not self.full:
            self._headcount.reset()
            return
        self._headcount.advance(self, now)
        if self.ready:
            self.effects.append(Wake())

    @property
    def ready(self) -> bool:
        return self.phase is Phase.SEATED and self.full and not self._headcount.unanswered

    def enter(self, now: float) -> None:
        self.assemble(now)
        super().enter(now)

    def assemble(self, now: float) -> None:
        assert len(self.joins) == self.me.nnodes
        addresses = [self.own_addresses[link.peer] for link in self.audience()]
        # Prefer an address that other hosts can reach.
        self.address = self.leader_host = min(addresses, key=is_loopback, default="127.0.0.1")
        self.tell_everybody(_assembled(self._id, self.address, self.joins.values()), now)

    # The verdict

    def tell_leader(self, message: wire.Message, now: float) -> None:
        """Our own rank's words need no connection."""
        if self.assembled is not None:
            self._hear_running(0, message, now)
            return
        if isinstance(message, wire.GiveUp):
            timed_out = self.explain_timeout()
            self.tell(self.audience(), timed_out, now)
            self.hear_leader(timed_out, now)
        # Unless they were told to give up, the workers dial again, and wait for another leader.
        self.dismiss_everybody(now)

    def _hear_running(self, rank: int, message: wire.Message, now: float) -> None:
        if isinstance(message, wire.Leave):
            self._hear_leave(rank, message, now)
        elif isinstance(message, wire.GiveUp):  # It crossed `assembled`. That rank will not start.
            cause = wire.Leave(EndingKind.CANCELLED, "its deadline passed at assembly")
            self.end_replica(rank, cause, now)
        else:
            self.services.hear_rank(self, rank, message, now)

    def _hear_leave(self, rank: int, cause: wire.Leave, now: float) -> None:
        # The last rank to be done need not call finish(), as there is nobody left to wait for.
        if cause.kind == EndingKind.LEFT and len(self.done | {rank}) == self.me.nnodes:
            self.end_replica(rank, wire.Leave(EndingKind.FINISHED), now)
        elif cause.kind in _OWN_CAUSES:
            self.end_replica(rank, cause, now)
        elif cause.kind in (EndingKind.SILENT, EndingKind.PROTOCOL):  # It has lost us.
            self.end_replica(0, wire.Leave(cause.kind, blame_leader(rank, cause.detail)), now)
        else:
            said = f": {cause.detail}" if cause.detail else ""
            raise ProtocolError(f"it left for the unknown reason {cause.kind!r}{said}")

    def end_replica(self, rank: int, cause: wire.Leave, now: float) -> None:
        """Give the verdict. This is the one place that does, and afterwards we are `over`."""
        leaving = to_ranges(self.leaving)[:MAX_FREE_RANGES]
        verdict = replace(verdict_for(self.joins[rank], cause), leaving=leaving)
        # A spare does not hear of a `stop`, so the verdict must say that no restart follows.
        if self.end_is_final and cause.kind not in (EndingKind.FINISHED, EndingKind.SHUTDOWN):
            verdict = replace(verdict, final=True)
        line = encode(verdict)
        for link in self.audience():
            link.send_last(verdict, line, now)
        self.hear_leader(verdict, now)
        self.dismiss_everybody(now)

    # The goodbye

    def dismiss_everybody(self, now: float) -> None:
        for link in self.links.values():
            self.hang_up(link, now)

    def hang_up(self, link: Link, now: float) -> None:
        if link.is_delivering:
            self._delivering[link.peer] = link  # We try again whenever it has said something.
        else:
            self._delivering.pop(link.peer, None)
            link.hang_up(Goodbye(now, self.me.silence_timeout, self._progress), now)

    @property
    def is_delivering(self) -> bool:
        return bool(self._delivering)

    def say_goodbye(self, now: float) -> None:
        """We hung up on the workers when the replica ended, so their goodbyes are under way."""
        self.effects.append(StopListening())

    # Speaking to many

    def tell(self, links: Iterable[Link], message: wire.Message, now: float) -> None:
        line = encode(message)
        for link in links:
            link.write(line, now)

    def tell_everybody(self, message: wire.Message, now: float) -> None:
        """The workers first, and then our own rank."""
        self.tell(self.seats.values(), message, now)
        self.hear_leader(message, now)


def _assembled(id: str, address: str, joins: Iterable[wire.Join]) -> wire.Assembled:
    """What the ranks must agree on from the start, made from what each of them said."""
    joins = list(joins)
    attempt = max(join.attempt for join in joins)
    lacking = {}
    for feature in wire.FEATURES:
        if ranks := [join.rank for join in joins if feature not in join.features]:
            lacking[feature] = to_ranges(ranks)
    return wire.Assembled(id, attempt, address, lacking, _count_restarts(joins, attempt))


def _count_restarts(joins: list[wire.Join], attempt: int) -> int:
    """A newcomer does not know the count, and a rank that missed an assembly has an old one.

    But the number of attempts that were not counted only ever grows, so the highest is right.
    """
    uncounted = [join.attempt - join.restarts for join in joins if join.restarts is not None]
    return attempt - max(0, *uncounted) if uncounted else 0


class Headcount:
    """Making sure that the seated workers are still there, before a slow leader assembles.

    While the leader is stalled, workers tire of waiting and hang up. If it woke and assembled the
    replica with them, their hang-ups would end it at once. So once all seats are taken, a leader
    that has stalled pings every worker, and assembles only when they have answered.
    """

    def __init__(self) -> None:
        self.is_needed = False
        self.reset()

    def reset(self) -> None:
        """A seat is empty, so there is nothing to count yet."""
        self.rounds = 0
        self.unanswered: list[tuple[Link, int]] = []  # Each with the token of its ping.
        self._deadline = 0.0

    def advance(self, leader: Leader, now: float) -> None:
        """All seats are taken. Start a round if one is needed, and tick off the answers."""
        if self.is_needed and self.rounds < _MOST_HEADCOUNTS:
            self.rounds += 1
            self._deadline = now + leader.me.silence_timeout
            self.unanswered = [(link, link.ping(now)) for link in leader.audience()]
        self.is_needed = False
        if now >= self._deadline:  # A worker's beats are then accepted in place of its pong.
            self.unanswered.clear()
        while self.unanswered:
            link, token = self.unanswered[-1]
            would_start = link.rank is not None or link in leader.reserved().values()
            if would_start and link.is_yet_to_answer(token):
                leader.schedule(self._deadline)
                return
            self.unanswered.pop()
