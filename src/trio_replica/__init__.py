"""One trio block that assembles a multi-node replica and fails it as a whole."""

import importlib as _importlib
import typing as _typing

from ._admission.status import RankStatus, SpareStatus, Status, ask_leader, query_status
from ._block import open_replica
from ._config.rendezvous import Rendezvous
from ._config.settings import ReplicaOptions
from ._errors import (
    AssemblyTimeout,
    BindError,
    CollectiveMismatch,
    JoinRefused,
    LeaderUnreachable,
    NotNeeded,
    RankLost,
    ReplicaError,
)
from ._events import (
    Arrived,
    Assembled,
    Departed,
    Dropped,
    Ended,
    Ending,
    EndingKind,
    Event,
    Joined,
    Listening,
    LossReason,
    RefusalReason,
    Refused,
    Restarting,
    StandingBy,
    Waiting,
)
from ._process.child import Child, ChildStuck, open_child
from ._replica.channel import Channel, Message
from ._replica.replica import Member, Replica
from ._restart.run import run_replica
from ._util.text import format_ranks, printable

__all__ = [
    "Arrived",
    "Assembled",
    "AssemblyTimeout",
    "BindError",
    "Channel",
    "Child",
    "ChildStuck",
    "CollectiveMismatch",
    "Departed",
    "Dropped",
    "Ended",
    "Ending",
    "EndingKind",
    "Event",
    "JoinRefused",
    "Joined",
    "LeaderUnreachable",
    "Listening",
    "LossReason",
    "Member",
    "Message",
    "NotNeeded",
    "RankLost",
    "RankStatus",
    "RefusalReason",
    "Refused",
    "Rendezvous",
    "Replica",
    "ReplicaError",
    "ReplicaOptions",
    "Restarting",
    "SpareStatus",
    "StandingBy",
    "Status",
    "Waiting",
    "ask_leader",
    "format_ranks",
    "open_child",
    "open_replica",
    "printable",
    "query_status",
    "run_replica",
]

# Tracebacks and pickles should name the public module, not the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> object:
        """The adapters are imported on first use, since asyncio is slow to import."""
        if name in ("aio", "blocking"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
