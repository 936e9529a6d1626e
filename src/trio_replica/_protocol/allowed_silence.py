"""Silence that was announced, ours and the peer's: what lies behind `allow_silence`.

Some work blocks the event loop for minutes, such as loading a model. A silence timeout long
enough for that would be too long for everything else. So a rank that is about to block sends
`hush`, and its peer excuses it for that long.

Its death must still be noticed meanwhile. If its process dies, its kernel closes the connection
as always. If its host dies, our kernel can tell, because a blocked process's kernel still
answers TCP keepalives. But our kernel reports a receive buffer that stays full in the same way
as a dead host. So an excused peer must be sent very little:

- Users' values are held back from it, beyond the little that it has room for. See `pacing.py`.
- While bulk that was sent may still be unread, its host is not watched.
- Our own `hush` messages to it are limited in number. (`Liveness` does the same for beats.)

For the same reason, a rank does not begin to block until the peer has answered the `ping` behind
its `hush`. Otherwise bulk could already be on its way.
"""

import math

from . import messages as wire
from .limits import MAX_SECONDS

_UNREAD_HUSHES = 32  # A peer that is not reading has room for so many.


class Pings:
    """Numbers our pings. Pongs come in order, so the latest says how much the peer has read."""

    def __init__(self) -> None:
        self.sent = 0
        self.answered = 0

    def next(self) -> wire.Ping:
        self.sent += 1
        return wire.Ping(self.sent)

    def receive(self, pong: wire.Pong) -> None:
        if self.answered < pong.token <= self.sent:
            self.answered = pong.token


class AllowedSilence:
    """The methods return what to send."""

    def __init__(self, pings: Pings) -> None:
        self._pings = pings
        # The peer's silence
        self.excused_until: float | None = None
        # Our own
        self._silent_until = -math.inf
        self._overstated_until: float | None = None
        self._unread_hushes = 0
        self._ping_after_hush = 0

    # The peer's silence

    @property
    def peer_is_excused(self) -> bool:
        return self.excused_until is not None

    def excuse(self, hush: wire.Hush, now: float) -> None:
        self.excused_until = now + hush.seconds if hush.seconds else None
        if hush.seconds:
            self._ping_after_hush = 0  # Its pong may now be minutes away, so stop waiting for it.

    # Our own

    @property
    def peer_knows(self) -> bool:
        """Whether the peer has heard of our silence, or is silent itself and sends nothing."""
        return self._pings.answered >= self._ping_after_hush

    def announce(self, until: float, now: float) -> list[wire.Message | bytes]:
        """Say until when we may be silent. A time in the past withdraws the announcement."""
        self._silent_until, until = until, max(until, now)
        self._unread_hushes += 1
        if self.excused_until is not None and self._unread_hushes > _UNREAD_HUSHES:
            # Send one that outlasts the peer's own silence, and correct it when the peer speaks.
            if self._overstated_until is not None and until <= self._overstated_until:
                return []
            until = self._overstated_until = until + max(self.excused_until - now, 0)
        hush = wire.Hush(min(until - now, MAX_SECONDS))
        if not hush.seconds or self.peer_is_excused or not self.peer_knows:
            return [hush]
        ping = self._pings.next()
        self._ping_after_hush = ping.token
        return [hush, ping]

    def peer_spoke(self, now: float) -> list[wire.Message | bytes]:
        self._unread_hushes = 0
        if self._overstated_until is None:
            return []
        self._overstated_until = None
        return self.announce(self._silent_until, now)
