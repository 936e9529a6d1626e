"""Catch a node that reaches for the real world, where the mock clock would race ahead of it.

While a simulation is open, each way out is wrapped. Only code that runs in a node is refused.
Some things are not refused but replaced by the node's own: `os.environ`, its signal receivers,
its worker threads and its clocks.
"""

import _thread
import contextlib
import functools
import os
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ._blocking import CLOCKS, SLEEP, thread_replacements
from ._rebinding import ImportedNames
from ._resident import resident
from ._trio_internals import check_trio, signal_receiver

_DEBUGGERS = "pdb", "pytest_timeout"  # The second cancels its timer when the first starts.
_SELECT = select.select
_WAITED_FOR_DESCRIPTOR = "waited for a real file descriptor"

# What a node would have done by calling each. Names that this platform lacks are skipped.
_WAYS_OUT: list[tuple[str, object, list[str]]] = [
    ("started a thread", threading.Thread, ["start"]),
    ("started a thread", _thread, ["start_new_thread"]),
    ("started a process", subprocess.Popen, ["__init__"]),
    ("started a process", os, ["system", "fork", "forkpty", "posix_spawn", "posix_spawnp"]),
    ("started a process", sys.modules.get("_posixsubprocess"), ["fork_exec"]),  # multiprocessing
    ("waited for a real process", os, ["wait", "wait3", "wait4", "waitid", "waitpid"]),
    ("replaced the real process", os, ["execv", "execve"]),
    ("ended the real process", os, ["_exit", "abort"]),
    ("opened a real socket", socket.socket, ["__init__"]),
    (_WAITED_FOR_DESCRIPTOR, select, ["select", "poll"]),
    (_WAITED_FOR_DESCRIPTOR, selectors.DefaultSelector, ["select"]),
    ("changed os.environ", os, ["putenv", "unsetenv"]),
    ("set a signal handler", signal, ["signal"]),
    ("set a real timer", signal, ["alarm", "setitimer"]),
    ("sent a real signal", os, ["kill", "killpg"]),
    ("sent a real signal", signal, ["raise_signal", "pthread_kill"]),
    ("waited for a real signal", signal, ["pause", "sigwait", "sigwaitinfo", "sigtimedwait"]),
]

_originals: list[tuple[object, str, object]] = []
_imported_names = ImportedNames()
_open_simulations = 0


def _guarded(original: Callable[..., Any], offence: str) -> Any:
    @functools.wraps(original)
    def guard(*args: Any, **kwargs: Any) -> Any:
        if process := resident.get():
            by_debugger = sys._getframe(1).f_globals.get("__name__") in _DEBUGGERS
            cannot_wait = original is _SELECT and args[3:] == (0,)
            if not (by_debugger or cannot_wait):
                process.refuse(offence)
        return original(*args, **kwargs)

    return guard


def _reading_own_environ(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def read(environ: object, *args: Any) -> Any:
        if (process := resident.get()) and environ is os.environ:
            return getattr(process.environ, original.__name__)(*args)
        return original(environ, *args)

    return read


def _receiving_own_signals(original: Callable[..., Iterator[object]]) -> Any:
    def open_signal_receiver(*signals: int) -> Iterator[object]:
        if process := resident.get():
            with process.handlers.open_receiver(signals) as receiver:
                yield receiver
        else:
            yield from original(*signals)

    return open_signal_receiver


def _wrap(owner: object, name: str, wrapper: Callable[..., object], *args: object) -> None:
    if original := getattr(owner, name, None):
        _originals.append((owner, name, original))
        setattr(owner, name, wrapper(original, *args))


def _wrap_imported_names() -> None:
    """After `from os import kill`, a simulated pid would otherwise reach a real process."""
    wrappers = {id(original): getattr(owner, name) for owner, name, original in _originals}
    for module, name in _imported_names.find(wrappers.keys()):
        if wrapper := wrappers.get(id(original := vars(module).get(name))):
            _originals.append((module, name, original))
            setattr(module, name, wrapper)


@contextlib.contextmanager
def real_world_guarded() -> Iterator[None]:
    global _open_simulations
    check_trio()
    if not _open_simulations:
        for offence, owner, names in _WAYS_OUT:
            for name in names:
                _wrap(owner, name, _guarded, offence)
        for name in "__getitem__", "__iter__", "__len__":
            _wrap(type(os.environ), name, _reading_own_environ)
        _wrap(*signal_receiver(), _receiving_own_signals)
        for owner, name, wrapper in thread_replacements():
            _wrap(owner, name, wrapper)
        _wrap_imported_names()
        for function in SLEEP, *CLOCKS:
            function.replace()
    _open_simulations += 1
    try:
        yield
    finally:
        _open_simulations -= 1
        while _originals and not _open_simulations:
            setattr(*_originals.pop())
        if not _open_simulations:
            for function in SLEEP, *CLOCKS:
                function.restore()
