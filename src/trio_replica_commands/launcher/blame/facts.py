"""What a node tells the leader about a child. All text in these is a child's or a peer's.

Hosts' clocks differ, so these hold ages in place of times.
"""

import signal
from enum import StrEnum
from typing import Annotated

import msgspec


class Evidence(StrEnum):
    """What a verdict rests on. `report.json` stores these words."""

    exception = "exception"
    output = "output"
    exit = "exit"
    stopped = "stopped"
    collectives = "collectives"
    no_answer = "no-answer"
    progress = "progress"
    waiting = "waiting"
    finished = "finished"
    launcher = "launcher"  # A launcher saw the cause itself, as with a signal or a lost node.
    none = "none"


class Frame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str


Frames = tuple[Frame, ...]  # The innermost comes first.


class Blame(StrEnum):
    """What a child's error says about whose fault it is."""

    itself = "itself"
    unclear = "unclear"  # It lost some connection, or lost a peer while it handled an error.
    peer = "peer"  # It lost a connection to another RANK, or they disagreed about a collective.
    timeout = "timeout"  # It gave up waiting for another RANK.

    @property
    def is_a_victims(self) -> bool:
        return self in (Blame.peer, Blame.timeout)


class Error(msgspec.Struct, frozen=True):
    headline: str  # One line, as in "ValueError: bad batch".
    lines: tuple[str, ...]  # What to show of it.
    blame: Blame = Blame.itself
    frames: Frames = ()
    evidence: Evidence = Evidence.output


class Collective(msgspec.Struct, frozen=True):
    group: str  # Its backend and its name, as in "nccl:0". Every member calls it the same.
    number: int  # It counts that group's collectives, from 1.
    name: str  # as in "all_reduce"
    age: float  # The seconds since this process entered it.


class Arrivals(msgspec.Struct, frozen=True):
    """When one process came to a group's latest collectives."""

    numbers: list[int]
    ages: list[int]  # in milliseconds
    durations: list[int] = []  # Also in milliseconds. NCCL has them only if it was asked to.


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One process's part in PyTorch's collectives."""

    rank: int | None = None  # PyTorch's own, which is not the RANK if a child has several workers.
    groups: frozenset[str] = frozenset()  # The names of those that it is in.
    entered: dict[str, int] = {}  # For each `Collective.group`, the last number.
    unfinished: tuple[Collective, ...] = ()  # The first such of each group.
    last: Collective | None = None
    is_waiting: bool = False  # By this record or by its stack. It may be in `recv`.
    arrivals: dict[str, Arrivals] = {}  # Only for a live job.


class State(StrEnum):
    running = "running"
    stopped = "stopped"  # by a signal
    ended = "ended"
    not_started = "not-started"  # With --worker-port, the leader starts last.
    no_answer = "no-answer"  # from its node


CRASHES = [128 + signal.Signals[f"SIG{name}"] for name in ("SEGV", "BUS", "ILL", "FPE", "ABRT")]


def is_a_signals(exit_code: int) -> bool:
    """A wrapper script passes a signal on in such a code. `sys.exit(-1)` gives 255, and is none."""
    return 128 < exit_code < 128 + signal.NSIG


Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # as `time.time()` gives it
Returncode = Annotated[int, msgspec.Meta(ge=-127, le=255)]  # A negative one is a signal's.


class ChildFacts(msgspec.Struct, frozen=True, kw_only=True):
    """One child, with all its processes, as its node sees it."""

    rank: int
    node: int
    state: State
    description: str = ""  # as in "train.py (RANK 3, pid 4711) exited with code 1"
    # 0 unless it has failed, and then the code for the job. One that has failed may still run.
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    returncode: Returncode | None = None  # Its own, if it was started and has ended.
    # If it has failed, the error that it failed of. Otherwise one that it has shown since its last
    # collective, and may well have handled.
    error: Error | None = None
    lines: tuple[str, ...] = ()  # What to quote: its error, or the end of its standard error.
    age: float = 0  # The seconds since that error, or else since it ended.

    place: str = ""  # as in "all_reduce, from step, train.py:88", or else why we cannot tell
    frames: Frames = ()
    is_in_a_collective: bool = False  # as far as its stacks show
    records: tuple[Record, ...] = ()
    is_overdue: bool = False  # It has stopped touching its progress file.
    activity: int = 0  # It changes whenever the child runs.

    # When the ages were true, and how far off that may be. A node gives this by its own clock, if
    # the child runs. The leader puts it on the leader's.
    seen_at: float = 0
    uncertainty: float = 0

    @property
    def blame(self) -> Blame:
        return self.error.blame if self.error else Blame.itself

    @property
    def has_own_error(self) -> bool:
        """Whether it has an error that points at no other RANK. It need not have failed."""
        return self.error is not None and self.blame == Blame.itself

    @property
    def has_finished(self) -> bool:
        return self.state == State.ended and not self.exit_code

    @property
    def is_a_cause(self) -> bool:
        """Whether it has failed, and nothing in its error points at another RANK."""
        return bool(self.exit_code) and self.blame == Blame.itself

    @property
    def is_a_victim(self) -> bool:
        return self.blame.is_a_victims and not self.has_finished

    @property
    def was_killed_from_outside(self) -> bool:
        """A crash may be the job's own bug, which every RANK then has. Any other signal is not."""
        return is_a_signals(self.exit_code) and self.exit_code not in CRASHES

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for another RANK, or did until that failed."""
        if self.is_a_victim:
            return True
        if self.state != State.running:
            return False
        return self.is_in_a_collective or any(record.is_waiting for record in self.records)
