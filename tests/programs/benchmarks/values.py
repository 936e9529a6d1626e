"""Collectives that move much data. Each takes a `Replica`."""

import time

from trio_replica._core import link
from trio_replica._wire import messages

BROADCASTS = 20
# Each is 560 KB of JSON.
LISTS = {
    "numbers": lambda: list(range(100_000, 180_000)),
    "records": lambda: [{"id": 100_000 + n, "path": f"part-{n:06}.tar"} for n in range(14_359)],
}


async def cpu_per_broadcast(replica, value):
    await replica.barrier()
    began = time.process_time()
    for _ in range(BROADCASTS):
        await replica.broadcast(value, root=1)
    return (time.process_time() - began) / BROADCASTS


async def gather_addresses(replica):
    """Returns the time at which this rank had them all."""
    address = f"10.0.{replica.rank // 256}.{replica.rank % 256}:29500"
    addresses = await replica.all_gather(address)
    assert addresses == "unread" or addresses[replica.rank] == address
    return time.monotonic()


def receive_long_results_unread():
    """For a process that plays thousands of ranks. It has no room to decode the list for each."""
    decode = link.decode
    link.decode = lambda line: messages.Result("unread") if len(line) > 10_000 else decode(line)
