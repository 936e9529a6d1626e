"""No child starts while an earlier attempt's child may still be running as its RANK.

A node that is cut off is not dead. It notices within its silence timeout, and then gives its
children their grace, in which they may well write a checkpoint. We cannot ask it whether they have
gone. So unless every node of an earlier assembly is accounted for, the whole replica waits for that
long. The survivors wait too, since their children would read that checkpoint.

A node is accounted for if it is in this assembly, since it stops its children before it comes back.
So is one that the verdict shows to have none. Each node tells all the others what it knows, because
the leader may be the one that was replaced. They exchange durations, since their clocks differ.

The verdict accounts for a node that was killed, since children die with their launcher. It also
does for one that finished its save when preempted, failed `--before-attempt`, or gave up its seat
and stopped its children in time. A reset connection shows nothing, even though a launcher that is
killed with a message unread causes one.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import trio

from trio_replica import Assembled, Ended, Event, Replica
from trio_replica.launching import from_ranges, to_ranges
from trio_replica_commands.wording import name_nodes

from ..blame.failure import NodeRanges
from ..meeting import Meeting
from ..placement import gather_from_all

logger = logging.getLogger("trio_replica.run")

_MARGIN_SECONDS = 1  # A node says why before it stops its children, and SIGKILL takes a moment.
_MOST_REMEMBERED = 8

_Seconds = Annotated[float, msgspec.Meta(ge=0)]
_Role = Literal["new", "spare", "seated"]


class _Told(msgspec.Struct, array_like=True):
    """What a node knows of one earlier assembly."""

    id: str
    seconds_left: _Seconds
    accounted_for: NodeRanges


class _Offer(msgspec.Struct, array_like=True):
    seconds_to_stop: _Seconds
    earlier: list[_Told]
    last_role: _Role = "new"


@dataclass
class _Assembly:
    id: str
    accounted_for: set[int]
    all_stopped_at: float  # By then, the other nodes must have stopped their children too.


class Handover:
    """What one node remembers of earlier assemblies, and its part in deciding how long to wait."""

    def __init__(self, meeting: Meeting, grace: float) -> None:
        self._meeting = meeting
        self._own_seconds = meeting.silence_timeout + grace + _MARGIN_SECONDS
        self._seconds_to_stop = self._own_seconds  # The most that any node needs.
        self._last_role: _Role = "new"
        self._earlier: list[_Assembly] = []
        self._id, self._ended_at = "", 0.0  # of the latest assembly

    def was_a_spare(self) -> None:
        self._last_role = "spare"

    def observe(self, event: Event) -> None:
        if isinstance(event, Assembled):
            self._id = event.id
        elif isinstance(event, Ended):
            self._ended_at = trio.current_time()  # No node hears from the replica after this.

    def attempt_failed(self, accounted_for: Iterable[int]) -> None:
        assembly = _Assembly(self._id, set(accounted_for), self._ended_at + self._seconds_to_stop)
        self._earlier = [*self._earlier, assembly][-_MOST_REMEMBERED:]
        self._last_role = "seated"

    async def agree(self, replica: Replica) -> float:
        """One round with every node. Return the time before which no child may start."""
        now = trio.current_time()
        told = [
            _Told(each.id, max(each.all_stopped_at - now, 0), to_ranges(each.accounted_for))
            for each in self._earlier
        ]
        offers = await gather_from_all(replica, _Offer(self._own_seconds, told, self._last_role))
        self._seconds_to_stop = max(offer.seconds_to_stop for offer in offers)
        # These are kept in case this attempt fails before the wait is over.
        self._earlier = _unaccounted_for(offers, replica.nnodes)
        roles = {offer.last_role for offer in offers}
        if "spare" in roles and "seated" not in roles:
            # A spare knows that there was an assembly, but nobody is left to say how it ended.
            until = trio.current_time() + self._seconds_to_stop
            self._earlier.append(_Assembly(f"before {replica.id}", set(), until))
        if not self._earlier:
            return -math.inf
        last = max(self._earlier, key=lambda each: each.all_stopped_at)
        if self._meeting.logs_for_all(replica.rank):
            _log_the_wait(last, replica.nnodes)
        return last.all_stopped_at


def _unaccounted_for(offers: list[_Offer], nnodes: int) -> list[_Assembly]:
    """The earlier assemblies whose children may still be running."""
    witnesses: defaultdict[str, list[_Told]] = defaultdict(list)
    for offer in offers:
        for told in offer.earlier:
            witnesses[told.id].append(told)
    assemblies = []
    for id, accounts in witnesses.items():
        nodes = set(from_ranges({span for told in accounts for span in told.accounted_for}))
        seconds_left = max(told.seconds_left for told in accounts)
        if seconds_left > 0 and not nodes.issuperset(range(nnodes)):
            assemblies.append(_Assembly(id, nodes, trio.current_time() + seconds_left))
    return assemblies


def _log_the_wait(assembly: _Assembly, nnodes: int) -> None:
    seconds = assembly.all_stopped_at - trio.current_time()
    who = name_nodes(set(range(nnodes)) - assembly.accounted_for)
    text = (
        f"waiting {seconds:.0f} s, since the children of the earlier {who} may still be running. "
        "That comes from --silence-timeout and --grace"
    )
    logger.info(text, extra={"handover_seconds": round(seconds, 3)})
