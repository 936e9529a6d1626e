"""A TCP socket of the user's own, as the kernel sees it: new, bound, listening or connected.

Its calls are the system calls of a non-blocking socket, and fail as they do on Linux.
`trio_socket.py` and `stdlib_socket.py` give it the two interfaces that Python programs use.
"""

import errno
import ipaddress
import operator
import socket
from typing import Any, NoReturn

from ..._util.address import MAX_PORT, is_loopback
from .._errors import SimulationError
from .._kernel.dial import Dial, source_ip
from .._kernel.ports import ANY_IPV4, ANY_IPV6, LOOPBACK_IPV4, LOOPBACK_IPV6, Binding, os_error
from .._kernel.process import Process
from .._kernel.sockets import WINDOW, Endpoint, Listener, Socket
from .._kernel.waiting import Readiness
from .._runner import resident
from .._trace import TLS_RECORD
from .socket_options import Options, option_name
from .watchdog import Watchdog

Address = tuple[Any, ...]  # as Python writes one: two items for IPv4, and four for IPv6

_LONGEST_BACKLOG = 4096  # Linux's default net.core.somaxconn
_TRACED_BYTES = 256
_TYPE_FLAGS = getattr(socket, "SOCK_NONBLOCK", 0) | getattr(socket, "SOCK_CLOEXEC", 0)
_IDLE_FLAGS = sum(  # These make no difference to a socket that never blocks.
    getattr(socket, name, 0) for name in ("MSG_DONTWAIT", "MSG_MORE", "MSG_NOSIGNAL", "MSG_WAITALL")
)


def refuse(what: str) -> NoReturn:
    """On a node, this fails the simulation even if the error is caught."""
    if process := resident.get():
        process._refuse(what)
    raise SimulationError(f"the test {what}. That is not simulated")


def is_tcp(family: int, type: int, proto: int) -> bool:
    return (
        family in (socket.AF_INET, socket.AF_INET6)
        and type & ~_TYPE_FLAGS == socket.SOCK_STREAM
        and proto in (0, socket.IPPROTO_TCP)
    )


def plain_ip(text: str) -> str:
    """The usual spelling of an address. One for IPv4 loses its IPv6 disguise."""
    ip = ipaddress.ip_address(text.partition("%")[0])
    return str(getattr(ip, "ipv4_mapped", None) or ip)


class Descriptor:
    def __init__(self, process: Process, family: int, type: int, proto: int) -> None:
        if not is_tcp(family, type, proto):
            kind = "UDP" if type & ~_TYPE_FLAGS == socket.SOCK_DGRAM else "non-TCP"
            refuse(f"opened a {'Unix' if family == socket.AF_UNIX else kind} socket")
        self.process = process
        self.family = socket.AddressFamily(family)
        self.proto = proto
        self.closed = False
        self.options = Options()
        self._binding: Binding | None = None
        self._listener: Listener | None = None
        self._dial: Dial | None = None
        self._connection: Socket | None = None
        self._watchdog: Watchdog | None = None
        self._stopped_reading = False
        self._speaks_tls: bool | None = None
        process.open_files[self] = None

    @property
    def is_in_use(self) -> bool:
        """Whether it does more than hold a port."""
        return bool(self._listener or self._dial or self._connection)

    # Addresses

    def bind(self, ip: str, port: int) -> None:
        self._check_open()
        ip, port = self._endpoint(ip, port)
        if self._binding or self._connection or self._is_barred(ip):
            raise os_error(errno.EINVAL)
        binding = Binding(
            ip,
            reuse_address=bool(self.options["SO_REUSEADDR"]),
            reuse_port=bool(self.options["SO_REUSEPORT"]),
            ipv6_only=bool(self.options["IPV6_V6ONLY"]),
        )
        self.process.bind(binding, port)
        self._binding = binding

    def getsockname(self) -> Address:
        self._check_open()
        if connection := self._connection:
            return self._address(connection.local_host, connection.local_port)
        if binding := self._binding:
            return self._address(binding.ip, binding.port)
        return self._address(self.any_ip, 0)

    def getpeername(self) -> Address:
        connection = self._require_connection(errno.ENOTCONN)
        if not connection.connected:
            raise os_error(errno.ENOTCONN)
        return self._address(connection.peer_host, connection.peer_port)

    @property
    def any_ip(self) -> str:
        return ANY_IPV4 if self.family == socket.AF_INET else ANY_IPV6

    def _endpoint(self, ip: str, port: int) -> Endpoint:
        if not 0 <= operator.index(port) <= MAX_PORT:
            raise OverflowError(f"port must be 0-{MAX_PORT}.")
        return plain_ip(ip), port

    def _address(self, ip: str, port: int) -> Address:
        if self.family == socket.AF_INET:
            return ip, port
        return ip if ":" in ip else f"::ffff:{ip}", port, 0, 0

    def _is_barred(self, ip: str) -> bool:
        return bool(self.options["IPV6_V6ONLY"]) and ":" not in ip

    def _bind_if_unbound(self) -> Binding:
        if self._binding is None:
            self.bind(self.any_ip, 0)
        assert self._binding is not None
        return self._binding

    # Listening and connecting

    def listen(self, backlog: int) -> None:
        self._check_open()
        if self._connection or self._dial:
            raise os_error(errno.EINVAL)
        if not self.process.alive:
            raise os_error(errno.ENETDOWN)
        room = min(max(operator.index(backlog), 0), _LONGEST_BACKLOG) + 1  # Linux allows one more.
        if self._listener is None:
            binding = self._bind_if_unbound()
            self.process.host.ports.check(binding, binding.port)
            binding.acquire()
            self._listener = Listener(self.process, binding.ip, binding, room)
        self._listener.backlog = room

    def accept(self) -> tuple["Descriptor", Address]:
        self._check_open()
        if self._listener is None:
            raise os_error(errno.EINVAL)
        if (connection := self._listener.accept_nowait()) is None:
            raise os_error(errno.EAGAIN)
        accepted = Descriptor(self.process, self.family, socket.SOCK_STREAM, self.proto)
        accepted.options = Options(self.options)
        accepted._adopt(connection)
        return accepted, self._address(connection.peer_host, connection.peer_port)

    def start_connecting(self, ip: str, port: int) -> None:
        self._check_open()
        ip, port = self._endpoint(ip, port)
        ip = {ANY_IPV4: LOOPBACK_IPV4, ANY_IPV6: LOOPBACK_IPV6}.get(ip, ip)
        if self.is_in_use:
            raise os_error(errno.EALREADY if self._dial else errno.EISCONN)
        if not self.process.alive:
            raise os_error(errno.ENETDOWN)
        if self._is_barred(ip) or (":" in ip and ip != LOOPBACK_IPV6):
            raise os_error(errno.ENETUNREACH)  # Between machines there is only IPv4.
        host, binding = self.process.host, self._bind_if_unbound()
        target = host if is_loopback(ip) else self.process.cluster.host_at(ip)
        ours = source_ip(host, ip) if binding.ip in (ANY_IPV4, ANY_IPV6) else binding.ip
        if (is_loopback(ours) and target is not host) or (":" in ours) != (":" in ip):
            raise os_error(errno.EINVAL)
        self._dial = Dial(self.process, target, (ours, binding.port), (ip, port))

    async def finish_connecting(self) -> None:
        assert self._dial is not None
        try:
            connection = await self._dial.run()
        finally:
            self._dial = None
        self._adopt(connection)

    def _adopt(self, connection: Socket) -> None:
        self._connection = connection
        self._watchdog = Watchdog(self.process.cluster, connection, self.options)
        connection.record_send = self._record_send
        self._apply_options()

    def take_connection(self) -> Socket:
        """Give the connection to the library, which has its own timeouts and its own trace."""
        connection, self._connection = self._connection, None
        assert connection is not None and self._watchdog is not None
        self._watchdog.stop()
        connection.record_send = self.process.cluster.recorder.sent
        self.close()
        return connection

    # Data

    def send(self, data: memoryview, flags: int) -> int:
        connection = self._require_connection(errno.EPIPE)
        _check_flags(flags)
        if not (sent := connection.send_nowait(bytes(data[:WINDOW]))) and data:
            raise os_error(errno.EAGAIN)
        assert self._watchdog is not None
        self._watchdog.wrote(sent)
        return sent

    def recv(self, most: int, flags: int) -> bytes:
        if operator.index(most) < 0:
            raise ValueError("negative buffersize in recv")
        if not most:
            return b""
        connection = self._require_connection(errno.ENOTCONN)
        _check_flags(flags & ~int(socket.MSG_PEEK))
        data = connection.receive_nowait(most, peek=bool(flags & socket.MSG_PEEK))
        if data is None and not self._stopped_reading:
            raise os_error(errno.EAGAIN)
        return data or b""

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

    def is_readable(self) -> bool:
        if self._listener:
            return self._listener.acceptable
        if self._connection:
            return self._connection.readable or self._stopped_reading
        return self._dial is None

    async def wait_readable(self) -> None:
        if self._listener:
            await self._listener.wait_acceptable()
        elif self._connection:
            await self._connection.wait_readable()

    async def wait_writable(self) -> None:
        await self._require_connection(errno.ENOTCONN).wait_writable()

    # Options

    def setsockopt(self, level: int, number: int, value: Any) -> None:
        name = self._option_name(level, number)
        if name == "IPV6_V6ONLY" and (self._binding or self._connection):
            raise os_error(errno.EINVAL)
        self.options.set(name, value if isinstance(value, int) else bytes(memoryview(value)))
        if self._binding:
            self._binding.reuse_address = bool(self.options["SO_REUSEADDR"])
        self._apply_options()

    def getsockopt(self, level: int, number: int, length: int | None = None) -> Any:
        value = self.options[name := self._option_name(level, number)]
        if name == "SO_ACCEPTCONN":
            value = int(self._listener is not None)
        elif name == "SO_ERROR" and self._connection:
            value = self._connection.take_error()
        return self.options.pack(name, value)[:length] if length else value

    def _option_name(self, level: int, number: int) -> str:
        self._check_open()
        if level == socket.IPPROTO_IPV6 and self.family == socket.AF_INET:
            raise os_error(errno.ENOPROTOOPT)
        return option_name(level, number) or refuse(f"used socket option {number} of level {level}")

    def _apply_options(self) -> None:
        if self._connection and self._watchdog:
            self._connection.resize_send_buffer(self.options["SO_SNDBUF"])
            self._watchdog.check()

    # Ending

    def shutdown(self, how: int) -> None:
        self._check_open()
        if how not in (socket.SHUT_RD, socket.SHUT_WR, socket.SHUT_RDWR):
            raise os_error(errno.EINVAL)
        if self._listener:
            if how != socket.SHUT_WR:
                self._stop_listening()
            return
        connection = self._require_connection(errno.ENOTCONN)
        if not connection.connected:
            raise os_error(errno.ENOTCONN)
        self._stopped_reading |= how != socket.SHUT_WR
        if how != socket.SHUT_RD:
            connection.send_eof()
        for readiness in connection.waits:
            readiness.wake()

    def close(self) -> None:
        self.closed = True
        for part in self._listener, self._connection:
            for readiness in part.waits if part else ():
                readiness.close()
        if self._dial:
            self._dial.settled.close()
        self.release()

    @property
    def waits(self) -> tuple[Readiness, ...]:
        """The listener and the connection are open files of their own."""
        return (self._dial.settled,) if self._dial else ()

    def release(self) -> None:
        if self not in self.process.open_files:
            return
        del self.process.open_files[self]
        self._stop_listening()
        if self._dial:
            self._dial.abandon()
        if self._connection and self._watchdog:
            self._watchdog.stop()
            self._connection.release(reset=self.options.resets_on_close)
        if self._binding:
            self._binding.release()

    def _stop_listening(self) -> None:
        if listener := self._listener:
            self._listener = None
            listener.release()
            for readiness in listener.waits:
                readiness.wake()

    def _check_open(self) -> None:
        if self.closed:
            raise os_error(errno.EBADF)

    def _require_connection(self, or_else: int) -> Socket:
        self._check_open()
        if self._connection is None:
            raise os_error(or_else)
        return self._connection


def _check_flags(flags: int) -> None:
    if unknown := int(flags) & ~_IDLE_FLAGS:
        refuse(f"gave a socket the flags {unknown:#x}")
