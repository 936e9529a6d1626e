"""What chaos has done. Each step is one call of a public verb."""

import dataclasses
from typing import Literal

from .._node import Node
from .plan import KINDS, FaultKind

StepKind = Literal[FaultKind, "start", "thaw", "heal", "restore_dns"]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class ChaosStep:
    """One thing that `Simulation.chaos` did. A field that does not apply is `None` or empty."""

    time: float
    """By `trio.current_time()`."""
    kind: StepKind
    """A kind of fault, or else `start`, `thaw`, `heal` or `restore_dns`."""
    rank: int | None = None
    """With spares, the node's rank at that moment, if it had one."""
    host: str | None = None
    """The node's machine, or the name whose lookups were changed."""
    node: Node[object] | None = None
    """The node that was started or hit."""
    seconds: float | None = None
    """How long a freeze is to last."""
    sides: tuple[tuple[int | str, ...], ...] = ()
    """The two groups of a partition or a slow link: ranks, or with spares host names."""
    one_way: bool = False
    latency: float | None = None
    """Of a slow link, or of each lookup of the name."""
    bytes_per_second: float | None = None
    answers: bool | None = None
    """Whether those lookups succeed."""
    child: int | None = None
    """Which of `node.children` was killed."""


@dataclasses.dataclass(frozen=True, slots=True)
class ChaosResult:
    """What `Simulation.chaos` returns."""

    nodes: tuple[Node[object], ...]
    """Each machine's latest node, from `node0` up. It is running, unless the job has finished."""
    steps: tuple[ChaosStep, ...]
    """All that chaos did, in order."""

    @property
    def faults(self) -> tuple[ChaosStep, ...]:
        """The steps that were faults."""
        return tuple(step for step in self.steps if step.kind in KINDS)
