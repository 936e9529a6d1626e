"""Jobs that succeed. Each has an episode that lasts until `status --stacks` has looked at it."""

import itertools
import os
import time

import metrics
import model
import torch
import torch.distributed as dist
from plan import CULPRIT, FAULT, RANK, has_been_looked_at, strikes


def evaluate():
    with torch.no_grad():
        while not has_been_looked_at():
            model.loss_of(torch.randn(10_000, 4))


def save_checkpoint():
    with open("checkpoint", "wb", buffering=0) as file:
        while not has_been_looked_at():
            file.write(bytes(64 * 1024))
            os.fsync(file.fileno())
            time.sleep(0.05)  # The storage takes about 1 MB a second.


def all_agree_to_stop():
    votes = torch.tensor([int(has_been_looked_at())])
    dist.all_reduce(votes)
    return votes.item() == dist.get_world_size()


EPISODES = {"evaluation": evaluate, "checkpoint": save_checkpoint, "handled": metrics.upload}
step_seconds = 0.09 if FAULT == "slow" and RANK == CULPRIT else 0.03

dist.init_process_group("gloo")
for step in itertools.count():
    if strikes(step) and FAULT in EPISODES:
        EPISODES[FAULT]()
    time.sleep(step_seconds)  # As if waiting for a GPU.
    model.train_on(model.random_batch(), step)
    if step % 10 == 9 and all_agree_to_stop():
        break
dist.destroy_process_group()
