"""A gloo job with default timeouts comes through an outage, and ends with the right weights."""

import pytest
import trio

from tests.cluster.training import TRAINING, weights_of
from tests.commands.launcher.harness import exit_codes

pytestmark = pytest.mark.cluster


class Job:
    """`options` gives the launcher's options for each node's number."""

    def __init__(self, lab, hosts, folder, options):
        self._lab, self._hosts, self._folder, self._options = lab, hosts, folder, options
        self.nodes = [None] * len(hosts)
        folder.mkdir()

    async def start(self, number):
        line = self._hosts[number].launcher(*self._options(number), TRAINING, self._folder)
        self.nodes[number] = await self._lab.spawn(line)

    async def train_up_to_the_gate(self):
        for number in range(len(self._hosts)):
            await self.start(number)
        for node in self.nodes:
            await node.says("at the gate")

    def open_the_gate(self):
        (self._folder / "gate").touch()

    async def final_weights(self):
        assert await exit_codes(self.nodes) == [0] * len(self.nodes)
        return await weights_of(self.nodes)


async def undisturbed_weights(lab, hosts, folder, options):
    job = Job(lab, hosts, folder / "undisturbed", options)
    await job.train_up_to_the_gate()
    job.open_the_gate()
    weights = await job.final_weights()
    assert weights[0] == pytest.approx([0, 1, 2, 3], abs=0.1)
    return weights


async def test_the_leaders_host_loses_power_and_returns_at_another_address(network, lab, tmp_path):
    def options(number):
        c10d = ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400"]
        return ["--nnodes=3", "--max-restarts=3", *c10d]

    hosts = network.add_hosts(3)
    undisturbed = await undisturbed_weights(lab, hosts, tmp_path, options)
    job = Job(lab, hosts, tmp_path / "disturbed", options)
    await job.train_up_to_the_gate()

    network.cut_power(hosts[0])
    job.open_the_gate()  # The others now hang in their next all_reduce.
    await trio.sleep(60)
    assert [node.running for node in job.nodes] == [False, True, True]
    network.move(hosts[0], "192.0.2.100")
    network.plug_in(hosts[0])
    await job.start(0)

    assert await job.final_weights() == undisturbed
    resumed = [await node.says(r"RANK (\d) begins at step 10 ") for node in job.nodes]
    assert sorted(resumed) == ["0", "1", "2"]
    for node in job.nodes[1:]:
        assert "first failure: node 0 (node0, " in node.err
        assert "went silent" in node.err


async def test_torchruns_default_line_outlasts_15_seconds_of_dropped_packets(
    network, lab, tmp_path
):
    def options(number):
        return ["--nnodes=2", f"--node-rank={number}", "--master-addr=node0", "--master-port=29500"]

    hosts = network.add_hosts(2)
    undisturbed = await undisturbed_weights(lab, hosts, tmp_path, options)
    job = Job(lab, hosts, tmp_path / "disturbed", options)
    await job.train_up_to_the_gate()

    network.vanish(hosts[1])
    job.open_the_gate()
    await trio.sleep(15)
    assert not any("weights" in node.out for node in job.nodes)
    network.plug_in(hosts[1])

    assert await job.final_weights() == undisturbed
    assert [node.out.count("begins at step") for node in job.nodes] == [1, 1]
