"""Batching and pacing, with simulated ranks on the mock clock."""

from contextlib import ExitStack, asynccontextmanager

import pytest
import trio

from trio_replica import open_replica
from trio_replica.testing import open_simulation
from trio_replica_commands.engine import model
from trio_replica_commands.engine.dialects import EngineFailed
from trio_replica_commands.engine.faults import Faults
from trio_replica_commands.engine.metrics import Metrics
from trio_replica_commands.engine.scheduler import MAX_WAITING, Scheduler
from trio_replica_commands.http import HTTPError


@asynccontextmanager
async def running(token_times, slots=256):
    scheduler = Scheduler(Metrics({}, token_slots=1), max_num_seqs=slots)

    async def node():
        async with open_replica() as replica:
            shard = model.Shard(replica, Faults(sim_token_time=token_times[replica.rank]))
            await (scheduler.run(shard) if replica.is_leader else shard.follow())

    async with open_simulation(len(token_times), seed=1, latency=0) as sim:
        for rank in range(len(token_times)):
            sim.start(rank, node)
        await sim.assembled()
        yield scheduler


def sequence(tokens):
    return model.Sequence("prompt", prompt_tokens=1, max_tokens=tokens)


async def finishing_times(scheduler, lengths):
    began, times = trio.current_time(), {}

    async def read(index, generation):
        async for _ in generation:
            times[index] = trio.current_time() - began

    with ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            for index, tokens in enumerate(lengths):
                generation = stack.enter_context(scheduler.generate([sequence(tokens)]))
                nursery.start_soon(read, index, generation)
    return [times[index] for index in range(len(lengths))]


@pytest.mark.parametrize("token_times", [(2, 1, 1), (1, 2, 1), (1, 1, 2)])
async def test_200_requests_share_each_step_at_the_slowest_ranks_pace(autojump_clock, token_times):
    async with running(token_times) as scheduler:
        assert await finishing_times(scheduler, [5] * 200) == pytest.approx([10] * 200)


async def test_a_freed_slot_goes_to_the_oldest_request_at_the_next_step(autojump_clock):
    async with running((1, 1), slots=2) as scheduler:
        assert await finishing_times(scheduler, [10, 2, 3, 1]) == pytest.approx([10, 2, 5, 6])


async def test_a_request_that_nobody_reads_is_generated_and_delays_nobody(autojump_clock):
    async with running((1, 1)) as scheduler:
        with scheduler.generate([sequence(3)]) as unread:
            assert await finishing_times(scheduler, [5]) == pytest.approx([5])
            scheduler.fail("a later loss")
            assert [len(deltas) async for deltas in unread] == [3]


async def test_a_health_step_waits_for_a_stalled_rank_and_fails_with_it(autojump_clock):
    async with running((0, 100)) as scheduler:
        await scheduler.wait_for_step()
        with scheduler.generate([sequence(1)]), trio.move_on_after(50) as scope:
            await scheduler.wait_for_step()
        assert scope.cancelled_caught
        scheduler.fail("rank 1 is lost")
        with pytest.raises(EngineFailed, match="rank 1 is lost"):
            await scheduler.wait_for_step()


async def test_a_drain_waits_for_a_request_that_is_still_to_be_parsed(autojump_clock):
    async def request():
        with scheduler.expect_request():
            await trio.sleep(10)
        await finishing_times(scheduler, [3])

    async with running((1, 1)) as scheduler, trio.open_nursery() as nursery:
        began = trio.current_time()
        nursery.start_soon(request)
        await trio.sleep(1)
        await scheduler.wait_until_idle(patience=1)
        assert trio.current_time() - began == pytest.approx(13)


async def test_the_queue_is_bounded(autojump_clock):
    async with running((1, 1)) as scheduler:
        with (
            scheduler.generate([sequence(1) for _ in range(MAX_WAITING)]),
            pytest.raises(HTTPError, match="queue is full"),
            scheduler.generate([sequence(1)]),
        ):
            pass
        assert await finishing_times(scheduler, [1]) == pytest.approx([1])


@pytest.mark.parametrize("nnodes", [2, 3, 1000])
def test_a_token_needs_every_ranks_share_and_not_their_number(nnodes):
    def token(ranks, nnodes):
        one = sequence(1)
        return one.advance(model.forward([one.state], rank, nnodes)[0] for rank in ranks)

    assert token(range(nnodes), nnodes) == token([0], 1) != token(range(1, nnodes), nnodes)
