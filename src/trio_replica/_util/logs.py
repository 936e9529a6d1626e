"""Writing a log line without being at the mercy of the application's logging setup."""

import contextlib
import logging
from collections.abc import Mapping

# Ends the line of a record that has the fact `last_of_burst`.
LAST_OF_BURST = " (more like this are not logged for a minute)"


def log(
    logger: logging.Logger,
    level: int,
    text: str,
    facts: Mapping[str, object] | None = None,
    *,
    error: BaseException | None = None,
) -> None:
    """Like `logger.log(level, text, extra=facts, exc_info=error)`, but it raises no `Exception`.

    `extra` raises `KeyError` when the application's record factory has set the same name, as
    many do with `rank`. Here the application's value stays. A filter or a handler that raises
    costs this line, and nothing more.
    """
    if not logger.isEnabledFor(level):
        return
    with contextlib.suppress(Exception):
        file, line, function, _ = logger.findCaller(stacklevel=2)
        exc_info = None if error is None else (type(error), error, error.__traceback__)
        record = logger.makeRecord(
            logger.name, level, file, line, "%s", (text,), exc_info, function
        )
        for name, value in (facts or {}).items():
            vars(record).setdefault(name, value)
        logger.handle(record)
