"""Telling a live peer from a lost one. Both ends of a connection do the same."""

import itertools
import math
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from .._events import LossReason
from .._protocol import messages as wire
from .._protocol.codec import ProtocolError, Refusal, decode, encode
from .._protocol.limits import MAX_LINE
from .excuses import BULK_BYTES, Excuses
from .link import GOODBYE_SECONDS, Link, LinkLost

_BEAT = encode(wire.Beat())
_SHORTEST_BEAT_INTERVAL = 0.005
_ABOUT_THE_LINK = frozenset({wire.Beat, wire.Ping, wire.Pong, wire.Hush})
_CATCH_UP_SECONDS = 0.2


async def wait_fairly(
    seconds: float, wait: Callable[[], Awaitable[None]], *, shield: bool = False
) -> None:
    """Wait for a peer. If we ourselves stalled past the deadline, let our readers catch up."""
    deadline = trio.current_time() + seconds
    with trio.move_on_at(deadline, shield=shield):
        return await wait()
    with trio.move_on_after(min(trio.current_time() - deadline, _CATCH_UP_SECONDS), shield=shield):
        await wait()


class Lifeline:
    """A link whose handshake is done. It beats for the peer, and judges the peer's silence."""

    def __init__(self, link: Link, *, own_timeout: float, peer_timeout: float) -> None:
        link.lines.limit = MAX_LINE
        self.link = link
        self.last_heard = trio.current_time()
        self._timeout = own_timeout
        self._longer_timeout = max(own_timeout, peer_timeout)
        self._patience = trio.CancelScope()
        self.excuses = Excuses(link, self._ping, own_timeout)
        self._hung_up_at = math.inf
        self._tokens = itertools.count(1)
        self._on_pong: dict[int, Callable[[], None]] = {}
        self._probes: list[trio.Event] = []
        self._last_beat = -math.inf
        self._owes_a_beat = False
        # A worker's own timer is the slower one, so that it mostly just echoes the leader.
        # Then the leader wakes once for all its workers' beats, and not once for each.
        beats_per_timeout = 3 if link.to_leader else 4
        self._interval = max(peer_timeout / beats_per_timeout, _SHORTEST_BEAT_INTERVAL)
        self.next_beat = self._beat_after(self.last_heard)

    # Listening

    async def listen(self, handle: Callable[[wire.Message], None]) -> NoReturn:
        """Pass messages to `handle` until the peer is lost, then raise `LinkLost`."""
        try:
            while True:
                with trio.CancelScope() as self._patience:
                    while True:
                        self._dispatch(handle)
                        self._renew_patience()
                        await self.link.read()
                        self.last_heard = trio.current_time()
                now = trio.current_time()
                if self.link.to_leader and now >= self.next_beat:
                    self.beat(now)
                # It may have run out early, or after a stall in the very turn of a good read.
                if now >= self._silent_at():
                    await self._look_once_more()
        except (ProtocolError, Refusal) as error:
            raise LinkLost(LossReason.PROTOCOL, str(error)) from None
        finally:
            for probe in self._probes:
                probe.set()
            self.excuses.stop_waiting()

    def _renew_patience(self) -> None:
        silent_at = self._silent_at()
        if self.link.to_leader:  # With one peer, this timer can serve for beating too.
            self._patience.deadline = min(silent_at, self.next_beat)
        # Moving a deadline is much of the cost of a beat, so let it lag by half a timeout.
        elif not silent_at - self._timeout / 2 <= self._patience.deadline <= silent_at:
            self._patience.deadline = silent_at

    def _silent_at(self) -> float:
        silent_at = max(self.last_heard, self.excuses.peer_until) + self._timeout
        return min(silent_at, self._hung_up_at + GOODBYE_SECONDS)

    async def _look_once_more(self) -> None:
        """Time is up, but it may be we who were stalled. So read before blaming anyone."""
        if trio.current_time() < self._hung_up_at + GOODBYE_SECONDS:
            heard = self.link.read_nowait()
            if not heard:
                # Whatever stalled us may have stalled the peer too: give it as long again.
                lateness = trio.current_time() - self._silent_at()
                with trio.move_on_after(min(max(lateness, 0), self._timeout / 2)):
                    await self.link.read()
                    heard = True
            if heard:
                self.last_heard = trio.current_time()
                return
        excuse = " beyond the silence allowed" if self.excuses.peer_until > self.last_heard else ""
        raise LinkLost(LossReason.SILENT, f"nothing was heard for {self._timeout:g} s{excuse}")

    def _dispatch(self, handle: Callable[[wire.Message], None]) -> None:
        while (line := self.link.lines.next_line()) is not None:
            message = decode(line)
            if type(message) not in _ABOUT_THE_LINK:
                handle(message)
            elif isinstance(message, wire.Beat):
                soon_due = self.next_beat - self.last_heard < self._interval / 2
                self._catch_up(echo=self.link.to_leader and soon_due)
            elif isinstance(message, wire.Ping):
                self.link.send(wire.Pong(message.token))
            elif isinstance(message, wire.Pong):
                if on_pong := self._on_pong.pop(message.token, None):
                    on_pong()
            elif isinstance(message, wire.Hush):
                self.excuses.grant(message.seconds, self.last_heard)
                self._catch_up(echo=False)

    def _catch_up(self, *, echo: bool) -> None:
        """The peer is awake: send what we held back while it was not."""
        self.excuses.peer_spoke()
        if echo or self._owes_a_beat:
            self.beat(self.last_heard)

    # Beating

    def beat(self, now: float) -> None:
        self.next_beat = self._beat_after(now)
        # Hours of beats would fill the window of an excused peer that reads nothing.
        unanswered_for = self._last_beat - self.last_heard
        self._owes_a_beat = unanswered_for > self._longer_timeout and self.excuses.peer_has_one
        if not self._owes_a_beat:
            self._last_beat = now
            self.link.send_line(_BEAT)

    def _beat_after(self, now: float) -> float:
        if self.link.to_leader:
            return now + self._interval
        # On a grid, so that one tick serves every worker. The 0.01 absorbs rounding.
        return math.floor(now / self._interval + 1.01) * self._interval

    def _ping(self, on_pong: Callable[[], None]) -> int:
        token = next(self._tokens)
        self._on_pong[token] = on_pong
        self.link.send(wire.Ping(token))
        return token

    async def answers_ping(self) -> bool:
        """Ask for a fresh sign of life: a beat might have been on its way since before a crash."""
        probe = trio.Event()
        token = self._ping(probe.set)
        self._probes.append(probe)
        try:
            await wait_fairly(self._timeout, probe.wait)
        finally:
            self._probes.remove(probe)
        return self._on_pong.pop(token, None) is None

    # Speaking

    def send(self, message: wire.Message, line: bytes) -> None:
        """`line` is `message`, encoded once for all its recipients."""
        if len(line) > BULK_BYTES and isinstance(message, wire.Call | wire.Result):
            self.excuses.send_bulk(line)
            return
        # Other endings overtake a held result, but with this one the peer's body may complete.
        if isinstance(message, wire.End) and message.kind == LossReason.LEFT:
            self.excuses.release_bulk()
        self.link.send_line(line)

    def hang_up(self) -> None:
        """Say no more, and let `listen` end when the peer hangs up too, or very soon."""
        self.link.hang_up()
        self._hung_up_at = min(self._hung_up_at, trio.current_time())
        self._patience.deadline = self._silent_at()


class Heartbeat:
    """The leader's one timer, which beats on all its lifelines."""

    def __init__(self, lifelines: dict[int, Lifeline]) -> None:
        self._lifelines = lifelines
        self._nap = trio.CancelScope()

    def add(self, peer: int, lifeline: Lifeline) -> None:
        self._lifelines[peer] = lifeline
        if lifeline.next_beat < self._nap.deadline:
            self._nap.deadline = lifeline.next_beat

    async def run(self) -> NoReturn:
        while True:
            now, soonest = trio.current_time(), math.inf
            for lifeline in self._lifelines.values():
                if lifeline.next_beat <= now:
                    lifeline.beat(now)
                soonest = min(soonest, lifeline.next_beat)
            with trio.CancelScope(deadline=soonest) as self._nap:
                await trio.sleep_forever()
