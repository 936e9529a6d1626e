"""A child's Python processes, as our hook lets us see them.

`../hook/_trio_replica_hook/evidence.py` is the other side, and lists the files. A child writes
them, so each is read up to a bound, and one that makes no sense is only missing evidence.
"""

import ast
import os
import re
import resource
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import trio

from trio_replica import printable

from ...plumbing import clip
from ..processes import family_of, has_a_handler, is_stopped, own_pid
from .errors import Raised, from_exceptions
from .facts import Error, Evidence, Frame, Frames, Time
from .stacks import CRASH, parse_crash, parse_threads

_LIVE_SECONDS = 1.5  # for the hook's threads to answer
_FAILED_SECONDS = 0.75  # The same, when a signal can follow.
_SIGNALS_SECONDS = 1.25
_QUIET_SECONDS = 0.1  # A dump that has stopped growing for this long is complete.
_POLL_SECONDS = 0.01
_MOST_PROCESSES = 32
_MOST_FILES = 512
_TIMED_OUT = re.compile(r"Timeout \([\d:.]+\)!")
_TEXT_BYTES = 256 * 1024
_DUMPS_BYTES = 16 * 1024 * 1024
_RECORD_BYTES = 16 * 1024 * 1024


class _Raised(msgspec.Struct):
    text: str
    frames: list[tuple[str, int, str]]
    explains: bool


class Reported(msgspec.Struct, kw_only=True):
    """The last exception that a process showed or died of."""

    pid: int = 0  # as the process knows itself
    chain: list[_Raised]
    started_at: Time  # when the process did
    raised_at: Time
    uncaught: bool  # It ended the main thread.
    exited_with_it: bool  # Its handler called `sys.exit`, and not with 0.
    reached_the_top: bool  # It was caught only by the process's outermost function.
    exited_at: Time | None = None  # `None` if it still runs, or a signal killed it.

    @property
    def is_certain(self) -> bool:
        """Whether it ended the process. Any other may have been handled, however it looks."""
        return self.uncaught or self.exited_with_it

    @property
    def is_routine(self) -> bool:
        """Scripts often say that they will do without some optional package."""
        is_an_import = self.chain[-1].text.startswith(("ImportError", "ModuleNotFoundError"))
        return is_an_import and not self.is_certain

    def was_fatal(self, living: Collection[int] = ()) -> bool:
        """A worker often logs its error and returns, with nothing else to show that it failed."""
        has_returned = self.reached_the_top and self.pid not in living
        return self.is_certain or has_returned

    def as_error(self, stderr: list[str]) -> Error:
        chain = [
            Raised(
                clip(each.text, _TEXT_BYTES),
                tuple(Frame(printable(file), n, printable(name)) for file, n, name in each.frames),
                each.explains,
            )
            for each in self.chain
        ]
        evidence = Evidence.exception if self.is_certain else Evidence.output
        return msgspec.structs.replace(from_exceptions(chain, stderr), evidence=evidence)


@dataclass
class Process:
    own_pid: int  # as it knows itself
    pid: int | None  # as we know it, where we can tell
    dump: str = ""
    threads: list[Frames] = field(default_factory=list)
    record: bytes = b""


class HookedChild:
    """The processes of one RANK in one attempt."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path(os.devnull)  # Nothing is found under that.

    def environ(self) -> dict[str, str]:
        """What the child needs in its environment, besides the hook."""
        with suppress(OSError):  # The hook then does nothing.
            self._folder.mkdir(0o700)
        return {"TRIO_REPLICA_EVIDENCE_FOLDER": str(self._folder)}

    # What they have left

    def errors(self) -> list[Reported]:
        """The earliest comes first."""
        found = []
        for pid in self._newest("error"):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                text = self._read(f"{pid}.error").decode("ascii")
                reported = msgspec.convert(ast.literal_eval(text), Reported)
                if reported.chain and not reported.is_routine:
                    found.append(msgspec.structs.replace(reported, pid=pid))
        return sorted(found, key=lambda reported: reported.raised_at)

    def final_records(self) -> list[bytes]:
        return [self._read(f"{pid}.final", _RECORD_BYTES) for pid in self._newest("final")]

    def watchdogs_dump(self, stderr: list[str]) -> str:
        """Its stacks, if a timer of its own has ended it. That may be `faulthandler`'s."""
        for index, line in enumerate(stderr):
            if _TIMED_OUT.fullmatch(line):
                return "\n".join(stderr[index:])
        return "".join(self._read_text(f"{pid}.left") for pid in self._newest("left")[-1:])

    def read_crash(self, stderr: list[str]) -> tuple[Frames, str]:
        """Where a fatal signal struck. A script may have sent that report to `stderr` instead."""
        return parse_crash("\n".join([*stderr, self._read_text("dumps")]))

    def tidy(self) -> None:
        """A job may start subprocesses for months, so only the latest ones' files are kept."""
        with suppress(OSError):  # Each crash of a subprocess adds to this file.
            if (self._folder / "dumps").stat().st_size > _DUMPS_BYTES:
                os.truncate(self._folder / "dumps", 0)
        names = self._names()
        if len(names) <= _MOST_FILES:
            return
        kept = {*self.living(), *self._newest("error"), *self._newest("final")}
        for name in names:
            pid = name.partition(".")[0]
            is_new = self._modified(name) > time.time() - 1  # Its process may be about to open it.
            if pid.isdecimal() and int(pid) not in kept and not is_new:
                with suppress(OSError):
                    (self._folder / name).unlink()

    # Asking those that run

    def living(self) -> set[int]:
        """By their own pids."""
        fifos = [name for name in self._names() if name.endswith((".ask", ".mute"))]
        pids = [name.partition(".")[0] for name in fifos if self._send(name)]
        return {int(pid) for pid in pids if pid.isdecimal()}

    def main_pid(self, child: int) -> int:
        """The child's, or under a wrapper script that of its one Python, by its own count."""
        living = self.living()
        hooked = [pid for pid in family_of(child) if own_pid(pid) in living]
        if hooked and set(hooked) <= set(family_of(hooked[0])):
            return own_pid(hooked[0])
        return child

    async def look(self, child: int, *, has_failed: bool) -> list[Process]:
        """Parents come first. Call this only once at a time.

        A live job is only asked. Once the attempt `has_failed`, those that do not answer get a
        signal, on which `faulthandler` reads their frames without the GIL. That may crash a process
        that is busy, and ends a wait such as `signal.pause()`.
        """
        family, living = {own_pid(pid): pid for pid in family_of(child)}, self.living()
        pids = [pid for pid in family if pid in living] + sorted(living - family.keys())
        processes = [Process(pid, family.get(pid)) for pid in pids[:_MOST_PROCESSES]]
        awake = [each for each in processes if not (each.pid and is_stopped(each.pid))]
        with suppress(OSError):  # The folder may be full, or gone.
            await self._ask(awake, _FAILED_SECONDS if has_failed else _LIVE_SECONDS)
            with trio.move_on_after(_SIGNALS_SECONDS):
                for process in awake if has_failed and sys.platform == "linux" else ():
                    if not process.threads:
                        await self._signal(process)
        return processes

    async def _ask(self, processes: list[Process], seconds: float) -> None:
        for process in processes:
            for suffix in "done", "stacks", "record":
                (self._folder / f"{process.own_pid}.{suffix}").unlink(missing_ok=True)
        asked = [each.own_pid for each in processes if self._send(f"{each.own_pid}.ask", b"?")]
        with trio.move_on_after(seconds):
            for pid in asked:
                while self._is_yet_to_answer(pid):  # noqa: ASYNC110 (a file gives no event)
                    await trio.sleep(_POLL_SECONDS)
        for process in processes:
            process.dump = self._read_text(f"{process.own_pid}.stacks")
            process.threads = parse_threads(process.dump)
            process.record = self._read(f"{process.own_pid}.record", _RECORD_BYTES)

    def _is_yet_to_answer(self, pid: int) -> bool:
        return not self._modified(f"{pid}.done") and self._send(f"{pid}.ask")

    async def _signal(self, process: Process) -> None:
        number = signal.SIGRTMAX - 6
        # The signal kills a process that has no handler, as one that is exiting no longer has.
        if process.pid is None or not has_a_handler(process.pid, number):
            return
        with suppress(ProcessLookupError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
            os.truncate(self._folder / "dumps", 0)
            os.kill(process.pid, number)
            dump = None
            while not dump or dump != self._read_text("dumps"):
                dump = self._read_text("dumps")
                await trio.sleep(_QUIET_SECONDS if dump else _POLL_SECONDS)
            if CRASH not in dump:  # The main thread comes last, so a dump that was cut lacks it.
                process.dump, process.threads = dump, parse_threads(dump)

    # The folder

    def _send(self, fifo: str, data: bytes = b"") -> bool:
        """Return whether some process has that FIFO open."""
        try:
            descriptor = os.open(self._folder / fifo, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:
            return False
        with suppress(OSError):  # It is full of questions already.
            os.write(descriptor, data)
        os.close(descriptor)
        return True

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []

    def _newest(self, suffix: str) -> list[int]:
        names = [name for name in self._names() if name.partition(".")[2] == suffix]
        pids = [name.partition(".")[0] for name in sorted(names, key=self._modified)]
        return [int(pid) for pid in pids[-_MOST_PROCESSES:] if pid.isdecimal()]

    def _modified(self, name: str) -> float:
        """0 if there is no such file."""
        try:
            return os.stat(self._folder / name).st_mtime
        except OSError:
            return 0

    def _read(self, name: str, limit: int = _TEXT_BYTES) -> bytes:
        """Its end, if it is too long."""
        try:
            with open(self._folder / name, "rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - limit, 0))
                return file.read(limit)
        except OSError:
            return b""

    def _read_text(self, name: str) -> str:
        return self._read(name).decode("ascii", "replace")
