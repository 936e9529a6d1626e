"""One rank is slow, or the link to it is. That may delay things, but blames nobody."""

import pytest
import trio

from tests.library.helpers.story import (
    HOP,
    Rank,
    at,
    idle,
    raising,
    results,
    sent,
    simulate,
    start,
)
from trio_replica import RankLost
from trio_replica.testing import open_simulation

# Which task of a rank wakes first after a stall matters here, and the seed picks that.
pytestmark = pytest.mark.replica_seeds(4)

MEGABYTE = "x" * 1_000_000


async def shut_down(replica):
    replica.shutdown("done")
    await trio.sleep_forever()


def busy_for(seconds, ranks, then=idle, allowed=60):
    """A body that announces a silence, and then really blocks its loop."""

    async def body(replica):
        async with replica.allow_silence(allowed):
            ranks[replica.rank].node.freeze(seconds)
            await trio.lowlevel.checkpoint()
        await then(replica)

    return body


# A verdict behind a large result


def broadcasting(value, then=idle):
    async def body(replica):
        await replica.broadcast(value)
        await then(replica)

    return body


async def fail(replica):
    replica.fail("out of memory")
    await trio.sleep_forever()


@pytest.mark.parametrize("stall", [1, 4, 6, 30])
@pytest.mark.parametrize("bytes_per_second", [None, 1_000_000])
async def test_a_stalled_worker_reads_the_verdict_before_it_beats(
    autojump_clock, stall, bytes_per_second
):
    value = "x" * 300_000
    async with simulate(3) as sim:
        ranks = start(sim, at(2, broadcasting(value)), broadcasting(None, fail), broadcasting(None))
        await trio.sleep_until(1.9)
        if bytes_per_second:
            sim.slow([0], [2], bytes_per_second=bytes_per_second)
        ranks[2].node.freeze(stall + 0.5)
        for rank in ranks:
            await rank.loses(1, "raised")
    assert ranks[0].left_at < ranks[0].unwound_at + 1


async def test_so_does_one_that_stalls_half_way_through_the_result(autojump_clock):
    async with simulate(3) as sim:
        leader = at(2, broadcasting("x" * 400_000))
        ranks = start(sim, leader, broadcasting(None, fail), broadcasting(None))
        await trio.sleep_until(2 + 2 * HOP)
        ranks[2].node.freeze(4)
        for rank in ranks:
            await rank.loses(1, "raised")


@pytest.mark.parametrize("act", ["request_stop", "shutdown"])
async def test_a_body_that_stalled_does_not_destroy_the_verdict_either(autojump_clock, act):
    async def stall_and_act(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.broadcast)
            await trio.sleep_until(1.9)
            ranks[2].node.freeze(4)
            await trio.lowlevel.cancel_shielded_checkpoint()
            getattr(replica, act)()
            await trio.sleep_forever()

    async with simulate(3) as sim:
        leader = at(2, broadcasting("x" * 300_000))
        ranks = start(sim, leader, broadcasting(None, fail), stall_and_act)
        for rank in ranks:
            await rank.loses(1, "raised")


async def test_a_stalled_leader_reads_a_workers_cause_before_it_beats(autojump_clock):
    async def upload_and_raise(replica):
        with trio.move_on_after(HOP):
            await replica.all_gather("x" * 300_000)
        raise OSError("disk")

    async with simulate(2) as sim:
        leader, _ = start(sim, idle, at(2, upload_and_raise))
        await trio.sleep_until(1.9)
        leader.node.freeze(4)
        assert (await leader.loses(1, "raised")).detail == "OSError: disk"


async def test_catching_up_on_a_thin_link_is_not_taken_for_silence(autojump_clock):
    async def body(replica):
        value = await replica.broadcast(MEGABYTE)
        await replica.finish()
        return len(value)

    async with simulate(2) as sim:
        ranks = start(sim, at(2, body), body)
        await trio.sleep_until(1.9)
        sim.slow([0], [1], bytes_per_second=40_000)
        ranks[1].node.freeze(4)
        assert await results(ranks) == [len(MEGABYTE)] * 2


async def test_a_failure_does_not_wait_for_the_catching_up(autojump_clock):
    async def stall_and_fail(replica):
        with trio.move_on_after(3):
            await replica.broadcast()
        await fail(replica)

    async with simulate(2) as sim:
        leader, worker = start(sim, at(1, broadcasting(MEGABYTE)), stall_and_fail)
        await trio.sleep_until(0.9)
        sim.slow([0], [1], bytes_per_second=100_000)
        worker.node.freeze(2)
        await leader.loses(1, "raised")
    assert leader.unwound_at == pytest.approx(worker.unwound_at + HOP, abs=0.01)


async def test_nor_does_the_announcement_of_a_silence(autojump_clock):
    async def leader(replica):
        await trio.sleep_until(2.95)
        await busy_for(30, ranks, finish_after_broadcast)(replica)

    async def worker(replica):
        async with replica.allow_silence(60):
            await finish_after_broadcast(replica)

    async def finish_after_broadcast(replica):
        await replica.broadcast(MEGABYTE, root=1)
        await replica.finish()

    async with simulate(2) as sim:
        ranks = start(sim, leader, at(1, worker))
        await trio.sleep_until(0.9)
        sim.slow([0], [1], bytes_per_second=100_000)
        ranks[0].node.freeze(2)
        await results(ranks)


# The goodbye


@pytest.mark.replica_seeds(1)
async def test_workers_behind_one_thin_link_all_hear_of_the_shutdown(autojump_clock):
    async with open_simulation(33) as sim:
        ranks = start(sim, at(1, broadcasting(MEGABYTE, shut_down)), broadcasting(None))
        await sim.assembled()
        sim.slow([0], range(1, 33), bytes_per_second=12_500_000)
        await results(ranks)
    assert {rank.replica.ending.kind for rank in ranks} == {"shutdown"}
    assert ranks[0].left_at > 3.5


async def test_a_workers_shutdown_waits_for_the_result_ahead_of_its_answer(autojump_clock):
    async def impatient(replica):
        with trio.move_on_after(1.5):
            await replica.broadcast()
        await shut_down(replica)

    async with simulate(2) as sim:
        ranks = start(sim, at(1, broadcasting(MEGABYTE)), impatient)
        await sim.assembled()
        sim.slow([0], [1], bytes_per_second=250_000)
        await results(ranks)
    assert ranks[1].left_at > 4


async def test_a_leaders_own_stall_does_not_use_up_its_goodbye(autojump_clock):
    async with simulate(2) as sim:
        ranks = start(sim, at(1, broadcasting(MEGABYTE, shut_down)), broadcasting(None))
        await sim.assembled()
        sim.slow([0], [1], latency=0.3)
        await trio.sleep_until(1.1)
        ranks[0].node.freeze(2)
        await results(ranks)


async def test_a_goodbye_ends_soon_after_the_peers_last_progress(autojump_clock):
    async with simulate(2) as sim:
        leader, _ = start(sim, at(1, broadcasting(MEGABYTE, shut_down)), broadcasting(None))
        await sim.assembled()
        sim.slow([0], [1], bytes_per_second=100_000)
        await trio.sleep_until(3)
        sim.partition([0], [1])
        await leader.returns()
    assert 3.7 < leader.left_at < 4


@pytest.mark.parametrize("timeout", [2, 10])
async def test_a_goodbye_never_outlasts_the_silence_timeout(autojump_clock, timeout):
    async with simulate(2) as sim:
        bodies = at(1, broadcasting(MEGABYTE, shut_down)), broadcasting(None)
        leader, _ = start(sim, *bodies, silence_timeout=timeout)
        await sim.assembled()
        sim.slow([0], [1], bytes_per_second=30_000)
        await leader.returns()
    assert leader.left_at == 1 + timeout


async def test_a_leader_that_only_beats_does_not_prolong_a_workers_goodbye(autojump_clock):
    async with simulate(2) as sim:
        Rank(sim, 0)
        worker = Rank(sim, 1, at(2, raising(OSError())), silence_timeout=0.4)
        await trio.sleep_until(1.99)
        sim.partition([1], [0], one_way=True)
        await worker.raises(OSError)
    assert worker.left_at == 2.75


# A shutdown while the leader is inside allow_silence()


@pytest.mark.parametrize("then", [idle, lambda replica: replica.finish()], ids=["idle", "finish"])
@pytest.mark.parametrize("stall", [3, 59, 65])
async def test_a_shutdown_waits_out_the_leaders_announced_silence(autojump_clock, stall, then):
    async with simulate(3) as sim:
        ranks = []
        ranks += start(sim, at(1, busy_for(stall, ranks, then)), at(2, shut_down), idle)
        await results(ranks)
    assert {rank.replica.ending.kind for rank in ranks} == {"shutdown"}
    assert (ranks[1].unwound_at, ranks[1].left_at) == (2, 1 + stall + 3 * HOP)


async def test_a_leader_whose_body_ends_with_its_silence_still_heard_the_shutdown(autojump_clock):
    async def nothing_more(replica):
        pass

    async with simulate(2) as sim:
        ranks = []
        ranks += start(sim, at(1, busy_for(20, ranks, nothing_more)), at(2, shut_down))
        await results(ranks)
    assert {rank.replica.ending.kind for rank in ranks} == {"shutdown"}


async def test_a_silence_that_is_announced_during_the_goodbye_counts_too(autojump_clock):
    async with simulate(2) as sim:
        ranks = []
        ranks += start(sim, at(1, busy_for(20, ranks)), at(1, shut_down))
        await trio.sleep_until(0.5)
        sim.partition([1], [0], one_way=True)
        await trio.sleep_until(5)
        sim.heal()
        await results(ranks)
    assert ranks[1].left_at > 5


@pytest.mark.parametrize(
    ("fault", "reason", "when"),
    [("crash", "disconnected", 5), ("power_off", "silent", 15), ("freeze", "silent", 71)],
)
async def test_that_wait_ends_when_the_leader_is_lost(autojump_clock, fault, reason, when):
    async with simulate(2) as sim:
        ranks = []
        ranks += start(sim, at(1, busy_for(600, ranks)), at(2, shut_down))
        await trio.sleep_until(5)
        getattr(ranks[0].node, fault)()
        await ranks[1].loses(0, reason)
    assert ranks[1].left_at == pytest.approx(when, abs=0.1)


async def test_that_wait_can_be_cancelled_and_blames_nobody(autojump_clock):
    async with simulate(2) as sim:
        ranks = []
        ranks += start(sim, at(1, busy_for(20, ranks)), at(2, shut_down))
        ranks[1].scope.deadline = 5
        await results(ranks)
        assert not [entry for entry in sent(sim, "node1") if "silent" in entry.text]
    assert (ranks[1].left_at, ranks[1].scope.cancelled_caught) == (5, True)
    assert {rank.replica.ending.kind for rank in ranks} == {"shutdown"}


@pytest.mark.parametrize(("body", "error"), [(fail, RankLost), (raising(OSError()), OSError)])
async def test_no_other_cause_waits_for_that_silence(autojump_clock, body, error):
    async with simulate(2) as sim:
        ranks = []
        ranks += start(sim, at(1, busy_for(20, ranks)), at(2, body))
        await ranks[1].raises(error)
        await ranks[0].loses(1, "raised")
    assert ranks[1].left_at == 2.75
