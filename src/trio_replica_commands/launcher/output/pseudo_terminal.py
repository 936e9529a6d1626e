"""A pseudo-terminal that stands in for ours, so that we can read a child's output on its way.

With a pipe, the child would turn off its colours and progress bars. This is only for output: the
child's standard input is still the real one.
"""

import os
import termios
from contextlib import suppress
from typing import Any

# Positions in what `termios.tcgetattr` returns.
_INPUT_FLAGS, _OUTPUT_FLAGS, _LOCAL_FLAGS, _CHARACTERS = 0, 1, 3, 6


class PseudoTerminal:
    """The caller closes `read_end` and `write_end`. `margin` columns are kept for a prefix."""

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
