"""Chapter 6: chapter 5 on a fake network and a mock clock. Usage: python ch6_testing.py"""

import time
from contextlib import asynccontextmanager
from contextvars import ContextVar
from unittest import mock

import trio
import trio.testing
from ch5_ending import NNODES, Failed, open_replica

MY_RANK = ContextVar("MY_RANK", default=None)


class Network(trio.abc.Listener):
    """Stands in for TCP. There is only one port, so this is its listener too."""

    def __init__(self):
        self.door = None
        self.cables = {}
        self.unplugged = set()

    async def listen(self, port, *, host):
        self.door, self.arrivals = trio.open_memory_channel(0)
        return [self]

    async def accept(self):
        return await self.arrivals.receive()

    async def aclose(self):
        self.arrivals.close()

    async def dial(self, host, port):
        if self.door is None or MY_RANK.get() in self.unplugged:
            raise ConnectionError
        ours, theirs = trio.testing.memory_stream_pair()
        try:
            await self.door.send(theirs)
        except trio.BrokenResourceError:
            raise ConnectionError from None
        self.cables[MY_RANK.get()] = ours, theirs
        return ours

    def unplug(self, worker):
        """From now on nothing gets through, not even the end of the stream."""
        self.unplugged.add(worker)
        for end in self.cables[worker]:
            end.send_stream.send_all_hook = end.send_stream.close_hook = None

    def in_place_of_tcp(self):
        return mock.patch.multiple(trio, open_tcp_listeners=self.listen, open_tcp_stream=self.dial)


@asynccontextmanager
async def running(body):
    """Run `body(replica)` on every rank. Yields the network, and a dict of how ranks ended."""
    network, endings = Network(), {}

    async def node(rank):
        MY_RANK.set(rank)
        try:
            async with open_replica(rank) as replica:
                await body(replica)
            endings[rank] = replica.verdict
        except (Failed, trio.TooSlowError) as error:
            endings[rank] = str(error) or "too slow"

    with network.in_place_of_tcp():
        async with trio.open_nursery() as nursery:
            for rank in range(NNODES):
                nursery.start_soon(node, rank)
            yield network, endings
            nursery.cancel_scope.cancel()


async def idle(replica):
    await trio.sleep_forever()


async def test_a_healthy_replica_keeps_running():
    async with running(idle) as (_, endings):
        await trio.sleep(120)
    assert endings == {}, endings


async def test_a_pulled_cable_ends_every_rank():
    async with running(idle) as (network, endings):
        await trio.sleep(10)
        network.unplug(2)
        await trio.sleep(5)
    lost = "rank 2 went silent"
    assert endings == {0: lost, 1: lost, 2: "rank 0 went silent"}, endings


async def test_two_failures_at_once_get_one_verdict():
    async def workers_fail(replica):
        await trio.sleep(1 if replica.rank else 60)
        raise MemoryError

    async with running(workers_fail) as (_, endings):
        await trio.sleep(3)
    assert endings[0] == endings[1] == endings[2], endings


def main():
    for test, runs in [
        (test_a_healthy_replica_keeps_running, 1),
        (test_a_pulled_cable_ends_every_rank, 1),
        (test_two_failures_at_once_get_one_verdict, 10),  # trio varies the order of tasks.
    ]:
        began = time.perf_counter()
        for _ in range(runs):
            trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))
        print(f"{test.__name__} passed in {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
