"""Leading users' own sockets and lookups to the simulated network, while a simulation is open.

trio has public hooks for this, which last for one run. Each asks whose code is running, and
outside a node it does what would have been done without it. The standard library has no hooks,
so its functions are replaced.
"""

import _socket
import contextlib
import functools
import socket
from collections.abc import Callable, Iterator
from typing import Any

import trio

from ..._net.seam import simulated_route
from .._kernel.process import Process, current_process
from .._patching import StandIn, Wrapping
from .._runner import _Runner
from . import names
from .descriptor import Descriptor, is_tcp
from .stdlib_socket import StdlibSocket, share, simulate
from .trio_socket import TrioSocket
from .visitor import UndecidedSocket, Visitor


@contextlib.contextmanager
def networking_simulated() -> Iterator[Visitor]:
    """Simulations may overlap, and end in any order. The last to end takes the hooks out."""
    if (hooks := _hooks.get()) is None:
        _hooks.set(hooks := _TrioHooks())
    hooks.visitors.append(visitor := Visitor())
    try:
        yield visitor
    finally:
        visitor.leave()
        hooks.visitors.remove(visitor)
        if not hooks.visitors:
            hooks.uninstall()
            _hooks.set(None)


class _TrioHooks(trio.abc.HostnameResolver, trio.abc.SocketFactory):
    def __init__(self) -> None:
        self.visitors: list[Visitor] = []
        self._resolver = trio.socket.set_custom_hostname_resolver(self)
        self._factory = trio.socket.set_custom_socket_factory(self)
        simulated_route.set(self._route)

    def uninstall(self) -> None:
        """Put back what was there, unless the test has set a hook of its own since."""
        simulated_route.set(None)
        if (resolver := trio.socket.set_custom_hostname_resolver(self._resolver)) is not self:
            trio.socket.set_custom_hostname_resolver(resolver)
        if (factory := trio.socket.set_custom_socket_factory(self._factory)) is not self:
            trio.socket.set_custom_socket_factory(factory)

    def _route(self, name: str) -> Process | None:
        routes = (visitor.route(name) for visitor in reversed(self.visitors))
        return next(filter(None, routes), None)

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
        if process := current_process() or self._route(sockaddr[0]):
            await trio.lowlevel.checkpoint()
            return names.getnameinfo(process, sockaddr, flags)
        if self._resolver is not None:
            return await self._resolver.getnameinfo(sockaddr, flags)
        look_up = functools.partial(socket.getnameinfo, sockaddr, flags)
        return await trio.to_thread.run_sync(look_up, abandon_on_cancel=True)

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> trio.socket.SocketType:
        if process := current_process():
            return TrioSocket(Descriptor(process, family, type, proto))
        if self._factory is not None:
            real = self._factory.socket(family, type, proto)
        else:
            real = trio.socket.from_stdlib_socket(socket.socket(family, type, proto))
        return UndecidedSocket(real, self._route) if is_tcp(family, type, proto) else real


_hooks = trio.lowlevel.RunVar[_TrioHooks | None]("network hooks", default=None)


def _looking_up(name: str, runner: _Runner, *args: Any, **kwargs: Any) -> object:
    return getattr(names, name)(runner._process, *args, **kwargs)


def _from_stdlib_socket(runner: _Runner, sock: socket.socket) -> object:
    return TrioSocket(share(sock)) if isinstance(sock, StdlibSocket) else NotImplemented


def _simulating_new_sockets(original: Callable[..., None]) -> object:
    def __init__(
        self: socket.socket, family: int = -1, type: int = -1, proto: int = -1, fileno: Any = None
    ) -> None:
        if (process := current_process()) and fileno is None and self.__class__ is socket.socket:
            family = socket.AF_INET if family == -1 else family
            type = socket.SOCK_STREAM if type == -1 else type
            simulate(self, Descriptor(process, family, type, max(proto, 0)))
        else:
            original(self, family, type, proto, fileno)  # On a node, the guard refuses this.

    return __init__


_LOOKUPS = (
    *("getaddrinfo", "getnameinfo", "gethostname"),
    *("gethostbyaddr", "gethostbyname", "gethostbyname_ex"),
)
STAND_INS = [
    StandIn(trio.socket, "from_stdlib_socket", _from_stdlib_socket),
    *(StandIn(_socket, name, functools.partial(_looking_up, name)) for name in _LOOKUPS),
]


def wrappings() -> Iterator[Wrapping]:
    yield socket.socket, "__init__", _simulating_new_sockets
