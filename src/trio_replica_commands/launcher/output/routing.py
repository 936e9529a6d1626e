"""Which of a child's streams go where: the console, with or without a prefix, and which files.

Standard error always passes through us, so that a failure can quote it. A child writes straight to
our standard output, unless that is prefixed, logged, hidden or watched for progress, or goes to the
same place as standard error. Two streams that go to one place and are treated alike share a pipe,
which keeps their order.
"""

import math
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import BinaryIO

from ..command import DEFAULT_ROLE
from ..placement import Placement
from . import OutputOptions
from .console import Console, Sink
from .lines import MatchingLines, Tail
from .log_files import LogFiles, rank_folder
from .relay import Relay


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

    def __init__(
        self, options: OutputOptions, console: Console, *, local: bool, watches_progress: bool
    ) -> None:
        self._options = options
        self._console = console
        self._local = local
        self._watches_progress = watches_progress
        self._files = LogFiles(console)
        self._filtered: dict[str, Sink | None] = {}
        self._relays: list[Relay] = []
        self._role = ""

    @property
    def log_folder(self) -> Path | None:
        return self._files.lasting_folder

    async def prepare(self, placement: Placement) -> None:
        options, self._role = self._options, placement.command.role
        if options.log_dir == os.devnull:
            return
        if options.log_dir:
            await self._files.make_folder(options.log_dir, placement)
        local_ranks = range(placement.command.nproc)
        if any(self._is_hidden(stream, n) for stream in ("stdout", "stderr") for n in local_ranks):
            self._files.make_sure_of_a_folder()  # Then every child's error file goes there too.
        # On a network file system, appends from several hosts can overwrite each other.
        folder = Path(f"node_{placement.node_rank}" if placement.nnodes > 1 else "")
        for stream in "stdout", "stderr":
            if options.filters(stream):
                self._filtered[stream] = await self._files.open(folder / f"filtered_{stream}.log")

    async def connect(
        self, local_rank: int, rank: int, tail: Tail, scratch: Path | None
    ) -> ChildOutput:
        out = await self._route("stdout", self._console.stdout, local_rank, rank)
        err = await self._route("stderr", self._console.stderr, local_rank, rank)
        child = ChildOutput(relays=[err.relay(tail)])
        self._relays += child.relays
        child.stderr = child.relays[0].write_end
        if out == err and out.console and not _is_null(out.console):
            # As under `2>&1`. From two pipes, we could not tell which was written first.
            child.stdout = child.stderr
        elif out != _Route(self._console.stdout, b"", None, None) or self._watches_progress:
            relay = out.relay()
            self._relays.append(relay)
            child.relays.append(relay)
            child.stdout = relay.write_end
        child.environ = self.buffering(local_rank)
        if err.console and err.console.is_terminal:
            # With no /dev/tty, a pager waits for keys on standard error. None can come there.
            child.environ["PAGER"] = "cat"
        if not os.environ.get("TORCHELASTIC_ERROR_FILE"):  # Whoever set it will look there.
            child.error_file = self._error_file(rank, scratch)
            child.environ["TORCHELASTIC_ERROR_FILE"] = str(child.error_file or "")
        return child

    def buffering(self, local_rank: int) -> dict[str, str]:
        """Our pipe would make Python hold its output back. This is known before any assembly."""
        options = self._options
        is_chosen = "stdout" in options.tee.of(local_rank) + options.redirects.of(local_rank)
        is_relayed = is_chosen or self._prefixes_all or options.keeps_logs
        if self._watches_progress or (is_relayed and "PYTHONUNBUFFERED" not in os.environ):
            return {"PYTHONUNBUFFERED": "1"}
        return {}

    @property
    def _prefixes_all(self) -> bool:
        """Both streams of every child then get a prefix, whichever are teed."""
        return self._local or self._options.tee.for_all != "0"

    def _error_file(self, rank: int, scratch: Path | None) -> Path | None:
        if self._options.log_dir == os.devnull:
            return None
        if self.log_folder:
            return rank_folder(self.log_folder, rank) / "error.json"
        temporary = self._files.folder or scratch
        if temporary is None:
            return None
        with suppress(OSError):
            rank_folder(temporary, rank).mkdir(exist_ok=True)
        return rank_folder(temporary, rank) / "error.json"

    def _is_hidden(self, stream: str, local_rank: int) -> bool:
        """Whether the user has asked for a stream that the console is not to show."""
        options = self._options
        is_filtered_out = stream in options.tee.of(local_rank) and not options.is_shown(local_rank)
        return is_filtered_out or options.is_redirected(stream, local_rank)

    async def _route(self, stream: str, console: Sink, local_rank: int, rank: int) -> _Route:
        options = self._options
        teed = stream in options.tee.of(local_rank)
        redirected = options.is_redirected(stream, local_rank)
        shown = options.is_shown(local_rank)

        # --log-dir keeps everything. A temporary folder gets only what is not shown.
        file = None
        is_kept = self.log_folder or self._is_hidden(stream, local_rank)
        if is_kept and options.log_dir != os.devnull:
            file = await self._files.open(rank_folder(Path(), rank) / f"{stream}.log")
        if not shown or (redirected and file):
            return _Route(None, b"", file, None)

        prefix = self._prefix(local_rank, rank) if teed or self._prefixes_all else b""
        matching, filtered = None, self._filtered.get(stream)
        if filtered and (teed or self._local):
            matching = MatchingLines(filtered, prefix, options.filters(stream))
        return _Route(console, prefix, file, matching)

    def _prefix(self, local_rank: int, rank: int) -> bytes:
        template = self._options.log_line_prefix_template or self._default_template()
        names = {
            "role_name": self._role,
            "local_rank": local_rank,
            "rank": rank,
            "hostname": socket.gethostname(),
        }
        return os.fsencode(Template(template).safe_substitute(names))

    def _default_template(self) -> str:
        if self._role == DEFAULT_ROLE:
            return "[${rank}] "
        # A role is chosen for how it looks in torchrun's prefix: `--role "$(hostname):"` is meant
        # to give `[node0:3]:`. The nodes of --local share a role, so only RANK tells them apart.
        if self._local:
            return "[${role_name}${rank}]:"
        return "[${role_name}${local_rank}]:"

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
