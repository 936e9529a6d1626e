import ast
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import trio

from trio_replica import open_replica, testing
from trio_replica.testing._chaos import shrink
from trio_replica.testing._chaos.shrink import likeness

SHRUNK = re.compile(r"Seed (\d+) fails with (\d+) fault.*\n.*\n\n((?:    .*\n?)+)")


async def alone():
    async with open_replica("", rank=0, nnodes=1):
        await trio.sleep_forever()


async def fragile(starts, limit):
    """It fails when nodes have been started too often."""
    starts.append(None)
    if len(starts) > limit:
        raise OverflowError(f"{len(starts)} starts")
    await alone()


async def story(limit):
    starts = []
    async with testing.open_simulation(2) as cluster:
        await cluster.chaos(
            fragile, starts, limit, faults=["power_off", "freeze", "slow"], recovery=None
        )


def shrunk(async_fn, *args, error=OverflowError, seed=3):
    with pytest.raises(error) as caught:
        testing.run(async_fn, *args, seed=seed, shrink=60)
    return caught.value, caught.value.__notes__[-1]


def test_the_fewest_and_plainest_faults_are_printed_as_lines_that_fail_alike():
    error, note = shrunk(story, 4)
    seed, count, lines = SHRUNK.match(note).groups()
    assert (seed, count) == ("3", "3") and "down from" in note
    assert lines.count(".crash()") == 3 and not re.search("freeze|slow|power_off", lines)
    assert "nodes[0] = cluster.start(0, fragile, starts, limit)" in lines

    async def pasted():
        async with testing.open_simulation(2, seed=int(seed)) as cluster:
            code = compile(textwrap.dedent(lines), __name__, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            names = {"cluster": cluster, "starts": [], "limit": 4, "signal": signal}
            await eval(code, globals() | names)

    with pytest.raises(OverflowError, match=str(error)):
        testing.run(pasted, seed=0)


def test_another_failure_does_not_count():
    async def either_way():
        async with testing.open_simulation(2) as sim:
            result = await sim.chaos(alone, faults=["crash"], recovery=None)
            assert len(result.faults) >= 2
            assert len(result.faults) < 2

    assert "fails with 2 faults" in shrunk(either_way, error=AssertionError)[1]


def test_likeness_overlooks_numbers_and_details_and_nothing_else():
    def of(error):
        try:
            raise error
        except Exception:
            return likeness(error)

    usual = of(OSError("rank 1 is late: by 3 s"))
    assert usual == of(OSError("rank 22 is late: very"))
    assert usual != of(OSError("rank 1 is early: by 3 s"))
    assert usual != of(ValueError("rank 1 is late: by 3 s"))
    assert usual != likeness(OSError("rank 1 is late: by 3 s"))


def test_the_call_that_failed_is_the_one_shrunk():
    async def twice():
        await story(1000)
        await story(2)

    assert "fails with 1 fault," in shrunk(twice)[1]


def test_a_failure_that_does_not_come_back_is_said_to_be_so():
    limits = iter([2, 1000])
    assert "did not fail the same way" in shrunk(lambda: story(next(limits)))[1]


def test_the_search_ends_when_its_time_is_up(monkeypatch):
    runs = []

    async def slow():
        runs.append(None)
        await story(4)

    monkeypatch.setattr(shrink, "monotonic", lambda: 15 * len(runs))
    assert "Time ran out" in shrunk(slow)[1]
    assert len(runs) <= 1 + 60 / 15


def test_run_shrinks_only_when_asked():
    with pytest.raises(OverflowError) as caught:
        testing.run(story, 4, seed=3)
    assert "fails with" not in str(caught.value.__notes__)
    with pytest.raises(TypeError, match="shrink must be"):
        testing.run(story, 4, seed=3, shrink=True)


# Under a pytest of the user's own

TESTS = """
import logging, pytest, trio
from trio_replica import open_replica, testing

async def fragile(starts, limit):
    starts.append(None)
    assert len(starts) <= limit
    async with open_replica("", rank=0, nnodes=1):
        await trio.sleep_forever()

@pytest.fixture(scope="module")
def wide():
    yield
    with open("wide", "a") as file:
        file.write("torn down")

@pytest.fixture
async def starts(tmp_path, wide):
    (tmp_path / "fresh").mkdir()
    yield []

class TestInAClass:
    @pytest.mark.replica_seeds(4)
    @pytest.mark.parametrize("limit", [3, 1000])
    async def test_marked(self, autojump_clock, starts, limit, replica_seed):
        print("\\nprinted by", replica_seed, limit)
        logging.error("logged by %s %s", replica_seed, limit)
        with open("runs", "a") as file:
            file.write(f"{replica_seed}\\n" * (limit == 3))
        async with testing.open_simulation(2) as sim:
            await sim.chaos(fragile, starts, limit, faults=["crash"], seconds=2000, recovery=None)

def test_with_run():
    async def story():
        async with testing.open_simulation(2) as sim:
            await sim.chaos(fragile, [], 2, faults=["crash"])
    testing.run(story, seed=5)

async def test_by_chance(autojump_clock):
    async with testing.open_simulation(2) as sim:
        await sim.chaos(fragile, [], 1)

def test_no_chaos():
    assert False
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options):
        (tmp_path / "test_user.py").write_text(source)
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        command = [sys.executable, "-m", "pytest", "-p", "trio_replica", "-p", "trio", "--tb=no"]
        command += ["-o", "trio_mode=true", *options]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize("how", ["-q", "-s --log-cli-level=ERROR", "-p xdist -n 2"])
def test_pytest_shrinks_each_failure_once_and_changes_nothing_else(run_pytest, tmp_path, how):
    output = run_pytest(TESTS, *how.split())
    assert re.search(r"7 failed, 4 passed in", output), output
    assert sorted(found[1] for found in SHRUNK.findall(output)) == ["0", "1", "2"], output
    assert "did not fail" not in output
    exercised = output.partition("what chaos exercised")[2].partition("shrunk chaos")[0]
    assert re.findall(r"(\w+), (\d+) passed:", exercised) == [("test_marked", "4")], output
    assert re.search(r"(\d+) faults \(\1 crash\), \d+ assemblies", exercised), output
    assert (tmp_path / "wide").exists()
    runs = (tmp_path / "runs").read_text().split()
    assert len({seed for seed in runs if runs.count(seed) > 1}) <= (2 if "xdist" in how else 1)
    if "-s" in how:
        assert output.count("printed by 0 3") == output.count("logged by 0 3") == 1


@pytest.mark.slow
def test_shrinking_can_be_turned_off(run_pytest, tmp_path):
    output = run_pytest(TESTS, "--replica-shrink=0")
    assert "7 failed, 4 passed" in output and "shrunk chaos" not in output
    assert (tmp_path / "runs").read_text().split() == ["0", "1", "2", "3"]


SWEPT = """
import pytest
from trio_replica.testing import open_simulation

@pytest.mark.replica_seeds(1)
async def test_marked(autojump_clock):
    async with open_simulation(1) as sim:
        print(f"\\nmarked {sim.seed}")

async def test_unmarked(autojump_clock):
    async with open_simulation(1) as sim:
        print(f"\\nunmarked {sim.seed}")

async def test_other():
    print("\\nother")
"""


@pytest.mark.slow
def test_more_seeds_from_the_command_line(run_pytest):
    output = run_pytest(SWEPT, "-s", "--replica-seeds", "3")
    assert "7 passed" in output
    for kind in "marked", "unmarked":
        assert re.findall(rf"^{kind} (\d+)", output, re.M) == ["0", "1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--replica-seeds=0", "takes a number of seeds from 1 up, not '0'"),
        ("--replica-seeds=many", "takes a number of seeds from 1 up, not 'many'"),
        ("--replica-seeds=2 --replica-seed=0", "but not both"),
        ("--replica-shrink=nan", "takes a number of seconds from 0 up"),
    ],
)
def test_bad_options_are_explained(run_pytest, options, text):
    assert text in run_pytest("", *options.split())
