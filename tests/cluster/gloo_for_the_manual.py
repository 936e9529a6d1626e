"""Runs a loop from docs/library/outside-trio.md, with real gloo in the parts that it leaves out.

The first argument is the loop's code. Each later one is a fault, as `ATTEMPT:RANK:WHAT`.
"""

import os
import signal
import sys
import time
import weakref

import torch
import torch._dynamo  # The model would import it inside the block, with the GIL held.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CODE, *FAULTS = sys.argv[1:]
STEPS = 5
models = weakref.WeakSet()
real_init = dist.init_process_group


def is_due(what):
    return f"{names['replica'].attempt}:{names['replica'].rank}:{what}" in FAULTS


# For the loop that restarts


def init_process_group(*args, world_size, **options):
    if world_size > 1:
        print(f"attempt {names['replica'].attempt} as rank {names['replica'].rank}")
        if models:
            sys.exit("the last attempt's model is alive, and holds its group open")
        if is_due("die-in-init"):
            time.sleep(1)  # The others are then inside their own init.
            os.kill(os.getpid(), signal.SIGKILL)
    real_init(*args, world_size=world_size, **options)


def train(replica):
    """Each step takes the mean of 1, 2 and 3 from the weight, if every rank takes part."""
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = DistributedDataParallel(layer)
    models.add(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(STEPS):
        replica.check()
        if step == 3:
            do_harm()
        optimizer.zero_grad()
        model(torch.tensor([replica.rank + 1.0])).sum().backward()
        optimizer.step()
    print(f"trained in attempt {replica.attempt}, to a weight of {layer.weight.item():g}")


def do_harm():
    if any(map(is_due, ["raise", "die", "freeze"])):
        time.sleep(0.5)  # The others are then inside gloo, where no `RankLost` reaches them.
    while is_due("dawdle"):  # This rank gets `RankLost`, and no error of gloo's.
        names["replica"].check()
        time.sleep(0.05)
    if is_due("raise"):
        raise ValueError("a bad batch")
    if is_due("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if is_due("freeze"):
        os.kill(os.getpid(), signal.SIGSTOP)


# For the training loop


def join_at_port(port):
    rank = int(os.environ["TRIO_REPLICA_RANK"])
    real_init("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)


def train_one_step():
    dist.all_reduce(torch.ones(1))
    if names["step"] == 0:
        print("training")
    time.sleep(0.02)


def save_checkpoint():
    dist.barrier()
    dist.destroy_process_group()
    print("saved")


dist.init_process_group = init_process_group
names = dict(globals())
exec(CODE, names)
