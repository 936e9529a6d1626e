"""Every message on the wire: one JSON object a line, tagged by `type`.

Workers talk only to the leader, each over one connection. A conversation goes through the
sections below in order: a handshake, the wait for assembly, running, and the leader's `end`. The
liveness messages may come at any time after the handshake.

A worker may be written in any language, and may speak only the core. So a new field needs a
default. `kind` and `reason` are plain strings and not enums, so that a new value can still be read.
A service's messages go only to a peer that offered that feature in its `join`. The tables in
`docs/protocol/specification.md` are made from this file, docstrings included, by
`python -m tests.docs.generate`. `tests/docs/tables.py` says which are not the core's.
"""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from . import limits

VERSION = 1
CHANNELS, MEMBERS, SEATS = "channels", "members", "seats"
FEATURES = (CHANNELS, MEMBERS, SEATS)
NO_RANK = limits.MAX_RANK  # Stands in for the rank of a worker that has none.
NO_VALUE = msgspec.Raw(b"null")
# `run_replica` puts this in `config`, so that a rank with another budget is refused.
MAX_RESTARTS_KEY = "trio_replica.max_restarts"

Rank = Annotated[int, Meta(ge=0, le=limits.MAX_RANK)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Timeout = Annotated[float, Meta(gt=0, le=limits.MAX_SECONDS)]
Seconds = Annotated[float, Meta(ge=0, le=limits.MAX_SECONDS)]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)]
Detail = Annotated[str, Meta(max_length=limits.MAX_DETAIL_CHARS)]
Hex = Annotated[str, Meta(pattern=r"^[0-9a-f]{32,64}\Z")]
IpAddress = Annotated[str, Meta(pattern=r"^[0-9a-f:.]{0,45}\Z")]
Features = Annotated[tuple[Name, ...], Meta(max_length=64)]
Ranges = list[tuple[Rank, Rank]]
Operation = Literal["barrier", "broadcast", "all_gather", "finish"]


def _snake_case(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class Message(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="type", tag=_snake_case):
    pass


# The handshake. The first message each way carries the version.


class Hello(Message, frozen=True):
    """Opens a handshake with a secret. A worker gives the rank that it will claim."""

    version: int
    nonce: Hex
    rank: Rank | None = None  # An observer claims none.


class Challenge(Message, frozen=True):
    """The leader's nonce, in answer to `hello`."""

    version: int
    nonce: Hex


class Proof(Message, frozen=True):
    """Shows knowledge of the secret. The dialler sends one, then the leader."""

    mac: Hex


class Previous(msgspec.Struct, frozen=True, omit_defaults=True):
    id: Name
    attempt: Count
    rank: Rank | None = None
    free: Annotated[Ranges, Meta(max_length=limits.MAX_FREE_RANGES)] = []


class Join(Message, frozen=True):
    """Asks for a seat, and says which replica it has in mind."""

    version: int
    rank: Rank
    nnodes: Count
    host: Name
    pid: Count
    silence_timeout: Timeout
    name: Name = ""
    attempt: Count = 0
    config: dict[str, Any] = {}
    features: Features = ()
    address: IpAddress = ""
    ticket: Name = ""
    prefers: Rank | None = None
    previous: Previous | None = None
    found_port_taken: bool = False
    time_left: Seconds | None = None
    restarts: Count | None = None
    last_in_line: bool = False

    @property
    def automatic(self) -> bool:
        return bool(self.ticket)


class Welcome(Message, frozen=True):
    """The common part of `seated`, `wait` and `standby`. From here on, both sides beat."""

    version: int
    host: Name
    pid: Count
    silence_timeout: Timeout
    features: Features = ()


class Seated(Welcome, frozen=True):
    """The worker has the seat that it claimed."""


class Wait(Welcome, frozen=True):
    """The seat is taken, and the leader is finding out whether its holder lives."""


class Standby(Welcome, frozen=True):
    """The worker is held without a seat. A `seat` or a `spare` will follow."""


class Retry(Message, frozen=True):
    """This leader is busy with an earlier assembly. The worker hangs up and dials again."""

    version: int
    detail: Detail


class Cause(msgspec.Struct, frozen=True, omit_defaults=True):
    rank: Rank
    host: Name
    pid: Count
    detail: Detail = ""
    data: Any = None


class Refused(Message, frozen=True):
    """The dialler does not belong with this leader. It hangs up and fails."""

    version: int
    reason: Name
    detail: Detail
    cause: Cause | None = None


class CallOff(Message, frozen=True):
    """In place of `join`: the job is over for good, and the verdict came too early to say so."""

    version: int
    rank: Rank
    nnodes: Count
    host: Name
    name: Name = ""
    cause: Cause | None = None  # The failure that made it so, if there was one.


class Query(Message, frozen=True):
    """An observer asks for a `report`, in place of `join`."""

    version: int
    question: Name = ""


class Response(msgspec.Struct, frozen=True, omit_defaults=True):
    answer: Any = None
    problem: Detail = ""  # Why there is no answer.


class RankReport(msgspec.Struct, frozen=True):
    rank: Rank
    host: Name
    pid: Count
    state: Name
    last_word: Seconds


class SpareReport(msgspec.Struct, frozen=True):
    host: Name
    pid: Count
    state: Name
    last_word: Seconds


class Report(Message, frozen=True):
    """The answer to `query`: who is there, and what they are doing."""

    version: int
    name: Name
    nnodes: Count
    state: Name
    id: Name | None
    attempt: Count
    ranks: list[RankReport]
    missing: Ranges
    spares: list[SpareReport] = []
    response: Response | None = None


# Assembly.


class Roll(Message, frozen=True):
    """Sent every few seconds during assembly: how many workers are seated, and who is not."""

    joined: Rank
    missing: Ranges


class GiveUp(Message, frozen=True):
    """This worker's deadline has passed. The answer is `timed_out`."""


class TimedOut(Message, frozen=True):
    """Assembly has failed, because these ranks did not come in time."""

    missing: Ranges
    notes: list[Detail] = []


class Assembled(Message, frozen=True):
    """Every rank is seated, and may start its work."""

    id: Name
    attempt: Count
    address: IpAddress = ""
    lacking: dict[Name, Ranges] = {}
    restarts: Count = 0


# Running.


class Call(Message, frozen=True):
    """Joins this turn's collective. A value too large to send is replaced by its size."""

    op: Operation
    root: Rank = 0
    value: msgspec.Raw = NO_VALUE  # Still encoded, since the leader only passes it on.
    oversize: Count = 0


class Result(Message, frozen=True):
    """Every rank has made the same call, and this is what it returns."""

    value: Any = None


class CallFailed(Message, frozen=True):
    """Every rank has called, but there is no result. `reason` is `mismatch` or `too_large`."""

    reason: Name
    detail: Detail


class Stop(Message, frozen=True):
    """Asks for an orderly stop. The leader passes the first on to everybody."""

    detail: Detail = ""


class Leave(Message, frozen=True):
    """Why a worker ends the replica. With `silent` or `protocol`, it has lost the leader."""

    kind: Name
    detail: Detail = ""
    data: Any = None
    exception: bool = False  # Whether `detail` describes an exception.
    final: bool = False


class End(Message, frozen=True):
    """The verdict: the first cause that the leader heard."""

    kind: Name
    rank: Rank
    host: Name
    pid: Count
    detail: Detail = ""
    data: Any = None
    leaving: Annotated[Ranges, Meta(max_length=limits.MAX_FREE_RANGES)] = []
    exception: bool = False
    final: bool = False


# The feature `seats`. See `_seats`.


class Seat(Message, frozen=True):
    """The rank of a worker that was on standby. `assembled` comes right behind it."""

    rank: Rank


class Spare(Message, frozen=True):
    """This assembly has no seat for the worker. It is held until the `end`."""

    id: Name
    attempt: Count


class Notice(Message, frozen=True):
    """This rank will not come back for another assembly. The verdict will say so."""


# The feature `members`, while running. See `_services/members.py`.


class Who(Message, frozen=True):
    """Asks for the next page of the list of ranks."""


class Members(Message, frozen=True):
    """The host, address and pid of the next few ranks."""

    ranks: list[tuple[Name, IpAddress, Count]]


# The feature `channels`, while running. See `_services/channels.py`.


class Post(Message, frozen=True):
    """A value for the leader to pass on. With no `channel`, it is the reply to an `ask`."""

    to: Ranges
    value: msgspec.Raw
    channel: Name | None = None
    ask: Count = 0


class Delivery(Message, frozen=True, gc=False):  # Held by the thousand, and never in a cycle.
    """A `post`, as each addressee gets it."""

    sender: Rank
    value: msgspec.Raw
    channel: Name | None = None
    ask: Count = 0


class Credit(Message, frozen=True):
    """Messages were read, so there is room for more. `rank` is the one at the other end."""

    rank: Rank
    size: Count
    channel: Name | None = None


class Part(Message, frozen=True):
    """The next bytes of a long `post`, `delivery` or `members`. The last ends in its line feed."""

    data: bytes


# Liveness, in both directions. `Link` deals with these.


class Beat(Message, frozen=True):
    """Sent at intervals, so that the peer knows we are alive. It needs no answer."""


class Ping(Message, frozen=True):
    """Asks for a `pong` with the same token, at once."""

    token: Count


class Pong(Message, frozen=True):
    """Shows that everything up to the `ping` has been read."""

    token: Count


class Hush(Message, frozen=True):
    """The sender may be silent for this many seconds from now. Zero withdraws that."""

    seconds: Seconds


AnyMessage = (
    (Hello | Challenge | Proof | Join | Seated | Wait | Standby | Retry | Refused)
    | (CallOff | Query | Report)
    | (Roll | GiveUp | TimedOut | Assembled)
    | (Call | Result | CallFailed | Stop | Leave | End)
    | (Seat | Spare | Notice)
    | (Who | Members | Post | Delivery | Credit | Part)
    | (Beat | Ping | Pong | Hush)
)


def tag(message: Message) -> str:
    return str(message.__struct_config__.tag)
