"""The leader conducts the inquiry, so that a thousand victims start one and not a thousand."""

import itertools
from collections.abc import Callable

import msgspec
import trio

from trio_replica import Replica

from ..diagnosis.facts import STACKS_QUESTION, Alarm, ChildFacts, Stack, Stacks
from .account import Account, full_account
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
from .suspects import NO_ANSWER, compare_stacks


class Inquirer:
    def __init__(
        self, replica: Replica, ranks_by_node: tuple[range, ...], hosts: list[str]
    ) -> None:
        self._replica = replica
        self._hosts = hosts
        self._ranks_by_node = ranks_by_node
        self._size = ranks_by_node[-1].stop
        self._first: ChildFacts | Alarm | None = None
        self._ended: dict[int, ChildFacts] = {}  # by RANK, in the order in which we heard
        self._has_cause = False
        self._looks: dict[int, dict[int, ChildFacts]] = {}  # those under way, by their numbers
        self._numbers = itertools.count()
        self._one_at_a_time = trio.Lock()  # so that outsiders' looks cannot queue before ours
        self._changed = trio.lowlevel.ParkingLot()

    async def wait_for_account(self) -> Account:
        """Wait for some trouble, and inquire into it."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._gather_findings)
            await self._until(lambda: self._first is not None)
            assert self._first is not None
            with trio.move_on_after(CAUSE_SECONDS):
                await send(self._replica, ORDERS, Open(), to=range(self._replica.nnodes))
                if isinstance(self._first, ChildFacts):
                    await self._until(lambda: self._has_cause or len(self._ended) == self._size)
            children = list(self._ended.values()) if self._has_cause else await self._look()
            nursery.cancel_scope.cancel()
        return full_account(self._first, children, self._hosts)

    async def answer(self, question: str) -> object:
        """For `trio-replica status --stacks`."""
        if question != STACKS_QUESTION:
            raise ValueError(f"a launcher answers only the question {STACKS_QUESTION!r}")
        return msgspec.to_builtins(await self.stacks())

    async def stacks(self) -> Stacks:
        """Where the children are now. The job goes on."""
        async with self._one_at_a_time:
            return compare_stacks(await self._look(), self._hosts)

    async def _look(self) -> list[ChildFacts]:
        """Looking may disturb a child, so an ending that comes after this is no evidence."""
        number, ended = next(self._numbers), dict(self._ended)
        seen = self._looks[number] = {}
        try:
            with trio.move_on_after(LOOK_SECONDS):
                await send(self._replica, ORDERS, Look(number), to=range(self._replica.nnodes))
                await self._until(lambda: len(seen) == self._size)
        finally:
            del self._looks[number]
        others = [
            seen.get(rank) or _unanswered(rank, node)
            for node, ranks in enumerate(self._ranks_by_node)
            for rank in ranks
            if rank not in ended
        ]
        return [*ended.values(), *others]

    async def _gather_findings(self) -> None:
        async for message in self._replica.channel(FINDINGS):
            node = message.sender
            match read(message.value, Ended | Alarmed | Seen):
                case Alarmed(alarm) if alarm.node == node:
                    self._first = self._first or alarm
                case Ended(child) if self._is_on(child, node):
                    self._ended[child.rank] = child
                    self._has_cause |= child.is_a_cause
                    if child.exit_code:
                        self._first = self._first or child
                case Seen(number, child) if self._is_on(child, node) and number in self._looks:
                    self._looks[number][child.rank] = child
            self._changed.unpark_all()

    def _is_on(self, child: ChildFacts, node: int) -> bool:
        return child.node == node and child.rank in self._ranks_by_node[node]

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.park()


def _unanswered(rank: int, node: int) -> ChildFacts:
    stack = Stack(problem=NO_ANSWER)
    return ChildFacts(rank=rank, node=node, description="", exit_code=None, stack=stack)
