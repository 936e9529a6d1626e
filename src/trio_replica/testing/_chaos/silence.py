"""Keeping a rerun from repeating what the first run has printed, logged and warned of."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Log handlers that are added inside the block, as `caplog`'s is, work as usual."""

    def nothing(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w"))
        for stream, number in (sys.stdout, 1), (sys.stderr, 2):
            stream.flush()
            saved = os.dup(number)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, number)
            stack.callback(stream.flush)
            os.dup2(nowhere.fileno(), number)
        stack.enter_context(contextlib.redirect_stdout(nowhere))
        stack.enter_context(contextlib.redirect_stderr(nowhere))
        for handler in logging.root.handlers:
            handler.addFilter(nothing)
            stack.callback(handler.removeFilter, nothing)
        stack.enter_context(warnings.catch_warnings(record=True))
        yield
