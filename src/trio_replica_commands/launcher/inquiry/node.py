"""Every node's part in an inquiry, the leader's node included."""

from collections.abc import Callable

import trio

from trio_replica import Replica

from ..children import ChildRecord, Children
from ..diagnosis.facts import Alarm, ChildFacts
from .account import Account, own_account
from .messages import (
    CAUSE_SECONDS,
    FINDINGS,
    LOOK_SECONDS,
    ORDERS,
    Alarmed,
    Ended,
    Look,
    Open,
    Seen,
    read,
    send,
)
from .observer import Observer

_LEADER_SECONDS = CAUSE_SECONDS + LOOK_SECONDS + 2  # After this, a node speaks for itself.


class Inquiry:
    """`conclude` is to fail the replica with an account."""

    def __init__(
        self,
        replica: Replica,
        children: Children,
        observer: Observer,
        conclude: Callable[[Account], None],
    ) -> None:
        self.opened = trio.Event()  # This attempt is about to fail.
        self._replica = replica
        self._children = children
        self._observer = observer
        self._conclude = conclude
        self._own_trouble: ChildFacts | Alarm | None = None
        self._has_trouble = trio.Event()

    @property
    def has_trouble(self) -> bool:
        return self._has_trouble.is_set()

    async def report(self, news: ChildFacts | Alarm) -> None:
        """A child of this node has ended, well or badly, or else something raises the alarm."""
        is_a_cause = isinstance(news, ChildFacts) and news.is_a_cause
        if isinstance(news, Alarm) or news.exit_code:
            if is_a_cause or self._own_trouble is None:
                self._own_trouble = news
            self._has_trouble.set()
            self.opened.set()
        finding = Alarmed(news) if isinstance(news, Alarm) else Ended(news)
        await send(self._replica, FINDINGS, finding, to=0)

    def cut_short(self) -> None:
        """Fail the replica with what this node knows, if it has trouble of its own."""
        if self._own_trouble is not None:
            self._conclude(own_account(self._own_trouble))

    async def take_part(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._outwait_the_leader)
            async for message in self._replica.channel(ORDERS):
                match read(message.value, Open | Look):
                    case Open():
                        self.opened.set()
                    case Look(number):
                        async with trio.open_nursery() as looking:
                            for child in self._children.records:
                                looking.start_soon(self._look_at, child, number)

    async def _look_at(self, child: ChildRecord, number: int) -> None:
        facts = await self._observer.examine(child, has_failed=self.opened.is_set())
        await send(self._replica, FINDINGS, Seen(number, facts), to=0)

    async def _outwait_the_leader(self) -> None:
        """A leader may be frozen, with a long --silence-timeout still to run."""
        await self._has_trouble.wait()
        await trio.sleep(_LEADER_SECONDS)
        self.cut_short()
