"""Whether a worker and the leader have the same replica in mind.

A worker of another job, or one started with another model or size, could take a seat just as
well as the right one. The replica would then hang or give wrong answers, far from the cause. So
each `join` states its terms, and a difference is refused at once, with both values in the message.

The message says "seat 2" for rank 2, because the launcher shows it too, and there a rank is a
child's RANK.
"""

from .._events import RefusalReason
from .._util.text import clip
from .._wire.losses import Refusal
from .._wire.messages import CallOff, Join
from .._wire.values import json_text, same_json

# A launcher puts a digest of its command under this key. Ranks that were numbered or named on
# purpose may run different commands. With neither, only this tells two jobs at one address apart.
COMMAND_KEY = "trio_replica.command"
_SHOWN_KEYS = 5


def check_same_job(leader: Join, worker: Join | CallOff) -> None:
    """Raises `Refusal`."""
    # The name comes first, so that another job is told that and nothing more.
    if worker.name != leader.name:
        detail = _contrast("the name", repr(leader.name), repr(worker.name), worker)
        raise Refusal(RefusalReason.NAME, detail)
    if isinstance(worker, Join) and _is_another_unnamed_job(leader, worker):
        detail = f"{_who(worker)} runs another command than the leader, and has no name"
        raise Refusal(RefusalReason.NAME, detail)
    if worker.nnodes != leader.nnodes:
        detail = _contrast("the number of nodes", leader.nnodes, worker.nnodes, worker)
        raise Refusal(RefusalReason.NNODES, detail)
    if not (_is_automatic(worker) or 0 < worker.rank < leader.nnodes):
        detail = f"{worker.rank} is no worker's rank in {leader.nnodes} nodes"
        raise Refusal(RefusalReason.RANK, detail)


def check_same_config(leader: Join, worker: Join) -> None:
    """Raises `Refusal`."""
    unset = object()
    keys = [
        key
        for key in sorted(leader.config.keys() | worker.config.keys())
        if not same_json(leader.config.get(key, unset), worker.config.get(key, unset))
        if key != COMMAND_KEY
    ]
    if not keys:
        return
    shown = []
    for key in keys[:_SHOWN_KEYS]:
        ours, theirs = _setting(leader, key), _setting(worker, key)
        shown.append(_contrast(f"config {clip(key, 100)!r}", ours, theirs, worker))
    if len(keys) > _SHOWN_KEYS:
        shown.append(f"{len(keys) - _SHOWN_KEYS} more keys differ")
    raise Refusal(RefusalReason.CONFIG, "; ".join(shown))


def _is_automatic(worker: Join | CallOff) -> bool:
    return isinstance(worker, Join) and worker.automatic


def _who(worker: Join | CallOff) -> str:
    if _is_automatic(worker):
        return clip(worker.host, 255)
    return f"the worker for seat {worker.rank}"


def _contrast(what: str, ours: object, theirs: object, worker: Join | CallOff) -> str:
    return f"{what} is {ours} on the leader but {theirs} on {_who(worker)}"


def _is_another_unnamed_job(leader: Join, worker: Join) -> bool:
    if leader.name or not (leader.automatic or worker.automatic):
        return False
    ours, theirs = leader.config.get(COMMAND_KEY), worker.config.get(COMMAND_KEY)
    return None not in (ours, theirs) and ours != theirs


def _setting(join: Join, key: str) -> str:
    return clip(json_text(join.config[key]), 300) if key in join.config else "unset"
