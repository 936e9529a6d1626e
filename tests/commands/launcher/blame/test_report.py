"""`report.json`: what it says about an attempt, and its format."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

from tests.commands.launcher.harness import IDLE, exit_codes, run_folder, shell
from trio_replica_commands.launcher.blame import report_format as format
from trio_replica_commands.launcher.blame.report_merging import write_merged

STORED = Path(__file__).parents[3] / "release" / "report-version-1.json"
CRASHES = shell("trap 'echo OSError: disk full >&2; exit 7' USR2")


def read(folder, attempt=0):
    return json.loads((run_folder(folder) / f"attempt_{attempt}" / "report.json").read_text())


def endings(report):
    return [(rank["ending"], rank["exit_code"], rank["signal"]) for rank in report["ranks"]]


@pytest.mark.slow
async def test_nodes_that_share_a_folder_write_one_whole_report_for_each_attempt(lab, tmp_path):
    finishes = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit 0; " + CRASHES[2]
    nodes = await lab.nodes(3, "--log-dir", tmp_path, "--max-restarts=2", "sh", "-c", finishes)
    pids = [await node.child() for node in nodes]
    os.kill(pids[1], signal.SIGUSR2)
    assert await exit_codes(nodes) == [0, 0, 0]

    first, second, host = read(tmp_path), read(tmp_path, 1), socket.gethostname()
    assert (first["version"], first["outcome"], first["nnodes"]) == (1, "failed", 3)
    assert first["cause"] == {
        "kind": "child",
        "message": f"node 1 on {host}: sh (RANK 1, pid {pids[1]}) exited with code 7",
        "exit_code": 7,
        "node": 1,
        "host": host,
        "rank": 1,
        "error": "OSError: disk full",
        "lines": ["OSError: disk full"],
        "followed": [],
        "evidence": "output",
        "ranks": [1],
        "gave_up_its_seat": False,
    }
    stopped = ("killed", 143, "SIGTERM")
    assert endings(first) == [stopped, ("exited", 7, None), stopped]
    assert [rank["pid"] for rank in first["ranks"]] == pids
    assert [rank["signals_sent"] for rank in first["ranks"]] == [["SIGTERM"], [], ["SIGTERM"]]
    times = [first["started_at"], first["ranks"][1]["ended_at"], second["ended_at"]]
    assert times == sorted(times, key=datetime.fromisoformat)

    assert (second["outcome"], second["cause"], second["attempt"]) == ("succeeded", None, 1)
    assert second["restarts"] == {"spent": 1, "allowed": 2}
    assert endings(second) == [("exited", 0, None)] * 3


@pytest.mark.slow
async def test_a_node_with_a_folder_of_its_own_says_what_it_does_not_know(lab, tmp_path):
    nodes = [await lab.node(n, 3, "--log-dir", tmp_path / str(n), *CRASHES) for n in range(3)]
    pids = [await node.child() for node in nodes]
    os.kill(pids[1], signal.SIGKILL)
    await exit_codes(nodes)
    assert endings(read(tmp_path / "0")) == [
        ("killed", 143, "SIGTERM"),
        ("killed", 137, "SIGKILL"),
        ("unknown", None, None),
    ]


@pytest.mark.slow
async def test_a_lost_node_is_a_cause(lab, tmp_path):
    leader, worker = await lab.nodes(2, "--log-dir", tmp_path, *IDLE)
    await worker.child()
    await leader.child()
    await worker.kill()
    await leader.exit_code()
    cause = read(tmp_path)["cause"]
    assert (cause["kind"], cause["node"], cause["rank"]) == ("node-lost", 1, None)


@pytest.mark.slow
async def test_a_report_that_cannot_be_written_costs_only_a_warning(lab, tmp_path):
    script = 'cd "$0"/*/attempt_0 && mkdir report.json'
    node = await lab.run("--log-dir", tmp_path, "sh", "-c", script, tmp_path)
    assert await node.exit_code() == 0
    assert "cannot write the report" in node.err
    assert not list(tmp_path.glob("*/*/.report/*.tmp"))


def test_nodes_that_write_at_once_lose_nothing_and_a_reader_never_sees_half(tmp_path):
    report = msgspec.json.decode(STORED.read_bytes(), type=format.Report)
    report.ranks = [format.Rank(rank=n, node=n) for n in range(16)]

    def write(node):
        write_merged(tmp_path, report, [format.Rank(rank=node, node=node, host="a", pid=node)])
        json.loads((tmp_path / "report.json").read_text())

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, range(16)))
    merged = json.loads((tmp_path / "report.json").read_text())
    assert [rank["pid"] for rank in merged["ranks"]] == list(range(16))


def test_every_field_of_a_stored_report_is_still_written():
    stored = json.loads(STORED.read_text())
    written = msgspec.to_builtins(msgspec.convert(stored, format.Report))

    def holds(new, old):
        if isinstance(old, dict):
            return all(key in new and holds(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return all(holds(*pair) for pair in zip(new, old, strict=True))
        return new == old

    assert stored["stacks"] and stored["suspects"] and holds(written, stored)


def test_the_manual_explains_every_field():
    manual = (Path(__file__).parents[4] / "docs/launcher/failures.md").read_text()
    kinds = [each for each in vars(format).values() if hasattr(each, "__struct_fields__")]
    fields = {field for kind in kinds for field in kind.__struct_fields__}
    assert len(fields) > 30
    assert {field for field in fields if f"`{field}`" not in manual} == set()
