"""What a launcher takes from its machine, and gives back."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import trio_replica_commands
from tests.commands.launcher.harness import IDLE, alive, eventually, run_folder

pytestmark = pytest.mark.slow


async def test_a_large_node_runs_under_the_usual_limit_on_open_files(lab, tmp_path):
    nproc = 128
    # No child exits until all have started, so that every file is open at once.
    script = f"echo out $RANK; echo err $RANK >&2; read go < {tmp_path}/gate"
    launcher = 'exec $0 -m trio_replica run --nproc-per-node 128 --tee 3 --log-dir $1 sh -c "$2"'
    os.mkfifo(tmp_path / "gate")
    gate = os.open(tmp_path / "gate", os.O_RDWR)
    try:
        node = await lab.spawn(
            ["sh", "-c", f"ulimit -Sn 1024; {launcher}", sys.executable, tmp_path / "logs", script]
        )
        await node.says(r"out \d+", nproc)
        os.write(gate, b"go\n" * nproc)
        assert await node.exit_code() == 0
    finally:
        os.close(gate)
    assert "Too many open files" not in node.err
    attempt = run_folder(tmp_path / "logs") / "attempt_0"
    for rank in range(nproc):
        assert (attempt / f"rank_{rank}" / "stderr.log").read_text() == f"err {rank}\n"


@pytest.mark.parametrize(
    "line",
    [
        IDLE,
        ["--before-attempt", "echo up $$; exec sleep 600", "true"],
        ["--local", "--nnodes=2", "sh", "-c", "[ $RANK = 0 ] || { echo up $$; exec sleep 600; }"],
        ["--warm", "--max-restarts=1", "idle.py"],
    ],
    ids=["running", "before the start", "after its child", "warm"],
)
async def test_a_killed_launcher_leaves_no_temporary_folder(lab, tmp_path, line):
    (tmp_path / "idle.py").write_text("import os, time; print('up', os.getpid()); time.sleep(600)")
    temporary = tmp_path / "with a 'quote"
    temporary.mkdir()
    node = await lab.run(
        *line, env={"TMPDIR": str(temporary)}, cwd=tmp_path, start_new_session=True
    )
    child = await node.child()
    assert os.listdir(temporary)
    os.killpg(node.pid, signal.SIGKILL)
    await eventually(lambda: not alive(child) and not os.listdir(temporary))


async def test_every_childs_error_file_is_kept_with_another_childs_log(lab, tmp_path):
    line = ["--nproc=2", "--redirects=1:3", "sh", "-c", "touch $TORCHELASTIC_ERROR_FILE"]
    node = await lab.run(*line, env={"TMPDIR": str(tmp_path)})
    assert await node.exit_code() == 0
    [folder] = tmp_path.iterdir()
    assert all((folder / f"rank_{rank}" / "error.json").exists() for rank in (0, 1))


async def test_a_job_ends_well_though_the_launchers_files_have_gone(lab, tmp_path):
    package = Path(trio_replica_commands.__file__).parent
    shutil.copytree(package, tmp_path / "site" / package.name)
    line = ["--log-dir=logs", "mv", "site", "upgraded"]
    node = await lab.run(*line, env={"PYTHONPATH": str(tmp_path / "site")}, cwd=tmp_path)
    assert await node.exit_code() == 0
    assert (run_folder(tmp_path / "logs") / "attempt_0" / "report.json").exists()
