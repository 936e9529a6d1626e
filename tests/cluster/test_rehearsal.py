"""The commands of docs/launcher/README.md, as a newcomer types them, with a real PyTorch."""

import os
import re
import shutil
import signal

import pytest

from tests.cluster.lines import block_with
from tests.cluster.stand_ins import path_with_stand_ins
from tests.commands.launcher.harness import exit_codes
from tests.docs import pages

pytestmark = pytest.mark.cluster

PAGE = pages.ROOT / "docs/launcher/README.md"
SCRIPT = pages.ROOT / "docs/examples/train.py"
PATIENCE = 180  # The script takes half a minute on purpose, and imports PyTorch twice.


def assert_shows(shown, output):
    """On the page, `...` is text that is left out. Times, hosts and numbers vary."""
    lines = iter(output.splitlines())
    for line in shown.splitlines():
        parts = re.split(r"\.\.\.|12:00:00|node0|4712|(?<=after step )20", line)
        pattern = ".*".join(map(re.escape, parts))
        if line != "...":
            assert any(re.fullmatch(pattern, each) for each in lines), f"{line}\n\n{output}"


async def test_the_first_command(lab, tmp_path):
    line, _, shown = block_with(PAGE, "$ trio-replica run --local").partition("\n")
    command = ["sh", "-c", f"exec {line.removeprefix('$ ')} 2>&1"]
    node = await lab.spawn(command, env={"PATH": path_with_stand_ins(tmp_path)})
    assert await node.exit_code() == 3
    assert_shows(shown, node.out)


async def test_a_spare_takes_over_and_the_result_is_unchanged(network, lab, tmp_path):
    line = block_with(PAGE, "--rdzv-endpoint 127.0.0.1").strip()
    env = {"PATH": path_with_stand_ins(tmp_path)}

    async def open_terminals(name, *first_words):
        host = network.add_host(name)  # There, the page's own ports are free.
        folder = tmp_path / name
        folder.mkdir()
        shutil.copy(SCRIPT, folder)
        nodes = []
        for words in first_words:
            command = host.command("sh", "-c", f"cd '{folder}' && exec {line} 2>&1")
            nodes.append(await lab.spawn(command, env=env))
            await nodes[-1].says(words)
        return nodes

    job = "waiting for workers", "joined as node 1"
    undisturbed = await open_terminals("undisturbed", *job)
    leader, worker, spare = await open_terminals("disturbed", *job, "standing by as a spare")
    await leader.says("saved step 20", patience=PATIENCE)
    os.kill(int(await worker.says(r"joined as node 1 \(\w+, pid (\d+)\)")), signal.SIGKILL)

    last_loss = r"saved step 100, with loss (\S+)\n"
    loss = await leader.says(last_loss, patience=PATIENCE)
    assert loss == await undisturbed[0].says(last_loss, patience=PATIENCE)
    assert float(loss) < 0.01
    assert await exit_codes([leader, spare, *undisturbed]) == [0] * 4
    assert int(await spare.says(r"RANK 1 starts after step (\d+)")) >= 20
    assert_shows(block_with(PAGE, "restart 1 of 3"), leader.out)
