"""An open TCP connection, as on Linux: two `Connection`s, each with a `Pipe` to the other.

A byte that a program has sent is in one of three places:

    the send buffer  ->  the wire  ->  the receive buffer

It leaves the send buffer only when the receive buffer has room for it, and when a thin link
has time for it. The difference matters at the end of a connection. What is on the wire will
arrive. What is still in the send buffer is lost if the sender's kernel resets the connection.
"""

import enum
import errno
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .cluster import Binding, Cluster, Host, os_error
from .waiting import Readiness

SEND_BUFFER = 128 * 1024
RECEIVE_BUFFER = 128 * 1024
WINDOW = SEND_BUFFER + RECEIVE_BUFFER  # bytes that may be sent and not yet read
LARGEST_SEND_BUFFER = 2 * 212_992  # Linux grants twice net.core.wmem_max, and this is its usual
_LARGEST_READ = 64 * 1024
_SPLIT_CHANCE = 0.1
_MOST_TRACKED_WRITES = 10_000
_TIME_WAIT_SECONDS = 60

Endpoint = tuple[str, int]  # an IP address and a port


class Signal(enum.Enum):
    OPEN = enum.auto()
    PROBE = enum.auto()
    END = enum.auto()
    RESET = enum.auto()


# An integer is a window update: the reader has made room for so many bytes more.
Segment = bytes | int | Signal


def _split(cluster: Cluster, size: int) -> int:
    """Usually `size`, and sometimes anything from 1 up."""
    draw = cluster.random.random()
    return size if draw >= _SPLIT_CHANCE else 1 + int(size * draw / _SPLIT_CHANCE)


class Pipe:
    """One direction of a connection: the send buffer of `sender`, and the wire to its peer."""

    def __init__(self, sender: "Connection", receiver: "Connection") -> None:
        self.unsent = bytearray()  # the send buffer
        self.capacity = SEND_BUFFER
        self.window = RECEIVE_BUFFER  # the room at the receiver, as far as the sender knows
        self.unacknowledged = 0
        self.last_signal: int | None = None  # the number of the record of its close or reset
        self._writes: deque[tuple[int, int]] = deque(maxlen=_MOST_TRACKED_WRITES)
        self._sender = sender
        self._receiver = receiver
        self._cluster = sender.host.cluster
        self._path = sender.host, receiver.host
        self._wire: deque[tuple[float, Segment]] = deque()  # with times of arrival
        self._end_is_unsent = False
        self._power_cuts = sender.host.power_cuts

    @property
    def lost_power(self) -> bool:
        """Whether the sender's kernel has lost its memory of this connection."""
        return self._power_cuts != self._sender.host.power_cuts

    # The send buffer

    def write(self, data: bytes | bytearray) -> bytes:
        """Take what fits, and return it. `data` is not empty."""
        throttled = self._path in self._cluster.bottlenecks
        if self.unsent or throttled or len(data) > self.window:
            leaves_at_once = 0 if throttled else self.window
            taken = bytes(data[: leaves_at_once + self.capacity - len(self.unsent)])
            self.unsent += taken
            self.pump()
        else:  # The usual case, in which nothing needs to be buffered.
            taken = bytes(data)
            self._transmit_data(taken)
        self.unacknowledged += len(taken)
        return taken

    def track(self, record: int, size: int) -> None:
        """Remember the number of the record of the latest write, in case its bytes are held."""
        if self.unacknowledged == size:
            self._writes.clear()  # All the earlier ones have arrived.
        self._writes.append((record, size))
        if self.unsent and not self._cluster.reaches(self._path):
            self._report_held()  # If the window is full, these bytes never get to the wire.

    def _report_held(self) -> None:
        """Tell the recorder what has been sent, and cannot arrive while the path is closed."""
        held = self._cluster.recorder.held
        undelivered = self.unacknowledged
        while self._writes and undelivered > 0:
            record, size = self._writes.pop()
            held.add(record)
            undelivered -= size
        self._writes.clear()
        closing = self._wire and self._wire[-1][1] in (Signal.END, Signal.RESET)
        if self.last_signal is not None and (closing or self._end_is_unsent):
            held.add(self.last_signal)

    def write_end(self) -> None:
        self._end_is_unsent = True
        self.pump()

    def pump(self) -> None:
        if self.sendable():
            bottleneck = self._cluster.bottlenecks.get(self._path)
            if bottleneck is None:
                self.put_on_wire(self.window)
            else:
                bottleneck.join(self)
        if self._end_is_unsent and not self.unsent:
            self._end_is_unsent = False
            self.transmit(Signal.END)

    def sendable(self) -> int:
        return 0 if self.lost_power else min(len(self.unsent), self.window)

    def put_on_wire(self, most: int) -> None:
        size = min(most, self.sendable())
        if size:
            self._transmit_data(bytes(self.unsent[:size]))
            del self.unsent[:size]
            self._sender.on_progress()

    def discard(self) -> None:
        """Forget what is unsent, and also what a partition holds, since that needs resending."""
        self.unsent.clear()
        self._end_is_unsent = False
        if self._retransmit in self._cluster.retransmitters:
            del self._cluster.retransmitters[self._retransmit]
            self._wire.clear()

    def reset(self) -> bool:
        """Discard, and send a reset. Returns False if one is already on its way."""
        if self._wire and self._wire[-1][1] is Signal.RESET:
            return False
        self.discard()
        self._power_cuts = self._sender.host.power_cuts  # This reset comes from the running kernel.
        self.transmit(Signal.RESET)
        return True

    # The wire

    def transmit(self, segment: Segment) -> None:
        arrival = self._cluster.timers.now() + self._cluster.latency(self._path)
        if self._wire and arrival <= self._wire[-1][0]:
            arrival = self._wire[-1][0]
        else:
            self._cluster.timers.call_at(arrival, self._deliver)
        self._wire.append((arrival, segment))

    def _transmit_data(self, data: bytes) -> None:
        self.window -= len(data)
        cut = _split(self._cluster, len(data))
        self.transmit(data[:cut])
        if cut < len(data):
            self.transmit(data[cut:])

    def _deliver(self) -> None:
        now = self._cluster.timers.now()
        while self._wire and self._wire[0][0] <= now:
            if not self._cluster.reaches(self._path):
                self._report_held()
                self._cluster.retransmitters[self._retransmit] = None
                if self.lost_power:
                    self.discard()
                return
            segment = self._wire.popleft()[1]
            if type(segment) is bytes:
                self.unacknowledged -= len(segment)
            self._receiver.on_arrival(segment)

    def _retransmit(self) -> None:
        """Send again what was held, if the path has opened."""
        if self.lost_power:
            self.discard()
        elif self._cluster.reaches(self._path):
            del self._cluster.retransmitters[self._retransmit]
            held, self._wire = self._wire, deque()
            for _, segment in held:
                self.transmit(segment)


class Timeouts(NamedTuple):
    """For how many seconds the kernel bears each kind of trouble before it gives up."""

    undelivered: float  # The peer is out of reach, and there are bytes for it.
    silent: float  # The peer is out of reach, and the connection is idle.
    unread: float  # The peer is in reach, but its receive buffer stays full.
    probe: float  # How long until a probe finds out that the peer has forgotten the connection.


class Connection:
    """One end of a connection. To the library it is the `Connection` of `_net.seam`."""

    _peer: "Connection"
    _pipe: Pipe  # to the peer
    _on_open: Callable[["Connection"], None]

    def __init__(
        self, host: Host, open_files: dict[Any, None], local: Endpoint, peer: Endpoint
    ) -> None:
        """`open_files` is its process's. It takes itself out of that when it is released."""
        self.host = host
        self.local_host, self.local_port = local
        self.peer_host, self.peer_port = peer
        self.binding: Binding | None = None  # the port that it keeps, if it was accepted
        self.record_send = host.cluster.recorder.sent
        self.waits = self._readable, self._writable = Readiness(), Readiness()
        self._cluster = host.cluster
        self._open_files = open_files

        self._inbox = bytearray()  # the receive buffer
        self._sent_end = False
        self._got_end = False
        self._closed_first = False
        self._gone = False  # closed or broken: data that arrives is answered with a reset
        self._error = 0  # reported once, by a send or a receive

        self._timeouts: Timeouts | None = None
        self._patience: float | None = None  # the timeout that is running, if there is trouble
        self._troubled_since = 0.0
        self._next_watch = math.inf

    def open(self, server: "Connection", on_open: Callable[["Connection"], None]) -> None:
        """Join the two ends. `on_open(server)` is called when the handshake's last leg arrives."""
        self._peer, server._peer = server, self
        self._pipe, server._pipe = Pipe(self, server), Pipe(server, self)
        server._on_open = on_open
        self._pipe.transmit(Signal.OPEN)

    # What a program does

    def send_nowait(self, data: bytes | bytearray) -> int:
        if self._gone or self._sent_end:
            raise os_error(self.take_error() or errno.EPIPE)
        taken = self._pipe.write(data) if data else b""
        if taken:
            self.record_send(self.host.name, self._peer.host.name, taken)
            self._pipe.track(self._cluster.recorder.last_on_wire(), len(taken))
            if self._timeouts and (self._pipe.unsent or not self._reaches_peer()):
                self._watch()
        return len(taken)

    def receive_nowait(self, most: int = _LARGEST_READ, *, peek: bool = False) -> bytes | None:
        if self._inbox:
            size = _split(self._cluster, min(len(self._inbox), most))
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
            raise os_error(self.take_error())
        return b"" if self._got_end or self._gone else None

    async def wait_writable(self) -> None:
        has_room = len(self._pipe.unsent) < self._pipe.capacity
        await self._writable.wait(has_room or self._gone or self._sent_end)

    async def wait_readable(self) -> None:
        await self._readable.wait(self.is_readable())

    def is_readable(self) -> bool:
        return bool(self._inbox) or self._got_end or self._gone

    def is_connected(self) -> bool:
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
        self._pipe.capacity = min(nbytes, LARGEST_SEND_BUFFER)
        if len(self._pipe.unsent) < self._pipe.capacity:
            self._writable.wake()

    def send_eof(self) -> None:
        if not (self._sent_end or self._gone):
            self._sent_end, self._closed_first = True, not self._got_end
            self._record_signal("close")
            self._pipe.write_end()

    def close(self, *, reset: bool = False) -> None:
        self._readable.close()
        self._writable.close()
        self.release(reset=reset)

    # What the kernel does

    def release(self, *, reset: bool = False) -> None:
        """The socket is closed, or its process is gone. Unless it resets, it goes on sending."""
        self._open_files.pop(self, None)
        if not self.host.powered:
            self._pipe.discard()
        elif (reset or self._inbox) and not self._gone:
            self._reset_peer()
        else:
            self.send_eof()
        self._inbox.clear()
        self._fail(errno.ECONNABORTED)

    def on_arrival(self, segment: Segment) -> None:
        if type(segment) is bytes and not self._gone:
            self._inbox += segment
            self._readable.wake()
        elif segment is Signal.RESET:
            self._pipe.discard()
            self._fail(errno.EPIPE if self._got_end else errno.ECONNRESET)
        elif self._gone and self._resets_on(segment):
            self._reset_peer()
        elif isinstance(segment, int):
            self._patience = None  # The peer has read, so any timeout starts afresh.
            self._pipe.window += segment
            self._pipe.pump()
            self._watch()
        elif segment is Signal.END and not self._gone:
            self._got_end = True
            self._readable.wake()
        elif segment is Signal.OPEN:
            self._on_open(self)

    def on_progress(self) -> None:
        """Bytes have left the send buffer."""
        self._writable.wake()
        if not self._pipe.window:
            self._watch()

    def _resets_on(self, segment: Segment) -> bool:
        """How a socket that is gone answers. An orderly close can take anything but data."""
        if isinstance(segment, bytes) or self._pipe.lost_power or not self._sent_end:
            return True
        return segment is Signal.PROBE and not self._pipe.unsent

    def _reset_peer(self) -> None:
        if self._pipe.reset():
            self._record_signal("reset")

    def _fail(self, code: int) -> None:
        if self._gone:
            return
        self._gone, self._error = True, code
        if self.binding is not None:
            self.binding.users -= 1
            if self._closed_first and code == errno.ECONNABORTED:
                self.binding.held_until = self._cluster.timers.now() + _TIME_WAIT_SECONDS
        self._cluster.keepalives.pop(self._watch, None)
        self._readable.wake()
        self._writable.wake()

    def _record_signal(self, kind: str) -> None:
        self._cluster.recorder.add(kind, self.host.name, self._peer.host.name)
        self._pipe.last_signal = self._cluster.recorder.last_on_wire()

    # Giving up on the peer

    def watch_host(self, seconds: float | None) -> None:
        timeouts = None
        if seconds is not None:
            timeouts = Timeouts(undelivered=seconds, silent=seconds, unread=seconds, probe=0)
        if timeouts != self._timeouts:
            self._patience = None  # The seconds count from now.
            self.set_timeouts(timeouts)

    def set_timeouts(self, timeouts: Timeouts | None) -> None:
        """With `None` it never gives up. Trouble that has already begun keeps its start."""
        self._timeouts = timeouts
        self._cluster.keepalives.pop(self._watch, None)
        if timeouts is not None and not self._gone:
            self._cluster.keepalives[self._watch] = None
            if self._patience is not None:
                self._patience = self._running_timeout(timeouts)
            self._watch()

    def _watch(self) -> None:
        """Time out or probe if that is due, and look again when it next may be.

        Call this whenever trouble may have begun or ended. Calling it needlessly does no harm.
        """
        if self._timeouts is None:
            return
        now = self._cluster.timers.now()
        patience = self._running_timeout(self._timeouts)
        if patience != self._patience:
            self._patience, self._troubled_since = patience, now
        if patience is None:
            return
        due = self._troubled_since + patience
        if due <= now:
            self._cluster.recorder.add("timeout", self.host.name, self._peer.host.name)
            self._pipe.discard()
            self._fail(errno.ETIMEDOUT)
            return
        if self._is_forgotten():
            probe_at = self._troubled_since + self._timeouts.probe
            if probe_at <= now:
                self._pipe.transmit(Signal.PROBE)
            else:
                due = min(due, probe_at)
        if due < math.inf and due != self._next_watch:
            self._next_watch = due
            self._cluster.timers.call_at(due, self._watch)

    def _running_timeout(self, timeouts: Timeouts) -> float | None:
        """The timeout that applies to the present trouble, or `None` if all is well."""
        if not self.is_connected():
            return None
        if not self._reaches_peer():
            return timeouts.undelivered if self._pipe.unacknowledged else timeouts.silent
        if self._is_forgotten():
            # There is no answer until the reset comes, so a timeout that was running runs on.
            return self._patience or math.inf
        if self._pipe.unsent and not self._pipe.window:
            return timeouts.unread
        return None

    def _is_forgotten(self) -> bool:
        """Whether a probe would reach the peer, and be answered with a reset."""
        return self._peer._gone and self._peer._resets_on(Signal.PROBE) and self._reaches_peer()

    def _reaches_peer(self) -> bool:
        return self._cluster.connects(self.host, self._peer.host)
