import contextlib
import os
import re
import subprocess
import sys

import pytest
import trio

from trio_replica import CollectiveMismatch, RankLost, open_replica
from trio_replica.testing import open_simulation, run


async def reform(**options):
    while True:
        with contextlib.suppress(RankLost):
            async with open_replica(**options):
                await trio.sleep_forever()


@pytest.mark.parametrize("after_the_block", [False, True])
def test_the_report_leads_with_the_fault_that_explains_the_rest(after_the_block):
    async def story():
        async with open_simulation(3) as sim:
            nodes = [sim.start(rank, reform) for rank in range(3)]
            await trio.sleep(5)
            nodes[1].crash()  # The replica recovers from this.
            sim.start(1, reform)
            await trio.sleep(5)
            nodes[2].freeze()
            await trio.sleep(100)
            assert after_the_block
        raise AssertionError

    with pytest.raises(AssertionError) as caught:
        run(story, seed=5)
    [note] = caught.value.__notes__
    seed, replay, cause, heading, leader, *_ = note.splitlines()
    assert seed == "Simulation seed 5"
    assert "--replica-seed 5" in replay
    assert cause == "First cause, at 10.000 s: node2 froze"
    assert heading == "Who waited for what, at 110.000 s:"
    assert leader.endswith(" in reform")
    assert re.search(r"^> +10\.0+ +node2 +freeze", note, re.M)


async def test_a_mismatch_that_nobody_waited_for_fails_the_test(autojump_clock):
    async def disagree():
        async with open_replica() as replica:
            await (replica.barrier() if replica.is_leader else replica.all_gather(1))

    with pytest.raises((CollectiveMismatch, ExceptionGroup)) as caught:
        async with open_simulation(2) as sim:
            for rank in range(2):
                sim.start(rank, disagree)
            await trio.sleep(5)
    assert "CollectiveMismatch" in repr(caught.value)


async def test_a_misfit_may_be_ignored(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(0, lambda: reform(secret="one"))
        refused = sim.start(1, lambda: reform(secret="another"))
        unbound = sim.start(0, lambda: reform(bind="192.0.2.1:29600"), host="spare")
        await trio.sleep(5)
    exits = {entry.host: entry.text for entry in sim.trace if entry.kind == "exit"}
    assert "JoinRefused" in exits[refused.host]
    assert "BindError" in exits[unbound.host]


TESTS = """
import pytest, trio
from trio_replica.testing import open_simulation, run

@pytest.fixture
async def sim():
    async with open_simulation(1, seed=11) as sim:
        yield sim

async def test_fixture(autojump_clock, sim):
    assert False

async def test_inside(autojump_clock):
    async with open_simulation(1, seed=12):
        assert False

async def story(*seeds):
    for seed in seeds:
        async with open_simulation(1, seed=seed):
            pass
    assert False

async def test_after(autojump_clock):
    await story(13, 14)

def test_run():
    run(story, None, seed=15)

async def test_chaos(autojump_clock):
    async with open_simulation(2, seed=16) as sim:
        sim.always(lambda: not any(entry.kind == "crash" for entry in sim.trace))
        await sim.chaos(trio.sleep_forever, faults=["crash"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("writable", [True, False])
def test_pytest_shows_each_report_once_and_writes_the_timelines(tmp_path, writable):
    (tmp_path / "test_user.py").write_text(TESTS)
    directory = "pages" if writable else "test_user.py/pages"
    command = [sys.executable, "-m", "pytest", "-o", "trio_mode=true", "-rN"]
    command += ["--replica-timeline", directory, *(["-n", "1"] if writable else [])]
    env = os.environ | {"PYTEST_ADDOPTS": ""}
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "5 failed" in output
    assert sorted(map(int, re.findall(r"Simulation seed (\d+)", output))) == [*range(11, 17)]
    if writable:
        pages = [*(tmp_path / "pages").iterdir()]
        assert len(pages) == 7
        assert sum("smallest" in page.name for page in pages) == 1
        assert all(str(page) in output for page in pages)
    else:
        assert output.count("could not be written") == 7
