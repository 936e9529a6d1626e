"""A job that fails soon after a signal was passed on to some of its children does not restart.

Such a signal may be a scheduler's warning, and the failure is probably its doing. But it may as
well mean "save" or "reload", so a failure hours later must restart as usual.

Every node is told of the signal, because the first sign of trouble may be on any of them, and the
node that got it may be lost before it can say any more.
"""

import logging
import math
from contextlib import suppress

import msgspec
import trio

from trio_replica import Replica, printable

from ...signals import signal_name

logger = logging.getLogger("trio_replica.run")

_CHANNEL = "signals"


class RecentSignal:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._text = ""
        self._until = -math.inf
        self._is_news = trio.Event()

    def describe(self) -> str | None:
        """As in "node 1 got SIGUSR1", or `None` if no signal is recent."""
        return self._text if trio.current_time() <= self._until else None

    def note(self, number: int, seconds: float) -> None:
        """This node has passed a signal on. It counts as recent for `seconds`."""
        self._remember(f"node {self._replica.rank} got {signal_name(number)}", seconds)
        self._is_news.set()

    def _remember(self, text: str, seconds: float) -> None:
        self._text, self._until = text, max(self._until, trio.current_time() + seconds)

    async def tell_the_others(self) -> None:
        with suppress(trio.ClosedResourceError):  # The job has just finished.
            while True:
                await self._is_news.wait()
                self._is_news = trio.Event()
                seconds = self._until - trio.current_time()
                # JSON has no infinity, and --grace may be that.
                await self._replica.channel(_CHANNEL).send([self._text, min(seconds, 1e9)])

    async def hear_from_the_others(self) -> None:
        async for message in self._replica.channel(_CHANNEL):
            with suppress(msgspec.ValidationError):
                text, seconds = msgspec.convert(message.value, tuple[str, float])
                self._remember(printable(text), seconds)
                logger.info(f"{self._text}, and passed it on to its children")
