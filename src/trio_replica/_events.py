"""What `on_event` is told, and the words for why things end."""

from dataclasses import dataclass
from enum import StrEnum

from ._util.address import Address


class LossReason(StrEnum):
    """Why a rank was lost."""

    DISCONNECTED = "disconnected"
    SILENT = "silent"
    RAISED = "raised"
    CANCELLED = "cancelled"
    LEFT = "left"
    PROTOCOL = "protocol"


class EndingKind(StrEnum):
    """How a replica ended: in one of the two good ways, or for a `LossReason`."""

    FINISHED = "finished"
    SHUTDOWN = "shutdown"
    DISCONNECTED = "disconnected"
    SILENT = "silent"
    RAISED = "raised"
    CANCELLED = "cancelled"
    LEFT = "left"
    PROTOCOL = "protocol"


class RefusalReason(StrEnum):
    """Why a worker was turned away. `other` is a reason that only a newer leader knows."""

    VERSION = "version"
    SECRET = "secret"
    TLS = "tls"
    NAME = "name"
    NNODES = "nnodes"
    RANK = "rank"
    CONFIG = "config"
    DUPLICATE = "duplicate"
    PROTOCOL = "protocol"
    STOPPED = "stopped"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Ending:
    """The first cause of a replica's end, and the rank where it lay."""

    kind: EndingKind
    rank: int
    detail: str


class Event:
    """The base of all events. More may be added, so ignore those that you do not know."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Listening(Event):
    """The leader has bound its port. `host` is `""` for all interfaces."""

    host: str
    port: int

    @property
    def addr(self) -> str:
        return str(Address(self.host, self.port))


@dataclass(frozen=True, slots=True)
class Joined(Event):
    """A worker took its seat. The leader hears of every worker, a worker of itself."""

    rank: int
    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class Arrived(Event):
    """A process reached the leader, and has no seat yet. `Joined` or `StandingBy` follows."""

    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class StandingBy(Event):
    """A process is a spare. The leader hears of every spare, a spare of itself."""

    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class Departed(Event):
    """The leader lost a process that had no seat. That ends nothing."""

    host: str
    pid: int
    reason: LossReason
    detail: str


@dataclass(frozen=True, slots=True)
class Refused(Event):
    """The leader turned someone away. `rank` is `None` if they did not get to claim one."""

    rank: int | None
    host: str
    reason: RefusalReason
    detail: str


@dataclass(frozen=True, slots=True)
class Dropped(Event):
    """A peer was lost before assembly, and may return."""

    rank: int
    host: str
    pid: int
    reason: LossReason
    detail: str


@dataclass(frozen=True, slots=True)
class Waiting(Event):
    """Assembly is taking a while. `joined` counts workers.

    A worker's `missing` holds the first 32 ranges, or just 0 while it cannot reach the leader.
    """

    joined: int
    nnodes: int
    missing: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Assembled(Event):
    """Everybody is there, and this rank's body is about to run."""

    id: str
    attempt: int


@dataclass(frozen=True, slots=True)
class Ended(Event):
    """This rank knows for good how the replica ended. Its body may still be unwinding."""

    ending: Ending


@dataclass(frozen=True, slots=True)
class Restarting(Event):
    """An attempt of `run_replica` failed with `error`. `attempt` begins in `delay` seconds.

    It is restart number `restart` of the `max_restarts` that the budget allows.
    """

    attempt: int
    restart: int
    max_restarts: int
    delay: float
    error: Exception
