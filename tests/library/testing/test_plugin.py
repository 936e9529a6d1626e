"""The plugin as users meet it: installed, in a pytest of their own."""

import os
import re
import subprocess
import sys

import pytest

TESTS = """
import pytest, trio
from trio_replica.testing import open_simulation

@pytest.mark.trio
@pytest.mark.replica_seeds(3)
@pytest.mark.parametrize("again", [0, 1])
async def test_race(autojump_clock, again):
    order = []
    async def racer(number):
        order.append(number)
    async with trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(racer, number)
    async with open_simulation(2) as sim:
        print(f"\\nseed {sim.seed} order {order}")
        assert sim.seed != 1

@pytest.mark.replica_seeds(2)
def test_argument(replica_seed):
    print(f"\\nargument {replica_seed}")

@pytest.mark.trio
async def test_unmarked(autojump_clock):
    async with open_simulation(2) as sim:
        print(f"\\nunmarked {sim.seed}")
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options):
        (tmp_path / "test_user.py").write_text(source)
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        # A name after -p is looked up among the entry points.
        command = [sys.executable, "-m", "pytest", "-sq", "-p", "trio_replica", *options]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_each_seed_runs_and_a_failure_can_be_replayed(run_pytest):
    output = run_pytest(TESTS, "-p", "trio", "--strict-markers")
    assert "2 failed, 7 passed" in output
    assert "pytest --replica-seed 1" in output
    assert re.findall(r"^argument (\d)", output, re.M) == ["0", "1"]
    orders = set(re.findall(r"^seed (\d) order (.*)", output, re.M))
    assert sorted(seed for seed, _ in orders) == ["0", "1", "2"]
    assert len({order for _, order in orders}) == 3

    replay = run_pytest(TESTS, "-p", "trio", "--replica-seed", "1")
    assert "2 failed, 2 passed" in replay
    assert set(re.findall(r"^seed (\d) order (.*)", replay, re.M)) == {("1", dict(orders)["1"])}
    assert "\nunmarked 1\n" in replay


def test_other_tests_are_left_alone(run_pytest):
    source = """
import sys
def test_plain(request):
    assert "_trio_replica_pytest" in sys.modules
    assert not {"trio", "trio_replica", "msgspec"} & set(sys.modules)
    assert request.fixturenames == ["request"]
"""
    assert "1 passed" in run_pytest(source)


def test_a_bad_mark_is_explained(run_pytest):
    source = "import pytest\n@pytest.mark.replica_seeds(0)\ndef test_none(): ..."
    assert "test_none: replica_seeds takes the number of seeds" in run_pytest(source)
