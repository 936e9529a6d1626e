"""An ordinary DDP script, which resumes from the checkpoint in its working directory."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
step = 0
if os.path.exists("checkpoint.pt"):
    step, weights, moments = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

while True:
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    step += 1
    os.write(1, f"stepped {dist.get_rank()} {os.getpid()} {time.monotonic()}\n".encode())
    if dist.get_rank() == 0 and step % 10 == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "partial.pt")
        os.replace("partial.pt", "checkpoint.pt")
    time.sleep(0.05)  # As while a GPU works.
