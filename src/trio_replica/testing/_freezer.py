"""Stopping one node's tasks while all the others run, as SIGSTOP does to a process."""

from collections.abc import Callable

import trio

from .._net.seam import Network, simulated_network
from ._trio_internals import postpone_step


class Freezer(trio.abc.Instrument):
    """Looks at each task as it is about to run, and holds back those of a frozen process.

    A task belongs to the process whose network it uses, which it inherits from the task that
    spawned it. The instrument is installed only while something is frozen, so that other
    simulations pay nothing for it.
    """

    def __init__(self) -> None:
        self._postponed: dict[Network | None, list[Callable[[], None]]] = {}

    def is_frozen(self, process: Network) -> bool:
        return process in self._postponed

    def freeze(self, process: Network) -> None:
        if not self._postponed:
            trio.lowlevel.add_instrument(self)
        self._postponed.setdefault(process, [])

    def thaw(self, process: Network) -> None:
        # They all become ready at once, so the scheduler shuffles them like any other batch.
        for resume in self._postponed.pop(process):
            resume()
        if not self._postponed:
            trio.lowlevel.remove_instrument(self)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        postponed = self._postponed.get(task.context.get(simulated_network))
        if postponed is not None:
            postponed.append(postpone_step(task))
