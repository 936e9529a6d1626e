"""One direction of a thin link, which the connections that cross it take turns to use."""

from functools import partial
from typing import Protocol

from .waiting import Timers

# A turn is one Ethernet packet on a very thin link. On a faster one it is several, since
# simulating each packet of a megabyte would be slow and would show nothing more.
_SMALLEST_TURN = 1448
_LARGEST_TURN = 16 * 1024
_TURN_SECONDS = 0.01


class Sender(Protocol):
    def sendable(self) -> int:
        """How many bytes it would put on the wire now."""

    def put_on_wire(self, most: int) -> None:
        """Send up to so many bytes."""

    def pump(self) -> None:
        """Send the rest, or queue for whichever bottleneck is now in the way."""


class Bottleneck:
    def __init__(self, timers: Timers, bytes_per_second: float) -> None:
        self._timers = timers
        self._rate = bytes_per_second
        self._turn = int(min(max(self._rate * _TURN_SECONDS, _SMALLEST_TURN), _LARGEST_TURN))
        self._queue: dict[Sender, None] = {}
        self._busy = False

    def join(self, sender: Sender) -> None:
        self._queue[sender] = None
        if not self._busy:
            self._begin_turn()

    def reroute(self) -> None:
        """The links have changed, so each sender must look again at what is in its way."""
        waiting, self._queue = self._queue, {}
        for sender in waiting:
            sender.pump()

    def _begin_turn(self) -> None:
        while self._queue:
            sender = next(iter(self._queue))
            if size := min(sender.sendable(), self._turn):
                self._busy = True
                end = self._timers.now() + size / self._rate
                self._timers.call_at(end, partial(self._end_turn, sender, size))
                return
            del self._queue[sender]
        self._busy = False

    def _end_turn(self, sender: Sender, size: int) -> None:
        if sender in self._queue:
            del self._queue[sender]
            sender.put_on_wire(size)
            sender.pump()
        self._begin_turn()
