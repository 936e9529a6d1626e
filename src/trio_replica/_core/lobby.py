"""The connections that have no seat. There is room for only so many."""

from .link import Link

_ROOM_FOR_STRANGERS = 256


class Lobby:
    def __init__(self) -> None:
        self._size = 0
        self._by_host: dict[str, dict[Link, None]] = {}

    def add(self, link: Link, *, empty_seats: int) -> None:
        while self._size >= empty_seats + _ROOM_FOR_STRANGERS:
            self.evict()
        self._by_host.setdefault(link.connection.peer_host, {})[link] = None
        self._size += 1

    def discard(self, link: Link) -> None:
        host = link.connection.peer_host
        if link in self._by_host.get(host, ()):
            del self._by_host[host][link]
            self._size -= 1
            if not self._by_host[host]:
                del self._by_host[host]

    def evict(self) -> bool:
        """Close the oldest connection of the host with the most, if there is any.

        Turning newcomers away instead would let idle strangers keep real workers out.
        """
        if not self._by_host:
            return False
        busiest = max(self._by_host.values(), key=len)
        oldest = next(iter(busiest))
        self.discard(oldest)
        oldest.close()
        return True
