"""The lines of docs/launcher/serving.md around a real vLLM on two hosts.

Each line is taken through a prompt and the page's four faults. This needs root, and is skipped
without the two variables, as it is in CI. With the lines side by side, it takes about 7 minutes::

    VLLM=/path/to/bin/vllm MODEL=/path/to/SmolLM2-135M-Instruct \\
      pytest --cluster -n 2 tests/cluster/test_vllm.py

VLLM is the `vllm` program of a build for the CPU, and `FOR_THE_CPU` is added to each line. The
namespaces have no route out, so download the model first. For the deadlock, a `sitecustomize` makes
the model's next step take one lock twice.

For the page's column "vLLM alone", each fault came during a stream, and vLLM was then watched for
60 s. While the page's times were taken, the machine's two cores ran a second replica too.

vLLM's own build for x86 CPUs fetches triton-cpu from GitHub. Ours, of 0.36.0, was put together from
PyPI's files alone. It has PyTorch 2.13 for the CPU, numba, vLLM's `requirements/common.txt` less
Triton, and vLLM's wheel without its dependencies. Two lines of `vllm/platforms/cpu.py` were
changed, so that x86 gets the model runner that other CPUs use without Triton. That runner's kernels
were compiled from `csrc/cpu` in the source distribution, with `-mavx2 -DVLLM_STANDALONE_CPU_MRV2
-DVLLM_NUMA_DISABLED`, for a head size of 64 and without oneDNN. The code that starts, watches and
stops vLLM's processes is unchanged.

The data-parallel line has a `--drain-delay`, since on SIGTERM a vLLM API server waits for the
engines that it started itself, and not for its requests. In 0.36, with no delay, every node exits
with 0 in each of these cases:

- By default there is one API server for each engine. Their parent started the engines, so they wait
  for nothing, and every stream ends with an error at once.
- With `--api-server-count 1`, the server waits only for the leader's own engines. A stream on
  another node's engine ends with an error once those have exited.
- With `VLLM_USE_RUST_FRONTEND=1`, which vLLM calls experimental, such a stream finishes.
"""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from tests.cluster.lines import block_with
from tests.cluster.stand_ins import path_with_stand_ins
from tests.commands.launcher.harness import alive
from tests.docs import pages
from trio_replica_commands.launcher.processes import family_of

pytestmark = [pytest.mark.cluster, pytest.mark.needs_variables("VLLM", "MODEL")]

SERVING = pages.ROOT / "docs/launcher/serving.md"
DEADLOCK = Path(__file__).with_name("vllm_deadlock.py")
DEADLOCKED_LINE = DEADLOCK.read_text().splitlines().index("    lock.acquire()  # for ever") + 1
PATIENCE = 400  # On a busy machine, noticing a deadlock and starting again takes minutes.
TOKENS = 100

FOR_THE_CPU = "--enforce-eager --kv-cache-memory-bytes 200000000 --max-model-len 4096"
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "eth0",
    # A scheduler would give these.
    "TRIO_REPLICA_ADDR": "node0",
    "TRIO_REPLICA_NNODES": "2",
}


class Replica:
    def __init__(self, lab, network, folder, parallelism):
        self._lab = lab
        self._hosts = network.add_hosts(2)
        self._engines = [0, 1] if parallelism == "data" else [0]
        line = block_with(SERVING, f"--{parallelism}-parallel-size '{{nnodes}}'").strip()
        self._line = f"{line.replace('MODEL', shlex.quote(os.environ['MODEL']))} {FOR_THE_CPU}"

        path = path_with_stand_ins(folder)
        (folder / "vllm").unlink()
        (folder / "vllm").symlink_to(Path(os.environ["VLLM"]).absolute())
        # There, the deadlock counts as a library's code, as one of vLLM's own would.
        packages = folder / "site-packages"
        packages.mkdir()
        shutil.copy(DEADLOCK, packages / "sitecustomize.py")
        python_path = filter(None, [str(packages), os.environ.get("PYTHONPATH")])
        self._env = VARIABLES | {"PATH": path, "PYTHONPATH": os.pathsep.join(python_path)}

    async def start(self):
        self.nodes = []
        for rank, host in enumerate(self._hosts):
            env = self._env | {"TRIO_REPLICA_RANK": str(rank), "VLLM_HOST_IP": host.ip}
            command = host.command("sh", "-c", f"exec {self._line}")
            self.nodes.append(await self._lab.spawn(command, env=env))

    async def answers_in_attempt(self, number):
        for node in self.nodes:
            await node.says(f"attempt {number}\n(?s:.*)every node is ready", patience=PATIENCE)
        for client in await self.stream_from_each_engine(8):
            assert await tokens_received(client) == 8

    async def stream_from_each_engine(self, tokens):
        url = f"http://{self._hosts[0].ip}:8000/v1/completions"
        body = {"prompt": "The capital of France is", "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        curl = ["curl", "-sSN", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
        clients = []
        for engine in self._engines:
            command = self._hosts[1].command(*curl, "-H", f"X-data-parallel-rank: {engine}")
            clients.append(await self._lab.spawn(command))
        for client in clients:
            await client.says(" Paris")
        return clients

    def processes(self, node):
        return family_of(self.nodes[node].pid)

    def worker_process(self, node):
        titles = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in self.processes(node)}
        [worker] = [pid for pid, title in titles.items() if title.startswith("VLLM::Worker")]
        return worker

    async def drains_on_a_signal_to(self, signalled):
        processes = self.processes(0) + self.processes(1)
        clients = await self.stream_from_each_engine(TOKENS)
        self.nodes[signalled].signal(signal.SIGTERM)
        await self.nodes[0].says(f"draining, because on node {signalled}, the launcher got SIGTERM")
        assert all(client.running for client in clients)
        for client in clients:
            assert await tokens_received(client) == TOKENS
        for node in self.nodes:
            assert await node.exit_code(PATIENCE) == 0
            assert "killing them" not in node.err.partition("draining, because")[2]
        assert not any(map(alive, processes))


async def tokens_received(client):
    assert await client.exit_code() == 0
    *_, last_chunk, end = client.out.split("data: ")
    assert end.strip() == "[DONE]" and '"error"' not in client.out
    return json.loads(last_chunk)["usage"]["completion_tokens"]


@pytest.fixture(params=["pipeline", "data"])
async def replica(lab, network, tmp_path, request):
    return Replica(lab, network, tmp_path, request.param)


async def test_it_answers_recovers_twice_and_drains_from_either_node(replica):
    await replica.start()
    await replica.answers_in_attempt(0)

    os.kill(replica.worker_process(1), signal.SIGKILL)
    await replica.answers_in_attempt(1)
    for node in replica.nodes:
        assert node.last_words().startswith("first failure: node 1 on node1: vllm (RANK 1,")

    os.kill(replica.worker_process(1), signal.SIGUSR2)
    await replica.answers_in_attempt(2)
    for node in replica.nodes:
        assert "the suspect is RANK 1\n" in node.last_words()
        assert f"; it is at deadlock, sitecustomize.py:{DEADLOCKED_LINE}\n" in node.last_words()

    await replica.drains_on_a_signal_to(1)

    await replica.start()
    await replica.answers_in_attempt(0)
    await replica.drains_on_a_signal_to(0)
