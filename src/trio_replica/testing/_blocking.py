"""What `time`, locks and `trio.to_thread` do on a node. Elsewhere they are the real ones."""

import _thread
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import trio

from ._patching import StandIn, Wrapping, on_nodes
from ._runner import _Runner, resident
from ._threads import Deliver, Worker, local
from ._trio_internals import as_own_task, quick_reading, redirect_answer, thread_hooks

_UPTIME = 100_000  # what `time.monotonic()` shows when trio's clock shows 0

# Code that reads the clock so often at one instant is waiting for it to move. From then on, each
# reading takes some time.
_MOST_READINGS = 100_000
_SPIN_SECONDS = 0.01


# Sleeping and reading the clock


def sleep(process: _Runner, seconds: float, /) -> object:
    if not 0 <= seconds < math.inf:
        return NotImplemented  # The real one raises the right error, at once.
    if seconds or local.worker:
        process._block(float(seconds))
    else:
        _count_reading(process)
    return None


def _count_reading(process: _Runner) -> None:
    now = process._cluster.timers.now
    read_at, count = process._clock_readings
    count = count + 1 if now() == read_at else 1
    if count > _MOST_READINGS:
        process._block(_SPIN_SECONDS)
    process._clock_readings = now(), count


def _read_clock(name: str, process: _Runner) -> object:
    # A log record is about the test run, so it keeps the real time.
    if sys._getframe(2).f_globals.get("__name__") == "logging":
        return NotImplemented
    _count_reading(process)
    cluster = process._cluster
    start = cluster.epoch if name.startswith("time") else _UPTIME
    if name.endswith("_ns"):
        return start * 10**9 + round(cluster.timers.now() * 1e9)
    return start + cluster.timers.now()


# Locks, of which `threading` and `queue` build everything else that waits


class Lock:
    """Whoever finds it taken waits in virtual time. It may outlive the simulation."""

    def __init__(self) -> None:
        self._real = _thread.allocate_lock()
        self._waiters: dict[trio.Event, _Runner] = {}

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        process = resident.get()
        if process is None or not blocking or (timeout <= 0 and timeout != -1):
            return self._real.acquire(blocking, timeout)
        now = process._cluster.timers.now
        deadline = math.inf if timeout == -1 else now() + timeout
        while not self._real.acquire(blocking=False):
            if now() >= deadline:
                return False
            released = trio.Event()
            self._waiters[released] = process
            try:
                process._block(deadline - now(), released)
            finally:
                del self._waiters[released]
        return True

    def release(self) -> None:
        self._real.release()
        for released, process in list(self._waiters.items()):
            process._token.run_sync_soon(released.set)  # We may be in any thread.

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


class _LockStandIn(StandIn):
    """From Python 3.13, `threading.Lock` is a class. Annotations and `isinstance` go on working."""

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Lock | _thread.LockType)

    def __or__(self, other: Any) -> object:
        return _thread.LockType | other

    __ror__ = __or__


def _make_lock(process: _Runner) -> Lock:
    return Lock()


def _make_rlock(process: _Runner) -> object:
    return vars(threading)["_PyRLock"]()  # It is built on `threading._allocate_lock`.


# Worker threads


def _start_thread(
    process: _Runner, fn: Callable[[], object], deliver: Deliver, name: str | None
) -> None:
    process._threads.start(fn, deliver, name)


def _default_limiter(process: _Runner) -> trio.CapacityLimiter:
    return process._threads.limiter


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


STAND_INS = [
    StandIn(time, "sleep", sleep),
    _LockStandIn(threading, "Lock", _make_lock),
    *(
        StandIn(time, clock + unit, partial(_read_clock, clock + unit))
        for clock in ("monotonic", "perf_counter", "time")
        for unit in ("", "_ns")
    ),
]


def wrappings() -> Iterator[Wrapping]:
    clock = trio.lowlevel.current_clock()
    yield clock, "current_time", lambda _: quick_reading(clock)
    start, limiter, call_back = thread_hooks()
    yield *start, on_nodes(_start_thread)
    yield *limiter, on_nodes(_default_limiter)
    yield trio.to_thread, "current_default_thread_limiter", on_nodes(_default_limiter)
    yield *call_back, _calling_back
    yield threading, "_allocate_lock", on_nodes(_make_lock)  # what a `Condition` waits on
    yield threading, "_CRLock", on_nodes(_make_rlock)
