"""Which seed is in force."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import trio
import trio.testing

from ._arguments import check_seed
from ._trio_internals import seeded_scheduling

T = TypeVar("T")

ambient_seed: ContextVar[int | None] = ContextVar("ambient_seed", default=None)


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
