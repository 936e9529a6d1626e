"""`report.json` in a folder that all hosts share, when a link is cut."""

import json

import pytest

from tests.commands.launcher.harness import exit_codes, shell

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("last", [0, 1], ids=["the leader is last", "the cut-off node is last"])
async def test_a_node_that_is_cut_off_does_not_rewrite_the_cause(network, lab, tmp_path, last):
    hosts, go = network.add_hosts(3), tmp_path / "go"
    # A node writes once its child has gone, and this child waits for the test.
    lingers = f"[ $RANK = {last} ] && trap 'until [ -e {go} ]; do sleep 0.05; done; exit 9' TERM"
    options = ["--addr=node0", "--nnodes=3", "--silence-timeout=3", "--grace=600"]
    nodes = [
        await lab.spawn(
            host.launcher(*options, f"--rank={n}", "--log-dir", tmp_path / "logs", *shell(lingers))
        )
        for n, host in enumerate(hosts)
    ]
    pids = [await node.child() for node in nodes]
    network.unplug(hosts[1])
    assert await exit_codes(node for node in nodes if node is not nodes[last]) == [1, 1]
    go.touch()
    assert await nodes[last].exit_code() == 1
    assert "node 0 (node0" in nodes[1].last_words()  # As far as it can tell, the leader is lost.

    [file] = tmp_path.glob("logs/*/attempt_0/report.json")
    report = json.loads(file.read_text())
    cause = report["cause"]
    assert (cause["kind"], cause["node"], cause["host"]) == ("node-lost", 1, "node1")
    assert [rank["pid"] for rank in report["ranks"]] == pids
    assert report["ranks"][last]["exit_code"] == 9
