"""Catch a node that reaches for the real world, where the mock clock would race ahead of it.

While a simulation is open, each way out is wrapped. Only code that runs in a node is refused.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from ._trio_internals import THREAD_STARTER

refuse_in_node: ContextVar[Callable[[str], NoReturn] | None] = ContextVar("refuse", default=None)

_PLACEMENT = ("TRIO_REPLICA_ADDR", "TRIO_REPLICA_RANK", "TRIO_REPLICA_NNODES")

# Each says what a call is about to do, or None if it is harmless.
_WAYS_OUT: list[tuple[object, str, Callable[..., str | None]]] = [
    (threading.Thread, "start", lambda *_: "started a thread"),
    (
        *THREAD_STARTER,
        lambda *_: "used a thread (as trio also does for files, name lookups and processes)",
    ),
    (subprocess.Popen, "__init__", lambda *_: "started a process"),
    (os, "system", lambda *_: "started a process"),
    (os, "fork", lambda *_: "started a process"),
    (socket.socket, "__init__", lambda *_: "opened a real socket"),
    (signal, "signal", lambda *_: None if _called_by_debugger() else "set a signal handler"),
    (os, "putenv", lambda *_: "changed os.environ, which all nodes share"),
    (
        type(os.environ),
        "__getitem__",
        lambda _, key: f"looked for {key} in os.environ" if key in _PLACEMENT else None,
    ),
]

_originals: list[tuple[object, str, object]] = []
_open_simulations = 0


def _called_by_debugger() -> bool:
    return bool(sys._getframe(3).f_globals.get("__name__") == "pdb")


def _guarded(original: Callable[..., Any], offence: Callable[..., str | None]) -> Any:
    @functools.wraps(original)
    def guard(*args: Any, **kwargs: Any) -> Any:
        if (refuse := refuse_in_node.get()) and (what := offence(*args)):
            refuse(what)
        return original(*args, **kwargs)

    return guard


@contextlib.contextmanager
def real_world_guarded() -> Iterator[None]:
    global _open_simulations
    if not _open_simulations:
        for owner, name, offence in _WAYS_OUT:
            if original := getattr(owner, name, None):
                _originals.append((owner, name, original))
                setattr(owner, name, _guarded(original, offence))
    _open_simulations += 1
    try:
        yield
    finally:
        _open_simulations -= 1
        while _originals and not _open_simulations:
            setattr(*_originals.pop())
