"""A standby's standard output and error. What its imports write belongs to the coming attempt."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

_HELD_BYTES = 1 << 16


def hold(path: str) -> None:
    """Send both to files. `path` is a name that is free."""
    for number in 1, 2:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        os.unlink(path)
        os.dup2(descriptor, number)
        os.close(descriptor)


def replace(descriptors: Sequence[int]) -> None:
    for number, descriptor in enumerate(descriptors, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)


def release(descriptors: Sequence[int]) -> None:
    """Take the attempt's streams, and write to them what was held."""
    held = [os.pread(number, _HELD_BYTES, 0) for number in (1, 2)]
    replace(descriptors)
    for number, data in enumerate(held, 1):
        with suppress(OSError), open(number, "wb", closefd=False) as stream:
            stream.write(data)
    if os.isatty(1) and sys.__stdout__ and not sys.__stdout__.write_through:
        sys.__stdout__.reconfigure(line_buffering=True)
