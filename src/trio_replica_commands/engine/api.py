"""The engine's HTTP side: its port, which routes each engine has, and which need its key.

The routes that only describe the engine are here too. The others are in `health` and `generating`.
"""

import hmac
import logging
import socket
import time
from contextlib import suppress
from functools import partial

import msgspec
import trio

from trio_replica.launching import Address

from ..http import (
    JSON,
    PROMETHEUS_TEXT,
    Exchange,
    Handler,
    HTTPError,
    Limits,
    open_listeners,
    serve,
)
from .dialects import ApiError, Dialect, render_error
from .generating import Generating
from .health import Health, Status
from .metrics import SglangMetrics, VllmMetrics
from .model import token_id
from .requests import (
    BodyReader,
    ChatRequest,
    CompletionRequest,
    TokenizeRequest,
    check_model,
    parse,
)
from .scheduler import Scheduler
from .settings import Settings

logger = logging.getLogger("trio_replica.engine")

_LIMITS = Limits(body_bytes=4 * 1024 * 1024, connections=4096, keep_alive_seconds=5)
OPEN_FILES = 2 * _LIMITS.connections  # Each may have its body in a temporary file.
_BURST = 256
_TOKENIZE_AT_LEAST = 2**17  # The answer is held until its client reads it, so it needs a bound.

_GET, _POST = ("GET",), ("POST",)
Routes = dict[str, tuple[tuple[str, ...], Handler]]


class CannotListen(Exception):
    """The HTTP port is taken, or the host is not ours."""


class Api:
    def __init__(self, settings: Settings, status: Status) -> None:
        self._settings = settings
        self._options = settings.options
        self._rendezvous = settings.placement.rendezvous
        self._created = int(time.time())
        self._reader = BodyReader()
        metrics = VllmMetrics if settings.dialect is Dialect.VLLM else SglangMetrics
        self._metrics = metrics(self._options.served_names[0], settings.token_slots)
        self.scheduler = Scheduler(self._metrics, max_num_seqs=settings.batch_size)
        self._routes = self._list_routes(status)

    async def open_port(self, nursery: trio.Nursery, what: str) -> None:
        """Start serving in `nursery`. `what` is for the messages."""
        host, port = self._options.host, self._options.port
        try:
            listeners = await open_listeners(host, port)
        except (OSError, UnicodeError) as error:
            raise CannotListen(
                f"cannot serve {what} on {Address(host or '*', port)}: {error}. "
                "Check --host and --port; ranks on one machine need different ports"
            ) from None
        render = partial(render_error, self._settings.dialect)
        server = partial(serve, limits=_LIMITS, render_error=render)
        await nursery.start(server, map(BurstListener, listeners), self._handle)
        for listener in listeners:
            url = f"http://{Address(*listener.socket.getsockname()[:2])}"
            logger.info(f"rank {self._rendezvous.rank} serves {what} at {url}", extra={"url": url})

    def _list_routes(self, status: Status) -> Routes:
        settings = self._settings
        health = Health(settings.behaviour, status, self.scheduler)
        if not self._rendezvous.is_leader:  # Only SGLang's workers open a port.
            paths = "/health", "/health_generate", "/ping"
            return dict.fromkeys(paths, (_GET, health.sglang_worker_health))

        generating = Generating(settings, status, self.scheduler, self._reader)
        common: Routes = {
            "/metrics": (_GET, self._render_metrics),
            "/v1/models": (_GET, self._models),
            "/v1/completions": (_POST, partial(generating.openai, CompletionRequest)),
            "/v1/chat/completions": (_POST, partial(generating.openai, ChatRequest)),
        }
        if settings.dialect is Dialect.VLLM:
            return common | {
                "/health": (_GET, health.vllm_health),
                "/ping": (_GET + _POST, health.vllm_health),
                "/health_generate": (_GET, health.vllm_health_generate),
                "/version": (_GET, self._version),
                "/tokenize": (_POST, self._tokenize),
            }
        return common | {
            "/health": (_GET, health.sglang_health),
            "/health_generate": (_GET, health.sglang_health_generate),
            "/ping": (_GET, health.sglang_ready),
            "/ready": (_GET, health.sglang_ready),
            "/generate": (("POST", "PUT"), generating.native),
            "/model_info": (_GET, self._model_info),
            "/get_model_info": (_GET, self._model_info),
            "/server_info": (_GET, self._server_info),
            "/get_server_info": (_GET, self._server_info),
        }

    def _needs_key(self, path: str) -> bool:
        if self._settings.dialect is Dialect.VLLM:
            return path.startswith("/v1")
        is_open = path.startswith(("/health", "/ready", "/metrics"))
        return self._rendezvous.is_leader and not is_open

    async def _handle(self, exchange: Exchange) -> None:
        if self._options.api_key and self._needs_key(exchange.path):
            self._require_api_key(exchange)
        if exchange.path not in self._routes:
            rank, routes = self._rendezvous.rank, ", ".join(self._routes)
            raise HTTPError(404, f"no route {exchange.path!r}; rank {rank} serves {routes}")
        methods, handler = self._routes[exchange.path]
        exchange.require_method(*methods)
        await handler(exchange)

    def _require_api_key(self, exchange: Exchange) -> None:
        scheme, _, given = exchange.headers.get("authorization", "").partition(" ")
        keys = [key.encode(errors="surrogateescape") for key in self._options.api_key]
        known = any(hmac.compare_digest(given.encode("latin-1"), key) for key in keys)
        if not (known and scheme.lower() == "bearer"):
            raise HTTPError(401, "Unauthorized", headers={"www-authenticate": "Bearer"})

    # What routers and benchmarks ask about the engine and its model

    async def _render_metrics(self, exchange: Exchange) -> None:
        if self._settings.dialect is Dialect.SGLANG and not self._options.enable_metrics:
            raise HTTPError(404, "SGLang has no /metrics without --enable-metrics")
        await exchange.respond(200, self._metrics.render(), PROMETHEUS_TEXT)

    async def _models(self, exchange: Exchange) -> None:
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": self._settings.dialect.lower(),
            "root": self._options.model,
            "max_model_len": self._options.max_model_len,
        }
        cards = [{"id": name, **card} for name in self._options.served_names]
        await _respond(exchange, {"object": "list", "data": cards})

    async def _version(self, exchange: Exchange) -> None:
        await _respond(exchange, {"version": self._settings.behaviour.version})

    async def _tokenize(self, exchange: Exchange) -> None:
        await exchange.respond(200, await self._reader.read(exchange, self._list_tokens), JSON)

    def _list_tokens(self, body: bytes) -> bytes:
        request = parse(body, TokenizeRequest)
        check_model(request.model, self._options.served_names)
        words, max_model_len = request.words(), self._options.max_model_len
        most = max(max_model_len, _TOKENIZE_AT_LEAST)
        if len(words) > most:
            raise ApiError(f"the prompt has {len(words)} tokens; at most {most} can be listed")
        tokens = [token_id(word) for word in words]
        answer = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}
        return msgspec.json.encode({**answer, "token_strs": None})

    async def _model_info(self, exchange: Exchange) -> None:
        await _respond(exchange, {**self._names(), "is_generation": True})

    async def _server_info(self, exchange: Exchange) -> None:
        """SGLang asks its schedulers for part of this, so a frozen rank delays the answer."""
        settings, seconds = self._settings, self._settings.behaviour.health_timeout
        with trio.move_on_after(seconds) as waiting:
            await self.scheduler.wait_for_step()
        if waiting.cancelled_caught:
            raise HTTPError(503, f"the ranks did not answer within {seconds:g} s")
        info = {
            **self._names(),
            "version": settings.behaviour.version,
            "host": self._options.host,
            "port": self._options.port,
            "nnodes": self._rendezvous.nnodes,
            "tp_size": settings.sizes.tensor_parallel_size or 1,
            "pp_size": settings.sizes.pipeline_parallel_size or 1,
            "dp_size": settings.sizes.engines,
            "context_length": self._options.max_model_len,
            "max_running_requests": settings.batch_size,
            "max_total_num_tokens": settings.token_slots,
            "enable_metrics": self._options.enable_metrics,
            "internal_states": [{}],
        }
        await _respond(exchange, info)

    def _names(self) -> dict[str, object]:
        return {
            "model_path": self._options.model,
            "tokenizer_path": self._options.model,
            "served_model_name": self._options.served_names[0],
            "weight_version": "default",
            "disaggregation_mode": "null",
        }


async def _respond(exchange: Exchange, body: object) -> None:
    await exchange.respond(200, msgspec.json.encode(body), JSON)


class BurstListener(trio.abc.Listener[trio.SocketStream]):
    """Takes the connections that are already waiting without letting other tasks run between.

    trio's own listener takes one in each turn of the event loop. With hundreds of streams to feed,
    a turn is so long that a crowd of clients, and any health check behind it, waits for seconds.
    """

    def __init__(self, listener: trio.SocketListener) -> None:
        self._listener = listener
        inner = listener.socket
        self._socket = socket.fromfd(inner.fileno(), inner.family, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._taken = 0

    async def accept(self) -> trio.SocketStream:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._taken < _BURST:
            with suppress(OSError):  # None is waiting, or trio's listener will meet the error too.
                connection, _ = self._socket.accept()
                self._taken += 1
                return trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        self._taken = 0
        return await self._listener.accept()

    async def aclose(self) -> None:
        self._socket.close()
        await self._listener.aclose()
