"""`open_simulation()`, and the verbs with which a test tells its story."""

import contextvars
import itertools
import math
import os
import random
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Literal, TypeVar, TypeVarTuple

import trio
from trio.testing import MockClock

from .._util.seconds import check_seconds
from .._util.unwinding import protected_context_manager
from . import _blocking, _guard, _output
from ._chaos.driver import USUAL_RECOVERY, Settings
from ._chaos.plan import LONGEST_OVERRUN, Dice, FaultKind, kinds_of
from ._chaos.shrink import run_chaos
from ._chaos.steps import ChaosResult, ChaosStep
from ._checks import Checks
from ._child import ChildProcess, Programs
from ._errors import SimulationError
from ._network import hooks as network_hooks
from ._network.cluster import Cluster, Host, Latency, Path
from ._network.kernel import Process, current_process
from ._node import Node, is_whole
from ._patching import Patches, StandIn
from ._report.story import Story, census
from ._report.timeline import write_timeline
from ._runner import _Runner, resident
from ._seeds import ambient_seed, check_seed
from ._tasks import MakeSuspendable, family
from ._trace import Links, Naming, Trace, mermaid
from ._trio_internals import break_shields, check_trio, seeded_scheduling

T = TypeVar("T")
Args = TypeVarTuple("Args")

_LEADER, _PORT = "node0", 29600
_HOST_NAME = re.compile(r"[A-Za-z][A-Za-z0-9._-]*")

_patches = Patches(
    [*_guard.STAND_INS, *_blocking.STAND_INS, *itertools.starmap(StandIn, network_hooks.STAND_INS)],
    [_guard.wrappings, _blocking.wrappings, network_hooks.wrappings, _output.wrappings],
)


@protected_context_manager
@trio.lowlevel.enable_ki_protection
async def open_simulation(
    nnodes: int,
    *,
    seed: int | None = None,
    latency: float | tuple[float, float] = (0.0001, 0.001),
    max_time: float = 3600,
) -> AsyncIterator["Simulation"]:
    """Open a simulated cluster, on which the real `open_replica()` runs in virtual time.

    It needs trio's autojumping mock clock: take pytest-trio's `autojump_clock`, or use `run`::

        async def test_a_crash_is_noticed(autojump_clock):
            async with open_simulation(nnodes=3) as sim:
                nodes = [sim.start(rank, my_launcher) for rank in range(3)]
                await sim.assembled()
                nodes[2].crash()
                with pytest.raises(RankLost):
                    await nodes[0].wait()

    Leaving the block, even by cancellation, stops the remaining nodes. It then raises any
    exception of a node that nobody waited for, several as a group. It ignores `RankLost`,
    `AssemblyTimeout`, `JoinRefused`, `BindError`, `NotNeeded` and `sys.exit(0)`. If the test
    itself raised, its exception comes out, with those of the nodes in its notes.

    A failure carries a note with the seed, the first cause, who waited for what, and some of the
    trace. Under pytest or `run`, so does one that is raised after the block. The first cause is a
    rule of thumb: the first crash, request to stop, verdict or exception since all ranks last
    assembled, or else what led to that assembly. For a silence or a timeout, it is the fault or
    blocking call that held at the time. A fault that hits only a spare does not count.

    Args:
        nnodes: How many ranks the replica has. The leader's address is `node0:29600`.
        seed: Decides latencies, where writes are split, ids and the order of tasks. By default it
            comes from `run()`, from the pytest plugin, or else from chance.
        latency: One way, in seconds: a number, or a range `(least, most)`. A dial takes one round
            trip.
        max_time: Virtual seconds after which the simulation fails. `math.inf` means no limit.

    Raises:
        SimulationError: The clock is not an autojumping one, `max_time` has passed, or a node did
            something that is not simulated, such as starting a real process.
    """
    if not isinstance(nnodes, int) or nnodes < 1:
        raise ValueError(f"nnodes must be a whole number from 1 up, not {nnodes!r}")
    check_seconds("max_time", max_time, may_be_infinite=True)
    if seed is None and (seed := ambient_seed.get()) is None:
        seed = random.SystemRandom().randrange(2**32)
    check_seed(seed)
    latencies = _latency_range(latency)
    _require_mock_clock()
    check_trio()
    _guard.audit_nodes()

    cluster = Cluster(seed, latencies)
    body_error = None
    with (
        seeded_scheduling(seed),
        _patches.installed(),
        network_hooks.networking_simulated(cluster),
    ):
        try:
            async with trio.open_nursery() as nursery:
                simulation = Simulation(nursery, nnodes, seed, cluster, max_time)
                try:
                    with simulation._body_scope:
                        yield simulation
                        simulation._checks.run()  # on what the test's own last step has left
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
    """A simulated cluster, from `open_simulation`. Its machines are `node0`, `node1` and so on.

    Where a method takes a rank for a machine, N means `nodeN`. But if a node that was started with
    `"auto"` was the last to have rank N, it means that node's machine. A new host name makes a
    further machine.

    Once the block is over, the trace can still be read and drawn. The methods that act on the
    cluster, or wait for it, then raise `trio.ClosedResourceError`.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        nnodes: int,
        seed: int,
        cluster: Cluster,
        max_time: float,
    ) -> None:
        self._nursery = nursery
        self._nnodes = nnodes
        self._seed = seed
        self._max_time = max_time
        self._cluster = cluster
        self._story = Story(seed, nnodes, self._cluster.recorder, self._cluster.hosts)
        self._make_suspendable = MakeSuspendable(resident)
        trio.lowlevel.add_instrument(self._make_suspendable)
        self._programs = Programs()
        self._checks = Checks(self._abort)
        self._nodes: list[Node[object]] = []
        self._current: dict[Host, list[Node[object]]] = {}  # all but those that were replaced
        self._given_ranks: dict[int | None, str] = {}  # where the automatic ranks are
        self._entrants: dict[str, list[Node[object]]] = {}
        self._next_assembly = trio.Event()
        self._body_scope = trio.CancelScope()
        self._aborted: BaseException | None = None
        self._overtime: SimulationError | None = None
        for rank in range(nnodes):
            self._host(rank)
        self._deadline = trio.current_time() + max_time
        if max_time < math.inf:
            self._cluster.timers.call_at(self._deadline, self._time_out)
        nursery.start_soon(self._cluster.timers.run, name="simulated network")

    @property
    def nnodes(self) -> int:
        """How many ranks the replica has. Spares do not count."""
        return self._nnodes

    @property
    def seed(self) -> int:
        """The seed in use. Seed your own `random.Random` from it, so that a run can be replayed."""
        return self._seed

    @property
    def trace(self) -> Trace:
        """What has happened so far, in order. It is a copy, which does not grow."""
        return self._cluster.recorder.trace()

    def diagram(self) -> str:
        """Return the trace as a Mermaid sequence diagram. Repeats such as beats are counted."""
        return mermaid(self.trace, self._cluster.hosts)

    def timeline(self, path: str | os.PathLike[str]) -> None:
        """Write the trace and the nodes' output as one HTML page, with a lane for each host.

        The page has no script and loads nothing. Text is never read as HTML, and characters that
        could forge or reorder a line are escaped. Logs and prints still go where they would have
        gone, and are not part of `trace`.

        What several hosts do within 50 ms shares a row, which keeps every text that differs.
        Heartbeats are only counted, as is a host's exact repeat after its third row. Beyond 24
        hosts, the leader and those that met faults keep their lanes, and most others share one.

        The page is bounded, and says what it left out. Beyond 700 rows it keeps the start, the end,
        the rows around the first cause, the most severe and then the rarest. Beyond about 300,000
        characters it keeps the rarest texts, so one ``status 500`` stays among thousands of
        ``status 200``. It has the first 10,000 characters of a line, and the latest 100,000 lines
        of output.

        ``pytest --replica-timeline DIR`` calls this for each failed test. If the exception came out
        of no simulation, each of the test's last four gets a page.

        Raises:
            OSError: `path` could not be written. A file that is already there is replaced.
        """
        write_timeline(self._story, path)

    def note(self, text: str) -> None:
        """Add a line to the trace. When a node calls this, the line belongs to its host."""
        if not isinstance(text, str):
            raise TypeError(f"a note is text, not {text!r}")
        process = current_process()
        if process is None or process.cluster is not self._cluster:
            self._check_open()
            self._cluster.recorder.add("note", None, None, text)
        elif process.alive:  # The `finally` clauses of a killed process would not have run.
            self._cluster.recorder.add("note", process.hostname, None, text)

    def always(self, check: Callable[[], object]) -> None:
        """From now on, call `check()` after every step of every task.

        If it raises, the simulation fails at once with that exception. If it returns `False`, the
        simulation fails with an `AssertionError`. For example::

            sim.always(lambda: len(node.children) <= 1)

        Raises:
            TypeError: `check` is async or a generator. It runs between steps, so it cannot wait.
        """
        self._check_open()
        self._checks.add(check)

    def start(
        self,
        rank: int | Literal["auto"],
        async_fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        host: str | None = None,
    ) -> Node[T]:
        """Start a process that runs `async_fn(*args)`, and return its `Node` at once.

        `open_replica()` there finds its address, rank and size, as it does under a scheduler.
        The node's `os.environ` has the test's variables, and its own `TRIO_REPLICA_ADDR`,
        `TRIO_REPLICA_RANK` and `TRIO_REPLICA_NNODES`. Starting a rank again once it has ended is a
        restart. A machine without power boots.

        Of the nodes that are started with `"auto"`, the first leads, and those beyond `nnodes` are
        spares. Nodes that start together reach the leader in an order that the seed picks, so to
        choose the spare, start it once the others have assembled::

            nodes = [sim.start("auto", run_replica, serve) for _ in range(sim.nnodes)]
            await sim.assembled()
            spare = sim.start("auto", run_replica, serve)

        Args:
            rank: With `"auto"` the node has none, and is given one at assembly or is a spare.
            host: The name of its machine. By default that is `nodeN` for rank N, and for `"auto"`
                the first of `node0`, `node1` and so on where nothing runs. With `"auto"`, several
                nodes may share a machine.

        Raises:
            SimulationError: `rank` is a number, and a node with a fixed rank still runs on that
                machine. For a second claimant, name another `host`.
        """
        self._check_open()
        if rank != "auto":
            self._check_rank(rank, '; or it may be "auto"')
        if not callable(async_fn):
            raise TypeError("pass an async function and its arguments: sim.start(rank, fn, *args)")
        if host is None:
            host = self._first_idle_host() if rank == "auto" else f"node{rank:d}"
        machine = self._host(host)
        current = self._current.setdefault(machine, [])
        for holder in current if rank != "auto" else ():
            if holder.running and not holder._automatic:
                raise SimulationError(
                    f"{holder} is still running: wait for it or crash it first, or start a second "
                    'claimant on another machine with host="spare"'
                )
        environ = {
            "TRIO_REPLICA_ADDR": f"{_LEADER}:{_PORT}",
            "TRIO_REPLICA_RANK": str(rank),
            "TRIO_REPLICA_NNODES": str(self._nnodes),
        }
        process = Process(self._cluster, machine, environ)
        node = Node[T](
            rank,
            process,
            self._nursery,
            on_its_host=current,
            on_entry=self._entered,
            abort=self._abort,
        )
        current[:] = [*(other for other in current if other.running), node]
        self._nodes.append(node)
        context = self._programs.context_for(node, contextvars.copy_context())
        node._launch(context, lambda: async_fn(*args))
        return node

    def program(self, name: str, async_fn: Callable[[ChildProcess], Awaitable[int | None]]) -> None:
        """From now on, `open_child([name, ...])` on any node runs `async_fn(process)`.

        `process` is a `ChildProcess`. The function returns the exit code, or `None` for 0. If it
        raises, the code is 1, and the simulation treats the exception as it does a node's. For a
        name that has no program, `open_child` raises `FileNotFoundError`. So it does for a bare
        name with an `env` that has no `PATH`, unless your machine has such a program in ``/bin`` or
        ``/usr/bin``. For example::

            async def engine(process):
                await process.stdout.send_all(b"ready")
                await trio.sleep_forever()

            sim.program("vllm", engine)
        """
        self._check_open()
        self._programs.define(name, async_fn)

    async def assembled(self) -> None:
        """Wait until every rank is inside its block, in one and the same assembly.

        It returns at once if that is so already, and does not wait for spares. Cancelling it
        affects no node.
        """
        self._check_open()
        if is_whole(itertools.chain(*self._current.values()), self._nnodes):
            return await trio.lowlevel.checkpoint()
        await self._next_assembly.wait()

    def partition(
        self, ranks_a: Iterable[int | str], ranks_b: Iterable[int | str], *, one_way: bool = False
    ) -> None:
        """Hold all bytes between two groups of machines, until `heal()`. Partitions add up.

        For example::

            sim.partition([0], [1, 2])

        Args:
            ranks_a, ranks_b: Lists of ranks or host names.
            one_way: Hold only what goes from `ranks_a` to `ranks_b`.

        Raises:
            ValueError: A machine is in both groups.
        """
        self._check_open()
        paths, names = self._between(ranks_a, ranks_b, "a partition")
        self._cluster.recorder.add("partition", None, None, Links(*names, one_way))
        self._cluster.cut(paths if one_way else paths + _reversed(paths))

    def slow(
        self,
        a: Iterable[int | str],
        b: Iterable[int | str],
        *,
        latency: float | tuple[float, float] | None = None,
        bytes_per_second: float | None = None,
    ) -> None:
        """Slow the links between two groups of machines, in both directions, until `heal()`.

        Where two calls give the same setting for the same machines, the later one holds. Bytes
        that are already on the wire keep their time of arrival. This puts 33 workers behind one
        100 Mbit link; to give each a link of its own, call it once for each::

            sim.slow([0], range(1, 34), bytes_per_second=12_500_000)

        Args:
            a, b: Lists of ranks or host names.
            latency: One way, in place of the simulation's: seconds, or `(least, most)`.
            bytes_per_second: The width of one link in each direction, which all connections
                between the two groups share fairly.

        Raises:
            TypeError: Neither setting was given.
            ValueError: A machine is in both groups.
        """
        self._check_open()
        if latency is None and bytes_per_second is None:
            raise TypeError("slow() needs latency=, bytes_per_second= or both")
        latencies = None if latency is None else _latency_range(latency)
        if bytes_per_second is not None:
            _check_rate(bytes_per_second)
        paths, names = self._between(a, b, "a slow link")
        words = []
        if latencies is not None:
            self._cluster.delay(paths + _reversed(paths), latencies)
            words.append(f"latency {' to '.join(f'{s:g}' for s in dict.fromkeys(latencies))} s")
        if bytes_per_second is not None:
            self._cluster.throttle(paths, bytes_per_second)
            self._cluster.throttle(_reversed(paths), bytes_per_second)
            words.append(f"{bytes_per_second:.10g} bytes per second")
        self._cluster.recorder.add("slow", None, None, Links(*names, settings=tuple(words)))

    def dns(self, name: str, host: int | str | None, *, delay: float = 0) -> None:
        """Change what a name resolves to. Open connections stay, and `heal()` does not undo this.

        Until then each machine's name resolves to it at once, and any other name fails with
        `EAI_NONAME`. A lookup waits for `delay`, and uses the answer that holds by then. One from
        the standard library blocks meanwhile, as `time.sleep` does. Reverse lookups never wait. For
        example::

            sim.dns("node0", "spare")  # The leader has moved to the machine "spare".
            sim.dns("node0", 0, delay=5.05)  # The first name server is dead.
            sim.dns("node0", None, delay=10)  # No name server answers.

        Args:
            name: A host name, such as the leader's `"node0"`.
            host: The rank or host name of the machine that it now means. With `None` the name
                servers do not answer, and a lookup fails with `EAI_AGAIN` after `delay`.
            delay: The seconds that each lookup takes.
        """
        self._check_open()
        if not _is_host_name(name):
            raise ValueError(f"name must be a host name such as {_LEADER!r}, not {name!r}")
        check_seconds("delay", delay, may_be_zero=True)
        machine = None if host is None else self._host(host)
        self._cluster.set_name(name, machine, delay)
        naming = Naming(name, machine.name if machine else None, delay)
        self._cluster.recorder.add("dns", None, None, naming)

    def heal(self) -> None:
        """End every partition and restore every slow link. The bytes that were held arrive."""
        self._check_open()
        self._cluster.recorder.add("heal", None, None)
        self._cluster.heal()

    async def chaos(
        self,
        async_fn: Callable[[*Args], Awaitable[object]],
        *args: *Args,
        seconds: float = 600,
        faults: Iterable[FaultKind] | None = None,
        spares: int = 0,
        timescale: float = 10,
        recovery: float | None = USUAL_RECOVERY,
        leave_within: float | None = 300,
        tolerate: type[BaseException] | Iterable[type[BaseException]] = (),
        on_step: Callable[[ChaosStep], object] | None = None,
    ) -> ChaosResult:
        """Run `async_fn(*args)` on every rank under faults that the seed picks, then heal them.

        It starts the nodes, replaces dead ones as a scheduler would, and returns once the replica
        has been whole for one and a half timescales, or the job has finished. Cancelling it heals
        nothing and stops no node. For example::

            result = await sim.chaos(run_replica, serve, faults=["crash", "freeze"])
            assert all(node.running for node in result.nodes)

        **Faults.** Each seed uses its own subset of the kinds, since some faults hide others. They
        come in bursts, by default at most six, in which each follows another closely or comes just
        after an event such as a join or a restart. Most last from a thousandth of `timescale` to
        several times it, and a few 30 to 40 times. Partitions and slow links that overlap end
        together. A fault with nothing to hit is skipped, as is any after the job has ended.

        Some seeds also tell a story that chance would seldom draw:

        - A second fault lands during a restart.
        - With spares and three ranks or more, a worker returns under another rank.
        - The last fault holds for longer than `leave_within`, which exposes cleanup that waits for
          a lost peer. That puts off the healing by up to `leave_within` and six timescales.

        The first two need `seconds` to be six timescales or more. The third is left out if the
        simulation's `max_time`, towards which `seconds` and `recovery` count, has no room for it.

        **Replacing nodes.** A node is started again on its machine if it was killed, raised an
        exception that is allowed below, or returned before the job had finished. `NotNeeded` and
        ``sys.exit(0)`` count as returning. Any other `sys.exit` is allowed while handling an
        allowed exception, or by itself after any fault. The job has finished once a replica has
        ended by `finish()` or `shutdown()`. If one of its nodes had been sent SIGTERM, it was only
        evicted and is brought back, unless a node then returns without opening a replica.

        **Shrinking.** pytest, or `run` with `shrink`, reruns a failed test with fewer faults. If
        the test calls this several times, the last call is shrunk. Only the same failure counts:
        the same type of exception, from the same lines, with a message that begins alike but for
        its numbers. The printed lines have themselves been run, and the output says if they did not
        fail alike. Reruns change no outcome, print nothing and are never cut short. Each has fresh
        fixtures of function scope, and a wider one that was torn down is set up once more. The
        seeds and parameters of one test function share its time, on each xdist worker, and the same
        failure is shrunk only once. ``--pdb`` turns shrinking off.

        Args:
            seconds: The virtual time in which faults begin.
            faults: Which kinds may happen, of `"crash"`, `"power_off"`, `"freeze"`, `"partition"`,
                `"slow"`, `"dns"`, `"kill_child"` and `"sigterm"`. By default, all but the last.
            spares: How many nodes to run beyond `nnodes`. With any, all start as `"auto"`.
            timescale: The launcher's `silence_timeout`. Faults last from far less to far more.
            recovery: Seconds after the healing within which the replica must be whole, and each
                node that got SIGTERM must have ended. With `None`, return at the healing, or at
                the first assembly if that is yet to come.
            leave_within: Seconds after a replica's end within which each node must have left its
                block. Some seeds hold a fault for longer, even past `seconds`. `None` turns both
                off. Time spent frozen starts the count again.
            tolerate: Exception types, bare or in groups, with which a node may end. It is then
                started again.
            on_step: Called with each `ChaosStep` just after it was taken.

        Raises:
            AssertionError: The launcher opened no replica, did not recover or leave its block in
                time, or went silent with no fault to explain it. A silence counts only in a replica
                that assembled six timescales or more after the last fault that could cause one.
            Exception: Whatever a node raised, at once, unless it is in `tolerate`, or is
                `RankLost`, `AssemblyTimeout`, `NotNeeded` or a `JoinRefused` for a job that has
                stopped.
        """
        self._check_open()
        settings = Settings(
            async_fn=async_fn,
            args=args,
            seconds=seconds,
            spares=spares,
            timescale=timescale,
            recovery=recovery,
            leave_within=leave_within,
            tolerate=tuple(tolerate) if isinstance(tolerate, Iterable) else (tolerate,),
            on_step=on_step,
        )
        if spares and self._nnodes == 1:
            raise ValueError(
                "spares need a replica of two nodes or more. A single node is its own leader, and "
                "a spare cannot replace the leader"
            )
        # A fault that outlasts `leave_within` is left out if it might run into `max_time`.
        longest = seconds + (leave_within or 0) + LONGEST_OVERRUN * timescale + (recovery or 0)
        outlast = leave_within if trio.current_time() + longest < self._deadline else None
        dice = Dice(self._seed, self._nnodes, spares, timescale, self._cluster._usual_latency[1])
        plan = dice.plan(kinds_of(faults, self._nnodes), seconds, outlast)
        caller = sys._getframe(1)
        return await run_chaos(self, settings, plan, (caller.f_code.co_filename, caller.f_lineno))

    async def connect(
        self, *, host: str = "stranger", port: int = _PORT
    ) -> trio.abc.HalfCloseableStream:
        """Dial `node0`, and return a stream on which to send it raw bytes. The caller closes it.

        Args:
            host: The machine to dial from.
            port: By default, the leader's.

        Raises:
            OSError: The dial failed, as when nothing listens there.
        """
        self._check_open()
        process = Process(self._cluster, self._host(host), {})
        return await process.open_stream(_LEADER, port)

    @property
    def _everybody(self) -> list[_Runner]:
        return [*self._nodes, *self._programs.started]

    def _disturbed_until(self) -> float:
        """When the last fault ended that can make a healthy rank seem silent."""
        return max(self._cluster.broken_until(), *(each._thaw_at for each in self._everybody))

    def _check_open(self) -> None:
        if self._cluster.closed:
            raise trio.ClosedResourceError("the simulation has ended")

    def _check_rank(self, rank: object, or_else: str = "") -> None:
        if not isinstance(rank, int) or not 0 <= rank < self._nnodes:
            raise ValueError(f"rank must be from 0 to {self._nnodes - 1}, not {rank!r}{or_else}")

    def _first_idle_host(self) -> str:
        busy = {node.host for nodes in self._current.values() for node in nodes if node.running}
        return next(name for n in itertools.count() if (name := f"node{n}") not in busy)

    def _host(self, which: int | str) -> Host:
        if not isinstance(which, str):
            self._check_rank(which)
            return self._cluster.host(self._given_ranks.get(which, f"node{which}"))
        if not _is_host_name(which):
            raise ValueError(f"{which!r} is no name for a simulated host: try 'spare'")
        return self._cluster.host(which)

    def _between(
        self, a: Iterable[int | str], b: Iterable[int | str], what: str
    ) -> tuple[list[Path], tuple[tuple[str, ...], tuple[str, ...]]]:
        """The paths from one group to the other, and each group's names for the trace."""
        side_a, side_b = self._side(a, what), self._side(b, what)
        if both := [host.name for host in side_a if host in side_b]:
            raise ValueError(f"{', '.join(both)} cannot be on both sides of {what}")
        names = tuple(host.name for host in side_a), tuple(host.name for host in side_b)
        return list(itertools.product(side_a, side_b)), names

    def _side(self, members: Iterable[int | str], what: str) -> list[Host]:
        if isinstance(members, int | str):
            raise TypeError(f"each side of {what} is a list, such as [{members!r}]")
        return sorted(map(self._host, members), key=lambda host: (len(host.name), host.name))

    def _entered(self, node: Node[object], id: str) -> None:
        # Counted as they enter, since a short block may end before the last rank's begins.
        entrants = self._entrants.setdefault(id, [])
        entrants.append(node)
        if id == next(reversed(self._entrants)):  # A node that was frozen may enter an old one.
            if node._automatic:
                self._given_ranks[node.rank] = node.host
            else:
                self._given_ranks.pop(node.rank, None)
        if len(entrants) == self._nnodes and not any(node._fate for node in entrants):
            self._next_assembly.set()
            self._next_assembly = trio.Event()

    def _abort(self, error: BaseException) -> None:
        self._story.mark_end(self._everybody, self._nursery.parent_task)
        self._aborted = self._aborted or error
        self._body_scope.cancel("the simulation failed")

    def _time_out(self) -> None:
        if not self._cluster.closed:
            end = self._story.mark_end(self._everybody, self._nursery.parent_task)
            self._overtime = SimulationError(
                f"the simulation reached max_time={self._max_time:g} s. Who waits for what:\n"
                + end.census
            )
            self._body_scope.cancel("the simulation reached max_time")

    async def _stop(self) -> None:
        self._cluster.closed = True
        self._story.mark_end(self._everybody)
        self._checks.close()
        for process in self._everybody:  # First, so that none lives to see another's end.
            process._scope.cancel("the simulation has ended")
        for host in self._cluster.hosts.values():
            host.powered = False
            host.end_processes()
        for node in self._nodes:
            if node.running:
                node._kill("was stopped at the end of the simulation")
        with trio.move_on_after(min(self._max_time, 3600), shield=True) as patience:
            for process in self._everybody:
                if not process._done.is_set():
                    await process._done.wait()
        if patience.cancelled_caught:
            self._overtime = self._overtime or SimulationError(
                "shielded code keeps a node from stopping:\n"
                + census(self._everybody, self._nnodes)
            )
            for process in self._everybody:
                if process._task is not None:
                    break_shields(family(process._task), self._nursery.cancel_scope)
        trio.lowlevel.remove_instrument(self._make_suspendable)
        self._nursery.cancel_scope.cancel()

    def _failure(self, body_error: BaseException | None) -> BaseException | None:
        return self._story.conclude(self._aborted or body_error, self._everybody, self._overtime)


def _reversed(paths: list[Path]) -> list[Path]:
    return [(target, source) for source, target in paths]


def _is_host_name(name: object) -> bool:
    return isinstance(name, str) and bool(_HOST_NAME.fullmatch(name)) and name != "localhost"


def _check_rate(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(
            f"bytes_per_second must be a finite number above 0, not {value!r}. "
            "To let nothing through use partition(), and to lift the limit use heal()"
        )


def _latency_range(latency: float | tuple[float, float]) -> Latency:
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
