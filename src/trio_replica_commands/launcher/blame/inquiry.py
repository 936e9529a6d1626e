"""The moments between some trouble and the end of the replica, in which the facts are gathered.

Say that RANK 1 raises, closes its connections, and then takes 2 s to clean up. RANK 0 is the first
to exit, with "connection closed by peer". If its node failed the replica at once, every node would
blame RANK 0, and our SIGTERM would end RANK 1 before it had printed the real error.

So that node only tells the leader, and the replica stays live. The leader conducts the inquiry, so
that a thousand victims start one and not a thousand:

1. It tells every node that an inquiry is open.
2. It waits a little for a child to fail with an error of its own, unless the trouble is a hang.
3. If one has, it glances at the other children, to see whether they have the same error.
   If none has, it has every node look hard at its children.
4. If the verdict costs a node its seat, it tells that node.
5. It fails the replica with the verdict.

`Witness` is every node's part, and `Inquirer` is the leader's.
"""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
import trio
from msgspec.structs import replace

from trio_replica import Replica

from ..children import ChildRecord, Children
from . import verdict
from .facts import ChildFacts, State
from .failure import Failure, Survey
from .observer import Look, Observer

NO_ANSWER = "no answer from its node"

_CAUSE_SECONDS = 5  # For the true cause to show itself.
_GLANCE_SECONDS = 0.5  # When the cause is known, a frozen node must not hold up the end.
_RANKS_A_SECOND, _LONGEST_GLANCE_SECONDS = 4000, 3  # A large job's answers take time to read.
_SHARING_SECONDS = 0.5  # For the other RANKs to come to the same error.
_LOOK_SECONDS = 4  # For every node to send its stacks, which takes each of them 2.5 s at most.
_STEP_DOWN_SECONDS = 2
_LEADER_SECONDS = 15  # An inquiry is over by then, or else a node speaks for itself.
_BETWEEN_LOOKS_SECONDS = 1

# A process has at most 2,000 arrivals. In a large job, fewer must do.
_ARRIVALS_IN_ALL, _LEAST_ARRIVALS, _MOST_ARRIVALS = 200_000, 100, 16_000

_ORDERS, _FINDINGS = "orders", "findings"  # Channels, from the leader and to it.


class _Open(msgspec.Struct, tag=True):
    """Send every failure to me from now on."""


class _Examine(msgspec.Struct, tag=True):
    """Send a `_Seen` for each of your children."""

    number: int
    look: Look


class _StepDown(msgspec.Struct, tag=True):
    """Give notice, and reply with whether your children have gone."""


class _Ended(msgspec.Struct, tag=True):
    child: ChildFacts


class _Alarm(msgspec.Struct, tag=True):
    """Trouble in which no child has failed: a hang, or a probe that failed."""

    failure: Failure


class _Seen(msgspec.Struct, tag=True):
    """A message for each child, since all of a large node's would not fit in one."""

    number: int
    child: ChildFacts
    seconds: float  # from the order's arrival until the facts were true


async def _send(replica: Replica, channel: str, message: msgspec.Struct, to: int | range) -> None:
    with suppress(trio.ClosedResourceError):  # The job has finished after all.
        await replica.channel(channel).send(msgspec.to_builtins(message), to=to)


def _read(value: object, expected: object) -> object:
    """`None` for what no launcher of this version sends."""
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError:
        return None


class Witness:
    """Every node's part, the leader's node included. `conclude` is to fail the replica."""

    def __init__(
        self,
        replica: Replica,
        children: Children,
        observer: Observer,
        conclude: Callable[[Failure], None],
    ) -> None:
        self.opened = trio.Event()  # This attempt is about to fail.
        self.has_stepped_down = False
        self._replica = replica
        self._children = children
        self._observer = observer
        self._conclude = conclude
        self._own_trouble: Failure | None = None
        self._has_trouble = trio.Event()

    @property
    def has_trouble(self) -> bool:
        return self._has_trouble.is_set()

    async def report_child(self, child: ChildFacts) -> None:
        """One that has ended well is noted too, in case the others turn out to wait for it."""
        if child.is_a_cause and not (self._own_trouble and self._own_trouble.ranks):
            self._note_trouble(verdict.blame_child(child))
        elif child.exit_code and self._own_trouble is None:
            self._note_trouble(verdict.blame_nobody(child))
        await _send(self._replica, _FINDINGS, _Ended(child), to=0)

    async def raise_alarm(self, failure: Failure) -> None:
        self._note_trouble(self._own_trouble or failure)
        await _send(self._replica, _FINDINGS, _Alarm(failure), to=0)

    def _note_trouble(self, failure: Failure) -> None:
        self._own_trouble = failure
        self._has_trouble.set()
        self.opened.set()

    def cut_short(self) -> None:
        """Fail the replica with what this node knows, if it has trouble of its own."""
        if self._own_trouble is not None:
            self._conclude(self._own_trouble)

    async def take_part(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._outwait_the_leader)
            one_at_a_time = trio.StrictFIFOLock()
            async for message in self._replica.channel(_ORDERS):
                match _read(message.value, _Open | _Examine | _StepDown):
                    case _Open():
                        self.opened.set()
                    case _Examine() as order:
                        nursery.start_soon(self._examine, order, one_at_a_time)
                    case _StepDown() if message.wants_reply:
                        await message.reply(await self._step_down())

    async def _examine(self, order: _Examine, one_at_a_time: trio.StrictFIFOLock) -> None:
        arrived = trio.current_time()

        async def examine_one(child: ChildRecord) -> None:
            facts = await self._observer.examine(child, order.look)
            # Putting the facts together takes time, which must not pass for the child's lateness.
            seen = _Seen(order.number, facts, (facts.seen_at or trio.current_time()) - arrived)
            await _send(self._replica, _FINDINGS, seen, to=0)

        async with one_at_a_time, trio.open_nursery() as nursery:
            for child in self._children.records:
                nursery.start_soon(examine_one, child)

    async def _step_down(self) -> bool:
        """Unless our children are known to have gone, the spare must wait out their whole grace."""
        self.has_stepped_down = True
        self._replica.give_notice()
        self._children.begin_stop.set()
        with trio.move_on_after(_STEP_DOWN_SECONDS):
            await self._children.gone.wait()
        return self._children.gone.is_set()

    async def _outwait_the_leader(self) -> None:
        """A leader may be frozen, with a long --silence-timeout still to run."""
        await self._has_trouble.wait()
        await trio.sleep(_LEADER_SECONDS)
        self.cut_short()


class Inquirer:
    """`must_give_way` says whether a verdict costs its node the seat."""

    def __init__(
        self,
        replica: Replica,
        ranks_by_node: tuple[range, ...],
        hosts: list[str],
        must_give_way: Callable[[Failure], Awaitable[bool]],
    ) -> None:
        self._replica = replica
        self._hosts = hosts
        self._ranks_by_node = ranks_by_node
        self._size = ranks_by_node[-1].stop
        self._must_give_way = must_give_way
        self._first: ChildFacts | Failure | None = None
        self._ended: dict[int, ChildFacts] = {}  # by RANK, in the order in which we heard
        self._has_cause = False
        # The looks that are under way, by their numbers: when each began, and what it has found.
        self._looks: dict[int, tuple[float, dict[int, ChildFacts]]] = {}
        self._numbers = itertools.count()
        self._one_at_a_time = trio.Lock()  # so that outsiders' looks cannot queue before ours
        self._changed = trio.lowlevel.ParkingLot()

    async def wait_for_a_verdict(self) -> Failure:
        """Wait for some trouble, and inquire into it."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._gather_findings)
            await self._until(lambda: self._first is not None)
            assert self._first is not None
            first, opened_at = self._first, trio.current_time()
            deadline = opened_at + _CAUSE_SECONDS
            with trio.move_on_at(deadline):
                await _send(self._replica, _ORDERS, _Open(), to=range(self._replica.nnodes))
                if isinstance(first, ChildFacts):
                    await self._until(lambda: self._has_cause or self._all_have_ended())
            if self._has_cause:
                children = await self._see_who_shares(deadline)
            else:
                children = await self._look(Look(has_failed=True), _LOOK_SECONDS)
            failure = verdict.judge(first, children, self._hosts)
            if await self._must_give_way(failure):
                failure = await self._unseat(failure)
            nursery.cancel_scope.cancel()
        return replace(failure, age=max(failure.age, first.age + trio.current_time() - opened_at))

    async def _see_who_shares(self, deadline: float) -> list[ChildFacts]:
        """The cause is known, so this is brief, unless a longer wait could change the verdict."""
        children = list(self._ended.values())
        cause = verdict.find_causes(children)[0]
        # A host that is merely the first to hit the job's own error must not lose its seat.
        is_at_stake = await self._must_give_way(verdict.blame_child(cause, self._hosts[cause.node]))
        if cause.was_killed_from_outside and not is_at_stake:
            return children + self._the_rest(self._ended, seen={})  # We need not ask them.

        glance = min(_GLANCE_SECONDS + self._size / _RANKS_A_SECOND, _LONGEST_GLANCE_SECONDS)
        children = await self._look(Look(), glance)
        if not verdict.may_be_a_victim(cause, children):
            if not verdict.could_become_shared(cause, children):
                return children
            if not is_at_stake:
                deadline = trio.current_time() + _SHARING_SECONDS
        with trio.move_on_at(deadline):
            await self._until(self._all_have_ended)
        return await self._look(Look(), glance)

    async def _unseat(self, failure: Failure) -> Failure:
        """Its notice must reach us before the failure does."""
        assert failure.node is not None
        order, stopped = msgspec.to_builtins(_StepDown()), []
        with trio.move_on_after(_STEP_DOWN_SECONDS + 1):
            replies = await self._replica.channel(_ORDERS).ask(order, to=failure.node)
            if replies[failure.node] is True:
                stopped = [(failure.node, failure.node)]
        return replace(failure, gives_up_its_seat=True, stopped=stopped)

    async def survey(self) -> Survey:
        """Where the children are now. The job goes on."""
        async with self._one_at_a_time:
            arrivals = min(max(_ARRIVALS_IN_ALL // self._size, _LEAST_ARRIVALS), _MOST_ARRIVALS)
            look = Look(most_arrivals=arrivals)
            earlier = later = await self._look(look, _LOOK_SECONDS)
            if verdict.needs_a_second_look(earlier):
                await trio.sleep(_BETWEEN_LOOKS_SECONDS)
                later = await self._look(look, _LOOK_SECONDS)
            # For thousands of RANKs this takes seconds, in which the heartbeats must go on.
            return await trio.to_thread.run_sync(
                verdict.survey, earlier, later, self._hosts, abandon_on_cancel=True
            )

    async def _look(self, look: Look, seconds: float) -> list[ChildFacts]:
        # A hard look may disturb a child, so an ending that comes after it is no evidence.
        ended = dict(self._ended) if look.has_failed else self._ended
        number, seen = next(self._numbers), dict[int, ChildFacts]()
        self._looks[number] = trio.current_time(), seen
        try:
            with trio.move_on_after(seconds):
                if not self._all_have_ended():
                    nodes = range(self._replica.nnodes)
                    await _send(self._replica, _ORDERS, _Examine(number, look), to=nodes)
                    await self._until(lambda: len(seen) == self._size)
        finally:
            del self._looks[number]
        return [*ended.values(), *self._the_rest(ended, seen)]

    def _the_rest(
        self, ended: dict[int, ChildFacts], seen: dict[int, ChildFacts]
    ) -> list[ChildFacts]:
        return [
            seen.get(rank)
            or ChildFacts(rank=rank, node=node, state=State.no_answer, place=NO_ANSWER)
            for node, ranks in enumerate(self._ranks_by_node)
            for rank in ranks
            if rank not in ended
        ]

    async def _gather_findings(self) -> None:
        async for message in self._replica.channel(_FINDINGS):
            node, now = message.sender, trio.current_time()
            match _read(message.value, _Ended | _Alarm | _Seen):
                case _Alarm(failure):
                    self._first = self._first or failure
                case _Ended(child) if self._is_on(child, node):
                    # One whose main thread has died is reported again when it exits.
                    earlier = self._ended.get(child.rank)
                    if earlier and earlier.is_a_cause and not child.is_a_cause:
                        continue
                    child = self._ended[child.rank] = replace(child, seen_at=now)
                    self._has_cause |= child.is_a_cause
                    if child.exit_code:
                        self._first = self._first or child
                case _Seen(number, child, seconds) if self._is_on(child, node):
                    if number in self._looks:
                        # We know how long the order and the answer took together, but not each.
                        began, seen = self._looks[number]
                        travel = max(now - began - seconds, 0) / 2
                        seen[child.rank] = replace(child, seen_at=now - travel, uncertainty=travel)
            self._changed.unpark_all()

    def _is_on(self, child: ChildFacts, node: int) -> bool:
        return child.node == node and child.rank in self._ranks_by_node[node]

    def _all_have_ended(self) -> bool:
        return len(self._ended) == self._size

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.park()
