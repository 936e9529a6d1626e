"""The limits that a container or a scheduler has put on this process, through Linux's cgroups."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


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
