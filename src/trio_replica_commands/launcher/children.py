"""A node's children, each in an `open_child` block: start them, hear how they end, stop them."""

import errno
import logging
import math
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import trio

from trio_replica import Child, ChildStuck

from ..signals import describe_exit, signal_name
from .output.lines import Tail
from .output.routing import ChildOutput, Router
from .placement import Placement
from .stopping import forward, is_a_shell
from .unstartable import LASTING_ERRNOS, explain_start_error, never_ran

logger = logging.getLogger("trio_replica.run")

_SHELL_SECONDS = 1

# Given a local rank, its arguments, its environment, and its standard output and error.
OpenChild = Callable[
    [int, list[str], dict[str, str], BinaryIO | None, BinaryIO | None],
    AbstractAsyncContextManager[Child],
]


@dataclass
class ChildRecord:
    """One child, from before its start until the last words about it."""

    stderr: Tail = field(default_factory=Tail)
    output: ChildOutput = field(default_factory=ChildOutput)
    rank: int = 0
    argv: list[str] = field(default_factory=list)
    name: str = ""  # For the log: its script or module, if `program` is an interpreter.
    pid: int | None = None
    returncode: int | None = None
    start_errno: int | None = None
    signals: list[int] = field(default_factory=list)  # those that we sent it
    process: Child | None = None
    kill_scope: trio.CancelScope = field(default_factory=trio.CancelScope)  # around its block
    start_settled: trio.Event = field(default_factory=trio.Event)
    gone: bool = False  # Its block has ended.
    stuck: ChildStuck | None = None
    started_at: float | None = None  # These two are `time.time()`, for the report.
    ended_at: float | None = None
    # The attempt's observer fills these in.
    error: str | None = None  # The error with which it failed, in one line.
    last_words: list[str] = field(default_factory=list)
    dump: str = ""  # Every stack that we read when the attempt failed.

    @property
    def program(self) -> str:
        return self.argv[0]

    @property
    def will_never_run(self) -> bool:
        """Whether it has ended because its command is missing or unfit."""
        if self.start_errno is not None:
            return self.start_errno in LASTING_ERRNOS
        return never_ran(self.argv, self.exit_code, self.stderr.last_lines())

    @property
    def exit_code(self) -> int:
        """As a shell would give it."""
        assert self.returncode is not None
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    @property
    def who(self) -> str:
        return f"{self.name} (RANK {self.rank}, pid {self.pid})"

    def describe(self) -> str:
        if self.start_errno is not None:
            cause = explain_start_error(self.program, self.start_errno)
            return f"{self.program} could not be started: {cause}"
        how = "is still running" if self.returncode is None else describe_exit(self.returncode)
        if self.signals and self.returncode != -self.signals[0]:
            how += f" after we sent {signal_name(self.signals[0])}"
        elif self.signals:
            how += ", which we sent"
        if self.output.error:
            how += f"; we had closed its output: {self.output.error}"
        return f"{self.who} {how}"


class Children:
    """`endings` yields each child as it ends. It closes early if a child's guardian is killed."""

    _nursery: trio.Nursery  # `_run_until_stopped` opens it.

    def __init__(
        self, nproc: int, open_child: OpenChild, router: Router, scratch: Path | None, grace: float
    ) -> None:
        self.records = [ChildRecord() for _ in range(nproc)]  # whether or not they have started
        self.scratch = scratch  # It is `None` in a container that has nowhere to write.
        self.grace = grace
        self.started = trio.Event()
        self.begin_stop = trio.Event()  # Setting it again does not extend the grace.
        self.gone = trio.Event()  # Every process has gone, which is noticed only after a stop.
        self.placement: Placement | None = None  # Known once `prepare` has been called.
        self.last_forwarded = -math.inf  # when a signal was last passed on
        self._open_child = open_child
        self._router = router
        self._spawning_began = False  # whether `start` got as far as the blocks
        self._killed = False
        self._trouble: OSError | None = None
        self._stop_signal = 0
        self._asked_to_stop = trio.Event()
        self._send_ending, self.endings = trio.open_memory_channel[ChildRecord](nproc)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Leaving the block stops the children, and raises `ChildStuck` if some process remains."""
        async with trio.open_nursery() as nursery:
            with trio.CancelScope(shield=True):  # A cancelled `start` would wait for its end.
                await nursery.start(self._run_until_stopped)
            try:
                yield
            finally:
                self.begin_stop.set()

    async def _run_until_stopped(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Shielded, so that their output is still passed on while a failed attempt stops them."""
        try:
            with trio.CancelScope(shield=True), closing(self._router):
                async with trio.open_nursery() as self._nursery:
                    task_status.started()
                    await self.begin_stop.wait()
                    await self._stop()
                    self._nursery.cancel_scope.cancel()
        finally:
            stuck = [child.stuck for child in self.records if child.stuck]
            if stuck:
                pids = sorted(pid for error in stuck for pid in error.pids)
                raise ChildStuck("\n".join(map(str, stuck)), pids=tuple(pids))

    @property
    def log_folder(self) -> Path | None:
        """This attempt's, under --log-dir."""
        return self._router.log_folder

    def launched(self) -> list[ChildRecord]:
        return [child for child in self.records if child.pid or child.start_errno is not None]

    async def prepare(self, placement: Placement) -> None:
        self.placement = placement
        for local_rank, child in enumerate(self.records):
            child.rank = placement.first_rank + local_rank
        await self._router.prepare(placement)

    async def start(self, more_environ: Callable[[int], dict[str, str]]) -> None:
        """A program that cannot be run shows in `endings`. Trouble of our own is raised."""
        placement = self.placement
        assert placement is not None
        for local_rank, child in enumerate(self.records):
            child.argv = placement.argv(local_rank)
            child.name = placement.command.program(placement.node_rank).name
            child.output = await self._router.connect(
                local_rank, child.rank, child.stderr, self.scratch
            )
            for relay in child.output.relays:
                self._nursery.start_soon(relay.run)
        # Not `nursery.start`: cancelling us must not kill a child that is entitled to its grace.
        self._spawning_began = True
        for local_rank, child in enumerate(self.records):
            environ = placement.environ(local_rank) | child.output.environ
            self._nursery.start_soon(
                self._run_child, child, local_rank, environ | more_environ(child.rank)
            )
        for child in self.records:
            await child.start_settled.wait()
            if self._trouble:
                raise self._trouble
        if all(child.pid for child in self.records):
            self.started.set()

    async def _run_child(
        self, child: ChildRecord, local_rank: int, environ: dict[str, str]
    ) -> None:
        """Hold one child's block open. Leaving it kills at once, since `_stop` gives the grace."""
        output = child.output
        try:
            with child.kill_scope:
                async with self._open_child(
                    local_rank, child.argv, environ, output.stdout, output.stderr
                ) as process:
                    child.process, child.pid, child.started_at = process, process.pid, time.time()
                    for relay in child.output.relays:
                        relay.write_end.close()
                    for number in child.signals:  # These came while it was starting.
                        _send(process, number)
                    child.start_settled.set()
                    await self._watch(child, process)
        except ChildStuck as stuck:
            child.stuck = stuck
        except OSError as error:
            if error.filename != child.program or isinstance(error, ChildProcessError):
                self._trouble = error
            else:
                child.start_errno = error.errno
                self._record_ending(child, 127 if error.errno == errno.ENOENT else 126)
        finally:
            if child.process and child.process.returncode is not None:
                self._record_ending(child, child.process.returncode)
            child.start_settled.set()
            child.gone = True
            if all(other.gone for other in self.records):
                self.gone.set()

    async def _watch(self, child: ChildRecord, process: Child) -> None:
        async def wait_for_exit() -> None:
            self._record_ending(child, await process.wait())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait_for_exit)
            await self._asked_to_stop.wait()
            # `process.stop` sends a SIGTERM itself. Any other signal has been sent already.
            await process.stop(grace=math.inf, terminate=self._stop_signal == signal.SIGTERM)

    def _record_ending(self, child: ChildRecord, returncode: int) -> None:
        if child.returncode is not None:
            return
        child.returncode, child.ended_at = returncode, time.time()
        for relay in child.output.relays:
            relay.catch_up()
            if returncode:
                relay.show_all()  # Its last words should come before our report of them.
        if child.process and child.process.lost_guardian:
            self._send_ending.close()
        with suppress(trio.ClosedResourceError):
            self._send_ending.send_nowait(child)

    def resize(self) -> None:
        """Give the children's terminals the size that ours has now."""
        for child in self.records:
            for relay in child.output.relays:
                relay.copy_size()

    def forward(self, number: int) -> bool:
        """Pass a signal on, and return whether that was done.

        Children that are yet to be started are spared. They have nothing to save or reload.
        """
        if self._spawning_began:
            self.last_forwarded = trio.current_time()
            self._signal_all(number)
        return self._spawning_began

    def _signal_all(self, number: int) -> None:
        for child in self.records:
            if child.returncode is None and number not in child.signals:
                child.signals.append(number)
            if child.process:
                _send(child.process, number)

    def ask_to_stop(self, number: int) -> None:
        """Only the first request counts: a second signal could interrupt a child's saving."""
        if not self._asked_to_stop.is_set():
            self._asked_to_stop.set()
            self._stop_signal = number
            self._signal_all(number)

    def kill(self) -> None:
        self._killed = True
        self._signal_all(signal.SIGKILL)
        for child in self.records:
            child.kill_scope.cancel("the children are being killed")

    async def _stop(self) -> None:
        """SIGTERM, then SIGKILL after the grace, which all children have at the same time."""
        if self._spawning_began and not self._killed:
            self.ask_to_stop(signal.SIGTERM)
            with trio.move_on_after(self.grace):
                await self._signal_past_shells()
                await self.gone.wait()
            if not self.gone.is_set():
                logger.warning(f"processes remain after --grace {self.grace:g}; killing them")
        self.kill()
        if self._spawning_began:
            await self.gone.wait()

    async def _signal_past_shells(self) -> None:
        """A shell runs a trap only once its command has exited, so it cannot pass SIGTERM on."""
        with trio.move_on_after(min(_SHELL_SECONDS, self.grace / 2)):
            await self.gone.wait()
        for child in self.records:
            ignored_it = self._stop_signal == signal.SIGTERM and child.returncode is None
            if child.process and ignored_it and is_a_shell(child.process.pid, child.program):
                child.process.send_signal(signal.SIGTERM, group=True)


def _send(process: Child, number: int) -> None:
    """SIGTERM is left to `process.stop`, which signals a child's helpers once it has exited."""
    if number != signal.SIGTERM:
        forward(process, number)
