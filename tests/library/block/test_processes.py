"""One rank is a real process that meets a real fate. Its two peers run here, and watch."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from tests.library.helpers.loopback import PATIENCE, assert_port_is_free, join
from trio_replica import RankLost

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

either_role = pytest.mark.parametrize("rank", [0, 2], ids=["leader", "worker"])

PROGRAM = Path(__file__).with_name("rank_program.py")


@contextlib.asynccontextmanager
async def process(*arguments):
    command = [sys.executable, PROGRAM, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    child = await trio.lowlevel.open_process(command, **pipes)
    async with child.stdin, child.stdout, child.stderr:
        try:
            yield child
        finally:
            child.kill()
            with trio.CancelScope(shield=True):
                await child.wait()


async def ready(child):
    assert await child.stdout.receive_some(6) == b"ready\n"


async def read_all(stream):
    return b"".join([data async for data in stream]).decode()


async def watch(port, child, rank, fate=None, **settings):
    """Be the other two ranks, deal the child its fate, and return the loss that both report."""
    losses = []

    async def survivor(number):
        with pytest.raises(RankLost) as caught:
            async with join(port, number, 3, **settings):
                await trio.sleep_forever()
        losses.append(caught.value)

    with trio.fail_after(PATIENCE / 2):
        async with trio.open_nursery() as nursery:
            for number in {0, 1, 2} - {rank}:
                nursery.start_soon(survivor, number)
            if fate is not None:
                await ready(child)
                child.send_signal(fate)
    assert {(lost.rank, lost.pid, lost.reason) for lost in losses} == {
        (rank, child.pid, losses[0].reason)
    }
    return losses[0]


@either_role
async def test_sigkill(port, rank):
    async with process(port, rank, 3, "idle") as child:
        assert (await watch(port, child, rank, signal.SIGKILL)).reason == "disconnected"


@either_role
async def test_a_forked_child_keeps_no_connection_of_a_dead_rank_open(port, rank):
    async with process(port, rank, 3, "fork") as child:
        assert (await watch(port, child, rank, signal.SIGKILL)).reason == "disconnected"
        await child.wait()
        assert_port_is_free(port)
        await child.stdin.send_all(b"\n")  # This would fail if the fork were not still there.


@either_role
async def test_a_stalled_rank_is_lost_and_blames_nobody_else(port, rank):
    async with process(port, rank, 3, "stall", 0.3) as child:
        lost = await watch(port, child, rank, silence_timeout=0.4)
        assert lost.reason == "silent"
        assert "allow_silence()" in str(lost)
        await child.stdin.send_all(b"\n")
        said = await read_all(child.stdout)
    assert said.startswith(f"rank {rank} (")
    assert "went silent" in said


@either_role
async def test_sigstop(port, rank):
    async with process(port, rank, 3, "idle") as child:
        lost = await watch(port, child, rank, signal.SIGSTOP, silence_timeout=0.4)
    assert lost.reason == "silent"


@either_role
async def test_a_stalled_rank_survives_inside_allow_silence(mock_clock, port, rank):
    async def peer(number, entered):
        async with join(port, number, 3, silence_timeout=10) as replica:
            entered.set()
            await replica.finish()

    entries = {number: trio.Event() for number in {0, 1, 2} - {rank}}
    mock_clock.rate = 1
    async with process(port, rank, 3, "excused_stall") as child:
        async with trio.open_nursery() as nursery:
            for number, entered in entries.items():
                nursery.start_soon(peer, number, entered)
            await ready(child)
            for entered in entries.values():
                await entered.wait()
            for _ in range(60):
                await trio.testing.wait_all_tasks_blocked()
                mock_clock.jump(1)
            await child.stdin.send_all(b"\n")
        assert (await read_all(child.stdout), await child.wait()) == ("", 0)


@pytest.mark.parametrize(("rank", "body"), [(0, "idle"), (2, "spin")])
async def test_ctrl_c_keeps_its_exit_code_and_is_reported(port, rank, body):
    async with process(port, rank, 3, body) as child:
        lost = await watch(port, child, rank, signal.SIGINT)
        complaints = await read_all(child.stderr)
        assert await child.wait() == -signal.SIGINT
    assert (lost.reason, lost.detail) == ("raised", "KeyboardInterrupt")
    assert complaints.endswith("\nKeyboardInterrupt\n")
    assert "Group" not in complaints


async def test_sys_exit_keeps_its_exit_code_and_is_reported(port):
    async with process(port, 2, 3, "exit_3") as child:
        lost = await watch(port, child, 2)
        assert (await read_all(child.stderr), await child.wait()) == ("", 3)
    assert (lost.reason, lost.detail) == ("raised", "SystemExit: 3")
