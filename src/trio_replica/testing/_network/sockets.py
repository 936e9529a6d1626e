"""The two interfaces that Python programs have to a simulated `Socket`.

`trio.socket.socket()` gives a `TrioSocket`, which has the checkpoints and errors of trio's own.

`socket.socket()` gives a `StdlibSocket`, which can do all that never waits. That is enough to find
a free port, or to set a listener up and hand it to trio. A call that could wait for the network is
refused, since all nodes share the thread that it would block.
"""

import dataclasses
import errno
import operator
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self, TypeVar, cast

import trio

from .._trace import TLS_RECORD
from .cluster import os_error
from .connection import WINDOW, Connection
from .kernel import Address, Process, Socket, refuse
from .names import getaddrinfo

T = TypeVar("T")

# trio's streams and anyio's call `fileno()`, but only to see whether the socket is closed.
_ASK_ONLY_IF_CLOSED = (trio.SocketStream.send_all.__globals__["__name__"], "anyio._backends._trio")
_NO_SUCH_DESCRIPTOR = 2**31 - 1
_TRACED_BYTES = 256
_TYPE_FLAGS = getattr(socket, "SOCK_NONBLOCK", 0) | getattr(socket, "SOCK_CLOEXEC", 0)
_IDLE_FLAGS = sum(  # These make no difference to a socket that never blocks.
    getattr(socket, name, 0) for name in ("MSG_DONTWAIT", "MSG_MORE", "MSG_NOSIGNAL", "MSG_WAITALL")
)


def is_tcp(family: int, type: int, proto: int) -> bool:
    return (
        family in (socket.AF_INET, socket.AF_INET6)
        and type & ~_TYPE_FLAGS == socket.SOCK_STREAM
        and proto in (0, socket.IPPROTO_TCP)
    )


def _check_flags(flags: int) -> None:
    unknown = int(flags) & ~_IDLE_FLAGS
    if unknown:
        refuse(f"gave a socket the flags {unknown:#x}")


def _no_descriptor(*_: object) -> NoReturn:
    refuse("needed the file descriptor of a simulated socket, which has none")


def forwarded(name: str) -> property:
    """An attribute of a wrapper that is the attribute of that name of its `_inner`."""
    return property(lambda self: getattr(self._inner, name))


class TrioSocket(Socket, trio.socket.SocketType):
    """`Socket` has the calls that never wait, under trio's names. This adds the others."""

    did_shutdown_SHUT_WR = False

    def __init__(self, process: Process, family: int, type: int, proto: int) -> None:
        if family == socket.AF_UNIX:
            refuse("opened a Unix socket")
        if type & ~_TYPE_FLAGS == socket.SOCK_DGRAM:
            refuse("opened a UDP socket")
        if not is_tcp(family, type, proto):
            refuse("opened a non-TCP socket")
        super().__init__(process, family, proto)
        self._speaks_tls: bool | None = None

    def __repr__(self) -> str:
        return f"<simulated trio.socket.socket on {self.process.hostname}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _sock(self) -> socket.socket:
        """anyio looks here for addresses and options."""
        sock = socket.socket.__new__(socket.socket)
        simulate(sock, self)
        share(sock)
        return sock

    def shutdown(self, flag: int) -> None:
        super().shutdown(flag)
        self.did_shutdown_SHUT_WR |= flag != socket.SHUT_RD

    def is_readable(self) -> bool:
        if self._backlog:
            return bool(self._queue)
        if self.connection:
            return self.connection.is_readable() or self._stopped_reading
        return not self._dialling

    def set_inheritable(self, inheritable: bool) -> None:
        """No simulated child inherits a socket."""

    def get_inheritable(self) -> bool:
        return False

    def fileno(self) -> int:
        if self.closed:
            return -1
        if sys._getframe(1).f_globals.get("__name__") not in _ASK_ONLY_IF_CLOSED:
            _no_descriptor()
        return _NO_SUCH_DESCRIPTOR

    detach = dup = _no_descriptor

    # Making connections

    async def bind(self, address: Any) -> None:
        ip, port = await self._resolve(address, socket.AI_PASSIVE)
        await trio.lowlevel.checkpoint()
        self.bind_nowait(ip, port)

    async def connect(self, address: Any) -> None:
        try:
            ip, port = await self._resolve(address, 0)
            await trio.lowlevel.checkpoint()
            self._start_dial(ip, port)
            await self._ready.wait(ready=False)
        except (trio.Cancelled, KeyboardInterrupt):
            self.close()  # As in trio, since the kernel cannot take a connect back.
            raise
        if self._dial_error:
            text = f"Error connecting to {(ip, port)!r}: {os.strerror(self._dial_error)}"
            raise OSError(self._dial_error, text)

    async def accept(self) -> tuple["TrioSocket", Address]:
        def attempt() -> tuple[TrioSocket, Address] | None:
            connection = self.accept_nowait()
            if not self._backlog:
                raise os_error(errno.EINVAL)
            if connection is None:
                return None
            accepted = TrioSocket(self.process, self.family, self.type, self.proto)
            accepted.options.update(self.options)
            accepted._adopt(connection)
            return accepted, self._address(connection.peer_host, connection.peer_port)

        return await self._retry(attempt, self.wait_acceptable)

    async def _resolve(self, address: Any, flags: int) -> tuple[str, int]:
        ipv6 = self.family == socket.AF_INET6
        if not isinstance(address, tuple) or not 2 <= len(address) <= (4 if ipv6 else 2):
            raise ValueError("address should be a (host, port) tuple")
        host, port = address[:2]
        if ipv6 and not self.options["IPV6_V6ONLY"]:
            flags |= socket.AI_V4MAPPED
        # getaddrinfo would quietly wrap a port that is out of range.
        service = 0 if isinstance(port, int) else port
        found = await trio.socket.getaddrinfo(
            host or None, service, self.family, self.type, self.proto, flags
        )
        found_address: Address = found[0][4]
        return found_address[0], port if isinstance(port, int) else found_address[1]

    # Data

    async def send(self, data: Any, flags: int = 0, /) -> int:
        def attempt() -> int | None:
            connection = self._require_connection(errno.EPIPE)
            _check_flags(flags)
            sent = connection.send_nowait(bytes(view[:WINDOW]))
            return None if view and not sent else sent

        with memoryview(data) as given, given.cast("B") as view:
            return await self._retry(attempt, self.wait_writable)

    async def recv(self, buflen: int, flags: int = 0, /) -> bytes:
        def attempt() -> bytes | None:
            if operator.index(buflen) < 0:
                raise ValueError("negative buffersize in recv")
            if not buflen:
                return b""
            connection = self._require_connection(errno.ENOTCONN)
            _check_flags(flags & ~int(socket.MSG_PEEK))
            data = connection.receive_nowait(buflen, peek=bool(flags & socket.MSG_PEEK))
            return b"" if data is None and self._stopped_reading else data

        return await self._retry(attempt, self._wait_readable)

    async def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        with memoryview(buffer) as given, given.cast("B") as view:
            if nbytes > len(view):
                raise ValueError("buffer too small for requested bytes")
            data = await self.recv(nbytes or len(view), flags)
            view[: len(data)] = data
        return len(data)

    async def _not_for_streams(self, *_: Any, **__: Any) -> NoReturn:
        refuse("used sendto, sendmsg, recvfrom or recvmsg in place of send or recv")

    sendto = sendmsg = recvfrom = recvfrom_into = recvmsg = recvmsg_into = _not_for_streams

    def _adopt(self, connection: Connection) -> None:
        super()._adopt(connection)
        connection.record_send = self._record_send

    def _record_send(self, host: str, peer: str, data: bytes) -> None:
        """One short entry for each write, since nothing says that these bytes are lines."""
        if self._speaks_tls is None:
            self._speaks_tls = bool(TLS_RECORD.match(data))
        if self._speaks_tls:
            text = f"({len(data)} bytes of TLS)"
        else:
            text = data[:_TRACED_BYTES].decode(errors="backslashreplace")
            if len(data) > _TRACED_BYTES:
                text += f"... ({len(data)} bytes in all)"
        self.process.cluster.recorder.add("send", host, peer, text)

    # Waiting

    async def wait_writable(self) -> None:
        await self._require_connection(errno.ENOTCONN).wait_writable()

    async def _wait_readable(self) -> None:
        await self._require_connection(errno.ENOTCONN).wait_readable()

    async def _retry(
        self, attempt: Callable[[], T | None], wait: Callable[[], Awaitable[None]]
    ) -> T:
        """Repeat `attempt` while it returns `None`, which means that it would block.

        This is a checkpoint, which is cancelled either before it has had an effect or not at all.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            result = attempt()
        except Exception:
            await trio.lowlevel.cancel_shielded_checkpoint()
            raise
        if result is not None:
            await trio.lowlevel.cancel_shielded_checkpoint()
        while result is None:
            await wait()
            result = attempt()
        return result


@dataclasses.dataclass
class _State:
    """The attributes of a `StdlibSocket`."""

    inner: TrioSocket
    timeout: float | None
    is_shared: bool = False  # Whether `inner` has been given out.


def simulate(sock: socket.socket, inner: TrioSocket) -> None:
    """Make a `StdlibSocket` of a socket that has been created but not initialised."""
    sock.__class__ = StdlibSocket
    cast(StdlibSocket, sock)._state = _State(inner, socket.getdefaulttimeout())


def share(sock: socket.socket) -> TrioSocket:
    """Return the trio socket behind a `StdlibSocket`. It may now outlive `sock`."""
    state = cast(StdlibSocket, sock)._state
    state.is_shared = True
    return state.inner


class StdlibSocket(socket.socket):
    # An object that starts as a `socket.socket` can change its class, but cannot gain attributes.
    # So the state takes over the slot that counts `makefile()` calls, which are refused.
    __slots__ = ()
    _state: _State = vars(socket.socket)["_io_refs"]

    def __del__(self) -> None:
        """Many who look for a free port leave it to Python to close the socket."""
        if not (self._state.is_shared or self._inner.is_in_use):
            self._inner.close()

    @property
    def _inner(self) -> TrioSocket:
        return self._state.inner

    def __repr__(self) -> str:
        return f"<simulated socket.socket on {self._inner.process.hostname}>"

    def __exit__(self, *_: object) -> None:
        self.close()

    def bind(self, address: Any, /) -> None:
        if not isinstance(address, tuple) or len(address) < 2:
            raise TypeError(f"bind(): the address must be a tuple (host, port), not {address!r}")
        inner = self._inner
        found = getaddrinfo(inner.process, address[0] or inner.any_ip, 0, inner.family)
        inner.bind_nowait(found[0][4][0], address[1])

    def settimeout(self, value: float | None, /) -> None:
        self._state.timeout = value

    def gettimeout(self) -> float | None:
        return self._state.timeout

    def setblocking(self, flag: bool, /) -> None:
        self.settimeout(None if flag else 0.0)

    def getblocking(self) -> bool:
        return self.gettimeout() != 0

    def fileno(self) -> int:
        return -1 if self._inner.closed else _no_descriptor()


def _refusal(name: str) -> Any:
    def method(*_: object, **__: object) -> NoReturn:
        refuse(f"called {name}() on a blocking socket of the standard library, not on one of trio")

    return method


_THE_SAME_AS_IN_TRIO = (
    *("family", "type", "proto", "listen", "shutdown", "close", "detach", "dup"),
    *("getsockname", "getpeername", "getsockopt", "setsockopt"),
    *("get_inheritable", "set_inheritable"),
)
for _name in dir(socket.socket):
    if _name.startswith(("accept", "connect", "makefile", "recv", "send")):
        setattr(StdlibSocket, _name, _refusal(_name))
    elif _name in _THE_SAME_AS_IN_TRIO:
        setattr(StdlibSocket, _name, forwarded(_name))
