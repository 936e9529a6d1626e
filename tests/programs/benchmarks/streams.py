"""Every worker sends the leader small reports as fast as it can, over a channel or bare trio."""

import itertools
import time
from functools import partial

import msgspec
import trio

from trio_replica import open_replica

REPORTS_EACH = 4000  # Over twice what a channel has room for, so that senders have to wait.


async def play(pipe, system, scene, rank, nnodes, port, release):
    if rank:
        await trio.sleep(max(release - time.monotonic(), 0))
    steps = range(REPORTS_EACH) if scene == "stream" else itertools.count()
    reports = ({"step": step, "loss": 0.25} for step in steps)

    async def count(values):
        """Tell the rate, from the workers' release until the last report."""
        if scene == "stream":
            for _ in range(expected := REPORTS_EACH * (nnodes - 1)):
                await values.receive()
            pipe.send(expected / (time.monotonic() - release))

    role = over_a_channel if system == "trio-replica" else over_bare_trio
    await role(pipe, rank, nnodes, port, reports, count)


async def over_a_channel(pipe, rank, nnodes, port, reports, count):
    async with open_replica(f"127.0.0.1:{port}", rank=rank, nnodes=nnodes) as replica:
        progress = replica.channel("progress")
        pipe.send(time.monotonic())
        if rank:
            for report in reports:
                await progress.send(report, to=0)
        else:
            await count(progress)
        await trio.sleep_forever()


async def over_bare_trio(pipe, rank, nnodes, port, reports, count):
    """A line for each report, and a reader for each socket that feeds one memory channel."""
    pipe.send(time.monotonic())
    sending, values = trio.open_memory_channel(1000)

    async def read(stream):
        unfinished = b""
        async for data in stream:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                await sending.send(msgspec.json.decode(line))

    async with trio.open_nursery() as nursery:
        if rank:
            stream = await trio.open_tcp_stream("127.0.0.1", port)
            for report in reports:
                await stream.send_all(msgspec.json.encode(report) + b"\n")
        else:
            await nursery.start(partial(trio.serve_tcp, read, port, host="127.0.0.1"))
            await count(values)
        await trio.sleep_forever()
