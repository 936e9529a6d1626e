"""What one simulated process sees of its machine: the `Network` that `open_replica` uses."""

import errno
from collections.abc import Callable, Mapping

from .._events import Event
from .._util.address import is_loopback
from ._cluster import Cluster, Host
from ._dial import ANY_ADDRESS, Dial
from ._sockets import Listener, Listeners, Owner, Socket, os_error

_LEAST_BACKLOG = 128


class Process(Owner):
    def __init__(
        self, cluster: Cluster, host: Host, listeners: Listeners, environ: Mapping[str, str]
    ) -> None:
        super().__init__(cluster, host, listeners)
        self.hostname = host.name
        self.pid = next(cluster.pids)
        self.environ = environ
        self.on_event: Callable[[Event], None] = lambda event: None
        cluster.set_power(host, True)

    def listen(self, host: str, port: int, connections: int) -> Listener:
        if not self.alive:
            raise os_error(errno.ENETDOWN)
        if not (host in ANY_ADDRESS or is_loopback(host) or host == self.host.ip):
            raise os_error(errno.EADDRNOTAVAIL)
        if (self.host, port) in self.listeners:
            raise os_error(errno.EADDRINUSE)
        backlog = max(connections, _LEAST_BACKLOG)
        return Listener(self, host, port or next(self.cluster.ports), backlog)

    async def dial(self, host: str, port: int) -> Socket:
        target = await self.cluster.look_up(host, self.host)
        return await Dial(self, target, port, loopback=is_loopback(host)).run()

    def random_hex(self, nbytes: int) -> str:
        return self.cluster.random.randbytes(nbytes).hex()

    def observe(self, event: Event) -> None:
        if self.alive:
            self.cluster.recorder.add("event", self.hostname, None, event)
            self.on_event(event)

    def defer_socket_news(self, defer: bool) -> None:
        """While this is on, a task that waits for a socket is not told that it is ready."""
        for file in self.open_files:
            for readiness in file.waits:
                readiness.defer(defer)

    def exit(self) -> None:
        """The kernel closes what was left open. Code that runs on reaches nobody."""
        self.alive = False
        for file in list(self.open_files):
            file.release()
