"""TCP sockets as a program sees them on Linux. `_pipe` carries their bytes."""

import errno
import math
from collections import deque
from typing import Protocol, Self

from .cluster import Cluster, Host
from .pipe import LARGEST_SEND_BUFFER, RECEIVE_BUFFER, SEND_BUFFER, Pipe, Segment, Signal, split
from .ports import Binding, os_error
from .waiting import Readiness

WINDOW = SEND_BUFFER + RECEIVE_BUFFER  # bytes that may be sent and not yet read
_LARGEST_READ = 64 * 1024

Endpoint = tuple[str, int]  # an IP address and a port


class OpenFile(Protocol):
    @property
    def waits(self) -> tuple[Readiness, ...]:
        """Where tasks may be waiting for it."""

    def release(self) -> None:
        """Its process is gone."""


class Owner:
    """A process, as its kernel knows it."""

    def __init__(self, cluster: Cluster, host: Host) -> None:
        self.cluster = cluster
        self.host = host
        self.alive = True
        self.open_files: dict[OpenFile, None] = {}


class Listener:
    def __init__(self, owner: Owner, host: str, binding: Binding, backlog: int) -> None:
        """Takes over the caller's use of `binding`."""
        self.owner = owner
        self.host = host
        self.port = binding.port
        self.binding = binding
        self.backlog = backlog
        self._queue: deque[Socket] = deque()
        self._acceptable = Readiness()
        self.waits = (self._acceptable,)
        owner.open_files[self] = None
        binding.listener = self

    @property
    def full(self) -> bool:
        return len(self._queue) >= self.backlog

    @property
    def acceptable(self) -> bool:
        return bool(self._queue)

    def offer(self, sock: "Socket") -> bool:
        if self not in self.owner.open_files:
            return False
        sock.hold_port(self.binding)
        self._queue.append(sock)
        self._acceptable.wake()
        self.owner.open_files[sock] = None
        return True

    async def wait_acceptable(self) -> None:
        await self._acceptable.wait(bool(self._queue))

    def accept_nowait(self) -> "Socket | None":
        if self._acceptable.closed:
            raise os_error(errno.EBADF)
        return self._queue.popleft() if self._queue else None

    def close(self) -> None:
        self._acceptable.close()
        self.release()

    def release(self) -> None:
        """What the kernel does when this listener is closed, or its process is gone."""
        if self in self.owner.open_files:
            del self.owner.open_files[self]
            self.binding.listener = None
            self.binding.release()
            while self._queue:
                self._queue.popleft().release(reset=True)


class Socket:
    """One end of a connection."""

    _peer: "Socket"
    _pipe: Pipe  # to the peer

    def __init__(self, owner: Owner, local: Endpoint, peer: Endpoint) -> None:
        self.local_host, self.local_port = local
        self.peer_host, self.peer_port = peer
        self.record_send = owner.cluster.recorder.sent
        self._owner = owner
        self._cluster = owner.cluster
        self._host = owner.host
        self._listener: Listener | None = None
        self._binding: Binding | None = None
        self._readable = Readiness()
        self._writable = Readiness()
        self.waits = self._readable, self._writable

        self._inbox = bytearray()  # the receive buffer
        self._sent_end = False
        self._got_end = False
        self._closed_first = False
        self._gone = False  # closed or broken: data that arrives is answered with a reset
        self._error = 0  # reported once, by a send or a receive
        self._patience: float | None = None
        self._give_up_at = math.inf

    @classmethod
    def connect(cls, owner: Owner, listener: Listener, source: Endpoint, target: Endpoint) -> Self:
        client, server = cls(owner, source, target), cls(listener.owner, target, source)
        for end, peer in (client, server), (server, client):
            end._peer = peer
            end._pipe = Pipe(
                end._cluster, end._host, peer._host, on_arrival=peer._arrive, on_progress=end._sent
            )
        server._listener = listener
        owner.open_files[client] = None
        client._pipe.transmit(Signal.OPEN)
        return client

    # What a program does

    def send_nowait(self, data: bytes | bytearray) -> int:
        if self._gone or self._sent_end:
            code, self._error = self._error, 0
            raise os_error(code or errno.EPIPE)
        if taken := self._pipe.write(data):
            self.record_send(self._host.name, self._peer._host.name, taken)
            self._pipe.track(self._cluster.recorder.last_on_wire(), len(taken))
            if self._patience is not None and self._pipe.unsent:
                self._keep_alive()
        return len(taken)

    def receive_nowait(self, most: int = _LARGEST_READ, *, peek: bool = False) -> bytes | None:
        if self._inbox:
            size = split(self._cluster, min(len(self._inbox), most))
            data = bytes(self._inbox[:size])
            if peek:
                return data
            del self._inbox[:size]
            # News of the room travels behind what we have already sent, and so a write just
            # before this read can get a closed peer to reset first. A peer with nothing waiting
            # to be sent cannot tell when the news comes, so it is spared the journey.
            if not self._peer._pipe.unsent:
                self._peer._pipe.window += size
            elif not self._gone:
                self._pipe.transmit(size)
            return data
        if self._error and not self._got_end:
            code, self._error = self._error, 0
            raise os_error(code)
        return b"" if self._got_end or self._gone else None

    async def wait_writable(self) -> None:
        has_room = len(self._pipe.unsent) < self._pipe.capacity
        await self._writable.wait(has_room or self._gone or self._sent_end)

    async def wait_readable(self) -> None:
        await self._readable.wait(bool(self._inbox) or self._got_end or self._gone)

    @property
    def readable(self) -> bool:
        return bool(self._inbox) or self._got_end or self._gone

    @property
    def connected(self) -> bool:
        """False once it is broken, or both sides have ended."""
        return not (self._gone or (self._sent_end and self._got_end))

    def take_error(self) -> int:
        code, self._error = self._error, 0
        return code

    def unacknowledged(self) -> int:
        return 0 if self._readable.closed else self._pipe.unacknowledged

    def enlarge_send_buffer(self, nbytes: int) -> None:
        self.resize_send_buffer(self._pipe.capacity + max(nbytes, 0))

    def resize_send_buffer(self, nbytes: int) -> None:
        pipe = self._pipe
        pipe.capacity = min(nbytes, LARGEST_SEND_BUFFER)
        if len(pipe.unsent) < pipe.capacity:
            self._writable.wake()

    def watch_host(self, seconds: float | None) -> None:
        if seconds == self._patience:
            return
        self._patience, self._give_up_at = seconds, math.inf
        if seconds is None or self._gone:
            self._cluster.keepalives.pop(self._keep_alive, None)
        else:
            self._cluster.keepalives[self._keep_alive] = None
            self._keep_alive()

    def send_eof(self) -> None:
        if not (self._sent_end or self._gone):
            self._sent_end, self._closed_first = True, not self._got_end
            self._record("close")
            self._pipe.write_end()

    def close(self, *, reset: bool = False) -> None:
        self._readable.close()
        self._writable.close()
        self.release(reset=reset)

    # What the kernel does

    def hold_port(self, binding: Binding) -> None:
        self._binding = binding
        binding.acquire()

    @property
    def unsent(self) -> int:
        return len(self._pipe.unsent)

    @property
    def peer_is_reachable(self) -> bool:
        return self._cluster.connects(self._host, self._peer._host)

    @property
    def peer_has_forgotten(self) -> bool:
        """Whether it would answer a probe with a reset."""
        return self._peer._gone and self._peer._resets_on(Signal.PROBE)

    def probe(self) -> None:
        self._pipe.transmit(Signal.PROBE)

    def time_out(self) -> None:
        self._record("timeout")
        self._pipe.discard()
        self._fail(errno.ETIMEDOUT)

    def release(self, *, reset: bool = False) -> None:
        """The socket is closed, or its process is gone. Unless it resets, it goes on sending."""
        self._owner.open_files.pop(self, None)
        if not self._host.powered:
            self._pipe.discard()
        elif (reset or self._inbox) and not self._gone:
            self._reset_peer()
        else:
            self.send_eof()
        self._inbox.clear()
        self._fail(errno.ECONNABORTED)

    def _arrive(self, segment: Segment) -> None:
        if type(segment) is bytes and not self._gone:
            self._inbox += segment
            self._readable.wake()
        elif segment is Signal.RESET:
            self._pipe.discard()
            self._fail(errno.EPIPE if self._got_end else errno.ECONNRESET)
        elif self._gone and self._resets_on(segment):
            self._reset_peer()
        elif isinstance(segment, int):
            self._give_up_at = math.inf
            self._pipe.widen_window(segment)
            self._keep_alive()
        elif segment is Signal.END and not self._gone:
            self._got_end = True
            self._readable.wake()
        elif segment is Signal.OPEN:
            assert self._listener is not None
            if not self._listener.offer(self):
                self.release(reset=True)

    def _resets_on(self, segment: Segment) -> bool:
        """How a socket that is gone answers. An orderly close can take anything but data."""
        if isinstance(segment, bytes) or self._pipe.lost_power or not self._sent_end:
            return True
        return segment is Signal.PROBE and not self._pipe.unsent

    def _sent(self) -> None:
        self._writable.wake()
        if not self._pipe.window:
            self._keep_alive()

    def _keep_alive(self) -> None:
        """Start or stop the clock of `watch_host`. Run when it is set and when things change.

        As with TCP_USER_TIMEOUT, a live peer whose receive buffer stays full counts as gone.
        """
        if self._patience is None or self._gone:
            return
        connected = self.peer_is_reachable
        if connected and self.peer_has_forgotten:
            self.probe()  # Until the reset comes, there is no answer.
        elif connected and (self._pipe.window or not self._pipe.unsent):
            self._give_up_at = math.inf
        elif self._give_up_at == math.inf:
            self._give_up_at = self._cluster.timers.now() + self._patience
            self._cluster.timers.call_at(self._give_up_at, self._time_out_if_due)

    def _time_out_if_due(self) -> None:
        if self._give_up_at <= self._cluster.timers.now() and not self._gone:
            self.time_out()

    def _reset_peer(self) -> None:
        if self._pipe.reset():
            self._record("reset")

    def _fail(self, code: int) -> None:
        if not self._gone:
            self._gone, self._error = True, code
            if self._binding is not None:
                lingers = self._closed_first and code == errno.ECONNABORTED
                self._binding.release(self._cluster.timers.now() if lingers else None)
            self._cluster.keepalives.pop(self._keep_alive, None)
            self._readable.wake()
            self._writable.wake()

    def _record(self, kind: str) -> None:
        self._cluster.recorder.add(kind, self._host.name, self._peer._host.name)
        if kind != "timeout":
            self._pipe.last_signal = self._cluster.recorder.last_on_wire()
