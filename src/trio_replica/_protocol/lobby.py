"""The leader's connections that have no seat. There is room for only so many.

Anything can dial the leader, and each connection costs a descriptor and a buffer. When the room
is full, turning the newcomer away would be the obvious rule. But then a few hundred idle
connections could keep the real workers out for good. So an old connection has to go, and it is
taken from the host that has the most, which is unlikely to be a worker's.

An observer that is being sent a report costs more, up to megabytes, so those are also limited in
total size.
"""

from .effects import Peer
from .limits import MAX_REPORT_LINE

ROOM_FOR_STRANGERS = 256  # Beyond one connection for each empty seat.
_ROOM_FOR_REPORTS = 8 * MAX_REPORT_LINE


class Lobby:
    def __init__(self) -> None:
        self.hosts: dict[Peer, str] = {}  # Who is here, and from where.
        self.reports: dict[Peer, int] = {}  # The size of each, oldest first.
        self._by_host: dict[str, dict[Peer, None]] = {}  # Also oldest first.

    def add(self, peer: Peer, host: str) -> None:
        self._by_host.setdefault(host, {})[peer] = None
        self.hosts[peer] = host

    def remove(self, peer: Peer) -> None:
        host = self.hosts.pop(peer)
        self.reports.pop(peer, None)
        del self._by_host[host][peer]
        if not self._by_host[host]:
            del self._by_host[host]

    def next_to_go(self) -> Peer | None:
        if not self._by_host:
            return None
        busiest = max(self._by_host.values(), key=len)
        return next(iter(busiest))

    def report_too_many(self) -> Peer | None:
        """The oldest observer, if the reports under way are too large in all."""
        return next(iter(self.reports)) if sum(self.reports.values()) > _ROOM_FOR_REPORTS else None
