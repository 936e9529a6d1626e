"""Which seed is in force, and making trio's scheduler follow it."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import trio
import trio.testing

T = TypeVar("T")

ambient_seed: ContextVar[int | None] = ContextVar("ambient_seed", default=None)

# A stack, though simulations that overlap may leave in any order: the last restores the first's.
_saved_schedulers: list[tuple[bool, Any]] = []


def check_seed(seed: object) -> None:
    if not isinstance(seed, int) or isinstance(seed, bool):
        raise TypeError(f"seed must be an integer, not {seed!r}")


@contextlib.contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """trio has no public way to do this, so it is done here alone, and a test guards it."""
    scheduler: Any = trio._core._run
    _saved_schedulers.append((scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()))
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(f"scheduler {seed}")
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING, state = _saved_schedulers.pop()
        scheduler._r.setstate(state)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the scheduler, and every simulation that is opened without a seed of its own."""
    token = ambient_seed.set(seed)
    try:
        with seeded_scheduling(seed):
            yield
    finally:
        ambient_seed.reset(token)


def run(async_fn: Callable[..., Awaitable[T]], *args: object, seed: int) -> T:
    """`trio.run` with an autojumping mock clock and seeded scheduling, for use without pytest.

    A seed replays the same whole run, on the same version of trio.
    """
    check_seed(seed)
    with seeded(seed):
        return trio.run(async_fn, *args, clock=trio.testing.MockClock(autojump_threshold=0))
