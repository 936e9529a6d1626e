"""`address`, `members()`, and ranks of a release that has neither them nor channels."""

import os
import socket

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.peers import ASSEMBLED, SEATED, posing_as_leader
from tests.library.helpers.story import Rank, Wire, finish, results, seeded, sent, simulate, start
from trio_replica import Member, RankLost, ReplicaError, open_replica

pytestmark = seeded


async def who_is_there(replica):
    members = await replica.members()
    assert members[replica.rank].address == replica.address
    await replica.finish()
    assert await replica.members() == members
    return members


async def test_every_rank_gets_the_same_list(autojump_clock):
    async with simulate(3) as sim:
        lists = await results(start(sim, who_is_there))
    expected = tuple(Member(n, f"node{n}", f"10.0.0.{n + 1}", 1000 + n) for n in range(3))
    assert lists == [expected] * 3


async def test_a_single_node_is_its_only_member():
    async with open_replica("") as replica:
        me = Member(0, socket.gethostname(), "127.0.0.1", os.getpid())
        assert await who_is_there(replica) == (me,)


async def test_a_worker_that_came_over_loopback_is_listed_at_the_leaders_address(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, who_is_there)
        await trio.sleep(1)
        wire = await Wire.join(sim, 1, address="127.0.0.1")
        assert (await wire.expect("assembled"))["address"] == "10.0.0.1"
        await wire.send("call", op="finish")
        assert [member.address for member in await leader.returns()] == ["10.0.0.1"] * 2


async def test_such_a_worker_takes_that_address_for_its_own():
    async def script(worker):
        await worker.receive()
        await worker.send(SEATED, ASSEMBLED | {"address": "10.0.0.1"})
        await worker.stream.send_eof()

    async with posing_as_leader(script) as addr:
        with pytest.raises(RankLost):
            async with open_replica(addr, rank=1, nnodes=2, secret=False) as replica:
                await trio.sleep_forever()
    assert (replica.address, replica.leader_host) == ("10.0.0.1", "127.0.0.1")


async def test_only_who_asks_is_sent_the_list_in_pages_and_once(autojump_clock):
    async def asking(replica):
        with trio.move_on_after(1 / 64):
            await replica.members()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.members)
            return await who_is_there(replica)

    async with simulate(130) as sim:
        members = (await results(start(sim, finish, asking, finish)))[1]
        pages = [entry.peer for entry in sent(sim, "node0") if '"type":"members"' in entry.text]
    assert [member.host for member in members] == [f"node{n}" for n in range(130)]
    assert pages == ["node1"] * 2


async def test_the_list_cannot_be_fetched_after_the_end():
    async with open_replica("") as replica:
        await replica.finish()
        with pytest.raises(trio.ClosedResourceError):
            await replica.members()


@pytest.mark.parametrize("sender", [0, 1])
async def test_a_worker_without_channels_is_named_and_is_sent_nothing_new(autojump_clock, sender):
    async def body(replica):
        channel = replica.channel("c")
        if replica.rank == sender:
            for call in channel.send, channel.ask:
                with pytest.raises(ReplicaError, match="channels are not offered by rank 2"):
                    await call("for all")
            await channel.send("for one", to=1 - sender)
        members = await who_is_there(replica)
        return members[2], [message.value async for message in channel]

    async with simulate(3) as sim:
        ranks = [Rank(sim, rank, body) for rank in range(2)]
        await trio.sleep(1)
        wire = await Wire.join(sim, 2)
        await wire.expect("assembled")
        await wire.send("call", op="finish")
        earlier, got = (await results(ranks))[1 - sender]
        assert len(sent(sim, "node0", "stranger")) == 3  # seated, assembled and end
    assert (earlier, got) == (Member(2, "byhand", "10.0.0.4", 7), ["for one"])
