"""The one record of why an attempt failed.

Some node makes it, and `announce` sends it with `replica.fail()`. The leader's verdict names the
first such cause, and every node reads that back with `from_loss`. The log, the report, `/status`
and the history all show this record.
"""

import logging
import socket
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from trio_replica import LossReason, RankLost, Replica, printable

from ...plumbing import clip
from ...wording import describe_loss
from .facts import Evidence, Frames, Returncode

logger = logging.getLogger("trio_replica.run")

# The reason for a `request_stop()` that only rules out a restart. A failure follows at once.
NO_RESTART = ""

_MOST_LINES = 20
_MOST_BYTES = 60 * 1024  # `replica.fail()` takes 64 KiB.
_SHOWN_RANGES = 16
LONGEST_PLACE = 300

_Node = Annotated[int, msgspec.Meta(ge=0, le=65535)]
NodeRanges = list[tuple[_Node, _Node]]
Ranges = tuple[tuple[int, int], ...]  # Each has its first and its last.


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


_EVIDENCE = {
    Evidence.exception: "the exception that Python raised",
    Evidence.output: "the last error in the child's output",
    Evidence.exit: "how the child ended",
    Evidence.stopped: "the state of the process",
    Evidence.collectives: "PyTorch's record of each RANK's collectives",
    Evidence.no_answer: "every other node has answered",
    Evidence.progress: "the RANKs' progress files",
    Evidence.waiting: "every other RANK was waiting for a peer",
    Evidence.finished: "every other RANK had finished",
}


class Group(msgspec.Struct, frozen=True):
    """The RANKs that are at one place."""

    ranks: Ranges
    place: str
    frames: Frames = ()  # of the first of them

    def describe(self) -> str:
        return f"{name_ranks(self.ranks)}: {clip(printable(self.place), LONGEST_PLACE)}"


class Suspect(msgspec.Struct, frozen=True):
    rank: int
    node: int
    host: str
    reason: str  # It continues "RANK 3 ...", as in "is stopped by a signal".

    def describe(self) -> str:
        return printable(f"RANK {self.rank} (node {self.node} on {self.host}) {self.reason}")


class Failure(msgspec.Struct, frozen=True):
    message: str  # Once it has been announced, others' text in it is escaped.
    exit_code: Annotated[int, msgspec.Meta(ge=1, le=255)] = 1
    kind: Kind = Kind.launcher
    evidence: Evidence = Evidence.launcher
    orderly: bool = False  # Nothing went wrong: the attempt was ended for a preempted node.
    ended_an_attempt: bool = False  # If not, it is this launcher's own trouble.

    # Who is to blame. If the cause is unknown or the job's own, there is no node.
    node: _Node | None = None  # that of the cause, or else of the first suspect
    host: str | None = None
    is_alone: bool = False  # The evidence is against that node's children, and no other's.
    gives_up_its_seat: bool = False
    ranks: Ranges = ()  # Those whose ending is the cause. Several are named only if they are most.
    suspects: tuple[Suspect, ...] = ()

    # What is known besides
    error: str | None = None  # That child's error in one line, if it gave one.
    lines: tuple[str, ...] = ()  # What to quote.
    age: float = 0  # The seconds from the start of the trouble until it was announced.
    groups: tuple[Group, ...] = ()
    followed: tuple[str, ...] = ()  # Sentences about the failures that this one led to.
    # With their RANKs, those of the children that are known to have ended before the replica did.
    returncodes: tuple[tuple[int, Returncode], ...] = ()
    stopped: NodeRanges = []  # The nodes that are known to have no children left.

    @property
    def rank(self) -> int | None:
        """The one RANK whose ending is the cause, if there is one."""
        return self.ranks[0][0] if self.ranks and self.node is not None else None

    @staticmethod
    def on_node(node: int, detail: str, host: str | None = None, **fields: Any) -> "Failure":
        """`host` is ours by default."""
        host = socket.gethostname() if host is None else host
        return Failure(on_node(node, host, detail), node=node, host=host, **fields)

    def announce(self, replica: Replica, *, final: bool = False) -> None:
        """Fail the replica with this, leaving out the least that makes it fit."""
        whole = replace(self, message="")
        no_groups = replace(whole, groups=())
        no_lines = replace(no_groups, lines=(), returncodes=())
        bare = replace(no_lines, ranks=self.ranks[:1], suspects=(), followed=(), stopped=[])
        for data in whole, no_groups, no_lines, bare:
            if len(msgspec.json.encode(data)) <= _MOST_BYTES:
                break
        replica.fail(self.message, data=msgspec.to_builtins(data), final=final)

    @staticmethod
    def from_loss(lost: RankLost, silence_timeout: float) -> "Failure":
        failure = Failure(describe_loss(lost), node=lost.rank, host=lost.host)
        if lost.reason != LossReason.RAISED:
            stopped = [(lost.rank, lost.rank)] if _left_no_children(lost) else []
            age = silence_timeout if lost.reason == LossReason.SILENT else 0
            failure = replace(failure, kind=Kind.node_lost, stopped=stopped, age=age)
        else:
            with suppress(msgspec.ValidationError):  # That launcher may have raised an exception.
                announced = msgspec.convert(lost.data, Failure)
                failure = replace(announced, message=printable(lost.detail))
        if lost.final or failure.node not in lost.leaving:  # It heard too late, or need not go.
            failure = replace(failure, gives_up_its_seat=False)
        return replace(failure, lines=failure.lines[-_MOST_LINES:], ended_an_attempt=True)

    def details(self) -> list[str]:
        """What is known besides the cause, as lines that are safe to show."""
        lines = [f"suspect: {suspect.describe()}" for suspect in self.suspects]
        if self.evidence in _EVIDENCE:
            lines.append(f"evidence: {_EVIDENCE[self.evidence]}")
        lines += [group.describe() for group in self.groups]
        return lines + [printable(f"then: {sentence}") for sentence in self.followed]

    def log(self, heading: str, *, in_full: bool = True) -> None:
        facts = {
            "failed_rank": self.node,
            "host": self.host,
            "exit_code": self.exit_code,
            "kind": self.kind,
            "evidence": self.evidence,
            "child_rank": self.rank,
            "suspects": [suspect.rank for suspect in self.suspects],
        }
        layout = {
            "lines": self.lines if in_full else (),
            "details": self.details() if in_full else (),
            "multiline": True,
        }
        level = logging.WARNING if self.orderly else logging.ERROR
        logger.log(level, heading + self.message, extra={**facts, **layout})


def _left_no_children(lost: RankLost) -> bool:
    """A launcher leaves only once it has stopped its children, and they die if it is killed.

    A killed launcher's kernel closes the connection in order. A reset may come from a firewall, or
    from a node that was cut off and has given up on us, so that proves nothing.
    """
    return lost.closed_in_order or lost.reason in (LossReason.CANCELLED, LossReason.LEFT)


def on_node(node: int, host: str, detail: str) -> str:
    return f"node {node} on {host}: {detail}"


def name_ranks(ranges: Iterable[tuple[int, int]]) -> str:
    """As in "RANKs 0-2, 5". The ranges may be a peer's, so they are counted and never expanded."""
    ranges = list(ranges)
    counts = [last - first + 1 for first, last in ranges]
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:_SHOWN_RANGES])
    if unshown := sum(counts[_SHOWN_RANGES:]):
        text += f" and {unshown} more"
    return f"RANK {text}" if sum(counts) == 1 else f"RANKs {text}"


# A live job


STACKS_QUESTION = "stacks, version 2"  # A leader answers this with a `Survey`.


class Survey(msgspec.Struct, frozen=True):
    """What `status --stacks` shows."""

    groups: tuple[Group, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    behind: tuple[Suspect, ...] = ()  # Others wait for them, but they may be at work.
    slow: tuple[Suspect, ...] = ()

    def describe(self) -> str:
        lines = [f"suspect: {each.describe()}" for each in self.suspects]
        lines += [f"behind: {each.describe()}" for each in self.behind]
        lines += [f"slow: {each.describe()}" for each in self.slow]
        for group in self.groups:
            lines.append(group.describe())
            lines += [f"    {each.file}:{each.line} in {each.function}" for each in group.frames]
        return "\n".join(map(printable, lines))
