import enum
import math

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import (
    HOP,
    at,
    finish,
    idle,
    raising,
    results,
    seeded,
    sent,
    shielded_sleep,
    simulate,
    start,
)
from trio_replica import CollectiveMismatch, RankLost

pytestmark = seeded

MIB = 2**20


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def circular():
    value = []
    value.append(value)
    return value


async def test_a_barrier_opens_when_the_last_rank_arrives(autojump_clock):
    async def body(replica):
        await trio.sleep_until([1, 30, 2][replica.rank])
        assert await replica.barrier() is None
        return trio.current_time()

    async with simulate(3) as sim:
        assert await results(start(sim, body)) == [30 + HOP, 30 + 2 * HOP, 30 + 2 * HOP]


async def test_successive_collectives_keep_their_turns(autojump_clock):
    async def body(replica):
        for turn in range(8):
            await trio.sleep((turn * replica.rank) % 3)
            root = turn % 4
            assert await replica.broadcast([turn, replica.rank], root=root) == [turn, root]
            assert await replica.all_gather([turn, replica.rank]) == [[turn, n] for n in range(4)]
        return await replica.broadcast("from the leader" if replica.is_leader else None)

    async with simulate(4) as sim:
        assert await results(start(sim, body)) == ["from the leader"] * 4


async def test_values_arrive_as_they_were_sent(autojump_clock):
    values = [None, False, 0, 0.0, -0.0, "", [], {}, 1.0, 1e308, 5e-324, 0.1, 2**63, -(2**64)]
    values += [10**400, "a\nb\r\x00\u2028\N{ROCKET}", {"type": "end", "": None}, nested(60)]

    async def body(replica):
        for value in values:
            assert repr(await replica.broadcast(value, root=1)) == repr(value)
            assert repr(await replica.all_gather(value)) == repr([value] * 2)
        return "checked"

    async with simulate(2) as sim:
        assert await results(start(sim, body)) == ["checked"] * 2


@pytest.mark.parametrize("nnodes", [1, 2])
async def test_even_the_root_gets_a_decoded_copy(autojump_clock, nnodes):
    Dtype = enum.StrEnum("Dtype", ["bf16"])

    async def body(replica):
        value = {"ports": [1], "shape": (2, 3), "dtype": Dtype.bf16}
        copies = [await replica.broadcast(value), *await replica.all_gather(value)]
        value["ports"].append(2)
        return {repr(copy) for copy in copies}

    async with simulate(nnodes) as sim:
        for copies in await results(start(sim, body)):
            assert copies == {"{'ports': [1], 'shape': [2, 3], 'dtype': 'bf16'}"}


async def test_what_is_not_json_raises_in_its_caller_and_sends_nothing(autojump_clock):
    bad = [math.nan, [math.inf], b"x", {1: 2}, {"a": {None: 1}}, {1}, object(), 1j, circular()]
    bad += ["\ud800", {"\ud800": 1}, 10**5000, nested(500)]

    async def body(replica):
        for value in bad:
            with pytest.raises((TypeError, ValueError)):
                await replica.all_gather(value)
            with pytest.raises((TypeError, ValueError)):
                await replica.broadcast(value, root=replica.rank)
        for root in -1, 2, "0", None, 0.5:
            with pytest.raises((TypeError, ValueError), match="root"):
                await replica.broadcast(root=root)
        await trio.sleep_until(2)
        return await replica.all_gather("fine")

    async with simulate(2) as sim:
        assert await results(start(sim, at(1, body))) == [["fine"] * 2] * 2
        assert not sent(sim, "node1", since=1, until=2)


@pytest.mark.parametrize("root", [0, 1])
async def test_a_result_of_exactly_one_mebibyte_arrives_before_the_goodbye(autojump_clock, root):
    value = "x" * (MIB - len('""'))
    async with simulate(3) as sim:
        ranks = start(sim, lambda replica: replica.broadcast(value, root=root))
        assert [result == value for result in await results(ranks)] == [True] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda replica: replica.broadcast("x" * (MIB - 1), root=0),
        lambda replica: replica.broadcast("x" * (5 * MIB), root=1),
        lambda replica: replica.broadcast("é" * (MIB // 2), root=1),
        lambda replica: replica.all_gather("x" * (MIB // 3)),
        lambda replica: replica.all_gather("x" * 2 * MIB if replica.rank == 2 else None),
    ],
)
async def test_a_larger_result_raises_in_every_caller_and_ends_nothing(autojump_clock, call):
    async def body(replica):
        with pytest.raises(ValueError, match=str(MIB)):
            await call(replica)
        return await replica.all_gather(replica.rank)

    async with simulate(3) as sim:
        assert await results(start(sim, body)) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("odd_call", "spelt"),
    [
        (lambda replica: replica.barrier(), "barrier()"),
        (lambda replica: replica.all_gather(1), "all_gather()"),
        (lambda replica: replica.broadcast(root=1), "broadcast(root=1)"),
        (finish, "finish()"),
    ],
)
async def test_a_mismatch_tells_everybody_who_called_what(autojump_clock, odd_call, spelt):
    async def body(replica):
        with pytest.raises(CollectiveMismatch) as caught:
            await (odd_call(replica) if replica.rank == 2 else replica.broadcast())
        await replica.finish()
        return str(caught.value)

    async with simulate(4) as sim:
        [message] = set(await results(start(sim, body)))
    assert "ranks 0-1, 3 called broadcast(root=0)" in message
    assert f"rank 2 called {spelt}" in message


async def test_an_uncaught_mismatch_comes_out_of_every_block(autojump_clock):
    async with simulate(3) as sim:
        for rank in start(sim, lambda replica: replica.barrier(), finish):
            await rank.raises(CollectiveMismatch)


@pytest.mark.parametrize("busy", [0, 1])
async def test_a_second_collective_at_once_is_busy_and_spares_the_first(autojump_clock, busy):
    async def intrude(replica):
        await trio.sleep(1)
        for call in replica.barrier, replica.finish:
            with pytest.raises(trio.BusyResourceError):
                await call()

    async def body(replica):
        async with trio.open_nursery() as nursery:
            if replica.rank == busy:
                nursery.start_soon(intrude, replica)
            else:
                await trio.sleep(5)
            gathered = await replica.all_gather(replica.rank)
        await replica.finish()
        return gathered

    async with simulate(2) as sim:
        assert await results(start(sim, body)) == [[0, 1]] * 2


@pytest.mark.parametrize("impatient", [0, 1])
@pytest.mark.parametrize("patience", [0, 1], ids=["before_sending", "while_waiting"])
@pytest.mark.parametrize("others_call_at", [2, 9])
async def test_a_cancelled_collective_never_pairs_with_a_later_one(
    autojump_clock, impatient, patience, others_call_at
):
    gathered = []

    async def body(replica):
        if replica.rank == impatient:
            with trio.move_on_after(patience):
                gathered.append(await replica.all_gather("first"))
            await trio.sleep_until(5)
        else:
            await trio.sleep_until(others_call_at)
            gathered.append(await replica.all_gather("first"))
        gathered.append(await replica.all_gather("second"))

    async with simulate(2) as sim:
        ranks = start(sim, body)
        for rank in ranks:
            assert "all_gather" in (await rank.loses(impatient, "cancelled")).detail
    assert gathered == ([["first"] * 2] if patience and others_call_at == 2 else [])
    assert ranks[impatient].unwound_at == 5


async def test_a_result_that_arrived_before_the_ending_is_returned(autojump_clock):
    async def answer_and_fail(replica):
        await replica.broadcast("last words")
        raise OSError

    async with simulate(3) as sim:
        _, *workers = start(sim, at(1, answer_and_fail), lambda replica: replica.broadcast())
        for worker in workers:
            await worker.loses(0, "raised")
            assert worker.result == "last words"


async def test_a_loss_cancels_a_collective(autojump_clock):
    async with simulate(3) as sim:
        _, *waiters = start(sim, at(1, raising(OSError())), lambda replica: replica.barrier())
        for rank in waiters:
            await rank.loses(0, "raised")
            assert (rank.unwound_at, rank.ran_to_its_end) == (1 + HOP, False)


@pytest.mark.parametrize("delay", [0, 5], ids=["during", "after"])
@pytest.mark.parametrize("method", ["barrier", "finish", "stop_requested"])
async def test_a_shielded_wait_raises_instead_of_hanging(autojump_clock, delay, method):
    async def body(replica):
        await shielded_sleep(delay)
        with trio.CancelScope(shield=True), pytest.raises(RankLost):
            await getattr(replica, method)()
        return "raised"

    async with simulate(3) as sim:
        _, waiter, victim = start(sim, idle, body, idle)
        await trio.sleep(1)
        victim.node.crash()
        await waiter.loses(2, "disconnected")
    assert waiter.result == "raised"
