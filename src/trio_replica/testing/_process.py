"""What one simulated process sees of its machine: the `Network` that `open_replica` uses."""

import errno
from collections.abc import Callable, Mapping

from .._events import Event
from ._cluster import Cluster, Host, is_loopback
from ._sockets import Listener, Socket, os_error

_ANY_ADDRESS = ("", "0.0.0.0", "::")
_LOOPBACK = "127.0.0.1"
_LEAST_BACKLOG = 128
_SYN_PAUSES = (1, 2, 4, 8, 16, 32, 64)  # Linux's


class Process:
    def __init__(
        self,
        cluster: Cluster,
        host: Host,
        environ: Mapping[str, str],
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.cluster = cluster
        self.host = host
        self.hostname = host.name
        self.pid = next(cluster.pids)
        self.environ = environ
        self.alive = True
        self.open_files: dict[Listener | Socket, None] = {}
        self._on_event = on_event
        cluster.set_power(host, True)

    def listen(self, host: str, port: int, connections: int) -> Listener:
        if not self.alive:
            raise os_error(errno.ENETDOWN)
        if not (host in _ANY_ADDRESS or is_loopback(host) or host == self.host.ip):
            raise os_error(errno.EADDRNOTAVAIL)
        if port in self.host.listeners:
            raise os_error(errno.EADDRINUSE)
        backlog = max(connections, _LEAST_BACKLOG)
        return Listener(self, host, port or next(self.cluster.ports), backlog)

    async def dial(self, host: str, port: int) -> Socket:
        cluster = self.cluster
        for pause in _SYN_PAUSES:
            await cluster.timers.sleep(cluster.latency() + cluster.latency())
            if not self.alive:
                raise os_error(errno.ENETDOWN)
            target = cluster.resolve(host, self.host)
            if cluster.connects(self.host, target):
                local = is_loopback(host)
                listener = target.listeners.get(port)
                if listener is None or not (
                    listener.host in _ANY_ADDRESS or is_loopback(listener.host) == local
                ):
                    cluster.recorder.add("refuse", target.name, self.hostname)
                    raise os_error(errno.ECONNREFUSED)
                if not listener.full:
                    cluster.recorder.add("connect", self.hostname, target.name)
                    ends = (_LOOPBACK, _LOOPBACK) if local else (self.host.ip, target.ip)
                    return Socket.connect(self, listener, *ends)
            await cluster.timers.sleep(pause)
        raise os_error(errno.ETIMEDOUT)

    def random_hex(self, nbytes: int) -> str:
        return self.cluster.random.randbytes(nbytes).hex()

    def observe(self, event: Event) -> None:
        if self.alive:
            self.cluster.recorder.add("event", self.hostname, None, event)
            self._on_event(event)

    def exit(self) -> None:
        """The kernel closes what was left open. Code that runs on reaches nobody."""
        self.alive = False
        for file in list(self.open_files):
            file.release()
