"""What `on_event` is told, and the words for why things end."""

from dataclasses import dataclass
from enum import StrEnum

from ._util.address import Address


class LossReason(StrEnum):
    """Why a rank was lost. Each member equals its name in lower case.

    When the network between two ranks fails, a timeout cannot tell which end is at fault. If a
    worker stops hearing a leader that still hears it, rank 0 is blamed, and the detail says "as
    the worker in seat N saw it".

    Attributes:
        DISCONNECTED: Its connection ended without a goodbye, as after a kill or a crash.
        SILENT: Nothing came from it for the silence timeout. It is frozen or cut off, or it
            blocked its event loop.
        RAISED: Its body raised, or it called `fail()`.
        CANCELLED: Its block was cancelled, or it called a collective after a cancelled one.
        LEFT: Its body ended without `finish()` while another rank was still working.
        PROTOCOL: It sent something that it may not, or this release does not know the reason.
    """

    DISCONNECTED = "disconnected"
    SILENT = "silent"
    RAISED = "raised"
    CANCELLED = "cancelled"
    LEFT = "left"
    PROTOCOL = "protocol"


class EndingKind(StrEnum):
    """How a replica ended. Each member equals its name in lower case.

    Attributes:
        FINISHED: Every rank called `finish()`, except that the last may just have left its block.
        SHUTDOWN: A rank called `shutdown()`.
        DISCONNECTED, SILENT, RAISED, CANCELLED, LEFT, PROTOCOL: A rank was lost. See `LossReason`.
    """

    FINISHED = "finished"
    SHUTDOWN = "shutdown"
    DISCONNECTED = "disconnected"
    SILENT = "silent"
    RAISED = "raised"
    CANCELLED = "cancelled"
    LEFT = "left"
    PROTOCOL = "protocol"


class RefusalReason(StrEnum):
    """Why a worker was turned away. Each member equals its name in lower case.

    Attributes:
        VERSION: The two releases share no version of the protocol. Upgrade the older one.
        SECRET, TLS: That is missing on one side, or wrong.
        NAME: The worker belongs to a job of another name.
        NNODES: The two disagree on the size of the replica.
        RANK: Its rank is no worker's rank in a replica of that size.
        CONFIG: Their `config` differs.
        DUPLICATE: A live process holds that rank.
        PROTOCOL: The worker's handshake was malformed.
        STOPPED: The replica will not re-form, since the job was asked to stop or has failed.
        OTHER: A reason that only a newer leader knows.
    """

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
    """The first cause of a replica's end.

    Attributes:
        kind: What happened.
        rank: The rank that was lost, that called `shutdown()`, or that was the last to finish.
        detail: More about it, such as the exception. Show it through `printable`.
    """

    kind: EndingKind
    rank: int
    detail: str


class Event:
    """The base of all that `on_event` is given. Events are frozen dataclasses.

    More may be added, so ignore those that you do not know. Text in an event may be as a peer sent
    it, so show it through `printable`. For example::

        def on_event(event):
            match event:
                case Waiting(missing=missing):
                    print("waiting for", format_ranks(missing))

    Events are also written to the logger `trio_replica`. Its records about the replica have the
    attributes `event`, `rank` (`None` until there is one) and `nnodes`. Where they apply, they also
    have `addr`, `peer_rank`, `peer_host`, `peer_pid`, `reason`, `joined`, `missing`, `replica_id`,
    `attempt`, `kind` and `detail`. If your record factory sets one of these, your value is kept.

    Connections from other programs are logged at `DEBUG`. Records that a stranger can cause at
    will are limited to ten of each kind a minute, and the tenth has `last_of_burst`. If a record
    factory, a filter or a handler raises an `Exception`, only that record is lost.
    """

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Listening(Event):
    """The leader has bound its port. Only the leader hears of this.

    Attributes:
        host: The address that it bound, or `""` for all interfaces.
        port: The port in use, which is how to learn the one that port 0 picked.
    """

    host: str
    port: int

    @property
    def addr(self) -> str:
        """The host and the port as one address, in the form that `open_replica` takes."""
        return str(Address(self.host, self.port))


@dataclass(frozen=True, slots=True)
class Joined(Event):
    """A worker took its seat. The leader hears of every worker, a worker of itself.

    Attributes:
        rank: Its seat. An automatic rank gets one only at assembly.
        host, pid: The worker's process.
    """

    rank: int
    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class Arrived(Event):
    """A process reached the leader, and has no seat yet. Both of them hear of this.

    `Joined` or `StandingBy` follows, unless one of them goes first.

    Attributes:
        host, pid: The process that arrived.
    """

    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class StandingBy(Event):
    """A process is a spare. The leader hears of every spare, a spare of itself.

    Attributes:
        host, pid: The spare's process.
    """

    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class Departed(Event):
    """The leader lost a process that had no seat. That ends nothing, and only the leader hears.

    Attributes:
        host, pid: The process that has gone.
        reason, detail: Why, as a `LossReason` and in words.
    """

    host: str
    pid: int
    reason: LossReason
    detail: str


@dataclass(frozen=True, slots=True)
class Refused(Event):
    """The leader turned someone away. Only the leader hears of this; a worker raises `JoinRefused`.

    Attributes:
        rank: The rank that it claimed or, if it is automatic, last had. Otherwise `None`.
        host: The host that the peer named, or its IP address if it did not get that far.
        reason, detail: Why, as a `RefusalReason` and in words.
    """

    rank: int | None
    host: str
    reason: RefusalReason
    detail: str


@dataclass(frozen=True, slots=True)
class Dropped(Event):
    """A peer was lost before assembly, or a spare lost its leader. The peer may return.

    Attributes:
        rank, host, pid: The peer: a worker on the leader, and the leader anywhere else.
        reason, detail: Why, as a `LossReason` and in words.
    """

    rank: int
    host: str
    pid: int
    reason: LossReason
    detail: str


@dataclass(frozen=True, slots=True)
class Waiting(Event):
    """Assembly is taking a while. This comes after a second, and then every five.

    Attributes:
        joined: How many workers are there.
        nnodes: How many ranks there must be, counting the leader.
        missing: The ranks that are not there. A worker gets the first 32 ranges of them, or just
            `(0,)` while it cannot reach the leader.
    """

    joined: int
    nnodes: int
    missing: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Assembled(Event):
    """Everybody is there, and this rank's body is about to run.

    Attributes:
        id, attempt: `Replica.id` and `Replica.attempt`, which are the same on every rank.
    """

    id: str
    attempt: int


@dataclass(frozen=True, slots=True)
class Ended(Event):
    """This rank knows for good how the replica ended. Its body may still be unwinding.

    Attributes:
        ending: What `Replica.ending` is from now on.
    """

    ending: Ending


@dataclass(frozen=True, slots=True)
class Restarting(Event):
    """An attempt of `run_replica` has failed, and this rank is about to try again.

    Attributes:
        attempt: The number of the attempt that comes next.
        restart, max_restarts: Which restart this is, of the most that the budget allows.
        delay: The seconds until it begins.
        error: What the failed attempt raised on this rank.
    """

    attempt: int
    restart: int
    max_restarts: int
    delay: float
    error: Exception


class BlockLeft(Event):
    """A block has closed. Only the simulation hears of this, and never `on_event`."""

    __slots__ = ()
