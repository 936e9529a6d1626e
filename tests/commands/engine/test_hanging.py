"""Whole ranks after a loss, with and without --sim-hang-on-loss, on a simulated cluster."""

import json
import math
import signal
from contextlib import asynccontextmanager

import pytest
import trio

from trio_replica.testing import open_simulation
from trio_replica_commands.engine import api
from trio_replica_commands.engine.node import run_node

HANG = "--sim-hang-on-loss"
LONG = 1000  # seconds: well past every timeout


class Rank:
    def __init__(self, sim, rank, settings):
        self._signals, received = trio.open_memory_channel(math.inf)
        self.exit_code = None
        self.node = sim.start(rank, self._run, settings, received)

    async def _run(self, settings, signals):
        self.exit_code = await run_node(settings, signals)

    def terminate(self):
        self._signals.send_nowait(signal.SIGTERM)


class Engine:
    """Three ranks, and a client on a host of its own."""

    def __init__(self, sim, ranks):
        self._sim = sim
        self.ranks = ranks

    async def exit_codes_after(self, seconds):
        await trio.sleep(seconds)
        return [rank.exit_code for rank in self.ranks]

    async def ask(self, path, body=None):
        """Return the status, and how many seconds the whole answer took."""
        method, data = ("POST", json.dumps(body)) if body else ("GET", "")
        request = f"{method} {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n{data}"
        began = trio.current_time()
        async with await self._sim.connect(port=8000) as stream:
            await stream.send_all(request.encode())
            self.answer = b"".join([piece async for piece in stream])
        return int(self.answer.split()[1]), round(trio.current_time() - began)

    async def complete(self, **fields):
        return await self.ask("/v1/completions", {"prompt": "x", "max_tokens": 999, **fields})


@pytest.fixture
def serving(parse, monkeypatch):
    @asynccontextmanager
    async def serving(flags="", **environ):
        line = f"serve m -n 3 -pp 3 --master-addr node0 --sim-token-time 1 {flags}"
        roles = "--host 0.0.0.0", "-r 1 --headless", "-r 2 --headless"
        settings = [parse(f"{line} {role}", **environ) for role in roles]
        monkeypatch.undo()  # The simulation needs the real `os.environ`, which `parse` replaced.
        monkeypatch.setattr(api, "BurstListener", lambda inner: inner)  # It needs a real socket.
        async with open_simulation(3, seed=1, latency=0) as sim:
            engine = Engine(sim, [Rank(sim, rank, each) for rank, each in enumerate(settings)])
            await sim.assembled()
            await trio.sleep(1)
            yield engine

    return serving


async def after(seconds, action):
    await trio.sleep(seconds)
    action()


async def test_by_default_the_ranks_fail_together(autojump_clock, serving):
    async with serving() as engine:
        engine.ranks[2].node.crash()
        assert await engine.exit_codes_after(1) == [0, 0, None]


async def test_the_leader_says_200_while_a_stream_hangs_for_300_s(autojump_clock, serving):
    async def check_health():
        await trio.sleep(270)
        assert await engine.ask("/health_generate") == (503, 20)
        assert await engine.ask("/health") == (200, 0)

    async with serving(HANG) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(after, 5, engine.ranks[2].node.crash)
            nursery.start_soon(check_health)
            assert await engine.complete(stream=True) == (200, 305)
        assert b"InternalServerError" in engine.answer
        assert await engine.exit_codes_after(LONG) == [0, None, None]
        engine.ranks[1].terminate()
        assert await engine.exit_codes_after(1) == [0, 0, None]


async def test_an_idle_leader_finds_out_only_when_a_request_times_out(autojump_clock, serving):
    async with serving(HANG, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="7") as engine:
        engine.ranks[2].terminate()
        assert await engine.exit_codes_after(LONG) == [None, None, 0]
        assert await engine.ask("/health") == (200, 0)
        assert await engine.complete() == (500, 7)
        assert await engine.exit_codes_after(1) == [0, None, 0]


async def test_a_health_check_that_does_work_starts_the_timeout_too(autojump_clock, serving):
    async with serving(HANG) as engine:
        engine.ranks[2].node.crash()
        await trio.sleep(LONG)
        assert await engine.ask("/health_generate") == (503, 20)
        assert await engine.exit_codes_after(279) == [None, None, None]
        assert await engine.exit_codes_after(2) == [0, None, None]


@pytest.mark.parametrize("is_orderly", [True, False])
async def test_workers_outlive_the_leader_until_they_are_signalled(
    autojump_clock, serving, is_orderly
):
    async with serving(HANG) as engine:
        leader, *workers = engine.ranks
        if is_orderly:
            leader.terminate()
        else:
            leader.node.crash()
        assert await engine.exit_codes_after(LONG) == [0 if is_orderly else None, None, None]
        for worker in workers:
            worker.terminate()
        assert (await engine.exit_codes_after(1))[1:] == [0, 0]


@pytest.mark.parametrize("lost_at", [5, 10, 15])
async def test_a_drain_takes_its_time_whether_the_loss_is_before_or_during_it(
    autojump_clock, serving, lost_at
):
    async with serving(f"{HANG} --shutdown-timeout 50") as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(after, lost_at, engine.ranks[2].node.crash)
            nursery.start_soon(after, 10, engine.ranks[0].terminate)
            assert await engine.complete() == (500, 60)
        assert await engine.exit_codes_after(1) == [0, None, None]


async def test_a_signal_to_every_rank_at_once_leaves_none_hanging(autojump_clock, serving):
    async with serving(f"{HANG} --shutdown-timeout 50") as engine:
        for rank in engine.ranks:
            rank.terminate()
        assert await engine.exit_codes_after(1) == [0, 0, 0]
