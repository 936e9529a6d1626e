"""Catch a node that reaches for the real world, where the mock clock would race ahead of it.

While a simulation is open, each way out is wrapped. Only code that runs in a node is refused.
Some things are not refused but replaced by the node's own: `os.environ`, its signal receivers,
its worker threads and its clocks.
"""

import _thread
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ._blocking import CLOCKS, SLEEP, thread_replacements
from ._resident import resident
from ._trio_internals import check_trio, signal_receiver

# Each says what a call is about to do, or None if it is harmless.
_WAYS_OUT: list[tuple[object, str, Callable[..., str | None]]] = [
    (threading.Thread, "start", lambda *_: "started a thread"),
    (_thread, "start_new_thread", lambda *_: "started a thread"),
    (subprocess.Popen, "__init__", lambda *_: "started a process"),
    (os, "system", lambda *_: "started a process"),
    (os, "fork", lambda *_: "started a process"),
    (socket.socket, "__init__", lambda *_: "opened a real socket"),
    (signal, "signal", lambda *_: None if _called_by_debugger() else "set a signal handler"),
    (os, "putenv", lambda *_: "changed os.environ"),
    (os, "unsetenv", lambda *_: "changed os.environ"),
    (os, "kill", lambda *_: "sent a real signal"),
    (os, "killpg", lambda *_: "sent a real signal"),
    (signal, "raise_signal", lambda *_: "sent a real signal"),
]

_originals: list[tuple[object, str, object]] = []
_open_simulations = 0


def _called_by_debugger() -> bool:
    return bool(sys._getframe(3).f_globals.get("__name__") == "pdb")


def _guarded(original: Callable[..., Any], offence: Callable[..., str | None]) -> Any:
    @functools.wraps(original)
    def guard(*args: Any, **kwargs: Any) -> Any:
        if (process := resident.get()) and (what := offence(*args)):
            process.refuse(what)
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


@contextlib.contextmanager
def real_world_guarded() -> Iterator[None]:
    global _open_simulations
    check_trio()
    if not _open_simulations:
        for owner, name, offence in _WAYS_OUT:
            _wrap(owner, name, _guarded, offence)
        for name in "__getitem__", "__iter__", "__len__":
            _wrap(type(os.environ), name, _reading_own_environ)
        _wrap(*signal_receiver(), _receiving_own_signals)
        for owner, name, wrapper in thread_replacements():
            _wrap(owner, name, wrapper)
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
