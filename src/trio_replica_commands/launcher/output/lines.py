"""Treating a child's stream as lines: keeping them whole, prefixing them, and picking some out.

Whole lines are easy. The trouble is a line that has not ended. If it is a prompt, it must be shown,
or nobody will answer it. If it is half of a line, showing it invites another child to cut in.

So we hold an unfinished line until its child pauses, and then show it. From then on that child owns
the sink's current line, and other children hold their output until the line ends. If that takes too
long, they start a new line, and the rest of the interrupted one gets a prefix of its own.
"""

import codecs
import math
import re
import time
from collections import deque

import trio

from .console import Sink

PAUSE_SECONDS = 0.1  # An unfinished line that is this old may be a prompt.
TURN_SECONDS = 5  # How long to wait for another child's line to end. On a terminal, nobody waits.
HELD_BYTES = 1024 * 1024
_RETRY_SECONDS = PAUSE_SECONDS / 2  # So that we get in before the owner's next unfinished line.
_STDIO_BUFFER_BYTES = 4096
_BACKLOG_BYTES = 2048  # A full pipe or terminal holds more than this, and a prompt is less.

TAIL_LINES = 12
_LINE_LENGTH = 500
_TAIL_BYTES = 128 * 1024  # A script's farewell may put its error far from the end.
_PIECE_SECONDS = 0.1  # How exactly we know when each part of the tail was written.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")  # They set colours and move the cursor.


class PlainLines:
    """Passes every byte on unchanged, with the methods of `PrefixedLines`.

    Without us, the kernel would keep each short write whole, though several children share the
    destination. When we are behind, our read may end in the middle of such a write. So after a
    large read we hold its unfinished line until the rest comes, or the child pauses.
    """

    def __init__(self, sink: Sink) -> None:
        self.deadline = math.inf
        self._sink = sink
        self._held = b""

    def write(self, data: bytes) -> None:
        end = _end_of_last_line(data) if len(data) >= _BACKLOG_BYTES else 0
        end = end or len(data)
        self._sink.write(self._held + data[:end], self)
        self._held = data[end:]
        self.deadline = trio.current_time() + PAUSE_SECONDS if self._held else math.inf

    def on_pause(self) -> None:
        if trio.current_time() >= self.deadline:
            self.cut_in()

    async def wait_for_room(self) -> None:
        await self._sink.wait_for_room()

    def end(self) -> None:
        self.cut_in()

    def cut_in(self) -> None:
        self.write(b"")


class PrefixedLines:
    """The caller calls `on_pause` whenever the child has nothing more to say at `deadline`."""

    def __init__(self, sink: Sink, prefix: bytes) -> None:
        self._sink = sink
        self._prefix = prefix
        self._held = bytearray()
        self._show_unfinished_at = math.inf
        self._cut_in_at = math.inf  # Finite while we wait for another child's line to end.
        self._after_return = False  # The last byte that we passed on was "\r".

    @property
    def deadline(self) -> float:
        if self._cut_in_at < math.inf:
            return trio.current_time() + _RETRY_SECONDS
        return self._show_unfinished_at

    def write(self, data: bytes) -> None:
        self._held += data
        if len(data) % _STDIO_BUFFER_BYTES == 0:
            # A buffer filled up in the middle of a line, and the rest may be a long time coming.
            self._show_unfinished_at = math.inf
        elif self._show_unfinished_at == math.inf or _end_of_last_line(data):
            self._show_unfinished_at = trio.current_time() + PAUSE_SECONDS
        self._release()

    def on_pause(self) -> None:
        self._release(unfinished=trio.current_time() >= self._show_unfinished_at)

    async def wait_for_room(self) -> None:
        while len(self._held) >= HELD_BYTES:
            await trio.sleep(_RETRY_SECONDS)
            self._release()
        await self._sink.wait_for_room()

    def end(self) -> None:
        """The stream has ended, and so does its last line."""
        if _end_of_last_line(self._held) < len(self._held) or (self._owns_line and not self._held):
            self._held += b"\n"
        self._release()

    def cut_in(self) -> None:
        """Pass on all that we hold, without waiting for our turn."""
        self._cut_in_at = -math.inf
        self._release(unfinished=True)

    @property
    def _owns_line(self) -> bool:
        return self._sink.line_owner is self and not self._after_return

    def _release(self, *, unfinished: bool = False) -> None:
        end = _end_of_last_line(self._held)
        if unfinished or (not end and (self._owns_line or len(self._held) >= HELD_BYTES)):
            end = _end_of_last_character(self._held)
        if end and not self._is_our_turn():
            return
        self._cut_in_at = math.inf
        self._pass_on(bytes(self._held[:end]))
        del self._held[:end]
        if unfinished or not self._held:
            self._show_unfinished_at = math.inf

    def _is_our_turn(self) -> bool:
        if self._sink.is_terminal or not self._line_is_taken():
            return True
        self._cut_in_at = min(self._cut_in_at, trio.current_time() + TURN_SECONDS)
        return trio.current_time() >= self._cut_in_at

    def _line_is_taken(self) -> bool:
        owner = self._sink.line_owner
        if isinstance(owner, PrefixedLines):
            return owner is not self and owner._owns_line
        return owner is not None

    def _pass_on(self, data: bytes) -> None:
        if not data:
            return
        # A "\r" ends a line too, so that a progress bar is redrawn with its prefix.
        text = self._prefix.join(data.splitlines(keepends=True))
        if self._line_is_taken():
            text = b"\n" + self._prefix + text
        elif not (self._owns_line or (self._sink.line_owner is self and data.startswith(b"\n"))):
            text = self._prefix + text
        self._sink.write(text, self)
        self._after_return = data.endswith(b"\r")


class MatchingLines:
    """Copies the lines that contain any of `texts`. A very long line is judged in pieces."""

    def __init__(self, sink: Sink, prefix: bytes, texts: list[bytes]) -> None:
        self.sink = sink
        self._prefix = prefix
        self._texts = texts
        self._held = bytearray()

    def write(self, data: bytes) -> None:
        self._held += data
        if end := _end_of_last_line(self._held):
            self._copy(end)
        elif len(self._held) >= HELD_BYTES:
            self._copy(_end_of_last_character(self._held))

    def end(self) -> None:
        self._copy(len(self._held))

    def _copy(self, end: int) -> None:
        lines = self._held[:end].splitlines()
        del self._held[:end]
        matching = (line for line in lines if any(text in line for text in self._texts))
        self.sink.write(b"".join(self._prefix + line + b"\n" for line in matching), self)


class Tail:
    """The end of a child's standard error, as a terminal would show it."""

    def __init__(self) -> None:
        self.last_write = 0.0  # as `time.time()` gives it, which the child's own records use too
        self._pieces: deque[tuple[float, bytearray]] = deque()  # Each has when it began.
        self._size = 0

    def write(self, data: bytes) -> None:
        self.last_write = time.time()
        if not self._pieces or self.last_write > self._pieces[-1][0] + _PIECE_SECONDS:
            self._pieces.append((self.last_write, bytearray()))
        self._pieces[-1][1].extend(data)
        self._size += len(data)
        while self._size > _TAIL_BYTES:
            oldest = self._pieces[0][1]
            count = min(self._size - _TAIL_BYTES, len(oldest))
            del oldest[:count]
            self._size -= count
            if not oldest:
                self._pieces.popleft()

    def lines(self, since: float = 0) -> list[str]:
        recent = (piece for began, piece in self._pieces if began + _PIECE_SECONDS >= since)
        return shown_lines(b"".join(recent).decode(errors="backslashreplace"))

    def last_lines(self) -> list[str]:
        return self.lines()[-TAIL_LINES:]


def shown_lines(text: str) -> list[str]:
    """Those that are not blank. Of a progress bar, only its last state is left."""
    lines = _TERMINAL_CODES.sub("", text).split("\n")
    last_states = (line.rstrip("\r").rpartition("\r")[2].rstrip() for line in lines)
    return [_shorten(line) for line in last_states if line]


def _shorten(line: str) -> str:
    half = _LINE_LENGTH // 2
    return line if len(line) <= _LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"


def _end_of_last_line(data: bytes | bytearray) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def _end_of_last_character(data: bytearray) -> int:
    """The length of `data`, less a UTF-8 character of which only the start has come."""
    last = data[-3:]
    _, decoded = codecs.utf_8_decode(last, "ignore", False)
    return len(data) - len(last) + decoded
