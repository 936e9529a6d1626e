"""What started this process, for a launcher that has defaults of its own to choose."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from .environment import find_sources
from .undetected import find_undetected

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """The scheduler or launcher that started this process, as its variables describe it.

    A field is `None` if the variables do not give it, or if the one that should is malformed.
    `Rendezvous.from_env` says what is wrong with such a variable, if it is needed after all.

    Attributes:
        label: What people call it, as in `"Slurm"`.
        rank: This process's place in its job.
        nnodes: How many processes that job has.
        addr: Where that job's leader would listen, as `host:port`.
        spans_hosts: Whether the job's processes are on several hosts.
        advice: Empty, unless this is a scheduler whose variables are not read. Then it says how to
            set `TRIO_REPLICA_ADDR`, `TRIO_REPLICA_RANK` and `TRIO_REPLICA_NNODES` under it.
    """

    label: str
    rank: int | None = None
    nnodes: int | None = None
    addr: str | None = None
    spans_hosts: bool | None = None
    advice: str = ""


def find_scheduler(environ: Mapping[str, str] = os.environ) -> Scheduler | None:
    """Return the innermost scheduler that shows in `environ`, or `None` if there is none.

    The `TRIO_REPLICA_` variables play no part in this, though they win in `Rendezvous.from_env`.
    """
    _, *sources = find_sources(environ)
    for source in sources:
        rank = _unless_malformed(source.rank)
        return Scheduler(
            label=source.label,
            rank=rank if isinstance(rank, int) else None,
            nnodes=_unless_malformed(source.nnodes),
            addr=_unless_malformed(source.addr),
            spans_hosts=_unless_malformed(source.spans_hosts),
        )
    undetected = find_undetected(environ)
    if undetected is None:
        return None
    label, advice = undetected
    return Scheduler(label=label, advice=advice)


def _unless_malformed(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except ValueError:
        return None
