"""One RANK crashes or hangs as it fetches a batch."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import metrics
import model
import torch.distributed as dist
from plan import BYSTANDER, CULPRIT, FAULT, FAULTY_STEP, RANK, strikes

cache_lock = threading.Lock()
batch_is_ready = threading.Event()


def refill_cache():
    cache_lock.acquire()


def fetch_the_batch(step):
    if FAULT == "after-handled" and RANK == BYSTANDER and step == FAULTY_STEP - 1:
        metrics.upload()
    if strikes(step):
        match FAULT:
            case "exception" | "slow-cleanup" | "after-handled":
                raise ValueError(f"bad batch at step {step}")
            case "nan":
                model.weights.register_hook(lambda gradient: gradient * float("nan"))
            case "early-exit":
                sys.exit(0)
            case "sigkill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                ctypes.memset(0, 0, 1)
            case "deadlock" | "gloo-timeout":
                with cache_lock:
                    refill_cache()
            case "event":
                batch_is_ready.wait()
            case "gil":
                ctypes.PyDLL(None).sleep(3600)  # A call through PyDLL keeps the GIL.
            case "sigstop":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "skip":
                return None
    return model.random_batch()


dist.init_process_group("gloo")
try:
    group = None
    if FAULT == "gloo-timeout":
        # A short timeout on the default group would also limit the wait for the others' imports.
        group = dist.new_group(timeout=timedelta(seconds=3))
    model.train(fetch_the_batch, group)
finally:
    dist.destroy_process_group()
    if FAULT in ("slow-cleanup", "after-handled") and RANK == CULPRIT:
        time.sleep(2)
