"""Rerunning a failed chaos test with fewer faults, and showing the smallest case.

That begins only when the test has been torn down and its outcome is settled. Each rerun is a copy
of the test with fixtures of its own, and no other plugin is given a report of it.
"""

import argparse
import contextlib
import dataclasses
import math
import sys
import time
from collections import deque
from collections.abc import Generator, Hashable
from typing import Any

import pytest

from . import failures

_SHRINK = "trio_replica.testing._chaos.shrink"
_RESULT = "replica_shrunk"  # An attribute of a report, since those travel under xdist.


def chaos_record(name: str, default: Any) -> Any:
    """What chaos has recorded under this name. Nothing is imported if no test has used it."""
    return getattr(sys.modules.get(_SHRINK), name, default)


def add_options(parser: pytest.Parser) -> None:
    parser.getgroup("trio-replica").addoption(
        "--replica-shrink",
        type=_seconds,
        default=20,
        metavar="SECONDS",
        help="real time to spend on shrinking the failures of each chaos test (20; 0 for none)",
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"takes a number of seconds from 0 up, not {text!r}")


@dataclasses.dataclass
class _Progress:
    """What is known of the test that is running."""

    calls_before: int
    error: BaseException | None = None
    nextitem: pytest.Item | None = None


@dataclasses.dataclass
class _Allowance:
    """Shared by all the seeds and parameters of one test function."""

    seconds: float
    seen: set[Hashable] = dataclasses.field(default_factory=set)


class Shrinker:
    def __init__(self, config: pytest.Config) -> None:
        self._seconds = config.getoption("--replica-shrink")
        self._progress = _Progress(0)
        self._rerunning = False
        self._allowances: dict[str, _Allowance] = {}
        self._results: list[dict[str, Any]] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if not self._rerunning:
            self._progress = _Progress(chaos_record("calls", 0))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> None:
        if not self._rerunning:
            self._progress.nextitem = nextitem

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        progress = self._progress
        if call.when == "call" and report.failed and call.excinfo:
            progress.error = call.excinfo.value
        elif call.when == "teardown" and (error := progress.error):
            progress.error = None
            entry = chaos_record("latest", None)
            used_chaos = entry is not None and entry.number >= progress.calls_before
            if used_chaos and type(item) is pytest.Function and not item.config.getoption("usepdb"):
                setattr(report, _RESULT, self._shrink(item, entry, error))

    def _shrink(self, item: pytest.Function, entry: Any, error: BaseException) -> object:
        from trio_replica.testing._chaos.shrink import Search, likeness, silenced
        from trio_replica.testing._seeds import seeded

        function = item.nodeid.removesuffix(item.name) + item.originalname
        allowance = self._allowances.setdefault(function, _Allowance(self._seconds))
        kind = likeness(error)
        if allowance.seconds <= 0 or kind in allowance.seen:
            return None
        allowance.seen.add(kind)

        alike: deque[Any] = deque()  # the simulations of the last rerun that failed the same way

        def rerun() -> BaseException | None:
            nonlocal alike
            # The first run may have had its seed by chance.
            with seeded(entry.seed), failures.collecting(item) as stories:
                raised = _run_copy(item)
            if raised is not None and likeness(raised) == kind:
                alike = stories
            return raised

        began, earlier_calls = time.monotonic(), entry.number - self._progress.calls_before
        self._rerunning = True
        try:
            with silenced():
                shrunk = Search(entry, earlier_calls, error, rerun, allowance.seconds).run()
                # The reruns have set up again what the next test does not share with this one.
                with contextlib.suppress(Exception):
                    item.session._setupstate.teardown_exact(self._progress.nextitem)
        finally:
            self._rerunning = False
            allowance.seconds -= time.monotonic() - began
        return {
            "test": item.nodeid,
            "failure": f"{function} {sorted(map(repr, kind))}",
            "text": "\n\n".join([shrunk.text, *failures.write_smallest(item, alike, error)]),
            "faults": sys.maxsize if shrunk.faults is None else shrunk.faults,
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, _RESULT, None):
            self._results.append(result)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        # Under xdist, several workers may have shrunk the same failure.
        smallest: dict[str, dict[str, Any]] = {}
        for result in sorted(self._results, key=lambda result: (result["faults"], result["test"])):
            smallest.setdefault(result["failure"], result)
        if smallest:
            terminalreporter.section("shrunk chaos")
        for result in smallest.values():
            terminalreporter.write_sep("_", result["test"])
            terminalreporter.write_line(f"{result['text']}\n")


def _run_copy(item: pytest.Function) -> BaseException | None:
    """Set up, call and tear down a copy of the test. Returns what the call raised."""
    copy = pytest.Function.from_parent(
        item.parent,
        name=item.name,
        callspec=getattr(item, "callspec", None),
        fixtureinfo=item._fixtureinfo,
        originalname=item.originalname,
    )
    copy.own_markers[:] = item.own_markers

    def phase(when: Any, **arguments: object) -> pytest.CallInfo[None]:
        hook = getattr(copy.ihook, f"pytest_runtest_{when}")
        stops = KeyboardInterrupt, pytest.exit.Exception
        return pytest.CallInfo.from_call(lambda: hook(item=copy, **arguments), when, stops)

    setup = phase("setup")
    # `tmp_path` cannot be torn down unless its plugin has seen a report.
    plugins = item.config.pluginmanager
    others = plugins.get_plugins() - {plugins.get_plugin("runner"), plugins.get_plugin("tmpdir")}
    plugins.subset_hook_caller("pytest_runtest_makereport", others)(item=copy, call=setup)
    raised = None if setup.excinfo else phase("call").excinfo
    phase("teardown", nextitem=item.parent)  # This keeps the fixtures of wider scope.
    return raised.value if raised else None
