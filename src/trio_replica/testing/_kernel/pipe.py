"""One direction of a TCP connection: from the sender's kernel to the receiver's.

A byte that a program has sent is in one of three places:

    the send buffer  ->  the wire  ->  the receive buffer

It leaves the send buffer only when the receive buffer has room for it, and when a thin link
has time for it. The difference matters at the end of a connection. What is on the wire will
arrive. What is still in the send buffer is lost if the sender's kernel resets the connection.
"""

import enum
from collections import deque
from collections.abc import Callable

from .cluster import Cluster, Host

SEND_BUFFER = 128 * 1024
RECEIVE_BUFFER = 128 * 1024
LARGEST_SEND_BUFFER = 2 * 212_992  # Linux grants twice net.core.wmem_max, and this is its usual
_SPLIT_CHANCE = 0.1
_MOST_TRACKED_WRITES = 10_000


class Signal(enum.Enum):
    OPEN = enum.auto()
    PROBE = enum.auto()
    END = enum.auto()
    RESET = enum.auto()


# An integer is a window update: the reader has made room for so many bytes more.
Segment = bytes | int | Signal


def split(cluster: Cluster, size: int) -> int:
    """Usually `size`, and sometimes anything from 1 up."""
    draw = cluster.random.random()
    return size if draw >= _SPLIT_CHANCE else 1 + int(size * draw / _SPLIT_CHANCE)


class Pipe:
    def __init__(
        self,
        cluster: Cluster,
        source: Host,
        target: Host,
        *,
        on_arrival: Callable[[Segment], None],
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called when bytes have left the send buffer."""
        self.unsent = bytearray()  # the send buffer
        self.capacity = SEND_BUFFER
        self.window = RECEIVE_BUFFER  # the room at the receiver, as far as the sender knows
        self.unacknowledged = 0
        self.last_signal: int | None = None  # the number of the record of its close or reset
        self._writes: deque[tuple[int, int]] = deque(maxlen=_MOST_TRACKED_WRITES)
        self._cluster = cluster
        self._now = cluster.timers.now
        self._source = source
        self._path = source, target
        self._on_arrival = on_arrival
        self._on_progress = on_progress
        self._wire: deque[tuple[float, Segment]] = deque()  # with times of arrival
        self._end_is_unsent = False
        self._power_cuts = source.power_cuts

    @property
    def lost_power(self) -> bool:
        """Whether the sender's kernel has lost its memory of this connection."""
        return self._power_cuts != self._source.power_cuts

    # The send buffer

    def write(self, data: bytes | bytearray) -> bytes:
        """Take what fits, and return it."""
        cluster = self._cluster
        throttled = cluster.bottlenecks and self._path in cluster.bottlenecks
        if self.unsent or throttled or len(data) > self.window:
            leaves_at_once = 0 if throttled else self.window
            taken = bytes(data[: leaves_at_once + self.capacity - len(self.unsent)])
            self.unsent += taken
            self.pump()
        elif taken := bytes(data):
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

    def widen_window(self, nbytes: int) -> None:
        self.window += nbytes
        self.pump()

    def pump(self) -> None:
        if size := self.sendable():
            if bottleneck := self._cluster.bottlenecks.get(self._path):
                bottleneck.join(self)
            else:
                self.put_on_wire(size)
        if self._end_is_unsent and not self.unsent:
            self._end_is_unsent = False
            self.transmit(Signal.END)

    def sendable(self) -> int:
        return 0 if self.lost_power else min(len(self.unsent), self.window)

    def put_on_wire(self, most: int) -> None:
        if size := min(most, self.sendable()):
            self._transmit_data(bytes(self.unsent[:size]))
            del self.unsent[:size]
            self._on_progress()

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
        self._power_cuts = self._source.power_cuts  # This reset comes from the running kernel.
        self.transmit(Signal.RESET)
        return True

    # The wire

    def transmit(self, segment: Segment) -> None:
        arrival = self._now() + self._cluster.latency(self._path)
        if self._wire and arrival <= self._wire[-1][0]:
            arrival = self._wire[-1][0]
        else:
            self._cluster.timers.call_at(arrival, self._deliver)
        self._wire.append((arrival, segment))

    def _transmit_data(self, data: bytes) -> None:
        self.window -= len(data)
        cut = split(self._cluster, len(data))
        self.transmit(data[:cut])
        if cut < len(data):
            self.transmit(data[cut:])

    def _deliver(self) -> None:
        now = self._now()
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
            self._on_arrival(segment)

    def _retransmit(self) -> None:
        """Send again what was held, if the path has opened."""
        if self.lost_power:
            self.discard()
        elif self._cluster.reaches(self._path):
            del self._cluster.retransmitters[self._retransmit]
            held, self._wire = self._wire, deque()
            for _, segment in held:
                self.transmit(segment)
