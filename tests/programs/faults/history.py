"""What the fault simulation writes down: what was done to each rank, and what each one saw."""

import itertools
import math
from dataclasses import dataclass, field

from tests.programs.promises import RankRecord
from trio_replica import Event, Member
from trio_replica.testing import Node

NEVER = math.inf


@dataclass
class Span:
    start: float
    end: float

    def overlaps(self, start, end):
        return self.start <= end and start <= self.end


@dataclass
class Cut(Span):
    paths: set[tuple[str, str]]


@dataclass
class Slowdown(Span):
    """One slow link, between the leader and these hosts."""

    hosts: list[str]
    latency: float | None
    rate: float | None


@dataclass
class Excuse(Span):
    """The inside of one `allow_silence`, which was called at `asked_at` and is good `until`."""

    asked_at: float
    until: float


@dataclass(eq=False)
class Process:
    node: Node
    stranger: bool = False  # one of its settings is wrong, so it must never be seated
    killed_at: float = NEVER
    lost_power: bool = False
    stalls: list[Span] = field(default_factory=list)
    silences: list[Span] = field(default_factory=list)  # stalls that should harm nobody

    def end_stall(self, now):
        if self.stalls:
            self.stalls[-1].end = min(self.stalls[-1].end, now)

    def die(self, now, *, lost_power):
        self.killed_at, self.lost_power = now, lost_power
        self.end_stall(now)


@dataclass(eq=False)
class Stay(RankRecord):
    """One `async with open_replica()` of one process."""

    process: Process
    silence_timeout: float
    timeout: float
    opened_at: float
    events: list[tuple[float, Event]] = field(default_factory=list)

    id: str | None = None
    entered_at: float = NEVER
    calls: dict[object, float] = field(default_factory=dict)  # by verb, or collective's number
    answered: dict[int, float] = field(default_factory=dict)  # by collective's number
    sizes: dict[int, int] = field(default_factory=dict)  # of the bulky values that it sent
    excuses: list[Excuse] = field(default_factory=list)
    letters: list = field(default_factory=list)  # what it sent on channels
    settling: bool = False  # it waits for its sends and asks to ranks that read
    listed: tuple[Member, ...] = ()  # what members() returned
    finished_at: float = NEVER  # finish() returned

    cancelled_at: float = NEVER  # the body saw Cancelled
    gave_up: bool = False  # its own caller cancelled it
    raised: BaseException | None = None
    unwound_at: float = NEVER

    ended_at: float = NEVER
    error: BaseException | None = None
    left_at: float = NEVER

    @property
    def completed(self):
        return self.own_cause == "left"

    @property
    def host(self):
        return self.process.node.host

    @property
    def allowed_silence(self):
        return sum(excuse.until - excuse.asked_at for excuse in self.excuses)

    def __str__(self):
        return f"{self.process.node} from {self.opened_at:.6f} s"


@dataclass
class History:
    nnodes: int
    latency: float  # the most
    processes: dict[int, Process] = field(default_factory=dict)
    stays: list[Stay] = field(default_factory=list)
    assemblies: dict[str, list[Stay]] = field(default_factory=dict)
    cuts: list[Cut] = field(default_factory=list)
    slowdowns: list[Slowdown] = field(default_factory=list)
    end: float = NEVER

    def add(self, node, *, stranger=False):
        process = self.processes[node.pid] = Process(node, stranger)
        return process

    def record(self, step):
        """Write down a `ChaosStep`. One that breaks a name excuses nothing, so it is left out."""
        process = self.processes.get(step.node.pid) if step.node else None
        sides = [[f"node{it}" if isinstance(it, int) else it for it in side] for side in step.sides]
        match step.kind:
            case "start":
                self.add(step.node)
            case "crash" | "power_off":
                process.die(step.time, lost_power=step.kind == "power_off")
            case "freeze":
                process.stalls.append(Span(step.time, step.time + step.seconds))
            case "thaw":
                process.end_stall(step.time)
            case "partition":
                paths = set(itertools.product(*sides))
                if not step.one_way:
                    paths.update(itertools.product(*reversed(sides)))
                self.cuts.append(Cut(step.time, NEVER, paths))
            case "slow":
                [far] = [side for side in sides if "node0" not in side]
                rate = step.bytes_per_second
                self.slowdowns.append(Slowdown(step.time, NEVER, far, step.latency, rate))
            case "heal":
                for span in *self.cuts, *self.slowdowns:
                    span.end = min(span.end, step.time)

    @property
    def worst_latency(self):
        return max([self.latency, *(slow.latency or 0 for slow in self.slowdowns)])

    def cuts_between(self, host, other):
        return [cut for cut in self.cuts if {(host, other), (other, host)} & cut.paths]

    def was_cut(self, host, other, start, end):
        return any(cut.overlaps(start, end) for cut in self.cuts_between(host, other))
