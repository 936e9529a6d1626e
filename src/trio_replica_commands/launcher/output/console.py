"""Where output goes: our own standard output and error, and the log files.

Each is a `Sink`, which is written so that a stalled reader stalls nothing else. The `Console` holds
them all, since all must be written before we exit.
"""

import errno
import logging
import math
import os
import select
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

logger = logging.getLogger("trio_replica.run")

CHUNK_BYTES = 64 * 1024
# Past this, children wait for the reader, as they would without us.
_PAUSE_BYTES = 2 * CHUNK_BYTES
# Our log and a dead child's last words cannot wait. Past this, they are dropped.
_DROP_BYTES = 32 * 1024 * 1024
# A reader that takes nothing for this long seems to have stopped.
PATIENCE_SECONDS = 5
_ERASE_LINE = b"\r\x1b[K"
_LAST_WORD_SECONDS = 1
# After a success, a reader that takes nothing for this long is given up.
STALLED_SECONDS = 300


class Sink:
    """A bounded queue in front of a descriptor.

    A thread does the writing. Making the descriptor non-blocking instead would change it for
    every process that shares it, and does nothing for a file on a hung mount.

    A failed write costs what is queued. Later ones are still tried, since a disk can be emptied.
    """

    def __init__(self, fd: int, name: str) -> None:
        self.fd = fd
        self.name = name
        self.is_terminal = os.isatty(fd)
        self.line_owner: object | None = None  # Who wrote last, if their line is unfinished.
        self.failed_writes = 0  # It counts only writes with a child's output in or behind them.
        self.error: str | None = None  # Why the last of those failed, unless the reader has left.
        self.loss: str | None = None  # The first time that a child's output was lost, in words.
        self._pending = bytearray()
        self._owed = 0  # How much of `_pending` it takes to reach the children's last byte.
        self._written = 0  # The thread counts here, so that progress shows within a chunk.
        self._chunk_start = 0  # What `_written` was before the chunk that is being written.
        self._dropped = 0
        self._closing = False
        self._changed = trio.lowlevel.ParkingLot()

    def write(self, data: bytes, writer: object) -> None:
        """Queue a child's output. `writer` owns the line if `data` leaves it unfinished."""
        if not data:
            return
        self.line_owner = None if data.endswith(b"\n") else writer
        if self._queue(data):
            self._owed = len(self._pending)
        else:
            self.loss = self.loss or f"output was dropped, since nobody was reading {self.name}"

    def write_own(self, data: bytes) -> None:
        """Queue the launcher's own words, on a line of their own."""
        self._queue(b"\n" + data if self.line_owner else data)
        self.line_owner = None

    def _queue(self, data: bytes) -> bool:
        if len(self._pending) >= _DROP_BYTES:
            self._dropped += len(data)
            return False
        self._pending += data
        self._changed.unpark_all()
        return True

    @property
    def owed_bytes(self) -> int:
        """How much is still to be written, up to the children's last byte."""
        return max(self._owed - (self._written - self._chunk_start), 0)

    async def wait_for_room(self) -> None:
        while len(self._pending) >= _PAUSE_BYTES:
            await self._changed.park()

    async def flush(self) -> None:
        """Wait until all is written, or until the reader seems to have stopped."""
        while self._pending or self._closing:
            written = self._written
            with trio.move_on_after(PATIENCE_SECONDS) as patience:
                await self._changed.park()
            if patience.cancelled_caught and self._written == written:
                return

    def close(self) -> None:
        """`run` will write what is queued, close the descriptor and return."""
        self._closing = True
        self._changed.unpark_all()

    async def run(self) -> None:
        own_thread = trio.CapacityLimiter(1)
        while self._pending or not self._closing:
            if self._pending:
                await self._write_some(own_thread)
            else:
                await self._changed.park()
        try:  # A network file system may not report a full disk until now.
            await trio.to_thread.run_sync(
                os.close, self.fd, abandon_on_cancel=True, limiter=own_thread
            )
        except OSError as error:
            self._record_failure(error)
        self._closing = False
        self._changed.unpark_all()

    async def _write_some(self, own_thread: trio.CapacityLimiter) -> None:
        chunk = self._pending[: _end_of_lines(self._pending, 0, CHUNK_BYTES)]
        try:
            await trio.to_thread.run_sync(
                self._write_all, chunk, abandon_on_cancel=True, limiter=own_thread
            )
            done = len(chunk)
        except OSError as error:
            if self.owed_bytes:
                self._record_failure(error)
                done = len(self._pending)
            else:
                done = len(chunk)
        del self._pending[:done]
        self._owed = max(self._owed - done, 0)
        self._chunk_start = self._written
        self._changed.unpark_all()
        if self._dropped and len(self._pending) < _PAUSE_BYTES:
            dropped, self._dropped = self._dropped, 0
            logger.warning(f"dropped {dropped} bytes, since nobody was reading {self.name}")

    def _write_all(self, data: bytearray) -> None:
        # A pipe takes a small write whole, so no other process can cut into one of our lines.
        # Small writes also show that a slow reader is still reading.
        size = len(data) if stat.S_ISREG(os.fstat(self.fd).st_mode) else select.PIPE_BUF
        start = 0
        while start < len(data):
            try:
                written = os.write(self.fd, data[start : _end_of_lines(data, start, size)])
            except BlockingIOError:  # Someone who shares it has made it non-blocking.
                select.select([], [self.fd], [])
            else:
                start += written
                self._written += written

    def _record_failure(self, error: OSError) -> None:
        self.failed_writes += 1
        hung_up = self.is_terminal and error.errno == errno.EIO
        if hung_up or isinstance(error, BrokenPipeError | ConnectionResetError):
            self.error = None  # As with `| head`: the reader wants no more, so nothing is lost.
            return
        is_news = self.error is None
        self.error = f"cannot write {self.name}: {error.strerror}"
        self.loss = self.loss or self.error
        if is_news:
            logger.error(self.error)


def _end_of_lines(data: bytearray, start: int, size: int) -> int:
    """Where to end a piece of at most `size` bytes: between two lines, if possible."""
    if len(data) <= start + size:
        return len(data)
    return data.rfind(b"\n", start, start + size) + 1 or start + size


class Console:
    def __init__(self, *, animated: bool) -> None:
        self.animated = animated
        # One queue for one destination, so that lines stay whole and in order.
        together = os.path.sameopenfile(1, 2)
        self.stderr = Sink(2, "standard output and error" if together else "standard error")
        self.stdout = self.stderr if together else Sink(1, "standard output")
        self.is_finishing = False
        self._sinks = list(dict.fromkeys([self.stdout, self.stderr]))
        self._loss: str | None = None
        self._status = b""
        self._finishing = trio.CancelScope()
        self._hurry_seconds = math.inf
        self._nursery: trio.Nursery | None = None

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with trio.open_nursery() as self._nursery:
            for sink in self._sinks:
                self._nursery.start_soon(sink.run)
            yield
            self._nursery.cancel_scope.cancel()

    def add_file(self, fd: int, name: str) -> Sink:
        """The file outlives its attempt, so that a slow disk delays no stop and no restart."""

        async def write_until_closed() -> None:
            await sink.run()
            self._sinks.remove(sink)
            self._loss = self._loss or sink.loss

        assert self._nursery is not None
        sink = Sink(fd, name)
        self._sinks.append(sink)
        self._nursery.start_soon(write_until_closed)
        return sink

    def report_loss(self, text: str) -> None:
        """Say that some of the children's output will be missing. `finish` remembers it."""
        logger.error(text)
        self._loss = self._loss or text

    # Our own lines

    def log(self, lines: str) -> None:
        data = lines.encode(errors="backslashreplace")
        self.stderr.write_own(_ERASE_LINE + data + self._status if self._status else data)
        if self.stderr.error and self.stdout is not self.stderr:
            self.stdout.write_own(data)  # There is nowhere else to say that stderr has failed.

    def show_status(self, text: str) -> None:
        """Keep one line below the log up to date on a terminal. `""` removes it."""
        if not (text or self._status):
            return
        try:
            width = os.get_terminal_size(2).columns or 80
        except OSError:
            width = 80
        self._status = text[: width - 1].encode()
        self.stderr.write_own(_ERASE_LINE + self._status)

    # Exiting

    def hurry(self, seconds: float = PATIENCE_SECONDS) -> None:
        """Limit `finish` to `seconds`, counted from its start, or from now if it has begun."""
        if seconds < self._hurry_seconds:
            self._hurry_seconds = self._finishing.relative_deadline = seconds

    async def finish(self, *, succeeded: bool) -> bool:
        """Write what is left, and return whether all of the children's output was delivered.

        We wait while the reader reads, or until `hurry` says otherwise. After a failure it may
        pause for seconds. After a success it may pause for minutes, as a person with `less` does.
        """
        self.is_finishing = True
        with self._finishing:
            async with trio.open_nursery() as nursery:
                for sink in self._sinks:
                    nursery.start_soon(self._flush, sink, succeeded)
        stuck = [sink for sink in self._sinks if sink.owed_bytes]
        for sink in stuck:
            sink.error = f"gave up waiting for {sink.name}; {sink.owed_bytes} bytes are lost"
            self.report_loss(sink.error)
        loss = self._loss or next((sink.loss for sink in self._sinks if sink.loss), None)
        if loss and succeeded and not stuck:  # The first report may be hours back in the log.
            logger.error(f"the job succeeded, but its output is incomplete: {loss}")
        if loss:
            with trio.move_on_after(_LAST_WORD_SECONDS):
                await (self.stdout if self.stderr.error else self.stderr).flush()
        return loss is None

    async def _flush(self, sink: Sink, patient: bool) -> None:
        await sink.flush()
        if not (patient and sink.owed_bytes):
            return
        logger.info(
            f"waiting for {sink.name} to take the end of the output; a signal ends the wait"
        )
        deadline = trio.current_time() + STALLED_SECONDS
        while (owed := sink.owed_bytes) and trio.current_time() < deadline:
            await sink.flush()
            if sink.owed_bytes < owed:
                deadline = trio.current_time() + STALLED_SECONDS
