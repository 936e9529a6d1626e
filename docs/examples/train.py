"""A small DDP job that resumes from its last checkpoint. It needs PyTorch, and no GPU.

Nothing here is particular to trio-replica: torchrun runs it too.
"""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = "checkpoint.pt"  # On several machines, this must be on storage that they all share.
STEPS = 100

dist.init_process_group("gloo")  # The launcher's variables say where and who we are.
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

done = 0
if os.path.exists(CHECKPOINT):
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
print(f"RANK {rank} starts after step {done}")

for step in range(done + 1, STEPS + 1):
    # The data depends only on the step and the rank, so a restart does not change the result.
    torch.manual_seed(step * dist.get_world_size() + rank)
    inputs = torch.randn(16, 4)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.3)  # This leaves you the time to kill a node.

    if rank == 0 and step % 10 == 0:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        # Write and then rename, so that a kill cannot leave half a checkpoint.
        torch.save(saved, f"{CHECKPOINT}.partial")
        os.replace(f"{CHECKPOINT}.partial", CHECKPOINT)
        print(f"saved step {step}, with loss {loss.item():.6f}")

dist.barrier()
dist.destroy_process_group()
