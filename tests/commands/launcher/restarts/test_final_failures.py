"""Failures that no restart would cure."""

import os
import signal
import socket
import sys

import pytest

from tests.commands.launcher.harness import IDLE, exit_codes
from tests.library.process.programs import held_at_exit

pytestmark = pytest.mark.slow


async def test_no_restart_on_makes_a_code_final_and_no_other(lab):
    exits = "[ $RANK = 0 ] && exec sleep 600; exit $((3 + $TORCHELASTIC_RESTART_COUNT))"
    options = ["--max-restarts=5", "--no-restart-on=4", "--no-restart-on=9"]
    nodes = await lab.nodes(2, *options, "sh", "-c", exits)
    assert await exit_codes(nodes) == [4, 4]
    for node in nodes:
        assert "restart 1 of 5" in node.err and "restart 2" not in node.err
        assert "--no-restart-on 4 makes that final" in node.last_words()


@pytest.mark.parametrize("code", ["0", "256", "SIGKILL", "-9"])
async def test_no_restart_on_takes_only_exit_codes(lab, code):
    node = await lab.run(f"--no-restart-on={code}", "true")
    assert await node.exit_code() == 2
    assert "137 for SIGKILL" in node.err


@pytest.mark.parametrize(
    ("command", "code", "is_final"),
    [
        (["no-such-engine"], 127, True),
        (["no-such-script.py"], 2, True),
        ([sys.executable, "-m", "no_such_module"], 1, True),
        (["sh", "-c", "no-such-engine --port 1"], 127, True),
        (["bash", "no-such-script.sh"], 127, True),
        (["env", "A=1", "no-such-engine"], 127, True),
        (["./from-windows.sh"], 127, True),
        ([sys.executable, "-c", "open('no-such-checkpoint')"], 1, False),
        (["sh", "-c", "echo trained >&2; no-such-notifier"], 127, False),
        (["sh", "-c", "exit 127"], 127, False),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
async def test_a_command_that_is_missing_is_not_restarted(lab, tmp_path, command, code, is_final):
    (tmp_path / "from-windows.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (tmp_path / "from-windows.sh").chmod(0o755)
    node = await lab.run("--max-restarts=1", "--", *command, cwd=tmp_path)
    assert await node.exit_code() == code
    assert node.err.count("restart 1 of 1") == (0 if is_final else 1)
    assert ("a restart cannot cure that" in node.err) == is_final


async def test_a_child_that_cannot_be_killed_ends_the_job_on_every_node(lab):
    impatient = (
        "import runpy, trio_replica._process.child as child; child.STUCK_SECONDS = 0.5\n"
        "runpy.run_module('trio_replica', run_name='__main__')"
    )
    options = ["--max-restarts=3", "--grace=0", *IDLE]
    leader = await lab.node(0, 2, *options)
    meeting = ["--addr", lab.addr, "--rank=1", "--nnodes=2"]
    worker = await lab.spawn([sys.executable, "-c", impatient, "run", *meeting, *options])
    stuck = await worker.child()
    with held_at_exit(stuck):
        os.kill(await leader.child(), signal.SIGKILL)
        assert await leader.exit_code() == 1
        await worker.says("error: node 1 on .* outlived SIGKILL")
    assert await worker.exit_code() == 1
    assert f"node 1 on {socket.gethostname()}" in leader.last_words()
    assert f"pid {stuck} outlived SIGKILL" in leader.last_words()
    assert leader.out.count("up") == worker.out.count("up") == 1
