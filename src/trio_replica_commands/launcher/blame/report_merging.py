"""One `report.json` from the nodes that share a folder. Everything here blocks.

The replica has ended, so a node cannot know which others share its folder, or will ever write. Each
leaves its own part in `.report/`, and sees to it that the report has that part before it goes.

A node that merges starts from the report that is there, and reads only the parts that it lacks.
After writing, it looks for new parts again. So whichever node writes last has them all, and that
takes no lock. The leader's part comes with its account of the attempt, which replaces any other.

Nodes that end at the same moment would still each read every part. To save that work, one merges
while the others wait for it. They wait only briefly, since it may have died.
"""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from .failure import Kind
from .report_format import Rank, Report

T = TypeVar("T")

_TURN_SECONDS = 1
_POLL_SECONDS = 0.02


def write_merged(folder: Path, report: Report, ours: list[Rank]) -> None:
    """`report` is the attempt as this node knows it, and `ours` are its own children."""
    node, parts = ours[0].node, folder / ".report"
    parts.mkdir(exist_ok=True)
    if node == 0:  # This goes first, so whoever finds the leader's part finds its account too.
        _replace(parts / "account", report, parts)
    _replace(parts / f"{node}.json", ours, parts)

    # Each turn has a lock of its own, so a dead node's lock never has to be broken. We pass to
    # the next turn only if another node has taken this one, so there are at most `nnodes` turns.
    for turn in itertools.count():
        lock = parts / f"turn-{turn}"
        try:
            lock.mkdir()  # NFS does this atomically, and may have no `flock`.
            break
        except FileExistsError:
            _wait_for_release(lock)
        written = _read_report(folder / "report.json", report)
        if written and node in _nodes_in(written) and not _knows_better(report, written):
            return
    try:
        _merge(folder, report, ours)
    finally:
        with suppress(OSError):
            lock.rmdir()


def _wait_for_release(lock: Path) -> None:
    deadline = time.monotonic() + _TURN_SECONDS
    while lock.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _merge(folder: Path, report: Report, ours: list[Rank]) -> None:
    parts = folder / ".report"
    account, seen = report, {}
    if written := _read_report(folder / "report.json", report):
        seen = {each.rank: each for each in written.ranks if _is_first_hand(each)}
        if not _knows_better(report, written):
            account = written
    seen |= {each.rank: each for each in ours}
    if ours[0].node == 0:
        account = report

    merged = {f"{each.node}.json" for each in seen.values()}
    new = _names_of_parts(parts) - merged
    while True:
        for name in new:
            theirs = _read(parts / name, list[Rank]) or []  # A bad part must not cost the report.
            seen |= {each.rank: each for each in theirs}
        if "0.json" in new:
            account = _read_report(parts / "account", report) or account
        merged |= new
        ranks = [seen.get(each.rank, each) for each in account.ranks]
        whole = msgspec.structs.replace(account, ranks=ranks, ended_at=report.ended_at)
        _replace(folder / "report.json", whole, parts)
        new = _names_of_parts(parts) - merged
        if not new:
            return


def _knows_better(ours: Report, written: Report) -> bool:
    """A node that is cut off blames the leader, so any other cause is likelier to be right."""
    is_the_leaders = 0 in _nodes_in(written)
    return not is_the_leaders and _lost_the_leader(written) and not _lost_the_leader(ours)


def _lost_the_leader(report: Report) -> bool:
    cause = report.cause
    return cause is not None and cause.kind == Kind.node_lost and cause.node == 0


def _nodes_in(report: Report) -> set[int]:
    return {each.node for each in report.ranks if _is_first_hand(each)}


def _is_first_hand(rank: Rank) -> bool:
    """Only a RANK's own node fills in its `host`."""
    return rank.host is not None


def _names_of_parts(parts: Path) -> set[str]:
    return {name for name in os.listdir(parts) if name.endswith(".json")}


def _read_report(path: Path, ours: Report) -> Report | None:
    report = _read(path, Report)
    return report if report and report.replica_id == ours.replica_id else None


def _read(path: Path, kind: type[T]) -> T | None:
    import json  # Unlike msgspec, it reads the lone surrogates of a name that is not UTF-8.

    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError):
        return None


def _replace(path: Path, content: object, temporary_folder: Path) -> None:
    import json  # Unlike msgspec, it can write pure ASCII, which no terminal misreads.

    temporary = temporary_folder / f"{os.urandom(8).hex()}.tmp"
    try:
        with temporary.open("x") as file:
            file.write(json.dumps(msgspec.to_builtins(content), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
