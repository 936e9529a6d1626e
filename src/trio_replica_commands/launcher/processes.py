"""What Linux knows about a child's processes. Elsewhere, each function says that it knows nothing.

Every job needs these, and psutil would add 7 ms to the start of each.
"""

import os
from contextlib import suppress

_MOST_PROCESSES = 1024


def family_of(pid: int) -> list[int]:
    """`pid` and its descendants, parents first."""
    family = [pid]
    for member in family:  # The list grows as we go.
        family += _children_of(member)[: _MOST_PROCESSES - len(family)]
    return family


def stopped_pids(pid: int) -> list[int]:
    return list(filter(is_stopped, family_of(pid)))


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped it. One that a debugger holds does not count."""
    return _status(pid, "State")[:1] == [b"T"]


def has_a_handler(pid: int, number: int) -> bool:
    return any(int(mask, 16) >> (number - 1) & 1 for mask in _status(pid, "SigCgt"))


def own_pid(pid: int) -> int:
    """What the process takes its pid to be. That differs if it is in a container of its own."""
    pids = _status(pid, "NSpid")
    return int(pids[-1]) if pids else pid


def count_activity(pid: int) -> int:
    """A number that grows whenever the main thread of `pid`, or of a descendant, gets to run."""
    count = 0
    for member in family_of(pid):
        # The fields follow the program's name, which is in brackets and may hold any character.
        fields = _read(f"/proc/{member}/task/{member}/stat").rpartition(b") ")[2].split()
        ticks = fields[11:13]
        count += sum(map(int, ticks + _status(member, "voluntary_ctxt_switches")))
    return count


def _status(pid: int, name: str) -> list[bytes]:
    _, _, rest = _read(f"/proc/{pid}/status").partition(f"\n{name}:".encode())
    return rest.partition(b"\n")[0].split()


def _children_of(pid: int) -> list[int]:
    # Linux lists a child under the thread that started it. Any thread may end while we read.
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            children += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    return children


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
