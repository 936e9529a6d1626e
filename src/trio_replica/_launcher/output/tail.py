"""The end of a child's standard error, for the report of its failure."""

import re

TAIL_LINES = 12
TAIL_LINE_LENGTH = 500
_TAIL_BYTES = 16 * 1024
# A child on a terminal colours its tracebacks and moves the cursor.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Tail:
    def __init__(self) -> None:
        self.from_terminal = False
        self._data = b""

    def write(self, data: bytes) -> None:
        self._data = (self._data + data)[-_TAIL_BYTES:]

    def last_lines(self) -> list[str]:
        text = self._data.decode(errors="backslashreplace")
        if self.from_terminal:
            text = _TERMINAL_CODES.sub("", text)
        lines = [line.rstrip() for line in text.split("\n") if line.strip()]
        return [_shorten(line) for line in lines[-TAIL_LINES:]]


def _shorten(line: str) -> str:
    half = TAIL_LINE_LENGTH // 2
    return line if len(line) <= TAIL_LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"
