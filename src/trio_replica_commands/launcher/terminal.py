"""Job control: Ctrl-Z, `fg` and the window's size, passed from our terminal to the children.

A terminal sends Ctrl-C to the same processes that it lets read /dev/tty. The launcher must get
Ctrl-C first, to order a drain and rule out a restart, so the children have no controlling terminal.
"""

import logging
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import trio

from .meeting import Meeting
from .output.console import Console
from .status import NodeStatus, State

logger = logging.getLogger("trio_replica.run")

SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_START_SECONDS = 1
_WARNING_SECONDS = 0.2  # Our reader may have been suspended with us.


class PausingClock(trio.abc.Clock):
    """Time that stands still while we and our children are suspended.

    Otherwise `fg` would find the grace used up and the probes overdue.
    """

    def __init__(self) -> None:
        self._paused_seconds = 0.0

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return time.perf_counter() - self._paused_seconds

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._paused_seconds += time.perf_counter() - start


class JobControl:
    def __init__(
        self, meeting: Meeting, console: Console, nodes: Sequence[NodeStatus], clock: PausingClock
    ) -> None:
        self._meeting = meeting
        self._console = console
        self._nodes = nodes
        self._clock = clock
        self._suspending: trio.CancelScope | None = None

    async def resize(self) -> None:
        await self._let_children_start()
        for node in self._nodes:
            if node.current:
                node.current.children.resize()
        self._signal_children(signal.SIGWINCH)

    def begin_suspending(self, number: int, nursery: trio.Nursery) -> None:
        if os.getpgrp() == os.getsid(0):
            return  # No shell made us a job, so none could resume us. The kernel would drop it too.
        # SIGTTOU repeats for as long as a write is retried, so one may be left over after `fg`.
        is_stale = number != signal.SIGTSTP and _is_in_the_foreground()
        if self._suspending is None and not is_stale:
            self._suspending = trio.CancelScope()
            nursery.start_soon(self._suspend, number, self._suspending)

    def cancel_suspending(self) -> None:
        """We were told to go on before we had stopped. Nobody would tell us again."""
        if self._suspending:
            self._suspending.cancel()
            self._suspending = None

    async def _suspend(self, number: int, scope: trio.CancelScope) -> None:
        with scope:
            await self._prepare_to_suspend()
        if scope.cancel_called:
            return
        self._suspending = None
        self._signal_children(signal.SIGTSTP)
        with self._clock.paused():
            _stop_until_continued(number)
        self._signal_children(signal.SIGCONT)

    async def _prepare_to_suspend(self) -> None:
        await self._let_children_start()
        meeting = self._meeting
        if meeting.rendezvous.nnodes > 1 and not meeting.local:
            limit = f"--silence-timeout {meeting.silence_timeout:g}"
            logger.warning(
                f"suspended on this node only; the others will count it as lost after {limit}"
            )
            with trio.move_on_after(_WARNING_SECONDS):
                await self._console.stderr.flush()

    async def _let_children_start(self) -> None:
        """A child may be running a moment before we can signal it."""
        with trio.move_on_after(_START_SECONDS):
            for node in self._nodes:
                if node.current and node.state == State.starting:
                    await node.current.children.started.wait()

    def _signal_children(self, number: int) -> None:
        for node in self._nodes:
            for child in node.launched():
                if child.process:
                    child.process.send_signal(number, group=True)


def _stop_until_continued(number: int) -> None:
    """Stop by this signal, and not by SIGSTOP.

    The shell names the signal, and the kernel drops it where no shell could resume us.
    """
    # Once the handler is gone, a thread that retries a write may stop us before we do. Our own
    # signal is pending by then, so the SIGCONT discards it, and we do not stop again after `fg`.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    signal.raise_signal(number)
    handler = signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
