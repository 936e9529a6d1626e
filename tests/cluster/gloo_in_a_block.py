"""A training loop in a blocking replica, fed by forked DataLoader workers. It never finishes."""

import itertools
import os
import signal
import sys

import torch
import torch.distributed as dist

from trio_replica.blocking import open_replica

with open_replica(silence_timeout=5, exit_after=1) as replica:
    store = f"tcp://{replica.leader_host}:{sys.argv[1]}"
    with replica.allow_silence(120):  # Loading libraries holds the GIL.
        dist.init_process_group("gloo", store, rank=replica.rank, world_size=replica.nnodes)
        batches = list(torch.utils.data.DataLoader(range(4), num_workers=2))
    for step, batch in enumerate(itertools.cycle(batches)):
        replica.check()
        if step == 3 and replica.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)  # Its sockets stay open, so gloo sees no error.
        total = batch.clone()
        dist.all_reduce(total)
        print(f"step {step}: {total.item()}", flush=True)
