"""What the simulation does to the tasks of a process that trio alone cannot.

All processes share one event loop, so no call may really block it. Instead each task has a stack
of its own, a greenlet. In `time.sleep` the task waits on that stack, halfway through a function
that is not async, while a `Freezer` holds back the other tasks of its process.
"""

import os
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn, cast

import greenlet
import trio
from trio.lowlevel import Task

from .._net.seam import Network, simulated_network
from .._util.groups import leaves
from ._trio_internals import break_shields, cancel_step, interrupt_wait, postpone_step

_LIBRARIES = ("contextlib", "outcome", "pytest_trio", "trio", "trio_replica")


class Suspendable:
    """Takes the place of a task's coroutine, and runs that on a stack of its own."""

    _loop: greenlet.greenlet  # the stack on which trio's scheduler runs

    def __init__(self, coroutine: Any, idle_stacks: list[greenlet.greenlet]) -> None:
        self._coroutine = coroutine
        self._idle_stacks = idle_stacks  # A new stack is costly, and each dial has several tasks.
        self._stack: greenlet.greenlet | None = None
        self._end: list[BaseException] = []  # its exception, or its result in a `StopIteration`

    def __getattr__(self, name: str) -> Any:
        """trio looks at the coroutine's frames, to tell where it waits and to handle Ctrl-C."""
        return getattr(self._coroutine, name)

    def send(self, value: object) -> Any:
        self._loop = greenlet.getcurrent()
        if self._stack is None:
            self._stack = self._idle_stacks.pop() if self._idle_stacks else _new_stack()
            value = self
        if not self._coroutine.cr_running:  # In a blocking call, it may be inside `Context.run`.
            self._stack.gr_context = self._loop.gr_context  # trio may change a task's context.
        request = self._stack.switch(value)
        if self._end:
            self._stack.gr_context = None  # No cycle through a waiting stack is ever collected.
            self._idle_stacks.append(self._stack)
            raise self._end.pop()
        return request

    def throw(self, error: BaseException) -> Any:
        if self._stack is None:
            return self._coroutine.throw(error)
        return self.send(error)

    def run(self) -> greenlet.greenlet:
        """Run the task to its end, on the current stack. Returns the stack to go back to."""
        try:
            self._end.append(StopIteration(self.wait(self._coroutine)))
        except BaseException as error:
            self._end.append(error)
        return self._loop

    def wait(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """The same as `await`, for any code that runs on this stack."""
        value: Any = None
        try:
            while True:
                is_an_error = isinstance(value, BaseException)  # Otherwise it is an `Outcome`.
                request = coroutine.throw(value) if is_an_error else coroutine.send(value)
                value = self._loop.switch(request)
        except StopIteration as stop:
            return stop.value


def _new_stack() -> greenlet.greenlet:
    """It runs each `Suspendable` that it is sent, and between them keeps nothing alive."""

    def serve(loop: greenlet.greenlet) -> NoReturn:
        while True:
            loop = loop.switch().run()

    stack = greenlet.greenlet(serve)
    stack.switch(greenlet.getcurrent())
    return stack


class MakeSuspendable(trio.abc.Instrument):
    """Gives a `Suspendable` to each new task for which `variable` is set."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable
        self._idle_stacks: list[greenlet.greenlet] = []

    def task_spawned(self, task: Task) -> None:
        if task.context.get(self._variable) and not isinstance(task.coro, Suspendable):
            task.coro = cast(Any, Suspendable(task.coro, self._idle_stacks))


class Freezer(trio.abc.Instrument):
    """Looks at each task that is about to run, and holds it if its process is stalled.

    A task belongs to the process whose network it uses, which it inherits from the task that
    spawned it. The instrument is installed only during a stall, so that other steps pay nothing.
    """

    def __init__(self, process: Network) -> None:
        self.frozen = False
        self.blocker: Task | None = None  # It is in `time.sleep`, and alone may go on.
        self._process = process
        self._postponed: list[Callable[[], None]] = []

    def set_frozen(self, frozen: bool) -> None:
        self._change(frozen, self.blocker)

    def set_blocker(self, task: Task | None) -> None:
        self._change(self.frozen, task)

    def _change(self, frozen: bool, blocker: Task | None) -> None:
        if self.frozen or self.blocker:
            trio.lowlevel.remove_instrument(self)
            # They all become ready at once, so the scheduler shuffles them like any other batch.
            for resume in self._postponed:
                resume()
            self._postponed.clear()
        self.frozen, self.blocker = frozen, blocker
        if frozen or blocker:
            trio.lowlevel.add_instrument(self)

    def before_task_step(self, task: Task) -> None:
        is_ours = task.context.get(simulated_network) is self._process
        if is_ours and (self.frozen or task is not self.blocker):
            self._postponed.append(postpone_step(task))


class Killer(trio.abc.Instrument):
    """Keeps the tasks of a dead process from going on, even those whose waits were already over.

    As an instrument, this is installed until each has taken its next step.
    """

    def __init__(self, main: Task, scope: trio.CancelScope) -> None:
        """`scope` is round all that `main` does, and has been cancelled."""
        # A task that kills its own process is not waiting.
        running = trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None
        waiting = [task for task in family(main) if task is not running]
        self._tasks = set(waiting)
        break_shields(waiting, scope)
        if self._tasks:
            trio.lowlevel.add_instrument(self)

    def before_task_step(self, task: Task) -> None:
        if task in self._tasks and cancel_step(task):
            self.task_exited(task)

    def task_exited(self, task: Task) -> None:
        self._tasks.discard(task)
        if not self._tasks:
            trio.lowlevel.remove_instrument(self)


class Interrupter(trio.abc.Instrument):
    """Ctrl-C for one process: raises `KeyboardInterrupt` where `target()` next waits.

    trio does the same to its main task when SIGINT finds it idle. As an instrument, this is
    installed only while an interrupt has yet to be raised.
    """

    def __init__(self, target: Callable[[], Task | None]) -> None:
        self._target = target
        self._owed = False
        self._raised: list[BaseException] = []

    def interrupt(self) -> None:
        self._owed = True
        trio.lowlevel.add_instrument(self)
        self.after_task_step(None)

    def withdraw(self) -> bool:
        """Raise no interrupt after all. Returns whether one was owed."""
        owed, self._owed = self._owed, False
        if owed:
            trio.lowlevel.remove_instrument(self)
        return owed

    def raised(self, error: BaseException) -> bool:
        """Whether `error` holds an interrupt from here, as opposed to a real Ctrl-C."""
        return any(leaf in self._raised for leaf in leaves(error))

    def after_task_step(self, task: Task | None) -> None:
        if target := self._target():
            interrupt_wait(target, self._raise)

    def _raise(self) -> NoReturn:
        self.withdraw()
        self._raised.append(KeyboardInterrupt())
        raise self._raised[-1]


# Where tasks and threads wait


def family(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from family(child)


def waiting_at(task: Task) -> str | None:
    """The innermost line of the user's own code, and what it has called."""
    return _own_line(reversed(list(task.iter_await_frames())))


def calling_line(frame: FrameType | None) -> str | None:
    """The same for code that is not async: `frame` is its innermost."""
    return _own_line(traceback.walk_stack(frame)) if frame else None


def _own_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """`frames` go from the innermost outwards."""
    called = "a call"
    for frame, line in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        name = frame.f_code.co_name
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            return f"{called} at {os.path.basename(frame.f_code.co_filename)}:{line} in {name}"
        if name == "__aexit__":
            called = "the end of an `async with`"
        elif not name.startswith("_"):
            called = name
    return None
