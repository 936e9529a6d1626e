"""Channels under asyncio. Calls run on another thread, so a cancellation can come too late."""

import asyncio
import contextlib
import random
import time

import pytest
import trio

from tests.library.adapters import peers
from tests.library.adapters.peers import in_asyncio, settings
from trio_replica import RankLost
from trio_replica.aio import open_replica


async def let_it_complete_unseen(replica):
    """Let other tasks hand their calls over, and hold the loop while those are performed."""
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    for n in range(20):  # Each of these waits for a turn of trio's scheduler.
        replica.request_stop(str(n))


async def unread(replica, channel):
    await replica.finish()
    return [message.value async for message in channel]


@in_asyncio
async def test_ask_reply_and_iteration(port, peer):
    async def other(replica):
        channel = replica.channel("commands")
        await channel.send("hello")
        answers = await channel.ask("ready?")
        await (await channel.receive()).reply("ok")
        await replica.finish()
        return answers

    worker = peer(other)
    async with open_replica(**settings(port)) as replica:
        channel = replica.channel("commands")
        assert channel.name == "commands" and replica.channel("commands") is channel
        message = await channel.receive()
        assert (message.sender, message.value, message.wants_reply) == (1, "hello", False)
        message = await channel.receive()
        assert message.wants_reply
        await message.reply("yes")
        with pytest.raises(RuntimeError, match="already"):
            await message.reply("yes")
        assert await channel.ask("load", to=(rank for rank in [1])) == {1: "ok"}
        await channel.send("unread", to=0)
        await replica.finish()
        with pytest.raises(trio.ClosedResourceError):
            await channel.send("late")
    assert worker.outcome() == {0: "yes"}
    assert [message.value async for message in channel] == ["unread"]
    with pytest.raises(trio.EndOfChannel):
        await channel.receive()


@in_asyncio
async def test_a_value_is_read_when_the_call_is_made():
    async with open_replica() as replica:
        channel, value = replica.channel("a"), {"steps": [1]}
        asyncio.get_running_loop().call_soon(value["steps"].clear)
        await channel.send(value, to=0)
        assert await unread(replica, channel) == [{"steps": [1]}]


@in_asyncio
async def test_receives_that_are_cancelled_too_late_put_their_messages_back():
    async with open_replica() as replica:
        channel = replica.channel("a")
        for n in range(3):
            await channel.send(n, to=0)
        for receivers in 2, 1:
            tasks = [asyncio.create_task(channel.receive()) for _ in range(receivers)]
            await let_it_complete_unseen(replica)
            for task in reversed(tasks):
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
        assert await unread(replica, channel) == [0, 1, 2]


@in_asyncio
async def test_a_message_that_is_put_back_wakes_another_receiver():
    async with open_replica() as replica:
        channel = replica.channel("a")
        for n in range(8):  # Which of the two gets the message is up to trio's scheduler.
            await channel.send(n, to=0)
            first, second = (asyncio.create_task(channel.receive()) for _ in range(2))
            await let_it_complete_unseen(replica)
            first.cancel()
            assert (await second).value == n


@in_asyncio
async def test_a_send_that_is_cancelled_too_late_returns_and_the_cancellation_follows():
    sent = []

    async def sender():
        for n in range(100):
            await channel.send(n, to=0)
            sent.append(n)

    async with open_replica() as replica:
        channel = replica.channel("a")
        task = asyncio.create_task(sender())
        await let_it_complete_unseen(replica)
        task.cancel("stop")
        with pytest.raises(asyncio.CancelledError, match="stop"):
            await task
        assert sent == await unread(replica, channel) == [0]


@in_asyncio
async def test_a_timeout_that_came_too_late_for_a_send_leaves_no_trace():
    async def sender():
        async with asyncio.timeout(None) as limit:
            limits.append(limit)
            await channel.send("in time", to=0)
        await asyncio.sleep(0.001)
        return limit.expired()

    limits = []
    async with open_replica() as replica:
        channel = replica.channel("a")
        task = asyncio.create_task(sender())
        await let_it_complete_unseen(replica)
        limits[0].reschedule(0)
        assert await task
        assert await unread(replica, channel) == ["in time"]


@in_asyncio
async def test_a_cancelled_ask_drops_its_late_reply():
    async with open_replica() as replica:
        channel = replica.channel("a")
        first = asyncio.create_task(channel.ask("first", to=0))
        question = await channel.receive()
        first.cancel()
        second = asyncio.create_task(channel.ask("second", to=0))
        next_question = await channel.receive()
        await question.reply("late")
        await next_question.reply("fresh")
        assert await second == {0: "fresh"} and first.cancelled()


@pytest.mark.parametrize("seconds", [0, 0.01])
@in_asyncio
async def test_a_collective_after_a_cancelled_one_ends_the_replica(port, peer, seconds):
    peer(peers.idle)
    with pytest.raises(RankLost, match="after a cancelled barrier"):
        async with open_replica(**settings(port)) as replica:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(seconds):
                    await replica.barrier()
            await replica.barrier()


async def within_timeout(call, seconds):
    async with asyncio.timeout(seconds):
        return await call


@pytest.mark.slow
@pytest.mark.parametrize("within", [within_timeout, asyncio.wait_for])
@in_asyncio
async def test_nothing_is_lost_or_doubled_whenever_timeouts_strike(within):
    count, timeouts = 400, {"send": 0, "receive": 0}

    async def persist(kind, make_call):
        while True:
            with contextlib.suppress(TimeoutError):
                seconds = random.choice([1e-9, random.uniform(0, 0.002), 1])
                # A loop that is busy lets the other thread get ahead.
                asyncio.get_running_loop().call_later(seconds / 2, time.sleep, seconds % 0.001)
                return await within(make_call(), seconds)
            timeouts[kind] += 1

    async def send_all():
        for n in range(count):
            await persist("send", lambda n=n: channel.send(n, to=0))

    async with open_replica() as replica:
        channel = replica.channel("a")
        sender = asyncio.create_task(send_all())
        received = [(await persist("receive", channel.receive)).value for _ in range(count)]
        await sender
        assert received + await unread(replica, channel) == list(range(count))
    assert all(timeouts.values())
