"""Version 1 of `report.json`, as docs/launcher/failures.md explains it.

Users keep these files, so a field may be added here but never changed or removed. It needs a
default, so that an older file still opens. That is why these are not the records that nodes send
each other, which any release may change.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from trio_replica.launching import from_ranges

from . import failure

VERSION = 1


class Frame(Struct):
    file: str
    line: int
    function: str


class StackGroup(Struct):
    ranks: list[int]
    place: str
    frames: list[Frame]


class Suspect(Struct):
    rank: int
    node: int
    host: str
    reason: str


class Cause(Struct, kw_only=True):
    kind: str
    message: str
    exit_code: int
    node: int | None
    host: str | None
    rank: int | None
    error: str | None
    lines: list[str]
    followed: list[str]
    evidence: str | None = None
    ranks: list[int] = []
    gave_up_its_seat: bool = False


class Rank(Struct, kw_only=True):
    rank: int
    node: int
    ending: Literal["exited", "killed", "not-started", "stuck", "unknown"] = "unknown"
    host: str | None = None
    pid: int | None = None
    exit_code: int | None = None
    signal: str | None = None
    signals_sent: list[str] = []
    error: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None


class Restarts(Struct):
    spent: int
    allowed: int


class Report(Struct, kw_only=True):
    version: int = VERSION
    name: str
    replica_id: str
    attempt: int
    outcome: Literal["succeeded", "failed", "preempted"]
    cause: Cause | None
    suspects: list[Suspect]
    stacks: list[StackGroup]
    run_started_at: datetime
    started_at: datetime
    ended_at: datetime
    restarts: Restarts
    nnodes: int
    ranks: list[Rank]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def suspects(found: Iterable[failure.Suspect]) -> list[Suspect]:
    return [Suspect(each.rank, each.node, each.host, each.reason) for each in found]


def ranks(ranges: failure.Ranges, size: int) -> list[int]:
    """`size` bounds the RANKs, whatever ranges a peer has sent."""
    return list(from_ranges((max(first, 0), min(last, size - 1)) for first, last in ranges))


def groups(found: Iterable[failure.Group], size: int) -> list[StackGroup]:
    return [
        StackGroup(
            ranks(group.ranks, size),
            group.place,
            [Frame(frame.file, frame.line, frame.function) for frame in group.frames],
        )
        for group in found
    ]
