"""Excused silence on one link, ours and the peer's: what lies behind `allow_silence`.

A blocked peer's kernel still answers, so ours can tell if its host vanishes. But ours would
take a full receive window for that too. So an excused peer must be sent very little.
"""

import math
from collections.abc import Callable

import trio

from .._protocol.limits import KIB, MAX_SECONDS
from .._protocol.messages import Hush
from .link import Link

# A peer that is not reading has room for a line of this size, and for this many hushes.
BULK_BYTES = 32 * KIB
_UNREAD_HUSHES = 32


class Excuses:
    def __init__(
        self, link: Link, ping: Callable[[Callable[[], None]], object], timeout: float
    ) -> None:
        self.peer_until = -math.inf
        self._link = link
        self._ping = ping
        self._timeout = timeout
        self._own_until = self._overstated_until = -math.inf
        self._hushes = 0
        self._heard: trio.Event | None = None
        self._held: bytes | None = None
        self._unread_bulk = 0

    # The peer's silence

    @property
    def peer_has_one(self) -> bool:
        return self.peer_until > -math.inf

    def grant(self, seconds: float, now: float) -> None:
        self.peer_until = now + seconds if seconds else -math.inf
        self._watch_host()
        if seconds:
            self.stop_waiting()  # It may not read our own hush for a long time.

    def _watch_host(self) -> None:
        watch = self.peer_has_one and not self._unread_bulk
        self._link.connection.watch_host(self._timeout if watch else None)

    def send_bulk(self, line: bytes) -> None:
        """Send a long line now or, to an excused peer, once it shows that it is reading."""
        self._held = line
        if self.peer_has_one:
            self._ping(self.release_bulk)
        else:
            self.release_bulk()

    def release_bulk(self) -> None:
        if self._held is not None:
            line, self._held = self._held, None
            self._count_unread_bulk(+1)
            self._link.send_line(line)
            self._ping(lambda: self._count_unread_bulk(-1))

    def _count_unread_bulk(self, change: int) -> None:
        self._unread_bulk += change
        if self.peer_has_one:
            self._watch_host()

    # Our own

    def announce(self, until: float) -> None:
        """Say until when we may be silent. A time in the past withdraws our excuse."""
        now, self._own_until = trio.current_time(), until
        self._hushes += 1
        if self.peer_has_one and self._hushes > _UNREAD_HUSHES:
            # Ask for enough to outlast the peer's own silence, and put it right when it speaks.
            if max(until, now) <= self._overstated_until:
                return
            until = self._overstated_until = max(until, now) + max(self.peer_until - now, 0)
        seconds = min(max(until - now, 0.0), MAX_SECONDS)
        self._link.send(Hush(seconds))
        if seconds and not self.peer_has_one and self._heard is None:
            self._heard = trio.Event()
            self._ping(self.stop_waiting)

    def peer_spoke(self) -> None:
        overstated, self._hushes = self._overstated_until > -math.inf, 0
        if overstated:
            self._overstated_until = -math.inf
            self.announce(self._own_until)

    async def wait_until_heard(self) -> None:
        """Wait until the peer knows of our silence, and so no bulk is under way."""
        if self._heard is not None:
            await self._heard.wait()
        await self._link.flushed()

    def stop_waiting(self) -> None:
        if self._heard is not None:
            self._heard.set()
            self._heard = None
