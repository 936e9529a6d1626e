"""A job that fails soon after a signal was passed on to some of its children does not restart.

Such a signal may be a scheduler's warning, and the failure is probably its doing. But it may as
well mean "save" or "reload", so a failure hours later must restart as usual.

Every node is told of the signal, because the first sign of trouble may be on any of them, and the
node that got it may be lost before it can say any more. A scheduler may signal thousands of nodes
at once, so each tells only the leader, which passes on the first.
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
# A signal to many nodes reaches them at slightly different times. So one that lasts only this much
# longer than the last is not passed round. The node that got it still counts all of its time.
_SAME_SIGNAL_SECONDS = 1
_MOST_SECONDS = 1e9  # --grace may be infinite, which JSON cannot say.


class RecentSignal:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._text = ""
        self._until = -math.inf
        self._others_know_until = -math.inf
        self._has_news = trio.Event()

    def describe(self) -> str | None:
        """As in "node 1 got SIGUSR1", or `None` if no signal is recent."""
        return self._text if trio.current_time() <= self._until else None

    def note(self, number: int, seconds: float) -> None:
        """This node has passed a signal on. It counts as recent for `seconds`."""
        text = f"node {self._replica.rank} got {signal_name(number)}"
        if self._remember(text, min(seconds, _MOST_SECONDS)):
            self._has_news.set()

    def _remember(self, text: str, seconds: float) -> bool:
        """Return whether it is news."""
        until = trio.current_time() + seconds
        self._until = max(self._until, until)
        margin = min(_SAME_SIGNAL_SECONDS, seconds / 10)  # --grace may be less than a second.
        is_news = seconds > 0 and until > self._others_know_until + margin
        if is_news:
            self._text, self._others_know_until = text, until
        return is_news

    async def tell_the_others(self) -> None:
        to = None if self._replica.is_leader else 0
        with suppress(trio.ClosedResourceError):  # The job has just finished.
            while True:
                await self._has_news.wait()
                self._has_news = trio.Event()
                news = self._text, self._until - trio.current_time()
                await self._replica.channel(_CHANNEL).send(news, to=to)

    async def hear_from_the_others(self) -> None:
        async for message in self._replica.channel(_CHANNEL):
            with suppress(msgspec.ValidationError):
                text, seconds = msgspec.convert(message.value, tuple[str, float])
                if self._remember(printable(text), seconds):
                    logger.info(f"{self._text}, and passed it on to its children")
                    if self._replica.is_leader:
                        self._has_news.set()
