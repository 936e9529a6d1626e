"""The files of one node in one attempt: under `--log-dir`, or else in a temporary folder."""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import trio

from ..placement import Placement
from . import log_folder
from .console import Console
from .sink import Sink

logger = logging.getLogger("trio_replica.run")

T = TypeVar("T")

_OPEN_SECONDS = 10  # A mount that hangs must not keep the job from starting.


class LogFiles:
    """A file that cannot be opened is reported, and the job goes on without it."""

    def __init__(self, console: Console) -> None:
        self.folder: Path | None = None
        self.is_temporary = False
        self._console = console
        self._sinks: list[Sink] = []

    async def make_folder(self, log_dir: str | None, placement: Placement, ranks: range) -> None:
        def make_lasting() -> Path:
            log_folder.make_rank_folders(folder, ranks)
            return folder

        def make_temporary() -> Path:
            folder = Path(tempfile.mkdtemp(prefix="trio-replica-")).absolute()
            log_folder.make_rank_folders(folder, ranks)
            return folder

        if log_dir == os.devnull:
            return
        if log_dir:
            folder = log_folder.attempt_folder(log_dir, placement)
            self.folder = await self._try_to_write(folder, make_lasting)
        if self.folder is None:
            # Not in a thread, so that a cancellation cannot leave the folder behind. A container
            # may have nowhere to write. `open` says so, if it matters.
            with suppress(OSError):
                self.folder, self.is_temporary = make_temporary(), True

    async def open_for_child(self, rank: int, stream: str) -> Sink | None:
        return await self.open(log_folder.rank_folder(Path(), rank) / f"{stream}.log")

    async def open(self, name: Path) -> Sink | None:
        if self.folder is None:
            logger.warning(f"there is no folder to write {name} in; give --log-dir")
            return None
        path = self.folder / name
        fd = await self._try_to_write(path, lambda: log_folder.open_log(path))
        if fd is None:
            return None
        if self.is_temporary and not self._sinks:
            text = f"log files are in {self.folder}; --log-dir chooses the place"
            logger.info(text, extra={"log_dir": str(self.folder)})
        sink = self._console.add_file(fd, str(path))
        self._sinks.append(sink)
        return sink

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
        if self.folder and self.is_temporary and not self._sinks:
            shutil.rmtree(self.folder, ignore_errors=True)
