"""`time.sleep` and the clocks of `time`, on a node's event loop."""

# ruff: noqa: ASYNC251

import contextvars
import dataclasses
import logging
import signal
import subprocess
import threading
import time
import weakref
from functools import partial
from time import monotonic, sleep

import greenlet
import pytest
import trio

from tests.library.testing.garbage import run_and_collect
from trio_replica import RankLost, open_child, open_replica
from trio_replica.testing import NodeCrashed, SimulationError, open_simulation, run


def times(sim, kind, host="node0"):
    return [round(entry.time, 1) for entry in sim.trace if (entry.kind, entry.host) == (kind, host)]


async def blocks(replica):
    time.sleep(1)


async def blocks_with_leave(replica):
    async with replica.allow_silence(5):
        time.sleep(1)


async def blocks_in_a_thread(replica):
    await trio.to_thread.run_sync(time.sleep, 1)


async def slow_worker(work):
    async with open_replica(silence_timeout=0.3) as replica:
        if replica.rank == 1:
            await work(replica)
        await replica.finish()


@pytest.mark.replica_seeds(3)
async def test_a_sleep_beyond_the_silence_timeout_loses_the_rank(autojump_clock):
    async with open_simulation(2) as sim:
        leader, _ = (sim.start(rank, slow_worker, blocks) for rank in range(2))
        with pytest.raises(RankLost, match="rank 1"):
            await leader.wait()
    [entry] = [entry for entry in sim.trace if entry.kind == "blocked"]
    assert entry.text.startswith("for 1 s: sleep at test_sleep.py:")


@pytest.mark.replica_seeds(3)
@pytest.mark.parametrize("cure", [blocks_with_leave, blocks_in_a_thread])
async def test_the_cures_pass(autojump_clock, cure):
    async with open_simulation(2) as sim:
        for node in [sim.start(rank, slow_worker, cure) for rank in range(2)]:
            await node.wait()
    assert 1 < trio.current_time() < 1.2


async def test_tasks_deadlines_and_the_exit_wait(autojump_clock):
    async def other():
        await trio.sleep(0.5)
        woke.append(trio.current_time())

    async def node():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other)
            await trio.sleep(0.25)
            time.sleep(2)
            await trio.sleep(1)
        time.sleep(4)

    woke = []
    async with open_simulation(1) as sim:
        await sim.start(0, node).wait()
    assert (woke, trio.current_time()) == ([2.25], 7.25)


async def test_the_kernel_accepts_and_each_write_waits_for_its_own_sleep(autojump_clock):
    async def node():
        [listener] = await trio.open_tcp_listeners(29600, host="0.0.0.0")
        time.sleep(1)
        stream = await listener.accept()
        for word in b"a", b"b":
            time.sleep(2)
            await stream.send_all(word)
        time.sleep(2)
        await stream.aclose()
        await trio.sleep(10)

    async with open_simulation(1) as sim:
        sim.start(0, node)
        await trio.sleep(0.1)
        stream = await sim.connect()
        assert trio.current_time() < 0.2
        heard = [(await stream.receive_some(), round(trio.current_time())) for _ in range(3)]
    assert heard == [(b"a", 3), (b"b", 5), (b"", 7)]


async def test_children_are_started_signalled_and_heard_late(autojump_clock):
    async def program(process):
        time.sleep(1)
        await process.stdout.send_all(b"x")
        time.sleep(1)
        await process.stdout.aclose()
        await trio.sleep_forever()

    async def node():
        time.sleep(1)
        async with open_child(["program"], stdout=subprocess.PIPE) as child:
            heard = [(await child.stdout.receive_some(), round(trio.current_time())) for _ in "12"]
            assert heard == [(b"x", 2), (b"", 3)]
            time.sleep(5)
            child.send_signal(signal.SIGUSR2)

    async with open_simulation(1) as sim:
        sim.program("program", program)
        await sim.start(0, node).wait()
    assert [round(entry.time) for entry in sim.trace if "signal SIGUSR2" in entry.text] == [8]


@pytest.mark.parametrize(("frozen_for", "ends"), [(1, 4), (5, 8)])
async def test_a_sleep_runs_on_in_a_freeze_but_the_next_does_not_start(
    autojump_clock, frozen_for, ends
):
    async def main():
        time.sleep(2)
        time.sleep(2)

    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        node.thaw()  # It is not frozen, so this does nothing.
        node.freeze(frozen_for)
        await node.wait()
    assert trio.current_time() == ends


@pytest.mark.parametrize("end", ["crash", "SIGTERM"])
async def test_what_follows_a_sleep_does_not_count_if_the_node_dies_in_it(autojump_clock, end):
    async def main():
        time.sleep(10)
        with trio.open_signal_receiver(signal.SIGTERM):
            raise ValueError

    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        node.crash() if end == "crash" else node.send_signal(signal.SIGTERM)
        with pytest.raises(NodeCrashed) as caught:
            await node.wait()
    assert (trio.current_time(), caught.value.__cause__) == (1, None)


async def test_a_received_signal_waits_for_the_sleep_to_end(autojump_clock):
    async def main():
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            time.sleep(10)
            return await anext(signals), trio.current_time()

    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        node.send_signal(signal.SIGTERM)
        assert await node.wait() == (signal.SIGTERM, 10)


async def test_ctrl_c_comes_out_of_the_sleep_in_whichever_task_sleeps(autojump_clock):
    async def sleeper():
        with pytest.raises(KeyboardInterrupt):
            time.sleep(10)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sleeper)

    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        node.send_signal(signal.SIGINT)
        await node.wait()
    assert trio.current_time() == 1


async def test_what_follows_a_sleep_is_not_seen_before_its_end(autojump_clock):
    async def main():
        time.sleep(10)
        loaded.append(trio.current_time())

    loaded = []
    async with open_simulation(1) as sim:
        sim.start(0, main)
        await trio.sleep(9)
        assert loaded == []
        await trio.sleep(2)
        assert loaded == [10]


async def test_a_cancellation_does_not_cut_a_sleep_short(autojump_clock):
    async def main():
        with trio.move_on_after(1) as scope:
            time.sleep(5)
            woke = trio.current_time()
            await trio.sleep_forever()
        return woke, scope.cancelled_caught

    async with open_simulation(1) as sim:
        assert await sim.start(0, main).wait() == (5, True)


async def test_a_sleep_may_be_inside_another_context(autojump_clock):
    async def main():
        contextvars.copy_context().run(time.sleep, 1)
        await trio.to_thread.run_sync(trio.from_thread.run_sync, time.sleep, 1)

    async with open_simulation(1) as sim:
        await sim.start(0, main).wait()
    assert times(sim, "blocked") == [0, 1]


async def test_a_callback_of_the_library_may_sleep(autojump_clock):
    async def main():
        async with open_replica(on_event=lambda event: time.sleep(1)) as replica:
            await replica.finish()

    async with open_simulation(2) as sim:
        for node in [sim.start(rank, main) for rank in range(2)]:
            await node.wait()
    assert len(times(sim, "blocked")) == len(times(sim, "event")) > 2


async def test_an_endless_loop_fails_at_max_time(autojump_clock):
    async def poll():
        while True:
            time.sleep(1)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poll)

    with pytest.raises(SimulationError, match=r"max_time(.|\n)*blocked by sleep at .* in poll"):
        async with open_simulation(1, max_time=50) as sim:
            await sim.start(0, main).wait()
    assert trio.current_time() == 50


async def test_the_simulation_closes_quietly_round_a_sleep(autojump_clock):
    async def main():
        try:
            time.sleep(2)
            reached.append("after the sleep")
        finally:
            async with open_child(["program"]):
                reached.append("a child")

    reached = []
    async with open_simulation(1) as sim:
        sim.program("program", lambda process: trio.Event().wait())
        sim.start(0, main)
        await trio.sleep(1)
    assert reached == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "pause",
    [lambda: sleep(0.5), lambda: threading.Event().wait(0.5), lambda: sleep(0), lambda: None],
)
async def test_polling_with_a_deadline_ends(autojump_clock, pause):
    async def main():
        deadline = monotonic() + 30
        while monotonic() < deadline:
            pause()

    async with open_simulation(1) as sim:
        await sim.start(0, main).wait()
    assert trio.current_time() == pytest.approx(30, abs=0.1)


async def test_the_clocks_are_virtual_on_a_node_but_not_for_logging(autojump_clock):
    async def main():
        clocks = time.time, time.monotonic, time.perf_counter, lambda: time.time_ns() / 1e9
        before = [clock() for clock in clocks]
        await trio.sleep(500)
        time.sleep(500)
        passed = [clock() - then for clock, then in zip(clocks, before, strict=True)]
        assert passed == pytest.approx([1000] * 4, abs=1e-6)
        return logging.makeLogRecord({}).created

    real = time.time, time.sleep
    started = time.time()
    async with open_simulation(1) as sim:
        assert started <= await sim.start(0, main).wait() <= time.time() < started + 500
    assert (time.time, time.sleep) == real


class Holder:
    of_class = time.sleep

    def __init__(self):
        self.of_instance = time.sleep


@pytest.mark.slow
def test_a_sleep_that_was_bound_earlier_is_caught():
    in_closure, in_list, holder, bound = sleep, [sleep], Holder(), partial(sleep, 1)

    async def main(default=sleep, *, keyword=sleep):
        for each in in_closure, in_list[0], holder.of_class, holder.of_instance, default, keyword:
            each(1)
        bound()

    async def story():
        async with open_simulation(1) as sim:
            await sim.start(0, main).wait()
        return trio.current_time()

    assert run(story, seed=0) == 7
    assert in_closure is in_list[0] is Holder.of_class is bound.func is time.sleep


async def test_a_sleep_that_cannot_be_replaced_fails(autojump_clock):
    async def main():
        fixed[0](0.001)

    fixed = (sleep,)
    with pytest.raises(SimulationError, match=r"called the real time.sleep"):
        async with open_simulation(1) as sim:
            await sim.start(0, main).wait()


async def test_bad_lengths_raise_as_for_real(autojump_clock):
    async def main():
        for bad, error in (-1, ValueError), (float("nan"), ValueError), ("1", TypeError):
            with pytest.raises(error):
                time.sleep(bad)

    async with open_simulation(1) as sim:
        await sim.start(0, main).wait()


def read(clock=time.monotonic, *, wall=time.time):
    return clock(), wall()


@dataclasses.dataclass
class Request:
    began: float = dataclasses.field(default_factory=time.monotonic)


async def test_clocks_that_are_default_arguments_show_virtual_time(autojump_clock):
    async def node():
        await trio.sleep(50)
        assert read() == (time.monotonic(), time.time())
        assert Request().began == time.monotonic()

    async with open_simulation(1) as sim:
        await sim.start(0, node).wait()
    assert read.__defaults__ == (time.monotonic,)
    assert read.__kwdefaults__ == {"wall": time.time}


async def test_what_is_said_after_a_sleep_is_recorded_at_its_end(autojump_clock):
    async def node():
        time.sleep(5)
        sim.note("loaded")
        print("loaded")
        logging.getLogger("app").warning("loaded")
        time.sleep(5)
        sim.note("never reached")

    async with open_simulation(1) as sim:
        sim.start(0, node)
        await trio.sleep(7)
    records = sim._cluster.recorder.everything()
    said = [(each.kind, each.time) for each in records if each.kind in ("note", "print", "log")]
    assert said == [("note", 5), ("print", 5), ("log", 5)]


def test_no_stack_outlives_its_simulation():
    """The garbage collector cannot free a cycle that runs through a waiting greenlet."""

    async def main():
        stacks.add(greenlet.getcurrent())
        time.sleep(1)

    async def story():
        async with open_simulation(2) as sim:
            await sim.start(0, main).wait()
            sim.start(1, main)
            await trio.sleep(0.5)
            assert len(stacks) == 1  # The second task has reused it.

    stacks = weakref.WeakSet()
    run_and_collect(story)
    assert not stacks
