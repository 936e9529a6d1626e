"""`trio.to_thread` on a node. The stories run on real threads and real time too."""

# ruff: noqa: ASYNC251

import contextvars
import os
import queue
import socket
import threading
import time

import pytest
import trio

from trio_replica import RankLost, open_replica
from trio_replica.testing import NodeCrashed, SimulationError, _threads, open_simulation, run

in_thread = trio.to_thread.run_sync
variable = contextvars.ContextVar("variable")


async def results_errors_and_context():
    def work():
        seen = variable.get()
        variable.set("inside")
        return seen, trio.from_thread.run_sync(variable.get), threading.current_thread().name

    variable.set("outside")
    assert await in_thread(work, thread_name="named") == ("outside", "inside", "named")
    assert variable.get() == "outside"
    with pytest.raises(ZeroDivisionError):
        await in_thread(divmod, 1, 0)


async def cancellation():
    def work():
        try:
            while True:
                time.sleep(0.005)
                trio.from_thread.check_cancelled()
        finally:
            order.append("thread")
            trio.from_thread.run_sync(ended.set)

    for abandon, expected in (False, ["thread", "task"]), (True, ["task", "thread"]):
        order, ended, go = [], trio.Event(), threading.Event()
        with trio.move_on_after(0.02):
            if not abandon:
                go.set()
            await in_thread(lambda go=go: go.wait() and work(), abandon_on_cancel=abandon)
        order.append("task")
        go.set()
        await ended.wait()
        assert order == expected


async def calling_back():
    def work(token):
        trio.from_thread.run(send.send, 1, trio_token=token)
        with pytest.raises(trio.WouldBlock):
            trio.from_thread.run_sync(send.send_nowait, 2, trio_token=token)

    for token in None, trio.lowlevel.current_trio_token():
        send, receive = trio.open_memory_channel(1)
        await in_thread(work, token)
        assert receive.receive_nowait() == 1


async def queues_and_locks():
    def produce():
        for number in range(3):
            with lock:
                time.sleep(0.002)
                numbers.put(number)

    def consume():
        assert sorted(numbers.get() for _ in range(6)) == [0, 0, 1, 1, 2, 2]
        with pytest.raises(queue.Empty):
            numbers.get(timeout=0.01)

    for lock in threading.Lock(), threading.RLock():  # noqa: B007
        numbers = queue.Queue(1)
        async with trio.open_nursery() as nursery:
            for work in produce, produce, consume:
                nursery.start_soon(in_thread, work)


async def blocking_the_loop():
    with trio.move_on_after(0.01) as earlier:
        time.sleep(0.02)
        with trio.move_on_after(0.015) as later:
            assert later.deadline > earlier.deadline + 0.02
            await trio.sleep_forever()
    assert earlier.cancelled_caught


STORIES = (
    results_errors_and_context,
    cancellation,
    calling_back,
    queues_and_locks,
    blocking_the_loop,
)


async def on_a_node(story):
    async with open_simulation(1) as sim:
        await sim.start(0, story).wait()
    return sim.trace


@pytest.mark.parametrize("story", STORIES)
def test_a_story_is_the_same_for_real(story):
    trio.run(story)
    before = set(threading.enumerate())
    for seed in range(3):
        assert run(on_a_node, story, seed=seed) == run(on_a_node, story, seed=seed)
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
@pytest.mark.parametrize(("how", "expected"), [("loop", "lost"), ("thread", "finished")])
def test_a_sleeping_rank_fares_the_same_on_loopback(how, expected):
    async def rank(number, addr):
        try:
            async with open_replica(addr, rank=number, nnodes=2, silence_timeout=0.75) as replica:
                if number == 1:
                    time.sleep(2) if how == "loop" else await in_thread(time.sleep, 2)
                await replica.finish()
        except RankLost:
            return "lost"
        return "finished"

    async def simulated():
        async with open_simulation(2) as sim:
            nodes = [sim.start(number, rank, number, "node0:29600") for number in range(2)]
            return [await node.wait() for node in nodes]

    with socket.create_server(("127.0.0.1", 0)) as free:
        addr = f"127.0.0.1:{free.getsockname()[1]}"
    theirs = []
    worker = threading.Thread(target=lambda: theirs.append(trio.run(rank, 1, addr)))
    worker.start()
    ours = trio.run(rank, 0, addr)
    worker.join()
    assert [ours, *theirs] == run(simulated, seed=0) == [expected] * 2


def test_the_seed_picks_the_order_of_threads():
    async def race():
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(in_thread, order.append, name)

    orders = []
    for seed in [*range(6)] * 2:
        order = []
        run(on_a_node, race, seed=seed)
        orders.append("".join(order))
    assert orders[:6] == orders[6:]
    assert len(set(orders)) > 1


async def test_files(autojump_clock, tmp_path):
    async def main():
        await trio.Path(tmp_path, "file").write_text("text")
        async with await trio.open_file(tmp_path / "file") as file:
            assert await file.read() == "text"

    await on_a_node(main)


async def test_each_process_has_its_own_limiter(autojump_clock):
    async def main(tokens):
        trio.to_thread.current_default_thread_limiter().total_tokens = tokens
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(in_thread, time.sleep, 10)
        return round(trio.current_time())

    async with open_simulation(2) as sim:
        nodes = [sim.start(rank, main, rank + 1) for rank in range(2)]
        assert [await node.wait() for node in nodes] == [40, 20]


async def test_a_freeze_holds_threads_and_a_blocked_loop_does_not(autojump_clock):
    def tick():
        for _ in range(3):
            time.sleep(2)
            ticks.append(round(autojump_clock.current_time()))

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(in_thread, tick)
            await trio.sleep(1)
            time.sleep(100)

    ticks = []
    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(3)
        node.freeze(7)
        await node.wait()
    assert ticks == [2, 10, 12]


WAITS = {
    "sleep": lambda: time.sleep(100),
    "event": lambda: threading.Event().wait(),
    "call": lambda: trio.from_thread.run(trio.sleep_forever),
}


@pytest.mark.parametrize("abandon", [False, True])
@pytest.mark.parametrize("wait", WAITS)
async def test_a_crash_ends_threads(autojump_clock, wait, abandon):
    def work():
        seen.append(threading.current_thread())
        WAITS[wait]()
        seen.append("went on")

    seen = []
    async with open_simulation(1) as sim:
        node = sim.start(0, lambda: in_thread(work, abandon_on_cancel=abandon))
        await trio.sleep(1)
        node.freeze()
        node.crash()
        with pytest.raises(NodeCrashed) as caught:
            await node.wait()
        [thread] = seen
        assert (thread.is_alive(), trio.current_time(), caught.value.__cause__) == (False, 1, None)


async def test_an_abandoned_thread_ends_with_its_process(autojump_clock):
    async def main():
        with trio.move_on_after(1):
            await in_thread(WAITS["event"], abandon_on_cancel=True)

    before = set(threading.enumerate())
    await on_a_node(main)
    assert set(threading.enumerate()) <= before


async def test_a_thread_that_waits_for_ever_fails_at_max_time(autojump_clock):
    with pytest.raises(SimulationError, match=r"max_time(.|\n)*a thread in wait at test_threads"):
        await on_a_node(lambda: in_thread(WAITS["event"]))


@pytest.mark.parametrize("polls", [False, True])
async def test_the_event_loop_may_wait_for_a_thread(autojump_clock, polls):
    def load(loaded):
        time.sleep(4.5)
        loaded.set()

    async def main():
        loaded = threading.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(in_thread, load, loaded)
            await trio.sleep(1)
            while polls and not loaded.is_set():
                time.sleep(1)
            loaded.wait()

    await on_a_node(main)
    assert trio.current_time() == pytest.approx(5 if polls else 4.5, abs=0.01)


async def test_an_event_loop_that_waits_for_ever_fails_at_max_time(autojump_clock):
    async def main():
        threading.Event().wait()

    with pytest.raises(SimulationError, match=r"loop is blocked by wait at test_threads"):
        await on_a_node(main)


async def test_the_guard_holds_in_a_thread(autojump_clock):
    def work():
        assert os.environ["TRIO_REPLICA_RANK"] == "0"
        try:
            threading.Thread(target=int).start()
        except SimulationError:
            time.sleep(10)

    with pytest.raises(SimulationError, match=r"started a thread.*trio.to_thread.run_sync"):
        await on_a_node(lambda: in_thread(work))
    assert trio.current_time() < 1


async def test_a_thread_that_never_ends_its_turn_fails(autojump_clock, monkeypatch):
    def spin():
        seen.append(threading.current_thread())
        while True:
            pass

    seen = []
    monkeypatch.setattr(_threads, "LONGEST_TURN", 0.2)
    with pytest.raises(SimulationError, match=r"0.2 real seconds"):
        await on_a_node(lambda: in_thread(spin))
    for thread in seen:
        thread.join(30)
        assert not thread.is_alive()
