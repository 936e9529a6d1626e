"""`open_simulation()`, and the verbs with which a test tells its story."""

import itertools
import math
import random
import re
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar, TypeVarTuple

import trio
from trio.testing import MockClock

from .._util.text import printable
from .._util.unwinding import protected_context_manager
from ._cluster import Cluster, Host
from ._errors import SimulationError
from ._guard import real_world_guarded
from ._node import Node
from ._process import Process
from ._seeds import ambient_seed, check_seed, seeded_scheduling
from ._stream import Stream
from ._tasks import break_shields, family, waiting_at
from ._trace import Trace, mermaid, tail

T = TypeVar("T")
Args = TypeVarTuple("Args")

_LEADER, _PORT = "node0", 29600
_TAIL_LINES = 30
_HOST_NAME = re.compile(r"[A-Za-z][A-Za-z0-9._-]*")


@protected_context_manager
@trio.lowlevel.enable_ki_protection
async def open_simulation(
    nnodes: int,
    *,
    seed: int | None = None,
    latency: float | tuple[float, float] = (0.0001, 0.001),
    max_time: float = 3600,
) -> AsyncIterator["Simulation"]:
    """Open a cluster of `nnodes` machines, on which the real `open_replica()` runs.

    Args:
        seed: decides latencies, splits, ids and the order of tasks. By default it comes from
            `run()`, from the pytest plugin, or else from chance.
        latency: one way, in seconds: a number, or a range `(least, most)`.
        max_time: virtual seconds after which the simulation fails, saying who waits for what.

    Leaving stops the remaining nodes, and raises any exception of a node that nobody waited
    for, except a `ReplicaError`. A failure carries the seed and the end of the trace as a note.
    """
    if not isinstance(nnodes, int) or nnodes < 1:
        raise ValueError(f"nnodes must be a whole number from 1 up, not {nnodes!r}")
    if not max_time > 0:
        raise ValueError(f"max_time must be a positive number of seconds, not {max_time!r}")
    if seed is None and (seed := ambient_seed.get()) is None:
        seed = random.SystemRandom().randrange(2**32)
    check_seed(seed)
    latencies = _latency_range(latency)
    _require_mock_clock()

    body_error = None
    with seeded_scheduling(seed), real_world_guarded():
        try:
            async with trio.open_nursery() as nursery:
                simulation = Simulation(nursery, nnodes, seed, latencies, max_time)
                try:
                    with simulation._body_scope:
                        yield simulation
                except trio.Cancelled:
                    raise
                except BaseException as error:  # kept from the nursery, which would wrap it
                    body_error = error
                finally:
                    await simulation._stop()
        finally:  # a failure beats a cancellation from outside
            if failure := simulation._failure(body_error):
                raise failure


class Simulation:
    """A simulated cluster, from `open_simulation`. Rank N's machine is called `nodeN`."""

    def __init__(
        self,
        nursery: trio.Nursery,
        nnodes: int,
        seed: int,
        latency: tuple[float, float],
        max_time: float,
    ) -> None:
        self._nursery = nursery
        self._nnodes = nnodes
        self._seed = seed
        self._max_time = max_time
        self._cluster = Cluster(seed, latency)
        self._nodes: list[Node[object]] = []
        self._latest: dict[Host, Node[object]] = {}
        self._entrants: dict[str, list[Node[object]]] = {}
        self._next_assembly = trio.Event()
        self._body_scope = trio.CancelScope()
        self._aborted: BaseException | None = None
        self._overtime: SimulationError | None = None
        self._stopped = False
        for rank in range(nnodes):
            self._host(rank)
        if max_time < math.inf:
            self._cluster.timers.call_at(trio.current_time() + max_time, self._time_out)
        nursery.start_soon(self._cluster.timers.run, name="simulated network")

    @property
    def nnodes(self) -> int:
        return self._nnodes

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def trace(self) -> Trace:
        """What has happened so far, in order."""
        return self._cluster.recorder.trace()

    def diagram(self) -> str:
        """The trace as a Mermaid sequence diagram, with repeats such as heartbeats counted."""
        return mermaid(self.trace, self._cluster.hosts)

    def start(
        self,
        rank: int,
        async_fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        host: str | None = None,
    ) -> Node[T]:
        """Run `async_fn(*args)` as this rank; again after its end, a restart.

        With `host` it runs on a further machine of that name: a spare, or a second claimant.
        """
        self._check_open()
        self._check_rank(rank)
        if not callable(async_fn):
            raise TypeError("pass an async function and its arguments: sim.start(rank, fn, *args)")
        machine = self._host(rank if host is None else host)
        if (holder := self._latest.get(machine)) and holder.running:
            raise SimulationError(
                f"{holder} is still running: wait for it or crash it first, or start a second "
                'claimant on another machine with host="spare"'
            )
        environ = {
            "TRIO_REPLICA_ADDR": f"{_LEADER}:{_PORT}",
            "TRIO_REPLICA_RANK": str(rank),
            "TRIO_REPLICA_NNODES": str(self._nnodes),
        }
        node = self._latest[machine] = Node[T](self, rank, machine, environ)
        self._nodes.append(node)
        node._record("start", f"rank {rank}, pid {node.pid}")
        self._nursery.start_soon(node._run, async_fn, args, name=str(node))
        return node

    async def assembled(self) -> None:
        """Return when every rank is inside its block, in one and the same assembly."""
        self._check_open()
        for id in {node._inside for node in self._latest.values()} - {None}:
            if sum(node._inside == id for node in self._latest.values()) >= self._nnodes:
                return await trio.lowlevel.checkpoint()
        await self._next_assembly.wait()

    def partition(
        self, ranks_a: Iterable[int | str], ranks_b: Iterable[int | str], *, one_way: bool = False
    ) -> None:
        """Hold all bytes between two groups of ranks or host names; `one_way`, from a to b only."""
        self._check_open()
        side_a, side_b = self._side(ranks_a), self._side(ranks_b)
        if both := [host.name for host in side_a if host in side_b]:
            raise ValueError(f"{', '.join(both)} cannot be on both sides of a partition")
        paths = list(itertools.product(side_a, side_b))
        names = [" ".join(host.name for host in side) for side in (side_a, side_b)]
        self._cluster.recorder.add(
            "partition", None, None, (" to " if one_way else " and ").join(names)
        )
        self._cluster.cut(paths if one_way else paths + [(b, a) for a, b in paths])

    def heal(self) -> None:
        """End every partition. The bytes that were held arrive."""
        self._check_open()
        self._cluster.recorder.add("heal", None, None)
        self._cluster.heal()

    async def connect(
        self, *, host: str = "stranger", port: int = _PORT
    ) -> trio.abc.HalfCloseableStream:
        """Dial the leader from the machine `host`, to send it raw bytes. May raise `OSError`."""
        self._check_open()
        return Stream(await Process(self._cluster, self._host(host), {}).dial(_LEADER, port))

    def _check_open(self) -> None:
        if self._stopped:
            raise trio.ClosedResourceError("the simulation has ended")

    def _check_rank(self, rank: object) -> None:
        if not isinstance(rank, int) or not 0 <= rank < self._nnodes:
            raise ValueError(f"rank must be from 0 to {self._nnodes - 1}, not {rank!r}")

    def _host(self, which: int | str) -> Host:
        if not isinstance(which, str):
            self._check_rank(which)
            return self._cluster.host(f"node{which}")
        if not _HOST_NAME.fullmatch(which) or which == "localhost":
            raise ValueError(f"{which!r} is no name for a simulated host: try 'spare'")
        return self._cluster.host(which)

    def _side(self, members: Iterable[int | str]) -> list[Host]:
        if isinstance(members, int | str):
            raise TypeError(f"each side of a partition is a list, such as [{members!r}]")
        return sorted(map(self._host, members), key=lambda host: (len(host.name), host.name))

    def _entered(self, node: Node[object], id: str) -> None:
        # Counted as they enter, since a short block may end before the last rank's begins.
        entrants = self._entrants.setdefault(id, [])
        entrants.append(node)
        if len(entrants) == self._nnodes and not any(node._fate for node in entrants):
            self._next_assembly.set()
            self._next_assembly = trio.Event()

    def _abort(self, error: BaseException) -> None:
        self._aborted = self._aborted or error
        self._body_scope.cancel("the simulation failed")

    def _time_out(self) -> None:
        if not self._stopped:
            self._overtime = SimulationError(
                f"the simulation reached max_time={self._max_time:g} s. Who waits for what:\n"
                f"  the test: {waiting_at(self._nursery.parent_task)}\n{self._census()}"
            )
            self._body_scope.cancel("the simulation reached max_time")

    def _census(self) -> str:
        lines = []
        for node in self._nodes:
            if node._task is not None:
                waits = sorted(filter(None, map(waiting_at, family(node._task))))
                lines.append(f"{node}: {'; '.join(dict.fromkeys(waits))}")
            elif node is self._latest[node._process.host]:
                lines.append(f"{node} {printable(node._outcome())}")
        idle = sorted(set(range(self._nnodes)) - {node.rank for node in self._nodes})
        lines += [f"rank {rank} was never started" for rank in idle]
        return "\n".join(f"  {line}" for line in lines)

    async def _stop(self) -> None:
        self._stopped = True
        for host in self._cluster.hosts.values():
            host.powered = False
        for node in self._nodes:
            if node.running:
                node._kill("was stopped at the end of the simulation")
        with trio.move_on_after(min(self._max_time, 3600), shield=True) as patience:
            for node in self._nodes:
                if not node._done.is_set():
                    await node._done.wait()
        if patience.cancelled_caught:
            self._overtime = self._overtime or SimulationError(
                f"shielded code keeps a node from stopping:\n{self._census()}"
            )
            for node in self._nodes:
                if node._task is not None:
                    break_shields(node._task)
        self._nursery.cancel_scope.cancel()

    def _failure(self, body_error: BaseException | None) -> BaseException | None:
        """Choose the exception nearest to the cause, and note the others on it."""
        unseen = {error: node for node in self._nodes if (error := node._unseen_error())}
        failure = self._aborted or body_error
        if failure is None and len(unseen) > 1:
            failure = BaseExceptionGroup("exceptions in nodes that nobody waited for", list(unseen))
            for error, node in unseen.items():
                error.add_note(f"Raised in {node}.")
            unseen = {}
        failure = failure or next(iter(unseen), self._overtime)
        if failure is None:
            return None
        for error, node in unseen.items():
            if error is failure:
                failure.add_note(f"Raised in {node}.")
            else:
                story = "".join(traceback.format_exception(error))
                failure.add_note(f"Nobody waited for {node}, which raised:\n{story}")
        if self._overtime not in (None, failure):
            failure.add_note(f"Also, {self._overtime}")
        failure.add_note(
            f"Simulation seed {self._seed}: replay with seed={self._seed}, or "
            f"pytest --replica-seed {self._seed}. The trace ends:\n{tail(self.trace, _TAIL_LINES)}"
        )
        return failure


def _latency_range(latency: float | tuple[float, float]) -> tuple[float, float]:
    match (latency, latency) if isinstance(latency, int | float) else latency:
        case (int() | float() as least, int() | float() as most) if 0 <= least <= most < math.inf:
            return least, most
    raise ValueError(f"latency must be seconds, or (least, most) in seconds, not {latency!r}")


def _require_mock_clock() -> None:
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, MockClock) or clock.rate or clock.autojump_threshold == math.inf:
        raise SimulationError(
            "a simulation needs trio's autojumping mock clock, not real time: make autojump_clock "
            "a direct argument of the test, or use trio_replica.testing.run()"
        )
