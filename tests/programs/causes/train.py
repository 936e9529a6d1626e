"""Data-parallel training as written for torchrun, in which one RANK goes wrong.

It does nothing to help a launcher: it has no @record, sends no heartbeat, and only RANK 0 prints.
"""

import argparse
import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("culprit", type=int)
parser.add_argument("--stamp", type=Path, help="a file to create at the moment of the fault")
parser.add_argument("--gloo-timeout", type=float)
args = parser.parse_args()

cache_lock = threading.Lock()


def refill_cache():
    cache_lock.acquire()


def fetch(step):
    """The next batch, or `None` if it is unusable."""
    if step == 5 and rank == args.culprit:
        if args.stamp:
            args.stamp.touch()
        match args.fault:
            case "exception" | "slow-cleanup":
                raise ValueError(f"bad batch at step {step}")
            case "sigkill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                ctypes.memset(0, 0, 1)
            case "deadlock":
                with cache_lock:
                    refill_cache()
            case "gil":
                ctypes.PyDLL(None).sleep(3600)  # A call through PyDLL keeps the GIL.
            case "sigstop":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "skip":
                return None
    return torch.randn(8, 4)


def train(group):
    weights = torch.zeros(4, requires_grad=True)
    for step in range(20):
        inputs = fetch(step)
        if inputs is None:
            continue
        loss = (inputs @ weights - inputs @ torch.arange(4.0)).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
        dist.all_reduce(gradient, group=group)
        weights.data -= 0.1 * gradient / dist.get_world_size()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.barrier(group)


dist.init_process_group("gloo")
rank = dist.get_rank()
try:
    # A short timeout on the default group would also limit the wait for the others' imports.
    timeout = args.gloo_timeout and timedelta(seconds=args.gloo_timeout)
    train(dist.new_group(timeout=timeout) if timeout else None)
finally:
    dist.destroy_process_group()
    if args.fault == "slow-cleanup" and rank == args.culprit:
        time.sleep(2)
