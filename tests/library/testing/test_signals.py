"""`node.send_signal()`, and `trio.open_signal_receiver` on a node."""

import os
import signal
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2

import pytest
import trio
from trio import open_signal_receiver

from trio_replica import RankLost, open_replica
from trio_replica.testing import NodeCrashed, open_simulation, run


async def unread(receiver):
    found = []
    with trio.move_on_after(0.02):
        async for number in receiver:
            found.append(number)
    return found


async def coalescing(send):
    with open_signal_receiver(SIGUSR1, SIGUSR2) as receiver:
        for number in SIGUSR2, SIGUSR1, SIGUSR2:
            send(number)
        await trio.sleep(0.02)
        assert await unread(receiver) == [SIGUSR2, SIGUSR1]
        send(SIGUSR2)
        assert await unread(receiver) == [SIGUSR2]


async def nesting(send):
    with open_signal_receiver(SIGUSR1, SIGUSR2) as outer:
        with open_signal_receiver(SIGUSR1) as inner:
            send(SIGUSR1)
            send(SIGUSR2)
            assert (await anext(inner), await anext(outer)) == (SIGUSR1, SIGUSR2)
            assert await unread(outer) == []
        send(SIGUSR1)
        assert await anext(outer) == SIGUSR1


async def redelivery(send):
    with open_signal_receiver(SIGUSR1) as outer:
        with open_signal_receiver(SIGUSR1):
            send(SIGUSR1)
            assert await unread(outer) == []
        assert await anext(outer) == SIGUSR1


async def misuse(send):
    for bad, error in [((), TypeError), ((SIGKILL,), OSError), ((0,), ValueError)]:
        with pytest.raises(error), open_signal_receiver(*bad):
            pass
    with open_signal_receiver(SIGUSR1) as receiver:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(receiver.__anext__)
            await trio.sleep(0.01)
            with pytest.raises(trio.BusyResourceError):
                await anext(receiver)
            send(SIGUSR1)
    with pytest.raises(RuntimeError, match="already exited"):
        await anext(receiver)


@pytest.mark.parametrize("story", [coalescing, nesting, redelivery, misuse])
def test_a_receiver_behaves_as_the_real_one(story):
    async def simulated():
        async with open_simulation(1) as sim:
            node = sim.start(0, story, lambda number: node.send_signal(number))
            await node.wait()

    trio.run(story, signal.raise_signal)
    run(simulated, seed=0)


async def listen(heard, *numbers):
    with trio.open_signal_receiver(*numbers) as receiver:
        async for number in receiver:
            heard.append((trio.current_time(), number))


async def test_a_signal_reaches_one_node_and_the_trace(autojump_clock):
    heard = [[], []]
    async with open_simulation(2) as sim:
        nodes = [sim.start(rank, listen, heard[rank], SIGTERM) for rank in range(2)]
        await trio.sleep(1)
        nodes[1].send_signal(SIGTERM)
        await trio.sleep(1)
        assert heard == [[], [(1, SIGTERM)]]
        assert str(sim.trace[-1]).split() == ["1.000000", "node1", "signal", "SIGTERM"]


async def test_the_test_itself_still_gets_real_signals(autojump_clock):
    async with open_simulation(1):
        with open_signal_receiver(SIGUSR1) as receiver:
            os.kill(os.getpid(), SIGUSR1)
            assert await anext(receiver) == SIGUSR1


async def serve():
    async with open_replica():
        await trio.sleep_forever()


@pytest.mark.parametrize("number", [SIGTERM, SIGHUP, SIGKILL])
async def test_without_a_receiver_it_kills_with_no_goodbye(autojump_clock, number):
    async with open_simulation(2) as sim:
        leader, worker = (sim.start(rank, serve) for rank in range(2))
        await sim.assembled()
        worker.send_signal(number)
        with pytest.raises(NodeCrashed, match=f"was killed by {number.name}"):
            await worker.wait()
        with pytest.raises(RankLost) as caught:
            await leader.wait()
        assert caught.value.reason == "disconnected"
        worker.send_signal(number)
        assert [entry.kind for entry in sim.trace].count("signal") == 1


async def test_some_signals_do_nothing(autojump_clock):
    async with open_simulation(1) as sim:
        node = sim.start(0, trio.sleep, 5)
        for number in signal.SIGCHLD, signal.SIGWINCH, signal.SIGPIPE, SIGCONT:
            node.send_signal(number)
        await node.wait()


async def test_a_signal_left_unread_kills_when_the_receiver_closes(autojump_clock):
    async def careless():
        with open_signal_receiver(SIGTERM):
            await trio.sleep(5)

    async with open_simulation(1) as sim:
        node = sim.start(0, careless)
        await trio.sleep(1)
        node.send_signal(SIGTERM)
        with pytest.raises(NodeCrashed, match="SIGTERM"):
            await node.wait()
        assert trio.current_time() == 5


async def test_signals_wait_while_the_node_is_stopped(autojump_clock):
    heard = []
    async with open_simulation(1) as sim:
        node = sim.start(0, listen, heard, SIGUSR1, SIGHUP, SIGCONT)
        await trio.sleep(1)
        for number in SIGSTOP, SIGUSR1, SIGHUP, SIGUSR1, signal.SIGTSTP:
            node.send_signal(number)
        await trio.sleep(9)
        node.send_signal(SIGCONT)
        await trio.sleep(1)
        assert heard == [(10, SIGHUP), (10, SIGUSR1), (10, SIGCONT)]


@pytest.mark.parametrize(("number", "dies_at"), [(SIGTERM, 11), (SIGINT, 11), (SIGKILL, 1)])
async def test_only_sigkill_ends_a_frozen_node(autojump_clock, number, dies_at):
    async with open_simulation(1) as sim:
        node = sim.start(0, trio.sleep_forever)
        await trio.sleep(1)
        node.freeze(10)
        node.send_signal(number)
        with pytest.raises(NodeCrashed, match=number.name):
            await node.wait()
        assert trio.current_time() == dies_at


@pytest.mark.replica_seeds(5)
@pytest.mark.parametrize("in_nursery", [False, True])
async def test_sigint_unwinds_the_node_and_spares_pytest(autojump_clock, in_nursery):
    async def serve_in_a_task():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve)

    async with open_simulation(2) as sim:
        leader, worker = sim.start(0, serve), sim.start(1, serve_in_a_task if in_nursery else serve)
        await sim.assembled()
        worker.send_signal(SIGINT)
        with pytest.raises(NodeCrashed, match="was killed by SIGINT") as crashed:
            await worker.wait()
        assert "KeyboardInterrupt" in repr(crashed.value.__cause__)
        with pytest.raises(RankLost) as caught:
            await leader.wait()
        assert caught.value.reason != "disconnected"  # It lived to say goodbye.


async def test_sigint_passes_shields_and_can_be_caught(autojump_clock):
    async def patient():
        with trio.CancelScope(shield=True):
            try:
                await trio.sleep_forever()
            except KeyboardInterrupt:
                await trio.sleep(1)
                return "caught once"

    async with open_simulation(1) as sim:
        node = sim.start(0, patient)
        await trio.sleep(1)
        node.send_signal(SIGINT)
        assert await node.wait() == "caught once"


async def test_a_bug_in_the_cleanup_after_sigint_shows(autojump_clock):
    async def buggy():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(buggy)

    with pytest.RaisesGroup(KeyError):
        async with open_simulation(1) as sim:
            node = sim.start(0, main)
            await trio.sleep(1)
            node.send_signal(SIGINT)
            await trio.sleep(1)


@pytest.mark.parametrize("bad", ["SIGTERM", True, 0, -9, 1000])
async def test_a_bad_signal_is_named(autojump_clock, bad):
    async with open_simulation(1) as sim:
        with pytest.raises((TypeError, ValueError), match=r"signal\.SIGTERM"):
            sim.start(0, trio.sleep_forever).send_signal(bad)
