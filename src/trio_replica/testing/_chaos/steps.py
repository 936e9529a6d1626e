"""What chaos has done. Each step is one call of a public verb."""

import dataclasses
from typing import Literal

from .._node import Node
from .plan import KINDS, FaultKind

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
    """What `Simulation.chaos` returns.

    Attributes:
        nodes: Each machine's latest node, from `node0` up. After a recovery they are running,
            unless the job has finished.
        steps: All that chaos did, in order.
    """

    nodes: tuple[Node[object], ...]
    steps: tuple[ChaosStep, ...]

    @property
    def faults(self) -> tuple[ChaosStep, ...]:
        """The steps that were faults, without those that started nodes or mended things."""
        return tuple(step for step in self.steps if step.kind in KINDS)
