"""Asking a child's Python processes for their stacks. `../hook/` is the other side.

`faulthandler` can dump stacks from inside a signal handler, with no need for the GIL. But then it
reads frames that the interpreter may be halfway through changing, and a busy process can crash of
that. So we ask in up to three steps, the gentlest first:

1. A handler written in Python dumps every thread. It has the GIL, so nothing changes meanwhile.
2. If that does not run, the main thread is waiting in C, and its frames are at rest. `faulthandler`
   dumps that thread alone.
3. Other threads may be busy all the same. So only if the attempt has failed anyway does
   `faulthandler` dump them too.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

import trio

from ..diagnosis.facts import Frames, Stack
from ..diagnosis.machine import family_of, has_a_handler, is_stopped
from .dumps import parse_crash, parse_threads, shorten
from .groups import STOPPED
from .places import choose_thread, waits_for_a_process
from .promises import find_hooked

NO_HOOK = "no Python process that has our hook"

_END = "End\n"  # Only the first step can say that it has finished.

_READ_SECONDS = 2  # for all the processes of one child
_PYTHON_SECONDS = 0.25  # for the first step, before the second is taken
_QUIET_SECONDS = 0.1  # A dump that has stopped growing for this long is complete.
_POLL_SECONDS = 0.01
_MOST_PROCESSES = 16
_DUMP_BYTES = 256 * 1024  # for each process


class StackReader:
    """One for each node and attempt. `folder` is private, or None to do nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def environ(self, rank: int) -> dict[str, str]:
        """What a child needs in its environment, besides the hook."""
        if self._folder is None:
            return {}
        file = self._folder / str(rank)
        with suppress(OSError):  # The hook then does nothing.
            file.touch(0o600)
        return {"TRIO_REPLICA_STACKS_FILE": str(file)}

    async def read(self, rank: int, pid: int, *, has_failed: bool) -> tuple[Stack, str]:
        """Where the child is, and all that its processes said. One call for a RANK at a time.

        Once the attempt `has_failed`, we also ask helpers such as data loaders, and take step 3.
        """
        if self._folder is None:
            return Stack(problem="stacks are turned off"), ""
        asker = _Asker(self._folder / str(rank))
        try:
            with trio.move_on_after(_READ_SECONDS):
                await asker.ask_family(pid, has_failed)
        except OSError as error:
            asker.problem = f"its stacks cannot be read: {error.strerror}"
        frames = shorten(asker.frames)
        dump = "\n".join(f"Process {pid}\n{text}" for pid, text in asker.dumps.items() if text)
        return Stack(frames, "" if frames else asker.problem), dump

    def read_crash(self, rank: int, stderr: list[str]) -> tuple[Frames, str]:
        """Where a fatal signal struck. A script may have sent that report to `stderr` instead."""
        text = "\n".join(stderr)
        if self._folder is not None:
            with suppress(OSError):
                text += "\n" + _read_end(self._folder / str(rank))
        return parse_crash(text)


class _Asker:
    """One round of questions to one child. It keeps what it has if its time runs out."""

    def __init__(self, file: Path) -> None:
        self.frames: Frames = ()
        self.problem = "no answer"
        self.dumps: dict[int, str] = {}
        self._file = file

    async def ask_family(self, child: int, has_failed: bool) -> None:
        hooked = find_hooked(self._file)
        pids = [pid for pid in family_of(child) if pid in hooked][:_MOST_PROCESSES]
        if not pids:
            self.problem = STOPPED if is_stopped(child) else NO_HOOK
        elif has_failed:
            self._file.with_suffix(".hold").touch()

        # The outermost Python is the one that matters, unless it only waits for another.
        is_settled = False
        for pid in pids:
            if not is_stopped(pid):
                await self._ask(pid, has_failed, may_be_the_one=not is_settled)
            elif not is_settled:
                self.frames, self.problem = (), STOPPED
            is_settled = is_settled or not waits_for_a_process(self.frames)
            if is_settled and not has_failed:
                return

    async def _ask(self, pid: int, has_failed: bool, *, may_be_the_one: bool) -> None:
        def keep(dump: str) -> None:
            if threads := parse_threads(dump):
                self.dumps[pid] = dump
                self.frames = choose_thread(threads) if may_be_the_one else self.frames

        os.truncate(self._file, 0)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGURG)
            with trio.move_on_after(_PYTHON_SECONDS):
                await self._wait_for_text()
            if sys.platform == "linux" and not self._file.stat().st_size:
                _send_if_handled(pid, signal.SIGRTMAX - 5)
            keep(dump := await self._wait_for_dump(pid))

            if sys.platform == "linux" and has_failed and _END not in dump:
                resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
                os.truncate(self._file, 0)
                _send_if_handled(pid, signal.SIGRTMAX - 6)
                # The main thread comes last, so a dump that a crash cut short lacks it.
                if "Fatal Python error" not in (dump := await self._wait_for_dump(pid)):
                    keep(dump)

    async def _wait_for_text(self) -> None:
        while not self._file.stat().st_size:  # noqa: ASYNC110 (a file gives no event)
            await trio.sleep(_POLL_SECONDS)

    async def _wait_for_dump(self, pid: int) -> str:
        text, changed = "", trio.current_time()
        while not text.endswith(_END):
            await trio.sleep(_POLL_SECONDS)
            if (latest := _read_end(self._file)) != text:
                text, changed = latest, trio.current_time()
            elif not text and pid not in find_hooked(self._file):
                break  # It has exited.
            elif text and trio.current_time() - changed > _QUIET_SECONDS:
                break
        return text


def _send_if_handled(pid: int, number: int) -> None:
    """These signals kill a process that has no handler, as one that is exiting no longer has."""
    if has_a_handler(pid, number):
        os.kill(pid, number)


def _read_end(file: Path) -> str:
    with file.open("rb") as opened:
        opened.seek(max(opened.seek(0, os.SEEK_END) - _DUMP_BYTES, 0))
        return opened.read(_DUMP_BYTES).decode("ascii", "replace")
