"""Writing an attempt's `report.json`, and each RANK's `stacks.txt`, once its children have gone.

By then the replica has ended, so a node can no longer ask the others how their children ended. But
nodes often share the folder. So each leaves its own part there, which `report_merging` joins.
"""

import logging
import socket
import time

from trio_replica_commands.plumbing import try_to_write
from trio_replica_commands.signals import signal_name

from ..children import ChildRecord, Children
from ..output.log_files import rank_folder
from ..placement import Placement
from . import report_format as format
from .failure import Failure
from .report_merging import write_merged

logger = logging.getLogger("trio_replica.run")


async def write_report(
    children: Children, failure: Failure | None, started: float, *, serves: bool, max_restarts: int
) -> None:
    """`started` is `time.time()` at the assembly."""
    folder, placement = children.log_folder, children.placement
    assert folder is not None and placement is not None
    report = format.Report(
        name=placement.name,
        replica_id=placement.replica_id,
        attempt=placement.attempt,
        outcome="succeeded" if failure is None else "preempted" if failure.orderly else "failed",
        cause=_cause(failure, placement.world_size) if failure else None,
        suspects=format.suspects(failure.suspects) if failure else [],
        stacks=format.groups(failure.groups, placement.world_size) if failure else [],
        run_started_at=format.moment(placement.run_started / 1e6),
        started_at=format.moment(started),
        ended_at=format.moment(time.time()),
        restarts=format.Restarts(placement.restarts_spent, max_restarts),
        nnodes=placement.nnodes,
        ranks=_as_heard_of(placement, failure, serves),
    )
    launched = {child.rank: child for child in children.launched()}
    node = placement.node_rank
    ours = [_as_seen(rank, node, launched.get(rank)) for rank in placement.ranks_by_node[node]]

    def write() -> None:
        write_merged(folder, report, ours)
        for rank, child in launched.items():
            if child.dump:
                file = rank_folder(folder, rank) / "stacks.txt"
                file.write_text(child.dump, "utf-8")

    cause = await try_to_write(write)
    if cause is not None:
        logger.warning(f"cannot write the report in {folder}: {cause}")


def _cause(failure: Failure, size: int) -> format.Cause:
    return format.Cause(
        kind=failure.kind.value,
        message=failure.message,
        exit_code=failure.exit_code,
        node=failure.node,
        host=failure.host,
        rank=failure.rank,
        error=failure.error,
        lines=list(failure.lines),
        followed=list(failure.followed),
        evidence=failure.evidence.value,
        ranks=format.ranks(failure.ranks, size),
        gave_up_its_seat=failure.gives_up_its_seat,
    )


def _as_heard_of(placement: Placement, failure: Failure | None, serves: bool) -> list[format.Rank]:
    """Every RANK, with what the end of the replica tells of it."""
    ranks = [
        format.Rank(rank=rank, node=node)
        for node, on_node in enumerate(placement.ranks_by_node)
        for rank in on_node
    ]
    returncodes = dict(failure.returncodes) if failure else {}
    for each in ranks:
        if failure is None and not serves:
            each.ending, each.exit_code = "exited", 0
        elif each.rank in returncodes:
            _set_ending(each, returncodes[each.rank])
    return ranks


def _as_seen(rank: int, node: int, child: ChildRecord | None) -> format.Rank:
    seen = format.Rank(rank=rank, node=node, host=socket.gethostname(), ending="not-started")
    if child is None or child.started_at is None:
        seen.error = child.describe() if child else None
        return seen
    seen.pid, seen.started_at = child.pid, format.moment(child.started_at)
    seen.signals_sent, seen.error = list(map(signal_name, child.signals)), child.error
    if child.returncode is None:
        seen.ending = "stuck" if child.stuck else "unknown"
    else:
        _set_ending(seen, child.returncode)
        seen.ended_at = format.moment(child.ended_at or time.time())
    return seen


def _set_ending(rank: format.Rank, returncode: int) -> None:
    if returncode >= 0:
        rank.ending, rank.exit_code = "exited", returncode
    else:
        rank.ending, rank.exit_code = "killed", 128 - returncode
        rank.signal = signal_name(-returncode)
