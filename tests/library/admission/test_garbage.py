"""What a visitor cost the leader is freed when it goes, and not at some later collection."""

import gc

import pytest
import trio

from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import JOIN, connect, serving
from tests.library.net.test_tls import server
from trio_replica._net.transport import Transport
from trio_replica.testing import open_simulation

VISITS = {
    "nothing": b"",
    "half a line": b'{"type":',
    "endless line": b"{" + b" " * 100_000,
    "http": b"GET / HTTP/1.1\r\n\r\n",
    "false tls": b"\x16\x03\x01\x00\x04junk",
    "not json": b"{junk\n",
    "another job": JOIN | {"name": "other"},
    "another version": JOIN | {"version": 2},
    "a question": {"type": "query", "version": 1},
    "a seat": JOIN | {"nnodes": 3},
}


@pytest.fixture
def count_transports():
    def count():
        return sum(type(each) is Transport for each in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("tls", [None, server()], ids=["plain", "tls"])
async def test_a_visitor_that_hangs_up_is_freed_at_once(autojump_clock, count_transports, tls):
    async with open_simulation(3) as sim:
        sim.start(0, serving(tls=tls, secret=False))
        for name, visit in VISITS.items():
            peer = await connect(sim, visit)
            await trio.sleep(0.1)
            assert count_transports() <= 1
            await peer.stream.aclose()
            await trio.sleep(1)
            assert count_transports() == 0, name


async def test_so_is_one_that_is_evicted_or_runs_out_of_time(autojump_clock, count_transports):
    async with open_simulation(2, latency=0) as sim:
        sim.start(0, serving())
        strangers = [await connect(sim, b"{") for _ in range(300)]
        await trio.sleep(1)
        assert 256 <= count_transports() < len(strangers)
        await trio.sleep(10)
        assert count_transports() == 0
