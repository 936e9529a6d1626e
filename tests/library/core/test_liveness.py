"""Silence is noticed with no traffic, each rank judges by its own timeout, and stalls are fair."""

import itertools
import math

import pytest
import trio

from tests.library.helpers.story import (
    ASSEMBLED,
    HOP,
    Rank,
    Wire,
    at,
    finish,
    idle,
    results,
    seeded,
    sent,
    simulate,
    start,
)

pytestmark = seeded


def last_heard(sim, host, peer, *, until):
    return sent(sim, host, peer, until=until - HOP)[-1].time + HOP


def excused(seconds, body=idle):
    async def quietly(replica):
        async with replica.allow_silence(seconds):
            await body(replica)

    return quietly


async def test_a_power_cut_is_noticed_ten_seconds_after_the_last_word(autojump_clock):
    async with simulate(3) as sim:
        leader, victim, witness = start(sim)
        await trio.sleep(21)
        victim.node.power_off()
        assert "allow_silence()" in str(await leader.loses(1, "silent"))
        await witness.loses(1, "silent")
        assert leader.unwound_at == pytest.approx(last_heard(sim, "node1", "node0", until=21) + 10)
    assert witness.unwound_at == leader.unwound_at + HOP


async def test_each_worker_judges_the_leader_by_its_own_timeout(autojump_clock):
    async with simulate(3) as sim:
        leader, *workers = [Rank(sim, n, silence_timeout=t) for n, t in enumerate([10, 2, 40])]
        await trio.sleep(20.75)
        leader.node.power_off()
        for worker, timeout in zip(workers, [2, 40], strict=True):
            await worker.loses(0, "silent")
            heard = last_heard(sim, "node0", worker.node.host, until=20.75)
            assert worker.unwound_at == pytest.approx(heard + timeout)


@pytest.mark.parametrize("timeouts", [(1, 600, 7), (600, 1, 7)])
async def test_peers_beat_often_enough_for_whoever_listens(autojump_clock, timeouts):
    async with simulate(3) as sim:
        await results(
            [Rank(sim, n, at(15, finish), silence_timeout=t) for n, t in enumerate(timeouts)]
        )
        for speaker, listener in (0, 1), (0, 2), (1, 0), (2, 0):
            times = [entry.time for entry in sent(sim, f"node{speaker}", f"node{listener}")]
            assert max(b - a for a, b in itertools.pairwise(times)) <= timeouts[listener] / 2


async def test_a_partition_shorter_than_half_the_timeout_does_no_harm(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim, at(40, finish))
        await trio.sleep(9.99)
        sim.partition([0], [1, 2])
        await trio.sleep(5)
        sim.heal()
        await results(ranks)
    assert all(rank.ran_to_its_end for rank in ranks)


async def test_each_side_of_a_partition_blames_the_other(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim)
        await trio.sleep(1)
        sim.partition([0, 1], [2])
        for rank, blamed in zip(ranks, [2, 2, 0], strict=True):
            await rank.loses(blamed, "silent")
    assert [rank.unwound_at - 10 for rank in ranks] == [ASSEMBLED, ASSEMBLED + HOP, ASSEMBLED + HOP]


async def test_a_worker_that_cannot_be_heard_is_told_so(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim)
        await trio.sleep(1)
        sim.partition([2], [0], one_way=True)
        for rank in ranks:
            await rank.loses(2, "silent")


async def test_a_leader_that_one_worker_cannot_hear_is_blamed_by_all(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim)
        await trio.sleep(1)
        sim.partition([0], [2], one_way=True)
        assert len({str(await rank.loses(0, "silent")) for rank in ranks}) == 1


async def test_any_byte_is_a_sign_of_life(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0)
        worker = await Wire.join(sim, 1)
        for when, byte in enumerate(b'{"type"', start=1):
            await trio.sleep_until(9 * when)
            await worker.stream.send_all(bytes([byte]))
        await leader.loses(1, "silent")
    assert leader.unwound_at == 63 + HOP + 10


async def test_ranks_that_were_all_stalled_blame_nobody(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim, at(200, finish))
        await trio.sleep(1)
        autojump_clock.jump(180)
        await results(ranks)
    assert all(rank.ran_to_its_end for rank in ranks)


async def test_an_excused_worker_has_its_allowance_and_then_the_timeout(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0)
        worker = await Wire.join(sim, 1)
        await trio.sleep_until(1)
        await worker.send("hush", seconds=100)
        await leader.loses(1, "silent")
    assert leader.unwound_at == 1 + HOP + 100 + 10


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("fault", "reason", "delay"), [("crash", "disconnected", HOP), ("power_off", "silent", 10)]
)
async def test_death_is_noticed_inside_allow_silence(autojump_clock, victim, fault, reason, delay):
    async with simulate(2) as sim:
        ranks = [Rank(sim, n, excused(600) if n == victim else idle) for n in (0, 1)]
        await trio.sleep(1)
        getattr(ranks[victim].node, fault)()
        await ranks[1 - victim].loses(victim, reason)
    assert ranks[1 - victim].unwound_at == 1 + delay


async def test_allowances_overlap_and_are_withdrawn_on_leaving(autojump_clock):
    async def body(replica):
        async with replica.allow_silence(100):
            await trio.sleep_until(2)
            async with replica.allow_silence(5):
                await trio.sleep_until(3)
            with pytest.raises(KeyError):
                async with replica.allow_silence(500):
                    await trio.sleep_until(4)
                    raise KeyError
        await replica.finish()

    async with simulate(2) as sim:
        await results(start(sim, finish, at(1, body)))
        hushes = [entry.text for entry in sent(sim, "node1") if "hush" in entry.text]
    assert hushes == [f'{{"type":"hush","seconds":{s}.0}}' for s in (100, 99, 98, 500, 97, 0)]


@pytest.mark.parametrize("quiet", [{0}, {1}, {0, 1, 2}])
async def test_announcing_a_silence_takes_at_most_a_round_trip(autojump_clock, quiet):
    entries = []

    async def note_the_time(replica):
        entries.append(trio.current_time())
        await trio.sleep(1)

    async def body(replica):
        async with trio.open_nursery() as nursery:
            for _ in range(2 if replica.rank in quiet else 0):
                nursery.start_soon(excused(5, note_the_time), replica)
        await replica.finish()

    async with simulate(3) as sim:
        await results(start(sim, at(1, body)))
    assert len(entries) == 2 * len(quiet)
    assert max(entries) <= 1 + 2 * HOP


async def test_bulk_data_waits_for_an_excused_worker_and_is_not_lost(autojump_clock):
    value = "x" * 900_000

    async def body(replica):
        await replica.broadcast(value)
        await replica.finish()

    async with simulate(2) as sim:
        leader = Rank(sim, 0, body)
        worker = await Wire.join(sim, 1)
        await worker.expect("assembled")
        await worker.send("hush", seconds=100)
        await worker.send("call", op="broadcast")
        await trio.sleep(90)
        await worker.send("pong", token=(await worker.expect("ping"))["token"])
        assert (await worker.expect("result"))["value"] == value
        await worker.send("call", op="finish")
        await leader.returns()


@pytest.mark.parametrize("seconds", [math.inf, math.nan, -1, "5", None])
async def test_silence_is_allowed_only_for_a_finite_time(autojump_clock, seconds):
    async with simulate(1) as sim:
        [rank] = start(sim, excused(seconds))
        with pytest.raises((ValueError, TypeError), match="seconds"):
            await rank.returns()
