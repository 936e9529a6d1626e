"""Data-parallel training that saves checkpoints, and resumes from the last, as for torchrun.

Every RANK has data of its own, so the weights come out right only if each is there exactly once.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
checkpoint = folder / "checkpoint.pt"

dist.init_process_group("gloo")
rank = dist.get_rank()
state = {"step": 0, "weights": torch.zeros(4), "momentum": torch.zeros(4)}
if checkpoint.exists():
    state = torch.load(checkpoint)
print(f"RANK {rank} begins at step {state['step']} as pid {os.getpid()}")

first_step = state["step"]
for step in range(first_step, 60):
    if step == first_step + 7 and os.environ.get("HAS_A_BAD_GPU"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if step == 13:  # Between two checkpoints, so that a failure here loses some work.
        print("at the gate")
        while not (folder / "gate").exists():
            time.sleep(0.01)
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(1000 * rank + step))
    weights = state["weights"].clone().requires_grad_()
    (inputs @ weights - inputs @ torch.arange(4.0)).square().mean().backward()
    dist.all_reduce(weights.grad)
    state["momentum"] = 0.5 * state["momentum"] + weights.grad / dist.get_world_size()
    state["weights"] -= 0.02 * state["momentum"]
    state["step"] = step + 1
    if rank == 0 and state["step"] % 5 == 0:
        torch.save(state, folder / "partial.pt")
        (folder / "partial.pt").replace(checkpoint)

print("weights", json.dumps(state["weights"].tolist()))
dist.barrier()
dist.destroy_process_group()
