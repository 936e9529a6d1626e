"""torchrun's output flags, and the files under --log-dir."""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.commands.launcher.harness import exit_codes
from trio_replica_commands.launcher.output.log_files import attempt_folder

BOTH = ["sh", "-c", "echo out $RANK; echo err $RANK >&2"]


def shown(node):
    lines = (node.out + node.err).splitlines()
    return sorted(line for line in lines if " trio-replica: " not in line)


def logs(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.log")}


def runs(log_dir):
    return sorted(log_dir.iterdir())


@pytest.mark.slow
async def test_maps_choose_for_each_stream_of_each_local_rank(lab, tmp_path):
    options = ["--nproc-per-node=3", "--tee=0:1,1:2", "--redirects=0:3,2:1"]
    node = await lab.run(*options, *BOTH, env={"TMPDIR": str(tmp_path)})
    assert await node.exit_code() == 0
    assert shown(node) == ["[0] out 0", "[1] err 1", "err 2", "out 1"]
    folder = Path(await node.says("log files are in (.*);"))
    assert list(tmp_path.iterdir()) == [folder]
    assert logs(folder) == {"rank_0/stderr.log": "err 0\n", "rank_2/stdout.log": "out 2\n"}


@pytest.mark.slow
async def test_a_plain_tee_prefixes_both_streams_and_leaves_no_file(lab, tmp_path):
    script = f'{BOTH[2]}; echo {{}} >"$TORCHELASTIC_ERROR_FILE"'
    node = await lab.run("--tee=1", "sh", "-c", script, env={"TMPDIR": str(tmp_path)})
    assert await node.exit_code() == 0
    assert shown(node) == ["[0] err 0", "[0] out 0"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
async def test_what_a_child_records_reaches_the_error_file_that_the_user_named(lab, tmp_path):
    script = 'echo a traceback >"$TORCHELASTIC_ERROR_FILE"; exit 3'
    node = await lab.run("sh", "-c", script, env={"TORCHELASTIC_ERROR_FILE": str(tmp_path / "e")})
    assert await node.exit_code() == 3
    assert (tmp_path / "e").read_text() == "a traceback\n"


@pytest.mark.slow
async def test_a_hidden_rank_keeps_its_log_and_its_failure_is_shown(lab, tmp_path):
    options = ["--nproc-per-node=2", "--local-ranks-filter=0", "--role=rank", "--tee=3"]
    script = f"{BOTH[2]}; [ $RANK = 0 ] && exec touch said; until [ -e said ]; do :; done; exit 3"
    template = "[${role_name}${local_rank}/$rank$other]:"
    env = {"TMPDIR": str(tmp_path), "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": template}
    node = await lab.run(*options, "sh", "-c", script, env=env, cwd=tmp_path)
    assert await node.exit_code() == 3
    assert shown(node) == [
        "    | err 1",
        "  evidence: how the child ended",
        "[rank0/0$other]:err 0",
        "[rank0/0$other]:out 0",
    ]
    folder = Path(await node.says("log files are in (.*);"))
    assert logs(folder) == {"rank_1/stdout.log": "out 1\n", "rank_1/stderr.log": "err 1\n"}


@pytest.mark.slow
async def test_matching_lines_of_the_ranks_that_are_shown_are_duplicated(lab, tmp_path):
    options = ["--nproc-per-node=3", "--tee=3", "--local-ranks-filter=0,2", "--log-dir", tmp_path]
    filters = ["--duplicate-stdout-filters=loss,a,,b", "--duplicate-stderr-filters=WARN"]
    script = "echo loss 1; echo a; echo a,b; echo WARN; echo WARNING >&2; echo loss >&2"
    node = await lab.run(*options, *filters, "sh", "-c", script)
    assert await node.exit_code() == 0
    files = {name: sorted(text.splitlines()) for name, text in logs(runs(tmp_path)[0]).items()}
    assert files["attempt_0/filtered_stdout.log"] == [
        "[0] a,b",
        "[0] loss 1",
        "[2] a,b",
        "[2] loss 1",
    ]
    assert files["attempt_0/filtered_stderr.log"] == ["[0] WARNING", "[2] WARNING"]
    assert files["attempt_0/rank_1/stderr.log"] == ["WARNING", "loss"]


@pytest.mark.slow
async def test_the_null_device_as_log_dir_means_no_files(lab):
    script = 'echo "[$TORCHELASTIC_ERROR_FILE]"'
    node = await lab.run("--log-dir=/dev/null", "--redirects=3", "sh", "-c", script)
    assert await node.exit_code() == 0
    assert node.out == "[]\n"
    assert "warning" not in node.err


@pytest.mark.slow
async def test_each_run_has_one_folder(lab, tmp_path):
    script = (
        'cd /; echo first $RANK; echo {} >"$TORCHELASTIC_ERROR_FILE"; '
        "[ $TORCHELASTIC_RESTART_COUNT = 1 ]"
    )
    options = ["--log-dir=.", "--max-restarts=1", "--name=job"]
    first = await lab.nodes(2, *options, "sh", "-c", script, cwd=tmp_path)
    assert await exit_codes(first) == [0, 0]
    [run] = runs(tmp_path)
    own_logs = {f"launcher_{socket.gethostname()}_{node.pid}.log" for node in first}
    assert set(os.listdir(run)) == {"attempt_0", "attempt_1", *own_logs}
    assert (run / "attempt_1/rank_1/stdout.log").read_text() == "first 1\n"
    assert (run / "attempt_1/rank_0/error.json").read_text() == "{}\n"
    before = logs(run)

    second = await lab.run(*options, "echo", "second", cwd=tmp_path)
    assert await second.exit_code() == 0
    [_, newer] = runs(tmp_path)
    assert (newer / "attempt_0/rank_0/stdout.log").read_text() == "second\n"
    assert logs(run) == before


def make_attempt(log_dir, name="job", run_started=1_000_007):
    folder = attempt_folder(log_dir, SimpleNamespace(name=name, run_started=run_started, attempt=0))
    folder.mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("name", "safe"), [("", "run"), ("../a b", "___a_b"), ("-x", "x"), ("é" * 300, "_" * 64)]
)
def test_any_name_gives_a_plain_folder(tmp_path, name, safe):
    assert make_attempt(tmp_path, name) == tmp_path / f"{safe}_19700101-000001-000007/attempt_0"
