"""The limits in docs/library/security.md, each from both sides of it."""

import json

import pytest
import trio

from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import JOIN, connect, finishing, serving, take_seat
from trio_replica import AssemblyTimeout, RankLost, Rendezvous, open_replica
from trio_replica._core.link import Link
from trio_replica._wire.messages import Join
from trio_replica.testing import open_simulation

KIB = 1024


def padded(message, size):
    return json.dumps(message).encode().ljust(size) + b"\n"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("fits", "too_much"),
    [
        (padded(JOIN, 96 * KIB), padded(JOIN, 96 * KIB + 1)),
        (JOIN, b"{" + b" " * 1024 * KIB),
        (JOIN, b'{"unknown":' + b"[" * 90 * KIB + b"\n"),
        (JOIN, b'{"type":"join","version":' + b"9" * 90 * KIB + b"}\n"),
    ],
    ids=["line", "endless", "stack", "digits"],
)
async def test_a_handshake_past_a_limit_is_dropped_at_once(autojump_clock, fits, too_much):
    async with open_simulation(2) as sim:
        sim.start(0, serving())
        assert await (await connect(sim, too_much)).receive_all() == []
        assert trio.current_time() < 1
        assert (await (await connect(sim, fits)).receive())["type"] == "seated"


@pytest.mark.parametrize(
    ("field", "fits", "too_much"),
    [
        ("host", "h" * 1024, "h" * 1025),
        ("rank", 1, 65_536),
        ("silence_timeout", 10, 0),
        ("config", {}, {"deep": nested(64)}),
        ("config", {}, {"large": "x" * 64 * KIB}),
    ],
    ids=["host", "rank", "timeout", "nesting", "config"],
)
async def test_a_field_past_a_limit_is_refused_by_name(autojump_clock, field, fits, too_much):
    async with open_simulation(2) as sim:
        sim.start(0, serving())
        [answer] = await (await connect(sim, JOIN | {field: too_much})).receive_all()
        assert (answer["type"], answer["reason"]) == ("refused", "protocol")
        assert field in answer["detail"]
        assert trio.current_time() < 1
        assert (await (await connect(sim, JOIN | {field: fits})).receive())["type"] == "seated"


async def test_the_largest_config_and_name_fit_in_a_handshake(autojump_clock):
    launcher = finishing(name="\x01" * 1024, config={"a": "x" * 63 * KIB, "b": nested(63)})
    async with open_simulation(2) as sim:
        sim.start(0, launcher)
        await sim.start(1, launcher).wait()


async def test_a_seated_peer_may_send_a_longer_line_but_not_an_endless_one(autojump_clock):
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving())
        peer = await take_seat(sim)
        await peer.send(padded({"type": "ping", "token": 5}, 1088 * KIB))
        assert await peer.receive() == {"type": "pong", "token": 5}
        await peer.send(b" " * (1088 * KIB + 1))
        with pytest.raises(RankLost, match=f"broke the protocol: a line of over {1088 * KIB}"):
            await leader.wait()


async def test_values_may_nest_64_deep(autojump_clock):
    async def launcher():
        async with open_replica() as replica:
            with pytest.raises(ValueError, match="nested over 64"):
                await replica.all_gather(nested(65))
            assert await replica.all_gather(nested(64)) == [nested(64)] * 2
            await replica.finish()

    async with open_simulation(2) as sim:
        sim.start(0, launcher)
        await sim.start(1, launcher).wait()


@pytest.mark.parametrize("trickle", [b"", b" ", b"\n"])
async def test_a_handshake_has_five_seconds_however_it_trickles(autojump_clock, trickle):
    async def drip(peer):
        while True:
            await peer.send(trickle)
            await trio.sleep(0.3)

    async with open_simulation(2) as sim, trio.open_nursery() as nursery:
        sim.start(0, serving())
        peer = await connect(sim)
        nursery.start_soon(drip, peer)
        assert await peer.receive_all() == []
        assert trio.current_time() == pytest.approx(5, abs=0.1)
        nursery.cancel_scope.cancel()


async def count_open(peers):
    still_open = 0
    for peer in peers:
        with trio.move_on_after(1e-6) as patience:
            await peer.receive_all()
        still_open += patience.cancelled_caught
    return still_open


@pytest.mark.parametrize("empty_seats", [0, 5])
async def test_strangers_get_256_connections_beyond_the_empty_seats(autojump_clock, empty_seats):
    async with open_simulation(8, latency=0) as sim:
        nodes = [sim.start(rank, serving()) for rank in range(8 - empty_seats)]
        await trio.sleep(0.5)
        strangers = [await connect(sim) for _ in range(300)]
        await trio.sleep(0.5)
        assert await count_open(strangers) == 256 + empty_seats
        assert all(node.running for node in nodes)


@pytest.mark.parametrize("hosts", [1, 100])
async def test_a_slow_handshake_outlasts_a_flood_of_strangers(autojump_clock, hosts):
    async with open_simulation(2, latency=0) as sim:
        sim.start(0, serving())
        worker = await connect(sim, host="node1")
        for number in range(400):
            await connect(sim, host=f"stranger{number % hosts}")
        await trio.sleep(1)
        await worker.send(JOIN)
        assert (await worker.receive())["type"] == "seated"


async def test_a_worker_gets_into_a_full_lobby_even_from_the_strangers_host(autojump_clock):
    async with open_simulation(2, latency=0) as sim:
        sim.start(0, finishing(secret="shared"))
        for _ in range(300):
            await connect(sim, host="node1")
        await sim.start(1, finishing(secret="shared")).wait()
        assert trio.current_time() < 1


@pytest.mark.parametrize(
    "visit",
    [b"GET /\n", JOIN | {"name": "other"}, JOIN | {"version": 2}, JOIN | {"nnodes": 3}],
    ids=["junk", "name", "version", "joins and drops"],
)
async def test_strangers_flood_neither_the_log_nor_the_error(autojump_clock, log, visit):
    async with open_simulation(3, latency=0) as sim:
        leader = sim.start(0, serving(timeout=4))
        for number in range(100):
            peer = await connect(sim, visit, host=f"stranger{number}")
            await peer.receive()
            await peer.stream.aclose()
            await trio.sleep(0.01)
        with pytest.raises(AssemblyTimeout) as timeout:
            await leader.wait()
    assert len(log.records) <= 25
    assert "more like this are not logged for a minute" in log.text
    assert len(str(timeout.value).splitlines()) <= 9


async def test_a_leader_takes_65536_ranks(autojump_clock):
    with pytest.raises(ValueError, match="at most 65536"):
        Rendezvous("node0", 0, 65_537)
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving(nnodes=65_536, timeout=0.5))
        peer = await connect(sim, JOIN | {"nnodes": 65_536, "rank": 65_535})
        assert (await peer.receive())["type"] == "seated"
        with pytest.raises(AssemblyTimeout, match="missing ranks 1-65534"):
            await leader.wait()


async def test_a_peer_that_never_reads_cannot_grow_a_queue(autojump_clock):
    async def launcher():
        async with open_replica() as replica:
            while True:
                await replica.broadcast("x" * 1000 * KIB)

    async with open_simulation(2) as sim:
        leader = sim.start(0, launcher)
        peer = await take_seat(sim)
        for _ in range(7):
            await peer.send({"type": "call", "op": "broadcast"})
            await trio.sleep(1)
        with pytest.raises(RankLost, match="broke the protocol: it does not read"):
            await leader.wait()


def test_a_peer_that_keeps_the_leader_catching_up_cannot_grow_a_queue_either():
    effects = []
    link = Link(1, Join(1, 0, 2, "leader", 7, 10), peer_timeout=3600, effects=effects, now=0)
    link.feed(b'{"type":"pi', 0)
    for _ in range(100):  # Each chunk is large and ends inside a line, as after a stall.
        link.feed(b'ng","token":12345678}\n{"type":"pi' * 1500, 0)
        assert link.next_message(0) is None
    answers = sum(len(effect.line) for effect in effects)
    assert 100 * 1500 * len(b'{"type":"pong","token":12345678}\n') - answers < 3 * 1024 * KIB
