"""The programs of docs/library/README.md as real processes, started by the page's shell lines."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
from contextlib import suppress

import pytest

from tests.commands.launcher.harness import clean_environ
from tests.docs import pages

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")]

BLOCKS = pages.blocks(pages.ROOT / "docs/library/README.md")

# It fails once on rank 2. One write for each line keeps the ranks' lines apart.
TRAIN = """
import os, sys
if os.environ["ATTEMPT"] == "0":
    sys.exit(7 if os.environ["NODE_RANK"] == "2" else 0)
os.write(1, f"trained {os.environ['NODE_RANK']}\\n".encode())
"""


def block_with(words):
    [block] = [block for block in BLOCKS if words in block.code]
    return block.code


def run_as_the_page_does(program, directory):
    (directory / "launcher.py").write_text(program)
    with socket.create_server(("127.0.0.1", 0)) as free:
        lines = block_with("python launcher.py").replace("29600", str(free.getsockname()[1]))
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    with subprocess.Popen(
        ["bash", "-c", lines],
        cwd=directory,
        env=clean_environ() | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            return shell.communicate(timeout=120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def test_the_first_launcher(tmp_path):
    printed = run_as_the_page_does(block_with("all_gather"), tmp_path)
    assert printed == (block_with("loaded ['shard"), "")


def test_killing_one_process_stops_the_others(tmp_path):
    sleep = "await trio.sleep(3)"
    die = "import os; await replica.barrier(); replica.rank == 2 and os.kill(os.getpid(), 9)"
    program = block_with("all_gather").replace(sleep, f"{die}; {sleep}")
    out, err = run_as_the_page_does(program, tmp_path)
    assert out == ""
    assert len(re.findall(r"rank 2 \([^)]+\) disconnected", err)) == 2


def test_commands_and_progress(tmp_path):
    out, err = run_as_the_page_does(block_with("commands.ask"), tmp_path)
    assert set(block_with("at 100%").splitlines()) <= set(out.splitlines())
    assert err == ""


def test_a_child_that_fails_is_restarted(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    out, err = run_as_the_page_does(block_with("train.py"), tmp_path)
    assert sorted(out.splitlines()) == ["trained 0", "trained 1", "trained 2"]
    assert err.count("failed: train.py exited with 7") == 3
    assert "Traceback" not in err
