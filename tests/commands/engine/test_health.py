"""How long the health checks take and what they notice, on the mock clock."""

from contextlib import asynccontextmanager

import pytest
import trio

from tests.commands.engine.test_scheduler import running, sequence
from trio_replica_commands.engine.dialects import BEHAVIOURS, Dialect
from trio_replica_commands.engine.health import Health, Status
from trio_replica_commands.http import HTTPError


class Probe:
    """Takes an `Exchange`'s place, and notes the status."""

    query = {}  # noqa: RUF012

    async def respond(self, status, *body):
        self.status = status


async def probe(handler):
    began, exchange = trio.current_time(), Probe()
    try:
        await handler(exchange)
    except HTTPError as error:
        exchange.status = error.status
    return exchange.status, pytest.approx(trio.current_time() - began)


@asynccontextmanager
async def in_a_step_of(seconds, dialect):
    async with running((0, seconds)) as scheduler:
        with scheduler.generate([sequence(1)]):
            yield Health(BEHAVIOURS[dialect], Status(loaded=True), scheduler)


async def test_only_vllms_health_generate_notices_a_stalled_rank(autojump_clock):
    async with in_a_step_of(25, Dialect.VLLM) as health:
        assert await probe(health.vllm_health) == (200, 0)
        assert await probe(health.vllm_health_generate) == (503, 20)
        assert await probe(health.vllm_health_generate) == (200, 5)


async def test_sglangs_health_takes_whole_seconds_and_at_most_20(autojump_clock):
    async with in_a_step_of(27.5, Dialect.SGLANG) as health:
        assert await probe(health.sglang_ready) == (200, 0)
        assert await probe(health.sglang_health) == (503, 20)
        assert await probe(health.sglang_ready) == (503, 0)
        assert await probe(health.sglang_health) == (200, 8)
        assert await probe(health.sglang_health) == (200, 1)  # now idle
        assert await probe(health.sglang_ready) == (200, 0)
