"""Slow links and slow names."""

import math
import random
import socket

import pytest
import trio

from tests.library.testing.network.test_network import connected, receive, start_idle, taking
from tests.library.testing.test_simulation import serve
from trio_replica import ReplicaError, open_replica
from trio_replica.testing import open_simulation, run


async def test_latency_holds_both_ways_for_dials_too_and_until_healed(autojump_clock):
    async with connected(latency=1) as (sim, _, server, client):
        sim.slow([0], [1, "far"], latency=5)
        for sender, receiver in (server, client), (client, server):
            with taking(5):
                sender.send_nowait(b"x")
                await receive(receiver, 1)
        for host, seconds in ("far", 10), ("near", 2):
            with taking(seconds):
                await sim.connect(host=host, port=80)
        client.send_nowait(b"on its way, ")
        sim.heal()
        client.send_nowait(b"and not overtaken")
        assert await receive(server, 29) == b"on its way, and not overtaken"
        with taking(2):
            await sim.connect(host="far", port=80)


async def test_data_trickles_through_a_thin_link_in_order(autojump_clock):
    data = random.Random(0).randbytes(100_000)
    async with connected(latency=(0, 0.001)) as (sim, _, server, client):
        sim.slow([0], [1], bytes_per_second=10_000)
        assert server.send_nowait(data) == len(data)
        server.send_eof()
        for second in range(1, 10):
            await trio.sleep(1)
            assert server.unacknowledged() == pytest.approx(len(data) - second * 10_000, abs=1500)
        assert await receive(client) == data


async def test_connections_share_one_link_fairly_and_each_direction_has_its_own(autojump_clock):
    took = {}

    async def transfer(name, sender, receiver, size):
        start = trio.current_time()
        sender.send_nowait(bytes(size))
        await receive(receiver, size)
        took[name] = trio.current_time() - start

    async with open_simulation(4, latency=0) as sim, trio.open_nursery() as nursery:
        listener = (await start_idle(sim, 0))[1].listen("", 80, 4)
        ends = {}
        for rank in 1, 2, 3:
            client = await (await start_idle(sim, rank))[1].dial("node0", 80)
            await listener.wait_acceptable()
            ends[rank] = listener.accept_nowait(), client
        sim.slow([0], [1, 2], bytes_per_second=10_000)
        nursery.start_soon(transfer, "long", *ends[1], 100_000)
        nursery.start_soon(transfer, "short", *ends[2], 20_000)
        nursery.start_soon(transfer, "back", *reversed(ends[1]), 30_000)
        nursery.start_soon(transfer, "elsewhere", *ends[3], 100_000)
    assert took == pytest.approx({"long": 12, "short": 4, "back": 3, "elsewhere": 0}, abs=0.15)


async def test_a_later_call_or_healing_takes_effect_in_mid_transfer(autojump_clock):
    async with connected(latency=0) as (sim, _, server, client):
        sim.slow([0], [1], bytes_per_second=1)
        server.send_nowait(bytes(100_000))
        await trio.sleep(1)
        sim.slow([1], [0], bytes_per_second=10_000)
        sim.slow([0], [1], latency=0.001)
        await trio.sleep(5)
        assert server.unacknowledged() == pytest.approx(50_000, abs=1500)
        sim.heal()
        with taking(0):
            await receive(client, 100_000)


@pytest.mark.parametrize(
    "end", ["crash", "power_off", "close, then power_off", "close, then reset"]
)
async def test_what_waits_for_a_thin_link_outlives_only_the_process(autojump_clock, end):
    async with connected(latency=0) as (sim, leader, server, client):
        sim.slow([0], [1], bytes_per_second=10_000)
        server.send_nowait(bytes(100_000))
        if end.startswith("close"):
            server.close()
        await trio.sleep(3)
        if end.endswith("reset"):
            client.send_nowait(b"beat")
        else:
            getattr(leader, end.split()[-1])()
        await trio.sleep(20)
        received = 0
        while received < 100_000 and (data := _read_or_none(client)):
            received += len(data)
        assert received == (100_000 if end == "crash" else pytest.approx(30_000, abs=1500))


def _read_or_none(connection):
    try:
        return connection.receive_nowait()
    except ConnectionResetError:
        return None


async def test_a_partition_stops_acknowledgements(autojump_clock):
    async with connected() as (sim, _, server, _):
        sim.partition([0], [1])
        server.send_nowait(b"held")
        await trio.sleep(10)
        assert server.unacknowledged() == 4
        sim.heal()
        await trio.sleep(2)
        assert server.unacknowledged() == 0


async def test_a_leader_can_move(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(1, serve)
        await trio.sleep(3)
        sim.start(0, serve, host="spare")
        sim.dns("node0", "spare")
        await sim.assembled()


async def test_a_lookup_takes_its_delay_once_for_each_dial(autojump_clock, nursery):
    async with open_simulation(2, latency=1) as sim:
        (await start_idle(sim, 0))[1].listen("", 80, 2)
        _, network = await start_idle(sim, 1)
        sim.dns("Service", 0, delay=7)
        sim.partition([0], [1])

        async def heal_after_the_first_try():
            await trio.sleep(9.5)
            sim.heal()

        nursery.start_soon(heal_after_the_first_try)
        with taking(7 + 2 + 1 + 2):
            client = await network.dial("service", 80)
        with taking(2):
            await network.dial(client.peer_host, 80)


async def test_no_answer_is_a_temporary_failure_after_the_delay(autojump_clock):
    async with open_simulation(1) as sim:
        sim.dns("node0", None, delay=10)
        with taking(10), pytest.raises(socket.gaierror) as caught:
            await sim.connect()
        assert caught.value.errno == socket.EAI_AGAIN


def test_one_seed_gives_one_trace_with_every_kind_of_slowness():
    async def share():
        while True:
            try:
                async with open_replica(silence_timeout=2) as replica:
                    await replica.broadcast("x" * 400_000)
                    await trio.sleep_forever()
            except ReplicaError:
                pass

    async def story():
        async with open_simulation(4) as sim:
            sim.dns("node0", 0, delay=0.5)
            sim.slow([0], [1, 2], latency=(0.01, 0.02), bytes_per_second=1e6)
            nodes = [sim.start(rank, share) for rank in range(4)]
            await sim.assembled()
            nodes[1].freeze(3)
            await trio.sleep(8)
        return sim.trace

    trace = run(story, seed=1)
    assert trace == run(story, seed=1) != run(story, seed=2)
    assert [(entry.kind, entry.text) for entry in trace[:2]] == [
        ("dns", "node0 is node0, after 0.5 s"),
        ("slow", "node0 and node1 node2, latency 0.01 to 0.02 s, 1000000 bytes per second"),
    ]


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda sim: sim.slow([0], [1]), "needs latency=, bytes_per_second= or both"),
        (lambda sim: sim.slow(0, [1], latency=1), r"slow link is a list, such as \[0\]"),
        (lambda sim: sim.slow([0], [0], latency=1), "node0 cannot be on both sides"),
        (lambda sim: sim.slow([0], [2], latency=1), "from 0 to 1, not 2"),
        (lambda sim: sim.slow([0], [1], latency=-1), "latency must be"),
        (lambda sim: sim.slow([0], [1], bytes_per_second=0), r"above 0.* partition\(\)"),
        (lambda sim: sim.slow([0], [1], bytes_per_second="1M"), "bytes_per_second must be"),
        (lambda sim: sim.dns("10.0.0.1", 0), "name must be a host name"),
        (lambda sim: sim.dns(0, 1), "name must be a host name"),
        (lambda sim: sim.dns("node0", "a b"), "no name for a simulated host"),
        (lambda sim: sim.dns("node0", 0, delay=math.inf), "delay must be a finite number"),
    ],
)
async def test_mistakes_are_named_and_change_nothing(autojump_clock, mistake, complaint):
    async with open_simulation(2) as sim:
        with pytest.raises((ValueError, TypeError), match=complaint):
            mistake(sim)
        assert not sim.trace
