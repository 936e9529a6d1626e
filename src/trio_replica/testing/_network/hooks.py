"""Leading users' own sockets and lookups to the simulated network, while a simulation is open.

trio has public hooks for this, which last for one run. Each asks whose code is running, and
outside a node it does what would have been done without it. The standard library has no hooks,
so its functions are replaced.

The test's own body has one foot in each world. A simulated name or address leads into the
simulation, from a machine called `test`. Everything else, loopback included, is real.
"""

import _socket
import contextlib
import functools
import socket
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

import trio

from ..._net.seam import simulated_route
from ..._util.address import is_loopback
from . import names
from .cluster import Cluster
from .kernel import Process, current_process, plain_ip
from .options import OPTION_NAMES
from .sockets import StdlibSocket, TrioSocket, forwarded, is_tcp, share, simulate


@contextlib.contextmanager
def networking_simulated(cluster: Cluster) -> Iterator[None]:
    """Simulations may overlap, and end in any order. The last to end takes the hooks out."""
    hooks = _hooks.get() or _TrioHooks()
    _hooks.set(hooks)
    hooks.test_processes[cluster] = None
    try:
        yield
    finally:
        process = hooks.test_processes.pop(cluster)
        if process is not None:
            process.exit()  # No task of the test may be left waiting on a network that has stopped.
        if not hooks.test_processes:
            hooks.uninstall()
            _hooks.set(None)


class _TrioHooks(trio.abc.HostnameResolver, trio.abc.SocketFactory):
    def __init__(self) -> None:
        # The test's process in each open simulation. It appears when it is first needed.
        self.test_processes: dict[Cluster, Process | None] = {}
        self._resolver = trio.socket.set_custom_hostname_resolver(self)
        self._factory = trio.socket.set_custom_socket_factory(self)
        simulated_route.set(self._route)

    def uninstall(self) -> None:
        """Put back what was there, unless the test has set a hook of its own since."""
        simulated_route.set(None)
        resolver = trio.socket.set_custom_hostname_resolver(self._resolver)
        if resolver is not self:
            trio.socket.set_custom_hostname_resolver(resolver)
        factory = trio.socket.set_custom_socket_factory(self._factory)
        if factory is not self:
            trio.socket.set_custom_socket_factory(factory)

    def _route(self, name: str) -> Process | None:
        """The process from which the test reaches this host, or `None` if the host is real."""
        if names.is_numeric(name):
            name = plain_ip(name)
        for cluster, process in reversed(self.test_processes.items()):
            if cluster.knows(name) and not is_loopback(name):
                self.test_processes[cluster] = process or Process(cluster, cluster.host("test"), {})
                return self.test_processes[cluster]
        return None

    async def getaddrinfo(
        self,
        host: bytes | None,
        port: bytes | str | int | None,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        details = port, family, type, proto, flags
        name, process = names.as_text(host or b""), current_process()
        # The test's other sockets are real, and must not be handed a simulated address.
        if process is None and type in (0, socket.SOCK_STREAM):
            process = self._route(name)
        if process is not None:
            await trio.lowlevel.checkpoint()
            if host is None or flags & socket.AI_NUMERICHOST:
                return names.getaddrinfo(process, host, *details)
            found = names.address_info(await names.resolve(process, name), name, *details)
            return [(socket.AddressFamily(f), socket.SocketKind(t), *rest) for f, t, *rest in found]
        if self._resolver is not None:
            return await self._resolver.getaddrinfo(host, *details)
        look_up = functools.partial(socket.getaddrinfo, host, *details)
        return await trio.to_thread.run_sync(look_up, abandon_on_cancel=True)

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        process = current_process() or self._route(sockaddr[0])
        if process is not None:
            await trio.lowlevel.checkpoint()
            return names.getnameinfo(process, sockaddr, flags)
        if self._resolver is not None:
            return await self._resolver.getnameinfo(sockaddr, flags)
        look_up = functools.partial(socket.getnameinfo, sockaddr, flags)
        return await trio.to_thread.run_sync(look_up, abandon_on_cancel=True)

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> trio.socket.SocketType:
        process = current_process()
        if process is not None:
            return TrioSocket(process, family, type, proto)
        if self._factory is not None:
            real = self._factory.socket(family, type, proto)
        else:
            real = trio.socket.from_stdlib_socket(socket.socket(family, type, proto))
        return _UndecidedSocket(real, self._route) if is_tcp(family, type, proto) else real


_hooks = trio.lowlevel.RunVar[_TrioHooks | None]("network hooks", default=None)


class _UndecidedSocket(trio.socket.SocketType):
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
        if is_real and isinstance(host, str | bytes):
            process = self._route(names.as_text(host))
            if process is not None:
                self._become_simulated(process)
        await self._inner.connect(address)

    def _become_simulated(self, process: Process) -> None:
        with self._inner as real:
            self._inner = TrioSocket(process, real.family, real.type, real.proto)
        for (level, number), value in self._options.items():
            if (level, number) in OPTION_NAMES:
                self._inner.setsockopt(level, number, value)


for _name in vars(trio.socket.SocketType):
    if not _name.startswith("_") and _name not in vars(_UndecidedSocket):
        setattr(_UndecidedSocket, _name, forwarded(_name))


def _looking_up(name: str, _runner: object, /, *args: Any, **kwargs: Any) -> object:
    return getattr(names, name)(current_process(), *args, **kwargs)


def _from_stdlib_socket(_runner: object, sock: socket.socket) -> object:
    return share(sock) if isinstance(sock, StdlibSocket) else NotImplemented


def _simulating_new_sockets(original: Callable[..., None]) -> object:
    def __init__(
        self: socket.socket, family: int = -1, type: int = -1, proto: int = -1, fileno: Any = None
    ) -> None:
        process = current_process()
        if process is not None and fileno is None and self.__class__ is socket.socket:
            family = socket.AF_INET if family == -1 else family
            type = socket.SOCK_STREAM if type == -1 else type
            simulate(self, TrioSocket(process, family, type, max(proto, 0)))
        else:
            original(self, family, type, proto, fileno)  # On a node, the guard refuses this.

    return __init__


_LOOKUPS = (
    *("getaddrinfo", "getnameinfo", "gethostname"),
    *("gethostbyaddr", "gethostbyname", "gethostbyname_ex"),
)
# The arguments of each `StandIn`. `_patching` is built on this package, so cannot be imported here.
STAND_INS: list[tuple[ModuleType, str, Callable[..., object]]] = [
    (trio.socket, "from_stdlib_socket", _from_stdlib_socket),
    *((_socket, name, functools.partial(_looking_up, name)) for name in _LOOKUPS),
]


def wrappings() -> Iterator[tuple[object, str, Callable[[Any], object]]]:
    yield socket.socket, "__init__", _simulating_new_sockets
