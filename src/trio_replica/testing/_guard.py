"""Keeping a node from the real world, where the mock clock would race ahead of it.

Python announces most ways out as audit events, however the function was reached. The rest have
stand-ins. Some things are not refused but replaced by the node's own: `os.environ`, its signal
receivers, and the times of the files that it writes.
"""

import _posixsubprocess
import _thread
import functools
import os
import select
import selectors
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from time import time as _real_time
from types import ModuleType
from typing import Any

from ._errors import Unwind
from ._patching import StandIn, Wrapping, on_nodes
from ._runner import _Runner, resident
from ._trio_internals import signal_receiver

_DEBUGGERS = "pdb", "pytest_timeout"  # The second cancels its timer when the first starts.
_WAITED_FOR_DESCRIPTOR = "waited for a real file descriptor"

# What a node would have done by causing each audit event.
_OFFENCES = {
    "_thread.start_joinable_thread": "started a thread",  # from Python 3.13
    "subprocess.Popen": "started a process",
    "os.system": "started a process",
    "os.posix_spawn": "started a process",
    "os.fork": "started a process",
    "os.forkpty": "started a process",
    "os.exec": "replaced the real process",
    "socket.__new__": "opened a real socket",
    "os.putenv": "changed os.environ",
    "os.unsetenv": "changed os.environ",
    "os.kill": "sent a real signal",
    "os.killpg": "sent a real signal",
    "signal.pthread_kill": "sent a real signal",
}

# The same for the functions that cause none. Names that this platform lacks are skipped.
_WAYS_OUT: list[tuple[str, ModuleType, list[str]]] = [
    ("started a thread", _thread, ["start_new_thread"]),
    ("started a process", _posixsubprocess, ["fork_exec"]),  # as multiprocessing does
    ("waited for a real process", os, ["wait", "wait3", "wait4", "waitid", "waitpid"]),
    ("ended the real process", os, ["_exit", "abort"]),
    (_WAITED_FOR_DESCRIPTOR, select, ["poll"]),
    ("set a signal handler", signal, ["signal"]),
    ("set a real timer", signal, ["alarm", "setitimer"]),
    ("sent a real signal", signal, ["raise_signal"]),
    ("waited for a real signal", signal, ["pause", "sigwait", "sigwaitinfo", "sigtimedwait"]),
]

_FILE_CHANGES = (
    *("open", "os.rename", "os.remove", "os.truncate", "os.utime"),
    *("os.mkdir", "os.rmdir", "os.link", "os.symlink"),
)
_AUDITED = frozenset([*_OFFENCES, *_FILE_CHANGES])
_CLOCK_TICK = 0.01
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@functools.cache
def audit_nodes() -> None:
    """An audit hook cannot be taken out, so this one stays. It does nothing outside a node."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _AUDITED or (process := resident.get()) is None:
        return
    if event in _OFFENCES:
        process._refuse(_OFFENCES[event])
    if event == "open" and not args[2] & _WRITING:
        return
    if process._died:
        raise Unwind
    _note_file_time(process, event, args)


def _refusing(offence: str) -> Callable[..., object]:
    def refuse(process: _Runner, *args: object, **kwargs: object) -> object:
        if sys._getframe(2).f_globals.get("__name__") not in _DEBUGGERS:
            process._refuse(offence)
        return NotImplemented

    return refuse


def _select(process: _Runner, *args: object) -> object:
    if args[3:] != (0,):
        process._refuse(_WAITED_FOR_DESCRIPTOR)
    return NotImplemented


def _use_selector(process: _Runner, selector: object, timeout: float | None = None) -> None:
    process._refuse(_WAITED_FOR_DESCRIPTOR)


# The real kernel gives a file the real time, by which it would seem older than it is. So we note
# the virtual time at which a node opens or touches it, and show that when a node looks.


def _note_file_time(process: _Runner, event: str, args: tuple[Any, ...]) -> None:
    noted = process._cluster.write_times
    if isinstance(args[0], int):  # a file descriptor
        return
    if event == "os.rename":
        old, new = _path(args[0]), _path(args[1])
        for path in [path for path in noted if f"{path}/".startswith(f"{old}/")]:
            noted[new + path.removeprefix(old)] = noted.pop(path)
    elif event in ("open", "os.mkdir") or (event == "os.utime" and args[1:3] == (None, None)):
        noted[_path(args[0])] = process._cluster.wall_time()


def _stat(real: Any, process: _Runner, path: Any, **options: object) -> object:
    status, cluster = real(path, **options), process._cluster
    # The kernel's clock lags a little. A time outside these bounds is old, or was set on purpose.
    if not cluster.opened_at - _CLOCK_TICK <= status.st_mtime <= _real_time():
        return status
    version = status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size
    if not isinstance(path, int) and _path(path) in cluster.write_times:
        cluster.file_times[version] = cluster.write_times.pop(_path(path))
    elif status.st_mtime < cluster.opened_at and version not in cluster.file_times:
        return status
    written = cluster.file_times.setdefault(version, cluster.wall_time())  # We saw no `open`.
    kind, (fields, extra) = status.__reduce__()
    extra |= {"st_mtime": written, "st_mtime_ns": round(written * 1e9)}
    return kind((*fields[: stat.ST_MTIME], int(written), *fields[stat.ST_MTIME + 1 :]), extra)


def _path(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _reading_own_environ(original: Callable[..., Any]) -> object:
    def read(environ: object, *args: Any) -> Any:
        if (process := resident.get()) and environ is os.environ:
            return getattr(process._environ, original.__name__)(*args)
        return original(environ, *args)

    return read


def _open_signal_receiver(process: _Runner, *signals: int) -> Iterator[object]:
    return process._handlers.receive(signals)


STAND_INS = [
    StandIn(select, "select", _select),
    *(
        StandIn(os, name, functools.partial(_stat, getattr(os, name)))
        for name in ("stat", "lstat", "fstat")
    ),
    *(
        StandIn(module, name, _refusing(offence))
        for offence, module, names in _WAYS_OUT
        for name in names
        if hasattr(module, name)
    ),
]


def wrappings() -> Iterator[Wrapping]:
    yield selectors.DefaultSelector, "select", on_nodes(_use_selector)
    yield *signal_receiver(), on_nodes(_open_signal_receiver)
    for name in "__getitem__", "__iter__", "__len__":
        yield type(os.environ), name, _reading_own_environ
