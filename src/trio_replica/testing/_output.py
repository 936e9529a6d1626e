"""Copy what the nodes log and print into their simulation's recorder, for the timeline.

No handler is added and no stream is replaced, since both would show: a handler turns off logging's
last resort, and pytest swaps the streams. Instead two methods are wrapped, and pass everything on.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from .._util.text import describe_exception
from ._network.kernel import Process, current_process
from ._patching import Wrapping

_in_handler = ContextVar("in_handler", default=False)  # What a handler writes is no print.


def wrappings() -> Iterator[Wrapping]:
    yield logging.Logger, "callHandlers", _recording_logs
    for stream in [sys.stdout] if sys.stderr is sys.stdout else [sys.stdout, sys.stderr]:
        # A stream may be None, or have no room for attributes. Its lines are then left out.
        if hasattr(stream, "__dict__"):
            yield stream, "write", _recording_prints


def _speaker() -> Process | None:
    process = current_process()
    return process if process and process.alive else None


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
        process.cluster.recorder.said("log", process.hostname, line)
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
            process.cluster.recorder.printed(process.hostname, text)
        return written

    return write_and_record
