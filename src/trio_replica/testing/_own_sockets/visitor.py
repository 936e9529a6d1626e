"""The test's own body, which has one foot in each world.

A simulated name or address leads into the simulation, from a machine called `test`. Everything
else, loopback included, is as real as it is without a simulation.
"""

from collections.abc import Callable
from typing import Any, Self

import trio

from ..._util.address import is_loopback
from .._kernel.cluster import Cluster
from .._kernel.process import Process
from .descriptor import Descriptor, plain_ip
from .names import as_text, is_numeric
from .socket_options import option_name
from .trio_socket import TrioSocket

_HOST = "test"


class Visitor:
    """The test's process in one simulation. Its machine appears when it is first needed."""

    def __init__(self) -> None:
        self._cluster: Cluster | None = None
        self._process: Process | None = None

    def enter(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def route(self, name: str) -> Process | None:
        name = plain_ip(name) if is_numeric(name) else name
        if self._cluster is None or is_loopback(name) or not self._cluster.knows(name):
            return None
        if self._process is None:
            self._process = Process(self._cluster, self._cluster.host(_HOST), {})
        return self._process

    def leave(self) -> None:
        """Break its connections, so that no task is left waiting on a network that has stopped."""
        if self._process is not None:
            self._process.exit()


class UndecidedSocket(trio.socket.SocketType):
    """A real socket, which turns into a simulated one if it is connected to a simulated host.

    trio asks for a socket before it says where that is going, so the choice has to wait.
    """

    def __init__(
        self, real: trio.socket.SocketType, route: Callable[[str], Process | None]
    ) -> None:
        self._inner = real
        self._route = route
        self._options: dict[tuple[int, int], Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._inner.close()

    def setsockopt(self, level: int, optname: int, value: Any, optlen: int | None = None) -> None:
        if optlen is None:
            self._inner.setsockopt(level, optname, value)
            self._options[level, optname] = value
        else:
            self._inner.setsockopt(level, optname, value, optlen)

    async def connect(self, address: Any) -> None:
        host = address[0] if isinstance(address, tuple) and address else None
        is_real = not isinstance(self._inner, TrioSocket)
        if is_real and isinstance(host, str | bytes) and (process := self._route(as_text(host))):
            with self._inner as real:
                self._inner = TrioSocket(Descriptor(process, real.family, real.type, real.proto))
            for (level, number), value in self._options.items():
                if option_name(level, number):
                    self._inner.setsockopt(level, number, value)
        await self._inner.connect(address)


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self._inner, name))


for _name in vars(trio.socket.SocketType):
    if not _name.startswith("_") and _name not in vars(UndecidedSocket):
        setattr(UndecidedSocket, _name, _forwarded(_name))
