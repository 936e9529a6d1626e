"""`--hang-timeout`, and the stacks that go with a hang, a failed probe or a question."""

import json
import math
import os
import re
import signal
import sys
from types import SimpleNamespace

import pytest
import trio

from tests.commands.launcher.blame.recorders import entry, fake_all_reduce, written
from tests.commands.launcher.harness import IDLE, eventually, exit_codes, run_folder, shell
from trio_replica_commands.launcher.hangs import Quiet, time_left

HEALTH = "--health-addr=127.0.0.1:0"
SCRIPT = """\
import os, time; IMPORT
def fetch():
    time.sleep(600)
def wait():
    all_reduce()
print("up", os.getpid()); os.write(2, b"validation error 0.31\\n")
fetch() if os.environ["RANK"] == "2" else wait()
"""
ACCOUNT = (
    r"suspect: RANK 2 \(node \d on \S+\) is the only one .* it is at fetch, train.py:3\n"
    r"(?:  evidence: every other RANK was waiting for a peer\n)?"
    r" *RANKs 0-1: all_reduce, from wait, train.py:5\n(?:    .*\n)*"
    r" *RANK 2: fetch, train.py:3\n"
)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace("IMPORT", fake_all_reduce(tmp_path)))
    return tmp_path / "train.py"


@pytest.mark.parametrize(
    ("answers", "seconds", "words"),
    [
        ([Quiet(), Quiet()], 70, "within --startup-timeout 100"),
        ([Quiet(25), Quiet(4), Quiet()], 6, "no progress within --hang-timeout 10"),
        ([Quiet(25), Quiet(25, since_excused=0)], 10, "no progress"),
        ([Quiet(0), Quiet(11, since_touch=11, rank=5)], -1, "RANK 5 has not touched"),
        ([Quiet(10, since_touch=10), Quiet(11, since_touch=11, rank=5)], -1, "no progress"),
    ],
    ids=["starting", "one node prints", "saving", "one stops touching", "all stop touching"],
)
def test_the_time_that_is_left(answers, seconds, words):
    job = SimpleNamespace(hang_timeout=10, startup_timeout=100)
    left, detail = time_left(answers, 30, job)
    assert left == seconds and words in detail


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("", math.inf),
        ("--hang-timeout 60", 1800),
        ("--hang-timeout 7200", 7200),
        ("--hang-timeout 60 --startup-timeout inf", math.inf),
        ("--hang-timeout 60 --serve", math.inf),
    ],
)
def test_a_job_that_is_watched_for_hangs_is_watched_from_its_start(invoke, flags, seconds):
    assert invoke(f"{flags} true").hangs.startup_timeout == seconds


@pytest.mark.slow
async def test_every_node_names_the_same_suspect_and_its_line(lab, script, tmp_path):
    # The script does not flush, and the launcher's own PYTHONUNBUFFERED is not set.
    options = ["--hang-timeout=2", "--log-dir", tmp_path / "logs", script]
    nodes = await lab.nodes(3, *options, env={"PYTHONUNBUFFERED": ""}, cwd=tmp_path)
    assert await exit_codes(nodes) == [1, 1, 1]
    assert len({node.last_words() for node in nodes}) == 1
    assert "the job hangs: no progress within --hang-timeout 2; the suspect is RANK 2\n" in (
        nodes[0].last_words()
    )
    assert re.search(ACCOUNT, nodes[0].last_words())
    stacks = run_folder(tmp_path / "logs") / "attempt_0/rank_2/stacks.txt"
    assert "line 3 in fetch" in stacks.read_text()
    assert not list(tmp_path.glob("core*"))


@pytest.mark.slow
@pytest.mark.parametrize("progress", ["echo step", "touch $TRIO_REPLICA_PROGRESS_FILE"])
async def test_one_childs_progress_keeps_the_whole_job_alive(lab, progress):
    works = f"[ $RANK = 0 ] && exec sleep 4; for i in $(seq 40); do {progress}; sleep 0.1; done"
    nodes = await lab.nodes(2, "--hang-timeout=2", "sh", "-c", f"echo start; {works}")
    assert await exit_codes(nodes) == [0, 0]


@pytest.mark.slow
async def test_a_child_that_has_touched_its_file_is_judged_alone(lab):
    stops = "[ $RANK = 1 ] && touch $TRIO_REPLICA_PROGRESS_FILE"
    chatters = "while :; do echo still here; sleep 0.05; done"
    nodes = await lab.nodes(2, "--hang-timeout=1", "sh", "-c", f"{stops}; {chatters}")
    assert await exit_codes(nodes) == [1, 1]
    assert "RANK 1 has not touched its progress file" in nodes[0].last_words()


@pytest.mark.slow
async def test_a_child_that_waits_for_a_slow_reader_has_not_hung(lab):
    child = "touch $TRIO_REPLICA_PROGRESS_FILE; head -c 9000000 /dev/zero"
    line = f"{sys.executable} -m trio_replica run --hang-timeout=2 sh -c '{child}'"
    pipeline = await lab.spawn(["sh", "-c", f"{line} | (head -c 1 >/dev/null; sleep 4; wc -c)"])
    assert await pipeline.exit_code() == 0
    assert "hangs" not in pipeline.err and int(pipeline.out) > 8_900_000


@pytest.mark.slow
async def test_until_the_first_progress_the_startup_timeout_applies(lab):
    silent = await lab.run("--hang-timeout=600", "--startup-timeout=0.2", "sleep", "600")
    slow = await lab.run("--hang-timeout=0.1", "sleep", "1")
    assert await exit_codes([silent, slow]) == [1, 0]
    assert "no child has made any progress within --startup-timeout 0.2" in silent.last_words()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "number", "code"),
    [
        ("--grace=60", signal.SIGUSR1, 128 + signal.SIGUSR1),
        ("--replace-preempted", signal.SIGTERM, 128 + signal.SIGTERM),
        ("--serve", signal.SIGTERM, 0),
    ],
)
async def test_saving_and_draining_are_no_hangs(lab, option, number, code):
    saves = "trap 'sleep 3; echo saved; exit 0' TERM USR1; while :; do echo up $$; sleep 0.1; done"
    node = await lab.run("--hang-timeout=1.5", option, "sh", "-c", saves)
    await node.child()
    node.signal(number)
    assert await node.exit_code() == code
    assert "saved" in node.out and "hangs" not in node.err


@pytest.mark.slow
async def test_a_stopped_child_is_logged_and_is_the_first_suspect(lab):
    watched = await lab.run("--nproc-per-node=2", "--hang-timeout=3", *IDLE)
    unwatched = await lab.run(*IDLE)
    pids = [await watched.child(2), await unwatched.child()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    await unwatched.says(f"is stopped by a signal; `kill -CONT {pids[1]}`")
    assert await watched.exit_code() == 1
    rank = await watched.says(rf"RANK (\d), pid {pids[0]}")
    assert re.search(rf"suspect: RANK {rank} .* is stopped by a signal", watched.last_words())
    os.kill(pids[1], signal.SIGCONT)
    await unwatched.says("is running again")


@pytest.mark.slow
async def test_the_endpoints_show_another_nodes_progress(lab):
    prints = "[ $RANK = 0 ] && echo step; exec sleep 600"
    _, worker = await lab.nodes(2, HEALTH, "--hang-timeout=8", "sh", "-c", prints)

    async def has_heard():
        return (await worker.status())["seconds_since_progress"] is not None

    await eventually(has_heard)
    assert re.search(r"seconds_since_progress \d", (await worker.get("/metrics"))[1])


@pytest.mark.slow
async def test_what_a_child_does_once_our_signal_has_woken_it_is_no_evidence(lab, tmp_path):
    # RANK 1 holds the GIL. When woken, it enters the collective and exits, leaving its record.
    (tmp_path / "train.py").write_text(
        "import ctypes, os, sys, time, types\n"
        f"record = {written([entry(6, done=False)]).splitlines()[-1]}\n"
        "recorders = types.SimpleNamespace(_dump_fr_trace_json=lambda: record)\n"
        "sys.modules['torch._C._distributed_c10d'] = recorders\n"
        "print('up')\n"
        "ctypes.PyDLL(None).sleep(600) if os.environ['RANK'] == '1' else time.sleep(600)"
    )
    node = await lab.run("--nproc-per-node=2", "--hang-timeout=2", tmp_path / "train.py")
    assert await node.exit_code() == 1
    assert "the suspect is RANK 1\n" in node.last_words()


@pytest.mark.slow
async def test_a_failed_probe_shows_the_stacks(lab, script):
    probe = f"--probe=http://127.0.0.1:{lab.reserve_port()}/"
    node = await lab.run("--nproc-per-node=3", probe, "--startup-timeout=3", script)
    assert await node.exit_code() == 1
    assert re.search(ACCOUNT, node.last_words())


@pytest.mark.slow
async def test_status_shows_the_stacks_of_a_live_job(lab, script):
    nodes = await lab.nodes(3, "--hang-timeout=600", HEALTH, script)
    pids = [await node.child() for node in nodes]
    as_text = await lab.cli("status", "--stacks", lab.addr)
    as_json = await lab.cli("status", "--stacks", "--json", lab.addr)
    assert await exit_codes([as_text, as_json]) == [0, 0]
    assert re.search(ACCOUNT, as_text.out) and f"    {script}:3 in fetch\n" in as_text.out
    found = json.loads(as_json.out)
    assert [group["ranks"] for group in found["stacks"]] == [[0, 1], [2]]
    assert (found["state"], found["suspects"][0]["rank"]) == ("running", 2)

    assert re.search(ACCOUNT, (await nodes[0].get("/stacks"))[1])
    assert (await nodes[1].get("/stacks"))[0] == 503
    for node, pid in zip(nodes, pids, strict=True):
        status = await node.status()
        assert (status["state"], status["children"][0]["pid"]) == ("running", pid)


@pytest.mark.slow
async def test_stacks_are_not_served_to_a_network(lab):
    node = await lab.run("--health-addr=0.0.0.0:0", *shell(""))
    port = await node.says(r"health endpoints are at http://0.0.0.0:(\d+)")
    async with await trio.open_tcp_stream("127.0.0.1", int(port)) as stream:
        await stream.send_all(b"GET /stacks HTTP/1.0\r\n\r\n")
        assert b" 403 " in await stream.receive_some()


@pytest.mark.slow
async def test_no_stacks_leaves_the_child_as_it_was(lab):
    code = "import os, signal; print(os.getenv('PYTHONPATH'), signal.getsignal(signal.SIGURG))"
    node = await lab.run("--no-stacks", sys.executable, "-c", code)
    assert await node.exit_code() == 0
    assert node.out == f"{os.getenv('PYTHONPATH')} {signal.SIG_DFL}\n"


@pytest.mark.slow
async def test_nodes_must_agree_on_the_timeout(lab):
    await lab.node(0, 2, "--hang-timeout=60", *IDLE)
    worker = await lab.node(1, 2, *IDLE)
    assert await worker.exit_code() == 1
    assert "--hang-timeout" in worker.err.splitlines()[-1]
