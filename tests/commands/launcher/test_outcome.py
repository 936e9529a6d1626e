"""The cause that a launcher leaves behind: the termination log, and torchrun's error file."""

import json
import os
import time

import pytest
import trio

from trio_replica_commands.launcher import outcome
from trio_replica_commands.launcher.blame.failure import Failure
from trio_replica_commands.launcher.outcome import write_error_file


@pytest.fixture
def log_file(tmp_path, monkeypatch):
    monkeypatch.setattr(outcome, "TERMINATION_LOG", tmp_path / "termination-log")
    return tmp_path / "termination-log"


def test_the_termination_log_is_never_created(log_file):
    outcome.write_termination_log(Failure("it broke"))
    assert not log_file.exists()


def test_the_termination_log_keeps_the_cause_the_errors_end_and_the_childs_message(log_file):
    log_file.write_text("the child's own\n")
    lines = ("é" * 500,) * 19 + ("ValueError: \x1b[2J",)
    outcome.write_termination_log(Failure("it broke", lines=lines))
    text = log_file.read_text()
    assert text.startswith("it broke\n")
    assert text.endswith("| ValueError: \\x1b[2J\nthe child's own\n")
    assert 4000 < len(text.encode()) <= 4096


@pytest.mark.parametrize(("age", "kept"), [(0, True), (10**6, False)])
async def test_a_childs_error_file_is_kept_but_not_an_earlier_runs(
    monkeypatch, tmp_path, age, kept
):
    file = trio.Path(tmp_path, "error.json")
    await file.write_text("a traceback")
    os.utime(file, (time.time() - age,) * 2)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(file))
    await write_error_file(Failure("it broke"))
    assert ("a traceback" if kept else "it broke") in await file.read_text()


async def test_an_error_file_that_cannot_be_written_is_named(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "absent" / "error.json"))
    await write_error_file(Failure("it broke"))
    assert "error.json': No such file or directory" in caplog.text


@pytest.mark.slow
async def test_the_launcher_writes_its_own_error_file(lab, tmp_path):
    env = {"TORCHELASTIC_ERROR_FILE": str(tmp_path / "error.json")}
    node = await lab.run("sh", "-c", "echo no GPU >&2; exit 3", env=env)
    assert await node.exit_code() == 3
    error = json.loads(await trio.Path(tmp_path, "error.json").read_text())["message"]
    assert "exited with code 3" in error["message"]
    assert (error["errorCode"], error["extraInfo"]["py_callstack"]) == (3, "no GPU")
