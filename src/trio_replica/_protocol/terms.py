"""Whether a worker and the leader have the same replica in mind.

A worker of another job, or one started with another model or size, could take a seat just as
well as the right one. The replica would then hang or give wrong answers, far from the cause. So
each `join` states its terms, and a difference is refused at once, with both values in the message.

The message says "seat 2" for rank 2, because the launcher shows it too, and there a rank is a
child's RANK.
"""

from .._events import RefusalReason
from .._util.text import clip
from .messages import Join
from .values import json_text, same_json

# A rank with this key in its config has come only to say that the job was asked to stop. That is
# how `run_replica` passes on a request which came too late for the last assembly to hear of it.
STOPPED_KEY = "trio_replica.stopped"
# With this as that key's value, a leader has given up, and has come only to tell its spares.
FOR_SPARES = "for spares"
# A launcher puts a digest of its command under this key. Ranks that were numbered or named on
# purpose may run different commands. With neither, only this tells two jobs at one address apart.
COMMAND_KEY = "trio_replica.command"
_SHOWN_KEYS = 5


def is_for_the_next_leader(leader: Join, worker: Join) -> bool:
    """Whether `worker` should dial again, because this leader has nothing to say to it."""
    was_a_spare = worker.previous is not None and worker.previous.rank is None
    return leader.config.get(STOPPED_KEY) == FOR_SPARES and not was_a_spare


def disagreement(leader: Join, worker: Join) -> tuple[RefusalReason, str] | None:
    who = f"the worker for seat {worker.rank}"
    if worker.automatic:
        who = clip(worker.host, 255)

    def contrast(what: str, ours: object, theirs: object) -> str:
        return f"{what} is {ours} on the leader but {theirs} on {who}"

    # The name comes first, so that another job is told that and nothing more.
    if worker.name != leader.name:
        return RefusalReason.NAME, contrast("the name", repr(leader.name), repr(worker.name))
    if _is_another_unnamed_job(leader, worker):
        return RefusalReason.NAME, f"{who} runs another command than the leader, and has no name"
    if worker.nnodes != leader.nnodes:
        return RefusalReason.NNODES, contrast("the number of nodes", leader.nnodes, worker.nnodes)
    if not (worker.automatic or 0 < worker.rank < leader.nnodes):
        return RefusalReason.RANK, f"{worker.rank} is no worker's rank in {leader.nnodes} nodes"
    if leader.config.get(STOPPED_KEY) == FOR_SPARES:
        return RefusalReason.STOPPED, "the replica failed, and its leader will not re-form it"
    if STOPPED_KEY in leader.config or STOPPED_KEY in worker.config:
        return RefusalReason.STOPPED, "the job was asked to stop, so the replica will not re-form"
    unset = object()
    keys = [
        key
        for key in sorted(leader.config.keys() | worker.config.keys())
        if not same_json(leader.config.get(key, unset), worker.config.get(key, unset))
        if key != COMMAND_KEY
    ]
    if not keys:
        return None
    shown = [
        contrast(f"config {clip(key, 100)!r}", _setting(leader, key), _setting(worker, key))
        for key in keys[:_SHOWN_KEYS]
    ]
    if len(keys) > _SHOWN_KEYS:
        shown.append(f"{len(keys) - _SHOWN_KEYS} more keys differ")
    return RefusalReason.CONFIG, "; ".join(shown)


def _is_another_unnamed_job(leader: Join, worker: Join) -> bool:
    if leader.name or not (leader.automatic or worker.automatic):
        return False
    ours, theirs = leader.config.get(COMMAND_KEY), worker.config.get(COMMAND_KEY)
    return None not in (ours, theirs) and ours != theirs


def _setting(join: Join, key: str) -> str:
    return clip(json_text(join.config[key]), 300) if key in join.config else "unset"
