"""Every use of trio's private names. Tests guard each, so a new trio cannot break one quietly."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import trio
from trio.lowlevel import Abort, Task

THREAD_STARTER = trio._threads, "start_thread_soon"


def _generator_cell(context_manager: Any) -> object:
    """Where a function that `contextlib.contextmanager` made keeps its generator function."""
    generator = getattr(context_manager, "__wrapped__", None)
    cells = context_manager.__closure__ or ()
    return next((cell for cell in cells if cell.cell_contents is generator), None)


# Replacing the name in `trio` would miss code that has said `from trio import ...` before.
SIGNAL_RECEIVER = _generator_cell(trio.open_signal_receiver), "cell_contents"

# A stack, though simulations that overlap may leave in any order: the last restores the first's.
_saved_schedulers: list[tuple[bool, Any]] = []


@contextlib.contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """Make the order in which ready tasks run follow from `seed`."""
    scheduler: Any = trio._core._run
    _saved_schedulers.append((scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()))
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(f"scheduler {seed}")
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING, state = _saved_schedulers.pop()
        scheduler._r.setstate(state)


def break_shields(tasks: Iterable[Task], nursery: trio.Nursery) -> None:
    """Let a cancellation of `nursery` reach these tasks, however they are shielded."""
    for task in tasks:
        status: Any = task._cancel_status
        while status is not None and status._scope is not nursery.cancel_scope:
            status._scope.shield = False
            status = status.parent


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
