"""The launcher in place of torchrun, and around a real model."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.cluster.namespaces import open_network
from tests.commands.launcher.harness import exit_codes, http

pytestmark = pytest.mark.cluster

SHARDED_GPT2 = Path(__file__).parents[2] / "docs" / "examples" / "sharded_gpt2.py"


def train(launcher, results):
    results.mkdir()
    with open_network() as network:
        hosts = network.add_hosts(2)
        flags = ["--nnodes=2", "--nproc_per_node=2", f"--master_addr={hosts[0].ip}"]
        flags += ["--master_port=29511", Path(__file__).with_name("gloo_training.py"), results]
        nodes = [
            host.python("-m", *launcher, f"--node_rank={rank}", *flags)
            for rank, host in enumerate(hosts)
        ]
        assert [node.wait() for node in nodes] == [0, 0]
    return [json.loads((results / str(rank)).read_text()) for rank in range(4)]


def test_a_gloo_script_gives_the_same_result_as_under_torchrun(tmp_path):
    theirs = train(["torch.distributed.run"], tmp_path / "theirs")
    ours = train(["trio_replica", "run"], tmp_path / "ours")
    assert ours == theirs
    assert ours[3]["weights"] == pytest.approx([0, 1, 2, 3], abs=0.2)
    assert ours[3]["environ"]["LOCAL_RANK"] == "1"


async def test_a_sharded_model_gives_the_same_text_before_and_after_a_kill(lab):
    prompt, port = "Once upon a time, three", lab.reserve_port()
    whole = await lab.spawn([sys.executable, SHARDED_GPT2, "--whole", prompt])
    assert await whole.exit_code(patience=600) == 0, whole  # It may have to download the model.
    assert whole.out.startswith(prompt)
    assert len(whole.out.split()) > 10

    options = ["--serve", "--max-restarts=1", f"--probe=http://127.0.0.1:{port}/health"]
    env = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}  # The model was fetched above.
    nodes = await lab.nodes(3, *options, SHARDED_GPT2, "--port", port, env=env)
    await nodes[0].says("every node is ready")
    assert await http(port, "/generate", prompt) == (200, whole.out)

    os.kill(int(await nodes[1].says(r"pid (\d+) holds layers 2 to 3")), signal.SIGKILL)
    await nodes[0].says("every node is ready", 2)
    assert await http(port, "/generate", prompt) == (200, whole.out)
    assert "was killed by SIGKILL" in nodes[1].err

    nodes[2].signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [0, 0, 0]
