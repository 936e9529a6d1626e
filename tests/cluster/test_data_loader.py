"""A script that saves after its step, with real DataLoader workers that a signal would kill."""

import signal

import pytest

pytestmark = pytest.mark.cluster

# The handlers come after the workers, which therefore do not inherit them.
TRAIN = """
import os, signal, time
from torch.utils.data import DataLoader

batches = iter(DataLoader(range(10**9), num_workers=2))
next(batches), next(batches)
asked = []
for number in signal.SIGUSR2, signal.SIGTERM:
    signal.signal(number, lambda number, _: asked.append(signal.Signals(number).name))
print("up", os.getpid(), flush=True)
while True:
    stop = asked.pop() if asked else None
    for _ in range(10):  # more than the workers had prefetched
        next(batches)
        time.sleep(0.02)
    if stop:
        print("saved on", stop, flush=True)
    if stop == "SIGTERM":
        break
"""


async def test_a_script_keeps_its_workers_while_it_saves(lab, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    node = await lab.run(tmp_path / "train.py")
    await node.child()
    node.signal(signal.SIGUSR2)
    await node.says("saved on SIGUSR2")
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert node.out.endswith("saved on SIGTERM\n")
    assert "DataLoader worker" not in node.err
