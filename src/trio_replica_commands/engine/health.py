"""The health checks. Only some of them do work, and so only some notice a frozen rank."""

import math
from dataclasses import dataclass

import msgspec
import trio

from ..http import JSON, Exchange, HTTPError
from .dialects import ApiError, Behaviour, EngineFailed
from .scheduler import Scheduler

_SGLANG_POLL_SECONDS = 1
SHUTTING_DOWN = "the engine is shutting down"


@dataclass
class Status:
    """What this rank knows of itself."""

    loaded: bool = False  # on every rank
    draining: bool = False
    stalled: bool = False  # SGLang: its last health check timed out
    failure: str | None = None


@dataclass
class Health:
    behaviour: Behaviour
    status: Status
    scheduler: Scheduler

    async def vllm_health(self, exchange: Exchange) -> None:
        """It only reads a flag, so it says 200 through a drain and with a frozen rank."""
        if self.status.failure is not None:
            raise HTTPError(503, self.status.failure)
        await exchange.respond(200)

    async def vllm_health_generate(self, exchange: Exchange) -> None:
        async def not_ready(reason: str, message: str) -> None:
            body = {"status": "not_ready", "reason": reason, "message": message}
            await exchange.respond(503, msgspec.json.encode(body), JSON)

        seconds = self._timeout_from(exchange)
        if self.status.draining:
            return await not_ready("probe_failed", SHUTTING_DOWN)
        try:
            with trio.fail_after(seconds):
                await self.scheduler.wait_for_step()
        except trio.TooSlowError:
            await not_ready("probe_timeout", _no_step_in(seconds))
        except EngineFailed as error:
            await not_ready("engine_dead", error.message)
        else:
            await exchange.respond(200)

    def _timeout_from(self, exchange: Exchange) -> float:
        try:
            seconds = float(exchange.query.get("timeout_s", self.behaviour.health_timeout))
        except ValueError:
            seconds = math.nan
        if not seconds > 0:
            message = "timeout_s must be a number of seconds above 0"
            raise ApiError(message, kind="Bad Request", param="timeout_s")
        return seconds

    async def sglang_health(self, exchange: Exchange) -> None:
        if self.behaviour.health_generates:
            return await self.sglang_health_generate(exchange)
        self._require_serving()
        await exchange.respond(200)

    async def sglang_health_generate(self, exchange: Exchange) -> None:
        """It looks for progress once a second, so even an idle engine takes that long."""
        self._require_serving()
        began, seconds = trio.current_time(), self.behaviour.health_timeout
        with trio.move_on_after(seconds) as waiting:
            await self.scheduler.wait_for_step()
        self.status.stalled = waiting.cancelled_caught
        if waiting.cancelled_caught:
            raise HTTPError(503, _no_step_in(seconds))
        polls = (trio.current_time() - began) // _SGLANG_POLL_SECONDS + 1
        await trio.sleep_until(began + polls * _SGLANG_POLL_SECONDS)
        await exchange.respond(200)

    async def sglang_ready(self, exchange: Exchange) -> None:
        """It does no work, and repeats what the last health check found."""
        self._require_serving()
        if self.status.stalled:
            raise HTTPError(503, "the last health check timed out")
        await exchange.respond(200)

    async def sglang_worker_health(self, exchange: Exchange) -> None:
        """Once loaded, a worker says 200 for as long as it lives, whatever has happened."""
        if not self.status.loaded:
            raise HTTPError(503, self.status.failure or "waiting for every rank to join and load")
        await exchange.respond(200)

    def _require_serving(self) -> None:
        if self.status.failure is not None or self.status.draining:
            raise HTTPError(503, self.status.failure or SHUTTING_DOWN)


def _no_step_in(seconds: float) -> str:
    return f"no step passed through every rank within {seconds:g} s"
