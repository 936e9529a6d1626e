"""One output stream of one child, on its way to the console and perhaps a log file."""

import logging
import os
from pathlib import Path

import trio

from trio_replica._util.logs import log

from .console import CHUNK_BYTES, PATIENCE_SECONDS, Sink

logger = logging.getLogger("trio_replica.run")

TAIL_LINES = 12
TAIL_LINE_LENGTH = 500
_TAIL_BYTES = 16 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024


class Relay:
    def __init__(self, fd: int, sink: Sink, *, breaks_with_sink: bool = False) -> None:
        os.set_blocking(fd, False)
        self.prefix = b""
        self._fd: int | None = fd
        self._sink = sink
        self._breaks_with_sink = breaks_with_sink
        self._log: Sink | None = None
        self._tail = b""
        self._unfinished_line = b""

    async def run(self) -> None:
        while self._fd is not None:
            try:
                await trio.lowlevel.wait_readable(self._fd)
            except trio.ClosedResourceError:
                return
            if self._log:
                await self._log.wait_for_room()
            await self._sink.wait_for_room()  # Last, since other children compete for that room.
            self._read()
            if self._breaks_with_sink and self._sink.error:
                self.close()  # As in `| head`: the child gets the SIGPIPE that is meant for it.

    async def copy_to_file(
        self, path: Path, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Trouble with the file is worth a warning, but not the job."""
        try:
            with trio.fail_after(PATIENCE_SECONDS):
                fd = await trio.to_thread.run_sync(_open_log, path, abandon_on_cancel=True)
        except (OSError, trio.TooSlowError) as error:
            text = f"cannot write {path}: {getattr(error, 'strerror', 'it hangs')}"
            log(logger, logging.WARNING, text)
            task_status.started()
            return
        try:
            self._log = Sink(fd)
            task_status.started()
            await self._log.run()
            log(logger, logging.WARNING, f"stopped writing {path}: {self._log.error}")
        finally:
            os.close(fd)

    def catch_up(self) -> None:
        """Take what is in the pipe now, whether or not our reader has room for it."""
        taken = 0
        while taken < _LARGEST_PIPE_BYTES and (size := self._read()):
            taken += size

    async def finish(self) -> None:
        self.catch_up()
        self.close()
        if self._log:
            await self._log.flush()

    def close(self) -> None:
        if self._fd is not None:
            trio.lowlevel.notify_closing(self._fd)
            os.close(self._fd)
            self._fd = None
            if self._unfinished_line:
                self._forward_lines(b"\n")

    def last_lines(self) -> list[str]:
        lines = self._tail.decode(errors="backslashreplace").split("\n")
        return [_shorten(line.rstrip()) for line in lines if line.strip()][-TAIL_LINES:]

    def _read(self) -> int:
        if self._fd is None:
            return 0
        try:
            data = os.read(self._fd, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        if not data:
            self.close()
            return 0
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._log:
            self._log.write(data)
        if self.prefix:
            self._forward_lines(data)
        else:
            self._sink.write(data)
        return len(data)

    def _forward_lines(self, data: bytes) -> None:
        lines = (self._unfinished_line + data).splitlines(keepends=True)
        self._unfinished_line = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
        if len(self._unfinished_line) > CHUNK_BYTES:
            lines.append(self._unfinished_line + b"\n")
            self._unfinished_line = b""
        self._sink.write(self.prefix.join([b"", *lines]))


def _open_log(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _shorten(line: str) -> str:
    half = TAIL_LINE_LENGTH // 2
    return line if len(line) <= TAIL_LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"
