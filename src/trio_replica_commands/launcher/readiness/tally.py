"""Every node's readiness, added up on the leader and passed back to all.

Each worker tells the leader why it is not ready, or `None` once it is. The leader tells the
workers the same about the whole replica. So whichever node you ask, it can name the cause.

A barrier would say less, and only once. Also, a node cannot walk away from a barrier, and one that
is still waiting to become ready must be free to drain or to finish.
"""

import heapq
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import trio

from trio_replica import Replica, printable
from trio_replica_commands.plumbing import clip
from trio_replica_commands.wording import name_nodes

logger = logging.getLogger("trio_replica.run")


class Reason(NamedTuple):
    """Why something is not ready, worded once for the job's owner and once for anyone."""

    full: str  # For the log. It may quote an engine's answer or a command's output.
    public: str  # For the health port, which asks nobody who they are. It has only our own words.

    @staticmethod
    def in_our_words(text: str) -> "Reason":
        return Reason(text, text)

    def map(self, change: Callable[[str], str]) -> "Reason":
        return Reason(change(self.full), change(self.public))


class GaveUp(Exception):
    """The engine has had all the time, or all the chances, that the user allowed."""


_NOT_STARTED = Reason.in_our_words("its children have not started")
_NO_WORD = Reason.in_our_words("waiting for the other nodes")
_NEWS_SECONDS = 0.5  # A reason may change with every check, so it is passed on only this often.
_FIRST_LOG_SECONDS = 2  # A quick start has nothing to explain.
_LOG_SECONDS, _REMINDER_SECONDS = 5, 60  # between lines with a new reason, and with the same one
_LONGEST_REASON = 700
_MOST_REASONS = 3
_LONGEST_WORD = (_MOST_REASONS + 1) * _LONGEST_REASON


class Tally:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._channel = replica.channel("ready")
        # The nodes that are not ready, and why. A worker has only itself in here.
        nodes = range(replica.nnodes) if replica.is_leader else [replica.rank]
        self._problems = dict.fromkeys(nodes, _NOT_STARTED)
        self._leaders_word = None if replica.is_leader else _NO_WORD
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def is_ready(self) -> bool:
        return not self._problems and self._leaders_word is None

    def why_not_ready(self) -> Reason | None:
        if not self._problems:
            return self._leaders_word
        first = heapq.nsmallest(_MOST_REASONS, self._problems)
        full = [f"on node {node}, {self._problems[node].full}" for node in first]
        public = [f"on node {node}, {self._problems[node].public}" for node in first]
        reason = Reason("; ".join(full), "; ".join(public))
        if rest := self._problems.keys() - first:
            others = name_nodes(rest)
            return reason.map(lambda text: f"{text}; also not ready: {others}")
        return reason

    def set_own_problem(self, problem: Reason | None) -> None:
        self._set_problem(self._replica.rank, problem)

    async def wait_until_ready(self) -> None:
        await self._until(lambda: self.is_ready)

    async def exchange_news(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hear)
            with suppress(trio.ClosedResourceError):  # The replica has finished.
                await self._tell()

    async def log_reasons(self, is_wanted: Callable[[], bool], is_urgent: bool) -> None:
        said, said_at = None, -math.inf
        await trio.sleep(_FIRST_LOG_SECONDS if is_urgent else _REMINDER_SECONDS)
        while True:
            why = self.why_not_ready()
            pause = _REMINDER_SECONDS if why == said else _LOG_SECONDS
            if why is None:
                said = None
                await self._until(lambda: not self.is_ready)
            elif is_wanted() and trio.current_time() >= said_at + pause:
                logger.info(f"not ready: {why.full}", extra={"not_ready": why.full})
                said, said_at = why, trio.current_time()
            await trio.sleep(_NEWS_SECONDS)

    async def _tell(self) -> None:
        replica = self._replica
        audience = range(1, replica.nnodes) if replica.is_leader else range(1)
        told: Reason | None = Reason("", "") if replica.is_leader else _NOT_STARTED
        while audience:
            with trio.move_on_after(_NEWS_SECONDS if self._problems else math.inf):
                await self._wait_for_a_change(was_ready=told is None)
            news = self.why_not_ready() if replica.is_leader else self._problems.get(replica.rank)
            if news != told:
                await self._channel.send(news, to=audience)
                told = news

    async def _wait_for_a_change(self, *, was_ready: bool) -> None:
        """Becoming ready, or ceasing to be, is passed on at once."""
        await self._until(lambda: (not self._problems) != was_ready)

    async def _hear(self) -> None:
        async for message in self._channel:
            problem = None if message.value is None else _read_reason(message.value)
            if self._replica.is_leader:
                self._set_problem(message.sender, problem)
            elif message.sender == 0:
                self._leaders_word = problem and _clipped(problem, _LONGEST_WORD)
                self._changed.unpark_all()

    def _set_problem(self, node: int, problem: Reason | None) -> None:
        if problem is None:
            self._problems.pop(node, None)
        else:
            self._problems[node] = _clipped(problem, _LONGEST_REASON)
        self._changed.unpark_all()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.park()


def _read_reason(value: object) -> Reason:
    try:
        return msgspec.convert(value, Reason).map(printable)
    except msgspec.ValidationError:  # We cannot tell which part of it is safe to show.
        return Reason(printable(str(value)), "see the launcher's log")


def _clipped(reason: Reason, limit: int) -> Reason:
    return reason.map(lambda text: clip(text, limit))
