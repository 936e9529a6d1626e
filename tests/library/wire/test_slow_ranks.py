"""The figures and rules that the specification gives for stalls, slow links and bad handshakes."""

import itertools

import pytest
import trio

from tests.library.helpers.peers import JOIN, connect, serving, take_seat
from tests.library.wire.test_specification import HELLO, keep_beating
from trio_replica import LeaderUnreachable, RankLost, open_replica
from trio_replica.testing import open_simulation


@pytest.mark.parametrize(
    ("lines", "field"),
    [
        ([HELLO | {"nonce": "short"}], "nonce"),
        ([HELLO, {"type": "proof"}], "mac"),
        ([JOIN | {"config": None}], "config"),
        ([{"type": "query"}], "version"),
    ],
    ids=["hello", "proof", "join", "query"],
)
async def test_a_malformed_handshake_is_refused_naming_the_field(autojump_clock, lines, field):
    async with open_simulation(2) as sim:
        sim.start(0, serving(secret="swordfish"))
        *_, refused = await (await connect(sim, *lines)).receive_all()
    assert (refused["type"], refused["reason"]) == ("refused", "protocol")
    assert field in refused["detail"]


# Dialling


@pytest.mark.parametrize(("rank", "first_wait"), [(1, 10), (3, 12.5)])
async def test_the_wait_for_an_answer_doubles_and_grows_with_rank(autojump_clock, rank, first_wait):
    async with open_simulation(4) as sim:
        leader = sim.start(0, serving())
        await trio.sleep(0.1)
        leader.freeze()
        with pytest.raises(LeaderUnreachable):
            await sim.start(rank, serving(timeout=100)).wait()
        joins = [entry.time for entry in sim.trace if '"join"' in entry.text]
    waits = [later - earlier for earlier, later in itertools.pairwise(joins)]
    assert waits == pytest.approx([first_wait, 2 * first_wait, 4 * first_wait], abs=0.1)


async def test_a_join_whose_sender_has_hung_up_gets_no_seat(autojump_clock):
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving())
        await trio.sleep(0.1)
        leader.freeze(1)
        worker = await connect(sim, JOIN)
        await worker.stream.send_eof()
        assert await worker.receive_all() == []
        assert leader.running


async def test_a_leader_that_was_stalled_assembles_only_after_a_pong(autojump_clock):
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving())
        await trio.sleep(0.1)
        leader.freeze(8)
        await trio.sleep(9)
        worker = await connect(sim, JOIN)
        seated, ping = await worker.receive(), await worker.receive()
        assert (seated["type"], ping["type"]) == ("seated", "ping")
        with trio.move_on_after(5) as waiting:
            await worker.receive()
        assert waiting.cancelled_caught
        await worker.send(ping | {"type": "pong"})
        assert (await worker.receive())["type"] == "assembled"


# Stalls


@pytest.mark.parametrize("start", [0.1, 2.4, 3.3, 4.99])
@pytest.mark.parametrize(("rank", "harmless"), [(0, 7.4), (1, 6.6)])
async def test_how_long_a_stall_is_harmless(autojump_clock, rank, harmless, start):
    async with open_simulation(2) as sim:
        nodes = [sim.start(number, serving()) for number in range(2)]
        await trio.sleep(start)
        nodes[rank].freeze(harmless)
        await trio.sleep(30)
        assert all(node.running for node in nodes)
        nodes[rank].freeze(10.1)
        with pytest.raises(RankLost) as caught:
            await nodes[1 - rank].wait()
    assert (caught.value.rank, caught.value.reason) == (rank, "silent")


@pytest.mark.parametrize(("size", "blamed"), [(300_000, 1), (1_000_000, 0)])
async def test_a_stuck_rank_gets_the_verdict_if_the_kernels_hold_it(autojump_clock, size, blamed):
    async def rank():
        async with open_replica() as replica:
            await trio.sleep(0 if replica.rank else 1)
            await replica.broadcast("x" * size)
            if replica.rank == 1:
                replica.fail("out of memory")
            await trio.sleep_forever()

    async with open_simulation(3) as sim:
        nodes = [sim.start(number, rank) for number in range(3)]
        await trio.sleep(0.5)
        nodes[2].freeze(4)
        with pytest.raises(RankLost) as caught:
            await nodes[2].wait()
    assert caught.value.rank == blamed


# The goodbye


@pytest.mark.parametrize(("bytes_per_second", "seconds"), [(250_000, 4), (25_000, 10)])
async def test_progress_prolongs_the_goodbye_up_to_the_silence_timeout(
    autojump_clock, bytes_per_second, seconds
):
    async def leader():
        async with open_replica() as replica:
            await replica.broadcast("x" * 1_000_000)
            replica.shutdown()

    async def worker():
        async with open_replica() as replica:
            await replica.broadcast()
            await trio.sleep_forever()

    async with open_simulation(2) as sim:
        sim.slow([0], [1], bytes_per_second=bytes_per_second)
        sim.start(1, worker)
        await sim.start(0, leader).wait()
        assert trio.current_time() == pytest.approx(seconds, abs=0.2)


async def test_beats_do_not_prolong_the_goodbye(autojump_clock):
    async def leader():
        async with open_replica() as replica:
            replica.shutdown()

    async with open_simulation(2) as sim, trio.open_nursery() as nursery:
        node = sim.start(0, leader)
        nursery.start_soon(keep_beating, await take_seat(sim), 0.1)
        await node.wait()
        assert trio.current_time() == pytest.approx(0.75, abs=0.05)
        nursery.cancel_scope.cancel()
