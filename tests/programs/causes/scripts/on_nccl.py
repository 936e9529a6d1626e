"""Training on the replay of NCCL. PyTorch's own group is set up, but never has a collective."""

import sys
import threading
import time

import metrics
import model
import nccl
import torch.distributed as dist
from plan import BYSTANDER, FAULT, RANK, strikes

GROUP_OPTIONS = {
    "nccl-watchdog": {"timeout": 3},
    "nccl-timeout": {"timeout": 3, "has_watchdog": False},
}
batch_is_ready = threading.Event()


def fetch_the_batch(step):
    if strikes(step):
        if FAULT == "nccl-remote":
            raise ValueError(f"bad batch at step {step}")
        batch_is_ready.wait()
    return model.random_batch()


def log_the_loss():
    while not group.is_done():
        time.sleep(0.02)


def clip_the_gradients():
    while not group.is_done():
        time.sleep(0.02)


def train():
    for step in range(20):
        loss = model.loss_of(fetch_the_batch(step))
        loss.backward()
        group.all_reduce(model.weights.grad)
        # The healthy RANKs first need the result in different places, so no stack is the usual one.
        if RANK == BYSTANDER:
            log_the_loss()
        clip_the_gradients()
        model.update(step, loss)


dist.init_process_group("gloo")
group = nccl.Group(**GROUP_OPTIONS.get(FAULT, {}))
if FAULT == "nccl-watchdog" and RANK == BYSTANDER:
    metrics.upload()
    for shard in range(300):
        print(f"loaded shard {shard}", file=sys.stderr)
try:
    train()
except ValueError:
    group.close()
    time.sleep(2)  # Its cleanup.
    raise
