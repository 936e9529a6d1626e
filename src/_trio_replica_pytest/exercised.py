"""Saying what the chaos tests that passed have exercised, so that no pass is an empty one."""

from collections import Counter, defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from .shrinking import chaos_record

_RESULT = "replica_exercised"  # An attribute of a report, since those travel under xdist.


def _so_far() -> Counter[str]:
    return Counter(chaos_record("exercised", {}))


class Tally:
    def __init__(self) -> None:
        self._before = Counter[str]()
        self._by_function = defaultdict[str, Counter[str]](Counter)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._before = _so_far()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if call.when == "call" and report.passed and _so_far() != self._before:
            setattr(report, _RESULT, dict(_so_far() - self._before))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if counts := getattr(report, _RESULT, None):
            self._by_function[report.nodeid.partition("[")[0]].update(counts, passed=1)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._by_function:
            return
        from trio_replica.testing._chaos.steps import in_words

        terminalreporter.section("what chaos exercised")
        for function, counts in sorted(self._by_function.items()):
            terminalreporter.write_line(f"{function}, {counts['passed']} passed:")
            terminalreporter.write_line(f"  {in_words(counts)}")
