"""Imports the module that is named, and prints what that leaves behind and what it computes.

With `seeded`, the script seeds `random` before the import, and not after it.
"""

import json
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings

name, order = sys.argv[1:]
print("was warm:", name in sys.modules)
os.chdir("/")
os.environ["UNREAD"] = "1"
if order == "seeded":
    random.seed(0)
__import__(name)
if order != "seeded":
    random.seed(0)


def with_numpy():
    import numpy

    numpy.random.seed(0)
    return numpy.linalg.svd(numpy.random.rand(8, 8))[1].tolist()


def with_pandas():
    import pandas

    return pandas.Series(with_numpy()).sample(4).cumsum().to_json()


def with_datasets():
    import datasets

    rows = datasets.Dataset.from_dict({"x": with_numpy()}).shuffle()
    return rows.map(lambda row: {"y": row["x"] + random.random()}).to_list()


def with_torch(function=lambda tensor: tensor):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Dropout())
    return [function(layers)(torch.randn(2, 8)).tolist(), torch.get_num_threads()]


def with_dynamo():
    import torch

    return with_torch(torch.compile(backend="aot_eager"))


def with_accelerate():
    import accelerate

    return with_torch(accelerate.Accelerator(cpu=True).prepare)


def with_transformers():
    import torch
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    tokens = torch.randint(50, (2, 8))
    return transformers.GPT2LMHeadModel(config)(tokens, labels=tokens).loss.item()


WORK = {
    "accelerate": with_accelerate,
    "datasets": with_datasets,
    "numpy": with_numpy,
    "pandas": with_pandas,
    "torch": with_torch,
    "torch._dynamo": with_dynamo,
    "transformers": with_transformers,
    "transformers.modeling_utils": with_transformers,
    "transformers.trainer": with_transformers,
}
# The work comes first. It may import more, which a warm child has had from its start.
portrait = {
    "random": random.random(),
    "result": WORK[name](),
    "variables": sorted(os.environ),
    "threads": sorted(thread.name for thread in threading.enumerate()),
    "handlers": [callable(signal.getsignal(number)) for number in range(1, 32)],
    "logging": [logging.root.level, len(logging.root.handlers)],
    "warnings": sorted(map(repr, warnings.filters)),
    "path": sys.path,
}
print("portrait", json.dumps(portrait))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("up", os.getpid())
    time.sleep(600)
