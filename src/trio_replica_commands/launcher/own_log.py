"""The launcher's own log, kept under `--log-dir` beside the children's.

The run's folder is known only once the nodes have met, so the lines are held until then. A launcher
that never has a seat, such as a spare, leaves its log in `--log-dir` itself as it exits.
"""

import logging
import os
import re
import socket
from collections import deque
from pathlib import Path

from ..logs import make_formatter
from ..plumbing import try_to_write
from .output.console import Console, Sink

logger = logging.getLogger("trio_replica.run")

_MOST_HELD = 10_000  # records


class OwnLog:
    def __init__(self, console: Console, log_format: str) -> None:
        self._console = console
        self._formatter = make_formatter(log_format, with_dates=True)
        self._held: deque[bytes] = deque(maxlen=_MOST_HELD)
        self._sink: Sink | None = None
        self._has_a_place = False

    def keep(self, record: logging.LogRecord) -> bool:
        """This is the last filter of the console's handler, so it sees what the console shows."""
        data = f"{self._formatter.format(record)}\n".encode(errors="backslashreplace")
        if self._sink:
            self._sink.write_own(data)
        else:
            self._held.append(data)
        return True

    async def open_in(self, folder: Path) -> None:
        """Only the first call counts."""
        if self._has_a_place:
            return
        self._has_a_place = True
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        path, descriptors = folder / f"launcher_{host}_{os.getpid()}.log", []

        def open_file() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            descriptors.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))

        cause = await try_to_write(open_file)
        if cause is not None:
            logger.warning(f"cannot write {path}: {cause}")
            return
        self._sink = self._console.add_file(descriptors[0], str(path))
        self._sink.write_own(b"".join(self._held))
        self._held.clear()
