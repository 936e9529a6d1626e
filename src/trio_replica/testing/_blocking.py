"""What `time`, locks and `trio.to_thread` do on a node. Elsewhere they are the real ones."""

import _thread
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import trio

from ._kernel.debt import SPIN_SECONDS, Sleep, Unwind
from ._rebinding import Rebinding, ThoroughRebinding
from ._resident import Resident, resident
from ._tasks import calling_line
from ._threads import Deliver, Worker, local
from ._trio_internals import as_own_task, redirect_answer, thread_hooks

# What the clocks show when trio's shows 0. They are fixed, so that one seed gives one trace.
_UPTIME = 100_000
_EPOCH = 1_893_456_000  # the start of 2030


# Sleeping and reading the clock


def _block(process: Resident, seconds: float) -> None:
    where = calling_line(sys._getframe()) or "a blocking call"
    if worker := local.worker:
        worker.check_alive()
        process.record("sleep", f"for {seconds:g} s in a thread: {where}")
        worker.wait(seconds)
    else:
        process.debt.add(Sleep(seconds, where, process.handlers.received()))


def _sleeping(function: Rebinding) -> Callable[[float], None]:
    def sleep(seconds: float, /) -> None:
        process = resident.get()
        if process is None:
            function.real(seconds)
        elif not 0 <= seconds < math.inf:  # The real one raises the right error, at once.
            _unwatched(function.real, seconds)
        else:
            _block(process, float(seconds))

    return sleep


def _unwatched(function: Callable[[float], None], seconds: float) -> None:
    token = resident.set(None)
    try:
        function(seconds)
    finally:
        resident.reset(token)


def _refuse_real_sleep() -> None:
    if process := resident.get():
        raise process.threads.fail(
            "called the real time.sleep, which a tuple or a local variable has held since before "
            "the simulation opened. Write time.sleep where it is needed"
        )


def _clock(name: str, start: int) -> Rebinding:
    def make(function: Rebinding) -> Callable[[], float]:
        def read() -> Any:
            process = resident.get()
            # A log record is about the test run, so it keeps the real time.
            if process is None or sys._getframe(1).f_globals.get("__name__") == "logging":
                return function.real()
            if process.debt.is_spinning():
                _block(process, SPIN_SECONDS)
            now = process.debt.now()
            return start * 10**9 + round(now * 1e9) if name.endswith("_ns") else start + now

        return read

    return Rebinding(name, make)


SLEEP = ThoroughRebinding("sleep", _sleeping, _refuse_real_sleep)
CLOCKS = [
    _clock(name + unit, start)
    for name, start in (("monotonic", _UPTIME), ("perf_counter", _UPTIME), ("time", _EPOCH))
    for unit in ("", "_ns")
]


# Locks, of which `threading` and `queue` build everything else that waits


class Lock:
    """A thread that finds it taken ends its turn. It may outlive the simulation, as a real lock."""

    def __init__(self) -> None:
        self._real = _thread.allocate_lock()
        self._waiters: dict[trio.Event, Worker] = {}

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        process = resident.get()
        if process is None or not blocking or (timeout <= 0 and timeout != -1):
            return self._real.acquire(blocking, timeout)
        deadline = math.inf if timeout == -1 else process.debt.now() + timeout
        while not self._real.acquire(blocking=False):
            if (left := deadline - process.debt.now()) <= 0:
                return False
            if (worker := local.worker) is None:
                _block_the_loop(process, left)
                return False
            self._waiters[released := trio.Event()] = worker
            try:
                worker.wait(left, released)
            finally:
                self._waiters.pop(released, None)
        return True

    def release(self) -> None:
        self._real.release()
        for released, worker in list(self._waiters.items()):
            worker.wake(released)

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


def _block_the_loop(process: Resident, seconds: float) -> None:
    if process.threads.dead:
        raise Unwind
    if process.threads.workers or seconds == math.inf:
        raise process.threads.fail(
            f"blocked its event loop in {calling_line(sys._getframe())}, to wait for a thread. "
            "That is not simulated: move the wait into trio.to_thread.run_sync()"
        )
    _block(process, seconds)  # Nobody can end this wait early.


def _making(own: Callable[[], object]) -> Callable[[Any], object]:
    def wrapper(original: Any) -> object:
        class Replacement(type):
            """Where the original is a class, annotations and `isinstance` go on working."""

            def __call__(cls) -> object:
                return own() if resident.get() else original()

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, Lock | type(original()))

        return Replacement(original.__name__, (), {})

    return wrapper


# Worker threads


def _starting(original: Any) -> object:
    def start_thread_soon(fn: Callable[[], object], deliver: Deliver, name: str | None) -> None:
        def watched() -> object:
            SLEEP.watch_this_thread()
            return fn()

        if process := resident.get():
            SLEEP.replace()  # in case `fn` is about to call the real one
            process.threads.start(watched, deliver, name)
        else:
            original(fn, deliver, name)

    return start_thread_soon


def _limiting(original: Any) -> object:
    return lambda: process.threads.limiter if (process := resident.get()) else original()


class _Answer:
    """The queue through which `trio.from_thread` gets the outcome of its call."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._answered = trio.Event()

    def put_nowait(self, result: object) -> None:
        self._result = result
        self._answered.set()

    def get(self) -> Any:
        self._worker.wait_for_answer(self._answered)
        self._worker.check_alive()
        return self._result


def _calling_back(original: Any) -> object:
    def send(token: object, message: object) -> object:
        worker = local.worker
        if worker is None or not isinstance(token, trio.lowlevel.TrioToken | None):
            return original(token, message)
        worker.check_alive()
        redirect_answer(message, answer := _Answer(worker))
        # trio would use a system task, which no freeze or crash of this process would reach.
        if task := as_own_task(token, message):
            worker.run_task(task)
            return answer.get().unwrap()
        return original(token, message)

    return send


_making_locks = _making(Lock)
_making_reentrant_locks = _making(lambda: vars(threading)["_PyRLock"]())


def thread_replacements() -> list[tuple[object, str, Callable[[Any], object]]]:
    start, limiter, call_back = thread_hooks()
    return [
        (*start, _starting),
        (*limiter, _limiting),
        (trio.to_thread, "current_default_thread_limiter", _limiting),
        (*call_back, _calling_back),
        (threading, "Lock", _making_locks),
        (threading, "_allocate_lock", _making_locks),  # what a `Condition` waits on
        (threading, "_CRLock", _making_reentrant_locks),
    ]
