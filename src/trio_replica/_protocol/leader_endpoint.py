"""The leader's end of every connection: it feeds `LeaderState`, and carries out its decisions.

`LeaderState` thinks in whole messages from workers, and has no clock. This module gives it that
simple world. It takes each connection through the handshake, turns silence and broken streams
into `lost`, and turns each decision into lines and timers on the links.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from .._events import RefusalReason, Refused
from .._util.address import is_loopback
from . import messages as wire
from .codec import decode, encode_lines
from .effects import (
    LOCAL,
    Close,
    Decision,
    Effect,
    HangUp,
    LogStranger,
    MemberEffect,
    Peer,
    PingHolder,
    Tell,
    TellLeader,
    Wake,
)
from .endpoint import Endpoint
from .handshake import LeaderHandshake, RandomHex
from .headcount import Headcount
from .leader import LeaderPhase, LeaderState
from .link import Goodbye, HandshakeWait, Link, Progress, SentPing
from .lobby import ROOM_FOR_STRANGERS, Lobby
from .losses import PeerLost, Refusal, Silent
from .questions import Questions, Responses
from .report import report_on
from .timers import (
    FIRST_REMINDER_SECONDS,
    GOODBYE_SECONDS,
    GRACE_SECONDS,
    HANDSHAKE_SECONDS,
    REMINDER_SECONDS,
    Timer,
)

_FEWEST_ACCEPTS, _MOST_ACCEPTS = 64, 1024
_ID_BYTES = 8
_ON_TIME_SECONDS = 0.01
_BEFORE_GIVING_UP_SECONDS = 5.0


class _Contest(Struct):
    """Two connections claim one rank. The seated one has been pinged, to see if it is alive."""

    ping: SentPing
    timer: Timer


class LeaderEndpoint(Endpoint):
    def __init__(
        self,
        me: wire.Join,
        secret: bytes | None,
        random_hex: RandomHex,
        now: float,
        seat_timeout: float = math.inf,
        checks_diallers: bool = False,
    ) -> None:
        super().__init__(me, secret, random_hex)
        self.state = LeaderState(me)
        self.questions = Questions(checks_diallers)
        self.member.receive(self.state.welcome(wire.Seated))
        self._links: dict[Peer, Link] = {}
        self._next_roll_call = now + FIRST_REMINDER_SECONDS
        # If we are stalled when this runs out, survivors may be waiting for us to accept them.
        self._seats_held = Timer(now + seat_timeout, grace=me.silence_timeout / 2)
        # Kept, and not worked out when asked for, since that would mean looking at every link.
        self._deadline = min(self._next_roll_call, self._seats_held.deadline)
        self._contests: dict[Peer, _Contest] = {}  # By claimant.
        self._lobby = Lobby()
        self._delivering: set[Peer] = set()  # Those whose `finished` is behind their messages.
        self._progress = Progress()  # Shared by the workers' goodbyes.
        self._headcount = Headcount(me.silence_timeout)

    # The network

    @property
    def links(self) -> Mapping[Peer, Link]:
        return self._links

    @property
    def accepts_at_once(self) -> int:
        """How many connections to accept before attending to those that are open.

        A flood of strangers must not starve the workers. But on an overloaded leader each pass of
        the event loop is slow. If it accepted only a few in each, the others would time out.
        """
        return min(max(self.state.empty_seats, _FEWEST_ACCEPTS), _MOST_ACCEPTS)

    def connected(self, peer: Peer, host: str, local_host: str, now: float) -> list[Effect]:
        crowded = len(self._lobby.hosts) >= self.state.empty_seats + ROOM_FOR_STRANGERS
        effects = self.make_room(now) if crowded else []
        handshake = LeaderHandshake(self._secret, self._random_hex)
        later = max(HANDSHAKE_SECONDS, self.me.silence_timeout)
        wait = HandshakeWait(now, HANDSHAKE_SECONDS, later)
        self._links[peer] = Link(peer, host, local_host, handshake, wait)
        self._lobby.add(peer, host)
        self._schedule(wait.deadline)
        return effects

    def make_room(self, now: float) -> list[Effect]:
        """Close a connection that has no seat, if there is one."""
        if (peer := self._lobby.next_to_go()) is None:
            return []
        evicted = Silent("its place was needed for a newer connection")
        return self._lose(self._links[peer], evicted, now)

    def received(
        self, peer: Peer, data: bytes | None, loss: PeerLost | None, now: float
    ) -> list[Effect]:
        if (link := self._links.get(peer)) is None:
            return []
        may_settle_a_contest = bool(self._contests) and link.owes_a_pong
        effects: list[Effect] = []
        try:
            for message in link.receive(data, now, effects):
                if link.handshake is None:
                    effects += self._take(link, message, now)
                elif isinstance(message, wire.Join):
                    effects += self._take_join(link, message, now, peer_closed=loss is not None)
                elif isinstance(message, wire.Query):
                    effects += self._take_query(link, message, now)
        except PeerLost as violation:
            loss = violation
        if loss is not None:
            # While data is moving, a peer that hangs up took the rest since our last count.
            if link.goodbye is not None and now - self._progress.at < GOODBYE_SECONDS:
                link.goodbye.count(now, unsent=0)
            effects += self._lose(link, loss, now)
        elif peer in self._delivering:
            self._progress.at = now  # Its pongs show that its messages are getting through.
            effects += self._hang_up(link, now)
        else:
            self._schedule(link.deadline)
        if may_settle_a_contest:
            effects += self._settle_contests(now)
        if self.state.assembled is None:
            effects += self._count_heads(now)
        return effects

    def _take(self, link: Link, message: wire.Message, now: float) -> list[Effect]:
        if type(message) is wire.Credit and link.liveness is not None:
            link.liveness.pacer.peer_credited(message)
        return self._carry_out(self.state.receive(link.peer, message), now)

    def _take_join(
        self, link: Link, request: wire.Join, now: float, *, peer_closed: bool
    ) -> list[Effect]:
        link.start_liveness(self.me, request.silence_timeout, now)
        join = request if request.address else replace(request, address=link.host)
        effects = self._carry_out(self.state.join(link.peer, join, peer_closed=peer_closed), now)
        if request.time_left is not None and not link.hung_up:
            self._release_seats_within(request.time_left, now)
        if link.peer in self.state.bench.joins and self._silences:  # It has missed our `hush`.
            effects += link.announce_silence(self._silent_until, now)
        return effects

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
        if peer in self._lobby.hosts:
            self._lobby.remove(peer)
        self._contests.pop(peer, None)
        self._delivering.discard(peer)
        self.questions.forget(peer)
        return [Close(peer), Wake()]

    # Carrying out decisions

    def route(self, effects: Iterable[MemberEffect], now: float) -> list[Effect]:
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
                    if type(message) in (wire.Seated, wire.Standby):
                        self._lobby.remove(peers[0])
                    line = encode_lines([message])
                    for peer in peers:
                        if peer == LOCAL:
                            # A result is made of values that are still encoded.
                            own = decode(line) if type(message) is wire.Result else message
                            effects += self.route(self.member.receive(own), now)
                        elif link := self._links.get(peer):
                            effects += link.send(message, now, line)
                case HangUp(peers):
                    for peer in peers:
                        if link := self._links.get(peer):
                            effects += self._hang_up(link, now)
                case PingHolder(claimant, holder):
                    timer = Timer(now + self.me.silence_timeout, GRACE_SECONDS)
                    ping = self._links[holder].ping(now, effects)
                    self._contests[claimant] = _Contest(ping, timer)
                    self._schedule(timer.deadline)
                case _:
                    effects.append(decision)
        return effects

    def _hang_up(self, link: Link, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if link.still_delivering:
            self._delivering.add(link.peer)  # We try again whenever it has said something.
        else:
            self._delivering.discard(link.peer)
            effects = link.hang_up(now, Goodbye(now, self.me.silence_timeout, self._progress))
        self._contests.pop(link.peer, None)
        self._schedule(link.deadline)
        return effects

    # Waiting for pongs

    def _settle_contests(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for claimant in list(self._contests):
            contest = self._contests.get(claimant)
            if contest is not None and not contest.ping.is_awaited(self._links):
                effects += self._settle(claimant, now)
        return effects

    def _settle(self, claimant: Peer, now: float) -> list[Effect]:
        ping = self._contests.pop(claimant).ping
        answered = ping.peer in self._links and self._links[ping.peer].has_answered(ping.token)
        return self._carry_out(self.state.holder_pinged(claimant, ping.peer, answered), now)

    def _count_heads(self, now: float) -> list[Effect]:
        self._release_overdue_seats(now)
        if self.state.phase is not LeaderPhase.ASSEMBLING or not self.state.full:
            self._headcount.reset()
            return []
        effects = self._headcount.advance(self.state, self._links, now)
        if self._headcount.unanswered:
            self._schedule(self._headcount.deadline)
        return [*effects, Wake()] if self.ready else effects

    def _release_seats_within(self, time_left: float, now: float) -> None:
        """Waiting for one survivor is no use if another gives up meanwhile."""
        latest = now + max(time_left / 2, time_left - _BEFORE_GIVING_UP_SECONDS)
        if latest < self._seats_held.deadline:
            self._seats_held.reset(latest)

    def _release_overdue_seats(self, now: float) -> None:
        bench = self.state.bench
        if self.state.phase is LeaderPhase.ASSEMBLING and not bench.overdue:
            if self._seats_held.expired(now):
                bench.stop_waiting_for_survivors()
            else:
                self._schedule(self._seats_held.deadline)

    # Time

    @property
    def deadline(self) -> float:
        return self._deadline

    def _schedule(self, when: float) -> None:
        if when < self._deadline:
            self._deadline = when

    def due(self, now: float) -> list[Peer]:
        holders = [c.ping.peer for c in self._contests.values() if c.timer.deadline <= now]
        # If we woke on time, read only from the peers that may be lost. If we are late, also read
        # from those that we are about to beat for, since they may have closed meanwhile.
        if now - self._deadline < _ON_TIME_SECONDS:
            return [
                peer for peer, link in self._links.items() if link.loss_deadline <= now
            ] + holders
        return [peer for peer, link in self._links.items() if link.deadline <= now] + holders

    def tick(self, now: float, unsent: Mapping[Peer, int]) -> list[Effect]:
        self._deadline = math.inf
        assembling = self.state.phase is LeaderPhase.ASSEMBLING
        effects = self._call_the_roll(now) if assembling else []
        for link in list(self._links.values()):
            try:
                if assembling and link.liveness and link.liveness.peer_may_have_given_up(now):
                    self._headcount.leader_was_stalled = True
                effects += link.tick(now, unsent.get(link.peer, 0))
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
        effects += self._dismiss_overdue_askers(now)
        return effects + self._settle_contests(now) + self._count_heads(now)

    def _call_the_roll(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if now >= self._next_roll_call:
            # A handshake has no beats, so only this timer shows that we kept one waiting. That
            # cannot be the case during a headcount, when all seats are taken.
            if not self._headcount.rounds and now > self._next_roll_call + REMINDER_SECONDS / 2:
                self._headcount.leader_was_stalled = True
            self._next_roll_call = now + REMINDER_SECONDS
            if not self.state.full:
                effects = self._carry_out(self.state.roll_call(), now)
        self._schedule(self._next_roll_call)
        return effects

    # The block

    @property
    def ready(self) -> bool:
        assembling = self.state.phase is LeaderPhase.ASSEMBLING
        return assembling and self.state.full and not self._headcount.unanswered

    def enter(self, now: float) -> list[Effect]:
        ours = [self._links[peer].local_host for peer in self.state.connected()]
        self.address = self.leader_host = min(ours, key=is_loopback, default="127.0.0.1")
        decisions = self.state.assemble(self._random_hex(_ID_BYTES), self.address)
        return self._carry_out(decisions, now) + self.route(self.member.enter(), now)

    def ready_for_silence(self, peer: Peer) -> bool:
        # A frozen spare must delay nothing. One that misses the announcement only dials again.
        return peer in self.state.bench.joins or super().ready_for_silence(peer)

    @property
    def has_room(self) -> bool:
        return True

    @property
    def still_delivering(self) -> bool:
        return bool(self._delivering)

    def say_goodbye(self, now: float) -> list[Effect]:
        # We hung up on the workers when the replica ended. Nobody else is worth waiting for.
        still_open = [peer for peer, link in self._links.items() if not link.hung_up]
        strangers = [peer for peer in still_open if peer not in self._delivering]
        strangers += self._lobby.reports
        return [effect for peer in strangers for effect in self._close(peer)]

    @property
    def goodbye_may_be_long(self) -> bool:
        return self.still_delivering

    def close(self, now: float) -> list[Effect]:
        return [effect for peer in list(self._links) for effect in self._close(peer)]

    # Observers, who take no seat

    def _take_query(self, link: Link, query: wire.Query, now: float) -> list[Effect]:
        responses = self.questions.ask(link.peer, query.question, self.state.phase, now)
        if responses:
            return self.send_reports(responses, now)
        link.suspend_deadline()
        self._schedule(self.questions.deadline)
        return [Wake()]

    def send_reports(self, responses: Responses, now: float) -> list[Effect]:
        """Carry out what a method of `questions` returned."""
        effects: list[Effect] = []
        for peer, response in responses:
            link, report = self._links[peer], report_on(self.state, self._links, response, now)
            line = encode_lines([report])
            effects += link.send(report, now, line)
            # An observer delays no rank, so it gets more time to read than a worker's goodbye.
            effects += link.hang_up(now, Goodbye(now + HANDSHAKE_SECONDS, self.me.silence_timeout))
            self._schedule(link.deadline)
            self._lobby.reports[peer] = len(line)
            while (oldest := self._lobby.report_too_many()) is not None:
                effects += self._close(oldest)
        return effects

    def _dismiss_overdue_askers(self, now: float) -> list[Effect]:
        effects = self.send_reports(self.questions.tick(now), now)
        self._schedule(self.questions.deadline)
        return [*effects, Wake()] if effects else []  # So that the handler is cancelled.
