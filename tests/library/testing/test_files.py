"""The real files that nodes share: what a killed node leaves of them, and how old they seem."""

# ruff: noqa: ASYNC230, ASYNC251

import os
import shutil
import signal
import time

import pytest
import trio

from trio_replica import open_child
from trio_replica.testing import NodeCrashed, open_simulation

KILLS = {
    "power_off": lambda node: node.power_off(),
    "crash": lambda node: node.crash(),
    "SIGTERM": lambda node: node.send_signal(signal.SIGTERM),
}


async def kill(node, how="power_off"):
    KILLS[how](node)
    with pytest.raises(NodeCrashed) as caught:
        await node.wait()
    assert caught.value.__cause__ is None


@pytest.mark.parametrize("how", KILLS)
@pytest.mark.parametrize("where", ["loop", "thread", "child"])
async def test_a_kill_in_a_slow_write_tears_the_file(autojump_clock, tmp_path, how, where):
    def save():
        with open(tmp_path / "checkpoint", "w") as file:
            file.write("first half, ")
            time.sleep(2)
            file.write("second half")

    async def program(process):
        save()

    async def main():
        if where == "child":
            async with open_child(["program"]) as child:
                await child.wait()
        elif where == "thread":
            await trio.to_thread.run_sync(save)
        else:
            save()

    async with open_simulation(1) as sim:
        sim.program("program", program)
        node = sim.start(0, main)
        await trio.sleep(1)
        await kill(node, how)
        await trio.sleep(5)
    assert (tmp_path / "checkpoint").read_text() == "first half, "


CHANGES = {
    "write": lambda path: path.write_text("new"),
    "append": lambda path: os.write(os.open(path, os.O_WRONLY | os.O_APPEND), b"more"),
    "create": lambda path: path.with_name("other").touch(),
    "rename": lambda path: path.rename(path.with_name("other")),
    "replace": lambda path: path.replace(path.with_name("other")),
    "remove": lambda path: path.unlink(),
    "truncate": lambda path: os.truncate(path, 0),
    "mkdir": lambda path: path.with_name("other").mkdir(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_killed_node_can_read_but_not_change(autojump_clock, tmp_path, change, in_thread):
    async def main():
        try:
            await trio.sleep_forever()
        finally:
            read.append(path.read_text())
            with trio.CancelScope(shield=True):
                if in_thread:
                    await trio.to_thread.run_sync(CHANGES[change], path)
                else:
                    CHANGES[change](path)

    path, read = tmp_path / "file", []
    path.write_text("old")
    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        await kill(node)
    assert (read, path.read_text(), os.listdir(tmp_path)) == (["old"], "old", ["file"])


async def test_a_node_that_outlives_the_simulation_may_tidy_up(autojump_clock, tmp_path):
    async def main():
        (tmp_path / "lock").touch()
        try:
            await trio.sleep_forever()
        finally:
            (tmp_path / "lock").unlink()

    async with open_simulation(1) as sim:
        sim.start(0, main)
        await trio.sleep(1)
        assert os.listdir(tmp_path) == ["lock"]
    assert os.listdir(tmp_path) == []


async def shielded(event):
    with trio.CancelScope(shield=True):
        await trio.sleep(10)


async def in_a_nursery(event):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(event.wait)


WAITS = {
    "shielded": shielded,
    "event": lambda event: event.wait(),
    "nursery": in_a_nursery,
    "thread": lambda event: trio.to_thread.run_sync(trio.from_thread.run, event.wait),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("steps", range(8))
async def test_a_killed_node_never_gets_past_its_await(autojump_clock, wait, steps):
    """Not even if the wait was over, and the task had only yet to run."""

    async def main():
        await WAITS[wait](event)
        went_on.append(node.running)

    event, went_on = trio.Event(), []
    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        event.set()
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        node.power_off()
        await trio.sleep(20)
    assert False not in went_on


@pytest.mark.parametrize(
    "make", [trio.Lock, trio.Condition, lambda: trio.Semaphore(1), lambda: trio.CapacityLimiter(1)]
)
async def test_a_lock_that_a_killed_node_had_just_been_handed_is_free(autojump_clock, make):
    async def main():
        async with lock:
            entered.append(trio.current_time())
            await trio.sleep(2)

    lock, entered = make(), []
    async with open_simulation(2) as sim:
        sim.start(0, main)
        await trio.sleep(0.5)
        node = sim.start(1, main)
        await trio.sleep(0.5)
        node.freeze()
        await trio.sleep(3)
        await kill(node)
        await sim.start(1, main).wait()
    assert entered == [0, 4]


async def test_a_wait_that_had_ended_with_an_error_does_not_go_on_either(autojump_clock):
    async def main():
        async for _ in receive:
            pass
        went_on.append(True)

    (send, receive), went_on = trio.open_memory_channel(0), []
    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        send.close()
        await kill(node)
    assert went_on == []


async def test_a_task_that_had_yet_to_begin_never_does(autojump_clock):
    async def task():
        began.append(True)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(task)
            time.sleep(10)

    began = []
    async with open_simulation(1) as sim:
        node = sim.start(0, main)
        await trio.sleep(1)
        await kill(node)
    assert began == []


async def test_files_are_as_old_as_they_would_be(autojump_clock, tmp_path):
    def age(name):
        return time.time() - os.path.getmtime(tmp_path / name)

    async def writer():
        await trio.sleep(100)
        (tmp_path / "new").write_text("")
        (tmp_path / "new").rename(tmp_path / "renamed")
        (tmp_path / "touched").touch()
        with open(tmp_path / "log", "w", buffering=1) as log:
            assert age("log") == pytest.approx(0, abs=0.001)
            await trio.sleep(50)
            log.write("a line\n")

    async def watcher():
        await trio.sleep(150.5)
        return [age(name) for name in ("renamed", "touched", "log")], age("old")

    for name in "old", "touched":
        (tmp_path / name).touch()
    os.utime(tmp_path / "old", (an_hour_ago := time.time() - 3600, an_hour_ago))
    async with open_simulation(2) as sim:
        most = time.time() - an_hour_ago + 1
        sim.start(0, writer)
        ages, of_the_old_one = await sim.start(1, watcher).wait()
    assert ages == pytest.approx([50.5, 50.5, 0], abs=0.001)
    assert 3600 <= of_the_old_one - 150.5 <= most


async def test_a_renamed_directory_keeps_its_age_and_its_files_theirs(autojump_clock, tmp_path):
    async def main():
        await trio.sleep(1000)
        (tmp_path / "partial").mkdir()
        (tmp_path / "partial/weights").write_text("")
        (tmp_path / "partial").rename(tmp_path / "step-1")
        await trio.sleep(30)
        paths = tmp_path / "step-1", tmp_path / "step-1/weights"
        return [time.time() - look(path).st_mtime for path in paths for look in (os.lstat, os.stat)]

    async with open_simulation(1) as sim:
        assert await sim.start(0, main).wait() == pytest.approx([30] * 4, abs=0.001)


async def test_shutil_still_copies_a_link(autojump_clock, tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    async with open_simulation(1):
        shutil.copy2(tmp_path / "link", tmp_path / "copy", follow_symlinks=False)
    assert os.readlink(tmp_path / "copy") == "nowhere"
