"""The real network, behind the seam in `seam.py`."""

import contextlib
import errno
import os
import re
import socket
import sys
import weakref
from collections.abc import Mapping

import trio

from .._events import Event
from .._util.hosts import find_other_hosts, has_address, is_this_host, lookup_failed
from .._util.open_files import make_room_for
from .seam import Connection, Listener, Network, simulated_network, simulated_route

if sys.platform == "linux":
    import fcntl
    import termios

_IPV4 = re.compile(r"[0-9.]+")
_READ_BYTES = 64 * 1024
_SOCKETS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # A forked child's copies would keep a dead rank's connections open.
    for sock in list(_SOCKETS):
        sock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_sockets)


class _Socket:
    """A plain non-blocking socket, because trio's has no synchronous send."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        _SOCKETS.add(sock)
        self._socket = sock

    def _fileno(self) -> int:
        if (fileno := self._socket.fileno()) < 0:
            raise trio.ClosedResourceError
        return fileno

    async def wait_readable(self) -> None:
        await trio.lowlevel.wait_readable(self._fileno())

    async def wait_writable(self) -> None:
        await trio.lowlevel.wait_writable(self._fileno())

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            with contextlib.suppress(OSError):
                self._socket.close()


class _TcpConnection(_Socket):
    def __init__(self, sock: socket.socket) -> None:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            local, peer = sock.getsockname(), sock.getpeername()
            if local == peer:
                # Dialling a free local port can, rarely, connect a socket to itself.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        except OSError:
            sock.close()
            raise
        super().__init__(sock)
        self.local_host: str = local[0].removeprefix("::ffff:")
        self.peer_host: str = peer[0].removeprefix("::ffff:")

    def send_nowait(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data, _NO_SIGPIPE)
        except BlockingIOError:
            return 0

    def receive_nowait(self) -> bytes | None:
        try:
            return self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return None

    def unacknowledged(self) -> int:
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError):  # The latter once it is closed.
                answer = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
                return int.from_bytes(answer, sys.byteorder)
        return 0

    def enlarge_send_buffer(self, nbytes: int) -> None:
        with contextlib.suppress(OSError):
            size = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size + nbytes)

    def watch_host(self, seconds: float | None) -> None:
        interval = min(max(int((seconds or 0) / 4), 1), 32767)
        options = {
            "TCP_KEEPIDLE": interval,
            "TCP_KEEPALIVE": interval,  # macOS's name for the above
            "TCP_KEEPINTVL": interval,
            "TCP_KEEPCNT": 3,
            "TCP_USER_TIMEOUT": min(int(max(seconds, 1) * 1000), 2**31 - 1) if seconds else 0,
        }
        for name, value in options.items():
            # Without one of these, a vanished host is noticed later, but still noticed.
            with contextlib.suppress(AttributeError, OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, seconds is not None)

    def send_eof(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)


_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)


class _TcpListener(_Socket):
    def __init__(self, host: str, port: int) -> None:
        both_families = host in ("", "::") and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both_families or ":" in host else socket.AF_INET
        # Only getaddrinfo understands a zone, as in fe80::1%eth0.
        flags = socket.AI_NUMERICHOST | socket.AI_PASSIVE
        address = socket.getaddrinfo(host or None, port, family, flags=flags)[0][4]
        try:
            sock = socket.create_server(
                address, family=family, backlog=0xFFFF, dualstack_ipv6=both_families
            )
        except OSError as error:
            raise _plain(error) from None
        super().__init__(sock)
        self.host = host
        self.port: int = sock.getsockname()[1]

    async def wait_acceptable(self) -> None:
        await self.wait_readable()

    def accept_nowait(self) -> Connection | None:
        while True:
            try:
                sock, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return None
            with contextlib.suppress(OSError):  # It was reset before we got to it.
                return _TcpConnection(sock)


class _SystemNetwork:
    def __init__(self) -> None:
        self.hostname = socket.gethostname()
        self.pid = os.getpid()
        self.environ: Mapping[str, str] = os.environ
        self.has_files = True

    def listen(self, host: str, port: int, connections: int) -> Listener:
        if (most := make_room_for(connections)) < connections:
            raise OSError(errno.EMFILE, f"{connections} connections, but only {most} open files")
        return _TcpListener(host, port)

    async def dial(self, host: str, port: int) -> Connection:
        if simulated := _simulated_route_to(host):
            return await simulated.dial(host, port)
        if _IPV4.fullmatch(host):  # Nothing to look up, and no addresses to race.
            return _TcpConnection(await _connect_ipv4(host, port))
        sock = await connect_by_name(host, port)
        return _TcpConnection(socket.socket(fileno=sock.detach()))

    async def is_own(self, host: str) -> bool:
        return await is_this_host(host)

    async def other_hosts(self, host: str) -> list[str]:
        return await find_other_hosts(host, has_address)

    def random_hex(self, nbytes: int) -> str:
        return os.urandom(nbytes).hex()

    def observe(self, event: Event) -> None:
        pass


async def connect_by_name(host: str, port: int) -> trio.socket.SocketType:
    """A simulated node runs this too, so that its dials fail and are cancelled as real ones are.

    There is a nursery inside, so a cancellation comes out of this in an exception group.
    """
    try:
        stream = await trio.open_tcp_stream(host, port)
    except socket.gaierror as error:
        raise lookup_failed(host, error) from None
    except OSError as error:
        # trio's own error only says that all attempts failed.
        attempts = getattr(error.__cause__, "exceptions", [error])
        refused = [e for e in attempts if isinstance(e, ConnectionRefusedError)]
        raise _plain((refused or attempts)[0]) from None
    return stream.socket


async def _connect_ipv4(host: str, port: int) -> socket.socket:
    sock = socket.socket()
    try:
        sock.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            sock.connect((host, port))
        await trio.lowlevel.wait_writable(sock)
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _plain(error: OSError) -> OSError:
    return OSError(error.errno, os.strerror(error.errno)) if error.errno else error


def _simulated_route_to(host: str) -> Network | None:
    route = simulated_route.get()
    return route(host) if route else None


def current_network() -> Network:
    return simulated_network.get() or _SystemNetwork()


def network_towards(host: str) -> Network:
    return simulated_network.get() or _simulated_route_to(host) or _SystemNetwork()
