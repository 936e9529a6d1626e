"""Asking a child's Python processes for their stacks. `hook/sitecustomize.py` is the other side."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path

import trio

from ..diagnosis.facts import Frames, Stack
from .dumps import parse_threads, shorten
from .processes import find_hooked

_HOOK = Path(__file__).with_name("hook")


class StackReader:
    """One for each node and attempt. `folder` is private and empty, or None to do nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def environ(self, rank: int, environ: Mapping[str, str]) -> dict[str, str]:
        """What to add to `environ`, the child's environment."""
        if self._folder is None:
            return {}
        file = self._folder / str(rank)
        file.touch(0o600)
        theirs = environ.get("PYTHONPATH")
        return {
            "PYTHONPATH": f"{_HOOK}{os.pathsep}{theirs}" if theirs else str(_HOOK),
            "TRIO_REPLICA_STACKS_FILE": str(file),
            "TRIO_REPLICA_STACKS_ALONE": "" if theirs else "1",
        }

    async def read(self, rank: int, pid: int) -> tuple[Stack, str]:
        if self._folder is None:
            return Stack(problem="stacks are turned off"), ""
        file = self._folder / str(rank)
        pids = find_hooked(file)
        if not pids:
            return Stack(problem="no Python process"), ""
        start = file.stat().st_size
        os.kill(pid if pid in pids else min(pids), signal.SIGURG)
        await trio.sleep(0.3)
        dump = file.read_bytes()[start:][:250_000].decode("ascii", "replace")
        if threads := parse_threads(dump):
            return Stack(shorten(threads[0], 4000)), dump
        return Stack(problem="no answer"), ""

    def read_crash(self, rank: int) -> tuple[Frames, str]:
        if self._folder is None:
            return (), ""
        text = (self._folder / str(rank)).read_text("ascii", "replace")
        _, heading, rest = text.rpartition("Fatal Python error: ")
        threads = parse_threads(rest) if heading else []
        return (shorten(threads[-1], 4000), heading + rest) if threads else ((), "")
