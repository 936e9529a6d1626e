"""Who is there: each rank's host, address and pid.

If assembly sent every rank the whole list, its cost would grow with the square of the replica's
size. So a rank gets the list only if it asks with `who`. It comes a page at a time, and the rank
asks again for the next. So the leader never holds more than a page for anybody.

A rank's address is that of its own end of the connection to the leader. That is the interface on
which it meets the others, whatever its host's name resolves to.
"""

from .._core.effects import Wake
from .._core.leader import Leader
from .._core.member import Member
from .._util.address import reachable_address
from .._wire import messages as wire
from .._wire.losses import ProtocolError
from .pacing import send_to_ranks

PAGE_RANKS = 128  # So many fit a line, even with the longest names.


class Members:
    def __init__(self, nnodes: int) -> None:
        self.ranks: list[tuple[str, str, int]] = []  # Once asked for, this fills up by itself.
        self._nnodes = nnodes
        self._asked = False
        self._told: dict[int, int] = {}  # On the leader: how much of the list each rank has had.

    @property
    def complete(self) -> bool:
        return len(self.ranks) == self._nnodes

    def fetch(self, member: Member, now: float) -> None:
        if not self._asked:
            self._asked = True
            member.tell_leader(wire.Who(), now)

    def send_page(self, leader: Leader, rank: int, now: float) -> None:
        first = self._told.get(rank, 0)
        if first == self._nnodes or wire.MEMBERS not in leader.joins[rank].features:
            raise ProtocolError("an unexpected 'who'")
        # The leader's own rank has no line to fit.
        self._told[rank] = end = min(first + PAGE_RANKS, self._nnodes) if rank else self._nnodes
        joins = [leader.joins[each] for each in range(first, end)]
        page = [(it.host, reachable_address(it.address, leader.address), it.pid) for it in joins]
        send_to_ranks(leader, [rank], wire.Members(page), now)

    def hear_page(self, member: Member, page: wire.Members, now: float) -> None:
        if not self._asked or not 0 < len(page.ranks) <= self._nnodes - len(self.ranks):
            raise ProtocolError("an unexpected 'members'")
        self.ranks += page.ranks
        if self.complete:
            member.effects.append(Wake())
        else:
            member.tell_leader(wire.Who(), now)
