"""The limits that a container or a scheduler has put on this process, through Linux's cgroups."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_SELF = Path("/proc/self")
_NO_LIMIT = 2**62  # Version 1 has no word for that, and gives a number near 2**63.


class MemoryLimit(NamedTuple):
    owner: str  # Whose limit it is, for a message.
    total: int  # In bytes.
    available: int  # What is unused, and what Linux would take back before it killed anything.


def cpu_quota(process: Path = _SELF) -> float:
    """How many CPUs' worth of time we may use, as set by `docker run --cpus`, or else infinity."""
    try:
        return min(map(_quota_in, _folders("cpu", process)), default=math.inf)
    except OSError:  # This system has no cgroups.
        return math.inf


def count_oom_kills(process: Path = _SELF) -> int | None:
    """How many processes of our cgroup Linux has killed for lack of memory, if it says."""
    try:
        # Version 2 counts only in cgroups that have the memory controller, so ours may be counted
        # by one above it. The nearest includes the fewest strangers.
        for folder in _folders("memory", process):
            for file in folder / "memory.events", folder / "memory.oom_control":
                for line in _lines(file) if file.exists() else ():
                    name, _, count = line.partition(" ")
                    if name == "oom_kill":
                        return int(count)
    except OSError:  # This system has no cgroups.
        pass
    return None


def memory_limits(process: Path = _SELF) -> list[MemoryLimit]:
    """Every limit that binds us. A parent's may be the nearest, since others use it up too."""
    limits = []
    for folder in _memory_folders(process):
        # Not every cgroup has the memory controller, and a sandbox may show only some of its files.
        with suppress(OSError, ValueError):
            limit = _memory_limit_in(folder)
            if limit is not None:
                limits.append(limit)
    return limits


def read_counts(file: Path) -> dict[str, int]:
    """For a file in which each line has a name and a number, as `memory.stat` and `meminfo` do."""
    counts = {}
    for line in _lines(file):
        match line.split():
            case [name, count, *_] if count.isdecimal():
                counts[name.removesuffix(":")] = int(count)
    return counts


@functools.cache  # The limits are read very often, and a host may have thousands of mounts.
def _memory_folders(process: Path) -> list[Path]:
    try:
        return list(_folders("memory", process))
    except OSError:  # This system has no cgroups.
        return []


def _memory_limit_in(folder: Path) -> MemoryLimit | None:
    # Shared memory counts as cache, but cannot be dropped. The counts of files below leave it out.
    if (folder / "memory.max").exists():
        # Nothing is killed above `memory.high`, but the whole cgroup slows to a crawl.
        total = min(_read_limit(folder / "memory.max"), _read_limit(folder / "memory.high"))
        usage = folder / "memory.current"
        reclaimable = ["active_file", "inactive_file", "slab_reclaimable"]
    else:
        # This count includes the limits of the parents that a container is not shown.
        inherited = read_counts(folder / "memory.stat").get("hierarchical_memory_limit", _NO_LIMIT)
        total = min(_read_limit(folder / "memory.limit_in_bytes"), inherited)
        usage = folder / "memory.usage_in_bytes"
        reclaimable = ["total_active_file", "total_inactive_file"]
    if total >= _NO_LIMIT:
        return None
    counts = read_counts(folder / "memory.stat")
    used = int(usage.read_text()) - sum(counts.get(name, 0) for name in reclaimable)
    return MemoryLimit("the cgroup", total, max(total - used, 0))


def _read_limit(file: Path) -> int:
    with suppress(FileNotFoundError, ValueError):  # No limit reads "max".
        return int(file.read_text())
    return _NO_LIMIT


def _quota_in(folder: Path) -> float:
    # Version 2 has both numbers in one file, and version 1 has a file for each.
    files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    match [word for file in files if file.exists() for word in file.read_text().split()]:
        case [quota, period] if quota.isdecimal():  # No limit reads "max", or -1.
            return int(quota) / int(period)
    return math.inf


def _folders(controller: str, process: Path) -> Iterator[Path]:
    """Our cgroup's folder and those above it, since a parent's limit binds its children too."""
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container is often shown only its own part of the tree, which starts at `root`.
        for group in groups[kind], *groups[kind].parents:
            if group.is_relative_to(root) and ".." not in group.relative_to(root).parts:
                yield Path(mount_point, group.relative_to(root))


def _lines(file: Path) -> list[str]:
    return [line for line in file.read_text(errors="surrogateescape").split("\n") if line]
