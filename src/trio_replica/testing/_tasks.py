"""Looking into the tasks of a simulation that is stuck."""

import os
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


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
