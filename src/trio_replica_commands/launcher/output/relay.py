"""One output stream of one child, on its way to the console, to a file, or to both."""

import errno
import logging
import math
import os
import termios
from contextlib import suppress
from typing import Any

import trio

from .console import CHUNK_BYTES, Sink
from .lines import MatchingLines, PlainLines, PrefixedLines, Tail

logger = logging.getLogger("trio_replica.run")

_LARGEST_PIPE_BYTES = 1024 * 1024
_HELD_UP_SECONDS = 0.1
# Positions in what `termios.tcgetattr` returns.
_INPUT_FLAGS, _OUTPUT_FLAGS, _LOCAL_FLAGS, _CHARACTERS = 0, 1, 3, 6


class Relay:
    """The child writes to `write_end`, which is a terminal if `console` is one."""

    def __init__(
        self,
        console: Sink | None,
        prefix: bytes = b"",
        file: Sink | None = None,
        matching: MatchingLines | None = None,
        tail: Tail | None = None,
    ) -> None:
        self.error: str | None = None  # Why we stopped reading, if the child is not to blame.
        self.last_read = -math.inf  # when the child last wrote
        self._waiting_since = math.inf  # for our own reader to make room
        self._last_long_wait = -math.inf
        self._lines: PrefixedLines | PlainLines | None = None
        if console:
            self._lines = PrefixedLines(console, prefix) if prefix else PlainLines(console)
        self._file = file
        self._matching = matching
        self._tail = tail
        # If writes to this one fail, so do the child's. That is a log file only if the stream
        # goes nowhere else.
        self._vital = console or file
        self._failed_writes = self._vital.failed_writes if self._vital else 0
        self._terminal = _stand_in_for(console, len(prefix)) if console else None
        if self._terminal:
            read_end, write_end = self._terminal.read_end, self._terminal.write_end
        else:
            read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        self._fd: int | None = read_end
        self.write_end = os.fdopen(write_end, "wb", buffering=0)

    @property
    def last_held_up(self) -> float:
        """When a slow reader of ours, such as a pager, last kept the child waiting."""
        now = trio.current_time()
        return now if now - self._waiting_since > _HELD_UP_SECONDS else self._last_long_wait

    async def run(self) -> None:
        while self._fd is not None:
            with trio.move_on_at(self._lines.deadline if self._lines else math.inf):
                try:
                    await trio.lowlevel.wait_readable(self._fd)
                except trio.ClosedResourceError:
                    break
            self._waiting_since = trio.current_time()
            await self._wait_for_room()
            self._last_long_wait, self._waiting_since = self.last_held_up, math.inf
            if not self._read() and self._lines:
                self._lines.on_pause()
            if self._vital and self._vital.failed_writes > self._failed_writes:
                # Without us, the child's own write would have failed. Now its next one does.
                self.error = self._vital.error
                self.catch_up()
                self.stop_reading()
        while self._lines and self._lines.deadline < math.inf:
            await trio.sleep_until(self._lines.deadline)
            self._lines.on_pause()

    async def _wait_for_room(self) -> None:
        if self._file:
            await self._file.wait_for_room()
        if self._matching:
            await self._matching.sink.wait_for_room()
        if self._lines:
            await self._lines.wait_for_room()  # Last, since other children compete for the console.

    def catch_up(self) -> None:
        """Take what is in the pipe now, whether or not our reader has room for it."""
        taken = 0
        while taken < _LARGEST_PIPE_BYTES and (size := self._read()):
            taken += size

    def show_all(self) -> None:
        """Hold nothing back for the sake of whole lines."""
        if self._lines:
            self._lines.cut_in()

    def copy_size(self) -> None:
        if self._terminal and self._fd is not None:
            self._terminal.copy_size()

    def stop_reading(self) -> None:
        if self._fd is None:
            return
        trio.lowlevel.notify_closing(self._fd)
        os.close(self._fd)
        self._fd = None
        if self._lines:
            self._lines.end()
        if self._matching:
            self._matching.end()

    def _read(self) -> int:
        """Pass on a chunk at most, and return its size."""
        if self._fd is None:
            return 0
        data, has_ended = _read_available(self._fd)
        if self._terminal:
            self._terminal.copy_modes()
        if data:
            self._pass_on(data)
        if has_ended:
            self.stop_reading()
        return len(data)

    def _pass_on(self, data: bytes) -> None:
        self.last_read = trio.current_time()
        if self._tail:
            self._tail.write(data)
        if self._file:
            self._file.write(data, self)
        if self._matching:
            self._matching.write(data)
        if self._lines:
            self._lines.write(data)


class PseudoTerminal:
    """It stands in for our terminal, so that we can read a child's output on its way.

    With a pipe, the child would turn off its colours and progress bars. This is only for output:
    the child's standard input is still the real one. The caller closes `read_end` and `write_end`.
    `margin` columns are kept for a prefix.
    """

    def __init__(self, real: int, margin: int) -> None:
        self.read_end, self.write_end = os.openpty()
        self._real = real
        self._margin = margin
        modes = termios.tcgetattr(self.write_end)
        with suppress(termios.error):  # The real one may have been hung up.
            modes = termios.tcgetattr(real)
        # The real one turns "\n" into "\r\n". Log files should get the bytes as they were written.
        modes[_OUTPUT_FLAGS] &= ~termios.OPOST
        termios.tcsetattr(self.write_end, termios.TCSANOW, modes)
        self._modes = _read_modes(self.write_end)
        self.copy_size()

    def copy_size(self) -> None:
        with suppress(termios.error):
            rows, columns = termios.tcgetwinsize(self._real)
            if columns > self._margin:
                columns -= self._margin
            termios.tcsetwinsize(self.read_end, (rows, columns))

    def copy_modes(self) -> None:
        """Repeat on the real terminal what the child has changed on this one.

        curses, for one, turns off the echo of its input through its standard output.
        """
        with suppress(termios.error):
            old, new = self._modes, _read_modes(self.read_end)
            if new == old or _in_background(self._real):
                return
            real = _read_modes(self._real)
            for flags in _INPUT_FLAGS, _OUTPUT_FLAGS, _LOCAL_FLAGS:
                changed = old[flags] ^ new[flags]
                if flags == _OUTPUT_FLAGS:
                    changed &= ~termios.OPOST
                real[flags] = real[flags] & ~changed | new[flags] & changed
            for index, character in enumerate(new[_CHARACTERS]):
                if character != old[_CHARACTERS][index]:
                    real[_CHARACTERS][index] = character
            termios.tcsetattr(self._real, termios.TCSANOW, real)
            self._modes = new


def _read_modes(fd: int) -> list[Any]:
    modes = termios.tcgetattr(fd)
    # Python gives some of these as bytes or as numbers, depending on the other modes.
    modes[_CHARACTERS] = [ord(c) if isinstance(c, bytes) else c for c in modes[_CHARACTERS]]
    return modes


def _in_background(terminal: int) -> bool:
    """The kernel stops a background job that changes its terminal's modes."""
    try:
        return os.tcgetpgrp(terminal) != os.getpgrp()
    except OSError:  # It is not our controlling terminal.
        return False


def _stand_in_for(console: Sink, margin: int) -> PseudoTerminal | None:
    if not console.is_terminal:
        return None
    try:
        return PseudoTerminal(console.fd, margin)
    except OSError as error:
        logger.warning(
            f"a child gets a pipe for its output, since no terminal is free: {error.strerror}"
        )
        return None


def _read_available(fd: int) -> tuple[bytes, bool]:
    """Up to a chunk, and whether the stream has ended. A terminal gives only 4 KB at a time."""
    data = b""
    while len(data) < CHUNK_BYTES:
        try:
            more = os.read(fd, CHUNK_BYTES - len(data))
        except BlockingIOError:
            break
        except OSError as error:
            if error.errno != errno.EIO:  # This is how a terminal says that its writers have gone.
                raise
            more = b""
        if not more:
            return data, True
        data += more
    return data, False
