"""A slow name server, network or leader only ever slows an assembly."""

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import (
    ASSEMBLED,
    HOP,
    Rank,
    Wire,
    at,
    finish,
    results,
    sent,
    simulate,
    start,
)
from trio_replica import Dropped, Joined, LeaderUnreachable, Waiting

pytestmark = pytest.mark.replica_seeds(4)


@pytest.mark.parametrize("delay", [5.05, 12, 90])
async def test_a_slow_lookup_is_waited_for(autojump_clock, delay):
    async with simulate(2) as sim:
        sim.dns("node0", 0, delay=delay)
        ranks = start(sim, finish)
        await results(ranks)
    assert ranks[0].entered_at == pytest.approx(delay + ASSEMBLED)


async def test_slow_lookups_find_a_leader_that_starts_late(autojump_clock):
    async with simulate(2) as sim:
        sim.dns("node0", 0, delay=5.05)
        worker = Rank(sim, 1, finish)
        await trio.sleep(30)
        await results([Rank(sim, 0, finish), worker])
    assert worker.entered_at < 36


async def test_a_dial_that_hangs_does_not_hide_a_leader_that_has_moved(autojump_clock):
    async with simulate(2) as sim:
        sim.partition([0], [1])
        sim.dns("node0", 0, delay=6)
        worker = Rank(sim, 1, finish)
        await trio.sleep(20)
        leader = Rank(sim, 0, finish, host="spare")
        sim.dns("node0", "spare", delay=6)
        await results([leader, worker])
    assert worker.entered_at < 27


@pytest.mark.parametrize("secret", [None, "shared"])
@pytest.mark.parametrize("latency", [1.3, 1.8, 2.4, 3])
async def test_a_round_trip_of_seconds_is_slow_and_no_more(autojump_clock, secret, latency):
    async with simulate(2) as sim:
        sim.slow([0], [1], latency=latency)
        await results(start(sim, finish, secret=secret))


async def test_a_large_join_may_take_its_time_on_a_thin_link(autojump_clock):
    async with simulate(2) as sim:
        sim.slow([0], [1], bytes_per_second=10_000)
        ranks = start(sim, finish, config={"vocabulary": "x" * 60_000})
        await results(ranks)
    assert 6 < ranks[0].entered_at < 7


@pytest.mark.parametrize("secret", [None, "shared"])
@pytest.mark.parametrize("stall", [6, 10 + HOP, 10 + 2 * HOP, 10 + 3 * HOP, 25, 200])
@pytest.mark.slow
async def test_a_leader_that_stalls_seats_each_worker_once(autojump_clock, stall, secret):
    async with simulate(4) as sim:
        leader = Rank(sim, 0, at(250, finish), secret=secret)
        await trio.sleep(1)
        leader.node.freeze(stall)
        await results([leader, *(Rank(sim, n, finish, secret=secret) for n in (1, 2, 3))])
    assert leader.entered_at < 1 + stall + 1
    # Only a hang-up that is still on its way can get a seat, and then only for a moment.
    assert len(leader.saw(Joined)) - 3 == len(leader.saw(Dropped)) <= (10 < stall < 11)


@pytest.mark.parametrize("hops", [-1, 0.5, 1, 1.5, 2.5, 5])
async def test_a_worker_that_leaves_as_the_leader_wakes_ends_no_replica(autojump_clock, hops):
    async with simulate(3) as sim:
        leader, early = Rank(sim, 0, at(30, finish)), Rank(sim, 1, finish)
        await trio.sleep_until(3)
        leader.node.freeze()
        await trio.sleep_until(8)
        late = Rank(sim, 2, finish)
        # The early worker last heard the beat at 2.5 s, so it gives up one hop after 12.5 s.
        await trio.sleep_until(12.5 + hops * HOP)
        leader.node.thaw()
        await results([leader, early, late])
    assert len(early.saw(Dropped)) == (hops > 0)


async def test_a_join_with_its_hang_up_behind_it_takes_no_seat(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, finish)
        await trio.sleep(0.5)
        leader.node.freeze(0.25)
        await (await Wire.join(sim, 1)).stream.aclose()
        await trio.sleep(1)
        assert not leader.saw(Joined)
        await results([leader, Rank(sim, 1, finish)])


async def test_workers_wait_ever_longer_and_do_not_come_back_together(autojump_clock):
    async with simulate(9) as sim:
        leader = Rank(sim, 0)
        await trio.sleep(0.5)
        leader.node.freeze()
        workers = [Rank(sim, rank, timeout=120) for rank in range(1, 9)]
        for worker in workers:
            assert "did not answer" in str(await worker.raises(LeaderUnreachable))
        joins = [[entry.time for entry in sent(sim, worker.node.host)] for worker in workers]
    for first, second, third, _ in joins:
        assert 10 <= second - first <= 15
        assert third - second == pytest.approx(2 * (second - first), abs=0.1)
    assert len({round(times[1], 1) for times in joins}) == 8
    assert all(len(worker.saw(Waiting)) > 15 for worker in workers)


@pytest.mark.parametrize("timeout", [10, 30])
async def test_a_leader_whose_every_turn_is_late_still_assembles(autojump_clock, timeout):
    async with simulate(3) as sim:
        leader = Rank(sim, 0, silence_timeout=timeout)
        await trio.sleep(0.5)
        leader.node.freeze()
        Rank(sim, 1, silence_timeout=timeout), Rank(sim, 2, silence_timeout=timeout)
        for _ in range(4):
            await trio.sleep(9)
            leader.node.thaw()
            await trio.sleep(HOP / 2)
            leader.node.freeze()
    assert leader.entered_at < 30


async def test_a_worker_that_beats_but_ignores_pings_only_delays_it(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0)
        await trio.sleep(0.5)
        leader.node.freeze(4.5)
        worker = await Wire.join(sim, 1)
        for _ in range(10):
            await trio.sleep(2)
            await worker.send("beat")
    assert leader.entered_at == 15
