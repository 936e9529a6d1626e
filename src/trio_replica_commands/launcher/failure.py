"""Why an attempt failed, as every node tells it."""

import logging
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from trio_replica import LossReason, RankLost, Replica, printable
from trio_replica.launching import from_ranges
from trio_replica_commands.wording import describe_loss

from .children import ChildRecord
from .diagnosis.facts import Kind, Returncode, Stacks
from .stacks.groups import describe_groups, describe_suspects

logger = logging.getLogger("trio_replica.run")

# The reason for a `request_stop()` that only rules out a restart. A failure follows at once.
NO_RESTART = ""

_MOST_LINES = 20
_MOST_BYTES = 60 * 1024  # `replica.fail()` takes 64 KiB.

_Node = Annotated[int, msgspec.Meta(ge=0, le=65535)]
NodeRanges = list[tuple[_Node, _Node]]


class FailureData(msgspec.Struct):
    """The `data` of a launcher's `replica.fail()`. The fields are explained in `Failure`."""

    exit_code: Annotated[int, msgspec.Meta(ge=1, le=255)]
    stderr: list[str] = []
    orderly: bool = False
    kind: Kind = Kind.launcher
    # The node to blame, by rank and host. With `None`, it is the one that called `fail()`, and
    # its name is yet to be put before the detail.
    node: tuple[int, str] | None = None
    child_rank: int | None = None
    error: str | None = None
    followed: list[str] = []
    stacks: Stacks = Stacks()
    returncodes: list[tuple[int, Returncode]] = []
    stopped: NodeRanges = []

    def fail_replica(self, replica: Replica, detail: str, *, final: bool = False) -> None:
        """Fail the replica with this, leaving out the least that makes it fit."""
        no_groups = msgspec.structs.replace(self, stacks=Stacks((), self.stacks.suspects))
        no_lines = msgspec.structs.replace(no_groups, stderr=[], returncodes=[])
        bare = FailureData(self.exit_code, [], self.orderly, self.kind, self.node, self.child_rank)
        choices = self, no_groups, no_lines, bare
        data = next(each for each in choices if len(msgspec.json.encode(each)) <= _MOST_BYTES)
        replica.fail(detail, data=msgspec.to_builtins(data), final=final)


@dataclass(frozen=True)
class Failure:
    message: str  # Others' text in it is already escaped, so any line break is our own.
    exit_code: int = 1
    rank: int | None = None  # The node of the cause, or else of the first suspect.
    host: str | None = None
    stderr: tuple[str, ...] = ()
    orderly: bool = False  # Nothing went wrong: the attempt was ended for a preempted node.
    kind: Kind = Kind.launcher
    child_rank: int | None = None  # The RANK whose ending is the cause, if one's is.
    error: str | None = None  # That child's error in one line, if it gave one.
    followed: tuple[str, ...] = ()  # Sentences about the failures that this one led to.
    stacks: Stacks = field(default_factory=Stacks)
    # By RANK, those of the children that are known to have ended before the replica did.
    returncodes: dict[int, int] = field(default_factory=dict)
    stopped: frozenset[int] = frozenset()  # The nodes that are known to have no children left.

    @staticmethod
    def from_loss(lost: RankLost) -> "Failure":
        if lost.reason != LossReason.RAISED:
            return Failure(
                describe_loss(lost),
                rank=lost.rank,
                host=lost.host,
                kind=Kind.node_lost,
                stopped=frozenset([lost.rank] if _left_no_children(lost) else []),
            )
        try:
            data = msgspec.convert(lost.data, FailureData)
        except msgspec.ValidationError:
            return Failure(describe_loss(lost), rank=lost.rank, host=lost.host)
        rank, host = data.node or (lost.rank, lost.host)
        return Failure(
            message=printable(lost.detail if data.node else on_node(rank, host, lost.detail)),
            exit_code=data.exit_code,
            rank=rank,
            host=host,
            stderr=tuple(data.stderr[-_MOST_LINES:]),
            orderly=data.orderly,
            kind=data.kind,
            child_rank=data.child_rank,
            error=data.error,
            followed=tuple(data.followed),
            stacks=data.stacks,
            returncodes=dict(data.returncodes),
            stopped=frozenset(from_ranges(data.stopped)),
        )

    def details(self) -> list[str]:
        """What is known besides the cause, as lines that are safe to show."""
        lines = describe_suspects(self.stacks) + describe_groups(self.stacks.groups)
        lines += [f"then: {sentence}" for sentence in self.followed]
        return list(map(printable, lines))

    def log(self, heading: str, *, with_stderr: bool = True) -> None:
        facts = {
            "failed_rank": self.rank,
            "host": self.host,
            "exit_code": self.exit_code,
            "kind": self.kind,
            "child_rank": self.child_rank,
            "suspects": [suspect.rank for suspect in self.stacks.suspects],
        }
        layout = {
            "lines": self.stderr if with_stderr else (),
            "details": self.details() if with_stderr else (),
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


def on_node(rank: int, host: str, detail: str) -> str:
    return f"node {rank} on {host}: {detail}"


def log_own_children(node_rank: int | None, children: list[ChildRecord], first: Failure) -> None:
    """The account of a failure is brief, and was made before our SIGTERM. These add to it."""
    for child in children:
        lines = child.last_words()
        shown_below = node_rank == first.rank and tuple(lines) == first.stderr
        logger.info(
            f"on node {node_rank}, {child.describe()}",
            extra={
                "rank": node_rank,
                "pid": child.pid,
                "returncode": child.returncode,
                "lines": [] if shown_below or child.returncode == 0 else lines,
            },
        )
