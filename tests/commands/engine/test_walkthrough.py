"""Runs the shell blocks of docs/testing/engine.md in one shell, and compares what each prints."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

from tests.commands.engine.processes import PATIENCE, inherited

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[3] / "docs/testing/engine.md"
END = "=== end of block ==="


@pytest.mark.skipif(not shutil.which("curl"), reason="the page uses curl")
def test_the_walkthrough_prints_what_the_page_shows(cluster):
    ports = {"8000": cluster.port, "29501": cluster.rendezvous_port}
    page = re.sub(r"\b(8000|29501)\b", lambda port: str(ports[port[0]]), PAGE.read_text("utf-8"))
    steps = re.findall(r"```sh\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL)
    assert len(steps) == page.count("```sh") > 0

    with subprocess.Popen(
        ["bash", "-c", "".join(f"{commands}echo {shlex.quote(END)}\n" for commands, _ in steps)],
        cwd=cluster.directory,
        env=inherited()
        | {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + inherited()["PATH"],
            "TMPDIR": str(cluster.directory),
        },
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired as error:
            logs = "\n".join(path.read_text() for path in cluster.directory.glob("*.log"))
            pytest.fail(f"stuck after printing {error.output!r}\n{logs}", pytrace=False)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    for (_, shown), output in zip(steps, printed.split(END + "\n")[:-1], strict=True):
        assert re.fullmatch(as_pattern(shown), output.rstrip("\n") + "\n"), output


def as_pattern(shown):
    """`…` stands for part of a line or, alone, for any number of lines."""
    return "".join(
        r"(?:.*\n)*" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
        for line in shown.splitlines()
    )
