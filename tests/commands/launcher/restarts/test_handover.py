"""Who must be waited for before children start again. `tests/cluster` has the real cut links."""

import os
import re
import signal

import pytest
import trio

from tests.commands.launcher.harness import IDLE, alive, exit_codes, shell

pytestmark = pytest.mark.slow

# If a test wrongly waited this out, it would run out of patience.
LONG = ["--max-restarts=2", "--grace=600"]
SAVES_ONLY_AS_RANK_1 = "[ $RANK = 1 ] && trap 'echo saving' TERM"
WAITING = r"waiting (\d+) s, since the children of the earlier (nodes? [\d, -]+) may"


async def running(lab, nnodes, *args):
    nodes = await lab.nodes(nnodes, *args)
    for node in nodes:
        await node.child()
    return nodes


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_silent_node_that_comes_back_itself_is_not_waited_for(lab, rank):
    nodes = await running(lab, 2, *LONG, "--silence-timeout=1", *IDLE)
    nodes[rank].signal(signal.SIGSTOP)
    await nodes[1 - rank].says("restart 1 of 2")
    nodes[rank].signal(signal.SIGCONT)
    for node in nodes:
        await node.child(2)
        assert not re.search(WAITING, node.err)


async def test_the_wait_follows_the_slowest_node_and_outlasts_another_failure(lab):
    leader = await lab.node(0, 2, "--max-restarts=2", "--silence-timeout=1", "--grace=0", *IDLE)
    worker = await lab.node(1, 2, *LONG, *IDLE)
    for node in leader, worker:
        await node.child()
    worker.signal(signal.SIGSTOP)
    await leader.says("restart 1 of 2")
    for _ in range(2):
        replacement = await lab.node(1, 2, "--max-restarts=2", "--grace=0", *IDLE)
        seconds, who = await replacement.says(WAITING)
        assert 500 < int(seconds) <= 611 and who == "node 1"
        await replacement.kill()
        assert replacement.out == ""
    assert leader.out.count("up") == 1


@pytest.mark.parametrize(("flags", "exit_code"), [([], 143), (["--serve"], 0)])
async def test_a_signal_ends_the_wait_and_starts_nothing(lab, flags, exit_code):
    line = [*LONG, *flags, "--silence-timeout=1", *IDLE]
    leader, worker = await running(lab, 2, *line)
    worker.signal(signal.SIGSTOP)
    await leader.says("restart 1 of 2")
    replacement = await lab.node(1, 2, *line)
    await replacement.says(WAITING)
    replacement.signal(signal.SIGTERM)
    assert await exit_codes([leader, replacement]) == [exit_code] * 2
    assert (leader.out.count("up"), replacement.out) == (1, "")


async def test_the_wait_is_no_hang(lab):
    line = ["--max-restarts=1", "--silence-timeout=1", "--grace=3", "--hang-timeout=600"]
    line += ["--startup-timeout=3", *IDLE]
    leader, worker = await running(lab, 2, *line)
    worker.signal(signal.SIGSTOP)
    await leader.says("restart 1 of 1")
    replacement = await lab.node(1, 2, *line)
    await replacement.says(WAITING)
    await replacement.child()


async def test_a_save_is_waited_for_when_another_loss_ends_the_attempt(lab):
    line = ["--replace-preempted", "--grace=3", "--silence-timeout=2"]
    leader, saver, lost = await running(lab, 3, *line, *shell(SAVES_ONLY_AS_RANK_1))
    old_child = await saver.child()
    saver.signal(signal.SIGTERM)
    await saver.says("saving")
    await lost.kill()
    new = [await lab.node(rank, 3, *line, *IDLE) for rank in (1, 2)]
    await leader.says(WAITING)
    for node in new:
        await node.child()
        assert not alive(old_child)


async def test_a_preempted_servers_child_has_gone_before_its_replacement_starts(lab):
    line = ["--serve", "--replace-preempted", "--grace=600"]
    command = shell(f"{SAVES_ONLY_AS_RANK_1}; trap 'exit 3' USR1")
    leader, worker = await running(lab, 2, *line, *command)
    worker.signal(signal.SIGTERM)
    await worker.says("saving")
    await trio.sleep(0.3)  # Time for the leader to end the attempt, which it may not do.
    assert "re-forming" not in leader.err
    os.kill(await worker.child(), signal.SIGUSR1)
    assert await worker.exit_code() == 0
    await (await lab.node(1, 2, *line, *command)).child()


async def test_a_node_that_hears_the_verdict_with_the_assembly_is_accounted_for(lab):
    leader, slow = [await lab.node(rank, 3, *LONG, *IDLE) for rank in range(2)]
    await leader.says("a worker joined")
    slow.signal(signal.SIGSTOP)
    lost = await lab.node(2, 3, *LONG, *IDLE)
    await lost.says("every worker joined")
    await trio.sleep(0.3)  # A launcher that is killed with bytes unread resets its connection.
    await lost.kill()
    await leader.says("restart 1 of 2")
    slow.signal(signal.SIGCONT)
    await lab.node(2, 3, *LONG, *IDLE)
    await slow.child()


async def test_a_spare_remembers_an_assembly_of_which_nobody_else_is_left(lab):
    line = ["--max-restarts=2", "--silence-timeout=1", "--timeout=4", *IDLE]
    leader = await lab.node(0, 2, "--grace=600", *line)
    worker = await lab.node(1, 2, "--grace=600", *line)
    await worker.child()
    spare = await lab.node("auto", 2, "--grace=600", *line)
    await spare.says("standing by")
    worker.signal(signal.SIGSTOP)
    await leader.kill()
    await lab.node(0, 2, "--grace=0", *line)  # It keeps the worker's seat for 2 s.
    assert (await spare.says(WAITING))[1] == "nodes 0-1"


async def test_the_check_before_an_attempt_waits_too(lab):
    line = [*LONG, "--silence-timeout=1", "--before-attempt=echo checked", *IDLE]
    leader, worker = await running(lab, 2, *line)
    worker.signal(signal.SIGSTOP)
    await leader.says("restart 1 of 2")
    replacement = await lab.node(1, 2, *line)
    await replacement.says(WAITING)
    await trio.sleep(0.5)  # Time for the check to run, which it may not do.
    assert "checked" in worker.out + worker.err
    assert "checked" not in replacement.out + replacement.err
