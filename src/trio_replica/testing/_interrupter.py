"""Ctrl-C for one simulated process."""

from typing import NoReturn

import trio

from .._util.groups import leaves
from ._trio_internals import interrupt_wait


class Interrupter(trio.abc.Instrument):
    """Raises `KeyboardInterrupt` in the main task of a process, where that task next waits.

    trio does the same when SIGINT finds it idle. As an instrument, this is installed only while
    an interrupt has yet to be raised.
    """

    def __init__(self) -> None:
        self._task: trio.lowlevel.Task | None = None  # who is owed an interrupt
        self._raised: list[BaseException] = []

    def interrupt(self, task: trio.lowlevel.Task) -> None:
        if self._task is None:
            self._task = task
            trio.lowlevel.add_instrument(self)
        self.after_task_step(task)

    def withdraw(self) -> bool:
        """Raise no interrupt after all. Returns whether one was owed."""
        owed, self._task = self._task is not None, None
        if owed:
            trio.lowlevel.remove_instrument(self)
        return owed

    def raised(self, error: BaseException) -> bool:
        """Whether `error` holds an interrupt from here, as opposed to a real Ctrl-C."""
        return any(leaf in self._raised for leaf in leaves(error))

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if task is self._task:
            interrupt_wait(task, self._raise)

    def _raise(self) -> NoReturn:
        self.withdraw()
        self._raised.append(KeyboardInterrupt())
        raise self._raised[-1]
