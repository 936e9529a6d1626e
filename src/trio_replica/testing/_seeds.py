"""Which seed is in force."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

import trio
import trio.testing

from .._util.seconds import check_seconds
from ._chaos import shrink as shrinking
from ._report.story import reporting
from ._trio_internals import seeded_scheduling

T = TypeVar("T")
Args = TypeVarTuple("Args")

ambient_seed: ContextVar[int | None] = ContextVar("ambient_seed", default=None)


def check_seed(seed: object) -> None:
    if not isinstance(seed, int) or isinstance(seed, bool):
        raise TypeError(f"seed must be an integer, not {seed!r}")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the scheduler, and every simulation that is opened without a seed of its own."""
    token = ambient_seed.set(seed)
    try:
        with seeded_scheduling(seed):
            yield
    finally:
        ambient_seed.reset(token)


def run(async_fn: Callable[[*Args], Awaitable[T]], *args: *Args, seed: int, shrink: float = 0) -> T:
    """Run `async_fn(*args)` as `trio.run` does, with an autojumping mock clock and a seed.

    This is how to use `open_simulation` without pytest. A seed replays the same run, on the same
    versions of trio and trio-replica, if your own code is deterministic::

        for seed in range(100):
            run(my_story, seed=seed)

    Args:
        seed: Decides the order of tasks, and seeds each simulation that has no seed of its own.
        shrink: If a run that used `chaos` fails, run it again with fewer faults for up to this
            many real seconds, and add the smallest case to the exception as a note.
    """
    check_seed(seed)
    check_seconds("shrink", shrink, may_be_zero=True)

    def once() -> T:
        with seeded(seed), reporting():
            return trio.run(async_fn, *args, clock=trio.testing.MockClock(autojump_threshold=0))

    def again() -> BaseException | None:
        try:
            with shrinking.silenced():
                once()
        except (Exception, SystemExit) as error:
            return error
        return None

    calls_before = shrinking.calls
    try:
        return once()
    except (Exception, SystemExit) as error:
        if not shrink or (failed := shrinking.latest) is None or failed.number < calls_before:
            raise
        failure = error
    # Outside the handler, or each rerun's exceptions would have this one as their context.
    search = shrinking.Search(failed, failed.number - calls_before, failure, again, shrink)
    failure.add_note(search.run().text)
    raise failure
