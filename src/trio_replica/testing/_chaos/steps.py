"""What chaos has done and found, and the same as lines of a plain test.

Each step is one call of a public verb. Each finding comes with lines that make the same demand of
a plain test, and fail the same way.
"""

import ast
import dataclasses
import itertools
import json
import linecache
import math
from collections import Counter
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import trio

from .._node import Node
from .plan import KINDS, FaultKind

FILENAME = "<shrunk chaos>"

StepKind = Literal[FaultKind, "start", "thaw", "heal", "restore_dns"]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class ChaosStep:
    """One thing that `Simulation.chaos` did. A field that does not apply is `None` or empty.

    Attributes:
        time: By `trio.current_time()`.
        kind: A kind of fault, or else `start`, `thaw`, `heal` or `restore_dns`.
        rank: The rank that it concerns. With spares, the node's at that moment, if it had one.
        host: The node's machine, or the name whose lookups were changed.
        node: The node that was started or hit.
        seconds: How long a freeze is to last.
        sides: The two groups of a partition or a slow link: ranks, or with spares host names.
        one_way: Whether the partition holds only what goes from the first group to the second.
        latency: Of a slow link, or of each lookup of the name.
        bytes_per_second: The width of a slow link.
        answers: Whether lookups of the name succeed.
        child: The index in `node.children` of the one that was killed.
    """

    time: float
    kind: StepKind
    rank: int | None = None
    host: str | None = None
    node: Node[object] | None = None
    seconds: float | None = None
    sides: tuple[tuple[int | str, ...], ...] = ()
    one_way: bool = False
    latency: float | None = None
    bytes_per_second: float | None = None
    answers: bool | None = None
    child: int | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class ChaosResult:
    """What `Simulation.chaos` returns. Print it to see what the run exercised.

    Attributes:
        nodes: Each machine's latest node, from `node0` up. After a recovery they are running,
            unless the job has finished.
        steps: All that chaos did, in order.
    """

    nodes: tuple[Node[object], ...]
    steps: tuple[ChaosStep, ...]
    _exercised: Counter[str] = dataclasses.field(default_factory=Counter, repr=False, compare=False)

    def __str__(self) -> str:
        return in_words(self._exercised)

    @property
    def faults(self) -> tuple[ChaosStep, ...]:
        """The steps that were faults, without those that started nodes or mended things."""
        return tuple(step for step in self.steps if step.kind in KINDS)


# What is counted besides the faults, with its plural.
_EXERCISES = {
    "assembly": "assemblies",
    "restart in place": "restarts in place",
    "node started again": "nodes started again",
    "change of seat": "changes of seat",
}


def in_words(counts: Mapping[str, int]) -> str:
    """Say what one run or many have exercised. The keys are kinds of faults, and `_EXERCISES`."""
    faults = sum(counts.get(kind, 0) for kind in KINDS)
    words = ["1 fault" if faults == 1 else f"{faults} faults"]
    if faults:
        words[0] += f" ({', '.join(f'{counts[k]} {k}' for k in KINDS if counts.get(k))})"
    for name, plural in _EXERCISES.items():
        count = counts.get(name, 0)
        words.append(f"{count} {name if count == 1 else plural}")
    return ", ".join(words)


# Findings


class Finding(NamedTuple):
    error: BaseException
    lines: tuple[str, ...]  # `{sim}` stands for the simulation.
    time: float  # A plain test sleeps until then, before those lines.


def after_this_moment() -> float:
    """A time to sleep until, for lines that must outlast what a node is doing now."""
    return math.floor(trio.current_time()) + 1


def raised(node: Node[object], error: BaseException) -> Finding:
    return Finding(error, (f"await {_in_a_script(node.host)}.wait()",), -math.inf)


def went_silent(rank: int, index: int) -> Finding:
    """`index` is the verdict's place in the trace. A silence before it may have had a reason."""
    finding = _assertion(
        f'"kind=silent" not in str({{sim}}.trace[{index}:])',
        f"rank {rank} went silent with no fault to explain it: does it block its event loop?",
    )
    return finding._replace(time=after_this_moment())


def ignored_sigterm(node: Node[object]) -> Finding:
    message = f"{_who(node)} still runs long after SIGTERM"
    return _assertion(f"not {_in_a_script(node.host)}.running", message)


def never_left(node: Node[object]) -> Finding:
    message = f"{_who(node)} is still in its block long after the replica ended"
    return _assertion(f"not {_in_a_script(node.host)}.unwinding", message)


def never_formed(patience: float) -> Finding:
    return _assertion(
        'not waiting.cancelled_caught and "Ended" not in str({sim}.trace[seen:])',
        "the replica has not formed, or does not last, long after the last fault was healed",
        f"with trio.move_on_after({patience:g}) as waiting:",
        "    await {sim}.assembled()",
        "seen = len({sim}.trace)",
        f"await trio.sleep({patience:g})",
    )


def never_opened() -> Finding:
    """It has no lines, since no fault is to blame and there is nothing to shrink."""
    message = "no replica assembled, so chaos tested nothing: does the launcher open one?"
    return Finding(AssertionError(message), (), trio.current_time())


def _who(node: Node[object]) -> str:
    return node.host if node._automatic else f"rank {node.rank}"


def _assertion(condition: str, message: str, *before: str) -> Finding:
    lines = *before, f'assert {condition}, "{message}"'
    return Finding(AssertionError(message), lines, trio.current_time())


# Lines of a plain test


class Names(NamedTuple):
    """What the test calls its simulation, and how it spells the function and its arguments."""

    sim: str = "sim"
    call: str = "async_fn, *args"


def names_at(filename: str, line: int) -> Names:
    """The names in the call of `chaos` that is awaited there."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # The file has been edited since.
        return Names()
    for node in ast.walk(tree):
        match node:
            case ast.Await(ast.Call(ast.Attribute(sim, "chaos"), [_, *_] as args)):
                if node.lineno == line:
                    return Names(ast.unparse(sim), ", ".join(map(ast.unparse, args)))
    return Names()


# A simulation raises the exception of a node that nobody has waited for.
_EXCUSING = (
    "for node in (node for node in tolerated.values() if not node.running):",
    "    try:",
    "        await node.wait()",
    "    except (Exception, SystemExit, BaseExceptionGroup):",
    "        pass",
)


class Script:
    """A run of chaos, with all that is needed to write its lines."""

    def __init__(
        self,
        began: float,
        steps: Sequence[ChaosStep],
        tolerated: Collection[Node[object]],
        ended: float,
        ending: Sequence[str],
    ) -> None:
        """After the steps, the lines sleep until `ended`, and go on with `ending`."""
        self.steps = [dataclasses.replace(step, node=None) for step in steps]  # Let the nodes go.
        self._tolerated = [step.node in tolerated for step in steps]
        self._began, self._ended = began, ended
        self._ending = ending

    def lines(self, names: Names) -> list[str]:
        excusing = _EXCUSING if any(self._tolerated) else ()
        lines = ["nodes, tolerated = {}, {}" if excusing else "nodes = {}"]
        now, numbers = self._began, itertools.count()
        for step, is_tolerated in zip(self.steps, self._tolerated, strict=True):
            if step.time > now:
                now = step.time
                lines.append(_sleep(now))
            lines.append(_line(step, names))
            if is_tolerated and step.kind == "start":
                lines[-1] = f"tolerated[{next(numbers)}] = {lines[-1]}"
        if self._ended > now:
            lines.append(_sleep(self._ended))
        return [*lines, *(line.format(sim=names.sim) for line in self._ending), *excusing]

    async def perform(self, namespace: dict[str, Any]) -> None:
        """Run the very lines that would be printed, with the default `Names`."""
        source = "\n".join(self.lines(Names()))
        code = compile(source, FILENAME, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, optimize=0)
        running: Awaitable[None] | None = eval(code, namespace)
        if running is not None:
            await running


def _sleep(time: float) -> str:
    """Exact for a time on the agenda, which is a whole number of microseconds."""
    return f"await trio.sleep_until({f'{time:.6f}'.rstrip('0').removesuffix('.')})"


def _in_a_script(host: str) -> str:
    """How the lines spell the latest node on this machine."""
    return f"nodes[{host.removeprefix('node')}]"


def _line(step: ChaosStep, names: Names) -> str:
    sim, node = names.sim, _in_a_script(step.host or "")
    sides = ", ".join(json.dumps(side) for side in step.sides)
    machine = json.dumps(step.host if step.rank is None else step.rank)
    match step.kind:
        case "start" if step.rank is None:
            return f'{node} = {sim}.start("auto", {names.call}, host={machine})'
        case "start":
            return f"{node} = {sim}.start({step.rank}, {names.call})"
        case "crash" | "power_off" | "thaw":
            return f"{node}.{step.kind}()"
        case "freeze":
            return f"{node}.freeze({step.seconds!r})"
        case "kill_child":
            return f"{node}.children[{step.child}].kill()"
        case "sigterm":
            return f"{node}.send_signal(signal.SIGTERM)"
        case "partition":
            return f"{sim}.partition({sides}{', one_way=True' * step.one_way})"
        case "slow":
            settings = {"latency": step.latency, "bytes_per_second": step.bytes_per_second}
            given = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)
            return f"{sim}.slow({sides}, {given})"
        case "dns":
            host = machine if step.answers else None
            return f'{sim}.dns("{step.host}", {host}, delay={step.latency!r})'
        case "restore_dns":
            return f'{sim}.dns("{step.host}", {machine})'
        case _:
            return f"{sim}.heal()"
