"""The HTTP launcher, unchanged, on a simulated cluster. Needs pytest-trio, hypercorn and httpx."""

import contextlib
import itertools
from signal import SIGTERM

import http_launcher
import httpx
import pytest
import trio

from trio_replica.testing import open_simulation

NNODES = 3
FAULTS = ["crash", "power_off", "freeze", "partition", "slow", "dns", "sigterm"]
# The three shards have "a" 4, 2 and 1 times, so a shard that is missing or doubled shows.
CORPUS = "a a a  a a b  a b b  a b c"
COUNTS = {"a": 7, "b": 4, "c": 1}
PATIENCE = 120  # Seconds after which a request counts as hung.


def arguments(directory):
    corpus = directory / "corpus.txt"
    corpus.write_text(CORPUS)
    return str(corpus), str(directory / "state.json"), "0.0.0.0:8000"


async def get(path, host="node0"):
    # There is no TLS here, and loading the certificates would take longer than the request.
    async with httpx.AsyncClient(timeout=PATIENCE, trust_env=False, verify=False) as client:
        return await client.get(f"http://{host}:8000{path}")


async def expect(status, path, host="node0"):
    response = await get(path, host)
    assert response.status_code == status, f"{host}{path} gave {response.status_code}"
    return response.json()


@contextlib.asynccontextmanager
async def serving(directory, ranks=range(NNODES)):
    """Yield the nodes, and a function that starts another."""
    async with open_simulation(NNODES) as sim:

        def start(rank):
            return sim.start(rank, http_launcher.main, *arguments(directory))

        nodes = [start(rank) for rank in ranks]
        await trio.sleep(5)
        yield nodes, start


async def test_the_leader_answers_from_every_shard(autojump_clock, tmp_path):
    async with serving(tmp_path):
        assert await expect(200, "/count/a") == {"count": 7, "serial": 1}
        assert await expect(200, "/count/z") == {"count": 0, "serial": 2}
        assert await expect(200, "/health", "node2") == {"rank": 2}
        await expect(404, "/count/a", "node2")


async def test_a_loss_gives_503_at_once_and_until_the_restart(autojump_clock, tmp_path):
    async with serving(tmp_path) as (nodes, start):
        with trio.fail_after(0.4):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(expect, 503, "/count/a")
                await trio.sleep(0.2)
                nodes[2].crash()

        await trio.sleep(60)
        await expect(503, "/count/a")
        await expect(503, "/health")

        start(2)
        await trio.sleep(10)
        assert await expect(200, "/count/a") == {"count": 7, "serial": 1}


async def test_a_new_leader_goes_on_from_the_last_serial_number(autojump_clock, tmp_path):
    async with serving(tmp_path) as (nodes, start):
        await expect(200, "/count/a")
        nodes[0].power_off()
        start(0)
        await trio.sleep(30)
        assert await expect(200, "/count/a") == {"count": 7, "serial": 2}


async def test_a_spare_takes_over_a_shard(autojump_clock, tmp_path):
    async with serving(tmp_path, ["auto"] * NNODES) as (nodes, start):
        spare = start("auto")
        await trio.sleep(1)
        await expect(503, "/health", spare.host)

        nodes[1].crash()
        await trio.sleep(5)
        assert await expect(200, "/health", spare.host) == {"rank": 1}
        assert await expect(200, "/count/a") == {"count": 7, "serial": 1}


@pytest.mark.parametrize("asked", [0, 2])
async def test_a_drain_finishes_old_requests_and_refuses_new(autojump_clock, tmp_path, asked):
    async with serving(tmp_path) as (nodes, _):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expect, 200, "/count/a")
            await trio.sleep(0.1)
            nodes[asked].send_signal(SIGTERM)
            await trio.sleep(0.1)
            await expect(503, "/count/a")
        with trio.fail_after(2):
            for node in nodes:
                await node.wait()


class Client:
    """Makes a request every few seconds. Each answer must be right, or else a 503."""

    def __init__(self):
        self.serials = set()
        self.unanswered = []  # when each request began that ran out of patience
        self.stopping = False

    async def run(self):
        words = itertools.cycle(COUNTS)
        async with trio.open_nursery() as nursery:
            while not self.stopping:
                nursery.start_soon(self.request, next(words))
                await trio.sleep(5)

    async def request(self, word):
        began = trio.current_time()
        try:
            response = await get(f"/count/{word}")
        except httpx.ReadTimeout:
            self.unanswered.append(began)
        except httpx.TransportError:
            pass  # The leader's process or machine is down.
        else:
            assert response.status_code in (200, 503), f"a request got {response.status_code}"
            if response.status_code == 200:
                self.check(word, response.json())

    def check(self, word, answer):
        assert answer["count"] == COUNTS[word], f"a wrong count for {word!r}: {answer}"
        assert answer["serial"] not in self.serials, f"a serial number came twice: {answer}"
        self.serials.add(answer["serial"])


def excuses(fault, began):
    """Whether this fault kept the leader's machine from answering a request that began then."""
    if fault.kind not in ("freeze", "power_off") or fault.host != "node0":
        return False
    ended = fault.time
    if fault.kind == "freeze":
        ended += fault.seconds
    return fault.time <= began + PATIENCE and began <= ended


@pytest.mark.replica_seeds(2)  # For more, pass --replica-seeds 200.
@pytest.mark.parametrize("spares", [0, 1])
async def test_chaos(autojump_clock, tmp_path, spares):
    async with open_simulation(NNODES) as sim:
        client, args = Client(), arguments(tmp_path)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.run)
            result = await sim.chaos(http_launcher.main, *args, faults=FAULTS, spares=spares)
            client.stopping = True

        for began in client.unanswered:
            excused = any(excuses(fault, began) for fault in result.faults)
            assert excused, f"a request hung on a healthy machine, from {began:.0f} s on"

        await trio.sleep(30)  # The shards take a while to load.
        client.check("a", await expect(200, "/count/a"))
