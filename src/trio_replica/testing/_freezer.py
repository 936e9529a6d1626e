"""Stopping one node's tasks while all the others run, as SIGSTOP does to a process."""

from collections.abc import Callable

import trio

from .._net.seam import Network, simulated_network
from ._trio_internals import postpone_step


class Freezer(trio.abc.Instrument):
    """Looks at each task that is about to run, and holds it if its process is frozen or blocked.

    A task belongs to the process whose network it uses, which it inherits from the task that
    spawned it. The instrument is installed only while something is frozen, so that other
    simulations pay nothing for it.
    """

    def __init__(self) -> None:
        self._postponed: dict[Network | None, list[Callable[[], None]]] = {}
        self._frozen: set[Network] = set()
        self._blocked: set[Network] = set()  # in `time.sleep`

    def is_frozen(self, process: Network) -> bool:
        return process in self._frozen

    def freeze(self, process: Network) -> None:
        self._frozen.add(process)
        self._hold(process)

    def thaw(self, process: Network) -> None:
        self._frozen.remove(process)
        self._release(process)

    def block(self, process: Network) -> None:
        self._blocked.add(process)
        self._hold(process)

    def unblock(self, process: Network) -> None:
        self._blocked.discard(process)
        self._release(process)

    def _hold(self, process: Network) -> None:
        if not self._postponed:
            trio.lowlevel.add_instrument(self)
        self._postponed.setdefault(process, [])

    def _release(self, process: Network) -> None:
        if process in self._frozen or process in self._blocked or process not in self._postponed:
            return
        # They all become ready at once, so the scheduler shuffles them like any other batch.
        for resume in self._postponed.pop(process):
            resume()
        if not self._postponed:
            trio.lowlevel.remove_instrument(self)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        postponed = self._postponed.get(task.context.get(simulated_network))
        if postponed is not None:
            postponed.append(postpone_step(task))
