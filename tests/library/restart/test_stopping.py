"""After a stop nothing restarts, even if the stop crossed a crash."""

import random

import pytest
import trio

from tests.library.helpers.story import HOP, results, seeded, simulate
from tests.library.restart.story import Runner, cleaning_up_for, failing, serve, start
from trio_replica import RankLost, testing


@seeded
@pytest.mark.parametrize("asked", [0, 2])
async def test_a_stop_reaches_every_body(autojump_clock, asked):
    async with simulate(3) as sim:
        ranks = start(sim, serve)
        await trio.sleep(1)
        ranks[asked].stop.set()
        assert await results(ranks) == [f"rank {asked} was asked to stop"] * 3


@seeded
@pytest.mark.parametrize("rank", [0, 1])
async def test_a_stop_that_is_already_set_opens_nothing(autojump_clock, rank):
    async with simulate(2) as sim:
        runner = Runner(sim, rank, serve)
        runner.stop.set()
        assert await runner.returns() is None
    assert [entry.kind for entry in sim.trace] == ["start", "exit"]


@seeded
@pytest.mark.parametrize("asked", [0, 1])
@pytest.mark.parametrize("when", [0.05, 5], ids=["pausing", "assembling"])
async def test_between_attempts_a_stop_ends_only_that_call(autojump_clock, asked, when):
    async with simulate(3) as sim:
        ranks = start(sim, serve)
        await trio.sleep(1)
        ranks[2].node.crash()
        await trio.sleep(2 * HOP + when)
        ranks[asked].stop.set()
        assert await ranks[asked].returns() is None
        assert ranks[asked].left_at < 1.1 + when + 2 * HOP
        for number in asked, 2:
            ranks[number] = Runner(sim, number, serve)
        await trio.sleep(1)
        assert [rank.attempts[-1] for rank in ranks] == [1, 1, 1]


@seeded
async def test_a_crash_in_a_drain_fails_the_drain(autojump_clock):
    async def drain(replica):
        replica.request_stop()
        await trio.sleep(60)

    async with simulate(3) as sim:
        ranks = start(sim, serve, drain, serve)
        await trio.sleep(1)
        ranks.pop().node.crash()
        for rank in ranks:
            assert (await rank.raises(RankLost)).rank == 2
            assert not rank.restarts


@seeded
async def test_a_stop_set_just_before_the_body_raises_is_announced(autojump_clock):
    async def stop_and_raise(replica):
        ranks[1].stop.set()
        raise OSError

    async with simulate(2) as sim:
        ranks = start(sim, serve, stop_and_raise)
        await ranks[0].raises(RankLost)
        await ranks[1].raises(OSError)
    assert not ranks[0].restarts


@seeded
@pytest.mark.parametrize("asked", [[0], [1], [1, 2], [0, 1, 2]])
async def test_a_stop_while_the_body_unwinds_reaches_ranks_that_are_slower_still(
    autojump_clock, asked
):
    async with simulate(4) as sim:
        ranks = start(sim, cleaning_up_for(2), cleaning_up_for(3), cleaning_up_for(20))
        await trio.sleep(1)
        ranks.pop().node.crash()
        await trio.sleep(1)
        for number in asked:
            ranks[number].stop.set()
        for rank in ranks:
            assert (await rank.raises(RankLost)).rank == 3
            assert rank.attempts == [0]
    assert trio.current_time() < 22


@seeded
async def test_replacements_are_told_too_and_have_no_error_to_raise(autojump_clock):
    async with simulate(4) as sim:
        ranks = start(sim, serve, cleaning_up_for(3), cleaning_up_for(5), serve)
        await trio.sleep(1)
        ranks[3].node.crash()
        await trio.sleep(1)
        ranks[1].stop.set()
        ranks[0].node.crash()
        replacements = [Runner(sim, rank, serve) for rank in (0, 3)]
        assert await results(replacements) == [None, None]
        for rank in ranks[1:3]:
            await rank.raises(RankLost)
    assert not any(rank.attempts for rank in replacements)
    assert trio.current_time() < 7


@seeded
@pytest.mark.parametrize("fault", ["crash", "power_off"])
async def test_nobody_waits_to_tell_a_leader_that_died(autojump_clock, fault):
    async with simulate(2) as sim:
        leader, worker = start(sim, serve)
        await trio.sleep(1)
        getattr(leader.node, fault)()
        worker.stop.set()
        assert (await worker.raises(RankLost)).rank == 0
    assert worker.left_at < (1.1 if fault == "crash" else 12)


@seeded
@pytest.mark.parametrize("asked", [0, 1])
async def test_telling_a_rank_that_never_comes_back_has_a_bound(autojump_clock, asked):
    async with simulate(3) as sim:
        ranks = start(sim, cleaning_up_for(2))
        await trio.sleep(1)
        ranks[2].node.crash()
        await trio.sleep(1)
        ranks[asked].stop.set()
        ranks[1 - asked].node.crash()
        assert (await ranks[asked].raises(RankLost)).rank == 2
    assert 33 <= ranks[asked].left_at < 34


@seeded
async def test_nobody_needs_telling_once_the_budget_is_spent(autojump_clock):
    async with simulate(2) as sim:
        leader, worker = start(sim, failing(after=1), cleaning_up_for(2), max_restarts=0)
        await trio.sleep(2)
        worker.stop.set()
        await leader.raises(MemoryError)
        await worker.raises(RankLost)
    assert worker.left_at < 4


async def stop_crosses_a_failure(seed):
    chance = random.Random(seed)
    nnodes, latency = chance.randint(2, 5), chance.choice([0.0001, 0.01, 0.2])
    fault = chance.choice(["crash", "power_off", "raise", "fail"])
    # A leader that dies can tell nobody.
    victim = chance.randrange(fault in ("crash", "power_off"), nnodes)
    asked = chance.choice([rank for rank in range(nnodes) if rank != victim])
    through_the_body, replaced = chance.random() < 0.5, chance.random() < 0.5
    cleanup = [chance.choice([0, 0.05, 3]) for _ in range(nnodes)]
    if fault == "raise":
        cleanup[victim] = 0  # Its exception is reported only after this.
    fail_at = 10

    async def body(replica):
        try:
            if replica.rank == victim and replica.attempt == 0 and fault in ("raise", "fail"):
                await trio.sleep_until(fail_at)
                if fault == "raise":
                    raise OSError
                replica.fail("on purpose")
            await trio.sleep_forever()
        finally:
            if replica.rank == asked:
                ask()  # At the latest.
            with trio.CancelScope(shield=True):
                await trio.sleep(cleanup[replica.rank])

    def ask():
        if not through_the_body:
            ranks[asked].stop.set()
        elif ranks[asked].node.running:
            ranks[asked].replica.request_stop()

    async def ask_at(when):
        await trio.sleep_until(when)
        ask()

    async with testing.open_simulation(nnodes, latency=(latency / 4, latency)) as sim:
        ranks = start(sim, body)
        survivors = list(ranks)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask_at, fail_at + chance.uniform(-2, 3) * latency)
            await trio.sleep_until(fail_at)
            if fault in ("crash", "power_off"):
                getattr(survivors.pop(victim).node, fault)()
                if replaced:
                    ranks.append(Runner(sim, victim, body))
        for rank in survivors:
            await rank.node.wait()
            assert isinstance(rank.error, RankLost | OSError), repr(rank.error)
        assert trio.current_time() < fail_at + 10 * (fault == "power_off") + 4 + 25 * latency
    assert not any(attempt for rank in ranks for attempt in rank.attempts)


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_stop_that_crosses_a_failure_ends_every_rank_promptly(seeds):
    for seed in seeds:
        testing.run(stop_crosses_a_failure, seed, seed=seed)
