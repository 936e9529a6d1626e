"""`--warm` around real training scripts."""

import ast
import json
import os
import re
import signal
from pathlib import Path

import pytest

import trio_replica_commands
from tests.commands.launcher.harness import exit_codes

pytestmark = pytest.mark.cluster

TRAINING = Path(__file__).with_name("warm_training.py")
GROUP = Path(__file__).with_name("warm_group.py")
PORTRAIT = Path(__file__).with_name("warm_listed.py")
# The hook is read as text, since to import it would put its finder in this process.
HOOK = Path(trio_replica_commands.__file__).parent / "launcher/hook/_trio_replica_hook/imports.py"
LISTED = ast.literal_eval(re.search(r"(?s)\nLISTED = (.*?\))", HOOK.read_text())[1])
ENV = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


async def cold_and_then_warm(lab, module, order, ready):
    node = await lab.run("--warm", "--max-restarts=1", PORTRAIT, module, order, env=ENV)
    pid = await node.child()
    await node.says(ready)
    os.kill(pid, signal.SIGKILL)
    assert await node.exit_code() == 0
    cold, warm = map(json.loads, re.findall(r"portrait (.*)", node.out))
    assert warm == cold
    return node


@pytest.mark.parametrize("module", LISTED)
async def test_a_listed_module_is_the_same_warm_as_cold(lab, module):
    ready = f"the next start is warm:.* {re.escape(module)}[, ]"
    node = await cold_and_then_warm(lab, module, "unseeded", ready)
    assert re.findall(r"was warm: (.*)", node.out) == ["False", "True"]
    assert not re.search("leaves out|starting cold|ahead of time", node.err)


async def test_a_seed_before_the_imports_gives_the_same_numbers(lab):
    """Whether an import draws from `random` depends on what else is installed, such as rich."""
    ready = "leaves out .*random's generator|the next start is warm:.* transformers.trainer"
    await cold_and_then_warm(lab, "transformers.trainer", "seeded", ready)


@pytest.mark.parametrize(
    ("kind", "imported"),
    [("ddp", ["torch._dynamo"]), ("trainer", ["torch._dynamo", "transformers.trainer"])],
)
async def test_a_warm_attempt_repeats_a_cold_ones_steps_exactly(lab, tmp_path, kind, imported):
    options = ["--warm", "--max-restarts=1", TRAINING, kind]
    nodes = await lab.nodes(2, *options, env=ENV, cwd=tmp_path)
    pids = [await node.child() for node in nodes]
    for node in nodes:
        await node.says(f"the next start is warm: .*{imported[-1]}")
    os.kill(pids[1], signal.SIGKILL)
    assert await exit_codes(nodes) == [0, 0]

    for node in nodes:
        assert re.findall(r"imported already: (.*)", node.out) == ["[]", str(imported)]
        steps = re.findall(r"step (\d+) gives (.*)", node.out)
        cold, warm = steps[:13], steps[13:]
        assert warm[:3] == cold[10:]
        assert [step for step, _ in warm] == ["11", "12", "13", "14", "15"]
        assert len({weights for _, weights in cold}) == 13
        assert not re.search("leaves out|starting cold|ahead of time", node.err)


@pytest.mark.parametrize(("dynamo", "is_held"), [("after", "True"), ("before", "False")])
async def test_the_process_group_lives_as_long_warm_as_cold(lab, dynamo, is_held):
    node = await lab.run("--warm", "--max-restarts=1", GROUP, dynamo, env=ENV)
    pid = await node.child()
    await node.says("the next start is warm: .*torch._dynamo")
    os.kill(pid, signal.SIGKILL)
    assert await node.exit_code() == 0
    assert re.findall(r"the group is held: (.*)", node.out) == [is_held, is_held]
    assert not re.search("leaves out|starting cold|ahead of time", node.err)
