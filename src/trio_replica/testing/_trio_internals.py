"""Every use of trio's private names. Tests guard each, so a new trio cannot break one quietly.

None is touched on import. A trio that lacks one fails only as a simulation opens.
"""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn

import outcome
import trio
from trio.lowlevel import Abort, Task

from ._errors import SimulationError, Unwind

NEWEST_TESTED = "0.35"
_WAITING = "trio._core._traps", "trio._core._parking_lot"  # Every wait ends in these modules.

# `task` stands for the current task.
NEEDED = (
    "trio.Cancelled._create",
    "trio.Nursery._nested_child_finished",
    "trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING",
    "trio._core._run._r",
    "trio._core._run.GLOBAL_RUN_CONTEXT.runner.clock._virtual_base",
    "trio._core._run.GLOBAL_RUN_CONTEXT.runner.clock_autojump_threshold",
    "trio._core._run.GLOBAL_RUN_CONTEXT.runner.deadlines.next_deadline",
    "trio._core._run.GLOBAL_RUN_CONTEXT.runner.runq",
    "trio._core._run.GLOBAL_RUN_CONTEXT.runner.waiting_for_idle",
    "trio._sync",
    "trio._threads.PARENT_TASK_DATA",
    "trio._threads.Run.run_system",
    "trio._threads.RunSync.run_sync",
    "trio._threads._send_message_to_trio",
    "trio._threads.current_default_thread_limiter",
    "trio._threads.start_thread_soon",
    "trio.open_signal_receiver.__wrapped__",
    "task._abort_func",
    "task._attempt_abort",
    "task._cancel_status._scope",
    "task._cancel_status.parent",
    "task._next_send",
    "task._next_send_fn",
)


def check_trio() -> None:
    roots = {"trio": trio, "task": trio.lowlevel.current_task()}
    for path in NEEDED:
        root, *names = path.split(".")
        try:
            functools.reduce(getattr, names, roots[root])
        except AttributeError:
            raise SimulationError(
                f"the simulation cannot run on trio {trio.__version__}, which lacks {path}. "
                f"Upgrade trio-replica, or: pip install 'trio=={NEWEST_TESTED}.*'"
            ) from None


def thread_hooks() -> list[tuple[object, str]]:
    """How `trio.to_thread` starts a thread and finds its limiter, and how a thread calls back."""
    names = "start_thread_soon", "current_default_thread_limiter", "_send_message_to_trio"
    return [(trio._threads, name) for name in names]


def redirect_answer(message: Any, queue: object) -> None:
    """Make a call from a thread put its outcome in `queue`, and `get()` it from there."""
    object.__setattr__(message, "queue", queue)


def as_own_task(token: object, message: Any) -> Callable[[], Awaitable[None]] | None:
    """The call from this thread as an async function, unless the task that waits will run it."""
    if token is None and not trio._threads.PARENT_TASK_DATA.abandon_on_cancel:
        return None

    async def run() -> None:
        if isinstance(message, trio._threads.Run):
            await message.run_system()
        else:
            message.run_sync()

    return run


def _generator_cell(context_manager: Any) -> object:
    """Where a function that `contextlib.contextmanager` made keeps its generator function."""
    generator = getattr(context_manager, "__wrapped__", None)
    cells = context_manager.__closure__ or ()
    return next((cell for cell in cells if cell.cell_contents is generator), None)


def signal_receiver() -> tuple[object, str]:
    """Replacing the name in `trio` would miss code that has said `from trio import ...` before."""
    return _generator_cell(trio.open_signal_receiver), "cell_contents"


# A stack, though simulations that overlap may leave in any order: the last restores the first's.
_saved_schedulers: list[tuple[bool, Any]] = []


@contextlib.contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """Make the order in which ready tasks run follow from `seed`."""
    try:
        scheduler: Any = trio._core._run
        saved = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
    except AttributeError:  # This is for `check_trio` to report, if a simulation is opened.
        saved = None
    if saved is None:
        yield
        return
    _saved_schedulers.append(saved)
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(f"scheduler {seed}")
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING, state = _saved_schedulers.pop()
        scheduler._r.setstate(state)


class RunLoop:
    """trio's scheduler, as it stands during `Instrument.after_io_wait`."""

    def __init__(self) -> None:
        self._runner: Any = trio._core._run.GLOBAL_RUN_CONTEXT.runner
        self.ready_tasks: Sized = self._runner.runq

    def jump_if_idle(self, at_most_to: float) -> None:
        """Move the clock to the next deadline, if trio is about to do so itself."""
        runner = self._runner
        if runner.runq or runner.waiting_for_idle or runner.clock_autojump_threshold:
            return
        seconds = min(at_most_to, runner.deadlines.next_deadline()) - runner.clock.current_time()
        if 0 < seconds < math.inf:
            runner.clock.jump(seconds)


def quick_reading(clock: trio.abc.Clock) -> Callable[[], float]:
    """`current_time` for a mock clock that only jumps, without its arithmetic on the real time."""
    return functools.partial(getattr, clock, "_virtual_base")


def break_shields(tasks: Iterable[Task], scope: trio.CancelScope) -> None:
    """Let a cancellation of `scope` reach these tasks, however they are shielded."""
    for task in tasks:
        status: Any = task._cancel_status
        while status is not None and status._scope is not scope:
            status._scope.shield = False
            status = status.parent


def cancel_step(task: Task) -> bool:
    """Make the wait of a task that is about to run raise `Cancelled`, however it has ended.

    Call this from `Instrument.before_task_step`, for a task in a cancelled scope. Returns `False`
    if the step is only a part of a longer wait, and was left alone.
    """
    error: BaseException = trio.Cancelled._create(source="explicit")
    result = task._next_send
    if result is None:  # It has yet to begin.
        task._next_send_fn, task._next_send = task.coro.throw, error
        return True
    # Some of trio's own waits count on not being cancelled once they have succeeded.
    if isinstance(result, outcome.Value):
        frames = [frame for frame, _ in task.iter_await_frames()]
        waiter = [frame for frame in frames if frame.f_globals.get("__name__") not in _WAITING][-1]
        if waiter.f_code is trio.Nursery._nested_child_finished.__code__:
            task.child_nurseries[-1]._pending_excs.append(error)  # It must close in good order.
            return True
        is_the_threads_result = isinstance(result.value, outcome.Outcome)
        if waiter.f_globals is vars(trio._threads) and not is_the_threads_result:
            return False  # It is serving a call from its thread, which cannot unwind unanswered.
        if waiter.f_globals is vars(trio._sync):
            error = _give_back(waiter.f_locals) or error
    task._next_send = outcome.Error(error)
    return True


def _give_back(variables: Mapping[str, Any]) -> Unwind | None:
    """Release what a call has acquired, since its caller will never learn that it has."""
    match variables["self"]:
        case trio.CapacityLimiter() as limiter:
            limiter.release_on_behalf_of(variables["borrower"])
            return Unwind()  # A limiter would take `Cancelled` to mean that it had given nothing.
        case trio.Lock() | trio.StrictFIFOLock() | trio.Semaphore() | trio.Condition() as lock:
            lock.release()
    return None


def interrupt_wait(task: Task, raise_error: Callable[[], NoReturn]) -> None:
    """End the task's wait as trio does for Ctrl-C, despite shields. Nothing if it is not waiting.

    The wait decides when to call `raise_error`, and some never do.
    """
    if task._abort_func is not None:
        task._attempt_abort(raise_error)


def postpone_step(task: Task) -> Callable[[], None]:
    """Put a task that is about to run to sleep instead. Returns a function that lets it run.

    Call this from `Instrument.before_task_step`. The task itself notices nothing: it is later
    resumed with the very value or exception that it would have received now.
    """
    step = task._next_send_fn, task._next_send
    task._next_send_fn = _ask_to_sleep

    def resume() -> None:
        trio.lowlevel.reschedule(task)
        task._next_send_fn, task._next_send = step

    return resume


@trio.lowlevel.enable_ki_protection
def _ask_to_sleep(_: object) -> object:
    """What a task yields to the scheduler when it waits and refuses to be cancelled."""
    waiting = trio.lowlevel.wait_task_rescheduled(lambda _: Abort.FAILED)  # noqa: ASYNC105
    with contextlib.closing(waiting):
        return waiting.send(None)
