"""Telling a live peer from a lost one. Both ends of a connection do the same."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import trio

from ._events import LossReason
from ._link import GOODBYE_SECONDS, Link, LinkLost
from ._protocol import messages as wire
from ._protocol.codec import ProtocolError, Refusal, decode, encode
from ._protocol.limits import KIB, MAX_LINE

_BEAT = encode(wire.Beat())
_SHORTEST_BEAT_INTERVAL = 0.005
# More than this might fill the receive window of a peer that is not reading.
_BULK_BYTES = 32 * KIB


class Lifeline:
    """A link whose handshake is done. It beats for the peer, and judges the peer's silence."""

    def __init__(self, link: Link, *, own_timeout: float, peer_timeout: float) -> None:
        link.lines.limit = MAX_LINE
        self.link = link
        self.last_heard = trio.current_time()
        self._timeout = own_timeout
        self._longer_timeout = max(own_timeout, peer_timeout)
        self._patience = trio.CancelScope()
        self._excused_until = -math.inf
        self._hung_up_at = math.inf
        self._tokens = itertools.count(1)
        self._on_pong: dict[int, Callable[[], None]] = {}
        self._probes: list[trio.Event] = []
        self._hush_heard: trio.Event | None = None
        self._unread_bulk = 0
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
                        self._patience.deadline = self._silent_at()
                        await self.link.read()
                        self.last_heard = trio.current_time()
                await self._look_once_more()
        except (ProtocolError, Refusal) as error:
            raise LinkLost(LossReason.PROTOCOL, str(error)) from None
        finally:
            for probe in self._probes:
                probe.set()
            self._stop_awaiting_hush()

    def _silent_at(self) -> float:
        silent_at = max(self.last_heard, self._excused_until) + self._timeout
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
        excuse = " beyond the silence allowed" if self._excused_until > self.last_heard else ""
        raise LinkLost(LossReason.SILENT, f"nothing was heard for {self._timeout:g} s{excuse}")

    def _dispatch(self, handle: Callable[[wire.Message], None]) -> None:
        while (line := self.link.lines.next_line()) is not None:
            message = decode(line)
            if isinstance(message, wire.Beat):
                echo = self.link.to_leader and self.next_beat - self.last_heard < self._interval / 2
                if echo or self._owes_a_beat:
                    self.beat(self.last_heard)
            elif type(message) not in _ABOUT_THE_LINK:
                handle(message)
            elif isinstance(message, wire.Ping):
                self.link.send(wire.Pong(message.token))
            elif isinstance(message, wire.Pong):
                self._on_pong.pop(message.token, _do_nothing)()
            elif isinstance(message, wire.Hush):
                seconds = message.seconds
                self._excused_until = self.last_heard + seconds if seconds else -math.inf
                self._watch_host()
                if seconds:
                    self._stop_awaiting_hush()  # It may not read ours for a long time.
                if self._owes_a_beat:
                    self.beat(self.last_heard)

    # Beating

    def beat(self, now: float) -> None:
        self.next_beat = self._beat_after(now)
        # Hours of beats would fill the window of an excused peer that reads nothing.
        self._owes_a_beat = self.excused and now - self.last_heard > self._longer_timeout
        if not self._owes_a_beat:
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
            with trio.move_on_after(self._timeout):
                await probe.wait()
        finally:
            self._probes.remove(probe)
        return self._on_pong.pop(token, None) is None

    # Excused silence. The peer's kernel still answers, so ours can tell if the host vanishes.
    # But it would take a full receive window for that too, which is why bulk needs care.

    @property
    def excused(self) -> bool:
        return self._excused_until > -math.inf

    def hush(self, seconds: float) -> None:
        self.link.send(wire.Hush(seconds))
        if seconds and not self.excused and self._hush_heard is None:
            self._hush_heard = trio.Event()
            self._ping(self._stop_awaiting_hush)

    async def ready_for_silence(self) -> None:
        """Wait until the peer knows of our `hush`, and no bulk is under way."""
        if self._hush_heard is not None:
            await self._hush_heard.wait()
        await self.link.flushed()

    def _stop_awaiting_hush(self) -> None:
        if self._hush_heard is not None:
            self._hush_heard.set()
            self._hush_heard = None

    def _watch_host(self) -> None:
        watch = self.excused and not self._unread_bulk
        self.link.connection.watch_host(self._timeout if watch else None)

    def send_line(self, line: bytes, *, urgent: bool = False) -> None:
        if urgent or len(line) <= _BULK_BYTES:
            self.link.send_line(line)
        elif self.excused:
            self._ping(partial(self._send_bulk, line))  # Hold it until the peer is reading.
        else:
            self._send_bulk(line)

    def _send_bulk(self, line: bytes) -> None:
        self._count_unread_bulk(+1)
        self.link.send_line(line)
        self._ping(partial(self._count_unread_bulk, -1))

    def _count_unread_bulk(self, change: int) -> None:
        self._unread_bulk += change
        if self.excused:
            self._watch_host()

    # Ending

    def hang_up(self) -> None:
        """Say no more, and let `listen` end when the peer hangs up too, or very soon."""
        self.link.hang_up()
        self._hung_up_at = min(self._hung_up_at, trio.current_time())
        self._patience.deadline = self._silent_at()


_ABOUT_THE_LINK = frozenset({wire.Ping, wire.Pong, wire.Hush})


def _do_nothing() -> None:
    pass


class Heartbeat:
    """One timer that beats for all of a rank's lifelines, which it holds by peer."""

    def __init__(self) -> None:
        self.lifelines: dict[int, Lifeline] = {}
        self._nap = trio.CancelScope()

    def add(self, peer: int, lifeline: Lifeline) -> None:
        self.lifelines[peer] = lifeline
        if lifeline.next_beat < self._nap.deadline:
            self._nap.deadline = lifeline.next_beat

    async def run(self) -> NoReturn:
        while True:
            now, soonest = trio.current_time(), math.inf
            for lifeline in self.lifelines.values():
                if lifeline.next_beat <= now:
                    lifeline.beat(now)
                soonest = min(soonest, lifeline.next_beat)
            with trio.CancelScope(deadline=soonest) as self._nap:
                await trio.sleep_forever()
