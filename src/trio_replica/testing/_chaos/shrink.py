"""Finding the fewest and plainest faults that still cause a failure.

Each candidate is a plan, and is judged by running the whole test again with it. At the end the
lines that are to be printed are themselves run in place of chaos, to see that they fail alike.

The call of `chaos` is deep inside the test, so global state links it with whoever reruns the test.
That also spares the pytest plugin any import before a test has used chaos. Simulations seed trio's
global scheduler, so no two can run in different threads anyway.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import signal
import sys
import textwrap
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple

import trio

from ..._util.groups import leaves
from .driver import Driver, Settings, Verbs
from .plan import Fault, Plan
from .steps import FILENAME, ChaosResult, Script, names_at

Rerun = Callable[[], BaseException | None]


# Recording the calls


class Entry(NamedTuple):
    """One call of `chaos`, as plain data."""

    number: int  # It counts the calls in this process.
    seed: int
    plan: Plan
    timescale: float
    landed: dict[int, float]  # when each fault of the plan hit something, by index
    script: Script
    caller: tuple[str, int]  # the file and the line


calls = 0
latest: Entry | None = None
exercised = Counter[str]()  # by all the calls that passed
_substitutes: dict[int, Plan | Script] = {}


@contextlib.contextmanager
def substituting(later_calls: int, substitute: Plan | Script) -> Iterator[int]:
    """Let `later_calls` calls of `chaos` pass, and give the next one this. Yields its number."""
    number = calls + later_calls
    _substitutes[number] = substitute
    try:
        yield number
    finally:
        _substitutes.pop(number, None)  # The test that is rerun may have used this too.


async def run_chaos(
    sim: Verbs, settings: Settings, plan: Plan, caller: tuple[str, int]
) -> ChaosResult:
    global calls, latest
    number, calls = calls, calls + 1
    substitute = _substitutes.get(number, plan)
    if isinstance(substitute, Script):
        namespace: dict[str, Any] = {"sim": sim, "trio": trio, "signal": signal}
        namespace |= {"async_fn": settings.async_fn, "args": settings.args}
        await substitute.perform(namespace)
        nodes = tuple(node for _, node in sorted(namespace["nodes"].items()))
        return ChaosResult(nodes, tuple(substitute.steps))

    driver, result = Driver(sim, settings, substitute), None
    try:
        result = await driver.run()
        exercised.update(result._exercised)
        return result
    finally:
        latest = None
        if script := driver.script(returned=result is not None):
            timescale = settings.timescale
            latest = Entry(number, sim.seed, substitute, timescale, driver.landed, script, caller)


# Judging a rerun

# These are between a test and its failure in one run, and not in the next.
_MACHINERY = re.compile(
    r"(trio_replica\.testing|_trio_replica_pytest|_pytest|pluggy|pytest_trio|trio|outcome)(\.|$)"
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DETAILS = re.compile(r"""[:\n'"(\[{<].*""", re.DOTALL)


def likeness(error: BaseException) -> frozenset[object]:
    """Equal for errors of one type, raised by the same lines, whose messages begin alike.

    A smaller plan may well fail for another reason, and showing that would send the reader after
    the wrong bug. But ranks, pids, times and values change from run to run, and must not count.
    """
    return frozenset(
        (type(leaf), _lines(leaf), _opening_words(leaf), str(getattr(leaf, "reason", "")))
        for leaf in leaves(error)
    )


def _lines(error: BaseException) -> tuple[tuple[str, int], ...]:
    return tuple(
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename != FILENAME
        and not _MACHINERY.match(frame.f_globals.get("__name__", ""))
    )


def _opening_words(error: BaseException) -> str:
    return _NUMBER.sub("#", _DETAILS.sub("", str(error)))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Keep a rerun from repeating what the first run has printed, logged and warned of.

    Log handlers that are added inside the block, as `caplog`'s is, work as usual.
    """

    def nothing(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w"))
        for stream, number in (sys.stdout, 1), (sys.stderr, 2):
            stream.flush()
            saved = os.dup(number)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, number)
            stack.callback(stream.flush)
            os.dup2(nowhere.fileno(), number)
        stack.enter_context(contextlib.redirect_stdout(nowhere))
        stack.enter_context(contextlib.redirect_stderr(nowhere))
        for handler in logging.root.handlers:
            handler.addFilter(nothing)
            stack.callback(handler.removeFilter, nothing)
        stack.enter_context(warnings.catch_warnings(record=True))
        yield


# Searching


class Shrunk(NamedTuple):
    text: str
    faults: int | None  # `None` if the failure did not come back


class Search:
    """`rerun` runs the test and returns its error. It calls chaos `earlier_calls` times first."""

    def __init__(
        self, failed: Entry, earlier_calls: int, error: BaseException, rerun: Rerun, seconds: float
    ) -> None:
        self._earlier_calls = earlier_calls
        self._likeness = likeness(error)
        self._rerun = rerun
        self._deadline = monotonic() + seconds
        self._longest_run = 0.0
        self._failures = [failed]  # Each is smaller or plainer than the one before.

    @property
    def _best(self) -> Entry:
        return self._failures[-1]

    def run(self) -> Shrunk:
        first = self._best
        if not self._fails(first.plan):
            return Shrunk(
                f"Seed {first.seed} did not fail the same way when it was run again, so it was not "
                "shrunk. Does the test depend on unseeded chance, on real time, or on state that "
                "an earlier run leaves behind?",
                None,
            )
        finished = self._shrink()
        for entry in itertools.islice(reversed(self._failures), 3):
            if self._fails(entry.script):
                return _describe(entry, first, finished, confirmed=True)
        return _describe(self._best, first, finished, confirmed=False)

    def _shrink(self) -> bool:
        """Start afresh from each smaller plan that fails. Returns `False` if time ran out."""
        tried: set[Plan] = set()
        while True:
            for plan in itertools.chain(_fewer(self._best), _plainer(self._best)):
                if plan == self._best.plan or plan in tried:
                    continue
                # Leave time for this run, and for confirming the result.
                if monotonic() + 2 * self._longest_run > self._deadline:
                    return False
                tried.add(plan)
                if self._fails(plan) and latest and latest.plan is plan:
                    self._failures.append(latest)
                    break
            else:
                return True

    def _fails(self, substitute: Plan | Script) -> bool:
        began = monotonic()
        with substituting(self._earlier_calls, substitute) as number:
            error = self._rerun()
        self._longest_run = max(self._longest_run, monotonic() - began)
        return error is not None and calls > number and likeness(error) == self._likeness


def _fewer(entry: Entry) -> Iterator[Plan]:
    """Plans with fewer faults, roughly the boldest first."""
    order = sorted(entry.landed, key=entry.landed.__getitem__)
    count = len(order)

    def keeping(indexes: list[int], *, pinned: bool = False) -> Plan:
        faults = (_pinned(entry, i) if pinned else entry.plan.faults[i] for i in sorted(indexes))
        return dataclasses.replace(entry.plan, faults=tuple(faults))

    if not count:
        return
    yield keeping([])
    for size in range(1, min(count, 4)):  # The last faults before a failure are the likeliest.
        yield keeping(order[-size:])
    size = count // 2
    while size:
        for start in range(0, count, size):
            yield keeping(order[:start] + order[start + size :])
        size //= 2
    # A fault that waits for a cue moves when the fault that gave the cue is gone.
    for index in order:
        yield keeping([other for other in order if other != index], pinned=True)
    if count <= 6:  # Sometimes two can go only together.
        for size in range(1, count - 1):
            for indexes in itertools.combinations(order, size):
                yield keeping(list(indexes))
    yield keeping(order)


def _pinned(entry: Entry, index: int) -> Fault:
    """The fault at the very time at which it landed."""
    at = round(entry.landed[index], 6)
    return dataclasses.replace(entry.plan.faults[index], at=at, cue=None, delay=0)


def _plainer(entry: Entry) -> Iterator[Plan]:
    """Plans with the same faults, but easier to read: earlier, rounder and of simpler kinds."""
    plan, timescale = entry.plan, entry.timescale
    yield dataclasses.replace(plan, starts=(0,) * len(plan.starts))
    yield dataclasses.replace(plan, replacement_delays=(timescale / 10,))
    if not entry.landed:
        return
    pinned = [_pinned(entry, index) for index in sorted(entry.landed)]
    first = min(fault.at for fault in pinned)
    for start in timescale, round(first):
        if start <= round(first):
            moved = (dataclasses.replace(f, at=round(f.at - first + start, 6)) for f in pinned)
            yield dataclasses.replace(plan, faults=tuple(moved))
    for index, fault in enumerate(pinned):
        for plainer in _plainer_faults(fault, timescale):
            if plainer != fault:
                faults = *pinned[:index], plainer, *pinned[index + 1 :]
                yield dataclasses.replace(plan, faults=faults)


def _plainer_faults(fault: Fault, timescale: float) -> Iterator[Fault]:
    if fault.kind == "power_off":
        yield dataclasses.replace(fault, kind="crash")
    yield dataclasses.replace(fault, one_way=False)
    if fault.kind == "slow" and fault.latency:
        yield dataclasses.replace(fault, bytes_per_second=None)
    for digits in 0, 1, 3:
        yield dataclasses.replace(fault, at=round(fault.at, digits))
    if fault.kind not in ("kill_child", "sigterm"):
        for seconds in timescale / 10, timescale / 2, 2 * timescale:
            if seconds < fault.seconds:
                yield dataclasses.replace(fault, seconds=seconds, outlasts=False)
        yield dataclasses.replace(fault, seconds=round(fault.seconds) or fault.seconds)


def _describe(entry: Entry, first: Entry, finished: bool, *, confirmed: bool) -> Shrunk:
    count, before = len(entry.landed), len(first.landed)
    words = f"Seed {entry.seed} fails with {count} fault{'s' * (count != 1)}"
    words += f", down from {before}." if count < before else "."
    if not finished:
        words += " Time ran out, so there may be a smaller case."
    words += f"\nOpen the simulation with seed={entry.seed}, and put this in place of chaos:"
    lines = "\n".join(entry.script.lines(names_at(*first.caller)))
    text = f"{words}\n\n{textwrap.indent(lines, '    ')}"
    if not confirmed:
        text += (
            "\n\nThese are the steps that chaos took, but they did not fail the same way when run "
            "as lines. That happens if the failure depends on on_step."
        )
    return Shrunk(text, count)
