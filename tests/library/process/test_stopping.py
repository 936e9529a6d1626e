"""Real trees go when the block ends, in the right order, and nothing else does."""

import math
import os
import signal
import time
from contextlib import ExitStack
from subprocess import PIPE

import pytest
import trio

from tests.commands.launcher.harness import PATIENCE, alive, eventually, parent, python, stat
from tests.library.process.programs import (
    IDLE,
    SCATTERED,
    held_at_exit,
    kill,
    plain_process,
    read_all,
    read_line,
    read_pids,
)
from trio_replica import ChildStuck, open_child
from trio_replica._process import child as rules
from trio_replica._process import output, procfs, tree

pytestmark = pytest.mark.usefixtures("nothing_leaks")

WRAPPER = ["sh", "-c", '"$@"; echo unreached', "sh"]


async def test_a_scattered_tree_is_gone_when_the_block_returns_and_a_bystander_is_not():
    async with plain_process(IDLE) as bystander, open_child(IDLE) as sibling:
        async with open_child(SCATTERED, stdout=PIPE, grace=0.05) as child:
            pids = await read_pids(child.stdout, 4)
        assert not any(map(alive, pids))
        assert child.returncode == -signal.SIGKILL
        assert alive(bystander.pid) and alive(sibling.pid)


@pytest.mark.parametrize("wrapper", [[], WRAPPER], ids=["direct", "behind a wrapper"])
async def test_a_process_keeps_its_helpers_while_it_saves(wrapper):
    saver = python("""
import os, signal, time
ready_in, ready_out = os.pipe()
if os.fork() == 0:
    signal.signal(signal.SIGTERM, lambda *_: (print("helper asked"), os._exit(0)))
    os.write(ready_out, b"x")
    while True:
        time.sleep(0.01)
os.read(ready_in, 1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up")
signal.sigwait([signal.SIGTERM])
time.sleep(0.12)
print("saved")
""")
    async with open_child([*wrapper, *saver], stdout=PIPE, grace=PATIENCE) as child:
        await read_line(child.stdout)
    assert await read_all(child.stdout) == b"saved\nhelper asked\n"


async def test_descendants_run_on_after_the_child_until_the_block_ends():
    async with open_child(["sh", "-c", "setsid sleep 600 & echo $!"], stdout=PIPE) as child:
        [daemon] = await read_pids(child.stdout, 1)
        assert await child.wait() == 0
        assert alive(daemon)
    assert not alive(daemon)


async def test_a_suspended_child_is_woken_to_act_on_its_sigterm():
    async with open_child(IDLE, grace=PATIENCE) as child:
        child.send_signal(signal.SIGSTOP)
        await eventually(lambda: stat(child.pid)[0] == "T")
        os.kill(parent(child.pid), signal.SIGSTOP)
    assert child.returncode == -signal.SIGTERM


@pytest.mark.parametrize("child_is_dead", [False, True])
async def test_only_a_signal_to_the_group_reaches_a_grandchild(child_is_dead):
    script = "sleep 600 & echo $!; exec sleep 600"
    async with open_child(["sh", "-c", script], stdout=PIPE) as child:
        [grandchild] = await read_pids(child.stdout, 1)
        if child_is_dead:
            child.kill()
            await child.wait()
        assert alive(grandchild)
        child.send_signal(signal.SIGUSR1, group=True)
        await eventually(lambda: not alive(grandchild))


CHATTY = python("""
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up")
sys.stdout.write("x" * 3_000_000)
signal.sigwait([signal.SIGTERM])
print("saved")
""")


async def test_a_child_that_is_blocked_on_a_pipe_that_nobody_reads_can_still_save(monkeypatch):
    monkeypatch.setattr(output, "READER_PATIENCE_SECONDS", 0.01)
    async with open_child(CHATTY, stdout=PIPE, grace=PATIENCE) as child:
        await read_line(child.stdout)
    assert child.returncode == 0
    kept = await read_all(child.stdout)
    assert kept.endswith(b"xsaved\n")
    assert len(kept) < 1.2 * output.KEPT_BYTES


async def test_a_slow_reader_outside_the_block_loses_nothing():
    received = bytearray()

    async def read(stream):
        async for data in stream:
            received.extend(data)
            await trio.sleep(0.001)

    async with trio.open_nursery() as nursery, open_child(CHATTY, stdout=PIPE) as child:
        await read_line(child.stdout)
        nursery.start_soon(read, child.stdout)
    assert received == b"x" * 3_000_000 + b"saved\n"


async def test_closing_the_output_breaks_the_childs_pipe():
    async with open_child(["yes"], stdout=PIPE) as child:
        await child.stdout.aclose()
        assert await child.wait() == -signal.SIGPIPE
        with pytest.raises(trio.ClosedResourceError):
            await child.stdout.receive_some()


async def test_a_killed_guardian_takes_its_tree_with_it_and_no_other():
    async with (
        plain_process(IDLE) as bystander,
        open_child(IDLE) as sibling,
        open_child(SCATTERED, stdout=PIPE) as child,
    ):
        pids = await read_pids(child.stdout, 4)
        kill(parent(child.pid))
        with trio.fail_after(PATIENCE):
            assert await child.wait() == -signal.SIGKILL
        assert child.lost_guardian
        assert not any(map(alive, pids))
        assert alive(bystander.pid) and alive(sibling.pid)


@pytest.mark.parametrize("has_pidfd", [True, False])
async def test_a_process_that_merely_has_a_remembered_pid_is_not_signalled(monkeypatch, has_pidfd):
    if not has_pidfd:
        monkeypatch.setattr(procfs.os, "pidfd_open", lambda *_: os.open("/no/such/file", 0))
    async with plain_process(IDLE) as stranger:
        earlier_holder = procfs.Process(stranger.pid)
        earlier_holder.started -= 1
        earlier_holder.send_signal(signal.SIGKILL)
        procfs.Process(stranger.pid).send_signal(signal.SIGTERM)
        assert await stranger.wait() == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize("kill_guardian", [False, True])
async def test_a_process_that_cannot_die_is_named_and_the_rest_are_killed(
    monkeypatch, kill_guardian
):
    monkeypatch.setattr(rules, "STUCK_SECONDS", 0.15)
    with ExitStack() as holding, pytest.raises(ChildStuck) as caught:
        async with open_child(SCATTERED, stdout=PIPE, grace=0) as child:
            pids = await read_pids(child.stdout, 4)
            guardian = parent(child.pid)
            [held] = [pid for pid in pids if parent(pid) == child.pid]
            holding.enter_context(held_at_exit(held))
            if kill_guardian:
                kill(guardian)
            else:
                child._tree.kill()
            # So that a busy machine cannot make the others look stuck too.
            await eventually(lambda: list(filter(alive, pids)) == [held])
    assert caught.value.pids == (held,)
    assert f"pid {held} outlived SIGKILL" in str(caught.value)
    await child._tree.wait_gone()
    assert not alive(held) and not alive(guardian)


class TestOutsideLinux:
    """With no subreaper, parent-death signal or /proc, the tree is the process group."""

    @pytest.fixture(autouse=True)
    def not_linux(self, monkeypatch):
        monkeypatch.setattr(tree, "LINUX", False)

    async def test_the_group_is_asked_after_the_child(self, prompt_init):
        member = "trap 'echo member asked; exit' TERM; echo up; while :; do sleep 0.01; done"
        script = "trap 'sleep 0.1; echo saved; exit' TERM; sh -c \"$1\" 2>/dev/null & wait"
        async with open_child(["sh", "-c", script, "sh", member], stdout=PIPE) as child:
            await read_line(child.stdout)
        assert await read_all(child.stdout) == b"saved\nmember asked\n"

    @pytest.mark.parametrize("kill_guardian", [False, True])
    async def test_the_group_is_killed_and_those_who_left_it_are_not(
        self, prompt_init, kill_guardian
    ):
        async with open_child(SCATTERED, stdout=PIPE, grace=0) as child:
            pids = await read_pids(child.stdout, 4)
            escaped = [pid for pid in pids if os.getpgid(pid) != child.pid]
            if kill_guardian:
                kill(parent(child.pid))
                assert await child.wait() == -signal.SIGKILL
        survivors = list(filter(alive, pids))
        for pid in survivors:
            kill(pid)
        assert survivors == escaped
        assert len(escaped) == 2


DEAF = ["sh", "-c", "trap '' TERM USR1; echo; exec sleep 600"]


async def test_a_kill_is_not_lost_behind_a_burst_of_signals():
    async with open_child(DEAF, stdout=PIPE) as child:
        await read_line(child.stdout)
        for _ in range(5000):
            child.send_signal(signal.SIGUSR1)
        child.kill()
        with trio.fail_after(PATIENCE):
            assert await child.wait() == -signal.SIGKILL


async def test_a_blocked_loop_does_not_make_a_dead_child_look_stuck(monkeypatch, nursery):
    async def block_once_it_is_killed():
        while child._give_up_at == math.inf:
            await trio.lowlevel.checkpoint()
        while alive(child.pid):
            pass
        time.sleep(0.1)  # noqa: ASYNC251

    monkeypatch.setattr(rules, "STUCK_SECONDS", 0.05)
    async with open_child(DEAF, stdout=PIPE, grace=0) as child:
        await read_line(child.stdout)
        nursery.start_soon(block_once_it_is_killed)
    await child.wait()
    await child.stop()


def test_a_block_in_an_abandoned_generator_ends_with_the_run():
    async def children():
        async with open_child(IDLE) as child:
            yield child

    async def main():
        kept.append(children())
        return await anext(kept[0])

    kept = []
    assert not alive(trio.run(main).pid)
