"""Which processes have said that they will answer. The hook says so with a lock on a file."""

import fcntl
import os
import struct
import sys
from pathlib import Path

_MAX_PROCESSES = 256


def find_hooked(file: Path) -> list[int]:
    """The processes that hold a lock on `file`, by their ids in our own pid namespace."""
    pids: list[int] = []
    with file.open("rb") as opened:
        # The kernel names any one lock in a range, so look again on each side of it.
        ranges = [(0, 1 << 32)]
        while ranges and len(pids) < _MAX_PROCESSES:
            start, end = ranges.pop()
            if start < end and (lock := _find_lock(opened.fileno(), start, end)):
                first, length, pid = lock
                ranges += [(first + length if length else end, end), (start, first)]
                if pid > 0:  # Otherwise it is in a namespace that we cannot see into.
                    pids.append(pid)
    return pids


def _find_lock(descriptor: int, start: int, end: int) -> tuple[int, int, int] | None:
    if sys.platform == "linux":
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, query)
        kind, _, first, length, pid = struct.unpack("hhqqi4x", answer)
    else:
        query = struct.pack("qqihh8x", start, end - start, 0, fcntl.F_WRLCK, os.SEEK_SET)
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, query)
        first, length, pid, kind, _ = struct.unpack("qqihh8x", answer)
    return None if kind == fcntl.F_UNLCK else (first, length, pid)
