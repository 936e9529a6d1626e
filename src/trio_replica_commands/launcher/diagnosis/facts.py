"""What nodes tell each other about their children. All text in these is a child's or a peer's."""

from enum import StrEnum
from typing import Annotated

import msgspec


class Frame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str


Frames = tuple[Frame, ...]  # The innermost comes first.


NOT_STARTED = "not started"  # A stack's `problem`. With --worker-port, the leader starts last.


class Stack(msgspec.Struct, frozen=True):
    """Where one child is."""

    frames: Frames = ()
    problem: str = ""  # Why there are no frames, as in "no Python process".


class StackGroup(msgspec.Struct, frozen=True):
    """The RANKs that are at one place, such as "all_reduce, from train.py:88"."""

    ranks: tuple[tuple[int, int], ...]  # Ranges, each with its first and its last.
    place: str
    frames: Frames = ()


class Suspect(msgspec.Struct, frozen=True):
    rank: int
    node: int
    host: str
    reason: str  # It continues "RANK 3 ...", as in "is stopped by a signal".


class Stacks(msgspec.Struct, frozen=True):
    """Where every child of the job is, and which of them stand out."""

    groups: tuple[StackGroup, ...] = ()
    suspects: tuple[Suspect, ...] = ()


STACKS_QUESTION = "stacks, version 1"  # A leader answers this with `Stacks`.


class Blame(StrEnum):
    """What a child's error says about whose fault it is."""

    itself = "itself"
    unclear = "unclear"  # It lost some connection, or lost a peer while it handled an error.
    peer = "peer"  # It lost a connection to another RANK, or they disagreed about a collective.
    timeout = "timeout"  # It gave up waiting for another RANK.


class Quote(msgspec.Struct, frozen=True):
    """The error that started a child's failure."""

    headline: str  # One line, as in "ValueError: bad batch".
    lines: tuple[str, ...]  # What to show of it.
    blame: Blame
    frames: Frames = ()
    lines_since: int = 0  # How many the child has written after it.


class Kind(StrEnum):
    """What ended an attempt. `report.json` stores these words."""

    child = "child"  # A child exited, was killed, or could not be started.
    hang = "hang"
    probe = "probe"
    drain = "drain"
    signal = "signal"  # to a launcher
    preemption = "preemption"
    before_attempt = "before-attempt"
    node_lost = "node-lost"
    launcher = "launcher"  # Trouble of its own, such as a child that cannot be killed.


Returncode = Annotated[int, msgspec.Meta(ge=-127, le=255)]  # A negative one is a signal's.


class ChildFacts(msgspec.Struct, frozen=True, kw_only=True):
    """One child, as its node sees it."""

    rank: int
    node: int
    description: str  # as in "train.py (RANK 3, pid 4711) exited with code 1"
    # `None` while it runs, 0 if it has ended well, and otherwise the code for the job.
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] | None
    returncode: Returncode | None = None  # Its own, if it was started and has ended.
    lines: tuple[str, ...] = ()  # Its error, or else the end of its standard error.
    error: str | None = None  # If it is still running, only an error that it has just written.
    blame: Blame = Blame.itself
    stack: Stack = Stack()  # For a child that has ended, where it was when it failed.
    is_stopped: bool = False
    is_overdue: bool = False  # It has stopped touching its progress file.

    @property
    def is_a_cause(self) -> bool:
        """Whether it has failed, and nothing suggests that another RANK is to blame."""
        return bool(self.exit_code) and self.blame == Blame.itself

    @property
    def is_a_victim(self) -> bool:
        return bool(self.exit_code) and self.blame in (Blame.peer, Blame.timeout)


class Alarm(msgspec.Struct, frozen=True):
    """A failure in which no child has ended: a hang, or a probe that failed."""

    kind: Kind
    node: int
    detail: str
    lines: tuple[str, ...] = ()
