"""A helper process has the real error, and its parent knows only that it did not come up."""

import multiprocessing
import multiprocessing.connection
import signal

import model
import torch.distributed as dist
from plan import strikes


def run_engine(pipe):
    if strikes():
        raise ValueError("no room for the cache")
    pipe.send("ready")
    signal.pause()


def start_engine():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    engine = context.Process(target=run_engine, args=[theirs], daemon=True)
    engine.start()
    if ours not in multiprocessing.connection.wait([ours, engine.sentinel]):
        raise RuntimeError("the engine did not come up")


dist.init_process_group("gloo")
try:
    start_engine()
    model.train(lambda step: model.random_batch())
finally:
    dist.destroy_process_group()
