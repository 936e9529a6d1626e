"""The time that a process owes because it has blocked its event loop with `time.sleep`.

All processes share one event loop, so the call cannot really block. It returns at once, and the
task runs ahead to its next checkpoint. What it does to the world meanwhile is queued behind the
sleep, and happens when the clock has caught up.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import trio

from .waiting import Timers

# So many sleeps with no checkpoint between them are taken for a loop that never ends.
_MOST_SLEEPS = 100_000

# Code that reads the clock so often at one instant is waiting for it to move. From then on, each
# reading takes some time.
_MOST_READINGS = 100_000
SPIN_SECONDS = 0.01


class Unwind(BaseException):
    """Ends code that for real would never run again: its process is dead, or hangs for good."""


class Sleep(NamedTuple):
    seconds: float
    where: str
    receivers: frozenset[int]  # the signals that had a receiver at that point of the code


class Debt(trio.abc.Instrument):
    """As an instrument, this is installed only for the rest of the step that has slept."""

    def __init__(self, timers: Timers) -> None:
        self.sleep: Sleep | None = None  # the one that the clock has reached
        self.on_sleep: Callable[[Sleep], None] = lambda sleep: None
        self.on_paid: Callable[[], None] = lambda: None
        self._timers = timers
        self._backlog: deque[Sleep | Callable[[], object]] = deque()
        self._paused = self._overdue = self._void = False
        self._sleeps = 0  # in this step
        self._ahead = 0.0  # how far this step has run ahead of the clock
        self._readings, self._read_at = 0, 0.0

    def now(self) -> float:
        """The time as the running code should see it."""
        return self._timers.now() + self._ahead

    def is_spinning(self) -> bool:
        """Count a reading of the clock, and say whether it should take `SPIN_SECONDS`."""
        now = self.now()
        self._readings = self._readings + 1 if abs(now - self._read_at) < 1e-7 else 1
        spinning = self._readings > _MOST_READINGS
        self._read_at = now + SPIN_SECONDS * spinning
        return spinning

    def then(self, action: Callable[[], object]) -> None:
        """Do this now, or after what is owed. If the process dies first, it is never done."""
        if self.sleep is None:
            action()
        else:
            self._backlog.append(action)

    async def paid(self) -> None:
        if self.sleep is not None:
            await trio.lowlevel.cancel_shielded_checkpoint()  # where the freezer holds the task

    def add(self, sleep: Sleep) -> None:
        if not self._sleeps:
            # A deadline that is set after the sleep must count from its end.
            vars(trio.lowlevel.current_clock())["current_time"] = self.now
            trio.lowlevel.add_instrument(self)
        self._sleeps += 1
        endless = self._sleeps > _MOST_SLEEPS or (self._ahead and self.now() > self._timers.end)
        if endless:
            # The last sleeps of the loop would only fill the trace.
            while self._backlog and isinstance(last := self._backlog[-1], Sleep):
                if last.where != sleep.where:
                    break
                self._backlog.pop()
            sleep = sleep._replace(seconds=math.inf)
        else:
            self._ahead += sleep.seconds
        if self.sleep is not None:
            self._backlog.append(sleep)
        elif not self._void:
            self._begin(sleep)
        if endless:
            raise Unwind

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._sleeps, self._ahead = 0, 0.0
        vars(trio.lowlevel.current_clock()).pop("current_time", None)
        trio.lowlevel.remove_instrument(self)

    def pause(self, paused: bool) -> None:
        """A sleep runs on while its process is frozen, but what follows the sleep does not."""
        self._paused = paused
        if self._overdue:
            self._wake()

    def cancel(self) -> None:
        """The process is dead."""
        self._void = True
        self._backlog.clear()
        if self.sleep is not None:
            self.sleep = None
            self.on_paid()

    def _begin(self, sleep: Sleep) -> None:
        self.sleep = sleep
        self.on_sleep(sleep)
        if sleep.seconds < math.inf:
            self._timers.call_at(self._timers.now() + sleep.seconds, self._wake)

    def _wake(self) -> None:
        self._overdue = self._paused
        if self._paused or self.sleep is None:
            return
        self.sleep = None
        while self._backlog:
            if isinstance(entry := self._backlog.popleft(), Sleep):
                return self._begin(entry)
            entry()
        self.on_paid()
