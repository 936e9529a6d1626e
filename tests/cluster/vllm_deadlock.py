"""The `sitecustomize` of vLLM's processes. After SIGUSR2, the model's next step deadlocks."""

import signal
import threading


def arm(number, frame):
    import torch

    torch.nn.modules.module.register_module_forward_pre_hook(deadlock)


def deadlock(module, arguments):
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # for ever


signal.signal(signal.SIGUSR2, arm)
