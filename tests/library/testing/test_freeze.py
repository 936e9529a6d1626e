import math

import pytest
import trio

from tests.library.testing.network.test_network import connected, receive, start_idle, taking
from tests.library.testing.test_simulation import serve
from trio_replica import RankLost
from trio_replica._net.seam import simulated_network
from trio_replica.testing import NodeCrashed, SimulationError, open_simulation, run
from trio_replica.testing._network.connection import RECEIVE_BUFFER, SEND_BUFFER


async def tick(times):
    while True:
        times.append(trio.current_time())
        await trio.sleep(1)


async def test_all_of_one_nodes_tasks_stop_and_wake_to_late_timers(autojump_clock):
    parent, child, other = [], [], []

    async def two_tasks():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tick, child)
            await tick(parent)

    async with open_simulation(2) as sim:
        node = sim.start(0, two_tasks)
        sim.start(1, tick, other)
        await trio.sleep(1.5)
        node.freeze(3)
        await trio.sleep(4.25)
    assert parent == child == [0, 1, 4.5, 5.5]
    assert other == [0, 1, 2, 3, 4, 5]
    assert [(entry.time, entry.kind, entry.text) for entry in sim.trace[2:]] == [
        (1.5, "freeze", "for 3 s"),
        (4.5, "thaw", ""),
    ]


async def test_a_node_that_freezes_itself_stops_at_its_next_checkpoint(autojump_clock):
    times, spawned = [], []

    async def blocks():
        async with trio.open_nursery() as nursery:
            node.freeze(5)
            nursery.start_soon(tick, spawned)
            times.append(trio.current_time())
            await trio.lowlevel.checkpoint()
            times.append(trio.current_time())

    async with open_simulation(1) as sim:
        node = sim.start(0, blocks)
        await trio.sleep(5.5)
    assert (times, spawned) == ([0, 5], [5])


async def test_a_node_can_be_frozen_before_its_first_step_but_not_by_its_starter(autojump_clock):
    frozen, started_by_it = [], []

    async def starter():
        sim.start(1, tick, started_by_it)
        first.freeze()
        await trio.sleep_forever()

    async with open_simulation(3) as sim:
        first = sim.start(0, starter)
        sim.start(2, tick, frozen).freeze(2)
        await trio.sleep(2.5)
    assert (frozen, started_by_it) == ([2], [0, 1, 2])


async def test_the_last_word_on_when_to_thaw_holds(autojump_clock):
    times = []
    async with open_simulation(1) as sim:
        node = sim.start(0, tick, times)
        node.thaw()
        node.freeze(1)
        node.freeze(3)
        await trio.sleep(2)
        node.thaw()
        node.freeze()
        await trio.sleep(5)
        node.thaw()
        await trio.sleep(0.5)
    assert times == [7]


async def test_the_kernel_accepts_buffers_and_sends_meanwhile(autojump_clock):
    async with connected() as (sim, leader, server, client):
        sent = server.send_nowait(bytes(1_000_000))
        leader.freeze()
        assert len(await receive(client, sent)) == sent > RECEIVE_BUFFER
        client.send_nowait(bytes(1_000_000))
        await trio.sleep(100)
        assert client.unacknowledged() == SEND_BUFFER
        await sim.connect(port=80)


@pytest.mark.parametrize("abandoned", [False, True])
async def test_the_kernel_completes_a_dial_meanwhile(autojump_clock, abandoned):
    async def dial():
        with trio.move_on_after(2.5 if abandoned else math.inf):
            await simulated_network.get().dial("node0", 80)
        await trio.sleep_forever()

    async with open_simulation(2, latency=2) as sim:
        listener = (await start_idle(sim, 0))[1].listen("", 80, 1)
        node = sim.start(1, dial)
        await trio.sleep(1)
        node.freeze(50)
        with taking(5):
            await listener.wait_acceptable()
        await trio.sleep(100)
        assert listener.accept_nowait().receive_nowait() == (b"" if abandoned else None)


def test_the_seed_decides_whether_data_or_the_deadline_is_seen_first():
    async def listen():
        listener = simulated_network.get().listen("", 80, 1)
        with trio.move_on_after(5):
            await listener.wait_acceptable()
            return "data", trio.current_time()
        return "deadline", trio.current_time()

    async def story():
        async with open_simulation(1) as sim:
            node = sim.start(0, listen)
            await trio.sleep(1)
            node.freeze(9)
            await sim.connect(port=80)
            return await node.wait()

    assert {run(story, seed=seed) for seed in range(20)} == {("data", 10), ("deadline", 10)}


def test_tasks_wake_in_any_order():
    async def story():
        order = []

        async def sleep(seconds):
            await trio.sleep(seconds)
            order.append(seconds)

        async def sleepers():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(sleep, 2)
                nursery.start_soon(sleep, 3)

        async with open_simulation(1) as sim:
            node = sim.start(0, sleepers)
            await trio.sleep(1)
            node.freeze(9)
            await node.wait()
        return tuple(order)

    assert {run(story, seed=seed) for seed in range(20)} == {(2, 3), (3, 2)}


@pytest.mark.replica_seeds(5)
async def test_a_replica_bears_a_short_stall_and_loses_a_rank_in_a_long_one(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = [sim.start(rank, serve) for rank in range(3)]
        await sim.assembled()
        nodes[2].freeze(5)
        await trio.sleep(30)
        assert all(node.running for node in nodes)
        nodes[2].freeze(20)
        for node in nodes:
            with pytest.raises(RankLost) as caught:
                await node.wait()
            assert (caught.value.rank, caught.value.reason) == (2, "silent")


@pytest.mark.parametrize(("kill", "reason"), [("crash", "disconnected"), ("power_off", "silent")])
async def test_a_frozen_node_can_be_killed(autojump_clock, kill, reason):
    async with open_simulation(2) as sim:
        leader, worker = sim.start(0, serve), sim.start(1, serve)
        await sim.assembled()
        worker.freeze()
        await trio.sleep(4)
        getattr(worker, kill)()
        worker.freeze()
        with taking(0), pytest.raises(NodeCrashed):
            await worker.wait()
        with pytest.raises(RankLost) as caught:
            await leader.wait()
        assert caught.value.reason == reason


async def test_max_time_says_who_is_frozen_and_then_stops_them(autojump_clock):
    with taking(30), pytest.raises(SimulationError) as caught:
        async with open_simulation(3, max_time=30) as sim:
            nodes = [sim.start(rank, tick, []) for rank in range(3)]
            nodes[2].freeze()
            await trio.sleep(1.5)
            nodes[1].freeze()
            await nodes[0].wait()
    _, _, awake, frozen, never_ran = str(caught.value).splitlines()
    assert awake.startswith("  rank 0 (node0, pid 1000): sleep at test_freeze.py:")
    assert frozen.startswith("  rank 1 (node1, pid 1001) is frozen: sleep at test_freeze.py:")
    assert never_ran == "  rank 2 (node2, pid 1002) is frozen, and has yet to run"


@pytest.mark.parametrize(
    ("seconds", "error"),
    [
        (-1, ValueError),
        (math.nan, ValueError),
        ("5", TypeError),
        (None, TypeError),
        (True, TypeError),
    ],
)
async def test_bad_seconds_are_named(autojump_clock, seconds, error):
    async with open_simulation(1) as sim:
        with pytest.raises(error, match=r"seconds must be (0 or more|a number of) seconds"):
            sim.start(0, serve).freeze(seconds)
