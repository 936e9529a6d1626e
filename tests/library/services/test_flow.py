"""Channels under load: who waits, who does not, and what is never lost."""

import itertools

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.loopback import join, leaving_nothing_behind
from tests.library.helpers.story import HOP, Rank, at, idle, results, seeded, sent, simulate, start

pytestmark = seeded

ALLOWANCE = 256 * 1024
LARGE = "x" * 100_000
BOTH_WAYS = pytest.mark.parametrize(("sender", "reader"), [(0, 1), (1, 0), (1, 2)])


async def fill(channel, to, value=LARGE):
    """Send until that has to wait, and return how many went."""
    for count in itertools.count():
        with trio.move_on_after(5) as waited:
            await channel.send([count, value], to=to)
        if waited.cancelled_caught:
            return count


async def flood(channel, to, value=LARGE):
    while True:
        await channel.send(value, to=to)


async def drain(replica):
    async for _ in replica.channel("flood"):
        pass


async def numbers(channel):
    return [message.value[0] async for message in channel]


@BOTH_WAYS
@pytest.mark.parametrize("size", [1000, 100_000])
async def test_a_rank_that_does_not_read_holds_up_only_that_channel(
    autojump_clock, sender, reader, size
):
    async def body(replica):
        count = None
        if replica.rank == sender:
            count = await fill(replica.channel("full"), reader, "x" * size)
            await trio.sleep(60)
            began = trio.current_time()
            await replica.channel("other").ask("there?", to=reader)
            assert trio.current_time() - began <= 4 * HOP
        elif replica.rank == reader:
            await (await replica.channel("other").receive()).reply("yes")
        count = await replica.broadcast(count, root=sender)
        await replica.finish()
        return count, await numbers(replica.channel("full"))

    async with simulate(3) as sim:
        count, got = (await results(start(sim, body)))[reader]
    assert got == list(range(count))
    assert 0.8 * ALLOWANCE < count * size < ALLOWANCE + size


async def test_a_send_to_several_waits_for_all_and_then_goes_to_all(autojump_clock):
    async def leader(replica):
        channel = replica.channel("c")
        await fill(channel, 1)
        with trio.move_on_after(1):
            await channel.send(["cancelled"])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: channel.send(["rank 1 alone"], to=1))
            await trio.sleep(1)
            await channel.send(["rank 2 has room"], to=2)
            assert trio.current_time() < 30
            await channel.send(["both"])
        await replica.finish()

    async def reader(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.finish)
            return await numbers(replica.channel("c"))

    async with simulate(3) as sim:
        _, late, prompt = await results(start(sim, leader, at(30, reader), reader))
    assert (late, prompt) == ([0, 1, 2, "rank 1 alone", "both"], ["rank 2 has room", "both"])


@pytest.mark.parametrize("channels", ["abc", "aaa"])
async def test_busy_senders_do_not_starve_another(autojump_clock, channels):
    async def sender(replica):
        first, quiet, last = (replica.channel(name) for name in channels)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flood, first, 0)
            await trio.sleep(0.5)
            nursery.start_soon(flood, last, 2)
            with trio.fail_after(30):
                for _ in range(5):
                    await quiet.send("to both")
            replica.shutdown()

    async def reader(replica):
        async for _ in replica.channel(channels[0 if replica.is_leader else 2]):
            await trio.sleep(0.7 + replica.rank / 10 if channels == "aaa" else 0)

    async with simulate(3) as sim:
        await results(start(sim, reader, sender, reader))


async def test_replies_get_past_unread_messages_on_their_channel(autojump_clock):
    async def leader(replica):
        answers = [await replica.channel("c").ask(None) for _ in range(5)]
        await replica.finish()
        return answers

    async def worker(replica):
        await fill(channel := replica.channel("c"), 0)
        for _ in range(5):
            await (await channel.receive()).reply(LARGE)
        await replica.finish()

    async with simulate(2) as sim:
        assert (await results(start(sim, leader, worker)))[0] == [{1: LARGE}] * 5


@BOTH_WAYS
async def test_what_was_sent_before_a_collective_is_there_after_it(autojump_clock, sender, reader):
    async def body(replica):
        if replica.rank == sender:
            for name in "abc":
                await replica.channel(name).send(LARGE, to=reader)
        await replica.barrier()
        began = trio.current_time()
        if replica.rank == reader:
            assert [(await replica.channel(name).receive()).value for name in "cba"] == [LARGE] * 3
        waited = trio.current_time() - began
        await replica.finish()
        return waited

    async with simulate(3) as sim:
        sim.slow([0], [2], bytes_per_second=50_000)
        assert await results(start(sim, body)) == [0] * 3


@BOTH_WAYS
@pytest.mark.parametrize("calls_finish", [True, False])
async def test_finishing_loses_no_message(autojump_clock, sender, reader, calls_finish):
    async def body(replica):
        if replica.rank == sender:
            await trio.sleep(1)
            for number in range(3):
                await replica.channel("c").send([number, LARGE], to=reader)
            if not calls_finish:
                return None
        await replica.finish()
        return await numbers(replica.channel("c"))

    async with simulate(3) as sim:
        sim.slow([0], [2], bytes_per_second=20_000)  # For longer than a goodbye may take.
        ranks = start(sim, body)
        assert (await results(ranks))[reader] == [0, 1, 2]
    assert ranks[0].replica.ending.kind == "finished"


async def test_the_last_worker_to_leave_waits_for_a_stalled_leader(autojump_clock):
    async def leader(replica):
        await replica.finish()
        return await numbers(replica.channel("c"))

    async def worker(replica):
        await replica.channel("c").send([0, LARGE * 10])

    async with simulate(2) as sim:
        ranks = start(sim, leader, at(2, worker))
        await trio.sleep(1)
        ranks[0].node.freeze(4)
        assert await results(ranks) == [[0], None]


async def test_a_leader_may_block_once_finish_has_returned(autojump_clock):
    async def leader(replica):
        await replica.channel("c").send([0, LARGE * 5])
        await replica.finish()
        ranks[0].node.freeze(600)
        await trio.sleep(1)

    async def worker(replica):
        await replica.finish()
        return await numbers(replica.channel("c"))

    async with simulate(2) as sim:
        ranks = start(sim, leader, worker)
        assert await ranks[1].returns() == [0]


@pytest.mark.parametrize("sender", [0, 1])
async def test_what_was_sent_before_a_silence_does_not_wait_for_its_end(autojump_clock, sender):
    async def body(replica):
        if replica.rank != sender:
            await replica.channel("c").receive()
            return trio.current_time()
        await replica.channel("c").send(LARGE * 5)
        async with replica.allow_silence(600):
            ranks[sender].node.freeze(500)
            await trio.sleep(1)

    async with simulate(2) as sim:
        ranks = start(sim, body)
        assert await ranks[1 - sender].returns() < 2


@pytest.mark.parametrize("size", [100, 1_000_000])
async def test_a_verdict_overtakes_a_flood_on_a_thin_link(autojump_clock, size):
    async def leader(replica):
        await flood(replica.channel("flood"), 1, "x" * size)

    async with simulate(3) as sim:
        sim.slow([0], [1], bytes_per_second=50_000)
        ranks = start(sim, leader, drain, idle)
        await trio.sleep(3)
        ranks[2].node.crash()
        await ranks[1].loses(2, "disconnected")
    assert ranks[1].left_at < 3 + 1.1  # The link needs a second for a window and a part.


async def test_a_workers_failure_overtakes_its_own_flood(autojump_clock):
    async def worker(replica):
        with trio.move_on_after(3):
            await flood(replica.channel("flood"), 0, LARGE * 10)
        replica.fail("out of memory")

    async with simulate(2) as sim:
        sim.slow([0], [1], bytes_per_second=25_000)
        leader, failing = start(sim, drain, worker)
        await leader.loses(1, "raised")
        await failing.loses(1, "raised")
        assert not [line for line in sent(sim, "node1", since=3.1) if '"part"' in line.text]
    assert leader.unwound_at < 3 + 2.1


@pytest.mark.parametrize("to", [0, None])
async def test_a_leader_wakes_to_no_more_work_than_it_can_do_at_once(autojump_clock, to):
    async def worker(replica):
        await trio.sleep(2)
        await flood(replica.channel("flood"), to, value=1)

    async with simulate(16) as sim:
        ranks = start(sim, idle, worker)
        await trio.sleep(1)
        ranks[0].node.freeze()
        await trio.sleep(2)
        posts = sum('"type":"post"' in entry.text for entry in sim.trace)
    assert 1000 < posts * (15 if to is None else 1) < 2500


async def test_a_stalled_rank_wakes_to_the_verdict_despite_a_flood(autojump_clock):
    async def leader(replica):
        await flood(replica.channel("flood"), 1, LARGE * 10)

    async with simulate(3) as sim:
        ranks = start(sim, leader, drain, idle)
        await trio.sleep(0.5)
        ranks[1].node.freeze(5)
        await trio.sleep(1)
        ranks[2].node.crash()
        await ranks[1].loses(2, "disconnected")


@pytest.mark.replica_seeds(8)
@pytest.mark.parametrize("call", ["send", "receive", "members"])
async def test_a_call_right_after_a_stall_does_not_destroy_the_verdict(autojump_clock, call):
    async def leader(replica):
        await replica.channel("c").send(LARGE * 2, to=2)
        await trio.sleep_until(2)
        await replica.broadcast(LARGE * 3)
        await trio.sleep_forever()

    async def culprit(replica):
        await replica.broadcast()
        replica.fail("out of memory")

    async def stalled(replica):
        channel = replica.channel("c")
        calls = {"send": lambda: channel.send(1), "receive": channel.receive}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.broadcast)
            await trio.sleep_until(3)
            await calls.get(call, replica.members)()
            await trio.sleep_forever()

    async with simulate(3) as sim:
        ranks = start(sim, leader, culprit, stalled)
        await trio.sleep(1.9)
        ranks[2].node.freeze(4)
        await ranks[2].loses(1, "raised")


@pytest.mark.parametrize("blocked", [0, 1])
@pytest.mark.parametrize("dies", [False, True])
async def test_a_blocked_rank_is_sent_little_and_its_host_is_watched(autojump_clock, blocked, dies):
    async def block(replica):
        async with replica.allow_silence(600):
            ranks[blocked].node.freeze(300)
            await trio.sleep(1)
        await replica.finish()
        return await numbers(replica.channel("c"))

    async def send(replica):
        await trio.sleep(1)
        await replica.channel("c").send([0, LARGE * 10])
        await replica.finish()

    async with simulate(2) as sim:
        ranks = [Rank(sim, rank, block if rank == blocked else send) for rank in range(2)]
        await trio.sleep(100)
        assert len(sent(sim, f"node{1 - blocked}")) < 20
        if dies:
            ranks[blocked].node.power_off()
            await ranks[1 - blocked].loses(blocked, "silent")
            assert trio.current_time() < 115
        else:
            assert await ranks[blocked].returns() == [0]


async def test_on_real_sockets_all_ranks_stream_to_all(port):
    sizes = [0, 5, 12_200, 12_288, 40_000, 300_000] * 3

    async def be(rank):
        async with join(port, rank, 3) as replica, trio.open_nursery() as nursery:
            channel, got = replica.channel("c"), {0: [], 1: [], 2: []}

            @nursery.start_soon
            async def send():
                for size in sizes:
                    await channel.send("x" * size, to=range(3))
                await replica.finish()

            async for message in channel:
                got[message.sender].append(len(message.value))
            assert got == dict.fromkeys(range(3), sizes)

    with leaving_nothing_behind(port):
        async with trio.open_nursery() as nursery:
            for rank in range(3):
                nursery.start_soon(be, rank)
