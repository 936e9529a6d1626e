import math
import os
import signal
import socket
import subprocess
import sys
import threading
from functools import partial

import pytest
import trio

from trio_replica import JoinRefused, RankLost, Rendezvous, open_replica
from trio_replica.testing import NodeCrashed, SimulationError, open_simulation, run


async def serve():
    async with open_replica():
        await trio.sleep_forever()


async def raise_soon(error):
    await trio.sleep(1)
    raise error


def notes(caught):
    return "\n".join(caught.value.__notes__)


@pytest.mark.replica_seeds(5)
async def test_a_dead_worker_stops_the_leader(autojump_clock):
    async with open_simulation(nnodes=4) as sim:
        nodes = [sim.start(rank, serve) for rank in range(4)]
        await sim.assembled()
        nodes[2].crash()
        with pytest.raises(RankLost) as caught:
            await nodes[0].wait()
        lost = caught.value
        assert (lost.rank, lost.reason, lost.host) == (2, "disconnected", "node2")
        assert lost.pid == nodes[2].pid
        with pytest.raises(NodeCrashed, match=r"rank 2 .* crashed"):
            await nodes[2].wait()


@pytest.mark.parametrize("nnodes", [1, 3])
async def test_nodes_find_their_place_and_return_their_result(autojump_clock, nnodes):
    async def gather(offset):
        assert Rendezvous.from_env().nnodes == nnodes
        async with open_replica() as replica:
            values = await replica.all_gather(replica.rank + offset)
            await replica.finish()
        return values

    async with open_simulation(nnodes) as sim:
        nodes = [sim.start(rank, gather, 10) for rank in range(nnodes)]
        await sim.assembled()
        for node in nodes:
            assert await node.wait() == [10, 11, 12][:nnodes]
            assert not node.running


@pytest.mark.parametrize(("kill", "reason"), [("crash", "disconnected"), ("power_off", "silent")])
async def test_a_killed_node_runs_finally_but_says_no_goodbye(autojump_clock, kill, reason):
    unwound = []

    async def polite():
        async with open_replica() as replica:
            try:
                await trio.sleep_forever()
            finally:
                unwound.append(trio.current_time())
                replica.shutdown("goodbye")

    async with open_simulation(2) as sim:
        leader, worker = sim.start(0, serve), sim.start(1, polite)
        await sim.assembled()
        killed_at = trio.current_time()
        getattr(worker, kill)()
        with pytest.raises(RankLost) as caught:
            await leader.wait()
        assert caught.value.reason == reason
        assert unwound == [killed_at]


@pytest.mark.replica_seeds(5)
async def test_assembled_waits_for_the_new_assembly_after_a_restart(autojump_clock):
    ids = []

    async def reform():
        while True:
            try:
                async with open_replica() as replica:
                    ids.append(replica.id)
                    await trio.sleep_forever()
            except RankLost:
                pass

    async with open_simulation(3) as sim:
        nodes = [sim.start(rank, reform) for rank in range(3)]
        await sim.assembled()
        await sim.assembled()
        nodes[1].power_off()
        assert sim.start(1, reform).pid != nodes[1].pid
        await sim.assembled()
        assert ids == [ids[0]] * 3 + [ids[-1]] * 3
        assert ids[0] != ids[-1]


async def test_a_second_claimant_runs_on_another_host(autojump_clock):
    async with open_simulation(3) as sim:
        sim.start(0, serve)
        sim.start(1, serve)
        await trio.sleep(1)
        with pytest.raises(SimulationError, match=r"still running.*host="):
            sim.start(1, serve)
        with pytest.raises(JoinRefused, match="node1"):
            await sim.start(1, serve, host="spare").wait()


async def test_raw_bytes_reach_the_leader(autojump_clock):
    async with open_simulation(2) as sim:
        with pytest.raises(ConnectionRefusedError):
            await sim.connect()
        leader = sim.start(0, serve)
        async with await sim.connect() as stream:
            with pytest.raises(trio.BrokenResourceError):
                await stream.send_all(b"x" * 10_000_000)
        sim.start(1, serve)
        await sim.assembled()
        assert leader.running


async def test_an_exception_that_nobody_waited_for_comes_out(autojump_clock):
    error = KeyError("lost in a node")
    with pytest.raises(KeyError) as caught:
        async with open_simulation(2, seed=41) as sim:
            sim.start(1, raise_soon, error)
            await trio.sleep(2)
    assert caught.value is error
    assert "Raised in rank 1" in notes(caught)
    assert "seed=41" in notes(caught)
    assert "exit raised KeyError" in notes(caught)


async def test_several_come_out_as_a_group(autojump_clock):
    with pytest.RaisesGroup(KeyError, SystemExit):
        async with open_simulation(3) as sim:
            for rank, error in enumerate([KeyError(), SystemExit(3), SystemExit(0)]):
                sim.start(rank, raise_soon, error)
            await trio.sleep(2)


async def test_errors_waited_for_and_replica_errors_do_not(autojump_clock):
    async def in_a_nursery():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve)

    async def broken():
        async with open_replica():
            await raise_soon(KeyError())

    async with open_simulation(3) as sim:
        nodes = [sim.start(rank, fn) for rank, fn in enumerate([serve, in_a_nursery, broken])]
        with pytest.raises(KeyError):
            await nodes[2].wait()
        await trio.sleep(5)
        assert not any(node.running for node in nodes)


async def test_the_tests_own_failure_comes_out_bare_and_mentions_the_nodes(autojump_clock):
    with pytest.raises(ZeroDivisionError) as caught:
        async with open_simulation(1) as sim:
            sim.start(0, raise_soon, KeyError("the real cause"))
            await trio.sleep(2)
            raise ZeroDivisionError
    assert "Nobody waited for rank 0" in notes(caught)
    assert "the real cause" in notes(caught)


async def test_ctrl_c_in_a_node_ends_the_simulation_at_once(autojump_clock):
    with pytest.raises(KeyboardInterrupt):
        async with open_simulation(1) as sim:
            sim.start(0, raise_soon, KeyboardInterrupt())
            await trio.sleep_forever()
    assert trio.current_time() == 1


async def test_leaving_stops_the_nodes_under_cancellation_too(autojump_clock):
    with trio.move_on_after(5) as scope:
        async with open_simulation(2) as sim:
            nodes = [sim.start(rank, serve) for rank in range(2)]
            await trio.sleep_forever()
    assert scope.cancelled_caught
    with pytest.raises(NodeCrashed, match="end of the simulation"):
        await nodes[0].wait()
    with pytest.raises(trio.ClosedResourceError):
        sim.start(0, serve)


@pytest.mark.parametrize("in_node", [True, False])
async def test_a_cancellation_hides_no_failure(autojump_clock, in_node):
    with pytest.raises(KeyError), trio.move_on_after(5):
        async with open_simulation(1) as sim:
            if in_node:
                sim.start(0, raise_soon, KeyError())
            try:
                await trio.sleep_forever()
            finally:
                if not in_node:
                    raise KeyError


async def test_max_time_says_who_waits_for_what(autojump_clock):
    async def stuck():
        async with open_replica() as replica:
            await (replica.barrier() if replica.is_leader else trio.Event().wait())

    with pytest.raises(SimulationError) as caught:
        async with open_simulation(2, max_time=30) as sim:
            nodes = [sim.start(rank, stuck) for rank in range(2)]
            await nodes[0].wait()
    assert trio.current_time() == pytest.approx(30)
    _, test, leader, worker = str(caught.value).splitlines()
    assert test.startswith("  the test: wait at test_simulation.py:")
    assert leader.startswith("  rank 0 (node0, pid 1000): barrier at test_simulation.py:")
    assert worker.endswith(" in stuck")
    assert "repeats" in notes(caught)


async def test_max_time_names_ranks_that_are_gone_or_never_came(autojump_clock):
    with pytest.raises(SimulationError, match=r"1000\) crashed\n  rank 1 was never started"):
        async with open_simulation(2) as sim:
            sim.start(0, serve).crash()
            await sim.assembled()


async def test_a_node_that_will_not_stop_fails_instead_of_hanging(autojump_clock):
    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()

    with pytest.raises(SimulationError, match=r"shielded(.|\n)* in stubborn"):
        async with open_simulation(1) as sim:
            sim.start(0, stubborn)
            await trio.sleep(1)


@pytest.mark.parametrize(
    ("escape", "complaint"),
    [
        (partial(trio.run_process, [sys.executable, "-V"]), "started a process"),
        (lambda: threading.Thread(target=int).start(), "started a thread"),
        (lambda: subprocess.run([sys.executable, "-V"]), "started a process"),
        (lambda: socket.socket(fileno=2**20), "real socket"),
        (lambda: signal.signal(signal.SIGUSR1, signal.SIG_DFL), "signal handler"),
        (lambda: os.environ.update(TRIO_REPLICA_TEST="1"), "changed os.environ"),
        (lambda: os.environ.pop("TRIO_REPLICA_RANK"), "changed os.environ"),
        (lambda: os.kill(os.getpid(), 0), "sent a real signal"),
    ],
)
async def test_the_real_world_is_refused_even_if_the_node_hides_it(
    autojump_clock, escape, complaint
):
    async def node():
        try:
            await escape()
        except Exception:
            await trio.sleep_forever()

    with pytest.raises(SimulationError, match=f"rank 0 .*{complaint}.*as an argument"):
        async with open_simulation(1) as sim:
            await sim.start(0, node).wait()
    assert trio.current_time() < 0.001  # as long as a thread may take to start


async def test_each_node_has_its_own_os_environ(autojump_clock, monkeypatch):
    async def node():
        assert len(os.environ) == len(list(os.environ))
        return os.getenv("TRIO_REPLICA_RANK"), os.environ | {"MORE": "yes"}

    monkeypatch.setenv("TRIO_REPLICA_RANK", "7")
    async with open_simulation(2) as sim:
        for rank in range(2):
            found, environ = await sim.start(rank, node).wait()
            assert found == environ["TRIO_REPLICA_RANK"] == str(rank)
            assert (environ["PATH"], environ["MORE"]) == (os.environ["PATH"], "yes")
        assert os.environ["TRIO_REPLICA_RANK"] == "7"


async def test_the_test_itself_may_use_the_real_world_and_all_is_restored(autojump_clock):
    before = socket.socket.__init__, signal.signal, os.putenv
    async with open_simulation(1), open_simulation(1):
        socket.socket().close()
    assert (socket.socket.__init__, signal.signal, os.putenv) == before


@pytest.mark.parametrize(
    "clock", [None, trio.testing.MockClock(), trio.testing.MockClock(1, autojump_threshold=0)]
)
def test_other_clocks_are_refused(clock):
    with pytest.raises(SimulationError, match="autojump_clock"):
        trio.run(open_simulation(2).__aenter__, clock=clock)


@pytest.mark.parametrize(
    "bad",
    [
        {"nnodes": 0},
        {"latency": -1},
        {"latency": (2, 1)},
        {"latency": math.nan},
        {"latency": "fast"},
        {"max_time": 0},
        {"seed": "7"},
    ],
    ids=str,
)
def test_bad_settings_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(bad))} must be"):
        run(open_simulation(**{"nnodes": 2, **bad}).__aenter__, seed=0)


async def test_bad_verbs_are_named(autojump_clock):
    async with open_simulation(2) as sim:
        with pytest.raises(ValueError, match="from 0 to 1, not 2"):
            sim.start(2, serve)
        with pytest.raises(ValueError, match="no name for a simulated host"):
            sim.start(1, serve, host="a\nb")
        with pytest.raises(ValueError, match="node1 cannot be on both sides"):
            sim.partition([0, 1], [1])
        with pytest.raises(TypeError, match=r"such as \[0\]"):
            sim.partition(0, 1)
