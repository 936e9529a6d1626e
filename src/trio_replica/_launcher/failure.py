"""Why an attempt failed, as every node tells it."""

import logging
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from trio_replica import LossReason, RankLost, printable
from trio_replica._util.logs import log

from .children import ChildRecord
from .diagnosis.facts import Kind, Stacks
from .output.tail import TAIL_LINES
from .wording import describe_loss

logger = logging.getLogger("trio_replica.run")


class FailureData(msgspec.Struct):
    """The `data` of a launcher's `replica.fail()`."""

    exit_code: Annotated[int, msgspec.Meta(ge=1, le=255)]
    stderr: list[str] = []
    orderly: bool = False
    kind: Kind = Kind.launcher


@dataclass(frozen=True)
class Failure:
    message: str  # Others' text in it is already escaped, so any line break is our own.
    exit_code: int = 1
    rank: int | None = None
    host: str | None = None
    stderr: tuple[str, ...] = ()
    orderly: bool = False  # Nothing went wrong: the attempt was ended for a preempted node.
    kind: Kind = Kind.launcher
    child_rank: int | None = None  # The RANK whose ending is the cause, if one's is.
    error: str | None = None  # That child's error in one line, if it gave one.
    followed: tuple[str, ...] = ()  # Sentences about the failures that this one led to.
    stacks: Stacks = field(default_factory=Stacks)

    @staticmethod
    def from_loss(lost: RankLost) -> "Failure":
        if lost.reason == LossReason.RAISED:
            try:
                report = msgspec.convert(lost.data, FailureData)
            except msgspec.ValidationError:
                pass
            else:
                return Failure(
                    printable(f"node {lost.rank} on {lost.host}: {lost.detail}"),
                    report.exit_code,
                    lost.rank,
                    lost.host,
                    tuple(report.stderr[-TAIL_LINES:]),
                    report.orderly,
                    report.kind,
                )
        return Failure(describe_loss(lost), rank=lost.rank, host=lost.host, kind=Kind.node_lost)

    def log(self, heading: str, *, with_stderr: bool = True) -> None:
        facts = {"failed_rank": self.rank, "host": self.host, "exit_code": self.exit_code}
        lines = self.stderr if with_stderr else ()
        layout = {"lines": lines, "multiline": True}
        level = logging.WARNING if self.orderly else logging.ERROR
        log(logger, level, heading + self.message, {**facts, **layout})


def log_own_children(node_rank: int | None, children: list[ChildRecord], first: Failure) -> None:
    """The true culprit may be one of these, if it was slower to exit than its victims."""
    for child in children:
        lines = child.stderr.last_lines()
        shown_below = node_rank == first.rank and tuple(lines) == first.stderr
        log(
            logger,
            logging.INFO,
            f"on node {node_rank}, {child.describe()}",
            {
                "rank": node_rank,
                "pid": child.pid,
                "returncode": child.returncode,
                "lines": [] if shown_below or child.returncode == 0 else lines,
            },
        )
