"""Our own standard output and error, and the log files: all that must be written before we exit."""

import logging
import math
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .sink import PATIENCE_SECONDS, Sink

logger = logging.getLogger("trio_replica.run")

_ERASE_LINE = b"\r\x1b[K"
_LAST_WORD_SECONDS = 1
# After a success, a reader that takes nothing for this long is given up.
STALLED_SECONDS = 300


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
