"""The files of one node in one attempt: under `--log-dir`, or else in a temporary folder.

    DIR/NAME_TIME/attempt_0/rank_3/stdout.log    a folder for each run, which all its nodes share

Nodes may share DIR and make all of this at the same moment, so each step can be done twice.
"""

import errno
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import trio

from ..placement import Placement
from .console import Console, Sink

logger = logging.getLogger("trio_replica.run")

T = TypeVar("T")

_OPEN_SECONDS = 10  # A mount that hangs must not keep the job from starting.


def attempt_folder(log_dir: str, placement: Placement) -> Path:
    name = re.sub(r"[^\w-]", "_", placement.name, flags=re.ASCII)[:64].lstrip("-") or "run"
    seconds, microseconds = divmod(placement.run_started, 1_000_000)
    started = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{microseconds:06}"
    return Path(log_dir, f"{name}_{started}", f"attempt_{placement.attempt}").absolute()


def rank_folder(attempt: Path, rank: int) -> Path:
    return attempt / f"rank_{rank}"


class LogFiles:
    """A file that cannot be opened is reported, and the job goes on without it."""

    def __init__(self, console: Console) -> None:
        self.lasting_folder: Path | None = None  # This attempt's, under --log-dir.
        self._temporary_folder: Path | None = None  # It is made only if some file needs it.
        self._console = console
        self._sinks: list[Sink] = []

    @property
    def folder(self) -> Path | None:
        return self.lasting_folder or self._temporary_folder

    async def make_folder(self, log_dir: str, placement: Placement) -> None:
        def make() -> Path:
            for rank in placement.ranks_by_node[placement.node_rank]:
                rank_folder(folder, rank).mkdir(parents=True, exist_ok=True)
            return folder

        folder = attempt_folder(log_dir, placement)
        self.lasting_folder = await self._try_to_write(folder, make)

    async def open(self, name: Path) -> Sink | None:
        def open_file() -> int:
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

        folder = self.make_sure_of_a_folder()
        if folder is None:
            logger.warning(f"there is no folder to write {name} in; give --log-dir")
            return None
        path = folder / name
        fd = await self._try_to_write(path, open_file)
        if fd is None:
            return None
        self._sinks.append(self._console.add_file(fd, str(path)))
        return self._sinks[-1]

    def make_sure_of_a_folder(self) -> Path | None:
        """A temporary one stays when we exit, since it has output that is nowhere else."""
        if self.folder is not None:
            return self.folder
        with suppress(OSError):  # A container may have nowhere to write.
            folder = Path(tempfile.mkdtemp(prefix="trio-replica-logs-")).absolute()
            text = f"log files are in {folder}; --log-dir chooses the place"
            logger.info(text, extra={"log_dir": str(folder)})
            self._temporary_folder = folder
        return self._temporary_folder

    async def _try_to_write(self, path: Path, action: Callable[[], T]) -> T | None:
        try:
            with trio.fail_after(_OPEN_SECONDS):
                return await trio.to_thread.run_sync(action, abandon_on_cancel=True)
        except trio.TooSlowError:
            logger.warning(f"cannot write {path}: no answer in {_OPEN_SECONDS} s")
        except OSError as error:
            text = f"cannot write {path}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._console.report_loss(text)
            else:
                logger.warning(text)
        return None

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
