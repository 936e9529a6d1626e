"""A full link pauses some connections while others go on. That must not cost them the verdict.

The simulated network shares a thin link fairly, so a one-way partition stands for the pause.
"""

import pytest
import trio

from tests.library.core.test_stalls import MEGABYTE, broadcasting, shut_down
from tests.library.helpers.story import at, results, simulate, start

pytestmark = pytest.mark.replica_seeds(2)


async def pause_rank_2(sim, *, until, rank_1_takes):
    """The leader broadcasts and shuts down at 1 s. Rank 1 needs `rank_1_takes` seconds for it."""
    ranks = start(sim, at(1, broadcasting(MEGABYTE, shut_down)), *[broadcasting(None)] * 2)
    await trio.sleep_until(0.9)
    sim.slow([0], [1], bytes_per_second=len(MEGABYTE) / rank_1_takes)
    sim.partition([0], [2], one_way=True)
    await trio.sleep_until(until)
    sim.heal()
    return ranks


@pytest.mark.parametrize(
    ("rank_1_takes", "until"),
    [(3, 2), (3, 4.6), (0.24, 1.85)],
    ids=["meanwhile", "just after", "after a transfer that ends between two checks"],
)
async def test_a_paused_worker_gets_the_verdict(autojump_clock, rank_1_takes, until):
    async with simulate(3) as sim:
        ranks = await pause_rank_2(sim, until=until, rank_1_takes=rank_1_takes)
        await results(ranks)
    assert {rank.replica.ending.kind for rank in ranks} == {"shutdown"}


async def test_so_does_one_that_is_paused_while_another_is_sent_its_last_messages(autojump_clock):
    async def leader(replica):
        await replica.channel("data").send("x" * 200_000, to=1)
        await replica.finish()

    async def worker(replica):
        await replica.finish()

    async with simulate(3) as sim:
        ranks = start(sim, at(1, leader), worker, worker)
        await trio.sleep_until(0.9)
        sim.slow([0], [1], bytes_per_second=60_000)
        sim.partition([0], [2], one_way=True)
        await trio.sleep_until(4.5)
        sim.heal()
        await results(ranks)
    assert {rank.replica.ending.kind for rank in ranks} == {"finished"}


@pytest.mark.parametrize("fault", ["freeze", "power_off"])
@pytest.mark.parametrize("seconds", [0.01, 3])
async def test_a_stuck_worker_adds_under_a_second_to_a_slow_one(autojump_clock, fault, seconds):
    async with simulate(3) as sim:
        bodies = at(1, broadcasting(MEGABYTE, shut_down)), *[broadcasting(None)] * 2
        leader, slow, stuck = start(sim, *bodies)
        await trio.sleep_until(0.9)
        sim.slow([0], [1], bytes_per_second=len(MEGABYTE) / seconds)
        getattr(stuck.node, fault)()
        await results([leader, slow])
    assert leader.left_at < slow.left_at + 1
