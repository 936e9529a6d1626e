"""For tests that run `gloo_checkpoints.py`."""

import json
from pathlib import Path

TRAINING = Path(__file__).with_name("gloo_checkpoints.py")


async def weights_of(nodes):
    return [json.loads(await node.says(r"weights (.*)\n")) for node in nodes]
