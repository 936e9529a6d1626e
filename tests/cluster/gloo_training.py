"""Data-parallel training, as written for torchrun."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + dist.get_rank())
for _ in range(20):
    inputs = torch.randn(8, 4)
    optimizer.zero_grad()
    (model(inputs).squeeze() - inputs @ torch.arange(4.0)).square().mean().backward()
    optimizer.step()

prefixes = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_", "MASTER_", "OMP_", "TORCH_NCCL_")
elastic = [f"TORCHELASTIC_{name}" for name in ("RESTART_COUNT", "MAX_RESTARTS", "RUN_ID")]
result = {
    "weights": model.module.weight.flatten().tolist(),
    "environ": {k: v for k, v in os.environ.items() if k.startswith((*prefixes, *elastic))},
}
Path(sys.argv[1], str(dist.get_rank())).write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
