"""As in vLLM, a worker process holds the group while the top one idles. One worker deadlocks."""

import asyncio
import multiprocessing
import sys
import threading

from plan import strikes

cache_lock = threading.Lock()


def evict():
    cache_lock.acquire()


def work():
    # The top process has no use for PyTorch.
    import model
    import torch.distributed as dist

    def fetch_the_batch(step):
        if strikes(step):
            with cache_lock:
                evict()
        return model.random_batch()

    dist.init_process_group("gloo")
    model.train(fetch_the_batch)
    dist.destroy_process_group()


async def serve():
    worker = multiprocessing.get_context("spawn").Process(target=work, daemon=True)
    worker.start()
    has_ended = asyncio.Event()
    asyncio.get_running_loop().add_reader(worker.sentinel, has_ended.set)
    await has_ended.wait()
    worker.join()
    return worker.exitcode


if __name__ == "__main__":
    sys.exit(asyncio.run(serve()))
