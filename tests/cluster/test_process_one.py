"""The launcher as process 1 of a real pid namespace, as in a container."""

import os
import signal
from pathlib import Path

import pytest

from tests.commands.launcher.harness import IDLE, eventually, shell
from tests.commands.launcher.terminal import CTRL_C, open_terminal
from tests.commands.launcher.test_any_signal import SCRIPT, start_slowly

pytestmark = pytest.mark.cluster

IN_A_CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
LAUNCHER = [*IN_A_CONTAINER, *SCRIPT, "run"]


def children(pid):
    """Zombies too."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


async def execute(lab, init, script):
    """As an exec probe does, in the container but not as a descendant of its process 1."""
    probe = await lab.spawn(["nsenter", "--target", init, "--pid", "--mount", "sh", "-c", script])
    assert await probe.exit_code() == 0


async def test_orphans_are_reaped_and_our_own_childs_status_is_not_taken(lab):
    node = await lab.spawn([*LAUNCHER, "--max-restarts=1", *shell("trap 'exit 7' USR1")])
    await node.child()
    (init,) = children(node.pid)
    before = children(init)
    for attempt in 1, 2:
        child = await node.child(attempt)
        await execute(lab, init, "for n in $(seq 50); do (sleep 0.01 &); done")
        await eventually(lambda: len(children(init)) == len(before))
        await execute(lab, init, f"for n in $(seq 50); do (sleep 0.05 &); done; kill -USR1 {child}")
    assert await node.exit_code() == 7
    assert "exited with code 7" in node.last_words()


@pytest.mark.parametrize(("mode", "code"), [([], 143), (["--serve"], 0)])
async def test_sigterm_during_our_imports_is_not_dropped(lab, tmp_path, mode, code):
    node, gate = await start_slowly(lab, tmp_path, *LAUNCHER, *mode, *IDLE)
    with gate:
        os.kill(*children(node.pid), signal.SIGTERM)
    assert await node.exit_code() == code
    assert "got SIGTERM" in node.err


async def test_a_killed_guardian_costs_nothing_that_the_entrypoint_started(lab):
    """The sidecar must live until the container ends, and `tee` must carry our last words."""
    entrypoint = 'sleep 600 & echo sidecar $!; exec > >(tee /dev/null) 2>&1; exec "$@"'
    launcher = [*SCRIPT, "run", "--grace=600", "--nproc-per-node=2"]
    command = shell("echo guardian $RANK $PPID; trap 'echo asked' TERM")
    node = await lab.spawn([*IN_A_CONTAINER, "bash", "-c", entrypoint, "-", *launcher, *command])
    sidecar = await node.says(r"sidecar (\d+)\n")
    await node.child(2)
    await node.says("started sh")
    (init,) = children(node.pid)
    guardian = await node.says(r"guardian 1 (\d+)\n")
    await execute(lab, init, f"kill -KILL {guardian}")
    await node.says("guardian process died")
    await node.says("asked\n")
    await execute(lab, init, f"grep -q sleeping /proc/{sidecar}/status")


async def test_one_ctrl_c_at_the_containers_terminal_counts_once(lab):
    command = shell("trap 'read -r word; echo saved $word; exit' INT")
    async with open_terminal(lab) as terminal:
        await terminal.run(*command, before=IN_A_CONTAINER)
        await terminal.shows(r"up \d+\s")
        await terminal.type(CTRL_C)
        await terminal.shows("got SIGINT")
        await terminal.type("everything\n")
        await terminal.shows("saved everything")
        assert await terminal.exit_code() == 130
