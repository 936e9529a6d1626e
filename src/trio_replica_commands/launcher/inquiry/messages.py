"""What the leader and the nodes say to each other in an inquiry, and how long they may take."""

from contextlib import suppress

import msgspec
import trio

from trio_replica import Replica

from ..diagnosis.facts import Alarm, ChildFacts

CAUSE_SECONDS = 5  # For the true cause to show itself.
LOOK_SECONDS = 4  # For every node to send its stacks, which takes each of them 2 s at most.

ORDERS, FINDINGS = "orders", "findings"  # Channels, from the leader and to it.


class Open(msgspec.Struct, tag=True):
    """Send every failure to me from now on."""


class Look(msgspec.Struct, tag=True):
    """Send a `Seen` for each of your children."""

    number: int


class Ended(msgspec.Struct, tag=True):
    child: ChildFacts


class Alarmed(msgspec.Struct, tag=True):
    alarm: Alarm


class Seen(msgspec.Struct, tag=True):
    """A message for each child, since all of a large node's would not fit in one."""

    number: int
    child: ChildFacts


async def send(replica: Replica, channel: str, message: msgspec.Struct, to: int | range) -> None:
    with suppress(trio.ClosedResourceError):  # The job has finished after all.
        await replica.channel(channel).send(msgspec.to_builtins(message), to=to)


def read(value: object, expected: object) -> object:
    """`None` for what no launcher of this version sends."""
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError:
        return None
