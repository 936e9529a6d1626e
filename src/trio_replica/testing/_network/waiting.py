"""The two ways in which the simulated network waits. Both are on its hot path."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NoReturn

import outcome
import trio

from .._trio_internals import RunLoop, quick_reading


class Timers(trio.abc.Instrument):
    """Callbacks at virtual times, in order.

    As an instrument, this moves the clock on when every task waits, and runs what has come due.
    trio would make the same jump a moment later, but would need a deadline for each callback and
    another turn of its loop, which are a good part of what a simulation costs.

    The deadline of one task, the alarm, keeps trio's own jumps from passing a callback by.
    """

    def __init__(self) -> None:
        self.now = quick_reading(trio.lowlevel.current_clock())
        self._loop = RunLoop()
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._alarm = trio.CancelScope()
        self._alarm_at = math.inf

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (when, next(self._order), callback))

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self.call_at(self.now() + seconds, callback)

    async def sleep(self, seconds: float) -> None:
        sleeper = Readiness()
        self.call_later(seconds, sleeper.wake)
        await sleeper.wait(ready=False)

    async def run(self) -> NoReturn:
        trio.lowlevel.add_instrument(self)
        _running.append(self)
        try:
            while True:
                with self._alarm:
                    await trio.sleep_forever()
                self._alarm, self._alarm_at = trio.CancelScope(), math.inf
        finally:
            _running.remove(self)
            trio.lowlevel.remove_instrument(self)

    def after_io_wait(self, timeout: float) -> None:
        # Simulations that overlap share the clock, so there the alarms decide how far it moves.
        is_alone = len(_running) == 1
        heap = self._heap
        if is_alone and heap:
            self._loop.jump_if_idle(heap[0][0])
        now = self.now()
        while heap and heap[0][0] <= now:
            heapq.heappop(heap)[2]()
        if self._alarm_at <= now or not (is_alone and self._loop.ready_tasks):
            self._alarm.deadline = self._alarm_at = heap[0][0] if heap else math.inf


_running: list[Timers] = []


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
