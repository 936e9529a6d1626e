"""A worker's end of its one connection: dialling until there is a leader, and then following it.

Ranks start in any order, so a worker dials again and again until its deadline. The hard part is
an attempt that neither succeeds nor fails. Perhaps the packets are being dropped, and a fresh
attempt would do better. Or perhaps the name server, the network or the leader is just slow, and
then a worker that always gave up after the same few seconds would never get in. Thousands of
them, all coming back at once, would also keep an overloaded leader overloaded.

So slowness is never answered by simply starting again:

- A dial that has had no answer is left running, and another is started beside it.
- A handshake that has had no answer cannot be doubled in that way, as the two would claim the
  same seat. It is given up, but only after a long wait, and the next may take twice as long.
- Both waits are a little longer for higher ranks, so that workers do not come back together.

Once the leader has answered, this module only passes messages between the link and
`MemberState`, until the member is done or the link fails.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from .._events import EndingKind, Waiting
from . import messages as wire
from . import timers
from .effects import (
    Close,
    Dial,
    Effect,
    LogNoLeader,
    MemberEffect,
    Peer,
    RestartDeadline,
    SuspendDeadline,
    TellLeader,
    Wake,
)
from .endpoint import Endpoint
from .handshake import DiallerHandshake, RandomHex
from .limits import MAX_SECONDS
from .link import Goodbye, HandshakeWait, Link
from .losses import PeerLost, ProtocolError, Refusal
from .member import MemberPhase
from .roster import reachable_address

_DIALS_AT_ONCE = 3
_NOT_ANSWERED = "it accepted the connection but did not answer"
# After this long without an answer, the error names the attempt under way and not an earlier one.
_STUCK_AFTER_SECONDS = 1.0


class WorkerEndpoint(Endpoint):
    def __init__(
        self,
        me: wire.Join,
        secret: bytes | None,
        random_hex: RandomHex,
        now: float,
        gives_up_at: float = math.inf,
    ) -> None:
        super().__init__(me, secret, random_hex)
        # Why there is no leader yet, for the log and for `LeaderUnreachable`.
        self.last_failure: str | Exception = ""
        # Whether this process would be the leader, if another had not bound the port first.
        self.found_port_taken = False
        self._gives_up_at = gives_up_at
        self._link: Link | None = None
        self._has_been_a_spare = False
        self._deadline_is_suspended = False
        self._dials: list[Peer] = []  # Under way, oldest first.
        self._last_dial = now
        self._next_dial = math.inf
        self._next_reminder = now + timers.FIRST_REMINDER_SECONDS
        self._pause = timers.FIRST_PAUSE_SECONDS
        place = zlib.crc32(me.ticket.encode()) % me.nnodes if me.automatic else me.rank - 1
        self._stagger = 1 + place / me.nnodes / 2
        self._answer_seconds = max(timers.ANSWER_SECONDS, me.silence_timeout) * self._stagger

    @property
    def links(self) -> Mapping[Peer, Link]:
        return {self._link.peer: self._link} if self._link else {}

    # Dialling

    def dial(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if len(self._dials) == _DIALS_AT_ONCE:
            effects.append(Close(self._dials.pop(1)))  # Keep the oldest, which may just be slow.
        peer = next(peer for peer in itertools.count(1) if peer not in self._dials)
        self._dials.append(peer)
        self._last_dial, self._next_dial = now, now + timers.DIAL_SECONDS * self._stagger
        return [*effects, Dial(peer)]

    def dial_failed(self, peer: Peer, error: Exception, now: float) -> list[Effect]:
        self._dials.remove(peer)
        return self._dial_again(error, now)

    def connected(self, peer: Peer, host: str, local_host: str, now: float) -> list[Effect]:
        self._dials.remove(peer)
        handshake = DiallerHandshake(self._join(local_host, now), self._secret, self._random_hex)
        wait = HandshakeWait(now, self._answer_seconds, self._answer_seconds)
        self._link = link = Link(peer, host, local_host, handshake, wait)
        return self._cancel_dials() + link.send(handshake.last_sent, now)

    def _join(self, address: str, now: float) -> wire.Join:
        previous, time_left = self.member.previous, max(self._gives_up_at - now, 0)
        # A leader that came late must not keep a seat waiting until the survivors give up.
        must_hurry = previous is not None and previous.rank is not None and time_left < MAX_SECONDS
        return replace(
            self.me,
            address=address,
            previous=previous,
            found_port_taken=self.found_port_taken and self.member.leader is None,
            time_left=round(time_left, 3) if must_hurry else None,
        )

    def _dial_again(self, failure: str | Exception, now: float) -> list[Effect]:
        self.last_failure = failure
        if self.member.over:
            return []
        self._next_dial = now + self._pause
        self._pause = min(self._pause * timers.PAUSE_GROWTH, timers.LONGEST_PAUSE_SECONDS)
        return self._restart_deadline() + self._remind(now)

    def _remind(self, now: float) -> list[Effect]:
        if now < self._next_reminder:
            return []
        self._next_reminder = now + timers.REMINDER_SECONDS
        return [LogNoLeader(str(self.last_failure)), Waiting(0, self.me.nnodes, (0,))]

    def _stuck_at(self) -> str | None:
        """What the attempt that is under way is waiting for."""
        if (link := self._link) is None:
            return "looking up the name or connecting got no answer" if self._dials else None
        if link.handshake is not None:
            return _NOT_ANSWERED
        if isinstance(self.member.leader, wire.Wait):
            return f"it is still finding out whether the holder of seat {self.me.rank} lives"
        return None

    def _cancel_dials(self) -> list[Effect]:
        dials, self._dials = self._dials, []
        return [Close(peer) for peer in dials]

    # The connection

    def received(
        self, peer: Peer, data: bytes | None, loss: PeerLost | None, now: float
    ) -> list[Effect]:
        if (link := self._link) is None or link.peer != peer:
            return []
        effects: list[Effect] = []
        excused_until = self._leader_excused_until() if link.goodbye else None
        was_delivering = link.still_delivering
        try:
            for message in link.receive(data, now, effects):
                effects += self._take(link, message, now)
                if self._link is None:
                    break
        except PeerLost as violation:
            loss = violation
        if self._link and loss is not None:
            effects += self._lose(link, loss, now)
        elif link.goodbye and self._shutting_down and excused_until != self._leader_excused_until():
            # The leader has entered or left `allow_silence`, which changes how long we wait.
            effects += self.say_goodbye(now)
        elif was_delivering:
            effects += self.say_goodbye(now)
        return effects

    def _take(self, link: Link, message: wire.Message, now: float) -> list[Effect]:
        effects = self.route(self.member.receive(message), now)
        if type(message) is wire.Retry:
            return effects + self._disconnect(now) + self._dial_again(message.detail, now)
        if type(message) is wire.End and self.member.phase is MemberPhase.DIALLING:  # As a spare.
            failure = f"the replica failed at seat {message.rank} ({message.kind}) and may re-form"
            return effects + self._disconnect(now) + self._dial_again(failure, now)
        if link.handshake is not None and isinstance(message, wire.Welcome):
            link.start_liveness(self.me, message.silence_timeout, now)
            self.address, self.leader_host = link.local_host, link.host
            self._next_dial = math.inf
        self._has_been_a_spare |= self.member.phase is MemberPhase.SPARE
        if self._has_been_a_spare and not (self._deadline_is_suspended or self.member.over):
            self._deadline_is_suspended = True
            effects.append(SuspendDeadline())
        return effects

    def _restart_deadline(self) -> list[Effect]:
        was_suspended, self._deadline_is_suspended = self._deadline_is_suspended, False
        return [RestartDeadline()] if was_suspended else []

    def _lose(self, link: Link, loss: PeerLost, now: float) -> list[Effect]:
        effects: list[Effect] = []
        if link.handshake is None:
            failure = f"it had answered, but then {loss}"
            effects = self.route(self.member.lost(loss.reason, str(loss)), now)
        elif isinstance(loss, Refusal):
            return self.route(self.member.receive(loss.message), now)
        elif isinstance(loss, ProtocolError):
            failure = f"what answers there is no leader: {loss}"
        else:
            failure = str(loss)
        return effects + self._disconnect(now) + self._dial_again(failure, now)

    def _disconnect(self, now: float) -> list[Effect]:
        if (link := self._link) is None:
            return []
        self._link = None
        return [*link.resume_sending(now), Close(link.peer), Wake()]

    def route(self, effects: Iterable[MemberEffect], now: float) -> list[Effect]:
        routed: list[Effect] = []
        for effect in effects:
            if not isinstance(effect, TellLeader):
                routed.append(effect)
            elif (link := self._link) and link.liveness:
                routed += link.send(effect.message, now)
        if self.member.over:
            if not self.last_failure or now - self._last_dial > _STUCK_AFTER_SECONDS:
                self.last_failure = self._stuck_at() or self.last_failure
            self._next_dial = math.inf
            # Disconnect now, so that the leader's goodbye does not wait for our body's cleanup.
            routed += self._cancel_dials() + self._disconnect(now)
        return routed

    # Time

    @property
    def deadline(self) -> float:
        link = self._link
        return self._next_dial if link is None else min(self._next_dial, link.deadline)

    def due(self, now: float) -> list[Peer]:
        return list(self.links)

    def tick(self, now: float, unsent: Mapping[Peer, int]) -> list[Effect]:
        link = self._link
        if link is not None and now >= link.deadline:
            try:
                return link.tick(now, unsent.get(link.peer, 0))
            except PeerLost as loss:
                if link.handshake is None:
                    return self._lose(link, loss, now)
                self._answer_seconds *= 2
                return self._disconnect(now) + self._dial_again(_NOT_ANSWERED, now)
        if now < self._next_dial:
            return []
        effects: list[Effect] = []
        if now >= self._last_dial + timers.DIAL_SECONDS and (failure := self._stuck_at()):
            self.last_failure = failure
            effects = self._remind(now)
        if link is None:
            return effects + self.dial(now)
        self._next_dial = now + timers.REMINDER_SECONDS  # While connected, this only reminds.
        return effects

    # The block

    @property
    def ready(self) -> bool:
        return self.member.assembled is not None

    def enter(self, now: float) -> list[Effect]:
        assert self.member.assembled is not None
        self.address = reachable_address(self.address, self.member.assembled.address)
        return self.route(self.member.enter(), now)

    @property
    def has_room(self) -> bool:
        link = self._link
        return link is not None and link.liveness is not None and link.liveness.pacer.has_room

    @property
    def still_delivering(self) -> bool:
        return self._link is not None and self._link.still_delivering

    def say_goodbye(self, now: float) -> list[Effect]:
        """Wait for the leader's answer to our last words, if there is still a leader."""
        if (link := self._link) is not None and not link.still_delivering:
            start, excused_until = now, self._leader_excused_until()
            # A shutdown that gets no answer is reported as a lost leader, so it waits out a silence
            # that the leader announced. The other causes need no answer.
            if self._shutting_down and excused_until is not None:
                start = max(now, excused_until + self.me.silence_timeout)
            link.goodbye = Goodbye(start, longest=self.me.silence_timeout)
        return []

    @property
    def goodbye_may_be_long(self) -> bool:
        waits_for_answer = self._shutting_down and self._leader_excused_until() is not None
        return waits_for_answer or self.still_delivering

    def close(self, now: float) -> list[Effect]:
        effects = self.route(self.member.stop_waiting(), now)
        return effects + self._cancel_dials() + self._disconnect(now)

    @property
    def _shutting_down(self) -> bool:
        end = self.member.end
        leaving = self.member.phase is MemberPhase.LEAVING
        return leaving and end is not None and end.kind == EndingKind.SHUTDOWN

    def _leader_excused_until(self) -> float | None:
        link = self._link
        return link.liveness.silence.excused_until if link and link.liveness else None
