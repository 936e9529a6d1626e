"""Rule 7: to re-form, enter again. Nothing from an earlier assembly is accepted."""

import contextlib

import pytest
import trio

from tests.library.helpers.story import (
    HOP,
    Rank,
    at,
    finish,
    idle,
    results,
    seeded,
    shielded_sleep,
    simulate,
    start,
)
from trio_replica import LeaderUnreachable, RankLost, Refused, open_replica

pytestmark = seeded


@pytest.mark.parametrize("fault", ["crash", "power_off"])
@pytest.mark.parametrize("host", [None, "spare"])
@pytest.mark.parametrize("victim", [0, 2])
async def test_a_replaced_node_catches_up(autojump_clock, fault, host, victim):
    async def launcher():
        for attempt in range(2):
            with contextlib.suppress(RankLost):
                async with open_replica(attempt=attempt) as replica:
                    if replica.attempt == 0:
                        ids.add(replica.id)
                        await trio.sleep_forever()
                    await replica.finish()
                    return replica.id, replica.attempt

    ids = set()
    async with simulate(3) as sim:
        nodes = [sim.start(rank, launcher) for rank in range(3)]
        await trio.sleep(1)
        getattr(nodes[victim], fault)()
        await trio.sleep(HOP)
        nodes[victim] = sim.start(victim, launcher, host=host if victim else None)
        [(new_id, attempt)] = {await node.wait() for node in nodes}
    assert (len(ids | {new_id}), attempt) == (2, 1)


async def test_a_restarted_worker_keeps_trying_while_the_old_block_lingers(autojump_clock):
    async with simulate(2) as sim:
        old_leader, old_worker = start(sim, lambda replica: shielded_sleep(8), idle)
        await trio.sleep(1)
        old_worker.node.crash()
        worker = Rank(sim, 1, finish)
        await old_leader.loses(1, "disconnected")
        await results([Rank(sim, 0, finish), worker])
    assert not old_leader.saw(Refused)
    assert worker.replica.id != old_worker.replica.id


async def test_a_worker_that_times_out_on_an_old_block_says_so(autojump_clock):
    async def linger(replica):
        await replica.finish()
        await trio.sleep_forever()

    async with simulate(2) as sim:
        _, worker = start(sim, linger, finish)
        await worker.returns()
        assert "earlier assembly" in str(await Rank(sim, 1, timeout=3).raises(LeaderUnreachable))


async def test_what_a_cut_off_rank_said_does_not_reach_the_next_assembly(autojump_clock):
    async def speak(replica):
        replica.request_stop("stale")
        await replica.all_gather("stale")

    async def gather(replica):
        sim.heal()
        with trio.move_on_after(5):
            return await replica.stop_requested()
        return await replica.all_gather("fresh")

    async with simulate(2) as sim:
        old_leader, lingerer = Rank(sim, 0), Rank(sim, 1, at(2, speak), silence_timeout=600)
        await trio.sleep(1)
        sim.partition([0], [1])
        await old_leader.loses(1, "silent")
        ranks = [Rank(sim, 0, gather), Rank(sim, 1, gather, host="spare")]
        assert await results(ranks) == [["fresh"] * 2] * 2
        await lingerer.raises(RankLost)
