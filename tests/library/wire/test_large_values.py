"""A value that is too large is refused without being read to its end.

Nothing here measures time. A call that copied one of these values whole would never return.
"""

import itertools
import json
import tracemalloc
from collections.abc import Mapping

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.library.admission.test_questions import SECRET, answering, ask
from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import results, seeded, simulate, start
from trio_replica import open_replica
from trio_replica._wire.values import json_copy, json_size

MIB = 2**20


def doubled(wrap):
    value = 0.5
    for _ in range(60):
        value = wrap(value)
    return value


class Endless(Mapping):
    def __len__(self):
        return 2**60

    def __iter__(self):
        return map(str, itertools.count())

    def __getitem__(self, key):
        return None


# These are functions, so that pytest never tries to show a value.
HUGE = {
    "doubled lists": lambda: doubled(lambda inner: [inner, inner]),
    "doubled dicts": lambda: doubled(lambda inner: {"a": inner, "b": inner}),
    "a long mapping": Endless,
    "a repeated string": lambda: ["x" * 500_000] * 400_000,
    "a repeated key": lambda: [{"x" * 500_000: 0}] * 100_000,
}
huge = pytest.mark.parametrize("make", HUGE.values(), ids=HUGE)


@seeded
@huge
async def test_a_channel_refuses_it_and_goes_on(autojump_clock, make):
    async def asks(replica):
        channel = replica.channel("a")
        for call in channel.send, channel.ask:
            with pytest.raises(ValueError, match="limit is 1048576"):
                await call(make())
        answers = await channel.ask("small")
        await replica.finish()
        return answers

    async def replies(replica):
        message = await replica.channel("a").receive()
        with pytest.raises(ValueError, match="limit is 1048576"):
            await message.reply(make())
        await message.reply(message.value)
        await replica.finish()

    async with simulate(2) as sim:
        assert await results(start(sim, asks, replies)) == [{1: "small"}, None]


@seeded
@huge
@pytest.mark.parametrize("owner", [0, 1])
async def test_a_collective_raises_in_every_caller(autojump_clock, make, owner):
    async def body(replica):
        value = make() if replica.rank == owner else None
        with pytest.raises(ValueError, match="limit is 1048576"):
            await replica.broadcast(value, root=owner)
        with pytest.raises(ValueError, match="limit is 1048576"):
            await replica.all_gather(value)
        return await replica.all_gather(replica.rank)

    async with simulate(3) as sim:
        assert await results(start(sim, body)) == [[0, 1, 2]] * 3


@huge
async def test_as_config_or_as_a_failures_data(make):
    with pytest.raises(ValueError, match="config is over 65536 bytes"):
        async with open_replica(config={"key": make()}):
            pass
    async with open_replica() as replica:
        with pytest.raises(ValueError, match="data is over 65536 bytes"):
            replica.fail("it broke", data=make())
        assert replica.ending is None


@seeded
@huge
async def test_as_an_answer(autojump_clock, make):
    async def handler(question):
        return make()

    async with simulate(2) as sim:
        start(sim, answering(handler), secret=SECRET)
        await trio.sleep(1)
        assert "the limit is 1048576" in await ask(sim).wait()


class Text(str):
    pass


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: [0.5] * 4 * MIB, id="a list"),
        pytest.param(lambda: "x" * 16 * MIB, id="a string"),
        pytest.param(lambda: Text("x" * 16 * MIB), id="a subclass of str"),
        pytest.param(lambda: [2**4000] * 20_000, id="long integers"),
    ],
)
async def test_the_refusal_takes_little_memory(make):
    value = make()
    async with open_replica() as replica:
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="limit is 1048576"):
                await replica.channel("a").send(value, to=0)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < MIB


_SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
)


@given(st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_the_limit_is_exact(value):
    size = json_size(value)
    assert json.dumps(json_copy(value, size)) == json.dumps(value)
    with pytest.raises(ValueError, match=f"limit is {size - 1}"):
        json_copy(value, size - 1)


class CountsReads(list):
    reads = 0

    def __iter__(self):
        self.reads += 1
        return super().__iter__()


async def test_a_part_that_is_held_many_times_is_not_read_each_time():
    value = innermost = CountsReads()
    for _ in range(60):
        value = [value, value]
    async with open_replica() as replica:
        with pytest.raises(ValueError, match="limit is 1048576"):
            await replica.broadcast(value)
    assert 0 < innermost.reads < 2000


def test_a_long_part_that_is_held_twice_counts_twice_and_at_each_depth():
    part = [[0] * 5000]
    size = json_size([part, part])
    assert json_copy([part, part], size) == [part, part]
    with pytest.raises(ValueError, match="limit"):
        json_copy([part, part], size - 1)
    deep = part
    for _ in range(62):
        deep = [deep]
    with pytest.raises(ValueError, match="nested over 64 deep"):
        json_copy([part, deep], MIB)
