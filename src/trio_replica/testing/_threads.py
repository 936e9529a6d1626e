"""The worker threads of one simulated process.

They are real threads, so that their code can block halfway. But they never run at the same time
as the event loop or each other: a task gives its thread a turn, and blocks the whole loop until
the thread waits for something or ends. So the seed decides their order, as it does for tasks.
"""

import _thread
import contextlib
import contextvars
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

import outcome
import trio

from ._errors import Unwind
from ._network.kernel import Process
from ._tasks import Freezer, calling_line

Deliver = Callable[[outcome.Outcome[object]], object]

LONGEST_TURN = 10.0  # real seconds
_START_SECONDS = 0.00005, 0.0005
_SHORTEST_WAIT = 0.00005  # Linux's timer slack. It lets the clock move under `time.sleep(0)`.
_DEFAULT_LIMIT = 40  # trio's


class _Local(threading.local):
    worker: "Worker | None" = None


local = _Local()


class Threads:
    def __init__(
        self,
        process: Process,
        freezer: Freezer,
        nursery: trio.Nursery,
        fail: Callable[[str], Exception],
    ) -> None:
        self.process = process
        self.fail = fail
        self.workers: dict[Worker, None] = {}
        self.limiter = trio.CapacityLimiter(_DEFAULT_LIMIT)
        self.changed = trio.lowlevel.ParkingLot()  # The process has thawed, or a thread has ended.
        self._freezer = freezer
        self._nursery = nursery

    def start(self, fn: Callable[[], object], deliver: Deliver, name: str | None = None) -> None:
        """The same as `trio.lowlevel.start_thread_soon`."""
        worker = Worker(self, fn, deliver, name)
        self.workers[worker] = None
        # With no context the task belongs to no process, so it goes on while the loop is blocked.
        contextvars.Context().run(self._nursery.start_soon, self._drive, worker)

    def kill(self) -> None:
        for worker in self.workers:
            worker.interruptible.cancel()

    async def thawed(self) -> None:
        while self._freezer.frozen:
            await self.changed.park()

    async def ended(self) -> None:
        with trio.CancelScope(shield=True):
            while self.workers:
                await self.changed.park()

    async def _drive(self, worker: "Worker") -> None:
        try:
            with trio.CancelScope(shield=True):
                await worker.drive()
        finally:
            del self.workers[worker]
            self.changed.unpark_all()


class Worker:
    def __init__(
        self, threads: Threads, fn: Callable[[], object], deliver: Deliver, name: str | None
    ) -> None:
        self.interruptible = trio.CancelScope()  # cancelled when the process dies
        self._threads = threads
        self._fn = fn
        self._deliver = deliver
        self._result: outcome.Outcome[object] = outcome.Error(Unwind())
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)
        self._go, self._back = _thread.allocate_lock(), _thread.allocate_lock()
        self._go.acquire()
        self._back.acquire()
        self._request: Callable[[], Awaitable[object]] | None = None
        self._lost = False  # It overran its turn, and nobody will give it another.

    def waiting_at(self) -> str | None:
        return calling_line(self._frame())

    # In the thread

    def wait(self, seconds: float, event: trio.Event | None = None) -> None:
        """Block for so many virtual seconds, or until `event` is set."""

        async def wait() -> None:
            with self.interruptible, trio.move_on_after(max(seconds, _SHORTEST_WAIT)):
                await (trio.Event() if event is None else event).wait()
            self.interruptible = trio.CancelScope()

        self.check_alive()
        self._end_turn(wait)
        self.check_alive()

    def wait_for_answer(self, answered: trio.Event) -> None:
        """Block even if the process dies, since trio cannot take back a call from a thread."""
        self._end_turn(answered.wait)

    def run_task(self, async_fn: Callable[[], Awaitable[object]]) -> None:
        """Block while `async_fn` runs as a task of this thread's process."""
        context = contextvars.copy_context()

        async def run() -> None:
            with self.interruptible:
                async with trio.open_nursery() as nursery:
                    context.run(nursery.start_soon, async_fn)
            self.interruptible = trio.CancelScope()

        self._end_turn(run)

    def check_alive(self) -> None:
        if self._lost or not self._threads.process.alive:
            raise Unwind

    def _main(self) -> None:
        local.worker = self
        with contextlib.suppress(Unwind):
            self._go.acquire()
            self._result = outcome.capture(self._fn)
            self._back.release()

    def _end_turn(self, request: Callable[[], Awaitable[object]]) -> None:
        if self._lost:
            raise Unwind
        self._request = request
        self._back.release()
        self._go.acquire()

    # In trio's thread

    async def drive(self) -> None:
        threads = self._threads
        await trio.sleep(threads.process.cluster.random.uniform(*_START_SECONDS))
        await threads.thawed()
        # Only the `finally` clauses of a dead process may still use a thread, as to close a file.
        if self.interruptible.cancel_called:
            self._deliver(self._result)
            return
        self._thread.start()
        while request := self._give_turn():
            if not threads.process.alive:
                self.interruptible.cancel()
            await request()
            await threads.thawed()
        self._deliver(self._result)

    @trio.lowlevel.enable_ki_protection
    def _give_turn(self) -> Callable[[], Awaitable[object]] | None:
        self._request = None
        self._go.release()
        while not self._back.acquire(timeout=LONGEST_TURN):
            if not self._in_debugger():
                self._give_up()
                break
        if self._request is None and not self._lost:
            self._thread.join()
        return self._request

    def _give_up(self) -> None:
        import ctypes

        self._threads.fail(
            f"has a thread that ran or blocked for {LONGEST_TURN:g} real seconds, in "
            f"{self.waiting_at()}. Nothing else runs meanwhile. A simulated thread can wait in "
            "time.sleep(), trio.from_thread, threading.Event, queue.Queue or a lock that was made "
            "on the node. Replace long work by a time.sleep()"
        )
        self._lost = True
        # This ends a loop in Python. Nothing can end a call that blocks in C.
        ident: Any = self._thread.ident
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Unwind))
        self._thread.join(LONGEST_TURN / 10)

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread.ident or 0)

    def _in_debugger(self) -> bool:
        frame = self._frame()
        stack = traceback.walk_stack(frame) if frame else ()
        return any(each.f_globals.get("__name__") == "bdb" for each, _ in stack)
