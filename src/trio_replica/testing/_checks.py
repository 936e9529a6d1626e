"""`Simulation.always`: checks that must hold in every state that the nodes pass through."""

import contextvars
import inspect
from collections.abc import Callable

import trio


class Checks(trio.abc.Instrument):
    """Runs the checks after each step of any task, since only a step runs the user's code.

    The instrument is installed with the first check, so other simulations pay nothing for it.
    """

    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self._fail = fail
        self._checks: list[tuple[Callable[[], object], contextvars.Context]] = []

    def add(self, check: Callable[[], object]) -> None:
        if not callable(check):
            raise TypeError(f"pass a function, as in sim.always(check), not {check!r}")
        if inspect.iscoroutinefunction(check) or inspect.isasyncgenfunction(check):
            raise _not_plain(check)
        if not self._checks:
            trio.lowlevel.add_instrument(self)
        self._checks.append((check, contextvars.copy_context()))

    def run(self) -> None:
        for check, context in self._checks:
            try:
                if (result := context.run(check)) is not None:
                    _judge(check, result)
            except BaseException as error:  # `pytest.fail()` raises no `Exception`
                self.close()
                error.add_note(f"Raised by the check {_name(check)}, given to sim.always().")
                self._fail(error)
                return

    def close(self) -> None:
        if self._checks:
            self._checks = []
            trio.lowlevel.remove_instrument(self)

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.run()


def _judge(check: object, result: object) -> None:
    """Catch the checks that could otherwise never fail, such as `lambda: len(leaders) <= 1`."""
    if result is False:
        raise AssertionError(f"{_name(check)} returned False")
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise _not_plain(check)


def _not_plain(check: object) -> TypeError:
    return TypeError(
        f"sim.always() needs a plain function, and {_name(check)} is async or a generator. "
        "A check runs between the steps of tasks, so it cannot wait"
    )


def _name(check: object) -> str:
    return f"{getattr(check, '__name__', type(check).__name__)}()"
