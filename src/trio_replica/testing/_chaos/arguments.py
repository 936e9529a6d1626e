"""The arguments of `Simulation.chaos`, checked before anything starts."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable

from ..._util.seconds import check_seconds
from .plan import KINDS, NEED_TWO_NODES, USUAL_KINDS, FaultKind
from .steps import ChaosStep


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    async_fn: Callable[..., Awaitable[object]]
    args: tuple[object, ...]
    seconds: float
    timescale: float
    recovery: float | None
    on_step: Callable[[ChaosStep], object] | None

    def __post_init__(self) -> None:
        if not callable(self.async_fn):
            raise TypeError("pass an async function and its arguments: sim.chaos(fn, *args)")
        if not (self.on_step is None or callable(self.on_step)):
            raise TypeError(f"on_step must be a function of one argument, not {self.on_step!r}")
        check_seconds("seconds", self.seconds)
        check_seconds("timescale", self.timescale)
        if self.recovery is not None:
            check_seconds("recovery", self.recovery)


def check_spares(spares: object, nnodes: int) -> None:
    if not isinstance(spares, int) or isinstance(spares, bool) or spares < 0:
        raise ValueError(f"spares must be a whole number from 0 up, not {spares!r}")
    if spares and nnodes == 1:
        raise ValueError(
            "spares need a replica of two nodes or more. A single node is its own leader, and a "
            "spare cannot replace the leader"
        )


def kinds_of(faults: Iterable[str] | None, nnodes: int) -> list[FaultKind]:
    """In a fixed order, so that a set gives the same plan in every process."""
    if isinstance(faults, str):
        raise TypeError(f"faults is a list of kinds, such as [{faults!r}]")
    named = list(USUAL_KINDS if faults is None else faults)
    for kind in named:
        if kind not in KINDS:
            raise ValueError(f"there is no fault {kind!r}: choose among {', '.join(KINDS)}")
    kinds = [kind for kind in KINDS if kind in named and (nnodes > 1 or kind not in NEED_TWO_NODES)]
    if named and not kinds:
        raise ValueError(f"{named[0]} needs two nodes or more, and this simulation has one")
    return kinds
