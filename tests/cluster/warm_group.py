"""Says whether Gloo's threads outlive `destroy_process_group`. They do if the group is held."""

import gc
import os
import sys
import time
from pathlib import Path

import torch

if sys.argv[1] == "before":
    import torch._dynamo
torch.manual_seed(0)  # Once `torch._dynamo` is loaded, this imports it.
torch.distributed.init_process_group("gloo")  # And so does this.
torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # This imports `torch._dynamo` too.
torch.distributed.destroy_process_group()
gc.collect()

threads = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
print("the group is held:", "pt_gloo_runloop\n" in threads)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("up", os.getpid())
    time.sleep(600)
