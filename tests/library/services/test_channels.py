"""What `send`, `receive`, `ask` and `reply` promise. Waiting for room is in test_flow.py."""

import math

import pytest
import trio
import trio.testing

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import HOP, finish, idle, results, seeded, simulate, start
from trio_replica import RankLost, open_replica

pytestmark = seeded


async def unread(channel):
    return [(message.sender, message.value) async for message in channel]


@pytest.mark.parametrize("sender", [0, 1])
@pytest.mark.parametrize(
    ("to", "addressees"),
    [(0, [0]), (1, [1]), (2, [2]), ([3, 0, 3], [0, 3]), (range(4), [0, 1, 2, 3]), ((), [])],
)
async def test_a_message_reaches_just_its_addressees(autojump_clock, sender, to, addressees):
    async def body(replica):
        if replica.rank == sender:
            await replica.channel("a").send(("é\n", {"n": 2**70}), to=to)
            await replica.channel("b").send(None)
        await replica.finish()
        return await unread(replica.channel("a")), await unread(replica.channel("b"))

    async with simulate(4) as sim:
        for rank, (a, b) in enumerate(await results(start(sim, body))):
            assert a == [(sender, ["é\n", {"n": 2**70}])] * (rank in addressees)
            assert b == [(sender, None)] * (rank != sender)


async def test_every_worker_answers_a_command(autojump_clock):
    async def leader(replica):
        answers = await replica.channel("commands").ask({"load_lora": "a"})
        replica.shutdown("done")
        return answers

    async def worker(replica):
        async for message in replica.channel("commands"):
            await trio.sleep(10 - replica.rank)
            await message.reply(f"{message.value['load_lora']} on {replica.rank}")

    async with simulate(4) as sim:
        answers, *_ = await results(start(sim, leader, worker))
    assert list(answers.items()) == [(1, "a on 1"), (2, "a on 2"), (3, "a on 3")]


async def test_replies_find_their_own_ask_among_many(autojump_clock):
    async def body(replica):
        channel, answers = replica.channel("squares"), {}

        async def ask(number):
            answers[number] = await channel.ask(number, to=[0, 1, 2])

        async with trio.open_nursery() as nursery:
            for number in range(5):
                nursery.start_soon(ask, number)
            for message in reversed([await channel.receive() for _ in range(15)]):
                await message.reply(message.value**2 + replica.rank)
        await replica.finish()
        return answers

    expected = {n: {rank: n**2 + rank for rank in range(3)} for n in range(5)}
    async with simulate(3) as sim:
        assert await results(start(sim, body)) == [expected] * 3


async def test_a_single_node_can_use_channels_too():
    async with open_replica("") as replica:
        channel = replica.channel("notes")
        with trio.testing.assert_checkpoints():
            assert await channel.ask("anybody?") == {}
        with trio.testing.assert_checkpoints():
            await channel.send(value := ["mine"], to=0)
        value.append("changed later")
        with trio.testing.assert_checkpoints():
            assert (await channel.receive()).value == ["mine"]
        assert replica.channel("notes") is channel


async def test_only_an_ask_takes_a_reply_and_only_one():
    async with open_replica("") as replica, trio.open_nursery() as nursery:
        channel = replica.channel("c")
        await channel.send("told", to=0)
        nursery.start_soon(lambda: channel.ask("asked", to=0))
        told, asked = await channel.receive(), await channel.receive()
        assert (told.wants_reply, asked.wants_reply) == (False, True)
        with pytest.raises(RuntimeError, match="only ask"):
            await told.reply(1)
        # Neither a bad value nor a cancellation uses up the one reply.
        with pytest.raises(TypeError):
            await asked.reply(b"bytes")
        with trio.move_on_after(0):
            await asked.reply(1)
        await asked.reply(1)
        assert not asked.wants_reply
        with pytest.raises(RuntimeError, match="already"):
            await asked.reply(2)


@pytest.mark.parametrize(
    ("value", "to", "error", "words"),
    [
        (math.nan, 0, ValueError, "JSON has no nan"),
        ({1: 2}, 0, TypeError, "keys must be strings"),
        ("x" * 2**20, 0, ValueError, "limit is 1048576"),
        (1, 1, ValueError, "from 0 to 0, not 1"),
        (1, [0, -1], ValueError, "not -1"),
        (1, "0", TypeError, "has '0'"),
        (1, False, TypeError, "has False"),
        (1, 0.0, TypeError, "has 0.0"),
    ],
    ids=range(8),
)
async def test_a_bad_argument_raises_in_its_caller_and_sends_nothing(value, to, error, words):
    async with open_replica("") as replica:
        channel = replica.channel("c")
        for call in channel.send, channel.ask:
            with pytest.raises(error, match=words):
                await call(value, to=to)
        await replica.finish()
        assert await unread(channel) == []


async def test_names_are_text_and_limited_in_number(autojump_clock):
    names = ["", "é\n", "x" * 1024, *map(str, range(253))]

    async def body(replica):
        for bad, error in (None, TypeError), ("x" * 1025, ValueError), ("\udc80", ValueError):
            with pytest.raises(error, match="name"):
                replica.channel(bad)
        for name in names:
            await replica.channel(name).send(name)
        with pytest.raises(ValueError, match="256 channels"):
            replica.channel("one more")
        await replica.finish()
        return [(await replica.channel(name).receive()).value for name in names]

    async with simulate(2) as sim:
        assert await results(start(sim, body)) == [names] * 2


# Cancelling


async def test_a_cancelled_call_has_sent_nothing_and_lost_nothing():
    async with open_replica("") as replica:
        channel = replica.channel("c")
        await channel.send("kept", to=0)
        for call in channel.receive, lambda: channel.send(1, to=0), lambda: channel.ask(2, to=0):
            with trio.move_on_after(0) as scope:
                await call()
            assert scope.cancelled_caught
        await replica.finish()
        assert await unread(channel) == [(0, "kept")]


@pytest.mark.replica_seeds(10)
async def test_a_timeout_in_the_instant_of_arrival_loses_nothing(autojump_clock):
    async def leader(replica):
        for number in range(20):
            await replica.channel("c").send(number)
            await trio.sleep(HOP)
        await replica.finish()

    async def worker(replica):
        got = []
        while len(got) < 20:
            with trio.move_on_after(HOP):
                got.append((await replica.channel("c").receive()).value)
        await replica.finish()
        return got

    async with simulate(2) as sim:
        assert (await results(start(sim, leader, worker)))[1] == list(range(20))


async def test_a_late_reply_to_a_cancelled_ask_is_dropped(autojump_clock):
    async def leader(replica):
        channel = replica.channel("c")
        with trio.move_on_after(1):
            await channel.ask("first")
        answers = await channel.ask("second")
        await replica.finish()
        return answers, await unread(channel)

    async def worker(replica):
        for _ in range(2):
            message = await replica.channel("c").receive()
            await trio.sleep(5)
            await message.reply(message.value)
        await replica.finish()

    async with simulate(2) as sim:
        assert (await results(start(sim, leader, worker)))[0] == ({1: "second"}, [])


# The end


async def test_they_work_while_a_rank_waits_in_finish(autojump_clock):
    async def leader(replica):
        await trio.sleep(60)
        answers = await replica.channel("c").ask("still there?")
        await replica.finish()
        return answers

    async def worker(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.finish)
            async for message in replica.channel("c"):
                await message.reply("yes")
        return "the iteration ended"

    async with simulate(2) as sim:
        assert await results(start(sim, leader, worker)) == [{1: "yes"}, "the iteration ended"]


async def test_once_finished_only_receiving_works_even_outside_the_block():
    async def ask_in_vain():
        with pytest.raises(trio.ClosedResourceError):
            await channel.ask("never answered", to=0)

    async with open_replica("") as replica, trio.open_nursery() as nursery:
        channel = replica.channel("c")
        nursery.start_soon(ask_in_vain)
        asked = await channel.receive()
        await channel.send("x" * 500_000, to=0)
        await replica.finish()
    for call in channel.send, channel.ask, asked.reply:
        with pytest.raises(trio.ClosedResourceError):
            await call("too late")
    assert len((await channel.receive()).value) == 500_000
    with pytest.raises(trio.EndOfChannel):
        await channel.receive()


async def test_a_shielded_call_raises_the_loss_and_does_not_hang(autojump_clock):
    async def flood(channel):
        while True:
            await channel.send("x" * 300_000, to=0)

    async def expect_loss(call, channel):
        with trio.CancelScope(shield=True), pytest.raises(RankLost, match="rank 2"):
            await call(channel)

    async def worker(replica):
        async with trio.open_nursery() as nursery:
            calls = [flood, unread, lambda channel: channel.ask(1, to=0)]
            for name, call in enumerate(calls):
                nursery.start_soon(expect_loss, call, replica.channel(str(name)))

    async with simulate(3) as sim:
        ranks = start(sim, idle, worker, idle)
        await trio.sleep(5)
        ranks[2].node.crash()
        await ranks[1].loses(2, "disconnected")


async def test_nothing_crosses_assemblies(autojump_clock):
    async def launcher():
        async with open_replica() as first:
            await first.channel("c").send("old")
            await finish(first)
        async with open_replica() as second:
            await second.channel("c").send("new")
            await finish(second)
        return [[value for _, value in await unread(it.channel("c"))] for it in (first, second)]

    async with simulate(2) as sim:
        for node in [sim.start(rank, launcher) for rank in range(2)]:
            assert await node.wait() == [["old"], ["new"]]
