"""What Linux knows about a child that the child cannot tell us itself."""

import os
from contextlib import suppress
from pathlib import Path

from trio_replica._util.cgroups import count_oom_kills

__all__ = ["count_oom_kills", "stopped_pids"]

_PROC = Path("/proc")
_MOST_PROCESSES = 1024


def stopped_pids(pid: int) -> list[int]:
    """Those among `pid` and its descendants that a signal has stopped, parents first.

    A process that a debugger holds does not count. The list is empty where there is no /proc.
    """
    family = [pid]
    for member in family:  # The list grows as we go.
        family += _children_of(member)[: _MOST_PROCESSES - len(family)]
    return [member for member in family if _state_of(member) == b"T"]


def _children_of(pid: int) -> list[int]:
    # Linux lists a child under the thread that started it. Any thread may end while we read.
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"{_PROC}/{pid}/task"):
            children += map(int, _read(f"{_PROC}/{pid}/task/{thread}/children").split())
    return children


def _state_of(pid: int) -> bytes:
    # The state follows the program's name, which is in brackets and may hold any character.
    return _read(f"{_PROC}/{pid}/stat").rpartition(b") ")[2][:1]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
