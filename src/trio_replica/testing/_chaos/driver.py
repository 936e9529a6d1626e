"""Carrying out a plan: injecting its faults, replacing dead nodes, and judging the launcher.

All is done by the caller's own task, which only sleeps and calls public verbs. When a node does
something that calls for an answer, the answer is put on the agenda for a later microsecond. So a
plain test that makes the same calls at the same times gets the very same run.

The plan names its victims by rank. With spares, ranks move about, so there rank N stands for the
machine `nodeN`, and the verbs are given the machine's name.
"""

import dataclasses
import heapq
import itertools
import math
import signal
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Literal, Protocol

import trio

from ..._errors import AssemblyTimeout, JoinRefused, NotNeeded, RankLost
from ..._events import (
    Arrived,
    Assembled,
    BlockLeft,
    Ended,
    EndingKind,
    Event,
    Joined,
    RefusalReason,
    Restarting,
)
from ..._util.groups import leaves
from ..._util.seconds import check_seconds
from .._node import Node, is_whole
from .._trace import Trace
from . import steps
from .plan import Fault, Plan
from .steps import ChaosResult, ChaosStep, Finding, Script, StepKind

USUAL_RECOVERY = 600

# In timescales.
_CUE_PATIENCE = 3  # A fault whose cue has not come by then lands anyway.
_AFTERMATH = 6  # A replica that assembles this soon after a fault may hold a rank that is gone.
_PROOF_OF_HEALTH = 1.5  # A replica that lasts this long without a fault was not doomed.

# Waking only to look round must not coincide with a node's timers, which like round numbers. One
# more ready task changes how trio shuffles the rest, and a plain test would not wake then.
_ODD_MOMENT = 0.000037

# What faults overlap on: the name of a rank's machine, or the links, which `heal()` mends as one.
_Breakable = int | Literal["links"]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The arguments of `Simulation.chaos`, checked before anything starts."""

    async_fn: Callable[..., Awaitable[object]]
    args: tuple[object, ...]
    seconds: float
    spares: int
    timescale: float
    recovery: float | None
    leave_within: float | None
    tolerate: tuple[type[BaseException], ...]
    on_step: Callable[[ChaosStep], object] | None

    def __post_init__(self) -> None:
        if not callable(self.async_fn):
            raise TypeError("pass an async function and its arguments: sim.chaos(fn, *args)")
        if not (self.on_step is None or callable(self.on_step)):
            raise TypeError(f"on_step must be a function of one argument, not {self.on_step!r}")
        if type(self.spares) is not int or self.spares < 0:
            raise ValueError(f"spares must be a whole number from 0 up, not {self.spares!r}")
        for kind in self.tolerate:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(f"tolerate takes exception types, such as [OSError], not {kind!r}")
        check_seconds("seconds", self.seconds)
        check_seconds("timescale", self.timescale)
        for name, seconds in ("recovery", self.recovery), ("leave_within", self.leave_within):
            if seconds is not None:
                check_seconds(name, seconds)


class Verbs(Protocol):
    """What chaos uses of a `Simulation`."""

    _given_ranks: dict[int | None, str]
    _entrants: dict[str, list[Node[object]]]

    @property
    def nnodes(self) -> int: ...
    @property
    def seed(self) -> int: ...
    @property
    def trace(self) -> Trace: ...
    def start(
        self,
        rank: int | Literal["auto"],
        async_fn: Callable[..., Awaitable[object]],
        *args: Any,
        host: str,
    ) -> Node[object]: ...
    def partition(
        self, a: Iterable[int | str], b: Iterable[int | str], /, *, one_way: bool
    ) -> None: ...
    def slow(
        self,
        a: Iterable[int | str],
        b: Iterable[int | str],
        *,
        latency: float | None,
        bytes_per_second: float | None,
    ) -> None: ...
    def dns(self, name: str, host: int | str | None, *, delay: float = 0) -> None: ...
    def heal(self) -> None: ...
    def _disturbed_until(self) -> float: ...


class Driver:
    def __init__(self, sim: Verbs, settings: Settings, plan: Plan) -> None:
        self.landed: dict[int, float] = {}  # by index in the plan, in seconds from the beginning
        self._sim = sim
        self._settings = settings
        self._plan = plan
        self._ranks = range(len(plan.starts))
        self._proof = min(_PROOF_OF_HEALTH * settings.timescale, settings.recovery or math.inf)
        self._began = trio.current_time()
        self._agenda: list[tuple[float, int, partial[None]]] = []
        self._order = itertools.count()
        self._alarm = trio.CancelScope()
        self._awaiting_cue = {index for index, fault in enumerate(plan.faults) if fault.cue}
        self._done = False
        self._steps: list[ChaosStep] = []
        self._finding: Finding | None = None

        self._nodes: dict[int, Node[object]] = {}
        self._delays = [itertools.cycle(plan.replacement_delays) for _ in plan.starts]
        self._outages: dict[Node[object], float] = {}  # how long a victim stays away
        self._terminated: list[Node[object]] = []  # They were sent SIGTERM.
        self._tolerated: set[Node[object]] = set()  # Their errors would fail a plain test.
        self._unmended = Counter[_Breakable]()  # how many faults still hold on each
        self._calm = False

        self._exercised = Counter[str]()
        self._seats: dict[int | None, str] = {}  # the host that last had each rank
        self._opened: set[Node[object]] = set()  # These have begun to open a replica.
        # How the latest replica ended. After a SIGTERM, a good ending only made way.
        self._job: Literal["unfinished", "evicted", "done"] = "unfinished"
        self._finished: set[int] = set()  # These returned with the job done, and stay away.
        self._assembled_at: dict[str, float] = {}
        self._has_recovered = False  # Since the healing, a replica has formed and lasted.

    async def run(self) -> ChaosResult:
        for rank, seconds in enumerate(self._plan.starts):
            if seconds:
                self._after(seconds, self._start, rank)
            else:
                self._start(rank)
        patience = min(_CUE_PATIENCE * self._settings.timescale, self._settings.seconds / 4)
        for index, fault in enumerate(self._plan.faults):
            if fault.cue:
                self._after(fault.at + patience + _ODD_MOMENT, self._cue, index)
            else:
                self._after(fault.at + fault.delay, self._inject, index)
        ends = (fault.at + fault.seconds for fault in self._plan.faults if fault.outlasts)
        self._after(max([self._settings.seconds, *ends]), self._heal_all)
        try:
            while not self._done:
                with trio.CancelScope(deadline=self._agenda[0][0]) as self._alarm:
                    await trio.sleep_forever()
                now = trio.current_time()
                while not self._done and self._agenda[0][0] <= now:
                    heapq.heappop(self._agenda)[2]()
        finally:
            self._done = True
        if self._finding:
            raise self._finding.error
        nodes = tuple(node for _, node in sorted(self._nodes.items()))
        self._exercised.update(step.kind for step in self._steps)
        self._exercised["assembly"] = len(self._assembled_at)
        self._exercised["node started again"] = self._exercised["start"] - len(nodes)
        return ChaosResult(nodes, tuple(self._steps), self._exercised)

    def script(self, *, returned: bool) -> Script | None:
        """The run as lines of a plain test, if there are any. Call this as `run` ends."""
        if self._finding and not self._finding.lines:
            return None
        if self._finding:
            until, ending = self._finding.time, self._finding.lines
        elif returned:
            until, ending = trio.current_time(), ()
        else:  # Something else failed the test, and the lines must get that far too.
            until, ending = steps.after_this_moment(), ()
        return Script(self._began, self._steps, self._tolerated, until, ending)

    def _after(self, seconds: float, action: Callable[..., None], *args: object) -> None:
        now = trio.current_time()
        when = round(now + seconds, 6)
        if when <= now:
            when = round(now + 1e-6, 6)
        heapq.heappush(self._agenda, (when, next(self._order), partial(action, *args)))
        self._alarm.deadline = min(self._alarm.deadline, when)

    def _machine(self, rank: int) -> int | str:
        # Even without spares, the test itself may have started nodes with no rank.
        return f"node{rank}" if self._settings.spares or self._sim._given_ranks else rank

    def _did_to(self, node: Node[object], kind: StepKind, **details: Any) -> None:
        self._did(kind, rank=node.rank, host=node.host, node=node, **details)

    def _did_to_name(self, rank: int, kind: StepKind, **details: Any) -> None:
        by_rank = self._machine(rank) == rank
        self._did(kind, rank=rank if by_rank else None, host=f"node{rank}", **details)

    def _did(self, kind: StepKind, **details: Any) -> None:
        step = ChaosStep(time=trio.current_time(), kind=kind, **details)
        self._steps.append(step)
        if self._settings.on_step is not None:
            self._settings.on_step(step)

    def _fail(self, finding: Finding) -> None:
        if not self._done:
            self._finding, self._done = finding, True
            self._alarm.cancel()

    # Being the scheduler

    def _start(self, rank: int) -> None:
        if rank in self._finished or (rank in self._nodes and self._nodes[rank].running):
            return
        async_fn, args, host = self._settings.async_fn, self._settings.args, f"node{rank}"
        claim: int | Literal["auto"] = "auto" if self._settings.spares else rank
        node = self._sim.start(claim, async_fn, *args, host=host)
        node._watcher = partial(self._observe, rank, node)
        self._nodes[rank] = node
        self._did_to(node, "start")

    def _exited(self, rank: int, node: Node[object]) -> None:
        error = node._error if node._fate is None else None
        if error is not None and not self._is_expected(error):
            return self._fail(steps.raised(node, error))
        if node._unseen_error() is not None:
            node._error_excused = True
            self._tolerated.add(node)
        if self._done:
            return
        returned = node._fate is None and (error is None or _is_a_good_end(error))
        if returned and self._is_finished(node):
            self._finished.add(rank)
        else:
            delay = self._outages.get(node) or next(self._delays[rank])
            if self._calm:
                delay = min(delay, 0.1 * self._settings.timescale)
            self._after(delay, self._replace, rank, node, returned)
        if self._calm:
            self._after(0, self._end_if_recovered)

    def _is_finished(self, node: Node[object]) -> bool:
        """Whether a node that has returned did so because there is no more to do."""
        if self._job == "evicted":  # It was brought back, and found that the work was complete.
            return node not in self._opened and node not in self._terminated
        return self._job == "done"

    def _is_expected(self, error: BaseException) -> bool:
        """Whether a correct launcher may end so. `sys.exit(1)` counts as what it answers."""
        expected = RankLost, AssemblyTimeout, *self._settings.tolerate
        if isinstance(error, expected) or _is_a_good_end(error):
            return True
        match error:
            case BaseExceptionGroup():
                return all(map(self._is_expected, error.exceptions))
            case JoinRefused():
                return error.reason is RefusalReason.STOPPED
            case SystemExit() if error.__context__:
                return self._is_expected(error.__context__)
            case SystemExit():  # As in `sys.exit(await main())`. With no fault, it is a bug.
                return bool(self.landed)
        return False

    def _replace(self, rank: int, node: Node[object], returned: bool) -> None:
        if self._nodes[rank] is not node:
            return
        if returned and self._is_finished(node):  # The others learnt that only after it left.
            self._finished.add(rank)
        self._start(rank)

    # Watching the nodes

    def _observe(self, rank: int, node: Node[object], event: Event | None) -> None:
        if event is None:  # Even once chaos has returned, a straggler may end as expected.
            return self._exited(rank, node)
        if self._done:
            return
        self._opened.add(node)
        elapsed = trio.current_time() - self._began
        cue = Joined if isinstance(event, Arrived) else type(event)  # as one with no rank joins
        for index in sorted(self._awaiting_cue):
            fault = self._plan.faults[index]
            if fault.cue is cue and fault.at <= elapsed:
                self._cue(index)
        match event:
            case Assembled():
                self._entered(node, event.id)
            case Ended() if node.unwinding:
                self._ended(node, event.ending.kind, event.ending.rank)
            case Restarting():
                self._exercised["restart in place"] += 1
            case BlockLeft() if self._calm and (self._has_recovered or self._finished):
                self._after(0, self._end_if_recovered)

    def _entered(self, node: Node[object], id: str) -> None:
        if id not in self._assembled_at:
            self._assembled_at[id] = trio.current_time()
            self._has_recovered |= self._calm and self._job == "done"  # a job of many replicas
            self._job = "unfinished"
        if id == next(reversed(self._assembled_at)):  # A node that was frozen may enter an old one.
            self._exercised["change of seat"] += self._seats.get(node.rank, node.host) != node.host
            self._seats[node.rank] = node.host
        if self._calm:
            wait = 0 if self._settings.recovery is None else self._proof + _ODD_MOMENT
            self._after(wait, self._accept_if_it_lasted, id)

    def _ended(self, node: Node[object], kind: EndingKind, rank: int) -> None:
        if self._settings.leave_within is not None:
            wait = self._settings.leave_within + _ODD_MOMENT
            self._after(wait, self._check_that_it_left, node, node._assembly)
        if kind in (EndingKind.FINISHED, EndingKind.SHUTDOWN):
            members = self._sim._entrants[node._assembly]
            if self._job == "unfinished":
                self._job = "done" if set(members).isdisjoint(self._terminated) else "evicted"
        elif kind is EndingKind.SILENT:
            # The simulation also knows what the test itself has done to the nodes.
            excused_until = self._sim._disturbed_until() + _AFTERMATH * self._settings.timescale
            if self._assembled_at[node._assembly] > excused_until:
                self._fail(steps.went_silent(rank, len(self._sim.trace) - 1))

    def _check_that_it_left(self, node: Node[object], id: str) -> None:
        if not node.unwinding or node._assembly != id:
            return
        # A frozen node cannot leave, so its time counts from the thaw.
        limit = self._settings.leave_within or 0
        time_left = min(node._thaw_at - trio.current_time(), 0) + limit
        if time_left > 0:
            self._after(time_left + _ODD_MOMENT, self._check_that_it_left, node, id)
        else:
            self._fail(steps.never_left(node))

    # Breaking things

    def _cue(self, index: int) -> None:
        if index in self._awaiting_cue:
            self._awaiting_cue.remove(index)
            self._after(self._plan.faults[index].delay, self._inject, index)

    def _inject(self, index: int) -> None:
        if self._calm or len(self._finished) == len(self._ranks):
            return
        fault, before = self._plan.faults[index], len(self._steps)
        if fault.by_seat:
            host = self._seats.get(fault.rank, f"node{fault.rank}")
            rank = int(host.removeprefix("node"))
            fault = dataclasses.replace(fault, rank=rank, side=(rank,))
        if fault.kind in ("partition", "slow"):
            self._break_links(fault)
        elif fault.kind == "dns":
            self._break_name(fault)
        elif (node := self._nodes.get(fault.rank)) and node.running:
            self._hit(node, fault)
        if len(self._steps) > before:
            self.landed[index] = trio.current_time() - self._began

    def _hit(self, node: Node[object], fault: Fault) -> None:
        did = partial(self._did_to, node, fault.kind)
        match fault.kind:
            case "crash" | "power_off":
                self._outages[node] = fault.seconds
                node.crash() if fault.kind == "crash" else node.power_off()
                did()
            case "freeze" if not node._frozen:
                node.freeze(fault.seconds)
                did(seconds=fault.seconds)
            case "kill_child" if node.children:
                child = fault.child % len(node.children)
                node.children[child].kill()
                did(child=child)
            case "sigterm":
                self._terminated.append(node)
                node.send_signal(signal.SIGTERM)
                did()

    def _break_links(self, fault: Fault) -> None:
        others = [rank for rank in self._ranks if rank not in fault.side]
        sides = tuple(map(self._machine, fault.side)), tuple(map(self._machine, others))
        if fault.kind == "partition":
            self._sim.partition(*sides, one_way=fault.one_way)
            self._did("partition", sides=sides, one_way=fault.one_way)
        else:
            latency, rate = fault.latency, fault.bytes_per_second
            self._sim.slow(*sides, latency=latency, bytes_per_second=rate)
            self._did("slow", sides=sides, latency=latency, bytes_per_second=rate)
        self._unmended["links"] += 1
        self._after(fault.seconds, self._end_fault, "links")

    def _break_name(self, fault: Fault) -> None:
        rank, delay = fault.rank, fault.latency or 0
        self._sim.dns(f"node{rank}", self._machine(rank) if fault.answers else None, delay=delay)
        self._did_to_name(rank, "dns", latency=delay, answers=fault.answers)
        self._unmended[rank] += 1
        self._after(fault.seconds, self._end_fault, rank)

    def _end_fault(self, broken: _Breakable) -> None:
        """Faults that overlap end with the last of them."""
        self._unmended[broken] -= 1
        if not self._unmended[broken] and not self._calm:
            self._mend(broken)

    def _mend(self, broken: _Breakable) -> None:
        if broken == "links":
            self._sim.heal()
            self._did("heal")
        else:
            self._sim.dns(f"node{broken}", self._machine(broken))
            self._did_to_name(broken, "restore_dns")

    # Recovering

    def _heal_all(self) -> None:
        self._calm = True
        self._mend("links")
        for rank in self._ranks:
            if self._unmended[rank]:
                self._mend(rank)
        for rank in self._ranks:
            if (node := self._nodes.get(rank)) and node._frozen:
                node.thaw()
                self._did_to(node, "thaw")
            self._start(rank)
        for id in dict.fromkeys(node._assembly for node in self._nodes.values()):
            self._after(self._proof - _ODD_MOMENT, self._accept_if_it_lasted, id)
        self._after(self._settings.recovery or USUAL_RECOVERY, self._give_up)
        self._end_if_recovered()

    def _stopping(self) -> list[Node[object]]:
        return [node for node in self._terminated if node.running]

    def _accept_if_it_lasted(self, id: str) -> None:
        members = [node for node in self._nodes.values() if node._assembly == id]
        self._has_recovered |= is_whole(members, self._sim.nnodes) and not self._stopping()
        self._end_if_recovered()

    def _end_if_recovered(self) -> None:
        if self._settings.recovery is None:
            self._done |= bool(self._sim._entrants)
        elif (self._has_recovered or self._finished) and not self._stopping():
            # A node that a spare has replaced may still be stuck in its old block.
            checks_leaving = self._settings.leave_within is not None
            self._done |= not (checks_leaving and any(n.unwinding for n in self._nodes.values()))

    def _give_up(self) -> None:
        # A replica that has formed only just in time is given the benefit of the doubt.
        is_well = self._has_recovered or is_whole(self._nodes.values(), self._sim.nnodes)
        if stopping := self._stopping():
            self._fail(steps.ignored_sigterm(stopping[0]))
        elif not self._opened:
            self._fail(steps.never_opened())
        elif not (is_well or self._finished):
            self._fail(steps.never_formed(self._proof))
        self._done = True


def _is_a_good_end(error: BaseException) -> bool:
    return all(
        isinstance(leaf, NotNeeded) or (isinstance(leaf, SystemExit) and not leaf.code)
        for leaf in leaves(error)
    )
