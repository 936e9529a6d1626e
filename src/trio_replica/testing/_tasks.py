"""Looking into the tasks of a simulation that is stuck."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

from trio.lowlevel import Task

_LIBRARIES = ("contextlib", "outcome", "pytest_trio", "trio", "trio_replica")


def family(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from family(child)


def waiting_at(task: Task) -> str | None:
    """The innermost line of the user's own code, and what it has called."""
    frames = list(task.iter_await_frames())
    for depth in reversed(range(len(frames))):
        frame, line = frames[depth]
        if not _is_library(frame):
            called = [inner.f_code.co_name for inner, _ in frames[depth + 1 :]]
            name = next((name for name in called if not name.startswith("_")), "a call")
            if called[:1] == ["__aexit__"]:
                name = "the end of an `async with`"
            file = os.path.basename(frame.f_code.co_filename)
            return f"{name} at {file}:{line} in {frame.f_code.co_name}"
    return None


def calling_line(frame: FrameType | None) -> str | None:
    """The same for code that is not async: `frame` is its innermost."""
    called = "a call"
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            file = os.path.basename(frame.f_code.co_filename)
            return f"{called} at {file}:{frame.f_lineno} in {frame.f_code.co_name}"
        if not frame.f_code.co_name.startswith("_"):
            called = frame.f_code.co_name
        frame = frame.f_back
    return None


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
