"""When a tree is asked, killed and given up on, on the mock clock with a scripted tree."""

import math
import pickle
import signal

import pytest
import trio

from trio_replica import ChildStuck, ReplicaError, open_child
from trio_replica._process.seam import simulated_start


class Scripted:
    """Exits so many seconds after SIGTERM or SIGKILL, and records what is done to it."""

    pid = 41
    returncode = stdin = stdout = stderr = None
    lost_guardian = False

    def __init__(self, *, after_term=math.inf, after_kill=0):
        self.story = []
        self._after_term, self._after_kill = after_term, after_kill
        self._gone_at = math.inf
        self._changed = trio.Event()
        simulated_start.set(self._start)

    async def _start(self, command):
        return self

    def _note(self, what, gone_in=math.inf):
        self.story.append((trio.current_time(), what))
        self._gone_at = min(self._gone_at, trio.current_time() + gone_in)
        self._changed.set()
        self._changed = trio.Event()

    async def wait_gone(self):
        await trio.lowlevel.checkpoint()
        while self.pids():
            with trio.move_on_at(self._gone_at):
                await self._changed.wait()

    def pids(self):
        return () if trio.current_time() >= self._gone_at else (41, 43)

    def send_signal(self, number, *, group=False):
        self._note(signal.Signals(number).name, self._after_term)

    def begin_stopping(self):
        pass

    def kill(self):
        self._note("kill all", self._after_kill)

    def close(self):
        self._note("close")


@pytest.mark.parametrize(
    ("options", "after_term", "story"),
    [
        ({}, 3, [(0, "SIGTERM"), (3, "close")]),
        ({}, math.inf, [(0, "SIGTERM"), (10, "kill all"), (10, "close")]),
        ({"grace": 0}, 3, [(0, "SIGTERM"), (0, "kill all"), (0, "close")]),
        ({"grace": math.inf}, 9000, [(0, "SIGTERM"), (9000, "close")]),
    ],
)
async def test_sigkill_follows_the_grace(autojump_clock, options, after_term, story):
    tree = Scripted(after_term=after_term)
    async with open_child(["engine"], **options):
        pass
    assert tree.story == story


async def test_a_cancelled_block_still_gives_the_whole_grace(autojump_clock):
    tree = Scripted()
    with trio.move_on_after(1) as scope:
        async with open_child(["engine"]):
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert tree.story == [(1, "SIGTERM"), (11, "kill all"), (11, "close")]


@pytest.mark.parametrize(
    "error", [ValueError("x"), SystemExit(3), KeyboardInterrupt(), ExceptionGroup("", [OSError()])]
)
async def test_an_exception_comes_out_as_it_is(autojump_clock, error):
    tree = Scripted(after_term=2)
    with pytest.raises(type(error)) as caught:
        async with open_child(["engine"]):
            raise error
    assert caught.value is error
    assert error.__context__ is None
    assert tree.story == [(0, "SIGTERM"), (2, "close")]


async def test_a_tree_that_outlives_sigkill_by_30_seconds_is_stuck(autojump_clock):
    tree = Scripted(after_kill=math.inf)
    with pytest.raises(ChildStuck, match=r"eng\\x1bine .* pids 41, 43 .* 30 s") as caught:
        async with open_child(["eng\x1bine"]):
            raise ValueError("the body's")
    assert tree.story[-1] == (40, "close")
    assert isinstance(caught.value, ReplicaError)
    assert isinstance(caught.value.__context__, ValueError)
    assert pickle.loads(pickle.dumps(caught.value)).pids == (41, 43)


async def test_a_cancellation_does_not_hide_a_stuck_tree(autojump_clock):
    Scripted(after_kill=31)
    with pytest.raises(ChildStuck), trio.move_on_after(1):
        async with open_child(["engine"]):
            await trio.sleep_forever()


async def test_stopping_twice_signals_once_and_the_earliest_kill_counts(autojump_clock):
    tree = Scripted()
    async with open_child(["engine"]) as child:
        with trio.move_on_after(2):
            await child.stop(grace=5)
    assert tree.story == [(0, "SIGTERM"), (5, "kill all"), (5, "close")]


async def test_a_child_that_was_asked_in_another_way_gets_no_sigterm(autojump_clock):
    tree = Scripted(after_term=4)
    async with open_child(["engine"]) as child:
        child.send_signal(signal.SIGINT)
        await child.stop(terminate=False)
    assert tree.story == [(0, "SIGINT"), (4, "close")]


async def test_every_task_that_is_stopping_hears_that_the_tree_is_stuck(autojump_clock):
    Scripted(after_kill=math.inf)
    heard = []

    async def stop(child, delay, grace):
        await trio.sleep(delay)
        with pytest.raises(ChildStuck):
            await child.stop(grace=grace)
        heard.append(trio.current_time())

    with pytest.raises(ChildStuck):
        async with open_child(["engine"]) as child, trio.open_nursery() as nursery:
            nursery.start_soon(stop, child, 0, math.inf)
            nursery.start_soon(stop, child, 7, 0)
    assert heard == [37, 37]
    assert trio.current_time() == 37


@pytest.mark.parametrize(("times", "killed_at"), [([2], 10), ([2, 3], 3)])
def test_ctrl_c_waits_for_the_teardown_and_a_second_one_kills(times, killed_at):
    trees = []

    async def press_ctrl_c():
        for time in times:
            await trio.sleep_until(time)
            signal.raise_signal(signal.SIGINT)

    async def main():
        trees.append(Scripted())
        async with open_child(["engine"]):
            trio.lowlevel.spawn_system_task(press_ctrl_c)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        signal.signal(signal.SIGINT, before)
    assert trees[0].story == [(0, "SIGTERM"), (killed_at, "kill all"), (killed_at, "close")]
