"""Leading users' own sockets and lookups to the simulated network, while a simulation is open.

trio has public hooks for this, which last for one run. The standard library has none, so its
functions are replaced in the whole process. Each hook and replacement asks whose code is
running, and outside a node it does what would have been done without it.
"""

import _socket
import contextlib
import functools
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import trio

from .._net.seam import simulated_network, simulated_route
from . import _names
from ._descriptor import Descriptor, is_tcp
from ._process import Process
from ._stdlib_socket import StdlibSocket, share, simulate
from ._trio_socket import TrioSocket
from ._visitor import UndecidedSocket, Visitor


def _current_process() -> Process | None:
    network = simulated_network.get()
    return network if isinstance(network, Process) else None


@contextlib.contextmanager
def networking_simulated() -> Iterator[Visitor]:
    """Simulations may overlap, and end in any order. The last to end takes the hooks out."""
    if (hooks := _hooks.get()) is None:
        _hooks.set(hooks := _TrioHooks())
    hooks.visitors.append(visitor := Visitor())
    try:
        with _stdlib.replaced():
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
        name, process = _names.as_text(host or b""), _current_process()
        # The test's other sockets are real, and must not be handed a simulated address.
        if process is None and type in (0, socket.SOCK_STREAM):
            process = self._route(name)
        if process is not None:
            await trio.lowlevel.checkpoint()
            if host is None or flags & socket.AI_NUMERICHOST:
                return _names.getaddrinfo(process, host, *details)
            found = _names.address_info(await _names.resolve(process, name), name, *details)
            return [(socket.AddressFamily(f), socket.SocketKind(t), *rest) for f, t, *rest in found]
        if self._resolver is not None:
            return await self._resolver.getaddrinfo(host, *details)
        look_up = functools.partial(socket.getaddrinfo, host, *details)
        return await trio.to_thread.run_sync(look_up, abandon_on_cancel=True)

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        if process := _current_process() or self._route(sockaddr[0]):
            await trio.lowlevel.checkpoint()
            return _names.getnameinfo(process, sockaddr, flags)
        if self._resolver is not None:
            return await self._resolver.getnameinfo(sockaddr, flags)
        look_up = functools.partial(socket.getnameinfo, sockaddr, flags)
        return await trio.to_thread.run_sync(look_up, abandon_on_cancel=True)

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> trio.socket.SocketType:
        if process := _current_process():
            return TrioSocket(Descriptor(process, family, type, proto))
        if self._factory is not None:
            real = self._factory.socket(family, type, proto)
        else:
            real = trio.socket.from_stdlib_socket(socket.socket(family, type, proto))
        return UndecidedSocket(real, self._route) if is_tcp(family, type, proto) else real


_hooks = trio.lowlevel.RunVar[_TrioHooks | None]("network hooks", default=None)


def _on_nodes(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if process := _current_process():
            return stand_in(process, *args, **kwargs)
        return original(*args, **kwargs)

    return either


def _simulating_new_sockets(original: Callable[..., None]) -> Any:
    @functools.wraps(original)
    def __init__(
        self: socket.socket, family: int = -1, type: int = -1, proto: int = -1, fileno: Any = None
    ) -> None:
        if (process := _current_process()) and fileno is None and self.__class__ is socket.socket:
            family = socket.AF_INET if family == -1 else family
            type = socket.SOCK_STREAM if type == -1 else type
            simulate(self, Descriptor(process, family, type, max(proto, 0)))
        else:
            original(self, family, type, proto, fileno)  # On a node, the guard refuses this.

    return __init__


def _taking_simulated_sockets(original: Callable[..., trio.socket.SocketType]) -> Any:
    @functools.wraps(original)
    def from_stdlib_socket(sock: socket.socket) -> trio.socket.SocketType:
        return TrioSocket(share(sock)) if isinstance(sock, StdlibSocket) else original(sock)

    return from_stdlib_socket


class _Stdlib:
    def __init__(self) -> None:
        self._replacements: dict[str, tuple[object, object]] = {}
        for name in _LOOKUPS:
            original = getattr(_socket, name)
            self._replacements[name] = original, _on_nodes(original, getattr(_names, name))
        original = trio.socket.from_stdlib_socket
        self._replacements["from_stdlib_socket"] = original, _taking_simulated_sockets(original)
        self._places: list[tuple[dict[str, Any], str]] = []
        self._modules_seen = 0
        self._users = 0
        self._init: Any = None

    @contextlib.contextmanager
    def replaced(self) -> Iterator[None]:
        if not self._users:
            self._find_places()
            self._swap(0, 1)
            self._init = socket.socket.__init__
            socket.socket.__init__ = _simulating_new_sockets(self._init)  # type: ignore[method-assign]
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                socket.socket.__init__ = self._init  # type: ignore[method-assign]
                self._swap(1, 0)

    def _find_places(self) -> None:
        """A module that has said `from socket import gethostname` holds a copy of its own."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            namespaces = [
                vars(each) for each in list(sys.modules.values()) if type(each) is _MODULE
            ]
            self._places = [
                (namespace, name)
                for namespace in namespaces
                for name in self._replacements
                if name in namespace
            ]

    def _swap(self, old: int, new: int) -> None:
        for namespace, name in self._places:
            if namespace.get(name) is (pair := self._replacements[name])[old]:
                namespace[name] = pair[new]


_MODULE = type(sys)
_LOOKUPS = (
    "getaddrinfo",
    "gethostbyaddr",
    "gethostbyname",
    "gethostbyname_ex",
    "gethostname",
    "getnameinfo",
)
_stdlib = _Stdlib()
