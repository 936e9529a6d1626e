"""One connection, as lines. Sending never waits, so one slow peer delays no other."""

import contextlib
import errno
from collections.abc import Awaitable, Callable

import trio

from .._events import LossReason, RefusalReason
from .._net.seam import Connection
from .._net.tls import Tls
from .._protocol.codec import LineBuffer, ProtocolError, Refusal, encode
from .._protocol.limits import MAX_HANDSHAKE_LINE, MIB
from .._protocol.messages import Message

Spawn = Callable[[Callable[[], Awaitable[object]]], None]

# How long a side that has said goodbye waits for the other to hang up too.
GOODBYE_SECONDS = 0.75

_MAX_BACKLOG = 4 * MIB
_HOST_GONE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)


class LinkLost(Exception):
    def __init__(self, reason: LossReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


class Link:
    def __init__(
        self, connection: Connection, spawn: Spawn, tls: Tls | None, *, to_leader: bool
    ) -> None:
        self.connection = connection
        self.to_leader = to_leader
        self.lines = LineBuffer(MAX_HANDSHAKE_LINE)
        self._spawn = spawn
        self._tls = tls
        self._heard_anything = False
        self._backlog = bytearray()
        self._flushed: trio.Event | None = None
        self._sending = True
        self._failure: LinkLost | None = None

    # Sending

    def send(self, message: Message) -> None:
        self.send_line(encode(message))

    def send_line(self, line: bytes) -> None:
        if not self._sending:
            return
        data = self._tls.encrypt(line) if self._tls else line
        if len(self._backlog) > _MAX_BACKLOG:
            self._failure = LinkLost(LossReason.PROTOCOL, "it does not read what it is sent")
            self.close()
        elif self._backlog:
            self._backlog += data
        elif data and (sent := self._write(data)) < len(data):
            self._backlog += data[sent:]
            self._flushed = trio.Event()
            self._spawn(self._flush)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self.connection.send_nowait(data)
        except OSError as error:
            # Only the reader reports a loss: the peer's last words may be waiting to be read.
            self._failure = self._failure or _explain(error)
            self._sending = False
            return len(data)

    async def _flush(self) -> None:
        assert self._flushed is not None
        try:
            with contextlib.suppress(trio.ClosedResourceError):
                while self._backlog:
                    await self.connection.wait_writable()
                    del self._backlog[: self._write(self._backlog)]
                if not self._sending:
                    self.connection.send_eof()
        finally:
            self._flushed.set()

    async def flushed(self) -> None:
        """Wait, if need be, until the kernel has all that was sent so far."""
        if self._backlog and self._flushed is not None:
            await self._flushed.wait()

    # Receiving

    async def read(self) -> None:
        """Wait for bytes and add them to `lines`."""
        try:
            await self.connection.wait_readable()
        except trio.ClosedResourceError:
            raise self._failure or _explain(None) from None
        self.read_nowait()

    def read_nowait(self) -> bool:
        """Add what has arrived to `lines`, and return whether there was anything."""
        try:
            data = self.connection.receive_nowait()
        except OSError as error:
            raise self._failure or _explain(error) from None
        if data is None:
            return False
        if not data:
            raise self._failure or _explain(None)
        if not self._heard_anything:
            self._heard_anything = True
            self._check_tls_on_both_sides(data)
        if self._tls:
            try:
                data = self._tls.decrypt(data)
            finally:
                self.send_line(b"")  # TLS may have something to say, if only an alert.
        self.lines.feed(data)
        return True

    async def receive_line(self, deadline: float) -> bytearray:
        with trio.move_on_at(deadline):
            while (line := self.lines.next_line()) is None:
                await self.read()
            return line
        self.read_nowait()  # It may be we who were slow, and the line came long ago.
        if (line := self.lines.next_line()) is None:
            raise trio.TooSlowError
        return line

    def _check_tls_on_both_sides(self, first_bytes: bytes) -> None:
        if first_bytes.startswith(b"{" if self._tls else b"\x16\x03"):
            leader_has_it = (self._tls is None) == self.to_leader
            has, lacks = ("leader", "worker") if leader_has_it else ("worker", "leader")
            self._tls = None  # Whatever we answer, both sides can read it in the clear.
            raise Refusal(RefusalReason.TLS, f"the {has} uses TLS and the {lacks} does not")
        if not self._tls and first_bytes.lstrip()[:1] not in (b"", b"{"):
            raise ProtocolError(f"it sent {first_bytes[:20]!r}, which is another protocol")

    # Closing

    def hang_up(self) -> None:
        """Send nothing more, and after the backlog the end of the stream."""
        if self._sending and not self._backlog:
            self.connection.send_eof()
        self._sending = False

    async def linger(self) -> None:
        """Hang up and wait for the peer to do so, as closing early could lose our last words."""
        self.hang_up()
        with contextlib.suppress(OSError, trio.ClosedResourceError):
            while self.connection.receive_nowait() != b"":
                await self.connection.wait_readable()

    def close(self) -> None:
        self._sending = False
        self._backlog.clear()
        self.connection.close()


def _explain(error: OSError | None) -> LinkLost:
    if error is None:
        return LinkLost(LossReason.DISCONNECTED, "the connection ended without a goodbye")
    if error.errno in _HOST_GONE:
        return LinkLost(LossReason.SILENT, f"its host stopped answering ({error.strerror})")
    return LinkLost(LossReason.DISCONNECTED, f"the connection broke ({error.strerror or error})")
