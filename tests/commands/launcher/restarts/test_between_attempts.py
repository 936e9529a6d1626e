"""Real launchers, from one attempt's failure to the next assembly."""

import json
import os
import signal

import pytest

from tests.commands.launcher.harness import exit_codes, shell
from tests.commands.launcher.restarts.test_spares import two_nodes_and_a_spare

pytestmark = pytest.mark.slow

# SIGUSR1 fails it. RANK 0 ignores SIGTERM, which keeps the leader in its grace.
SLOW_LEADER = shell("trap 'exit 3' USR1; [ $RANK = 0 ] && trap 'echo asked to stop' TERM")


async def test_a_leader_that_dies_in_a_restart_is_what_a_spare_exits_for(lab):
    flags = "--max-restarts=1", "--grace=5", "--timeout=10"
    leader, worker, spare = await two_nodes_and_a_spare(lab, *flags, *SLOW_LEADER)
    await leader.child()
    os.kill(await worker.child(), signal.SIGUSR1)
    await leader.says("asked to stop")
    await leader.kill()
    assert await exit_codes([worker, spare]) == [1, 1]
    for node in worker, spare:
        last_line = node.err.splitlines()[-1]
        assert f"could not reach the leader at {lab.addr}" in last_line
        assert "did not come back" in last_line


async def test_status_in_a_restarts_grace_says_so_and_who_was_lost(lab):
    nodes = await lab.nodes(2, "--max-restarts=1", "--grace=600", *SLOW_LEADER)
    leader, worker = nodes
    for node in nodes:
        await node.child()
    await worker.kill()
    await leader.says("asked to stop")

    table = await lab.cli("status", lab.addr)
    as_json = await lab.cli("status", lab.addr, "--json")
    assert await exit_codes([table, as_json]) == [0, 0]
    status = json.loads(as_json.out)
    assert status["state"] == "restarting"
    assert status["ranks"][1]["last_word"] > 0
    summary, failure, _, *rows = table.out.splitlines()
    assert summary.startswith("replica: restarting, 1 of 2 nodes, attempt 0")
    assert failure == (
        "attempt 0 has failed: node 1 was lost. The nodes are stopping, and will re-form."
    )
    assert [row.split()[3] for row in rows] == ["stopping", "disconnected"]
