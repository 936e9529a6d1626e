"""What the fault simulation writes down: what was done to each rank, and what each one saw."""

import math
from dataclasses import dataclass, field

from trio_replica import Ending, Event
from trio_replica.testing import Node

NEVER = math.inf


class Violation(AssertionError):
    """An invariant does not hold."""


def require(condition, invariant, detail):
    if not condition:
        raise Violation(f"{invariant}: {detail}")


@dataclass(eq=False)
class Process:
    node: Node = None
    stranger: bool = False  # one of its settings is wrong, so it must never be seated
    killed_at: float = NEVER
    lost_power: bool = False


@dataclass(eq=False)
class Stay:
    """One `async with open_replica()` of one process."""

    process: Process
    silence_timeout: float
    timeout: float
    own_attempt: int
    opened_at: float
    events: list[tuple[float, Event]] = field(default_factory=list)

    id: str | None = None
    attempt: int | None = None
    entered_at: float = NEVER
    calls: dict[object, float] = field(default_factory=dict)  # by verb, or collective's number
    allowed_silence: float = 0
    stop_reason: str | None = None
    finished_at: float = NEVER  # finish() returned

    cancelled_at: float = NEVER  # the body saw Cancelled
    gave_up: bool = False  # its own caller cancelled it
    completed: bool = False
    raised: BaseException | None = None
    unwound_at: float = NEVER

    ending: Ending | None = None
    ended_at: float = NEVER
    error: BaseException | None = None
    left_at: float = NEVER

    @property
    def rank(self):
        return self.process.node.rank

    @property
    def host(self):
        return self.process.node.host

    def __str__(self):
        return f"{self.process.node} from {self.opened_at:.6f} s"


@dataclass
class Cut:
    paths: set[tuple[str, str]]
    start: float
    end: float = NEVER


@dataclass
class History:
    nnodes: int
    latency: float  # the most
    processes: dict[int, Process] = field(default_factory=dict)
    stays: list[Stay] = field(default_factory=list)
    assemblies: dict[str, list[Stay]] = field(default_factory=dict)
    cuts: list[Cut] = field(default_factory=list)
    end: float = NEVER

    def cuts_between(self, host, other):
        return [cut for cut in self.cuts if {(host, other), (other, host)} & cut.paths]

    def was_cut(self, host, other, start, end):
        return any(cut.start <= end and start <= cut.end for cut in self.cuts_between(host, other))
