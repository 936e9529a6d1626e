"""Every name, parameter, flag and route that was released is still there, and means the same."""

import subprocess
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import click
import pytest

from tests.launcher.harness import clean_environ
from tests.release import surface

RELEASED = Path(__file__).with_name("surface.txt")


def surface_of(folder):
    environ = clean_environ() | {"PYTHONPATH": str(folder)}
    command = [sys.executable, "-P", surface.__file__]
    return surface.parse(subprocess.check_output(command, env=environ, text=True, timeout=300))


def test_the_working_tree_keeps_all_that_was_released(pytestconfig):
    current = surface_of(pytestconfig.rootpath / "src")
    released = surface.parse(RELEASED.read_text())
    # Changed on purpose: 10 s cut checkpoints short, so only a server still gets that.
    released["trio-replica run --grace"].remove("default 10")
    # Corrected: vLLM's default is 0, and 60 s hid that a deployment would abort its requests.
    released["trio-replica engine --shutdown-timeout"].remove("default 60")
    problems = surface.broken_promises(released, current)
    assert not problems, "\n".join(problems)


@pytest.mark.cluster
def test_the_list_is_exactly_what_the_release_has(release):
    assert surface.parse(RELEASED.read_text()) == surface_of(release)


# The rest shows that the comparison tells a break from an addition.


def problems_between(before, after):
    def described(thing):
        if isinstance(thing, click.Command):
            describe = surface.describe_command
        else:
            describe = (
                surface.describe_class if isinstance(thing, type) else surface.describe_function
            )
        return surface.parse(surface.render(describe("it", thing)))

    return surface.broken_promises(described(before), described(after))


def check(before, after, problem):
    problems = problems_between(before, after)
    if problem is None:
        assert problems == []
    else:
        assert any(problem in each for each in problems), problems


async def now_async(a, b=1, *, c=2):
    pass


@pytest.mark.parametrize(
    ("after", "problem"),
    [
        (lambda a, b=1, *, new=0, c=2: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, b=1: None, "it(c) is gone"),
        (lambda renamed, b=1, *, c=2: None, "it(a) is gone"),
        (lambda a, new=0, b=1, *, c=2: None, "it(b) has lost [position 1]"),
        (lambda a, *, b=1, c=2: None, "it(b) has lost [position 1]"),
        (lambda a, /, b=1, *, c=2: None, "it(a) has lost [keyword]"),
        (lambda a, b=5, *, c=2: None, "it(b) has lost [default 1]"),
        (lambda a, b=1, *, c=2, new: None, "it(new) is newly required"),
        (now_async, "it has lost [function]"),
    ],
)
def test_changes_to_a_function(after, problem):
    check(lambda a, b=1, *, c=2: None, after, problem)


def error(base=TimeoutError, **members):
    def init(self):
        self.rank = 0

    return type("Error", (base,), {"__init__": init, "__module__": __name__} | members)


def record(frozen=True, **fields):
    return dataclass(frozen=frozen)(type("Record", (), {"__annotations__": fields}))


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        (error(), error(new=lambda self, needed: None), None),
        (error(OSError), error(TimeoutError), None),
        (error(TimeoutError), error(OSError), "it bases has lost [TimeoutError]"),
        (error(), error(__init__=lambda self: None), "it.rank is gone"),
        (error(x=property()), error(x=lambda self: None), "it.x has lost [attribute]"),
        (StrEnum("Kind", {"A": "a"}), StrEnum("Kind", {"B": "b", "A": "a"}), None),
        (StrEnum("Kind", {"A": "a"}), StrEnum("Kind", {"A": "b"}), "it.A has lost [value 'a']"),
        (record(a=int, b=int), record(b=int, a=int), "it(a) has lost [position 0]"),
        (record(a=int), record(a=int, b=int), "it(b) is newly required"),
        (record(a=int), record(a=int, frozen=False), "it has lost [frozen]"),
    ],
)
def test_changes_to_a_class(before, after, problem):
    check(before, after, problem)


def command(*flags, extra=(), **changes):
    settings = {"type": click.IntRange(1, 64), "default": 1, "envvar": "SIZE", "hidden": True}
    option = click.Option(flags or ["--size", "-n"], **settings | changes)
    return click.Command("it", params=[option, *extra])


@pytest.mark.parametrize(
    ("after", "problem"),
    [
        (command("--size", "-n", "--count", type=int, extra=[click.Option(["--new"])]), None),
        (command("--count", "-n"), "it --size is gone"),
        (command("--size"), "it --size has lost [also -n]"),
        (command(envvar=None), "it --size has lost [$SIZE]"),
        (command(default=2), "it --size has lost [default 1]"),
        (command(type=click.IntRange(1, 8)), "it --size accepts has lost [64]"),
        (command(extra=[click.Option(["--new"], required=True)]), "it --new is newly required"),
    ],
)
def test_changes_to_a_command(after, problem):
    check(command(), after, problem)
