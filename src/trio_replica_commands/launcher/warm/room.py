"""Whether there is room in memory for a node's standbys.

A standby asks Linux to kill it first if memory runs out, but that is not enough. Kubernetes has
Linux kill every process of the container at once. So the standbys must be gone before that.

Nobody knows how large a child or a standby will grow. So we keep a reserve below every limit, and
look at it more often as it comes nearer. The reserve is what the children may take between one look
and the moment at which the standbys have died.

The limits are the machine's available memory, and those of our cgroup and each of its parents,
`memory.high` included. The page cache counts as free, but shared memory and swap do not.
"""

from dataclasses import dataclass
from pathlib import Path

from ..cgroups import MemoryLimit, memory_limits, read_counts

_MIB = 2**20
_MEMINFO = Path("/proc/meminfo")

_RESERVE_BYTES = 512 * _MIB  # For each child.
_LARGEST_RESERVE = 1 / 4  # Of a limit. Otherwise a small container could never have a standby.
_NEW_STANDBY_BYTES = 32 * _MIB  # Python and its guardian, before any import.
_GROWTH_BYTES_PER_SECOND = 8192 * _MIB  # A child's, at the most.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1


@dataclass(frozen=True)
class Room:
    """What is left under the tightest limit."""

    limit: MemoryLimit
    children: int

    @property
    def reserve(self) -> int:
        return min(self.children * _RESERVE_BYTES, int(self.limit.total * _LARGEST_RESERVE))

    @property
    def spare(self) -> int:
        return self.limit.available - self.reserve

    def shortage(self, new_standbys: int = 0) -> str | None:
        """Why there is no room for the standbys that there are, and for so many more."""
        needed = self.reserve + new_standbys * _NEW_STANDBY_BYTES
        if self.limit.available >= needed:
            return None
        return (
            f"only {self.limit.available // _MIB} MiB of {self.limit.owner}'s "
            f"{self.limit.total // _MIB} MiB of memory is left, and --warm needs "
            f"{needed // _MIB} MiB to spare"
        )

    def seconds_until_the_next_look(self) -> float:
        seconds = self.spare / (self.children * _GROWTH_BYTES_PER_SECOND)
        return min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def measure_room(children: int) -> Room | None:
    """`None` if this system does not say how much memory is left."""
    rooms = [Room(limit, children) for limit in [*memory_limits(), *_machines_limit()]]
    return min(rooms, key=lambda room: room.spare, default=None)


def _machines_limit() -> list[MemoryLimit]:
    try:
        kib = read_counts(_MEMINFO)
        return [MemoryLimit("the machine", kib["MemTotal"] * 1024, kib["MemAvailable"] * 1024)]
    except (OSError, KeyError):
        return []
