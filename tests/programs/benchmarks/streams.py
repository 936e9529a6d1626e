"""Every worker sends the leader small reports as fast as it can, over a channel or bare trio."""

import itertools
import math
import time

import msgspec
import trio

from trio_replica import open_replica

WARM_UP_SECONDS, TIMED_SECONDS = 1, 3


async def play(pipe, system, scene, rank, nnodes, port, release):
    if rank:
        await trio.sleep(max(release - time.monotonic(), 0))
    role = over_a_channel if system == "trio-replica" else over_bare_trio
    await role(pipe, rank, nnodes, port, reads=scene == "stream")


def reports():
    return ({"step": step, "loss": 0.25} for step in itertools.count())


async def count(pipe, values):
    """Tell the rate that `values` reaches once it is steady, and read on."""
    start, timed = time.monotonic() + WARM_UP_SECONDS, 0
    async for _ in values:
        now = time.monotonic()
        timed += now >= start
        if now >= start + TIMED_SECONDS:
            pipe.send(timed / (now - start))
            start = math.inf


async def over_a_channel(pipe, rank, nnodes, port, reads):
    async with open_replica(f"127.0.0.1:{port}", rank=rank, nnodes=nnodes) as replica:
        progress = replica.channel("progress")
        pipe.send(time.monotonic())
        if rank:
            for report in reports():
                await progress.send(report, to=0)
        await (count(pipe, progress) if reads else trio.sleep_forever())


async def over_bare_trio(pipe, rank, nnodes, port, reads):
    """A line for each report, and a reader for each socket that feeds one memory channel."""
    pipe.send(time.monotonic())
    if rank:
        stream = await trio.open_tcp_stream("127.0.0.1", port)
        for report in reports():
            await stream.send_all(msgspec.json.encode(report) + b"\n")
    sending, values = trio.open_memory_channel(1000)

    async def read(stream):
        unfinished = b""
        async for data in stream:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                await sending.send(msgspec.json.decode(line))

    async with trio.open_nursery() as nursery:
        await nursery.start(lambda **status: trio.serve_tcp(read, port, host="127.0.0.1", **status))
        await count(pipe, values)
