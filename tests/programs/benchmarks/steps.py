"""Times a print and a small training step, and says both in microseconds on its last line."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.set_num_threads(1)
layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, labels = torch.randn(64, 256), torch.randint(10, (64,))


def step():
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def microseconds(work, count):
    began = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - began) / count * 1e6


microseconds(step, 200)
print(microseconds(step, 4000), microseconds(lambda: print("step", 7), 100_000))
model = optimizer = None  # Gloo can deadlock if a model outlives its group.
dist.destroy_process_group()
