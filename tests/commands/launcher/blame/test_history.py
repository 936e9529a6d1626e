"""A host that keeps failing gives its seat to a spare, and the job shows its attempts."""

import json
import os
import re
import signal
import socket

import pytest

from tests.commands.launcher.harness import eventually, exit_codes, run_folder, shell
from trio_replica_commands.launcher.blame.failure import Failure, Kind
from trio_replica_commands.launcher.blame.history import History, describe

HEALTH = "--health-addr=127.0.0.1:0"
HOST = socket.gethostname()
GOOD = "echo RANK $RANK of attempt $TORCHELASTIC_RESTART_COUNT; trap 'exit 0' USR1"


def history_of(*causes):
    """Each is the node and host that were the only cause, with `True` if it lost its seat."""
    history = History()
    for attempt, cause in enumerate(causes):
        node, host, *moved = cause or (None, None)
        history.assembled(attempt)
        blame = {"node": node, "host": host, "is_alone": bool(cause)}
        history.failed(Failure("", kind=Kind.child, gives_up_its_seat=bool(moved), **blame), 0)
    return history


@pytest.mark.parametrize(
    ("causes", "now", "expected"),
    [
        ([], (1, "a"), False),
        ([(1, "a")], (1, "a"), True),
        ([(1, "a")], (2, "b"), False),
        ([(1, "a")], (1, "b"), False),
        ([(1, "a"), None], (1, "a"), False),
        ([(1, "a"), (1, "a", True)], (1, "a"), False),
        ([(0, "a")], (0, "a"), False),
        ([(1, "a"), (1, "a", True), (1, "b")], (1, "b"), False),
        ([(1, "a"), (1, "a", True), (1, "b"), None, (1, "b")], (1, "b"), False),
        ([(1, "a"), (1, "a", True), (2, "c")], (2, "c"), True),
        ([(1, "a"), (1, "a", True), None, (1, "b")], (1, "b"), True),
    ],
)
def test_which_host_is_to_lose_its_seat(causes, now, expected):
    assert history_of(*causes).is_on_probation(*now) == expected


def test_the_table_is_short_and_names_a_host_that_keeps_failing():
    lines = describe(history_of(*[(1, "a\x1b")] * 150, (2, "b"), (0, "c"), (0, "c")).attempts)
    assert len(lines) == 14 and "in the last 100 attempts" in lines[-3]
    assert lines[-2:] == [
        r"a\x1b was the cause of 97 attempts",
        "c was the cause of 2 attempts; it is the leader's host, whose seat no spare can take",
    ]


@pytest.mark.parametrize("kind", [Kind.signal, Kind.preemption, Kind.probe])
def test_a_host_is_not_blamed_for_what_only_reached_it(kind):
    history = history_of((1, "a"))
    history.assembled(1)
    history.failed(Failure("", kind=kind, node=1, host="a"), 0)
    assert len(describe(history.attempts)) == 3  # The heading and two rows.


def test_the_time_lost_runs_from_the_last_progress_until_the_job_is_ready_again(monkeypatch):
    history, times = History(), iter([1000, 5000, 5030, 5090])
    monkeypatch.setattr("time.time", lambda: next(times))
    history.assembled(0)
    history.failed(Failure("", kind=Kind.hang, age=600), at=4990)
    history.assembled(1)
    history.is_ready()
    attempts = history.with_the_current("running")
    monkeypatch.undo()
    assert [(each.seconds, each.seconds_lost) for each in attempts] == [(3390, 640), (90, None)]


async def test_the_time_lost_includes_a_nodes_silence(lab):
    line = [HEALTH, "--max-restarts=1", "--silence-timeout=2", *shell(GOOD)]
    leader, worker = nodes = await lab.nodes(2, *line)
    for node in nodes:
        await node.child()
    worker.signal(signal.SIGSTOP)
    await leader.says("restart 1 of 1")
    worker.signal(signal.SIGCONT)
    await leader.child(2)

    async def seconds_lost():
        return (await leader.status())["attempts"][0]["seconds_lost"]

    await eventually(seconds_lost)
    assert await seconds_lost() >= 2


async def start(lab, command, *flags, spares=1, fixed=False):
    """A leader, a worker and the spares. They start in turn, so that we know which is which."""
    nodes = []
    for words in "waiting for workers", r"up \d+\n", *["standing by as a spare"] * spares:
        rank = len(nodes) if fixed and len(nodes) < 2 else "auto"
        nodes.append(await lab.node(rank, 2, HEALTH, *flags, *command))
        await nodes[-1].says(words)
    return nodes


async def break_twice(worker, spare, number=signal.SIGUSR2):
    for count in 1, 2:
        child = await worker.child(count)
        await spare.says("standing by as a spare", count)
        os.kill(child, number)


BREAKS = shell(f"{GOOD}; trap 'echo CUDA error: ECC >&2; exit 7' USR2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "fixed"), [(signal.SIGUSR2, False), (signal.SIGKILL, False), (signal.SIGKILL, True)]
)
async def test_a_spare_takes_the_seat_after_two_failures_in_a_row(lab, tmp_path, number, fixed):
    flags = ["--max-restarts=1", "--log-dir", tmp_path]
    leader, bad, spare = nodes = await start(lab, BREAKS, *flags, fixed=fixed)
    await break_twice(bad, spare, number)
    await spare.says("RANK 1 of attempt 2")
    await bad.says("standing by as a spare")
    children = [await leader.child(3), await spare.child()]
    assert "may still be running" not in leader.err

    metrics = (await leader.get("/metrics"))[1]
    assert 'failures_total{kind="child",node="1"} 2' in metrics and "preemptions_total 0" in metrics
    for node in leader, spare:  # The spare was given the history.
        status = await node.status()
        assert [each["gave_up_its_seat"] for each in status["attempts"]] == [False, True, False]
        assert "ECC" not in json.dumps(status)
    table = await lab.cli("status", lab.addr)
    assert await table.exit_code() == 0
    summary = f"{HOST} was the cause of 2 attempts, and gave its seat to a spare\n"
    assert table.out.endswith(summary) and re.search(r"\n2 .* running\n", table.out)

    for child in children:
        os.kill(child, signal.SIGUSR1)
    assert await exit_codes(nodes) == [0, 0, 0]
    for node in leader, spare:
        assert node.err.endswith(summary) and re.search(r"\n  2 .* succeeded\n", node.err)
    run = run_folder(tmp_path)
    assert json.loads((run / "attempt_1/report.json").read_text())["cause"]["gave_up_its_seat"]
    [kept] = run.glob(f"launcher_*_{leader.pid}.log")
    assert re.sub(r"(?m)^\d{4}-\d\d-\d\d (\S+) [-+]\d{4}", r"\1", kept.read_text()) == leader.err
    assert kept.read_text() != leader.err


@pytest.mark.slow
async def test_a_failure_that_follows_the_rank_moves_no_further_seat(lab):
    leader, first, *spares = await start(lab, BREAKS, "--max-restarts=3", spares=2)
    await break_twice(first, spares[0])
    await eventually(lambda: any("RANK 1 of attempt 2" in each.out for each in spares))
    second, last = sorted(spares, key=lambda each: not each.out)
    for count in 1, 2, 3:
        child = await second.child(count)
        await last.says("standing by as a spare", count + 2)
        os.kill(child, signal.SIGUSR2)
    assert await exit_codes([leader, second]) == [7, 7]
    assert last.out == "" and leader.err.count("so a spare takes its seat") == 1


@pytest.mark.slow
async def test_the_leaders_host_keeps_its_seat_and_is_named(lab):
    leader, _, spare = nodes = await start(lab, BREAKS, "--max-restarts=1")
    await break_twice(leader, spare)
    assert await exit_codes(nodes) == [7, 7, 7]
    assert leader.err.endswith("it is the leader's host, whose seat no spare can take\n")


@pytest.mark.slow
async def test_with_no_spare_the_host_keeps_its_seat(lab):
    nodes = await start(lab, BREAKS, "--max-restarts=1", spares=0)
    for count in 1, 2:
        os.kill(await nodes[1].child(count), signal.SIGUSR2)
    assert await exit_codes(nodes) == [7, 7]
    assert nodes[0].err.endswith(f"{HOST} was the cause of 2 attempts\n")


@pytest.mark.slow
async def test_a_host_that_is_only_the_first_to_hit_the_jobs_error_keeps_its_seat(lab):
    leader, worker, spare = nodes = await start(lab, BREAKS, "--max-restarts=1")
    await break_twice(worker, spare)
    await lab.spawn(["sh", "-c", f"sleep 1.5; kill -USR2 {await leader.child(2)}"])
    assert await exit_codes(nodes) == [7, 7, 7]
    assert leader.last_words().startswith("first failure: RANKs 0-1 failed alike")
    assert spare.out == ""


@pytest.mark.slow
async def test_a_spare_that_never_had_a_seat_keeps_its_log_too(lab, tmp_path):
    *seated, spare = nodes = await start(lab, BREAKS, "--log-dir", tmp_path, "--log-format=json")
    for node in seated:
        os.kill(await node.child(), signal.SIGUSR1)
    assert await exit_codes(nodes) == [0, 0, 0]
    [kept] = tmp_path.glob("launcher_*.log")
    assert kept.read_text() == spare.err
    assert "attempts" not in seated[0].err


@pytest.mark.slow
async def test_a_host_that_fails_the_moment_it_starts_gives_way_too(lab, tmp_path):
    command = shell(f"{GOOD}; [ -e {tmp_path}/$HOST_NAME ] && kill -KILL $$")
    nodes = []
    for name, words in ("a", "waiting for workers"), ("b", r"up \d+\n"), ("c", "as a spare"):
        nodes.append(
            await lab.node("auto", 2, "--max-restarts=1", *command, env={"HOST_NAME": name})
        )
        await nodes[-1].says(words)
    (tmp_path / "b").touch()
    os.kill(await nodes[1].child(), signal.SIGKILL)
    await nodes[2].says("RANK 1 of attempt 2")


@pytest.mark.slow
async def test_a_node_that_is_preempted_as_it_steps_down_leaves(lab):
    # A helper outlives the child, so that stepping down takes a while.
    helper = "(trap 'echo asked' TERM; while :; do sleep 0.1; done) &"
    command = shell(f"{helper}\n{GOOD}; trap 'exit 7' USR2")
    flags = ["--max-restarts=1", "--replace-preempted", "--grace=1.5"]
    _, bad, spare = await start(lab, command, *flags)
    await break_twice(bad, spare)
    await bad.says("asked", 2)
    bad.signal(signal.SIGTERM)
    assert await bad.exit_code() != 0
    assert "standing by" not in bad.err


@pytest.mark.slow
async def test_no_seat_moves_once_no_restart_can_follow(lab):
    command = shell(f"{GOOD}; trap 'exit 7' USR2; trap 'echo saved' HUP")
    leader, bad, spare = nodes = await start(lab, command, "--max-restarts=5", "--grace=600")
    os.kill(await bad.child(), signal.SIGUSR2)
    await leader.child(2)
    await spare.says("standing by as a spare", 2)
    leader.signal(signal.SIGHUP)
    await leader.says("saved")
    os.kill(await bad.child(2), signal.SIGUSR2)
    assert await exit_codes(nodes) == [7, 7, 7]
    assert leader.err.endswith(f"{HOST} was the cause of 2 attempts\n")


def test_a_failure_a_week_after_a_move_has_not_followed_the_rank():
    history = history_of((1, "a"), (1, "a", True), (1, "b"))
    history.attempts[-1].seconds = 7 * 86400
    assert history.is_on_probation(1, "b")
