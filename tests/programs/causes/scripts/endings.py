"""One exception, and the ways in which scripts report it or fail to exit after it."""

import atexit
import logging
import queue
import sys
import threading
import time
import warnings

import model
import torch.distributed as dist
from plan import CULPRIT, FAULT, RANK, strikes


def fetch_the_batch(step):
    if strikes(step):
        raise ValueError(f"bad batch at step {step}")
    return model.random_batch()


def logged():
    logging.basicConfig(stream=sys.stdout)
    warnings.simplefilter("default", FutureWarning)
    warnings.warn("the option warmup_ratio is deprecated", FutureWarning, stacklevel=1)
    try:
        model.train(fetch_the_batch)
    except Exception:
        logging.exception("training failed")
        sys.exit(1)
    finally:
        dist.destroy_process_group()
        if RANK == CULPRIT:
            time.sleep(2)


def printed():
    try:
        model.train(fetch_the_batch)
    except Exception as error:
        print(error)
        return 1
    finally:
        dist.destroy_process_group()
    return 0


def recorded():
    from torch.distributed.elastic.multiprocessing.errors import record

    record(model.train)(fetch_the_batch)


def exit_handler():
    """The group stays open, so the other RANKs notice nothing."""
    uploads = queue.Queue()
    uploads.put("a checkpoint that nobody will upload")
    atexit.register(uploads.join)
    model.train(fetch_the_batch)


def thread():
    """As with `exit_handler`, but Python waits for a thread that is not a daemon."""
    uploads = queue.Queue()
    threading.Thread(target=uploads.get, name="uploader").start()
    model.train(fetch_the_batch)
    uploads.put(None)


MAINS = {
    "logged": logged,
    "printed": printed,
    "recorded": recorded,
    "exit-handler": exit_handler,
    "thread": thread,
}

dist.init_process_group("gloo")
sys.exit(MAINS[FAULT]())
