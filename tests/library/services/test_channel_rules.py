"""A rank that breaks the rules of channels gets the blame, and cannot make another one hoard."""

import base64
import json

import pytest
import trio

from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import (
    ASSEMBLED,
    JOIN,
    SEATED,
    connect,
    posing_as_leader,
    take_seat,
)
from trio_replica import RankLost, ReplicaError, open_replica
from trio_replica.testing import open_simulation

FEATURES = ["channels", "members"]
ALLOWANCE = 256 * 1024


def post(**fields):
    return {"type": "post", "to": [[1, 1]], "channel": "c", "value": 1} | fields


def delivery(**fields):
    return {"type": "delivery", "sender": 0, "channel": "c", "value": 1} | fields


def part(data):
    return {"type": "part", "data": base64.b64encode(data).decode()}


def credit(size, rank=0):
    return {"type": "credit", "rank": rank, "size": size, "channel": "c"}


async def sending_and_not_reading(**options):
    async with open_replica(**options) as replica:
        if replica.is_leader:
            await replica.channel("c").send("x" * 2 * ALLOWANCE, to=1)
            await replica.channel("c").send("x" * 2 * ALLOWANCE, to=2)
        await trio.sleep_forever()


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([post(value="x" * ALLOWANCE), post()], "no room"),
        ([post(channel=None, to=[[2, 2]], value="x" * ALLOWANCE)] * 2, "no room"),
        ([post(channel=str(n)) for n in range(257)], "more than 256 channels"),
        ([post(to=[[0, 3]])], "does not exist"),
        ([post(to=[])], "for no rank"),
        ([post(value="x" * 2**20)], "over 1048576 bytes"),
        ([credit(1)], "a credit of 1 bytes"),
        ([credit(ALLOWANCE)], "not been sent yet"),
        ([delivery()], "unexpected 'delivery'"),
        ([{"type": "who"}] * 2, "unexpected 'who'"),
        ([part(b"x" * 600_000)] * 2, "a line of over"),
        ([part(b'{"type":"beat"}\n')], "unexpected 'beat'"),
        ([part(b"junk\n")], "unreadable"),
    ],
    ids=range(13),
)
async def test_the_leader_blames_the_worker(autojump_clock, messages, words):
    async with open_simulation(3) as sim:
        others = [sim.start(rank, sending_and_not_reading) for rank in range(2)]
        worker = await take_seat(sim, rank=2, features=FEATURES)
        await worker.send(*messages)
        for node in others:
            with pytest.raises(RankLost, match=words) as caught:
                await node.wait()
            assert (caught.value.rank, caught.value.reason) == (2, "protocol")


@pytest.mark.parametrize("message", [post(to=[[0, 0]]), {"type": "who"}], ids=["post", "who"])
async def test_a_worker_may_use_only_what_it_announced(autojump_clock, message):
    async def leader():
        async with open_replica():
            await trio.sleep_forever()

    async with open_simulation(2) as sim:
        sim.start(0, leader)
        worker = await take_seat(sim)
        await worker.send(message)
        assert (await worker.receive())["kind"] == "protocol"


async def test_an_address_must_be_made_of_an_ip_addresss_characters(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(0, sending_and_not_reading)
        answer = await (await connect(sim, JOIN | {"address": "$(reboot)"})).receive()
    assert (answer["type"], answer["reason"]) == ("refused", "protocol")


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([delivery(value="x" * ALLOWANCE), delivery()], "no room"),
        ([delivery(channel=str(n)) for n in range(257)], "more than 256 channels"),
        ([delivery(sender=2)], "does not exist"),
        ([credit(ALLOWANCE)], "when 0 were owed"),
        ([{"type": "members", "ranks": [["h", "", 1]]}], "unexpected 'members'"),
    ],
    ids=range(5),
)
async def test_a_worker_blames_the_leader(messages, words):
    async def script(worker):
        await worker.receive()
        await worker.send(SEATED | {"features": FEATURES}, ASSEMBLED, *messages)

    async with posing_as_leader(script) as addr:
        with pytest.raises(RankLost, match=words) as caught:
            await sending_and_not_reading(addr=addr, rank=1, nnodes=2, secret=False)
    assert (caught.value.rank, caught.value.reason) == (0, "protocol")


async def test_a_value_is_relayed_as_it_came_and_a_bad_one_names_its_sender(autojump_clock):
    async def reader():
        async with open_replica() as replica:
            if replica.rank == 1:
                for _ in range(2):
                    with pytest.raises(ReplicaError, match="rank 2 sent a value that cannot"):
                        await replica.channel("c").receive()
                assert (await replica.channel("c").receive()).value == [1.5, "é"]
            await replica.finish()

    def raw_post(value, to):
        return json.dumps(post(value="?", to=[[to, to]])).encode().replace(b'"?"', value) + b"\n"

    odd = rb'[ 1.50 ,"\u00e9"]'
    async with open_simulation(3) as sim:
        nodes = [sim.start(rank, reader) for rank in range(2)]
        worker = await take_seat(sim, rank=2, features=FEATURES)
        await worker.send(*(raw_post(value, 1) for value in (b"1e999", b'"\xff"', odd)))
        await worker.send(raw_post(odd, 2))
        assert odd in await worker.receive_line()
        await worker.send({"type": "call", "op": "finish"})
        for node in nodes:
            await node.wait()
