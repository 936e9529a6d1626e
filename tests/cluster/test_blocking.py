"""`trio_replica.blocking` around a real collective library, and the manual's loops for it."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.cluster.lines import block_with
from tests.docs import pages

pytestmark = pytest.mark.cluster

PROGRAM = Path(__file__).with_name("gloo_in_a_block.py")
PAGE = pages.ROOT / "docs/library/outside-trio.md"
PATIENCE = 180  # Several processes import PyTorch at once.


async def test_a_loop_stuck_in_all_reduce_ends_with_the_true_cause(lab):
    env = {"TRIO_REPLICA_ADDR": lab.addr, "TRIO_REPLICA_NNODES": "3", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, PROGRAM, lab.reserve_port()]
    *survivors, frozen = [
        await lab.spawn(command, env=env | {"TRIO_REPLICA_RANK": str(rank)}) for rank in range(3)
    ]
    assert [await node.exit_code(patience=300) for node in survivors] == [1, 1]
    for node in survivors:
        assert node.out.splitlines()[-1] == "step 2: 6"
    # The first to exit breaks gloo's ring, which may wake the other with an error of gloo's.
    stuck = [node for node in survivors if "(exit_after)" in node.err]
    assert stuck
    for node in stuck:
        assert "in all_reduce" in node.err
    for node in survivors:
        assert f"pid {frozen.pid}) went silent" in node.err


async def start_loop(lab, code, *faults, rank="auto"):
    """Start one of three processes that run `code`. `gloo_for_the_manual.py` explains `faults`."""
    env = {"TRIO_REPLICA_ADDR": lab.addr, "TRIO_REPLICA_NNODES": "3", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-u", PROGRAM.with_name("gloo_for_the_manual.py"), code, *faults]
    return await lab.spawn(command, env=env | {"TRIO_REPLICA_RANK": str(rank)})


def restart_loop(gloo_seconds=600):
    """By default gloo's timeout outlasts the test, so that it cannot be what frees a rank."""
    code = block_with(PAGE, "previous=")
    code, changes = re.subn(r"seconds=60\b", f"seconds={gloo_seconds}", code)
    assert changes == 1
    return code


async def holder_of(rank, nodes):
    ranks = [await node.says(r"attempt 0 as rank (\d)", patience=PATIENCE) for node in nodes]
    return nodes[ranks.index(str(rank))]


async def check_that_all_finish(nodes, attempt):
    assert [await node.exit_code(PATIENCE) for node in nodes] == [0, 0, 0]
    results = [re.search(r"trained in (.*)", node.out)[1] for node in nodes]
    assert results == [f"attempt {attempt}, to a weight of -10"] * 3
    for node in nodes:
        assert len(set(re.findall(r"as rank (\d)", node.out))) == 1


async def test_the_loop_restarts_after_a_rank_raises(lab):
    nodes = [await start_loop(lab, restart_loop(), "0:1:raise", "0:2:dawdle") for _ in range(3)]
    await check_that_all_finish(nodes, attempt=1)
    errors = {re.search(r"restarting after (\w+)", node.out)[1] for node in nodes}
    assert errors == {"ValueError", "RuntimeError", "RankLost"}
    for node in nodes:
        assert re.search(r"\): rank 1 .*ValueError: a bad batch", node.out)


@pytest.mark.parametrize(
    ("rank", "fault", "gloo_seconds"),
    [(2, "die", 600), (0, "die", 600), (1, "freeze", 20), (2, "die-in-init", 20)],
)
async def test_the_loop_takes_in_a_replacement(lab, rank, fault, gloo_seconds):
    code = restart_loop(gloo_seconds)
    nodes = [await start_loop(lab, code, f"0:{rank}:{fault}") for _ in range(3)]
    nodes.remove(await holder_of(rank, nodes))
    await nodes[0].says(rf"\): rank {rank} \(.*?\) (disconnected|went silent)", patience=PATIENCE)
    nodes.append(await start_loop(lab, code))
    await check_that_all_finish(nodes, attempt=1)


async def test_the_ranks_give_up_together(lab):
    faults = [f"{attempt}:{attempt % 3}:raise" for attempt in range(4)]
    nodes = [await start_loop(lab, restart_loop(), *faults) for _ in range(3)]
    for node in nodes:
        assert await node.exit_code(PATIENCE) != 0
        assert re.findall(r"attempt (\d) as", node.out) == ["0", "1", "2", "3"]


async def test_the_training_loop_stops_every_rank_at_one_step(lab):
    code = f"join_at_port({lab.reserve_port()})\n{block_with(PAGE, 'train_one_step()')}"
    nodes = [await start_loop(lab, code, rank=rank) for rank in range(3)]
    await nodes[2].says("training", patience=PATIENCE)
    nodes[2].signal(signal.SIGTERM)
    assert [await node.exit_code(PATIENCE) for node in nodes] == [0, 0, 0]
    (output,) = {node.out for node in nodes}
    assert re.search(r"stopping at step \d+: preempted\nsaved\n$", output)
