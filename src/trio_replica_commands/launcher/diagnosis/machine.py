"""What Linux knows about a child that the child cannot tell us itself."""

import os
from contextlib import suppress
from pathlib import Path

from trio_replica_commands.launcher.cgroups import count_oom_kills

__all__ = ["count_oom_kills", "family_of", "has_a_handler", "is_stopped", "stopped_pids"]

_PROC = Path("/proc")
_MOST_PROCESSES = 1024


def family_of(pid: int) -> list[int]:
    """`pid` and its descendants, parents first. Where there is no /proc, it is `pid` alone."""
    family = [pid]
    for member in family:  # The list grows as we go.
        family += _children_of(member)[: _MOST_PROCESSES - len(family)]
    return family


def stopped_pids(pid: int) -> list[int]:
    return list(filter(is_stopped, family_of(pid)))


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped it. One that a debugger holds does not count."""
    # The state follows the program's name, which is in brackets and may hold any character.
    return _read(f"{_PROC}/{pid}/stat").rpartition(b") ")[2][:1] == b"T"


def has_a_handler(pid: int, number: int) -> bool:
    caught = _read(f"{_PROC}/{pid}/status").partition(b"\nSigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (number - 1) & 1)


def _children_of(pid: int) -> list[int]:
    # Linux lists a child under the thread that started it. Any thread may end while we read.
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"{_PROC}/{pid}/task"):
            children += map(int, _read(f"{_PROC}/{pid}/task/{thread}/children").split())
    return children


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
