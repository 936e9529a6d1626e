"""Re-forming after a failure."""

import os
import re
import signal

import pytest

from tests.commands.launcher.harness import IDLE, alive, eventually, exit_codes, shell

SAYS_ATTEMPT = 'echo "attempt $TORCHELASTIC_RESTART_COUNT $TRIO_REPLICA_NAME"'
COUNTS = ["sh", "-c", f"{SAYS_ATTEMPT}; echo up $$; exec sleep 600"]


@pytest.mark.slow
async def test_replaced_nodes_catch_up_with_the_count_and_the_budget(lab):
    options = ["--max-restarts=2", *COUNTS]
    nodes = await lab.nodes(3, *options)
    for attempt, rank in (0, 2), (1, 0):
        for node in nodes:
            await node.says(f"attempt {attempt} ")
        nodes[rank].signal(signal.SIGKILL)
        await nodes[rank].exit_code()
        nodes[rank] = await lab.node(rank, 3, *options)

    assert len({await node.says(r"attempt 2 (run-\w+)\n") for node in nodes}) == 1
    os.kill(await nodes[0].child(), signal.SIGKILL)
    assert await exit_codes(nodes) == [137] * 3
    assert all("all of --max-restarts 2 are spent" in node.err for node in nodes)


async def test_the_next_attempt_waits_for_a_lingering_child_and_shares_nothing_with_it(lab):
    options = ["--max-restarts=1", "--grace=600"]
    leader = await lab.node(0, 2, *options, *COUNTS)
    worker = await lab.node(1, 2, *options, *shell(f"{SAYS_ATTEMPT}; trap 'echo lingering' TERM"))
    lingerer = await worker.child()
    os.kill(await leader.child(), signal.SIGKILL)

    await worker.says("lingering")
    await leader.says(r"(?s)restart 1 of 1.*missing node 1")
    assert "attempt 1" not in leader.out
    assert alive(lingerer)
    os.killpg(lingerer, signal.SIGKILL)
    old, new = [await leader.says(rf"attempt {n} (run-\w+)\n") for n in (0, 1)]
    assert old != new == await worker.says(r"attempt 1 (run-\w+)\n")


async def test_a_restart_can_succeed(lab):
    flaky = "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ]"
    node = await lab.run("--local", "--nnodes=2", "--max-restarts=5", "sh", "-c", flaky)
    assert await node.exit_code() == 0
    assert "restart 1 of 5" in node.err
    assert "restart 2" not in node.err


async def test_a_stable_run_restores_the_budget(lab):
    node = await lab.run("--serve", "--max-restarts=1", "--stable-after=1e-9", *COUNTS)
    for attempt in range(3):
        await node.says("every node is ready", attempt + 1)
        os.kill(await node.child(attempt + 1), signal.SIGKILL)
    await node.says("attempt 3 ")


async def test_failing_to_assemble_is_final(lab):
    node = await lab.node(0, 3, "--timeout=0.05", "--max-restarts=5", "true")
    assert await node.exit_code() == 1
    assert "only 0 of 2 workers joined" in node.err.splitlines()[-1]
    assert "restart 1" not in node.err


async def test_restarts_leak_no_descriptor(lab):
    node = await lab.run("--serve", "--max-restarts=9", "--stable-after=1e-9", "--tee=3", *COUNTS)
    counts = set()
    for attempt in range(1, 4):
        await node.says("every node is ready", attempt)
        child = await node.child(attempt)
        counts.add(len(os.listdir(f"/proc/{node.pid}/fd")))
        os.kill(child, signal.SIGKILL)
    assert len(counts) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "command", "code"), [([], "no-such-engine", 127), (["--serve"], "/dev/null", 126)]
)
async def test_a_command_that_cannot_start_is_final_on_every_node(lab, mode, command, code):
    options = ["--max-restarts=3", *mode]
    nodes = [await lab.node(0, 2, *options, *IDLE), await lab.node(1, 2, *options, command)]
    assert await exit_codes(nodes) == [code, code]
    for node in nodes:
        assert "a restart cannot cure that" in node.last_words()
        assert "restart 1 of" not in node.err and "draining" not in node.err


async def signal_in_the_grace(node, lingerer):
    """Send SIGTERM while the launcher waits for `lingerer`, and then let that one go."""
    await node.says("lingering")
    node.signal(signal.SIGTERM)
    for _ in range(2):  # The launcher has had the signal by the time it has answered these.
        assert await node.get("/readyz") == (503, "stopping\n")
    os.killpg(lingerer, signal.SIGKILL)


LINGERS = shell(f"{SAYS_ATTEMPT}; trap 'echo lingering' TERM")
SLOW_TO_STOP = ["--grace=600", "--health-addr=127.0.0.1:0"]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "code"), [(["--serve"], 0), ([], 143)])
async def test_a_signal_in_the_grace_before_a_restart_ends_only_that_launcher(lab, mode, code):
    options = ["--max-restarts=2", *SLOW_TO_STOP, *mode]
    leader, worker = (
        await lab.node(0, 2, *options, *COUNTS),
        await lab.node(1, 2, *options, *LINGERS),
    )
    lingerer = await worker.child()
    os.kill(await leader.child(), signal.SIGKILL)
    await signal_in_the_grace(worker, lingerer)
    assert await worker.exit_code() == code
    assert "restart 1" not in worker.err

    replacement = await lab.node(1, 2, *options, *COUNTS)
    # Nobody has heard that the worker left, so for all they know it is still in its grace.
    await replacement.says("the children of the earlier node 1 may still be running")

    async def both_have_counted_one_restart():
        statuses = [await node.status() for node in (leader, replacement)]
        return [(each["attempt"], each["restarts_left"]) for each in statuses] == [(1, 1)] * 2

    await eventually(both_have_counted_one_restart)
    assert (await leader.status())["last_failure"]["exit_code"] == 137


@pytest.mark.slow
@pytest.mark.parametrize(("restarts", "code"), [(0, 137), (1, 0)])
async def test_such_a_signal_hides_a_failure_only_if_a_restart_was_due(lab, restarts, code):
    options = ["--local", "--nnodes=2", "--serve", f"--max-restarts={restarts}", *SLOW_TO_STOP]
    node = await lab.run(*options, *LINGERS)
    victim, lingerer = [int(await node.says(rf"\[{rank}\] up (\d+)\n")) for rank in (1, 0)]
    os.killpg(victim, signal.SIGKILL)
    await signal_in_the_grace(node, lingerer)
    assert await node.exit_code() == code


@pytest.mark.slow
async def test_an_attempt_that_was_never_ready_is_not_stable(lab):
    probe = f"--probe=http://127.0.0.1:{lab.reserve_port()}/"
    options = ["--serve", "--max-restarts=1", "--stable-after=1e-9", probe]
    node = await lab.run(*options, "sh", "-c", "sleep 0.1; exit 3")
    assert await node.exit_code() == 3
    assert "all of --max-restarts 1 are spent" in node.err


@pytest.mark.slow
async def test_a_leader_on_port_zero_keeps_its_port(lab):
    options = ["--nnodes=2", "--max-restarts=1", "sh", "-c", "[ $TORCHELASTIC_RESTART_COUNT = 1 ]"]
    leader = await lab.run("--addr=127.0.0.1:0", "--rank=0", *options)
    addr = await leader.says(r"to join at (\S+)\n")
    worker = await lab.run(f"--addr={addr}", "--rank=1", *options)
    assert await exit_codes([leader, worker]) == [0, 0]


async def test_a_restart_logs_its_cause_and_its_end_but_no_arrival_twice(lab):
    leader, worker = await lab.nodes(2, "--max-restarts=2", *COUNTS)
    await leader.child()
    os.kill(await worker.child(), signal.SIGKILL)
    for node in leader, worker:
        await node.child(2)
        since = node.err[node.err.index("first failure: node 1") :]
        await node.says(r"re-formed: replica \w+, attempt 1")
        assert not re.search("joined as|worker joined|joining|waiting for workers", since)

    await worker.kill()
    replacement = await lab.node(1, 2, "--max-restarts=2", *COUNTS)
    await leader.says(rf"a worker joined: node 1 \(.*, pid {replacement.pid}\)")
