"""An ending that is final: no rank restarts, and each says why, however late the news comes."""

import pytest
import trio

from tests.library.helpers.story import results, seeded, shielded_sleep, simulate
from tests.library.restart.story import Runner, failing, serve, start
from trio_replica import RankLost


async def fail_for_good(replica):
    await trio.sleep_until(1)
    replica.fail("no such model", data={"code": 2}, final=True)


async def assert_all_report(ranks, culprit):
    for rank in ranks:
        lost = await rank.raises(RankLost)
        assert (lost.rank, lost.detail, lost.data) == (culprit, "no such model", {"code": 2})
        assert lost.final and rank.attempts == [0]


@seeded
@pytest.mark.parametrize("culprit", [0, 1])
async def test_a_final_failure_restarts_nobody(autojump_clock, culprit):
    bodies = [serve] * 3
    bodies[culprit] = fail_for_good
    async with simulate(3) as sim:
        ranks = start(sim, *bodies)
        await assert_all_report(ranks, culprit)
    assert max(rank.left_at for rank in ranks) < 1.1


@pytest.mark.replica_seeds(5)
@pytest.mark.parametrize("culprit", [0, 1])
async def test_nor_does_one_that_is_found_after_another_verdict(autojump_clock, culprit):
    async def find_it_in_the_cleanup(replica):
        try:
            await trio.sleep_forever()
        finally:
            await shielded_sleep(5)
            assert replica.loss.rank == 3 and not replica.loss.final
            replica.fail("no such model", data={"code": 2}, final=True)

    bodies = [serve] * 4
    bodies[culprit] = find_it_in_the_cleanup
    async with simulate(4) as sim:
        *ranks, victim = start(sim, *bodies)
        await trio.sleep(1)
        victim.node.crash()
        await assert_all_report(ranks, culprit)
    assert max(rank.left_at for rank in ranks) < 7


@pytest.mark.replica_seeds(10)
@pytest.mark.parametrize("stall", [1.5, 5])
async def test_nor_one_that_a_stalled_leader_may_read_second(autojump_clock, stall):
    async with simulate(4) as sim:
        *ranks, victim = start(sim, serve, fail_for_good, serve)
        await trio.sleep(0.9)
        ranks[0].node.freeze(stall)
        victim.node.crash()
        await assert_all_report(ranks, 1)
    assert max(ranks[0].left_at, ranks[2].left_at) < stall + 5
    assert ranks[1].left_at < 12  # It got no verdict, so it may try for its silence timeout.


@seeded
@pytest.mark.parametrize("fault", ["power_off", "freeze", "crash"])
async def test_a_stopped_worker_does_not_wait_long_for_a_leader_that_is_gone(autojump_clock, fault):
    async def raise_when_stopped(replica):
        await worker.stop.wait()
        if fault == "crash":  # Otherwise this would race with the end of the stream.
            await trio.sleep(1)
        raise OSError

    async with simulate(2) as sim:
        leader, worker = start(sim, serve, raise_when_stopped)
        await trio.sleep(1)
        getattr(leader.node, fault)(*[60] * (fault == "freeze"))
        worker.stop.set()
        await worker.raises(RankLost if fault == "crash" else OSError)
    # A frozen leader may yet wake, so it gets the silence timeout.
    assert worker.left_at < (12 if fault == "freeze" else 5)


@seeded
async def test_nor_for_one_that_loses_power_after_its_verdict(autojump_clock):
    async def stop_in_the_cleanup(replica):
        try:
            await trio.sleep_forever()
        finally:
            await shielded_sleep(1)
            leader.node.power_off()
            worker.stop.set()

    async with simulate(2) as sim:
        leader, worker = start(sim, failing(after=1), stop_in_the_cleanup)
        await worker.raises(RankLost)
    assert worker.left_at < 6


@seeded
async def test_an_interruption_while_telling_the_leader_comes_out_bare(autojump_clock, monkeypatch):
    async def interrupted(dialler):
        raise KeyboardInterrupt

    async def stop_in_the_cleanup(replica):
        try:
            await trio.sleep_forever()
        finally:
            await shielded_sleep(1)
            leader.node.crash()
            monkeypatch.setattr(
                "trio_replica._admission.dialler.Dialler._wait_a_little", interrupted
            )
            worker.stop.set()

    async with simulate(2) as sim:
        leader, worker = start(sim, failing(after=1), stop_in_the_cleanup)
        await worker.raises(KeyboardInterrupt)


@seeded
async def test_the_count_of_restarts_is_there_at_assembly_for_a_newcomer_too(autojump_clock):
    async def body(replica):
        if replica.attempt < 2:
            raise OSError
        if replica.attempt == 2:
            await trio.sleep_forever()
        return replica.attempt, replica.restarts

    async with simulate(2) as sim:
        leader, worker = start(sim, body)
        await trio.sleep(5)
        leader.node.crash()
        assert await results([Runner(sim, 0, body), worker]) == [(3, 3)] * 2
