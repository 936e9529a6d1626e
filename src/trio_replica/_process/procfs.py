"""Finding a tree's processes in Linux's /proc, and signalling them with no risk to others.

The guardian imports this, so it uses only modules that are quick to load.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` would bring in `enum`.
import os
import sys

# The limit on file locks, which Linux has not enforced since 2.4. See `set_mark`.
_RLIMIT_LOCKS = 10


class Process:
    """One process, as it was when we looked. Raises `OSError` if there is none."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        if len(fields) < 20:
            raise ProcessLookupError(pid)
        self.pid = pid
        self.parent, self.group = int(fields[1]), int(fields[2])
        self.started = int(fields[19])
        # A process whose first thread has ended shows as a zombie while its other threads run.
        self.dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1

    def send_signal(self, number: int) -> None:
        """Signal this very process, and not one that has been given its pid since we looked."""
        try:
            handle = os.pidfd_open(self.pid)  # It keeps to one process, whatever gets the pid.
        except (AttributeError, OSError):  # Linux before 5.3 has none.
            handle = None
        try:
            if Process(self.pid).started != self.started:
                return
            if handle is None:
                os.kill(self.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
        except OSError:
            pass  # It has gone, or it belongs to another user.
        finally:
            if handle is not None:
                os.close(handle)


def is_usable() -> bool:
    """False outside Linux, and where /proc is missing or belongs to another pid namespace."""
    try:
        return sys.platform == "linux" and os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def all_processes() -> list[Process]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            found.append(Process(int(name)))
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
    return found


def own_children() -> list[int]:
    """The pids of the children of this process, which must have only one thread."""
    me = os.getpid()
    try:
        with open(f"/proc/{me}/task/{me}/children", "rb") as file:
            return list(map(int, file.read().split()))
    except FileNotFoundError:  # Not every kernel has that shortcut.
        return [process.pid for process in all_processes() if process.parent == me]


def descendants(pid: int) -> list[Process]:
    everyone = all_processes()
    return _with_descendants([each for each in everyone if each.pid == pid], everyone)[1:]


def _with_descendants(roots: list[Process], everyone: list[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in set(everyone) - set(roots):
        children.setdefault(process.parent, []).append(process)
    found = list(roots)
    for parent in found:
        # A pid may be reused while we read /proc. A true child is never older than its parent.
        found += [each for each in children.pop(parent.pid, []) if each.started >= parent.started]
    return found


def new_mark() -> int | None:
    """A number for `set_mark` that no other tree has, or `None` if marks cannot be used here."""
    import resource

    if resource.getrlimit(_RLIMIT_LOCKS)[1] != resource.RLIM_INFINITY:
        return None
    return 2**62 + int.from_bytes(os.urandom(7))


def set_mark(mark: int) -> None:
    """Label this process and all that it starts, so that they can be found without their parents.

    The label is a huge value for a resource limit that has no effect. Unlike a session or an
    environment variable, it survives `setsid`, `env -i` and a change of the process's title.
    """
    import resource

    resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))


def marked(mark: int) -> list[Process]:
    """The processes with that mark, and their descendants, which may have marks of their own."""
    everyone = all_processes()
    return _with_descendants([each for each in everyone if _mark_of(each) == mark], everyone)


def _mark_of(process: Process) -> int | None:
    import resource

    try:
        return resource.prlimit(process.pid, _RLIMIT_LOCKS)[0]
    except OSError:
        return None
