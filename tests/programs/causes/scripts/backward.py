"""One RANK is stuck in `backward`. The rest wait in their own code, where they need the result."""

import queue
import time

import model
import torch.distributed as dist
from plan import strikes


def wait_for_gradients(work):
    while not work.is_completed():
        time.sleep(0.02)
    work.wait()


dist.init_process_group("gloo")
for step in range(20):
    loss = model.loss_of(model.random_batch())
    if strikes(step):
        # This hook blocks in C, so that no Python frame shows it, as with a kernel that never ends.
        loss.register_hook(queue.SimpleQueue().get)
    loss.backward()
    wait_for_gradients(dist.all_reduce(model.weights.grad, async_op=True))
    model.update(step, loss)
dist.destroy_process_group()
