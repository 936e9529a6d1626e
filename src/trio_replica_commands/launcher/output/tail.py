"""The end of a child's standard error, as a terminal would show it."""

import re

TAIL_LINES = 12
_LINE_LENGTH = 500
_TAIL_BYTES = 128 * 1024  # A script's farewell may put its error far from the end.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")  # They set colours and move the cursor.


class Tail:
    def __init__(self) -> None:
        self._data = bytearray()

    def write(self, data: bytes) -> None:
        self._data += data
        del self._data[:-_TAIL_BYTES]

    def lines(self) -> list[str]:
        return shown_lines(self._data.decode(errors="backslashreplace"))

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
