"""The leader's end of every connection: it feeds `LeaderState`, and carries out its decisions.

`LeaderState` thinks in whole messages from workers, and has no clock. This module gives it that
simple world. It takes each connection through the handshake, turns silence and broken streams
into `lost`, and turns each decision into lines and timers on the links.

It also keeps those without a seat from doing harm. They have a deadline, and there is room for
only so many. When the room is full, an old one has to go and not the newcomer. Otherwise a few
hundred idle connections could keep the real workers out.

One danger is the leader's own slowness. While it is stalled, workers tire of waiting and hang up.
If it woke and assembled the replica with them, their hang-ups would end it at once. So it never
seats a connection that has closed, and after a stall it pings every worker before it assembles.
"""

import collections
import math
from collections.abc import Mapping

from msgspec import Struct

from .._events import RefusalReason, Refused
from . import messages as wire
from .codec import encode
from .effects import LOCAL, Close, Effect, LogStranger, Peer, Wake
from .endpoint import Endpoint
from .handshake import LeaderHandshake, RandomHex
from .leader import Decision, HangUp, LeaderPhase, LeaderState, PingHolder, Tell
from .link import Link
from .losses import PeerLost, Refusal, Silent
from .member import MemberEffect, TellLeader
from .report import report_on
from .timers import (
    FIRST_REMINDER_SECONDS,
    GRACE_SECONDS,
    HANDSHAKE_SECONDS,
    REMINDER_SECONDS,
    Timer,
)

_ROOM_FOR_STRANGERS = 256
_REPORTS_AT_ONCE = 8  # A report can take megabytes.
_FEWEST_ACCEPTS, _MOST_ACCEPTS = 64, 1024
_ID_BYTES = 8
_ON_TIME_SECONDS = 0.01


class _SentPing(Struct):
    peer: Peer
    token: int


class _Contest(Struct):
    """A holder's chance to show that it lives, when another claims its seat."""

    ping: _SentPing
    timer: Timer


class _Headcount(Struct):
    """The pings that assembly waits for, after the leader has stalled."""

    pings: list[_SentPing]
    deadline: float


class LeaderEndpoint(Endpoint):
    def __init__(
        self, me: wire.Join, secret: bytes | None, random_hex: RandomHex, now: float
    ) -> None:
        super().__init__(me, secret, random_hex)
        self.state = LeaderState(me)
        self.member.receive(self.state.welcome(wire.Seated))
        self._links: dict[Peer, Link] = {}
        self._next_roll_call = now + FIRST_REMINDER_SECONDS
        # Kept, and not worked out when asked for, since that would mean looking at every link.
        self._deadline = self._next_roll_call
        self._contests: dict[Peer, _Contest] = {}  # By claimant.
        self._observers: list[Peer] = []
        self._was_stalled = False
        self._headcount: _Headcount | None = None

    # The network

    @property
    def links(self) -> Mapping[Peer, Link]:
        return self._links

    @property
    def accepts_at_once(self) -> int:
        """How many connections to accept before attending to those that are open.

        A flood of strangers must not starve the workers. But an overloaded leader's every turn is
        long, and if it let in only a few each time, the rest would tire of waiting in the queue.
        """
        empty_seats = self.me.nnodes - len(self.state.seats)
        return min(max(empty_seats, _FEWEST_ACCEPTS), _MOST_ACCEPTS)

    def connected(self, peer: Peer, host: str, now: float) -> list[Effect]:
        crowded = len(self._links) >= self.me.nnodes - 1 + _ROOM_FOR_STRANGERS
        effects = self.make_room(now) if crowded else []
        handshake = LeaderHandshake(self._secret, self._random_hex)
        self._links[peer] = link = Link(peer, host, handshake, now + HANDSHAKE_SECONDS)
        self._schedule(link.deadline)
        return effects

    def make_room(self, now: float) -> list[Effect]:
        """Close the oldest connection without a seat, from the host that has the most."""
        seated = set(self.state.seats.values())
        unseated = [link for peer, link in self._links.items() if peer not in seated]
        if not unseated:
            return []
        [(busiest, _)] = collections.Counter(link.host for link in unseated).most_common(1)
        oldest = next(link for link in unseated if link.host == busiest)
        return self._lose(oldest, Silent("its place was needed for a newer connection"), now)

    def received(self, peer: Peer, data: bytes, loss: PeerLost | None, now: float) -> list[Effect]:
        if (link := self._links.get(peer)) is None:
            return []
        effects: list[Effect] = []
        try:
            for message in link.receive(data, now, effects):
                if link.handshake is not None:
                    effects += self._take_request(link, message, now, hung_up=loss is not None)
                else:
                    effects += self._carry_out(self.state.receive(peer, message), now)
        except PeerLost as violation:
            loss = violation
        if loss is not None:
            effects += self._lose(link, loss, now)
        elif link.handshake is not None and effects:
            # We have replied, so the next line is a round trip away, on however slow a network.
            link.handshake_deadline = now + max(HANDSHAKE_SECONDS, self.me.silence_timeout)
        elif (deadline := link.deadline) < self._deadline:
            self._deadline = deadline
        if self._contests or self.state.assembled is None:
            effects += self._follow_up(now)
        return effects

    def _take_request(
        self, link: Link, request: wire.Message, now: float, *, hung_up: bool
    ) -> list[Effect]:
        if isinstance(request, wire.Join):
            link.start_liveness(self.me.silence_timeout, request.silence_timeout, now)
            return self._carry_out(self.state.join(link.peer, request, hung_up=hung_up), now)
        effects = link.send(report_on(self.state, self._links, now), now)
        self._observers = [peer for peer in self._observers if peer in self._links] + [link.peer]
        if len(self._observers) > _REPORTS_AT_ONCE:
            effects += self._close(self._observers[0])
        return effects + self._hang_up(link, now)

    def _lose(self, link: Link, loss: PeerLost, now: float) -> list[Effect]:
        if link.handshake is None:
            decisions = self.state.lost(link.peer, loss.reason, str(loss))
            return self._carry_out(decisions, now) + self._close(link.peer)
        if not isinstance(loss, Refusal):
            return [LogStranger(link.host, str(loss)), *self._close(link.peer)]
        refused = Refused(None, link.host, RefusalReason(loss.message.reason), loss.message.detail)
        peers = (link.peer,)
        decisions = [Tell(peers, loss.message), HangUp(peers), *self.state.turned_away(refused)]
        return self._carry_out(decisions, now)

    def _close(self, peer: Peer) -> list[Effect]:
        del self._links[peer]
        self._contests.pop(peer, None)
        return [Close(peer), Wake()]

    # Carrying out decisions

    def route(self, effects: list[MemberEffect], now: float) -> list[Effect]:
        routed: list[Effect] = []
        for effect in effects:
            if isinstance(effect, TellLeader):
                routed += self._carry_out(self.state.receive(LOCAL, effect.message), now)
            else:
                routed.append(effect)
        return routed

    def _carry_out(self, decisions: list[Decision], now: float) -> list[Effect]:
        effects: list[Effect] = []
        for decision in decisions:
            match decision:
                case Tell(peers, message):
                    line = encode(message)
                    for peer in peers:
                        if peer == LOCAL:
                            effects += self.route(self.member.receive(message), now)
                        elif link := self._links.get(peer):
                            effects += link.send(message, now, line)
                case HangUp(peers):
                    for peer in peers:
                        if link := self._links.get(peer):
                            effects += self._hang_up(link, now)
                case PingHolder(claimant, holder):
                    timer = Timer(now + self.me.silence_timeout, GRACE_SECONDS)
                    self._contests[claimant] = _Contest(self._ping(holder, now, effects), timer)
                    self._schedule(timer.deadline)
                case _:
                    effects.append(decision)
        return effects

    def _hang_up(self, link: Link, now: float) -> list[Effect]:
        effects = link.hang_up(now, longest=self.me.silence_timeout)
        self._contests.pop(link.peer, None)
        self._schedule(link.deadline)
        return effects

    # Waiting for pongs

    def _follow_up(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for claimant in list(self._contests):
            if (contest := self._contests.get(claimant)) and not self._awaits(contest.ping):
                effects += self._settle(claimant, now)
        if self.state.phase is LeaderPhase.ASSEMBLING and self.state.full:
            effects += self._count_heads(now)
        else:
            self._headcount = None
        return effects

    def _settle(self, claimant: Peer, now: float) -> list[Effect]:
        ping = self._contests.pop(claimant).ping
        answered = ping.peer in self._links and self._links[ping.peer].has_answered(ping.token)
        return self._carry_out(self.state.holder_pinged(claimant, ping.peer, answered), now)

    def _count_heads(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if self._was_stalled:
            self._was_stalled = False
            pings = [self._ping(peer, now, effects) for peer in self.state.workers()]
            self._headcount = _Headcount(pings, now + self.me.silence_timeout)
        if (count := self._headcount) is not None:
            # A worker that is still there at the deadline has been beating, which will do.
            while count.pings and (now >= count.deadline or not self._awaits(count.pings[-1])):
                count.pings.pop()
            if count.pings:
                self._schedule(count.deadline)
        return [*effects, Wake()] if self.ready else effects

    def _ping(self, peer: Peer, now: float, effects: list[Effect]) -> _SentPing:
        return _SentPing(peer, self._links[peer].ping(now, effects))

    def _awaits(self, ping: _SentPing) -> bool:
        link = self._links.get(ping.peer)
        return link is not None and not link.hung_up and not link.has_answered(ping.token)

    # Time

    @property
    def deadline(self) -> float:
        return self._deadline

    def _schedule(self, when: float) -> None:
        if when < self._deadline:
            self._deadline = when

    def due(self, now: float) -> list[Peer]:
        holders = [c.ping.peer for c in self._contests.values() if c.timer.deadline <= now]
        # A beat that is on time shows that we were not stalled, and so needs no read before it.
        if now - self._deadline < _ON_TIME_SECONDS:
            return [peer for peer, link in self._links.items() if link.judged_at <= now] + holders
        return [peer for peer, link in self._links.items() if link.deadline <= now] + holders

    def tick(self, now: float, unsent: Mapping[Peer, int]) -> list[Effect]:
        self._deadline = math.inf
        assembling = self.state.phase is LeaderPhase.ASSEMBLING
        effects = self._call_the_roll(now) if assembling else []
        for peer, link in list(self._links.items()):
            try:
                if assembling and link.liveness and link.liveness.peer_may_have_given_up(now):
                    self._was_stalled = True
                effects += link.tick(now, unsent.get(peer, 0))
                self._schedule(link.deadline)
            except PeerLost as loss:
                effects += self._lose(link, loss, now)
        for claimant in list(self._contests):
            if (contest := self._contests.get(claimant)) is None:
                continue
            if contest.timer.expired(now):
                effects += self._settle(claimant, now)
            else:
                self._schedule(contest.timer.deadline)
        return effects + self._follow_up(now)

    def _call_the_roll(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if now >= self._next_roll_call:
            # This timer shows a stall during which workers waited in the handshake, where there
            # are no beats to miss. Once the heads are being counted, no worker is still there.
            if self._headcount is None and now > self._next_roll_call + REMINDER_SECONDS / 2:
                self._was_stalled = True
            self._next_roll_call = now + REMINDER_SECONDS
            if not self.state.full:
                effects = self._carry_out(self.state.roll_call(), now)
        self._schedule(self._next_roll_call)
        return effects

    # The block

    @property
    def ready(self) -> bool:
        assembling = self.state.phase is LeaderPhase.ASSEMBLING
        counting = self._headcount is not None and bool(self._headcount.pings)
        return assembling and self.state.full and not counting

    def enter(self, now: float) -> list[Effect]:
        effects = self._carry_out(self.state.assemble(self._random_hex(_ID_BYTES)), now)
        return effects + self.route(self.member.enter(), now)

    def say_goodbye(self, now: float) -> list[Effect]:
        # The end of the replica has hung up on the others, so their goodbyes are under way.
        strangers = [peer for peer, link in self._links.items() if not link.hung_up]
        return [effect for peer in strangers for effect in self._close(peer)]

    @property
    def goodbye_may_be_long(self) -> bool:
        return False

    def close(self, now: float) -> list[Effect]:
        return [effect for peer in list(self._links) for effect in self._close(peer)]
