"""TCP as a program sees it on Linux, without packets, sequence numbers or acknowledgements."""

from __future__ import annotations

import enum
import errno
import math
import os
from collections import deque
from typing import TYPE_CHECKING

from ._waiting import Readiness

if TYPE_CHECKING:
    from ._cluster import Host
    from ._process import Process

WINDOW = 256 * 1024  # bytes that may be sent and not yet read
_LARGEST_READ = 64 * 1024
_SPLIT_CHANCE = 0.1


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class _Signal(enum.Enum):
    OPEN = enum.auto()
    PROBE = enum.auto()
    END = enum.auto()
    RESET = enum.auto()


class Listener:
    def __init__(self, process: Process, host: str, port: int, backlog: int) -> None:
        self.process = process
        self.host = host
        self.port = port
        self._backlog = backlog
        self._queue: deque[Socket] = deque()
        self._acceptable = Readiness()
        process.host.listeners[port] = self
        process.open_files[self] = None

    @property
    def full(self) -> bool:
        return len(self._queue) >= self._backlog

    def offer(self, sock: Socket) -> bool:
        if self not in self.process.open_files:
            return False
        self._queue.append(sock)
        self._acceptable.wake()
        self.process.open_files[sock] = None
        return True

    async def wait_acceptable(self) -> None:
        await self._acceptable.wait(bool(self._queue))

    def accept_nowait(self) -> Socket | None:
        return self._queue.popleft() if self._queue else None

    def close(self) -> None:
        self._acceptable.close()
        self.release()

    def release(self) -> None:
        """What the kernel does when this listener is closed, or its process is gone."""
        if self in self.process.open_files:
            del self.process.open_files[self]
            del self.process.host.listeners[self.port]
            while self._queue:
                self._queue.popleft().release(reset=True)


class Socket:
    """One end of a connection, with the bytes that are on their way from it."""

    peer: Socket

    def __init__(self, process: Process, local_host: str, peer_host: str) -> None:
        self.local_host = local_host
        self.peer_host = peer_host
        self._process = process
        self._cluster = process.cluster
        self._now = process.cluster.timers.now
        self._host: Host = process.host
        self._listener: Listener | None = None
        self._readable = Readiness()
        self._writable = Readiness()

        self._outbox: deque[tuple[float, bytes | _Signal]] = deque()  # with times of arrival
        self._room = WINDOW
        self._sent_end = False
        self._inbox = bytearray()
        self._got_end = False

        self._gone = False  # the kernel has forgotten it, and answers with a reset
        self._lost_power = False
        self._error = 0  # reported once, by a send or a receive
        self._patience: float | None = None
        self._give_up_at = math.inf

    @classmethod
    def connect(cls, process: Process, listener: Listener, source: str, target: str) -> Socket:
        client, server = cls(process, source, target), cls(listener.process, target, source)
        client.peer, server.peer = server, client
        server._listener = listener
        process.open_files[client] = None
        client._transmit(_Signal.OPEN)
        return client

    def send_nowait(self, data: bytes | bytearray) -> int:
        if self._gone or self._sent_end:
            code, self._error = self._error, 0
            raise os_error(code or errno.EPIPE)
        taken = bytes(data[: self._room])
        if taken:
            self._room -= len(taken)
            self._cluster.recorder.sent(self._host.name, self.peer._host.name, taken)
            cut = self._split(len(taken))
            self._transmit(taken[:cut])
            if cut < len(taken):
                self._transmit(taken[cut:])
        return len(taken)

    def receive_nowait(self) -> bytes | None:
        if self._inbox:
            size = self._split(min(len(self._inbox), _LARGEST_READ))
            data = bytes(self._inbox[:size])
            del self._inbox[:size]
            self.peer._room += size
            self.peer._writable.wake()
            return data
        if self._error and not self._got_end:
            code, self._error = self._error, 0
            raise os_error(code)
        return b"" if self._got_end or self._gone else None

    async def wait_writable(self) -> None:
        await self._writable.wait(self._room > 0 or self._gone or self._sent_end)

    async def wait_readable(self) -> None:
        await self._readable.wait(bool(self._inbox) or self._got_end or self._gone)

    def unacknowledged(self) -> int:
        return sum(len(segment) for _, segment in self._outbox if isinstance(segment, bytes))

    def enlarge_send_buffer(self, nbytes: int) -> None:
        self._room += min(nbytes, WINDOW)

    def watch_host(self, seconds: float | None) -> None:
        if seconds == self._patience:
            return
        self._patience, self._give_up_at = seconds, math.inf
        if seconds is None or self._gone:
            self._cluster.watching.pop(self, None)
        else:
            self._cluster.watching[self] = None
            self.probe()

    def send_eof(self) -> None:
        if not (self._sent_end or self._gone):
            self._sent_end = True
            self._record("close")
            self._transmit(_Signal.END)

    def close(self) -> None:
        self._readable.close()
        self._writable.close()
        self.release()

    def release(self, *, reset: bool = False) -> None:
        """What the kernel does when this socket is closed, or its process is gone."""
        self._process.open_files.pop(self, None)
        if not self._host.powered:
            self._lost_power = True
            self._discard_held()
        elif (reset or self._inbox) and not self._gone:
            self._reset_peer()
        else:
            self.send_eof()
        self._inbox.clear()
        self._fail(errno.ECONNABORTED)

    def retransmit(self) -> None:
        """Send what was held, if the path has opened."""
        if self._cluster.reaches(self._host, self.peer._host):
            del self._cluster.stalled[self]
            held, self._outbox = self._outbox, deque()
            for _, segment in held:
                self._transmit(segment)

    def probe(self) -> None:
        """Keepalive, which need run only when it is armed and when a path changes."""
        assert self._patience is not None
        if self._cluster.connects(self._host, self.peer._host):
            if self.peer._gone:  # The answer will be a reset, and until then there is none.
                self._transmit(_Signal.PROBE)
            else:
                self._give_up_at = math.inf
        elif self._give_up_at == math.inf:
            self._give_up_at = self._now() + self._patience
            self._cluster.timers.call_at(self._give_up_at, self._time_out)

    def _time_out(self) -> None:
        if self._give_up_at <= self._now() and not self._gone:
            self._record("timeout")
            self._discard_held()
            self._fail(errno.ETIMEDOUT)

    def _split(self, size: int) -> int:
        """Usually `size`, and sometimes anything from 1 up."""
        draw = self._cluster.random.random()
        return size if draw >= _SPLIT_CHANCE else 1 + int(size * draw / _SPLIT_CHANCE)

    def _transmit(self, segment: bytes | _Signal) -> None:
        arrival = self._now() + self._cluster.latency()
        if self._outbox and arrival <= self._outbox[-1][0]:
            arrival = self._outbox[-1][0]
        else:
            self._cluster.timers.call_at(arrival, self._deliver)
        self._outbox.append((arrival, segment))

    def _deliver(self) -> None:
        now = self._now()
        while self._outbox and self._outbox[0][0] <= now:
            if self._cluster.reaches(self._host, self.peer._host):
                self.peer._arrive(self._outbox.popleft()[1])
            elif self._lost_power or not self._host.powered:
                self._outbox.clear()
            else:
                self._cluster.stalled[self] = None
                return

    def _arrive(self, segment: bytes | _Signal) -> None:
        if segment is _Signal.RESET:
            self._discard_held()
            self._fail(errno.EPIPE if self._got_end else errno.ECONNRESET)
        elif self._gone:
            if segment is not _Signal.END or not self._sent_end:
                self._lost_power = False  # the machine is back, or this would not have arrived
                self._reset_peer()
        elif isinstance(segment, bytes):
            self._inbox += segment
            self._readable.wake()
        elif segment is _Signal.END:
            self._got_end = True
            self._readable.wake()
        elif segment is _Signal.OPEN:
            assert self._listener is not None
            if not self._listener.offer(self):
                self.release(reset=True)

    def _reset_peer(self) -> None:
        if not self._outbox or self._outbox[-1][1] is not _Signal.RESET:
            self._record("reset")
            self._discard_held()
            self._transmit(_Signal.RESET)

    def _discard_held(self) -> None:
        if self in self._cluster.stalled:
            del self._cluster.stalled[self]
            self._outbox.clear()

    def _fail(self, code: int) -> None:
        if not self._gone:
            self._gone, self._error = True, code
            self._cluster.watching.pop(self, None)
            self._readable.wake()
            self._writable.wake()

    def _record(self, kind: str) -> None:
        self._cluster.recorder.add(kind, self._host.name, self.peer._host.name)
