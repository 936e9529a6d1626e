"""The data-parallel training that the PyTorch scripts share. Only RANK 0 prints."""

import torch
import torch.distributed as dist

weights = torch.zeros(4, requires_grad=True)


def random_batch():
    return torch.randn(8, 4)


def loss_of(batch):
    return (batch @ weights - batch @ torch.arange(4.0)).square().mean()


def update(step, loss):
    weights.data -= 0.1 * weights.grad / dist.get_world_size()
    weights.grad = None
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")


def train_on(batch, step, group=None):
    loss = loss_of(batch)
    if loss.isnan():
        raise FloatingPointError("loss is NaN")
    loss.backward()
    dist.all_reduce(weights.grad, group=group)
    update(step, loss)


def train(fetch, group=None):
    """Train on `fetch(step)`, which returns `None` for an unusable batch."""
    for step in range(20):
        batch = fetch(step)
        if batch is not None:
            train_on(batch, step, group)
    dist.barrier(group)
