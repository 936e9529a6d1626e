"""The lines of docs/protocol/README.md work as they are shown, on a port of the test's own."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs import pages

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("jq"), reason="worker.sh needs jq"),
]


def test_the_bash_worker_finishes_with_the_example_leader(tmp_path):
    lead, join, verdict, _ = pages.blocks(pages.ROOT / "docs/protocol/README.md")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    examples = tmp_path / "docs/examples"
    examples.mkdir(parents=True)
    for name in ("leader.py", "worker.sh"):
        source = (pages.ROOT / "docs/examples" / name).read_text()
        (examples / name).write_text(source.replace("29600", port))

    def start(block):
        return subprocess.Popen(
            ["timeout", "60", "bash", "-c", block.code.replace("29600", port)],
            cwd=tmp_path,
            env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            text=True,
        )

    with start(lead) as leader, start(join) as worker:
        assert worker.stdout.read().endswith(verdict.code)
    assert (leader.returncode, worker.returncode) == (0, 0)
