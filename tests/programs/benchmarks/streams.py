"""Every worker sends the leader small reports as fast as it can, over a channel or its peers."""

import asyncio
import itertools
import time
from functools import partial

import msgspec
import trio

from trio_replica import aio, blocking, open_replica

REPORTS_EACH = 4000  # Over twice what a channel has room for, so that senders have to wait.
REPORTS_IN_ALL = 40_000  # At least, so that assembly is a small part of a lone worker's time.
UNTIL_KILLED = 3600


class Stream:
    """One rank's part in a scene."""

    def __init__(self, pipe, scene, rank, nnodes, port, release):
        self.pipe, self.rank, self.port, self.release = pipe, rank, port, release
        self.place = {"addr": f"127.0.0.1:{port}", "rank": rank, "nnodes": nnodes}
        each = max(REPORTS_EACH, REPORTS_IN_ALL // (nnodes - 1))
        if scene == "stream":
            steps, self.expected = range(each), each * (nnodes - 1)
        else:
            steps, self.expected = itertools.count(), 0
        self.reports = ({"step": step, "loss": 0.25} for step in steps)

    def tell_the_rate(self):
        """It is timed from the workers' release until the last report."""
        if self.expected:
            self.pipe.send(self.expected / (time.monotonic() - self.release))


async def play(pipe, system, scene, rank, nnodes, port, release):
    if rank:
        await trio.sleep(max(release - time.monotonic(), 0))
    await PLAYERS[system](Stream(pipe, scene, rank, nnodes, port, release))


async def over_a_channel(open_replica, sleep, stream):
    async with open_replica(**stream.place) as replica:
        progress = replica.channel("progress")
        stream.pipe.send(time.monotonic())
        if stream.rank:
            for report in stream.reports:
                await progress.send(report, to=0)
        else:
            for _ in range(stream.expected):
                await progress.receive()
            stream.tell_the_rate()
        await sleep(UNTIL_KILLED)


def over_a_blocking_channel(stream):
    with blocking.open_replica(**stream.place) as replica:
        progress = replica.channel("progress")
        stream.pipe.send(time.monotonic())
        if stream.rank:
            for report in stream.reports:
                progress.send(report, to=0)
        else:
            for _ in range(stream.expected):
                progress.receive()
            stream.tell_the_rate()
        time.sleep(UNTIL_KILLED)


def over_tcpstore(stream):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", stream.port, is_master=stream.rank == 0, wait_for_workers=False)
    stream.pipe.send(time.monotonic())
    if stream.rank:
        for report in stream.reports:
            store.queue_push("progress", msgspec.json.encode(report))
    else:
        for _ in range(stream.expected):
            msgspec.json.decode(store.queue_pop("progress"))
        stream.tell_the_rate()
    time.sleep(UNTIL_KILLED)


async def over_bare_trio(stream):
    """A line for each report, and a reader for each socket that feeds one memory channel."""
    stream.pipe.send(time.monotonic())
    sending, values = trio.open_memory_channel(1000)

    async def read(connection):
        unfinished = b""
        async for data in connection:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                await sending.send(msgspec.json.decode(line))

    async with trio.open_nursery() as nursery:
        if stream.rank:
            connection = await trio.open_tcp_stream("127.0.0.1", stream.port)
            for report in stream.reports:
                await connection.send_all(msgspec.json.encode(report) + b"\n")
        else:
            await nursery.start(partial(trio.serve_tcp, read, stream.port, host="127.0.0.1"))
            for _ in range(stream.expected):
                await values.receive()
            stream.tell_the_rate()
        await trio.sleep_forever()


def over_an_asyncio_channel(stream):
    asyncio.run(over_a_channel(aio.open_replica, asyncio.sleep, stream))


PLAYERS = {
    "trio-replica": partial(over_a_channel, open_replica, trio.sleep),
    "through `aio`": partial(trio.to_thread.run_sync, over_an_asyncio_channel),
    "through `blocking`": partial(trio.to_thread.run_sync, over_a_blocking_channel),
    "bare trio": over_bare_trio,
    "TCPStore's queue": partial(trio.to_thread.run_sync, over_tcpstore),
}
