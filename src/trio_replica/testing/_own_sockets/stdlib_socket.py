"""What `socket.socket()` gives on a node: a socket that can do all that never waits.

That is enough to find a free port, or to set a listener up and hand it to trio. A call that
could wait for the network is refused, since all nodes share the thread that it would block.
"""

import socket
import weakref
from typing import Any, NoReturn

from .descriptor import Address, Descriptor, refuse
from .names import getaddrinfo

DEFAULT_BACKLOG = 128


class _State:
    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.timeout = socket.getdefaulttimeout()
        self.is_shared = False  # with a trio socket


# An object that starts as a `socket.socket` can change its class, but cannot gain attributes.
_states: "weakref.WeakKeyDictionary[socket.socket, _State]" = weakref.WeakKeyDictionary()


def simulate(sock: socket.socket, descriptor: Descriptor) -> None:
    """Make a simulated socket of one that has been created but not initialised."""
    sock.__class__ = StdlibSocket
    _states[sock] = state = _State(descriptor)
    weakref.finalize(sock, _dropped, state).atexit = False


def _dropped(state: _State) -> None:
    """Many who look for a free port leave it to Python to close the socket."""
    if not (state.is_shared or state.descriptor.is_in_use):
        state.descriptor.close()


def share(sock: socket.socket) -> Descriptor:
    _states[sock].is_shared = True
    return _states[sock].descriptor


def view_of(descriptor: Descriptor) -> socket.socket:
    simulate(sock := socket.socket.__new__(socket.socket), descriptor)
    share(sock)
    return sock


class StdlibSocket(socket.socket):
    __slots__ = ()

    @property
    def _descriptor(self) -> Descriptor:
        return _states[self].descriptor

    @property
    def family(self) -> socket.AddressFamily:
        return self._descriptor.family

    @property
    def type(self) -> socket.SocketKind:
        return socket.SOCK_STREAM

    @property
    def proto(self) -> int:
        return self._descriptor.proto

    def __repr__(self) -> str:
        return f"<simulated socket.socket on {self._descriptor.process.hostname}>"

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._descriptor.close()

    def bind(self, address: Any, /) -> None:
        if not isinstance(address, tuple) or len(address) < 2:
            raise TypeError(f"bind(): the address must be a tuple (host, port), not {address!r}")
        descriptor = self._descriptor
        found = getaddrinfo(descriptor.process, address[0] or descriptor.any_ip, 0, self.family)
        descriptor.bind(found[0][4][0], address[1])

    def listen(self, backlog: int = DEFAULT_BACKLOG, /) -> None:
        self._descriptor.listen(backlog)

    def shutdown(self, how: int, /) -> None:
        self._descriptor.shutdown(how)

    def getsockname(self) -> Address:
        return self._descriptor.getsockname()

    def getpeername(self) -> Address:
        return self._descriptor.getpeername()

    def setsockopt(self, level: int, option: int, value: Any, *_: Any) -> None:
        self._descriptor.setsockopt(level, option, value)

    def getsockopt(self, level: int, option: int, length: int | None = None, /) -> Any:
        return self._descriptor.getsockopt(level, option, length)

    def settimeout(self, value: float | None, /) -> None:
        _states[self].timeout = value

    def gettimeout(self) -> float | None:
        return _states[self].timeout

    def setblocking(self, flag: bool, /) -> None:
        self.settimeout(None if flag else 0.0)

    def getblocking(self) -> bool:
        return self.gettimeout() != 0

    def set_inheritable(self, inheritable: bool) -> None:
        """No simulated child inherits a socket."""

    def get_inheritable(self) -> bool:
        return False

    def fileno(self) -> int:
        return -1 if self._descriptor.closed else no_descriptor()


def no_descriptor(*_: object) -> NoReturn:
    refuse("needed the file descriptor of a simulated socket, which has none")


def _refusal(name: str) -> Any:
    def method(*_: object, **__: object) -> NoReturn:
        refuse(f"called {name}() on a blocking socket of the standard library, not on one of trio")

    return method


for _name in dir(socket.socket):
    if _name.startswith(("accept", "connect", "makefile", "recv", "send")):
        setattr(StdlibSocket, _name, _refusal(_name))
    elif _name in ("detach", "dup"):
        setattr(StdlibSocket, _name, no_descriptor)
