"""A process and its sockets, as the kernel of a machine knows them.

A `Socket` starts unbound, and goes on to listen or to dial. Its methods are the system calls of a
non-blocking socket, and fail as they do on Linux. Once it is connected, a `Connection` does the
rest.
"""

import errno
import functools
import ipaddress
import itertools
import operator
import socket
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import trio

from ..._events import BlockLeft, Event
from ..._net.seam import simulated_network
from ..._net.tcp import connect_by_name
from ..._util.address import MAX_PORT, is_loopback
from ..._util.hosts import find_other_hosts, resolves_to
from .._errors import SimulationError
from .cluster import (
    ANY_IPV4,
    ANY_IPV6,
    EPHEMERAL_PORTS,
    LOOPBACK_IPV4,
    LOOPBACK_IPV6,
    Binding,
    Cluster,
    Host,
    os_error,
)
from .connection import Connection, Endpoint
from .options import DEFAULT_OPTIONS, OPTION_NAMES, Options
from .waiting import Readiness

Address = tuple[Any, ...]  # as Python writes one: two items for IPv4, and four for IPv6

_USUAL_BACKLOG = 128
_LONGEST_BACKLOG = 4096  # Linux's default net.core.somaxconn
_SYN_PAUSES = (1, 2, 4, 8, 16, 32, 64)  # Linux's


class Process:
    """One simulated process. To the library it is the `Network` of `_net.seam`."""

    def __init__(self, cluster: Cluster, host: Host, environ: Mapping[str, str]) -> None:
        self.cluster = cluster
        self.host = host
        self.hostname = host.name
        self.pid = next(cluster.pids)
        self.environ = environ
        self.has_files = False
        self.alive = True
        self.open_files: dict[Socket | Connection, None] = {}
        self.on_event: Callable[[Event], None] = lambda event: None
        self.on_refusal: Callable[[str], None] = lambda what: None
        cluster.set_power(host, True)

    def listen(self, host: str, port: int, connections: int) -> "Socket":
        sock = Socket(self, socket.AF_INET6)
        sock.host = host
        sock.options["SO_REUSEADDR"] = 1
        try:
            sock.bind_nowait(host or ANY_IPV6, port)
        except OSError:
            sock.close()
            raise
        sock.listen(max(connections, _USUAL_BACKLOG))
        return sock

    async def dial(self, host: str, port: int) -> Connection:
        sock = cast(Socket, await self._connect(host, port))
        connection = sock.as_the_library_has_it()
        sock.connection = None  # As after `detach()`, the connection outlives this socket.
        sock.close()
        return connection

    async def open_stream(self, host: str, port: int) -> trio.SocketStream:
        """Like `dial`, for a test that speaks the library's protocol by hand."""
        stream = trio.SocketStream(await self._connect(host, port))
        cast(Socket, stream.socket).as_the_library_has_it()
        return stream

    async def _connect(self, host: str, port: int) -> trio.socket.SocketType:
        # trio's hooks give out the sockets of whoever is running, and the test may dial for us.
        caller = simulated_network.set(self)
        try:
            return await connect_by_name(host, port)
        finally:
            simulated_network.reset(caller)

    async def is_own(self, host: str) -> bool:
        return await resolves_to(host, lambda _, address: self.has_address(address[0]))

    async def other_hosts(self, host: str) -> list[str]:
        return await find_other_hosts(host, lambda _, address: self.has_address(address[0]))

    def has_address(self, ip: str) -> bool:
        return ip == self.host.ip or is_loopback(ip)

    def random_hex(self, nbytes: int) -> str:
        return self.cluster.random.randbytes(nbytes).hex()

    def observe(self, event: Event) -> None:
        if self.alive:
            if not isinstance(event, BlockLeft):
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


def refuse(what: str) -> NoReturn:
    """On a node, this fails the simulation even if the error is caught."""
    process = current_process()
    if process is not None:
        process.on_refusal(what)
    raise SimulationError(f"the test {what}. That is not simulated")


@functools.lru_cache(maxsize=1024)  # Every dial asks, and parsing is slow.
def plain_ip(text: str) -> str:
    """The usual spelling of an address. One for IPv4 loses its IPv6 disguise."""
    ip = ipaddress.ip_address(text.partition("%")[0])
    return str(getattr(ip, "ipv4_mapped", None) or ip)


class Socket:
    """A TCP socket. To the library, one that listens is the `Listener` of `_net.seam`."""

    # `TrioSocket` also inherits read-only properties of these names, which these hide.
    family = socket.AF_INET
    type = socket.SOCK_STREAM
    proto = 0

    def __init__(self, process: Process, family: int, proto: int = 0) -> None:
        self.process = process
        self.family = socket.AddressFamily(family)
        self.proto = proto
        self.host = ""  # the address as the library gave it
        self.port = 0
        self.options = Options(DEFAULT_OPTIONS)
        self.connection: Connection | None = None
        self._binding: Binding | None = None
        self._backlog = 0  # above 0 while it listens
        self._queue: deque[Connection] = deque()  # those that wait to be accepted
        self._dialling = False
        self._dial_error = 0
        self._stopped_reading = False
        self._ready = Readiness()  # for a connection to accept, or for the end of a dial
        self.waits = (self._ready,)
        process.open_files[self] = None

    @property
    def closed(self) -> bool:
        return self._ready.closed

    @property
    def is_in_use(self) -> bool:
        """Whether it does more than hold a port."""
        return bool(self._backlog or self._dialling or self.connection)

    # Addresses

    def bind_nowait(self, ip: str, port: int) -> Binding:
        self._check_open()
        ip, port = _endpoint(ip, port)
        if self._binding or self.connection or self._is_barred(ip):
            raise os_error(errno.EINVAL)
        self._check_alive()
        if not (ip in (ANY_IPV4, ANY_IPV6) or self.process.has_address(ip)):
            raise os_error(errno.EADDRNOTAVAIL)
        binding = Binding(ip, port or self._free_port(), self.options)
        self._check_port(binding)
        self.process.host.bindings.setdefault(binding.port, []).append(binding)
        self._binding, self.port = binding, binding.port
        return binding

    def getsockname(self) -> Address:
        self._check_open()
        if self.connection:
            return self._address(self.connection.local_host, self.connection.local_port)
        return self._address(self._binding.ip if self._binding else self.any_ip, self.port)

    def getpeername(self) -> Address:
        connection = self._require_connection(errno.ENOTCONN)
        if not connection.is_connected():
            raise os_error(errno.ENOTCONN)
        return self._address(connection.peer_host, connection.peer_port)

    @property
    def any_ip(self) -> str:
        return ANY_IPV4 if self.family == socket.AF_INET else ANY_IPV6

    def _address(self, ip: str, port: int) -> Address:
        if self.family == socket.AF_INET:
            return ip, port
        return ip if ":" in ip else f"::ffff:{ip}", port, 0, 0

    def _is_barred(self, ip: str) -> bool:
        return bool(self.options["IPV6_V6ONLY"]) and ":" not in ip

    def _free_port(self) -> int:
        for port in itertools.islice(self.process.cluster.ephemeral_ports, len(EPHEMERAL_PORTS)):
            if not self.process.host.holders(port):
                return port
        raise os_error(errno.EADDRINUSE)

    def _check_port(self, binding: Binding) -> None:
        if any(map(binding.conflicts_with, self.process.host.holders(binding.port))):
            raise os_error(errno.EADDRINUSE)

    # Listening

    def listen(self, backlog: int = _USUAL_BACKLOG) -> None:
        self._check_open()
        if self.connection or self._dialling:
            raise os_error(errno.EINVAL)
        self._check_alive()
        room = min(max(operator.index(backlog), 0), _LONGEST_BACKLOG) + 1  # Linux allows one more.
        if not self._backlog:
            binding = self._binding or self.bind_nowait(self.any_ip, 0)
            self._check_port(binding)  # With SO_REUSEADDR many may bind, but only one may listen.
            binding.listener = self
        self._backlog = room

    async def wait_acceptable(self) -> None:
        await self._ready.wait(bool(self._queue))

    def accept_nowait(self) -> Connection | None:
        self._check_open()
        return self._queue.popleft() if self._queue else None

    def _enqueue(self, connection: Connection) -> None:
        """A handshake is complete. The socket may have stopped listening since it began."""
        if self._binding and self._backlog:
            connection.binding = self._binding
            self._binding.users += 1
            self.process.open_files[connection] = None
            self._queue.append(connection)
            self._ready.wake()
        else:
            connection.release(reset=True)

    def _stop_listening(self) -> None:
        if self._binding and self._backlog:
            self._binding.listener = None
            self._backlog = 0
            while self._queue:
                self._queue.popleft().release(reset=True)
            self._ready.wake()

    # Dialling

    def _start_dial(self, ip: str, port: int) -> None:
        """`_ready` is woken when the dial ends, with a `connection` or a `_dial_error`."""
        self._check_open()
        ip, port = _endpoint(ip, port)
        ip = {ANY_IPV4: LOOPBACK_IPV4, ANY_IPV6: LOOPBACK_IPV6}.get(ip, ip)
        if self.is_in_use:
            raise os_error(errno.EALREADY if self._dialling else errno.EISCONN)
        self._check_alive()
        if self._is_barred(ip) or (":" in ip and ip != LOOPBACK_IPV6):
            raise os_error(errno.ENETUNREACH)  # Between machines there is only IPv4.
        host = self.process.host
        if is_loopback(ip):
            target, source_ip = host, LOOPBACK_IPV6 if ":" in ip else LOOPBACK_IPV4
        else:
            target, source_ip = host.cluster.host_at(ip), host.ip
        binding = self._binding or self.bind_nowait(self.any_ip, 0)
        if binding.ip not in (ANY_IPV4, ANY_IPV6):
            source_ip = binding.ip
        if (is_loopback(source_ip) and target is not host) or (":" in source_ip) != (":" in ip):
            raise os_error(errno.EINVAL)

        pauses = list(_SYN_PAUSES)

        def send_syn() -> None:
            if self._dialling and pauses:
                host.cluster.timers.call_later(host.cluster.round_trip(host, target), take_answer)
            elif self._dialling:
                self._end_dial(errno.ETIMEDOUT)

        def take_answer() -> None:
            if self._dialling:
                self._knock(target, (source_ip, self.port), (ip, port))
            if self._dialling:
                host.cluster.timers.call_later(pauses.pop(0), send_syn)

        self._dialling = True
        send_syn()

    def _knock(self, target: Host, ours: Endpoint, theirs: Endpoint) -> None:
        """End the dial, if `target` answers."""
        host, cluster = self.process.host, self.process.cluster
        if not cluster.connects(host, target):
            return
        ip, port = theirs
        found = [each for each in target.holders(port) if each.listener and each.covers(ip)]
        if not found:
            cluster.recorder.add("refuse", target.name, host.name)
            self._end_dial(errno.ECONNREFUSED)
            return
        # Only SO_REUSEPORT allows several.
        listener: Socket = (found[0] if len(found) == 1 else cluster.random.choice(found)).listener
        if len(listener._queue) < listener._backlog:
            cluster.recorder.add("connect", host.name, target.name)
            client = Connection(host, self.process.open_files, ours, theirs)
            server = Connection(target, listener.process.open_files, theirs, ours)
            self.process.open_files[client] = None
            client.open(server, listener._enqueue)
            self._adopt(client)
            self._end_dial(0)

    def _end_dial(self, error: int) -> None:
        self._dialling, self._dial_error = False, error
        self._ready.wake()

    def _adopt(self, connection: Connection) -> None:
        self.connection = connection
        self._apply_options()

    def as_the_library_has_it(self) -> Connection:
        """Return the connection, traced line by line and with no timeouts until `watch_host`."""
        assert self.connection is not None
        self.connection.set_timeouts(None)
        self.connection.record_send = self.process.cluster.recorder.sent
        return self.connection

    # Options

    def setsockopt(self, level: int, optname: int, value: Any, optlen: int | None = None) -> None:
        name = self._option_name(level, optname)
        if name == "IPV6_V6ONLY" and (self._binding or self.connection):
            raise os_error(errno.EINVAL)
        self.options.set(name, value if isinstance(value, int) else bytes(memoryview(value)))
        self._apply_options()

    def getsockopt(self, level: int, optname: int, buflen: int | None = None) -> Any:
        name = self._option_name(level, optname)
        value = self.options[name]
        if name == "SO_ACCEPTCONN":
            value = int(self._backlog > 0)
        elif name == "SO_ERROR" and self.connection:
            value = self.connection.take_error()
        return self.options.pack(name, value)[:buflen] if buflen else value

    def _option_name(self, level: int, number: int) -> str:
        self._check_open()
        if level == socket.IPPROTO_IPV6 and self.family == socket.AF_INET:
            raise os_error(errno.ENOPROTOOPT)
        if (level, number) not in OPTION_NAMES:
            refuse(f"used socket option {number} of level {level}")
        return OPTION_NAMES[level, number]

    def _apply_options(self) -> None:
        if self.connection:
            self.connection.resize_send_buffer(self.options["SO_SNDBUF"])
            self.connection.set_timeouts(self.options.timeouts)

    # Ending

    def shutdown(self, flag: int) -> None:
        self._check_open()
        if flag not in (socket.SHUT_RD, socket.SHUT_WR, socket.SHUT_RDWR):
            raise os_error(errno.EINVAL)
        if self._backlog:
            if flag != socket.SHUT_WR:
                self._stop_listening()
            return
        if self.connection is None or not self.connection.is_connected():
            raise os_error(errno.ENOTCONN)
        self._stopped_reading |= flag != socket.SHUT_WR
        if flag != socket.SHUT_RD:
            self.connection.send_eof()
        for readiness in self.connection.waits:
            readiness.wake()

    def close(self) -> None:
        self._ready.close()
        if self.connection:
            self.connection.close(reset=self.options.resets_on_close)
        self.release()

    def release(self) -> None:
        """The socket is closed, or its process is gone."""
        if self not in self.process.open_files:
            return
        del self.process.open_files[self]
        self._stop_listening()
        self._end_dial(errno.ECONNABORTED)
        if self.connection:
            self.connection.release(reset=self.options.resets_on_close)
        if self._binding:
            self._binding.users -= 1

    def _check_open(self) -> None:
        if self.closed:
            raise os_error(errno.EBADF)

    def _check_alive(self) -> None:
        if not self.process.alive:
            raise os_error(errno.ENETDOWN)

    def _require_connection(self, or_else: int) -> Connection:
        self._check_open()
        if self.connection is None:
            raise os_error(or_else)
        return self.connection


def _endpoint(ip: str, port: int) -> Endpoint:
    if not 0 <= operator.index(port) <= MAX_PORT:
        raise OverflowError(f"port must be 0-{MAX_PORT}.")
    return plain_ip(ip), port
