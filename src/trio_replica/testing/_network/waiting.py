"""The two ways in which the simulated network waits. Both are on its hot path."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NoReturn

import outcome
import trio

from .._trio_internals import early_autojump


class Timers(trio.abc.Instrument):
    """Callbacks at virtual times, in order.

    The deadline of one task makes the clock jump to each. As an instrument, this runs the
    callbacks just before that deadline would expire, which saves waking the task every time.
    """

    def __init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self._jump_if_idle = early_autojump()
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._alarm = trio.CancelScope()
        self._next = math.inf

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (when, next(self._order), callback))
        if when < self._next:
            self._alarm.deadline = self._next = when

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self.call_at(self.now() + seconds, callback)

    async def sleep(self, seconds: float) -> None:
        sleeper = Readiness()
        self.call_later(seconds, sleeper.wake)
        await sleeper.wait(ready=False)

    async def run(self) -> NoReturn:
        trio.lowlevel.add_instrument(self)
        try:
            while True:
                with self._alarm:
                    await trio.sleep_forever()
                self._alarm = trio.CancelScope(deadline=self._next)
                self._run_what_is_due()
        finally:
            trio.lowlevel.remove_instrument(self)

    def after_io_wait(self, timeout: float) -> None:
        self._jump_if_idle()
        self._run_what_is_due()

    def _run_what_is_due(self) -> None:
        now = self.now()
        if now >= self._next:
            heap = self._heap
            while heap and heap[0][0] <= now:
                heapq.heappop(heap)[2]()
            self._alarm.deadline = self._next = heap[0][0] if heap else math.inf


class Readiness:
    """Where one task waits for a socket, as it would in `trio.lowlevel.wait_readable`."""

    __slots__ = ("_deferring", "_missed", "_task", "closed")

    def __init__(self) -> None:
        self._task: trio.lowlevel.Task | None = None
        self._deferring = self._missed = False
        self.closed = False

    async def wait(self, ready: bool) -> None:
        if self._task is not None:
            raise trio.BusyResourceError("another task is already waiting on this socket")
        if ready or self.closed:
            was_closed = self.closed
            await trio.lowlevel.checkpoint()
        else:
            self._task = trio.lowlevel.current_task()
            was_closed = await trio.lowlevel.wait_task_rescheduled(self._abort)
        # As in trio, a task that has been woken is not told of a close that comes before it runs.
        if was_closed:
            raise trio.ClosedResourceError("this socket was closed")

    def wake(self) -> None:
        if self._task is None:
            return
        if self._deferring:
            self._missed = True
        else:
            task, self._task = self._task, None
            trio.lowlevel.reschedule(task, outcome.Value(self.closed))

    def defer(self, deferring: bool) -> None:
        """Keep wake-ups back, or stop doing so and deliver the one that was missed."""
        missed, self._missed, self._deferring = self._missed, False, deferring
        if missed:
            self.wake()

    def close(self) -> None:
        self.closed = True
        self._deferring = False
        self.wake()

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED
