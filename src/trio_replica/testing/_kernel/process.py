"""What one simulated process sees of its machine: the `Network` that `open_replica` uses."""

import errno
from collections.abc import Callable, Mapping

from ..._events import Event
from ..._net.seam import simulated_network
from ..._util.address import is_loopback
from .cluster import Cluster, Host
from .dial import Dial
from .ports import ANY_IPV4, ANY_IPV6, LOOPBACK_IPV4, LOOPBACK_IPV6, Binding, os_error
from .sockets import Listener, Owner, Socket

_LEAST_BACKLOG = 128


class Process(Owner):
    def __init__(self, cluster: Cluster, host: Host, environ: Mapping[str, str]) -> None:
        super().__init__(cluster, host)
        self.hostname = host.name
        self.pid = next(cluster.pids)
        self.environ = environ
        self.on_event: Callable[[Event], None] = lambda event: None
        cluster.set_power(host, True)

    def bind(self, binding: Binding, port: int) -> None:
        if not self.alive:
            raise os_error(errno.ENETDOWN)
        if not (binding.ip in (ANY_IPV4, ANY_IPV6, self.host.ip) or is_loopback(binding.ip)):
            raise os_error(errno.EADDRNOTAVAIL)
        self.host.ports.bind(binding, port)

    def listen(self, host: str, port: int, connections: int) -> Listener:
        binding = Binding(host or ANY_IPV6, reuse_address=True)
        self.bind(binding, port)
        return Listener(self, host, binding, max(connections, _LEAST_BACKLOG))

    async def dial(self, host: str, port: int) -> Socket:
        await self.debt.paid()
        target = await self.cluster.look_up(host, self.host)
        if host == "localhost":
            ips = [LOOPBACK_IPV4, LOOPBACK_IPV6]
        else:
            ips = [host if is_loopback(host) else target.ip]
        return await Dial(self, target, ips, port).run()

    async def is_own(self, host: str) -> bool:
        await self.debt.paid()
        return await self.cluster.look_up(host, self.host) is self.host

    def random_hex(self, nbytes: int) -> str:
        return self.cluster.random.randbytes(nbytes).hex()

    def observe(self, event: Event) -> None:
        self.debt.then(lambda: self._observe(event))

    def _observe(self, event: Event) -> None:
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


def current_process() -> Process | None:
    """The node or child whose code is running. `None` for the test's own."""
    network = simulated_network.get()
    return network if isinstance(network, Process) else None
