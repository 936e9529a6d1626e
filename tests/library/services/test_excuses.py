"""What may be sent to a rank inside `allow_silence`, and what happens when both sides are."""

import time

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import HOP, Rank, Wire, results, seeded, sent, simulate, start
from trio_replica import open_replica, query_status

pytestmark = seeded


async def blocked_worker(sim, seconds):
    wire = await Wire.join(sim, 1)
    await wire.expect("assembled")
    await wire.send("hush", seconds=seconds)
    return wire


def hushes(sim):
    return [entry for entry in sent(sim, "node0") if '"hush"' in entry.text]


async def test_two_excused_ranks_that_both_stalled_resume_beating(autojump_clock):
    async def body(replica):
        async with replica.allow_silence(30):
            await trio.sleep(0.5)
            if replica.is_leader:
                autojump_clock.jump(20)
            await trio.sleep(60)
        await replica.finish()
        return replica.ending.kind

    async with simulate(2) as sim:
        assert await results(start(sim, body)) == ["finished"] * 2


async def test_many_short_silences_do_not_flood_a_blocked_peer(autojump_clock):
    async def body(replica):
        await trio.sleep(1)
        for _ in range(500):
            async with replica.allow_silence(5):
                await trio.sleep(0.125)
        await trio.sleep_forever()

    async with simulate(2) as sim:
        Rank(sim, 0, body)
        wire = await blocked_worker(sim, 100)
        await trio.sleep(70)
        told = [await wire.expect("hush") for _ in hushes(sim)]
        assert len(told) < 40
        # Whenever the peer reads this, it covers what remains of our silences.
        assert told[-1]["seconds"] > 70
        await wire.send("beat")
        assert (await wire.expect("hush"))["seconds"] == 0


@pytest.mark.parametrize("size", [1000, 40_000])
async def test_an_excused_rank_gets_its_result_although_the_leader_leaves(autojump_clock, size):
    async def body(replica):
        async with replica.allow_silence(60):
            return len(await replica.broadcast("x" * size))

    async with simulate(2) as sim:
        assert await results(start(sim, body)) == [size, size]


async def test_silence_begins_only_once_a_large_result_has_gone_out(autojump_clock):
    async def leader(replica):
        await replica.broadcast("x" * 1_000_000)
        async with replica.allow_silence(5):
            began = trio.current_time()
        await replica.finish()
        return began

    async def worker(replica):
        await replica.broadcast()
        received = trio.current_time()
        await replica.finish()
        return received

    async with simulate(2) as sim:
        began, received = await results(start(sim, leader, worker))
    assert began == received + HOP


async def test_reports_larger_than_the_send_buffer_arrive_whole(autojump_clock):
    async with simulate(300) as sim:
        Rank(sim, 0)
        await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            for rank in range(1, 290):
                nursery.start_soon(lambda rank: Wire.join(sim, rank, host="h" * 1000), rank)
        await trio.sleep(1)
        observers = [sim.start(0, query_status, "node0", host=f"laptop{n}") for n in range(12)]
        await trio.sleep(2.5 * HOP)
        observers[0].freeze(3)
        for status in [await observer.wait() for observer in observers]:
            assert (len(status.ranks), status.missing) == (290, tuple(range(290, 300)))


async def test_a_stalled_worker_reads_the_answer_to_its_shutdown(autojump_clock):
    async def body(replica):
        replica.shutdown()
        await trio.sleep_forever()

    async with simulate(2) as sim:
        leader, worker = Rank(sim, 0), Rank(sim, 1, body)
        await sim.assembled()
        await trio.sleep(1.5 * HOP)  # The verdict is on its way back.
        autojump_clock.jump(1)
        assert await results([leader, worker]) == [None, None]
        assert worker.replica.ending.kind == "shutdown"


async def test_an_integer_that_no_peer_could_decode_raises_in_its_caller(autojump_clock):
    async def body(replica):
        with pytest.raises(ValueError, match="as a string"):
            await replica.all_gather(-(10**4299))
        return await replica.all_gather(2**4096 - 1)

    async with simulate(2) as sim:
        assert await results(start(sim, body)) == [[2**4096 - 1] * 2] * 2


async def test_a_rank_that_wakes_to_waiting_beats_does_not_blame_its_peer(port):
    # Only real sockets wake the reader and fire its deadline in the same turn of the loop.
    async def rank(number):
        addr = f"127.0.0.1:{port}"
        async with open_replica(addr, rank=number, nnodes=2, silence_timeout=1.5) as replica:
            if number == 1:
                async with replica.allow_silence(30):
                    time.sleep(2)  # noqa: ASYNC251
                await trio.sleep(0.1)
            await replica.finish()
        assert replica.ending.kind == "finished"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, trio.run, rank, 1)
        nursery.start_soon(rank, 0)


async def test_a_host_that_boots_too_briefly_to_answer_does_not_restart_keepalive(autojump_clock):
    async def excused(replica):
        async with replica.allow_silence(3600):
            await trio.sleep_forever()

    async with simulate(2) as sim:
        leader, worker = Rank(sim, 0), Rank(sim, 1, excused)
        await trio.sleep_until(1)
        worker.node.power_off()
        await trio.sleep_until(6)
        sim.start(1, trio.sleep_forever).power_off()
        await leader.loses(1, "silent")
    assert leader.unwound_at == 11
