"""What a failed attempt's children left in /dev/shm.

Shared memory outlives a process that crashes. If there is room for only one engine, every restart
then fails for lack of space, with an error that points nowhere near the cause.

Linux does not record who made a file, and other jobs may share the folder. So we take for ours only
what appeared during an attempt, belongs to our user, and is open or mapped in no process now. That
can still be wrong, which is why we delete nothing. We name the files, and the user's
--before-attempt command may remove them.
"""

import fcntl
import logging
import os
import signal
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import trio

from trio_replica import printable

from . import RestartOptions

logger = logging.getLogger("trio_replica.run")

FOLDER = "/dev/shm"
VARIABLE = "TRIO_REPLICA_LEFTOVERS"
_MOST_FILES = 100_000  # in the folder, and again below each of its entries
_SEARCH_SECONDS = 2
_NAMED = 5
_MOST_LOGGED = 100  # in the JSON log
_ADVICE = f". To remove such files, pass --before-attempt 'xargs -0 rm -rf < ${VARIABLE}'"

_Entry = tuple[str, int]  # A path and its inode, since a name may be used again.


@dataclass(frozen=True)
class _Leftover:
    entry: _Entry
    size: int


class Leftovers:
    """One for each launcher. With --local the nodes share it, so that a file is named once."""

    def __init__(self, options: RestartOptions) -> None:
        can_help = options.max_restarts > 0 and not options.before_attempt
        self._advice = _ADVICE if can_help else ""
        self._attempt = -1
        self._before: set[_Entry] | None = None
        self._appeared: set[_Entry] = set()  # while children ran, and not yet looked into
        self._found: set[_Entry] = set()  # after all attempts so far

    def begin(self, attempt: int) -> None:
        """Note what is there already. Call this just before the children start."""
        if attempt != self._attempt:
            self._attempt, self._before = attempt, _list_folder()

    def end(self, attempt: int) -> None:
        """Note what has appeared. Call this as soon as the children have gone."""
        if attempt == self._attempt and self._before is not None:
            self._appeared |= (_list_folder() or set()) - self._before

    async def log_new(self) -> None:
        """Log what has been left. Call this when no node of the job has any children.

        Until then, another node on this host may still be using a file that ours made.
        """
        appeared, self._appeared = self._appeared, set()
        if appeared and (new := await _abandoned(appeared & (_list_folder() or set()))):
            self._found.update(each.entry for each in new)
            paths = sorted(each.entry[0] for each in new)[:_MOST_LOGGED]
            logger.warning(_describe(new) + self._advice, extra={"leftovers": paths})

    async def paths(self) -> list[str]:
        """Those that were named, and that are still there and still unused."""
        if self._found:
            self._found &= _list_folder() or set()
        return sorted(each.entry[0] for each in await _abandoned(set(self._found)))


@contextmanager
def listed_in_a_file(paths: list[str]) -> Iterator[str]:
    """Yield the name of a file in which each path ends with a zero byte, as `xargs -0` wants."""
    if not paths or sys.platform != "linux":
        yield os.devnull
        return
    # It is in memory, because the disk may be read-only and /dev/shm is likely to be full.
    with open(os.memfd_create("leftovers"), "wb") as file:
        file.writelines(os.fsencode(path) + b"\0" for path in paths)
        file.flush()
        yield f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"


def _list_folder() -> set[_Entry] | None:
    """`None` if we cannot know all that is there. The folder is in memory, so this is quick."""
    try:
        with os.scandir(FOLDER) as entries:
            found = {(entry.path, entry.inode()) for entry in islice(entries, _MOST_FILES)}
    except OSError:
        return None
    return found if len(found) < _MOST_FILES else None


async def _abandoned(entries: set[_Entry]) -> list[_Leftover]:
    """Those of `entries` that are ours and unused, as far as we get in the time."""
    found: list[_Leftover] = []

    def search() -> None:
        for entry in entries:
            trio.from_thread.check_cancelled()
            with suppress(OSError):  # It has just gone, or we cannot tell whether it is in use.
                if (size := _size_if_abandoned(entry[0])) is not None:
                    found.append(_Leftover(entry, size))

    if entries:
        with trio.move_on_after(_SEARCH_SECONDS):
            await trio.to_thread.run_sync(search, abandon_on_cancel=True)
    return list(found)


def _size_if_abandoned(top: str) -> int | None:
    """The memory that a file or a whole folder takes, or `None` if any of it may be another's."""
    device, size, paths = os.stat(FOLDER).st_dev, 0, [top]
    for path in paths:
        info = os.lstat(path)
        if info.st_uid != os.geteuid() or info.st_dev != device or len(paths) > _MOST_FILES:
            return None
        if stat.S_ISDIR(info.st_mode):
            with os.scandir(path) as entries:
                paths += [entry.path for entry in islice(entries, _MOST_FILES)]
        elif not (stat.S_ISLNK(info.st_mode) or (stat.S_ISREG(info.st_mode) and _is_unused(path))):
            return None  # Of a socket or a pipe we cannot tell.
        size += info.st_blocks * 512
    return size


def _is_unused(path: str) -> bool:
    """Linux grants a write lease only on a file that nobody else has open or mapped.

    Unlike a search of /proc, that also sees the processes of other containers.
    """
    if sys.platform != "linux":
        return False
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # If somebody opens the file in this instant, we get a signal. Let it be a harmless one.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return False
    finally:
        os.close(fd)
    return True


def _describe(leftovers: Iterable[_Leftover]) -> str:
    largest = sorted(leftovers, key=lambda each: (-each.size, each.entry))
    names = ", ".join(
        f"{printable(os.path.basename(each.entry[0]))} ({_format_size(each.size)})"
        for each in largest[:_NAMED]
    )
    if len(largest) > _NAMED:
        names += f" and {len(largest) - _NAMED} more"
    total, room = sum(each.size for each in largest), os.statvfs(FOLDER)
    return (
        f"the last attempt seems to have left {_format_size(total)} in {FOLDER}, where "
        f"{_format_size(room.f_bavail * room.f_frsize)} is free: {names}"
    )


def _format_size(size: int) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
