"""Leading a node's calls of the `socket` module to its simulated machine.

The standard library has no hooks, so its functions are replaced in the whole process while a
simulation is open. Outside a node, each replacement calls the original.
"""

import _socket
import contextlib
import functools
import socket
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import trio

from .._kernel.process import current_process
from . import names
from .descriptor import Descriptor
from .stdlib_socket import StdlibSocket, share, simulate
from .trio_socket import TrioSocket

_LOOKUPS = (
    "getaddrinfo",
    "gethostbyaddr",
    "gethostbyname",
    "gethostbyname_ex",
    "gethostname",
    "getnameinfo",
)


def _on_nodes(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if process := current_process():
            return stand_in(process, *args, **kwargs)
        return original(*args, **kwargs)

    return either


def _simulating_new_sockets(original: Callable[..., None]) -> Any:
    @functools.wraps(original)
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


def _taking_simulated_sockets(original: Callable[..., trio.socket.SocketType]) -> Any:
    @functools.wraps(original)
    def from_stdlib_socket(sock: socket.socket) -> trio.socket.SocketType:
        return TrioSocket(share(sock)) if isinstance(sock, StdlibSocket) else original(sock)

    return from_stdlib_socket


class _Replacements:
    def __init__(self) -> None:
        lookups = {getattr(_socket, name): getattr(names, name) for name in _LOOKUPS}
        convert = trio.socket.from_stdlib_socket
        pairs = [(real, _on_nodes(real, simulated)) for real, simulated in lookups.items()]
        pairs.append((convert, _taking_simulated_sockets(convert)))
        self._pairs = {id(function): pair for pair in pairs for function in pair}
        self._places: list[tuple[dict[str, Any], str, object, object]] = []
        self._modules_seen = 0
        self._open_simulations = 0
        self._init: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        socket_class: Any = socket.socket
        if not self._open_simulations:
            self._find_places()
            for namespace, name, real, replacement in self._places:
                if namespace.get(name) is real:
                    namespace[name] = replacement
            self._init = socket_class.__init__
            socket_class.__init__ = _simulating_new_sockets(self._init)
        self._open_simulations += 1
        try:
            yield
        finally:
            self._open_simulations -= 1
            if not self._open_simulations:
                socket_class.__init__ = self._init
                for namespace, name, real, replacement in self._places:
                    if namespace.get(name) is replacement:
                        namespace[name] = real

    def _find_places(self) -> None:
        """A module that has said `from socket import gethostname` holds a copy of its own.

        Searching takes milliseconds, so it is done again only after more has been imported.
        """
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self._places = [
                (vars(module), name, *self._pairs[id(value)])
                for module in list(sys.modules.values())
                if type(module) is ModuleType and module is not names
                if not self._pairs.keys().isdisjoint(map(id, vars(module).values()))
                for name, value in vars(module).items()
                if id(value) in self._pairs
            ]


stdlib_replaced = _Replacements().installed
