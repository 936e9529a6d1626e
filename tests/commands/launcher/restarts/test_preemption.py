"""`--replace-preempted`: SIGTERM takes one node away, and the job goes on."""

import os
import re
import signal
from functools import partial

import pytest
import trio

from tests.commands.launcher.harness import IDLE, alive, eventually, exit_codes, python, shell

pytestmark = pytest.mark.slow

FLAG = "--replace-preempted"
HEALTH = "--health-addr=127.0.0.1:0"
# The test ends these: with SIGUSR1 for exit code 0, and with SIGUSR2 for 3.
_CHILD = """
import os, signal, sys
heeded = [signal.SIGUSR1, signal.SIGUSR2, *{saves_on}]
signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
print("RANK", os.environ["RANK"], "is up", os.getpid())
while (number := signal.sigwait(heeded)) == signal.SIGTERM:
    print("saving")
sys.exit(0 if number == signal.SIGUSR1 else 3)
"""
SAVES = python(_CHILD.format(saves_on="[signal.SIGTERM]"))
WORKS = python(_CHILD.format(saves_on="[]"))


async def in_state(node, state):
    async def is_there():
        return (await node.status())["state"] == state

    await eventually(is_there)


async def child_has_exited(node):
    return (await node.status())["children"][0]["returncode"] is not None


async def test_the_others_run_on_during_the_save_and_re_form_with_a_spare(lab):
    leader = await lab.node("auto", 2, "--name=job", FLAG, HEALTH, *WORKS)
    await leader.says("waiting for workers")
    worker = await lab.node("auto", 2, "--name=job", FLAG, *SAVES)
    first, saver = await leader.child(), await worker.child()
    spare = await lab.node("auto", 2, "--name=job", FLAG, *WORKS)
    await spare.says("standing by")

    worker.signal(signal.SIGTERM)
    await worker.says("saving")
    worker.signal(signal.SIGTERM)  # Supervisors repeat themselves.
    await in_state(leader, "running")
    assert alive(first)
    # Both children stop after a save that they made together. That does not finish the job.
    os.kill(first, signal.SIGUSR1)
    await in_state(leader, "done")
    os.kill(saver, signal.SIGUSR1)
    assert await worker.exit_code() == 143
    assert worker.out.count("saving") == 1
    assert worker.err.endswith("node 1 was preempted, and has left the job\n")

    children = [await leader.child(2), await spare.child()]
    assert "RANK 1" in spare.out
    _, metrics = await leader.get("/metrics")
    assert "preemptions_total 1" in metrics and re.findall(r"failures_total{.* (.*)", metrics) == [
        "0.0"
    ]
    for child in children:
        os.kill(child, signal.SIGUSR1)
    assert await exit_codes([leader, spare]) == [0, 0]
    assert "re-forming to replace the preempted node 1" in leader.err
    assert "error" not in leader.err and "never be used" not in leader.err


@pytest.mark.parametrize("last", [0, 2])
async def test_neither_a_survivors_failure_nor_a_quicker_save_cuts_a_save_short(lab, last):
    options = [FLAG, "--max-restarts=1", "--grace=600", HEALTH]  # No grace is waited out.
    nodes = [await lab.node(rank, 3, *options, *(SAVES, WORKS, SAVES)[rank]) for rank in range(3)]
    children = [await node.child() for node in nodes]
    for rank in 0, 2:
        nodes[rank].signal(signal.SIGTERM)
        await nodes[rank].says("saving")
    for rank, number in (1, signal.SIGUSR2), (2 - last, signal.SIGUSR1):
        os.kill(children[rank], number)
        await eventually(partial(child_has_exited, nodes[rank]))
    await trio.sleep(0.3)  # Time for either of them to end the attempt, which neither may do.
    assert "stopping:" not in nodes[1].err

    os.kill(children[last], signal.SIGUSR1)
    await nodes[1].says(f"stopping: node {last} on .*: it was preempted")
    await nodes[1].says("RANK 1, .* exited with code 3")
    await nodes[1].says("preempted nodes 0, 2; .* must start at the leader's address")
    for rank in 0, 2:
        assert await nodes[rank].exit_code() == 143
        nodes[rank] = await lab.node(rank, 3, *options, *WORKS)
    await nodes[1].child(2)
    for node in nodes:
        await in_state(node, "running")
        status = await node.status()
        assert (status["attempt"], status["restarts_left"]) == (1, 1)


async def test_a_failure_with_nobody_saving_is_not_held_back(lab):
    nodes = await lab.nodes(2, FLAG, "--grace=600", *WORKS)
    os.kill(await nodes[1].child(), signal.SIGUSR2)
    assert await exit_codes(nodes) == [3, 3]


async def test_when_every_node_is_signalled_none_waits_for_a_replacement(lab):
    """Each signal comes at another moment: in the attempt, in its cleanup, and in assembly."""
    options = [FLAG, "--timeout=inf"]
    nodes = [await lab.node(rank, 3, *options, *(IDLE, SAVES, IDLE)[rank]) for rank in range(3)]
    children = [await node.child() for node in nodes]
    nodes[2].signal(signal.SIGTERM)
    await nodes[1].says("saving")
    nodes[1].signal(signal.SIGTERM)
    await nodes[0].says(r"(?s)re-forming.*missing node")
    nodes[0].signal(signal.SIGTERM)
    os.kill(children[1], signal.SIGUSR1)
    assert await exit_codes(nodes) == [143, 143, 143]


async def test_a_save_that_outlasts_the_grace_is_killed(lab):
    job = await lab.run("--local", "--nnodes=2", FLAG, "--grace=0.2", *SAVES)
    await job.child(2)
    job.signal(signal.SIGTERM)
    assert await job.exit_code() == 143
    assert job.err.count("processes remain after --grace 0.2") == 2


async def test_a_node_whose_work_is_done_lets_the_job_finish(lab):
    leader, worker = await lab.nodes(2, FLAG, HEALTH, *WORKS)
    os.kill(await worker.child(), signal.SIGUSR1)
    await in_state(worker, "done")
    worker.signal(signal.SIGTERM)
    await worker.says("got SIGTERM")
    os.kill(await leader.child(), signal.SIGUSR1)
    assert await exit_codes([leader, worker]) == [0, 0]


async def test_a_warning_rules_out_no_replacement_but_ctrl_c_does(lab):
    warned = shell("trap 'echo warned' USR1")
    leader, worker = await lab.nodes(2, FLAG, *warned)
    await worker.child()
    worker.signal(signal.SIGUSR1)
    await worker.says("warned")
    worker.signal(signal.SIGTERM)
    assert await worker.exit_code() == 143
    replacement = await lab.node(1, 2, FLAG, *warned)
    await replacement.child()
    replacement.signal(signal.SIGINT)
    assert await exit_codes([leader, replacement]) == [130, 130]


async def test_a_server_drains_for_a_preempted_worker_and_then_re_forms(lab):
    leader = await lab.node(0, 2, FLAG, "--serve", "--grace=600", HEALTH, *SAVES)
    worker = await lab.node(1, 2, FLAG, "--serve", *IDLE)
    engine, shard = await leader.child(), await worker.child()
    worker.signal(signal.SIGTERM)
    await leader.says("saving")
    assert await leader.get("/readyz") == (503, "draining\n")
    assert alive(shard)
    os.kill(engine, signal.SIGUSR1)
    assert await worker.exit_code() == 0
    await leader.says("stopping: node 1 on .*: it was preempted, and the replica has drained")

    replacement = await lab.node(1, 2, FLAG, "--serve", *IDLE)
    engine, shard = await leader.child(2), await replacement.child()
    for node in replacement, leader:  # The whole deployment is deleted.
        node.signal(signal.SIGTERM)
    await leader.says("saving", 2)
    await leader.says("node 0 got SIGTERM")
    assert alive(shard)
    os.kill(engine, signal.SIGUSR1)
    assert await exit_codes([leader, replacement]) == [0, 0]


async def test_nodes_that_disagree_on_the_flag_do_not_meet(lab):
    await lab.node(0, 2, FLAG, *IDLE)
    worker = await lab.node(1, 2, *IDLE)
    assert await worker.exit_code() == 1
    assert (
        "'--replace-preempted' is true on the leader but unset on the worker for seat 1"
        in worker.err
    )
