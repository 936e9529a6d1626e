"""docs/testing/README.md, followed as its reader would: plant the bug, find it, and replay it."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.docs import pages

BLOCKS = list(pages.blocks(pages.ROOT / "docs/testing/README.md"))


def written_in(language):
    return [block.code for block in BLOCKS if block.language == language]


@pytest.mark.slow
def test_both_commands_report_the_planted_bug_as_the_page_shows(tmp_path):
    [configuration], [report] = written_in("ini"), written_in("text")
    lines = "\n".join(written_in("python")).splitlines(keepends=True)
    with_the_bug = "".join(line for line in lines if "start_soon(watch" not in line)
    (tmp_path / "test_launcher.py").write_text(with_the_bug)
    (tmp_path / "pytest.ini").write_text(configuration)

    for command in written_in("sh"):
        done = subprocess.run(
            [sys.executable, "-m", *shlex.split(command)],
            cwd=tmp_path,
            env=os.environ | {"PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 1, done.stdout + done.stderr
        for line in report.splitlines():
            assert line in done.stdout
    assert list(tmp_path.glob("timelines/*.html"))
