"""Our own standard output and error, written so that a stalled reader stalls nothing else."""

import logging
import os
import select
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from trio_replica._util.logs import log

logger = logging.getLogger("trio_replica.run")

CHUNK_BYTES = 64 * 1024
# Past this, children wait for the reader, as they would without us.
_PAUSE_BYTES = 2 * CHUNK_BYTES
# Our log and a dead child's last words cannot wait. Past this, they are dropped.
_DROP_BYTES = 32 * 1024 * 1024
# How long our exit waits for a reader that takes nothing.
PATIENCE_SECONDS = 5

_ERASE_LINE = b"\r\x1b[K"


class Sink:
    """A bounded queue in front of a descriptor.

    A thread does the writing. Making the descriptor non-blocking instead would change it for
    every process that shares it, and does nothing for a file on a hung mount.
    """

    def __init__(self, fd: int) -> None:
        self.error: OSError | None = None
        self.mid_line = False
        self._fd = fd
        self._pending = bytearray()
        self._dropped = 0
        self._changed = trio.lowlevel.ParkingLot()

    def write(self, data: bytes) -> None:
        if self.error or not data:
            return
        if len(self._pending) >= _DROP_BYTES:
            self._dropped += len(data)
            return
        self._pending += data
        self.mid_line = not data.endswith((b"\n", _ERASE_LINE))
        self._changed.unpark_all()

    async def wait_for_room(self) -> None:
        while len(self._pending) >= _PAUSE_BYTES:
            await self._changed.park()

    async def flush(self) -> None:
        """Wait until all is written, or until the reader seems to have stopped."""
        with trio.move_on_after(PATIENCE_SECONDS) as patience:
            while self._pending:
                await self._changed.park()
                patience.relative_deadline = PATIENCE_SECONDS

    async def run(self) -> None:
        """Write until cancelled, or until the descriptor fails."""
        own_thread = trio.CapacityLimiter(1)
        while not self.error:
            while not self._pending:
                await self._changed.park()
            # Whole lines, where possible, since other processes may write between our writes.
            end = self._pending.rfind(b"\n", 0, CHUNK_BYTES) + 1 or CHUNK_BYTES
            try:
                written = await trio.to_thread.run_sync(
                    self._write, self._pending[:end], abandon_on_cancel=True, limiter=own_thread
                )
            except OSError as error:
                self.error, written = error, len(self._pending)
            del self._pending[:written]
            self._changed.unpark_all()
            if self._dropped and len(self._pending) < _PAUSE_BYTES:
                text = f"dropped {self._dropped} bytes of output that nobody was reading"
                log(logger, logging.WARNING, text)
                self._dropped = 0

    def _write(self, data: bytearray) -> int:
        while True:
            try:
                return os.write(self._fd, data)
            except BlockingIOError:  # Someone who shares it has made it non-blocking.
                select.select([], [self._fd], [])


class Console:
    def __init__(self, *, animated: bool) -> None:
        self.animated = animated
        self.stderr = Sink(2)
        # One queue for one destination, so that lines stay whole and in order.
        self.stdout = self.stderr if os.path.sameopenfile(1, 2) else Sink(1)
        self._status = b""

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with trio.open_nursery() as nursery:
            for sink in {self.stdout, self.stderr}:
                nursery.start_soon(sink.run)
            yield
            nursery.cancel_scope.cancel()

    async def flush(self) -> None:
        async with trio.open_nursery() as nursery:
            for sink in {self.stdout, self.stderr}:
                nursery.start_soon(sink.flush)

    def log(self, lines: str) -> None:
        start = _ERASE_LINE if self._status else b"\n" if self.stderr.mid_line else b""
        self.stderr.write(start + lines.encode(errors="backslashreplace") + self._status)

    def show_status(self, text: str) -> None:
        """Keep one line below the log up to date on a terminal. `""` removes it."""
        if not (text or self._status):
            return
        try:
            width = os.get_terminal_size(2).columns or 80
        except OSError:
            width = 80
        self._status = text[: width - 1].encode()
        self.stderr.write(_ERASE_LINE + self._status)
