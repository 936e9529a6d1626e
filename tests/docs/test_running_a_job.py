"""The shell examples of the launcher's pages on restarting, failures and watching, on loopback."""

import os
import shutil
import socket
import subprocess
import sysconfig
import time
from contextlib import ExitStack

import pytest

from tests.docs import pages

pytestmark = pytest.mark.slow

PATIENCE = 60


def example(page, containing):
    blocks = pages.blocks(pages.ROOT / "docs/launcher" / page)
    [code] = [each.code for each in blocks if each.language == "sh" and containing in each.code]
    return code


def run(line):
    done = subprocess.run(["sh", "-c", line], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _in_a_folder_of_our_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = [str(tmp_path), sysconfig.get_path("scripts"), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    (tmp_path / "train.py").write_text("print('trained')")


def test_output_is_prefixed_and_kept(tmp_path):
    printed = run(example("watching.md", "--tee").replace(":8081", ":0"))
    assert sorted(printed.splitlines()) == ["[0] hello", "[1] hello"]
    [log] = tmp_path.glob("logs/run_*/attempt_0/rank_1/stdout.log")
    assert log.read_text() == "hello\n"


@pytest.mark.skipif(not shutil.which("jq"), reason="the page uses jq")
def test_the_report_is_read():
    run("trio-replica run --standalone --log-dir DIR train.py")
    assert run(example("failures.md", "jq")) == "succeeded\n"

    run("rm -r DIR; echo '1 / 0' > train.py; ! trio-replica run --log-dir DIR train.py")
    outcome, message, error = run(example("failures.md", "jq")).splitlines()
    assert (outcome, error) == ("failed", "ZeroDivisionError: division by zero")
    assert "exited with code 1" in message


def test_a_node_is_checked_first(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\ntouch checked\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert run(example("restarting.md", "nvidia-smi").replace("/data/train", ".")) == "trained\n"
    assert (tmp_path / "checked").exists()


def test_a_warm_job_runs():
    assert run(example("restarting.md", "--warm")).count("trained") == 2


def test_a_spare_takes_the_seat_of_a_killed_node(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    time.sleep(600)"
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    endpoint = f"127.0.0.1:{port - 100}"  # The launchers meet 100 above it.
    line = example("restarting.md", "c10d").replace("node0:29400", endpoint)
    line = line.replace("train.py", f"--bind 127.0.0.1:{port} train.py")
    status = example("watching.md", "c10d").replace("node0:29400", endpoint)
    with ExitStack() as stack:
        launchers = {}
        for _ in range(5):
            launcher = stack.enter_context(subprocess.Popen(line.split()))
            stack.callback(launcher.kill)
            launchers[launcher.pid] = launcher
        deadline, table = time.monotonic() + PATIENCE, ""
        while "running, 4 of 4 nodes, attempt 0, 1 spare" not in table:
            assert time.monotonic() < deadline, table
            table = subprocess.run(status.split(), capture_output=True, text=True).stdout
        [row] = [each.split() for each in table.splitlines() if each.startswith("2 ")]
        launchers.pop(int(row[2])).kill()
        assert [each.wait(PATIENCE) for each in launchers.values()] == [0] * 4
