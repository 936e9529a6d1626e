"""Re-forming after a failure."""

import os
import signal

from tests.launcher.harness import alive, exit_codes, shell

SAYS_ATTEMPT = 'echo "attempt $TORCHELASTIC_RESTART_COUNT $TRIO_REPLICA_NAME"'
COUNTS = ["sh", "-c", f"{SAYS_ATTEMPT}; echo up $$; exec sleep 600"]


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
    await leader.says("waiting for workers", 2)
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
        await node.says("every rank is ready", attempt + 1)
        os.kill(await node.child(attempt + 1), signal.SIGKILL)
    await node.says("attempt 3 ")


async def test_failing_to_assemble_is_final(lab):
    node = await lab.node(0, 3, "--timeout=0.05", "--max-restarts=5", "true")
    assert await node.exit_code() == 1
    assert "only 0 of 2 workers joined" in node.err.splitlines()[-1]
    assert node.err.count("waiting for workers") == 1


async def test_restarts_leak_no_descriptor(lab):
    node = await lab.run("--serve", "--max-restarts=9", "--stable-after=1e-9", "--tee=3", *COUNTS)
    counts = set()
    for attempt in range(1, 4):
        await node.says("every rank is ready", attempt)
        child = await node.child(attempt)
        counts.add(len(os.listdir(f"/proc/{node.pid}/fd")))
        os.kill(child, signal.SIGKILL)
    assert len(counts) == 1
