"""`--before-attempt`, and the files that an attempt leaves in shared memory."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.commands.launcher.harness import IDLE, alive, exit_codes, run_folder

pytestmark = pytest.mark.slow

BROKEN = "--before-attempt=echo GPU 3 has fallen off the bus; exit 9"


async def test_it_runs_before_each_attempt_and_no_child_starts_until_all_have_passed(lab, tmp_path):
    log = tmp_path / "log"
    check = f"--before-attempt=sleep 0.3; echo check $GROUP_RANK >> {log}; echo checked"
    child = f"echo child >> {log}; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    leader = await lab.node(0, 2, "--max-restarts=1", "sh", "-c", child)
    worker = await lab.node(1, 2, "--max-restarts=1", check, "sleep", "0")
    assert await exit_codes([leader, worker]) == [0, 0]
    assert log.read_text() == "check 1\nchild\n" * 2
    assert "[before-attempt] checked\n" in worker.err and worker.out == ""


async def test_a_failure_is_named_on_every_node_and_in_the_report(lab, tmp_path):
    leader = await lab.node(0, 2, "--log-dir", tmp_path, *IDLE)
    worker = await lab.node(1, 2, BROKEN, *IDLE)
    assert await exit_codes([leader, worker]) == [9, 9]
    assert "node 1 on " in leader.last_words()
    assert "exited with code 9 (GPU 3 has fallen off the bus)" in leader.last_words()
    assert leader.out == worker.out == ""
    report = json.loads((run_folder(tmp_path) / "attempt_0" / "report.json").read_text())
    assert report["cause"]["kind"] == "before-attempt"
    assert report["ranks"][0]["ending"] == "not-started"


async def test_a_spare_takes_the_seat_and_no_restart_is_spent(lab, tmp_path):
    go = tmp_path / "go"
    waits = f"--before-attempt=until [ -e {go} ]; do sleep 0.05; done"
    leader = await lab.node(0, 2, "--name=job", waits, "true")
    unfit = await lab.node(1, 2, "--name=job", BROKEN, "true")
    await unfit.says("fallen off")
    spare = await lab.node("auto", 2, "--name=job", waits, "sh", "-c", "echo RANK $RANK")
    await spare.says("standing by")
    go.touch()
    assert await exit_codes([leader, unfit, spare]) == [0, 9, 0]
    assert spare.out == "RANK 1\n"
    assert "re-forming to replace the unfit node 1; no restart is spent" in leader.err
    assert "that node leaves" in unfit.last_words()


async def test_a_command_that_fails_everywhere_is_final(lab):
    nodes = await lab.nodes(2, "--max-restarts=3", "--before-attempt=no-such-check", *IDLE)
    assert await exit_codes(nodes) == [127, 127]
    assert "also failed on node 1; no node passed" in nodes[1].last_words()


async def test_it_has_a_time_limit_and_leaves_no_process(lab):
    check = "--before-attempt=sleep 600 & echo up $!; wait"
    node = await lab.run(check, "--before-attempt-timeout=1", "true")
    assert await node.exit_code() == 124
    assert "ran past --before-attempt-timeout 1" in node.last_words()
    assert not alive(await node.child())


@pytest.mark.parametrize(("options", "code"), [([], 143), (["--serve"], 0)])
async def test_a_signal_during_the_check_ends_every_node(lab, options, code):
    nodes = await lab.nodes(2, *options, "--before-attempt=echo up $$; exec sleep 600", *IDLE)
    pids = [await node.child() for node in nodes]
    nodes[1].signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [code, code]
    assert not any(map(alive, pids)) and nodes[0].out == nodes[1].out == ""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
async def test_leftovers_are_named_and_the_command_can_clear_them(lab, tmp_path):
    left, held = (Path(f"/dev/shm/trio-replica-test-{os.getpid()}-{n}") for n in ("left", "held"))
    # It removes only our file, since other programs on this machine may be using the folder.
    clears = f"--before-attempt=grep -zxF {left} $TRIO_REPLICA_LEFTOVERS | xargs -0r rm"
    engine = f"[ -e {left} ] && exit 5; [ -e {held} ] && exit 0; head -c 8192 /dev/zero > {left}"
    child = f"{engine}; echo up $$; exec sleep 600"
    try:
        node = await lab.run("--max-restarts=1", clears, "sh", "-c", child)
        pid = await node.child()
        with held.open("w"):
            os.kill(pid, signal.SIGKILL)
            assert await node.exit_code() == 0
        assert f"{left.name} (8.0 KiB)" in node.err and held.name not in node.err
    finally:
        left.unlink(missing_ok=True)
        held.unlink(missing_ok=True)
