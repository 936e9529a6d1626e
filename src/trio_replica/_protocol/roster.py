"""Who is there: each rank's host, address and pid, and which features it lacks.

If assembly sent every rank the whole list, its cost would grow with the square of the replica's
size. So a rank gets the list only if it asks with `who`. It comes a page at a time, and the rank
asks again for the next. So the leader never holds more than a page for anybody.

A rank's address is that of its own end of the connection to the leader. That is the interface on
which it meets the others, whatever its host's name resolves to.
"""

from collections.abc import Iterable

from .._util.address import is_loopback
from .._util.text import to_ranges
from . import messages as wire
from .effects import TellLeader, Wake
from .losses import ProtocolError

PAGE_RANKS = 128  # So many fit a line, even with the longest names.


def reachable_address(own: str, leaders: str) -> str:
    """A worker that came over loopback is on the leader's host, so the leader's address is its."""
    return leaders if leaders and (not own or is_loopback(own)) else own


def who_lacks(features: Iterable[str], joins: list[wire.Join]) -> dict[str, wire.Ranges]:
    lacking = {
        feature: to_ranges(join.rank for join in joins if feature not in join.features)
        for feature in features
    }
    return {feature: ranks for feature, ranks in lacking.items() if ranks}


class Roster:
    """The leader's list."""

    def __init__(self, joins: list[wire.Join], leaders_address: str) -> None:
        """`joins` is in order of rank."""
        self._joins = joins
        self._leaders_address = leaders_address
        self._told: dict[int, int] = {}  # How much of the list each rank has had.

    def next_page(self, rank: int) -> wire.Members:
        first = self._told.get(rank, 0)
        if first == len(self._joins) or wire.MEMBERS not in self._joins[rank].features:
            raise ProtocolError("an unexpected 'who'")
        # The leader's own rank has no line to fit.
        joins = self._joins[first : first + PAGE_RANKS] if rank else self._joins
        self._told[rank] = first + len(joins)
        leaders = self._leaders_address
        return wire.Members(
            [(join.host, reachable_address(join.address, leaders), join.pid) for join in joins]
        )


class RosterCopy:
    """One rank's copy of the list. Once asked for, it fills up by itself."""

    def __init__(self, nnodes: int) -> None:
        self.ranks: list[tuple[str, str, int]] = []
        self._nnodes = nnodes
        self._asked = False

    @property
    def complete(self) -> bool:
        return len(self.ranks) == self._nnodes

    def fetch(self) -> list[TellLeader]:
        asked_before, self._asked = self._asked, True
        return [] if asked_before else [TellLeader(wire.Who())]

    def receive(self, page: wire.Members) -> list[TellLeader | Wake]:
        if not self._asked or not 0 < len(page.ranks) <= self._nnodes - len(self.ranks):
            raise ProtocolError("an unexpected 'members'")
        self.ranks += page.ranks
        return [Wake()] if self.complete else [TellLeader(wire.Who())]
