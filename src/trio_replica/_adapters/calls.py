"""A call that one thread makes and trio's thread performs, and how it is waited for or undone."""

import contextlib
import heapq
import itertools
import math
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from trio_replica import Channel, Message

T = TypeVar("T")

# Python runs a signal's handler only when the main thread wakes, and not every signal wakes it.
_SIGNAL_CHECK_SECONDS = 0.2
_THREAD_START_SECONDS = 1


class Latch:
    """Like `threading.Event`, but safe against Ctrl-C and from within a signal handler.

    Those can come between any two steps of `Event.wait`, while it holds a lock that `set` needs.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        with contextlib.suppress(RuntimeError):  # It is open already.
            self._gate.release()

    def wait(self, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_set and (remaining := deadline - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(remaining, _SIGNAL_CHECK_SECONDS)):
                self.set()  # For the next waiter.
        return self.is_set


def has_started(thread: threading.Thread) -> bool:
    """Ctrl-C can interrupt `Thread.start` while the thread is on its way. This waits for that."""
    deadline = time.monotonic() + _THREAD_START_SECONDS
    while not thread.is_alive() and thread in threading.enumerate() and time.monotonic() < deadline:
        time.sleep(0.001)
    return thread.ident is not None


class Call(Generic[T]):
    """One operation of the replica. Its methods are for trio's thread.

    Asking to cancel takes time to cross threads, so the operation may complete first. The caller
    therefore waits for `wake` in any case, and then looks at `completed` and `error`.
    """

    value: T

    def __init__(
        self,
        operation: Callable[[], Awaitable[T]],
        wake: Callable[[], object],
        undo: Callable[[T], None] | None = None,
    ) -> None:
        self.is_over = False
        self.completed = False
        self.error: Exception | None = None
        self._operation = operation
        self._wake = wake
        self._undo = undo
        self._scope = trio.CancelScope()
        self._task: trio.lowlevel.Task | None = None
        self._abandoned = False

    async def run(self) -> None:
        self._task = trio.lowlevel.current_task()
        try:
            with self._scope:
                self.value = await self._operation()
                self.completed = True
        except Exception as error:
            self.error = error

    def wake_caller(self) -> None:
        self.is_over = True
        self._undo_if_abandoned()
        self._wake()

    @property
    def is_waiting(self) -> bool:
        """Whether the operation is asleep, and not merely passing a checkpoint."""
        if self._task is None:
            return False
        # Every task that sleeps under trio does so in this one function.
        sleep = trio.lowlevel.wait_task_rescheduled.__code__
        return any(frame.f_code is sleep for frame, _ in self._task.iter_await_frames())

    def cancel(self) -> None:
        """The caller will wait no longer, but still takes a result."""
        self._scope.cancel()

    def abandon(self) -> None:
        """The caller takes no result, so undo the operation if that is possible."""
        self._abandoned = True
        self._scope.cancel()
        self._undo_if_abandoned()

    def _undo_if_abandoned(self) -> None:
        if self._abandoned and self.completed and (undo := self._undo):
            self._undo = None
            undo(self.value)


class Inbox:
    """A channel's receiving side, which takes back a message whose receiver was cancelled."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._numbers = itertools.count()
        self._returned: list[tuple[int, Message]] = []  # A heap, so the earliest comes first.
        # One receiver at a time, so that a later message cannot overtake one that is coming back.
        self._turn = trio.Lock()
        self._waiting = trio.CancelScope()

    async def receive(self) -> tuple[int, Message]:
        """Return a message, after its number in the order of arrival."""
        async with self._turn:
            while not self._returned:
                with trio.CancelScope() as self._waiting:
                    message = await self.channel.receive()
                    return next(self._numbers), message
            return heapq.heappop(self._returned)

    def put_back(self, received: tuple[int, Message]) -> None:
        heapq.heappush(self._returned, received)
        self._waiting.cancel()
