"""Passing on a stop that came too late for the leader to announce it.

A request to stop can cross a crash: by the time it reaches the leader, the verdict has gone out
and the connections are closed. The other ranks then restart. They would wait out their timeout
for the rank that stopped, or run the job again with its replacement.

The stop cannot wait for the next assembly, which never completes if the crashed node stays away.
So it travels in the handshake. A join is refused with the reason `STOPPED` if either side's config
has `STOPPED_KEY`, and both sides see that refusal. A worker uses it to tell the leader, and the
leader to tell each worker as it comes back.

Spares are told in the same way when the leader gives up for any reason. They have heard the
verdict, but not that it was the last.
"""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import trio

from .._core.block import open_replica
from .._errors import JoinRefused, ReplicaError
from .._events import EndingKind, Event, RefusalReason, Refused
from .._protocol.messages import End
from .._protocol.terms import FOR_SPARES, STOPPED_KEY
from .._util.text import from_ranges

# How long to wait for ranks that are still cleaning up after the last attempt.
_TELLING_SECONDS = 30
_SPARES_SECONDS = 2  # A spare has nothing to clean up, so it is dialling already.
_PROCESS_IS_GONE = (EndingKind.DISCONNECTED, EndingKind.SILENT, EndingKind.CANCELLED)


def rank_that_heard(event: Event) -> int | None:
    """The worker that knows of the stop, if `event` is the leader refusing one for it."""
    if isinstance(event, Refused) and event.reason == RefusalReason.STOPPED:
        return event.rank
    return None


def is_from_the_leader(error: Exception) -> bool:
    """Whether `error` is the leader refusing this worker, in order to tell it of a stop."""
    return isinstance(error, JoinRefused) and error.reason == RefusalReason.STOPPED


def ranks_to_tell(rank: int, nnodes: int, verdict: End | None) -> set[int]:
    """Those that `rank` can reach, and that can be expected to come back."""
    ranks = {0} if rank else set(range(1, nnodes))
    if verdict is not None and verdict.kind in _PROCESS_IS_GONE:
        ranks.discard(verdict.rank)
    return ranks.difference(from_ranges(verdict.leaving if verdict else ()))


async def tell(
    ranks: set[int], spare_hosts: Iterable[str], own_rank: int, options: Mapping[str, Any]
) -> None:
    """Return once `ranks` and the spares have heard, or cannot be told.

    `options` are `open_replica`'s.
    """
    ranks, spares = set(ranks), list(spare_hosts)
    if not ranks and not spares:
        return
    telling, spares_are_due = trio.CancelScope(), trio.current_time() + _SPARES_SECONDS

    def on_event(event: Event) -> None:
        if isinstance(event, Refused) and event.reason == RefusalReason.STOPPED:
            if event.rank in ranks:
                ranks.remove(event.rank)
            elif event.host in spares:
                spares.remove(event.host)
        if not ranks:
            telling.deadline = spares_are_due if spares else -math.inf

    ours = {
        "rank": own_rank,
        "preferred_rank": None,
        "config": {STOPPED_KEY: True if ranks else FOR_SPARES},
        "timeout": _TELLING_SECONDS,
        "on_event": on_event,
    }
    # Nobody gets a seat, so this block is never entered. On a worker, the refusal ends it.
    with contextlib.suppress(ReplicaError), telling:
        async with open_replica(**{**options, **ours}):
            pass
