"""The routes at which routers and benchmarks ask about the engine and its model."""

import time

import msgspec
import trio

from trio_replica_commands.http import JSON, Exchange, HTTPError

from . import model, requests
from .errors import ApiError
from .reading import BodyReader
from .scheduler import Scheduler
from .settings import EngineSettings

_TOKENIZE_AT_LEAST = 2**17  # The answer is held until its client reads it, so it needs a bound.


class Information:
    def __init__(self, settings: EngineSettings, scheduler: Scheduler, reader: BodyReader) -> None:
        self._scheduler = scheduler
        self._reader = reader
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

    async def tokenize(self, exchange: Exchange) -> None:
        await exchange.respond(200, await self._reader.read(exchange, self._tokenize), JSON)

    def _tokenize(self, body: bytes) -> bytes:
        request = requests.parse(body, requests.TokenizeRequest)
        requests.check_model(request.model, self._settings.served_names)
        words, max_model_len = request.words(), self._settings.max_model_len
        if len(words) > (most := max(max_model_len, _TOKENIZE_AT_LEAST)):
            raise ApiError(f"the prompt has {len(words)} tokens; at most {most} can be listed")
        tokens = [model.token_id(word) for word in words]
        answer = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}
        return msgspec.json.encode({**answer, "token_strs": None})

    async def model_info(self, exchange: Exchange) -> None:
        await _respond(exchange, {**self._names(), "is_generation": True})

    async def server_info(self, exchange: Exchange) -> None:
        """SGLang asks its schedulers for part of this, so a frozen rank delays the answer."""
        settings = self._settings
        with trio.move_on_after(seconds := settings.behaviour.health_timeout) as waiting:
            await self._scheduler.wait_for_step()
        if waiting.cancelled_caught:
            raise HTTPError(503, f"the ranks did not answer within {seconds:g} s")
        info = {
            **self._names(),
            "version": settings.behaviour.version,
            "host": settings.host,
            "port": settings.port,
            "nnodes": settings.rendezvous.nnodes,
            "tp_size": settings.sizes.tensor,
            "pp_size": settings.sizes.pipeline,
            "dp_size": settings.sizes.data,
            "context_length": settings.max_model_len,
            "max_running_requests": settings.max_num_seqs,
            "max_total_num_tokens": settings.token_slots,
            "enable_metrics": settings.enable_metrics,
            "internal_states": [{}],
        }
        await _respond(exchange, info)

    def _names(self) -> dict[str, object]:
        return {
            "model_path": self._settings.model,
            "tokenizer_path": self._settings.model,
            "served_model_name": self._settings.served_names[0],
            "weight_version": "default",
            "disaggregation_mode": "null",
        }


async def _respond(exchange: Exchange, body: object) -> None:
    await exchange.respond(200, msgspec.json.encode(body), JSON)
