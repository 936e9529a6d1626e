"""Nodes that share a folder write one `report.json`, in any order and with little work."""

import io
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from tests.commands.launcher.blame.test_report import STORED, read
from tests.commands.launcher.harness import IDLE, PATIENCE, exit_codes
from trio_replica_commands.launcher.blame import report_format as format
from trio_replica_commands.launcher.blame.report_merging import write_merged


def write(folder, node, nnodes, *, blames=1, replica_id="ours", error=None):
    """End an attempt as `node`, which believes that the node it `blames` was lost."""
    report = msgspec.json.decode(STORED.read_bytes(), type=format.Report)
    report.replica_id, report.nnodes = replica_id, nnodes
    report.cause.kind, report.cause.node = "node-lost", blames
    report.suspects = [format.Suspect(blames, blames, "host", "it is silent")]
    report.ranks = [format.Rank(rank=n, node=n) for n in range(nnodes)]
    own = format.Rank(rank=node, node=node, host=f"node{node}", pid=node, error=error)
    write_merged(folder, report, [own])


def outcome(folder):
    """Who is blamed, and whose parts are there."""
    report = json.loads((folder / "report.json").read_text())
    assert report["suspects"][0]["node"] == report["cause"]["node"]
    return report["cause"]["node"], [rank["pid"] for rank in report["ranks"]]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_leaders_cause_stands_whoever_writes_last(tmp_path, order):
    for node in order:
        write(tmp_path, node, 3, blames=[1, 0, 2][node])
    assert outcome(tmp_path) == (1, [0, 1, 2])


@pytest.mark.parametrize("order", [(1, 2), (2, 1)], ids=str)
def test_without_the_leaders_part_a_node_that_heard_it_is_believed(tmp_path, order):
    for node in order:
        write(tmp_path, node, 3, blames=0 if node == 1 else 1)
    assert outcome(tmp_path) == (1, [None, 1, 2])


@pytest.mark.slow
async def test_the_workers_of_a_dead_leader_write_the_report(lab, tmp_path):
    leader, *workers = nodes = await lab.nodes(3, "--log-dir", tmp_path, *IDLE)
    pids = [await node.child() for node in nodes]
    await leader.kill()
    assert await exit_codes(workers) == [1, 1]
    report = read(tmp_path)
    assert (report["cause"]["kind"], report["cause"]["node"]) == ("node-lost", 0)
    assert [rank["pid"] for rank in report["ranks"]] == [None, *pids[1:]]


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """Each file that is opened in the folder."""
    paths, real_open = [], io.open

    def counting_open(file, *args, **kwargs):
        if str(file).startswith(str(tmp_path)):
            paths.append(file)
        return real_open(file, *args, **kwargs)

    monkeypatch.setattr("io.open", counting_open)
    monkeypatch.setattr("builtins.open", counting_open)
    return paths


@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
def test_the_files_opened_grow_linearly_with_the_nodes(tmp_path, opened, at_once):
    nnodes = 120
    threads = nnodes if at_once else 1
    together = threading.Barrier(threads)

    def end(node):
        together.wait(PATIENCE)
        write(tmp_path, node, nnodes, blames=0 if node else 1)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(end, range(nnodes)))
    assert nnodes < len(opened) <= 12 * nnodes
    assert outcome(tmp_path) == (1, list(range(nnodes)))


@pytest.mark.parametrize("stalled", [0, 1])
def test_a_writer_that_stalls_holds_nobody_up_and_undoes_nothing(tmp_path, monkeypatch, stalled):
    has_stalled, may_go_on = threading.Event(), threading.Event()
    real_replace = Path.replace

    def replace(source, target):
        if target.name == "report.json" and not has_stalled.is_set():
            has_stalled.set()
            assert may_go_on.wait(PATIENCE)
        return real_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    blames = [1, 0, 1]
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(write, tmp_path, stalled, 3, blames=blames[stalled])
        assert has_stalled.wait(PATIENCE)
        try:
            for node in {0, 1, 2} - {stalled}:
                write(tmp_path, node, 3, blames=blames[node])
            assert outcome(tmp_path) == (1, [0, 1, 2])  # This stays, if it has died.
        finally:
            may_go_on.set()
        first.result()
    assert outcome(tmp_path) == (1, [0, 1, 2])


@pytest.mark.parametrize("junk", [b"", b"[]", b"\xff"])
def test_a_damaged_report_is_made_again_from_the_parts(tmp_path, junk):
    write(tmp_path, 0, 4)
    (tmp_path / "report.json").write_bytes(junk)
    (tmp_path / ".report/3.json").write_bytes(junk)
    write(tmp_path, 1, 4, blames=0)
    assert outcome(tmp_path) == (1, [0, 1, None, None])


def test_another_replicas_cause_does_not_stand(tmp_path):
    write(tmp_path, 0, 2, replica_id="theirs")
    write(tmp_path, 1, 2, blames=0)
    assert outcome(tmp_path)[0] == 0


def test_a_part_may_name_a_file_that_is_not_utf8(tmp_path):
    write(tmp_path, 0, 2, error="\udcff could not be started")
    write(tmp_path, 1, 2, blames=0)
    assert outcome(tmp_path) == (1, [0, 1])
