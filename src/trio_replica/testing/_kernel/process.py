"""What one simulated process sees of its machine: the `Network` that `open_replica` uses."""

import errno
from collections.abc import Callable, Mapping
from typing import Protocol, cast

from ..._events import BlockLeft, Event
from ..._net.seam import simulated_network
from ..._net.tcp import connect_by_name
from ..._util.address import is_loopback
from ..._util.hosts import resolves_to
from .cluster import Cluster, Host
from .ports import ANY_IPV4, ANY_IPV6, Binding, os_error
from .sockets import Listener, Owner, Socket

_LEAST_BACKLOG = 128


class _HookedSocket(Protocol):
    """What `trio.socket.socket()` gives on a node."""

    def take_connection(self) -> Socket: ...


class Process(Owner):
    def __init__(self, cluster: Cluster, host: Host, environ: Mapping[str, str]) -> None:
        super().__init__(cluster, host)
        self.hostname = host.name
        self.pid = next(cluster.pids)
        self.environ = environ
        self.has_files = False
        self.on_event: Callable[[Event], None] = lambda event: None
        cluster.set_power(host, True)

    def bind(self, binding: Binding, port: int) -> None:
        if not self.alive:
            raise os_error(errno.ENETDOWN)
        if not (binding.ip in (ANY_IPV4, ANY_IPV6) or self._has_address(binding.ip)):
            raise os_error(errno.EADDRNOTAVAIL)
        self.host.ports.bind(binding, port)

    def listen(self, host: str, port: int, connections: int) -> Listener:
        binding = Binding(host or ANY_IPV6, reuse_address=True)
        self.bind(binding, port)
        return Listener(self, host, binding, max(connections, _LEAST_BACKLOG))

    async def dial(self, host: str, port: int) -> Socket:
        # trio's hooks give out the sockets of whoever is running, and the test may dial for us.
        caller = simulated_network.set(self)
        try:
            sock = await connect_by_name(host, port)
        finally:
            simulated_network.reset(caller)
        return cast(_HookedSocket, sock).take_connection()

    async def is_own(self, host: str) -> bool:
        return await resolves_to(host, lambda _, address: self._has_address(address[0]))

    def _has_address(self, ip: str) -> bool:
        return ip == self.host.ip or is_loopback(ip)

    def random_hex(self, nbytes: int) -> str:
        return self.cluster.random.randbytes(nbytes).hex()

    def observe(self, event: Event) -> None:
        if self.alive:
            if not isinstance(event, BlockLeft):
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


def current_process() -> Process | None:
    """The node or child whose code is running. `None` for the test's own."""
    network = simulated_network.get()
    return network if isinstance(network, Process) else None
