"""`trio_replica.blocking` around a real collective library."""

import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

PROGRAM = Path(__file__).with_name("gloo_in_a_block.py")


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
