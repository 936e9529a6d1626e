"""Outside trio too, a value that is too large is refused without being read to its end."""

import asyncio
import math

import pytest

from tests.library.adapters.peers import in_asyncio, settings
from tests.library.wire.test_large_values import HUGE, MIB, CountsReads
from trio_replica import ReplicaError, aio, ask_leader, blocking

huge = pytest.mark.parametrize("name", ["doubled lists", "a long mapping", "a repeated string"])


def too_large():
    return pytest.raises(ValueError, match=r"limit is 1048576|over 65536 bytes")


async def asks_and_joins_two_collectives(replica):
    answers = await replica.channel("a").ask(None)
    for collective in replica.broadcast, replica.all_gather:
        with too_large():
            await collective(None)
    await replica.finish()
    return answers


@huge
@in_asyncio
async def test_under_asyncio(port, peer, name):
    value = HUGE[name]()
    with too_large():
        async with aio.open_replica(config={"key": value}):
            pass
    worker = peer(asks_and_joins_two_collectives)
    async with aio.open_replica(**settings(port)) as replica:
        channel = replica.channel("a")
        message = await channel.receive()
        for call in channel.send, channel.ask, message.reply:
            with too_large():
                await call(value)
        await message.reply("small")
        for call in replica.broadcast, replica.all_gather:
            with too_large():
                await call(value)
        with too_large():
            replica.fail("it broke", data=value)
        await replica.finish()
    assert worker.outcome() == {0: "small"}


@huge
def test_in_blocking_code(port, peer, name):
    value = HUGE[name]()
    with too_large(), blocking.open_replica(config={"key": value}, exit_after=math.inf):
        pass
    worker = peer(asks_and_joins_two_collectives)
    with blocking.open_replica(**settings(port), exit_after=math.inf) as replica:
        channel = replica.channel("a")
        message = channel.receive()
        for call in channel.send, channel.ask, message.reply:
            with too_large():
                call(value)
        message.reply("small")
        for call in replica.broadcast, replica.all_gather:
            with too_large():
                call(value)
        with too_large():
            replica.fail("it broke", data=value)
        replica.finish()
    assert worker.outcome() == {0: "small"}


@in_asyncio
async def test_as_an_answer_under_asyncio(port, peer):
    async def handler(question):
        return HUGE["doubled lists"]()

    async def asks(replica):
        await replica.barrier()
        with pytest.raises(ReplicaError) as refusal:
            await ask_leader(f"127.0.0.1:{port}", "where", timeout=60)
        await replica.finish()
        return str(refusal.value)

    worker = peer(asks)
    async with aio.open_replica(**settings(port)) as replica:
        answering = asyncio.create_task(replica.answer_questions(handler))
        await asyncio.sleep(0)
        await replica.barrier()
        await replica.finish()
        await answering
    assert "the limit is 1048576" in worker.outcome()


@in_asyncio
async def test_asyncio_takes_the_longest_list_that_fits_and_judges_it_as_it_was_at_the_call():
    async with aio.open_replica() as replica:
        longest = [0] * (MIB // 2 - 1)
        assert await replica.broadcast(longest) == longest
        longer = longest * 2
        asyncio.get_running_loop().call_soon(longer.clear)
        with too_large():
            await replica.broadcast(longer)


@in_asyncio
async def test_asyncio_does_not_read_a_part_each_time_that_it_is_held():
    value = innermost = CountsReads()
    for _ in range(60):
        value = [value, value]
    async with aio.open_replica() as replica:
        with too_large():
            await replica.broadcast(value)
    assert 0 < innermost.reads < 2000
