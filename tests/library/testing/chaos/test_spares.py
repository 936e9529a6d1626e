"""Chaos with spares: nodes have no rank, and faults are aimed at machines."""

import dataclasses

import pytest
import trio

from tests.library.testing.chaos.test_chaos import idle, launcher, run_chaos
from trio_replica import open_replica, run_replica, testing
from trio_replica.testing import open_simulation
from trio_replica.testing._chaos import shrink
from trio_replica.testing._chaos.plan import KINDS, Fault


@pytest.mark.slow
def test_faults_hit_spares_too_and_the_lines_give_the_same_run():
    hit_a_spare, kinds, moved = set(), set(), False
    for seed in range(40):
        result, trace = run_chaos(seed, launcher, spares=2, faults=KINDS)
        assert [node.host for node in result.nodes] == [f"node{n}" for n in range(5)]
        inside = [node for node in result.nodes if node.rank is not None]
        assert {node.rank for node in inside} == {0, 1, 2}
        moved |= any(node.host != f"node{node.rank}" for node in inside)
        kinds |= {step.kind for step in result.faults}
        hit_a_spare |= {step.kind for step in result.faults if step.node and step.rank is None}
        with shrink.substituting(0, shrink.latest.script):
            assert run_chaos(seed, launcher, spares=2, faults=KINDS)[1] == trace
    assert moved and kinds == set(KINDS)
    assert hit_a_spare >= {"crash", "power_off", "freeze", "sigterm"}


def test_a_spare_that_missed_the_last_failure_is_refused_and_started_again():
    async def once():
        await run_replica(idle, max_restarts=0)

    run_chaos(0, once, spares=1, faults=[])
    plan = dataclasses.replace(shrink.latest.plan, starts=(0, 0, 0, 1))
    freeze = Fault("freeze", 0, at=10, seconds=15)  # So the spare hears no verdict.
    with shrink.substituting(0, dataclasses.replace(plan, faults=(freeze,))):
        result, trace = run_chaos(0, once, spares=1)
    assert "raised JoinRefused" in str(trace) and "2 assemblies" in str(result)


async def test_a_spare_that_was_not_needed_is_not_replaced(autojump_clock):
    async def work(replica):
        await trio.sleep(10)

    async with open_simulation(2) as sim:
        result = await sim.chaos(run_replica, work, faults=[], seconds=60, spares=1)
    assert [step.kind for step in result.steps] == ["start"] * 3 + ["heal"]
    assert not any(node.running for node in result.nodes)


@pytest.mark.slow
def test_a_mistake_that_needs_a_spare_is_found_and_shrunk():
    async def shard_by_host_name():
        async with open_replica(timeout=30) as replica:
            members = await replica.members()
            assert members[1].host != "node2", "no shard here"
            await trio.sleep_forever()

    async def story():
        async with open_simulation(2) as sim:
            await sim.chaos(shard_by_host_name, seconds=60, spares=1, faults=["crash", "dns"])

    with pytest.raises(AssertionError, match="no shard here") as caught:
        for seed in range(20):
            testing.run(story, seed=seed, shrink=60)
    shrunk = caught.value.__notes__[-1]
    assert 'nodes[2] = sim.start("auto", shard_by_host_name, host="node2")' in shrunk
    assert shrunk.endswith("].wait()")


async def test_faults_are_aimed_at_machines_if_the_test_adds_nodes_with_no_rank(autojump_clock):
    async def with_any_rank():
        await run_replica(idle, rank="auto", max_restarts=100)

    async with open_simulation(2, seed=0) as sim:
        # These two assemble first, so ranks 0 and 1 are both on node0.
        for _ in range(2):
            sim.start("auto", with_any_rank, host="node0")
        await sim.assembled()
        result = await sim.chaos(with_any_rank, faults=["partition"], seconds=30, recovery=None)
    assert {step.sides for step in result.faults} <= {
        (("node0",), ("node1",)),
        (("node1",), ("node0",)),
    }
    assert result.faults
