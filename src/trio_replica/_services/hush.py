"""The `hush` messages that we send on one link. `silence.py` says what they are for."""

import math

from .._core.link import Link
from .._wire import messages as wire
from .._wire.limits import MAX_SECONDS

_UNREAD_HUSHES = 32  # A peer that is not reading has room for so many.


class Hushes:
    def __init__(self) -> None:
        self._silent_until = -math.inf
        self._overstated_until: float | None = None
        self._unread = 0
        self._ping_after_hush = 0

    def peer_knows(self, link: Link) -> bool:
        """Whether the peer has heard of our silence, or is silent itself and sends nothing."""
        return link.pings_answered >= self._ping_after_hush

    def announce(self, link: Link, until: float, now: float) -> None:
        """Say until when we may be silent. A time in the past withdraws the announcement."""
        self._silent_until, until = until, max(until, now)
        self._unread += 1
        if link.excused_until is not None and self._unread > _UNREAD_HUSHES:
            # Send one that outlasts the peer's own silence, and correct it when the peer speaks.
            if self._overstated_until is not None and until <= self._overstated_until:
                return
            until = self._overstated_until = until + max(link.excused_until - now, 0)
        link.send(wire.Hush(min(until - now, MAX_SECONDS)), now)
        if until > now and link.excused_until is None and self.peer_knows(link):
            self._ping_after_hush = link.ping(now)

    def peer_spoke(self, link: Link, message: wire.Message, now: float) -> None:
        """It has sent a `beat` or a `hush`, so it has been reading."""
        if isinstance(message, wire.Hush) and message.seconds:
            self._ping_after_hush = 0  # Its pong may now be minutes away, so stop waiting for it.
        self._unread = 0
        if self._overstated_until is not None:
            self._overstated_until = None
            self.announce(link, self._silent_until, now)
