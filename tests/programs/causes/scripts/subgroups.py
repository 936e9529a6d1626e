"""A hang that spreads through two groups which overlap.

The bystander waits for the culprit in the first group. It is therefore missing from the second,
where the other RANKs wait for it.
"""

import threading

import torch
import torch.distributed as dist
from plan import BYSTANDER, CULPRIT, RANK, WORLD_SIZE, strikes

shard_is_ready = threading.Event()

dist.init_process_group("gloo")
tensor_ranks = sorted([CULPRIT, BYSTANDER])
data_ranks = [rank for rank in range(WORLD_SIZE) if rank != CULPRIT]
tensor_group, data_group = dist.new_group(tensor_ranks), dist.new_group(data_ranks)
dist.barrier()
for step in range(20):
    if strikes(step):
        shard_is_ready.wait()
    if RANK in tensor_ranks:
        dist.all_reduce(torch.ones(8), group=tensor_group)
    if RANK in data_ranks:
        dist.all_reduce(torch.ones(4), group=data_group)
    if RANK == 0:
        print(f"step {step}")
dist.destroy_process_group()
