"""Which of a child's streams go where: the console, with or without a prefix, and which files."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import BinaryIO

from ..job import Job
from ..placement import Placement
from .console import Console
from .lines import MatchingLines
from .log_files import LogFiles
from .log_folder import rank_folder
from .relay import Relay
from .sink import Sink
from .tail import Tail


@dataclass
class ChildOutput:
    """What to start a child with, and the relays that read it."""

    stdout: BinaryIO | None = None  # `None` is our own, with nothing in between.
    stderr: BinaryIO | None = None
    environ: dict[str, str] = field(default_factory=dict)
    relays: list[Relay] = field(default_factory=list)  # The first reads standard error.
    error_file: Path | None = None  # for torch's `@record`, if it is this child's alone

    @property
    def last_error_output(self) -> float:
        return self.relays[0].last_read if self.relays else -math.inf

    @property
    def last_progress(self) -> float:
        return max((relay.last_read for relay in self.relays), default=-math.inf)

    @property
    def last_held_up(self) -> float:
        return max((relay.last_held_up for relay in self.relays), default=-math.inf)

    @property
    def error(self) -> str | None:
        return next((relay.error for relay in self.relays if relay.error), None)


@dataclass
class _Route:
    console: Sink | None
    prefix: bytes
    file: Sink | None
    matching: MatchingLines | None

    def relay(self, tail: Tail | None = None) -> Relay:
        return Relay(self.console, self.prefix, self.file, self.matching, tail)


class Router:
    """One node's output in one attempt."""

    def __init__(self, job: Job, console: Console) -> None:
        self._job = job
        self._console = console
        self._watches_progress = job.hang_timeout is not None
        self._files = LogFiles(console)
        self._filtered: dict[str, Sink | None] = {}
        self._relays: list[Relay] = []

    @property
    def log_folder(self) -> Path | None:
        return None if self._files.is_temporary else self._files.folder

    async def prepare(self, placement: Placement) -> None:
        job = self._job
        ranks = range(placement.first_rank, placement.first_rank + job.nproc)
        await self._files.make_folder(job.output.log_dir, placement, ranks)
        # On a network file system, appends from several hosts can overwrite each other.
        folder = Path(f"node_{placement.node_rank}" if placement.nnodes > 1 else "")
        for stream in "stdout", "stderr":
            if self._filters(stream) and job.output.log_dir != os.devnull:
                self._filtered[stream] = await self._files.open(folder / f"filtered_{stream}.log")

    async def connect(self, local_rank: int, rank: int, tail: Tail) -> ChildOutput:
        out = await self._route("stdout", self._console.stdout, local_rank, rank)
        err = await self._route("stderr", self._console.stderr, local_rank, rank)
        self._relays.append(relay := err.relay(tail))
        child = ChildOutput(stderr=relay.write_end, relays=[relay])
        if out == err and out.console and not _is_null(out.console):
            # As under `2>&1`. From two pipes, we could not tell which was written first.
            child.stdout = child.stderr
        elif out != _Route(self._console.stdout, b"", None, None) or self._watches_progress:
            self._relays.append(relay := out.relay())
            child.stdout = relay.write_end
            child.relays.append(relay)
        if (out.prefix or out.file) and "PYTHONUNBUFFERED" not in os.environ:
            child.environ["PYTHONUNBUFFERED"] = "1"  # Our pipe would make Python hold its output.
        if err.console and err.console.is_terminal:
            # With no /dev/tty, a pager waits for keys on standard error. None can come there.
            child.environ["PAGER"] = "cat"
        if not os.environ.get("TORCHELASTIC_ERROR_FILE"):  # Whoever set it will look there.
            folder = self._files.folder
            child.error_file = rank_folder(folder, rank) / "error.json" if folder else None
            child.environ["TORCHELASTIC_ERROR_FILE"] = str(child.error_file or "")
        return child

    async def _route(self, stream: str, console: Sink, local_rank: int, rank: int) -> _Route:
        settings = self._job.output
        teed = stream in settings.tee[local_rank]
        redirected = stream in settings.redirects[local_rank]
        wanted = settings.local_ranks_filter is None or local_rank in settings.local_ranks_filter

        # --log-dir keeps everything. The temporary folder gets only what is not shown.
        keeps_all = self._files.folder is not None and not self._files.is_temporary
        file = None
        if settings.log_dir != os.devnull and (keeps_all or redirected or (teed and not wanted)):
            file = await self._files.open_for_child(rank, stream)
        if not wanted or (redirected and file):
            return _Route(None, b"", file, None)

        prefix = self._prefix(local_rank, rank) if teed or settings.prefix_all else b""
        matching = None
        if (teed or self._job.local) and (filtered := self._filtered.get(stream)):
            matching = MatchingLines(filtered, prefix, self._filters(stream))
        return _Route(console, prefix, file, matching)

    def _prefix(self, local_rank: int, rank: int) -> bytes:
        template = Template(self._job.output.prefix_template or "[${rank}] ")
        names = {"role_name": self._job.role, "local_rank": local_rank, "rank": rank}
        return os.fsencode(template.safe_substitute(names))

    def _filters(self, stream: str) -> list[bytes]:
        settings = self._job.output
        if stream == "stdout":
            return list(map(os.fsencode, settings.duplicate_stdout_filters))
        return list(map(os.fsencode, settings.duplicate_stderr_filters))

    def close(self) -> None:
        """Pass on the last of the output. The console sees to it from there."""
        for relay in self._relays:
            relay.write_end.close()
            relay.catch_up()
            relay.stop_reading()
        for relay in self._relays:  # Every line has ended now, so none is cut.
            relay.show_all()
        self._files.close()


def _is_null(sink: Sink) -> bool:
    return os.path.samestat(os.fstat(sink.fd), os.stat(os.devnull))
