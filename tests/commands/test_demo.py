import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.commands import invoking
from trio_replica_commands import demo


def pids_in(output):
    return [int(pid) for pid in re.findall(r"^  rank \d+ +pid (\d+)", output, re.MULTILINE)]


def run_demo(*arguments):
    result = invoking.invoke("demo", *arguments)
    for pid in pids_in(result.output):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    return result


def ranks_that_saw(pattern, output):
    rows = re.findall(rf"^  rank (\d+) +[\d.]+ ms  {pattern}", output, re.MULTILINE)
    return [int(rank) for rank in rows]


def test_by_default_three_survivors_name_the_killed_rank(monkeypatch):
    monkeypatch.setenv("TRIO_REPLICA_RANK", "a setting for some other program")
    result = run_demo()
    assert result.exit_code == 0, result.output
    pids = pids_in(result.output)
    assert len(set(pids)) == 4
    assert ranks_that_saw(f".*{re.escape(str(pids))}", result.output) == [0, 1, 2, 3]
    assert ranks_that_saw(f"RankLost: rank 2 .*pid {pids[2]}", result.output) == [0, 1, 3]


@pytest.mark.parametrize(
    ("fault", "nnodes", "seen", "witnesses"),
    [
        ("freeze", 3, "RankLost: rank 2 .*silen", [0, 1]),
        ("absent", 3, "AssemblyTimeout: .*only 1 of 2 workers joined", [0, 1]),
        ("none", 2, "finished", [0, 1]),
    ],
)
@pytest.mark.slow
def test_the_other_faults(fault, nnodes, seen, witnesses):
    result = run_demo("--fault", fault, "--nnodes", str(nnodes))
    assert result.exit_code == 0, result.output
    assert ranks_that_saw(seen, result.output) == witnesses


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (
            "rank.LeftBlock = lambda text, kind, _, real=rank.LeftBlock: real(text, kind, (0,))",
            "rank 0 did not name rank 1",
        ),
        (
            "rank.LeftBlock = lambda *_: os._exit(7)",
            "did not leave its block: it exited with status 7",
        ),
        (
            "rank.Gathered = lambda id, pids, real=rank.Gathered: real(id, pids[::-1])",
            "rank 0 gathered the wrong pids",
        ),
        ("sys.exit = lambda _: None", "rank 0 exited with status 0, not 1"),
    ],
    ids=["blames another", "crashes", "gathers wrongly", "exits as if all were well"],
)
def test_a_rank_that_reacts_wrongly_fails_the_demo(monkeypatch, sabotage, complaint):
    program = f"import os, sys, trio_replica_commands.demo_rank as rank\n{sabotage}\nrank.main()"
    monkeypatch.setattr(demo, "RANK_COMMAND", [sys.executable, "-c", program])
    result = run_demo("--nnodes", "2")
    assert result.exit_code == 1
    assert complaint in result.stderr
    assert "OK" not in result.stdout


def test_an_errors_notes_are_shown_as_lines(monkeypatch):
    program = (
        "import trio_replica_commands.demo_rank as rank\n"
        "note, real = '\\n  a note \\x1b[2J', rank.LeftBlock\n"
        "rank.LeftBlock = lambda text, *_: real(text + note, 'unexpected')\n"
        "rank.main()"
    )
    monkeypatch.setattr(demo, "RANK_COMMAND", [sys.executable, "-c", program])
    result = run_demo("--nnodes", "2")
    for output in result.stdout, result.stderr:
        assert output.splitlines()[-1].strip() == "a note \\x1b[2J"


def test_a_rank_that_hangs_fails_the_demo(monkeypatch):
    monkeypatch.setattr(demo, "RANK_COMMAND", ["cat"])
    monkeypatch.setattr(demo, "PATIENCE", 0.05)
    result = run_demo()
    assert result.exit_code == 1
    assert "rank 0 did not start within 0.05 s" in result.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--nnodes", "1"], "--nnodes: give a whole number from 2 to 64"),
        (["--fault", "fire"], "--fault: give kill, freeze"),
        (["kill"], "takes no argument"),
    ],
)
def test_mistakes_are_refused(words, complaint):
    result = run_demo(*words)
    assert result.exit_code == 2
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("on_a_terminal", "no_color", "coloured"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_colours_are_only_for_a_terminal_that_wants_them(on_a_terminal, no_color, coloured):
    ours, theirs = pty.openpty() if on_a_terminal else os.pipe()
    command = [sys.executable, "-m", "trio_replica", "demo", "--nnodes=2", "--fault=NONE"]
    output = b""
    with (
        subprocess.Popen(
            command, stdout=theirs, env=os.environ | {"NO_COLOR": no_color}
        ) as process,
        open(ours, "rb", buffering=0) as screen,
    ):
        os.close(theirs)
        with suppress(OSError):  # This is how a terminal ends, on Linux.
            while data := screen.read(4096):
                output += data
    assert process.returncode == 0
    assert b"OK: all 2 ranks finished" in output
    assert (b"\x1b[" in output) is coloured


def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        command = [sys.executable, "-m", "trio_replica", "demo"]
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"")


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_demo_not_even_a_frozen_rank(signum, status):
    program = (
        "import signal; from trio_replica_commands import demo\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # Ignored in background jobs.
        "demo.SHORT_TIMEOUT = 3600\n"
        "demo.main(['--fault=freeze', '--nnodes=2'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        output = ""
        while "SIGSTOP" not in output:
            line = process.stdout.readline()
            assert line, output + process.stderr.read()
            output += line
        pids = pids_in(output)
        try:
            while not is_stopped(pids[1]):
                time.sleep(0.005)
            os.killpg(process.pid, signum)
            # The ranks share the demo's stderr, so it ends when the last of them does.
            assert select.select([process.stderr], [], [], 30)[0], "a rank is still there"
            assert os.read(process.stderr.fileno(), 4096) == b""
        except BaseException:
            for pid in process.pid, *pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
    assert process.returncode == status
