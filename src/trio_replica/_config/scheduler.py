"""What started this process, for a launcher that has defaults of its own to choose."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .environment import find_sources
from .undetected import find_undetected


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """The scheduler or launcher that started this process, as its variables describe it.

    A field is `None` if the variables do not give it, or if the one that should is malformed.

    Attributes:
        label: What people call it, as in `"Slurm"`.
        rank: This process's place in its job.
        nnodes: How many processes that job has.
        addr: Where that job's leader would listen, as `host:port`.
        spans_hosts: Whether the job's processes are on several hosts.
        malformed: What is wrong with each malformed variable, under the name of its field. That
            need not be an error, since your user may have given the setting in another way.
        advice: Empty, unless a scheduler whose variables are not read shows too. Then it says how
            to set `TRIO_REPLICA_ADDR`, `TRIO_REPLICA_RANK` and `TRIO_REPLICA_NNODES` under that.
    """

    label: str
    rank: int | None = None
    nnodes: int | None = None
    addr: str | None = None
    spans_hosts: bool | None = None
    malformed: Mapping[str, str] = field(default_factory=dict)
    advice: str = ""


def find_scheduler(environ: Mapping[str, str] | None = None) -> Scheduler | None:
    """Return the innermost scheduler that shows in `environ`, or `None` if there is none.

    `environ` defaults to `os.environ`. The `TRIO_REPLICA_` variables play no part in this, though
    they win in `Rendezvous.from_env`.
    """
    if environ is None:
        environ = os.environ
    _, *sources = find_sources(environ)
    unread, advice = find_undetected(environ) or ("", "")
    if not sources:
        return Scheduler(label=unread, advice=advice) if unread else None
    fields: dict[str, Any] = {}
    malformed = {}
    for name in "rank", "nnodes", "addr", "spans_hosts":
        try:
            fields[name] = getattr(sources[0], name)()
        except ValueError as error:
            malformed[name] = str(error)
    return Scheduler(label=sources[0].label, malformed=malformed, advice=advice, **fields)
