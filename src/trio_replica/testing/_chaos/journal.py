"""The link between a call of `chaos`, deep inside a test, and whoever reruns that test.

The state is global, so that the pytest plugin need not import anything before a test has used
chaos. Simulations seed trio's global scheduler, so no two can run in different threads anyway.
"""

import contextlib
import dataclasses
import signal
from collections.abc import Iterator
from typing import Any

import trio

from . import script
from .arguments import Settings
from .driver import Driver, Verbs
from .plan import Plan
from .script import Caller, Story
from .steps import ChaosResult


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """One call of `chaos`, as plain data."""

    number: int  # It counts the calls in this process.
    seed: int
    plan: Plan
    timescale: float
    landed: dict[int, float]  # when each fault of the plan hit something, by index
    story: Story
    caller: Caller


calls = 0
latest: Entry | None = None
_substitutes: dict[int, Plan | Story] = {}


@contextlib.contextmanager
def substituting(later_calls: int, substitute: Plan | Story) -> Iterator[int]:
    """Let `later_calls` calls of `chaos` pass, and give the next one this. Yields its number."""
    number = calls + later_calls
    _substitutes[number] = substitute
    try:
        yield number
    finally:
        del _substitutes[number]


async def run_chaos(sim: Verbs, settings: Settings, plan: Plan, caller: Caller) -> ChaosResult:
    global calls, latest
    number, calls = calls, calls + 1
    substitute = _substitutes.get(number, plan)
    if isinstance(substitute, Story):
        namespace: dict[str, Any] = {"sim": sim, "trio": trio, "signal": signal}
        namespace |= {"async_fn": settings.async_fn, "args": settings.args}
        await script.perform(substitute, namespace)
        nodes = tuple(node for _, node in sorted(namespace["nodes"].items()))
        return ChaosResult(nodes, tuple(substitute.steps))

    driver, began, result = Driver(sim, settings, substitute), trio.current_time(), None
    try:
        result = await driver.run()
        return result
    finally:
        story = script.story(began, driver.steps, trio.current_time(), driver.finding, bool(result))
        latest = Entry(
            number, sim.seed, substitute, settings.timescale, driver.landed, story, caller
        )
