"""One connection's bytes, with or without TLS. Sending never waits.

What the kernel will not take at once goes into a backlog, and a task writes that later. So one
slow peer delays no other, and no cancellation can cut a line in half.
"""

import contextlib
import errno
import ssl
from collections.abc import Awaitable, Callable

import trio

from .._events import RefusalReason
from .._util.text import CLOSED_IN_ORDER
from .._wire.limits import KIB, MIB
from .._wire.losses import Disconnected, PeerLost, ProtocolError, Refusal, Silent
from .seam import Connection
from .tls import Tls

StartSoon = Callable[[Callable[[], Awaitable[None]]], object]
# The bytes that have come, if any, and how the connection failed right behind them, if it did.
Arrival = tuple[bytes | None, PeerLost | None]

_MAX_BACKLOG = 4 * MIB
_BYTES_PER_RECEIVE = 64 * KIB  # Then other connections get their turn.
_HOST_GONE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)


class Transport:
    def __init__(
        self,
        connection: Connection,
        start_soon: StartSoon,
        tls: ssl.SSLContext | None,
        leader_name: str | None = None,
    ) -> None:
        """Take over `connection`. A dialler gives the `leader_name` that it dialled."""
        self.connection = connection
        self.closed = False
        self.alarm = trio.CancelScope()  # The scope in which this connection's task waits.
        self._start_soon = start_soon
        try:
            self._tls = Tls(tls, leader_name) if tls else None
        except BaseException:
            connection.close()
            raise
        self._put_back: Arrival | None = None
        self._to_leader = leader_name is not None
        self._first_read = True
        self._backlog = bytearray()
        self._flushed: trio.Event | None = None
        self._sent_eof = False
        self._failure: PeerLost | None = None

    # Sending

    def send(self, line: bytes) -> None:
        if self._sent_eof or self._failure or self.closed:
            return
        data = self._tls.encrypt(line) if self._tls else line
        if len(self._backlog) > _MAX_BACKLOG:
            self._backlog.clear()
            self.abort(ProtocolError("it does not read what it is sent"))
        elif self._backlog:
            self._backlog += data
        elif data and (sent := self._write(data)) < len(data):
            self._backlog += data[sent:]
            self._flushed = trio.Event()
            self._start_soon(self._flush)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self.connection.send_nowait(data)
        except OSError as error:
            # Only the reader reports a loss: the peer's last words may be waiting to be read.
            self._failure = self._failure or _loss_from(error)
            return len(data)

    @trio.lowlevel.enable_ki_protection
    async def _flush(self) -> None:
        assert self._flushed is not None
        # Only `close` may stop this, or a cancelled rank could not say why it left.
        with trio.CancelScope(shield=True), contextlib.suppress(trio.ClosedResourceError):
            while self._backlog:
                await self.connection.wait_writable()
                del self._backlog[: self._write(self._backlog)]
            if self._sent_eof:
                self.connection.send_eof()
        self._flushed.set()

    async def flushed(self) -> None:
        """Wait, if need be, until the kernel has all that was sent so far."""
        if self._backlog and self._flushed is not None:
            await self._flushed.wait()

    def unsent(self) -> int:
        """How many bytes have yet to reach the peer, as far as we can tell."""
        return len(self._backlog) + self.connection.unacknowledged()

    def send_eof(self) -> None:
        if not (self._sent_eof or self._backlog):
            self.connection.send_eof()
        self._sent_eof = True

    # Receiving

    async def wait_readable(self) -> None:
        """Wait until `receive` may have something to say."""
        try:
            await self.connection.wait_readable()
        except trio.ClosedResourceError:
            await trio.lowlevel.checkpoint()  # `receive` will say why it was aborted.

    def wake_no_later_than(self, when: float) -> None:
        """The alarm is never put off. Moving it at every read would cost more than waking early."""
        if when < self.alarm.deadline:
            self.alarm.deadline = when

    def put_back(self, data: bytes, loss: PeerLost | None) -> None:
        """Have the next `receive` return what one reader took and another is to get."""
        self._put_back = data or None, loss

    def receive(self, *, check_for_eof: bool) -> Arrival:
        """Return what has arrived. This never waits.

        Part of a TLS record gives `b""`. Reading stops at the end of a line, which saves a system
        call. With `check_for_eof` it goes on, and so finds a hang-up right behind that line.
        """
        if self._put_back is not None:
            arrival, self._put_back = self._put_back, None
            return arrival
        if self.closed:
            return None, self._failure or _loss_from(None)
        received: bytes | None = None
        try:
            while (data := self.connection.receive_nowait()) is not None:
                if not data:
                    return received, self._failure or _loss_from(None)
                if self._sent_eof:  # We only wait for the peer to hang up too.
                    break
                if self._tls or self._first_read:
                    data = self._decrypt(data)
                received = received + data if received else data
                if len(received) >= _BYTES_PER_RECEIVE:
                    break
                if not check_for_eof and received.endswith(b"\n"):
                    break
        except OSError as error:
            return received, self._failure or _loss_from(error)
        except PeerLost as loss:
            return received, loss
        return received, None

    def _decrypt(self, data: bytes) -> bytes:
        if self._first_read:
            self._first_read = False
            self._check_tls_on_both_sides(data)
        if self._tls is None:
            return data
        try:
            return self._tls.decrypt(data)
        finally:
            self.send(b"")  # TLS may have something to say, if only an alert.

    def _check_tls_on_both_sides(self, first_bytes: bytes) -> None:
        if first_bytes.startswith(b"{" if self._tls else b"\x16\x03"):
            leader_has_it = (self._tls is None) == self._to_leader
            has, lacks = ("leader", "worker") if leader_has_it else ("worker", "leader")
            self._tls = None  # Whatever we answer, both sides can read it in the clear.
            raise Refusal(RefusalReason.TLS, f"the {has} uses TLS and the {lacks} does not")
        if not self._tls and first_bytes.lstrip()[:1] not in (b"", b"{"):
            raise ProtocolError(f"it sent {first_bytes[:20]!r}, which is another protocol")

    # Closing

    def abort(self, loss: PeerLost) -> None:
        """Close the connection from outside its task, which wakes and receives `loss`."""
        self._failure = loss
        self.close()

    def close(self) -> None:
        # The kernel delivers what it holds even after we have gone, so give it all that it takes.
        if self._backlog and (rest := self._backlog[self._write(self._backlog) :]):
            self.connection.enlarge_send_buffer(len(rest))
            self._write(rest)
        self._backlog.clear()
        self.closed = True
        self.connection.close()


def _loss_from(error: OSError | None) -> PeerLost:
    if error is None:
        return Disconnected(CLOSED_IN_ORDER)
    if error.errno in _HOST_GONE:
        return Silent(f"its host stopped answering ({error.strerror})")
    return Disconnected(f"the connection broke ({error.strerror or error})")
