"""The llama.cpp example on three hosts, with stand-ins for its two programs.

For the real ones, set LLAMA_CPP to the folder that holds them, and MODEL to a GGUF file.
"""

import json
import os
import signal

import pytest

from tests.cluster.lines import block_with
from tests.cluster.stand_ins import DEPLOY, path_with_stand_ins
from tests.commands.launcher.harness import exit_codes
from tests.docs import pages

pytestmark = pytest.mark.cluster

REAL = os.environ.get("LLAMA_CPP")
IMPATIENT = ["--probe-interval=0.2", "--probe-timeout=3", "--probe-failures=2", "--grace=0.5"]
PATIENCE = 150  # With the example's own times, a frozen worker takes 75 s to notice.


class Job:
    def __init__(self, lab, network, folder):
        self._lab = lab
        self.hosts = network.add_hosts(3)
        path = path_with_stand_ins(folder)
        self._env = {"PATH": f"{REAL}:{path}"} if REAL else {"PATH": path, "MODEL": "model.gguf"}

    async def start(self, *options):
        line = ["sh", DEPLOY / "llama-cpp.sh", "--addr=node0", "--nnodes=3", "--rank=auto"]
        self.nodes = [
            await self._lab.spawn(host.command(*line, *options), env=self._env)
            for host in self.hosts
        ]

    async def is_ready(self, times):
        for node in self.nodes:
            await node.says("every node is ready", times, PATIENCE)

    async def request(self, port, path, *options):
        url = f"http://{self.hosts[0].ip}:{port}{path}"
        return await self._lab.spawn(self.hosts[1].command("curl", "-sSN", url, *options))

    async def ask(self, **body):
        body = {"prompt": "The capital of France is", "temperature": 0, "ignore_eos": True} | body
        return await self.request(8080, "/completion", "-d", json.dumps(body))

    async def answers_with_every_worker(self):
        client = await self.ask(n_predict=8)
        assert await client.exit_code() == 0
        assert json.loads(client.out)["tokens_predicted"] == 8
        for worker in self.hosts[1:]:  # The server answers without them too.
            connections = worker.run("ss", "-Htn", "state", "established", "sport = :50052")
            assert self.hosts[0].ip in connections

    async def worker_pid(self, node, attempt):
        return int(await self.nodes[node].says(r"started rpc-server .* \(pid (\d+)\)", attempt))

    async def stream_through_a_drain(self, tokens):
        client = await self.ask(n_predict=tokens, stream=True)
        await client.says("data: ")
        self.nodes[2].signal(signal.SIGTERM)
        await self.nodes[0].says("draining, because on node 2, the launcher got SIGTERM")
        return client


@pytest.fixture
async def job(lab, network, tmp_path):
    return Job(lab, network, tmp_path)


def tokens_in(client):
    return json.loads(client.out.rpartition("data: ")[2])["tokens_predicted"]


async def test_it_answers_recovers_twice_and_drains(job):
    await job.start(*([] if REAL else [*IMPATIENT, "--drain-delay=6"]))
    await job.is_ready(1)
    await job.answers_with_every_worker()

    os.kill(await job.worker_pid(1, 1), signal.SIGKILL)
    await job.is_ready(2)
    assert "node 1 on node1: rpc-server" in job.nodes[0].last_words()
    await job.answers_with_every_worker()

    os.kill(await job.worker_pid(2, 2), signal.SIGSTOP)
    await job.is_ready(3)
    assert "RANK 2 (node 2 on node2) is stopped by a signal" in job.nodes[0].last_words()
    await job.answers_with_every_worker()

    client = await job.stream_through_a_drain(tokens := 200 if REAL else 50)
    await (await job.request(8081, "/readyz")).says("draining")
    assert await client.exit_code() == 0
    assert tokens_in(client) == tokens
    assert await exit_codes(job.nodes) == [0, 0, 0]


async def test_without_its_drain_delay_it_loses_the_request(job):
    await job.start("--drain-delay=0")
    await job.is_ready(1)
    client = await job.stream_through_a_drain(3000)
    await client.exit_code()
    assert client.out.count("data: ") < 3000
    codes = await exit_codes(job.nodes)
    if REAL and codes == [0, 0, 0]:
        return  # The real server does not abort if the signal comes between two of its reads.
    assert codes == [128 + signal.SIGABRT] * 3
    for node in job.nodes:
        assert "killed by SIGABRT after we sent SIGTERM" in node.last_words()


async def test_the_manuals_line_for_workers_that_start_first(lab, network, tmp_path):
    line = block_with(pages.ROOT / "docs/launcher/serving.md", "--worker-command")
    hosts, env = network.add_hosts(3), {"PATH": path_with_stand_ins(tmp_path)}
    for host in hosts:
        await lab.spawn(host.command("sh", "-c", f"exec {line}"), env=env)
    url = f"http://{hosts[0].ip}:8080/health"
    ask = ["curl", "-fs", "--retry", "60", "--retry-delay", "1", "--retry-all-errors", url]
    assert await (await lab.spawn(hosts[1].command(*ask))).exit_code(PATIENCE) == 0
    for worker in hosts[1:]:
        assert hosts[0].ip in worker.run("ss", "-Htn", "state", "established", "sport = :50052")
