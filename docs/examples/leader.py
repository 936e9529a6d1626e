"""A leader to try a worker against. Once it has worked for some seconds, it asks all to finish."""

import logging
import sys

import trio

from trio_replica import ReplicaError, open_replica


async def lead(seconds):
    async with open_replica("127.0.0.1:29600", rank=0, nnodes=2) as replica:
        await trio.sleep(seconds)
        replica.request_stop("time is up")
        await replica.finish()


logging.basicConfig(level=logging.INFO, format="%(message)s")
try:
    trio.run(lead, float(sys.argv[1]))
except ReplicaError as error:
    sys.exit(f"failed: {error}")
