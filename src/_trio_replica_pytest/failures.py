"""What a failed test shows of its simulations: the report, and with an option the timeline.

An exception that passes through a simulation's block carries the report itself. One that is
raised after the block, or beside a fixture that holds the block, gets it from here.
"""

import contextlib
import hashlib
import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trio_replica.testing._report.story import Story

_MOST_STORIES = 4  # A test may open thousands of simulations, and each keeps its whole trace.
_OWN = pytest.StashKey["deque[Story]"]()

_collectors: list[tuple["deque[Story]", pytest.Item | None]] = []
_of_fixtures: dict[pytest.FixtureDef[Any], "deque[Story]"] = {}


def add_options(parser: pytest.Parser) -> None:
    parser.getgroup("trio-replica").addoption(
        "--replica-timeline",
        metavar="DIR",
        help="write the timeline of each failed test's simulation into this directory",
    )


def simulation_opened(story: "Story") -> None:
    """Every simulation calls this, if this module is loaded."""
    if _collectors:
        stories, item = _collectors[-1]
        stories.append(story)
        if item is not None:
            _, separator, name = item.nodeid.partition("::")
            path = os.path.relpath(item.path, item.config.invocation_params.dir)
            story.test = f"{path}{separator}{name}"


@contextlib.contextmanager
def collecting(item: pytest.Item | None) -> Iterator["deque[Story]"]:
    """Gather the simulations that open meanwhile, and keep them from any outer collector.

    Put this round each rerun of a test, so that the reruns stay out of its report.
    """
    stories: deque[Story] = deque(maxlen=_MOST_STORIES)
    _collectors.append((stories, item))
    try:
        yield stories
    finally:
        _collectors.pop()


def write_smallest(item: pytest.Item, stories: "deque[Story]", error: BaseException) -> list[str]:
    """Write the timelines of a shrunk case, if the option asks for them. Returns lines to show."""
    if (directory := item.config.getoption("--replica-timeline")) is None:
        return []
    stem = item.config.invocation_params.dir / directory / _file_stem(item, "call")
    return list(_write(list(stories), stem, "-smallest", error))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, None]:
    with collecting(item) as item.stash[_OWN]:
        yield
    del item.stash[_OWN]


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, None]:
    """What a fixture of a wider scope has simulated belongs to every test that uses it."""
    if fixturedef.scope == "function":
        yield
        return
    with collecting(None) as stories:
        yield
    if stories:
        _of_fixtures[fixturedef] = stories


def pytest_fixture_post_finalizer(fixturedef: pytest.FixtureDef[Any]) -> None:
    _of_fixtures.pop(fixturedef, None)


# The outermost wrapper, so that other plugins have had their say on whether the test failed.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    report: pytest.TestReport = (yield).get_result()
    if not report.failed or call.excinfo is None:
        return
    used = getattr(item, "fixturenames", ())
    shared = [s for fixture, some in _of_fixtures.items() if fixture.argname in used for s in some]
    stories = [*shared, *item.stash.get(_OWN, ())]
    if not stories:
        return
    error = call.excinfo.value
    carried = [story for story in stories if story.is_attached(error)]
    shown = report.longreprtext  # Some styles of traceback leave an exception's notes out.
    texts = [
        story.report()
        for story in carried or stories
        if not carried or f"Simulation seed {story.seed}\n" not in shown
    ]
    if (directory := item.config.getoption("--replica-timeline")) is not None:
        stem = item.config.invocation_params.dir / directory / _file_stem(item, call.when)
        texts.append("\n".join(_write(carried or stories, stem, "", error)))
    if texts:
        _add_section(report, "\n\n".join(texts))
    item.stash.get(_OWN, deque()).clear()  # If its teardown fails too, once was enough.


def _file_stem(item: pytest.Item, phase: str) -> str:
    """Readable, safe on any file system, and unique even if two ids differ only in symbols."""
    digest = hashlib.sha256(ascii((item.nodeid, phase)).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', item.name)[:80].strip('-')}-{digest[:10]}"


def _write(stories: "list[Story]", stem: Path, suffix: str, error: BaseException) -> Iterator[str]:
    from trio_replica.testing._report.timeline import write_timeline

    what = "timeline of the smallest case" if suffix else "timeline"
    for number, story in enumerate(stories, 1):
        path = Path(f"{stem}{suffix}{f'-{number}' if len(stories) > 1 else ''}.html")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_timeline(story, path, error)
        except (OSError, ValueError) as problem:
            yield (
                f"The {what} could not be written: {problem}. "
                "Give --replica-timeline a directory that you can write to."
            )
        else:
            yield f"The {what}: {path}"


def _add_section(report: pytest.TestReport, text: str) -> None:
    # `report.sections` is for captured output, which --show-capture can hide.
    if add := getattr(report.longrepr, "addsection", None):
        add("trio-replica", text)
    else:
        report.longrepr = f"{report.longreprtext}\n{text}"
