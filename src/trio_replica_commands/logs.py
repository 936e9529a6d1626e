"""How commands log: a line per record, as text or as JSON."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from trio_replica import printable

from .options import flag, one_of


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    log_format: str = flag(
        "text",
        one_of("text", "json"),
        "text|json",
        "Write our own log lines as plain text, or as one JSON object each.",
    )


_NOT_FACTS = {*vars(logging.makeLogRecord({})), "message", "asctime", "multiline"}


class TextFormatter(logging.Formatter):
    """`12:00:00 trio-replica: message`, then the record's quoted `lines` and its `details`.

    A line break in a message is escaped, since a peer may have written it. A record sets
    `multiline` to say that its line breaks are our own. That is so for a `ReplicaError`, which
    escapes what peers wrote and puts each of its notes on an indented line.
    """

    def __init__(self, *, with_dates: bool = False) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S %z" if with_dates else "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        clock = self.formatTime(record, self.datefmt)
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        text = f"{clock} trio-replica: {level}{record.getMessage()}"
        lines = text.split("\n") if getattr(record, "multiline", False) else [text]
        lines += [f"    | {line}" for line in getattr(record, "lines", ())]
        lines += [f"  {line}" for line in getattr(record, "details", ())]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        return "\n".join(map(printable, lines))


class JsonFormatter(logging.Formatter):
    """`time`, `level` and `message`, and the record's facts."""

    def format(self, record: logging.LogRecord) -> str:
        import json  # Unlike msgspec, it can write pure ASCII, which no terminal misreads.

        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        entry = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        facts = {key: fact for key, fact in vars(record).items() if key not in _NOT_FACTS}
        if record.exc_info:
            facts["traceback"] = self.formatException(record.exc_info)
        plain = msgspec.to_builtins(facts, enc_hook=str, str_keys=True)
        try:
            return json.dumps(entry | plain, allow_nan=False)
        except ValueError:
            # JSON has no infinity, which a timeout may be.
            return json.dumps(json.loads(json.dumps(entry | plain), parse_constant=str))


def make_formatter(log_format: str, *, with_dates: bool = False) -> logging.Formatter:
    return JsonFormatter() if log_format == "json" else TextFormatter(with_dates=with_dates)


class _LineHandler(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(f"{self.format(record)}\n")
        except Exception:
            self.handleError(record)


def configure_logging(
    log_format: str = "text", write: Callable[[str], object] | None = None
) -> logging.Handler:
    """Send the logger `trio_replica` and its children to `write`, by default standard error."""
    # A site's own hook may give every record a `host` or a `rank`, and `extra` would then raise.
    logging.setLogRecordFactory(logging.LogRecord)
    handler = logging.StreamHandler(sys.stderr) if write is None else _LineHandler(write)
    handler.setFormatter(make_formatter(log_format))
    logger = logging.getLogger("trio_replica")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return handler
