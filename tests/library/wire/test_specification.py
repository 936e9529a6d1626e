"""What docs/protocol/specification.md tells the author of a worker, checked on the wire.

Every release that speaks version 1 passes these. What only today's release does is in
test_slow_ranks.py.
"""

import json

import pytest
import trio

from tests.library.helpers.peers import (
    ASSEMBLED,
    JOIN,
    SEATED,
    connect,
    finishing,
    posing_as_leader,
    serving,
    take_seat,
)
from trio_replica import JoinRefused, RankLost, open_replica
from trio_replica.testing import open_simulation

FINISH = {"type": "call", "op": "finish"}
HELLO = {"type": "hello", "version": 1, "nonce": "0" * 32, "rank": 1}
RETRY = {"type": "retry", "version": 1, "detail": "later"}


async def gathering():
    async with open_replica() as replica:
        await replica.all_gather(None)
        await trio.sleep_forever()


async def answer_to(*messages, leader=gathering):
    """What the leader of two ranks says first, when its worker sends these after assembly."""
    async with open_simulation(2) as sim:
        sim.start(0, leader)
        worker = await take_seat(sim)
        await trio.sleep(1)
        await worker.send(*messages)
        return await worker.receive()


def cause(end):
    return end["type"], end.get("kind"), end.get("rank")


async def keep_beating(peer, interval=1):
    while True:
        await peer.send({"type": "beat"})
        await trio.sleep(interval)


# Framing


@pytest.mark.parametrize("number", [2**53 + 1, 2**64 + 1, 2**4096 - 1, 1 - 2**4096], ids="abcd")
async def test_an_integer_of_up_to_4096_bits_comes_back_exactly(autojump_clock, number):
    answer = await answer_to({"type": "call", "op": "all_gather", "value": number})
    assert answer == {"type": "result", "value": [None, number]}


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param(f'"value":{2**4096}', id="4097 bits"),
        pytest.param(f'"value":[{-(2**4096)}]', id="4097 bits, negative"),
        '"value":1e999',
        '"root":0.0',
        f'"oversize":{2**53 + 1}',
        '"root":null',
        '"oversize":null',
    ],
)
async def test_a_bad_number_or_a_null_for_a_default_is_a_violation(autojump_clock, fields):
    line = f'{{"type":"call","op":"all_gather",{fields}}}\n'.encode()
    assert cause(await answer_to(line)) == ("end", "protocol", 1)


async def test_null_is_allowed_where_the_type_includes_it(autojump_clock):
    end = await answer_to({"type": "leave", "kind": "raised", "data": None})
    assert cause(end) == ("end", "raised", 1)


@pytest.mark.parametrize("field", ["name", "attempt", "config"])
async def test_a_join_with_a_null_gets_no_seat(autojump_clock, field):
    async with open_simulation(2) as sim:
        sim.start(0, serving())
        answers = await (await connect(sim, JOIN | {field: None})).receive_all()
    assert [answer["type"] for answer in answers] in ([], ["refused"])


async def test_a_line_that_the_stream_ends_in_is_discarded(autojump_clock):
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving())
        worker = await take_seat(sim)
        await worker.send(b'{"type":"leave","kind":"shutdown"}')
        await worker.stream.send_eof()
        with pytest.raises(RankLost) as caught:
            await leader.wait()
    assert (caught.value.rank, caught.value.reason) == (1, "disconnected")


async def test_a_worker_discards_such_a_line_too():
    async def script(worker):
        await worker.receive()
        end = {"type": "end", "kind": "shutdown", "rank": 0, "host": "raw", "pid": 7}
        await worker.send(SEATED, ASSEMBLED, json.dumps(end).encode())
        await worker.stream.send_eof()

    async with posing_as_leader(script) as addr:
        with pytest.raises(RankLost) as caught:
            await serving(addr=addr, rank=1, nnodes=2, secret=False)()
    assert (caught.value.rank, caught.value.reason) == (0, "disconnected")


# The handshake


async def test_a_hang_up_after_hello_means_dial_again_but_retry_is_no_answer_to_it():
    hellos = []

    async def script(worker):
        hellos.append(await worker.receive())
        await (worker.stream.send_eof() if len(hellos) == 1 else worker.send(RETRY))

    async with posing_as_leader(script) as addr:
        with pytest.raises(JoinRefused) as caught:
            await serving(addr=addr, rank=1, nnodes=2, secret="swordfish")()
    assert caught.value.reason == "secret"
    assert len({hello["nonce"] for hello in hellos}) == len(hellos) == 2


@pytest.mark.parametrize(
    ("secret", "line", "answer"), [("swordfish", HELLO, "challenge"), (None, JOIN, "retry")]
)
async def test_a_leader_that_has_ended_keeps_retry_for_join(autojump_clock, secret, line, answer):
    async def slow_to_unwind():
        async with open_replica(secret=secret) as replica:
            replica.shutdown()
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

    async with open_simulation(2) as sim:
        sim.start(0, slow_to_unwind)
        await sim.start(1, serving(secret=secret)).wait()
        assert (await (await connect(sim, line)).receive())["type"] == answer


# Announced silence


async def test_a_worker_may_send_an_excused_leader_beats_and_a_large_call(autojump_clock):
    async def leader():
        async with open_replica() as replica:
            async with replica.allow_silence(600):
                await trio.sleep(300)
            return await replica.all_gather("")

    async with open_simulation(2) as sim, trio.open_nursery() as nursery:
        node = sim.start(0, leader)
        worker = await take_seat(sim)
        hush, ping = await worker.receive(), await worker.receive()
        assert (hush["type"], ping["type"]) == ("hush", "ping")
        call = {"type": "call", "op": "all_gather", "value": "x" * 100_000}
        await worker.send(ping | {"type": "pong"}, call)
        nursery.start_soon(keep_beating, worker)
        nursery.start_soon(worker.receive_all)
        assert await node.wait() == ["", call["value"]]
        nursery.cancel_scope.cancel()


async def test_an_excused_worker_gets_no_beats_until_it_speaks(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(0, serving())
        worker = await take_seat(sim)
        await worker.send({"type": "hush", "seconds": 600})
        await trio.sleep(100)
        await worker.send({"type": "hush", "seconds": 0})
        await trio.sleep(0.1)
        beats = [entry.time for entry in sim.trace if '"beat"' in entry.text]
    assert beats[0] < 10
    assert [time for time in beats if time > 20][:1] == [pytest.approx(100, abs=0.05)]


# Running and ending


async def test_a_worker_that_only_beats_keeps_the_others_waiting(autojump_clock):
    async with open_simulation(2) as sim, trio.open_nursery() as nursery:
        sim.start(0, finishing())
        worker = await take_seat(sim)
        nursery.start_soon(keep_beating, worker)
        with trio.move_on_after(120) as no_news:
            await worker.receive()
        assert no_news.cancelled_caught
        await worker.send(FINISH)
        assert cause(await worker.receive()) == ("end", "finished", 1)
        nursery.cancel_scope.cancel()


async def test_the_last_rank_may_leave_in_place_of_finish(autojump_clock):
    end = await answer_to({"type": "leave", "kind": "left"}, leader=finishing())
    assert cause(end) == ("end", "finished", 1)


async def test_a_rank_in_finish_counts_as_working_when_an_earlier_one_leaves(autojump_clock):
    async with open_simulation(3) as sim:
        sim.start(0, serving())
        finisher = sim.start(2, finishing())
        worker = await take_seat(sim)
        await trio.sleep(1)
        await worker.send({"type": "leave", "kind": "left"})
        with pytest.raises(RankLost) as caught:
            await finisher.wait()
    assert (caught.value.rank, caught.value.reason) == (1, "left")


@pytest.mark.parametrize(
    ("kind", "verdict", "rank"),
    [
        *[(own, own, 1) for own in ("shutdown", "left", "raised", "cancelled")],
        *[(the_leaders, the_leaders, 0) for the_leaders in ("silent", "protocol")],
        *[(other, "protocol", 1) for other in ("finished", "disconnected", "preempted", "")],
    ],
)
async def test_leave_has_six_kinds_and_no_more(autojump_clock, kind, verdict, rank):
    assert cause(await answer_to({"type": "leave", "kind": kind})) == ("end", verdict, rank)


async def test_a_leave_counts_although_its_sender_does_not_wait(autojump_clock):
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving())
        worker = await take_seat(sim)
        await worker.send({"type": "leave", "kind": "raised"})
        await worker.stream.send_eof()
        assert cause(await worker.receive()) == ("end", "raised", 1)
        with pytest.raises(RankLost) as caught:
            await leader.wait()
    assert (caught.value.rank, caught.value.reason) == (1, "raised")


async def test_before_assembly_a_leave_of_any_kind_gets_only_a_hang_up(autojump_clock):
    async with open_simulation(3) as sim:
        leader = sim.start(0, serving())
        worker = await connect(sim, JOIN | {"nnodes": 3})
        assert (await worker.receive())["type"] == "seated"
        await worker.send({"type": "leave", "kind": "preempted"})
        assert await worker.receive_all() == []
        assert leader.running


async def test_a_stop_that_arrives_after_the_verdict_is_not_passed_on(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(0, finishing())
        worker = await take_seat(sim)
        await worker.send(FINISH, {"type": "stop"})
        assert [cause(end) for end in await worker.receive_all()] == [("end", "finished", 1)]
