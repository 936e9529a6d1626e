"""The engine's HTTP routes."""

import hmac
import time
from collections.abc import Callable
from functools import partial

import msgspec

from trio_replica._util.http import JSON, Exchange, Handler, HTTPError, Limits

from . import metrics, requests, responses
from .requests import ChatRequest, CompletionRequest, InvalidRequest, Request
from .scheduler import Generation, Scheduler, Unavailable
from .settings import Dialect, EngineSettings

LIMITS = Limits(body_bytes=4 * 1024 * 1024, connections=4096)


class Api:
    """`unavailable` says why this rank is not ready, or returns `None` if it is."""

    def __init__(self, settings: EngineSettings, unavailable: Callable[[], str | None]) -> None:
        self._settings = settings
        self._unavailable = unavailable
        self._created = int(time.time())
        self._metrics = metrics.Metrics(settings.served_names[0])
        self.scheduler = Scheduler(
            self._metrics,
            max_num_seqs=settings.max_num_seqs,
            max_model_len=settings.max_model_len,
        )
        self._routes: dict[str, tuple[str, Handler]] = {"/health": ("GET", self._health)}
        if settings.dialect is Dialect.SGLANG:
            self._routes["/health_generate"] = ("GET", self._health_generate)
        if settings.rendezvous.is_leader:
            self._routes |= {
                "/metrics": ("GET", self._render_metrics),
                "/v1/models": ("GET", self._list_models),
                "/v1/completions": ("POST", partial(self._complete, CompletionRequest)),
                "/v1/chat/completions": ("POST", partial(self._complete, ChatRequest)),
            }

    async def handle(self, exchange: Exchange) -> None:
        if exchange.path not in self._routes:
            rank, routes = self._settings.rendezvous.rank, ", ".join(self._routes)
            raise HTTPError(404, f"no route {exchange.path!r}; rank {rank} serves {routes}")
        method, handler = self._routes[exchange.path]
        exchange.require_method(method)
        if exchange.path.startswith("/v1/"):
            self._require_api_key(exchange)
        try:
            await handler(exchange)
        except Unavailable as error:
            # In mid-stream, the server cuts the response short instead.
            raise HTTPError(503, str(error)) from None

    def _require_api_key(self, exchange: Exchange) -> None:
        scheme, _, given = exchange.headers.get("authorization", "").partition(" ")
        keys = [key.encode(errors="surrogateescape") for key in self._settings.api_keys]
        known = any(hmac.compare_digest(given.encode("latin-1"), key) for key in keys)
        if keys and not (known and scheme.lower() == "bearer"):
            message = "send the engine's --api-key in the header 'Authorization: Bearer KEY'"
            raise InvalidRequest(message, status=401, code="invalid_api_key")

    def _require_ready(self) -> None:
        if (reason := self._unavailable()) is not None:
            raise Unavailable(reason)

    async def _health(self, exchange: Exchange) -> None:
        self._require_ready()
        await exchange.respond(200)

    async def _health_generate(self, exchange: Exchange) -> None:
        self._require_ready()
        if self._settings.rendezvous.is_leader:
            await self.scheduler.wait_for_step()
        await exchange.respond(200)

    async def _render_metrics(self, exchange: Exchange) -> None:
        await exchange.respond(200, self._metrics.render(), metrics.CONTENT_TYPE)

    async def _list_models(self, exchange: Exchange) -> None:
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "trio-replica",
            "root": self._settings.model,
            "max_model_len": self._settings.max_model_len,
        }
        cards = [{"id": name, **card} for name in self._settings.served_names]
        await exchange.respond(200, msgspec.json.encode({"object": "list", "data": cards}), JSON)

    async def _complete(self, kind: type[Request], exchange: Exchange) -> None:
        self._require_ready()
        request = requests.parse(exchange.body, kind)
        names = self._settings.served_names
        if request.model and request.model not in names:
            raise InvalidRequest(
                f"The model `{request.model}` does not exist. This engine has: {', '.join(names)}",
                status=404,
                param="model",
                code="model_not_found",
            )
        sequences = request.sequences(self._settings.model, self._settings.max_model_len)
        answer = responses.Answer(request, request.model or names[0], sequences)
        with self.scheduler.generate(sequences) as generation:
            if request.stream:
                await _stream(exchange, generation, answer)
                return
            pieces: list[list[str]] = [[] for _ in sequences]
            async for deltas in generation:
                for delta in deltas:
                    pieces[delta.choice].append(delta.text)
            await exchange.respond(200, answer.whole(["".join(each) for each in pieces]), JSON)


async def _stream(exchange: Exchange, generation: Generation, answer: responses.Answer) -> None:
    await exchange.start_stream(responses.EVENT_STREAM)
    try:
        opening = answer.opening()  # sent with the first token, which is what clients time
        async for deltas in generation:
            await exchange.send(opening + answer.chunks(deltas))
            opening = b""
    except Unavailable as error:
        # With no [DONE] and no last chunk, even a client that skips this event sees a failure.
        _, body = responses.render_error(HTTPError(503, str(error)))
        await exchange.send(responses.event(body))
        raise
    await exchange.send(answer.closing(), last=True)
