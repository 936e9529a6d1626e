"""The routes at which routers and benchmarks ask what an engine is."""

import time

import msgspec

from trio_replica._util.http import JSON, Exchange

from .settings import EngineSettings


class Information:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._created = int(time.time())

    async def models(self, exchange: Exchange) -> None:
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": self._settings.dialect.lower(),
            "root": self._settings.model,
            "max_model_len": self._settings.max_model_len,
        }
        cards = [{"id": name, **card} for name in self._settings.served_names]
        await _respond(exchange, {"object": "list", "data": cards})

    async def version(self, exchange: Exchange) -> None:
        await _respond(exchange, {"version": self._settings.behaviour.version})


async def _respond(exchange: Exchange, body: object) -> None:
    await exchange.respond(200, msgspec.json.encode(body), JSON)
