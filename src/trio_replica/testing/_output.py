"""Copy what the nodes log and print into their simulation's recorder, for the timeline.

No handler is added and no stream is replaced, since both would show: a handler turns off logging's
last resort, and pytest swaps the streams. Instead two methods are wrapped, and pass everything on.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any

from .._net.seam import simulated_network
from .._util.text import describe_exception
from ._kernel.process import Process
from ._threads import local

_in_handler = ContextVar("in_handler", default=False)  # What a handler writes is no print.
_restorers = contextlib.ExitStack()
_open_simulations = 0


@contextlib.contextmanager
def output_recorded() -> Iterator[None]:
    global _open_simulations
    if not _open_simulations:
        _wrap(logging.Logger, "callHandlers", _recording_logs)
        _wrap(sys.stdout, "write", _recording_prints)
        if sys.stderr is not sys.stdout:
            _wrap(sys.stderr, "write", _recording_prints)
    _open_simulations += 1
    try:
        yield
    finally:
        _open_simulations -= 1
        if not _open_simulations:
            _restorers.close()


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], object]) -> None:
    # A stream may be None, or have no room for attributes. Its lines are then left out.
    with contextlib.suppress(AttributeError, TypeError):
        own = vars(owner).get(name)
        setattr(owner, name, wrapper(getattr(owner, name)))
        if own is None:
            _restorers.callback(delattr, owner, name)
        else:
            _restorers.callback(setattr, owner, name, own)


def when_reached(process: Process, record: Callable[..., None], *args: object) -> None:
    """A task runs ahead of its `time.sleep`, so what it says next belongs to the sleep's end."""
    if local.worker:
        record(*args)
    else:
        context = copy_context()  # It tells the recorder whose words these are.
        process.debt.then(lambda: context.run(record, *args))


def _speaker() -> Process | None:
    process = simulated_network.get()
    return process if isinstance(process, Process) and process.alive else None


def _recording_logs(call_handlers: Callable[..., None]) -> Callable[..., None]:
    def record_and_handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if (process := _speaker()) is None:
            return call_handlers(logger, record)
        try:
            text = record.getMessage()
        except Exception:  # The handlers will complain of it.
            text = f"(a log record that cannot be formatted, from line {record.lineno})"
        if record.exc_info and record.exc_info[1] is not None:
            text += f" ({describe_exception(record.exc_info[1])})"
        line = f"{record.levelname} {text}"
        when_reached(process, process.cluster.recorder.said, "log", process.hostname, line)
        token = _in_handler.set(True)
        try:
            call_handlers(logger, record)
        finally:
            _in_handler.reset(token)

    return record_and_handle


def _recording_prints(write: Callable[[str], int]) -> Callable[[str], int]:
    def write_and_record(text: str) -> int:
        written = write(text)
        if (process := _speaker()) and not _in_handler.get() and isinstance(text, str):
            when_reached(process, process.cluster.recorder.printed, process.hostname, text)
        return written

    return write_and_record
