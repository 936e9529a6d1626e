"""Which routes each engine has, and which of them need its key."""

import hmac

from trio_replica_commands.http import Exchange, Handler, HTTPError

from . import metrics
from .dialects import Dialect
from .generating import Generating
from .health import Health, Status
from .information import Information
from .reading import BodyReader
from .scheduler import Scheduler
from .settings import EngineSettings

_GET, _POST = ("GET",), ("POST",)
Routes = dict[str, tuple[tuple[str, ...], Handler]]


def _metrics_for(settings: EngineSettings) -> metrics.Metrics:
    if settings.dialect is Dialect.VLLM:
        return metrics.VllmMetrics(settings.served_names[0], settings.token_slots)
    if settings.enable_metrics:
        return metrics.SglangMetrics(settings.served_names[0], settings.token_slots)
    return metrics.Metrics()


class Api:
    def __init__(self, settings: EngineSettings, status: Status) -> None:
        self._settings = settings
        self._metrics = _metrics_for(settings)
        self.scheduler = Scheduler(self._metrics, max_num_seqs=settings.max_num_seqs)
        self._routes = self._list_routes(status)

    def _list_routes(self, status: Status) -> Routes:
        settings = self._settings
        health = Health(settings.behaviour, status, self.scheduler)
        if not settings.rendezvous.is_leader:  # Only SGLang's workers open a port.
            paths = "/health", "/health_generate", "/ping"
            return dict.fromkeys(paths, (_GET, health.sglang_worker_health))

        reader = BodyReader()
        generating = Generating(settings, status, self.scheduler, reader)
        information = Information(settings, self.scheduler, reader)
        common: Routes = {
            "/metrics": (_GET, self._render_metrics),
            "/v1/models": (_GET, information.models),
            "/v1/completions": (_POST, generating.complete),
            "/v1/chat/completions": (_POST, generating.chat),
        }
        if settings.dialect is Dialect.VLLM:
            return common | {
                "/health": (_GET, health.vllm_health),
                "/ping": (_GET + _POST, health.vllm_health),
                "/health_generate": (_GET, health.vllm_health_generate),
                "/version": (_GET, information.version),
                "/tokenize": (_POST, information.tokenize),
            }
        return common | {
            "/health": (_GET, health.sglang_health),
            "/health_generate": (_GET, health.sglang_health_generate),
            "/ping": (_GET, health.sglang_ready),
            "/ready": (_GET, health.sglang_ready),
            "/generate": (("POST", "PUT"), generating.generate),
            "/model_info": (_GET, information.model_info),
            "/get_model_info": (_GET, information.model_info),
            "/server_info": (_GET, information.server_info),
            "/get_server_info": (_GET, information.server_info),
        }

    def _needs_key(self, path: str) -> bool:
        if self._settings.dialect is Dialect.VLLM:
            return path.startswith("/v1")
        is_open = path.startswith(("/health", "/ready", "/metrics"))
        return self._settings.rendezvous.is_leader and not is_open

    async def handle(self, exchange: Exchange) -> None:
        if self._settings.api_keys and self._needs_key(exchange.path):
            self._require_api_key(exchange)
        if exchange.path not in self._routes:
            rank, routes = self._settings.rendezvous.rank, ", ".join(self._routes)
            raise HTTPError(404, f"no route {exchange.path!r}; rank {rank} serves {routes}")
        methods, handler = self._routes[exchange.path]
        exchange.require_method(*methods)
        await handler(exchange)

    def _require_api_key(self, exchange: Exchange) -> None:
        scheme, _, given = exchange.headers.get("authorization", "").partition(" ")
        keys = [key.encode(errors="surrogateescape") for key in self._settings.api_keys]
        known = any(hmac.compare_digest(given.encode("latin-1"), key) for key in keys)
        if not (known and scheme.lower() == "bearer"):
            raise HTTPError(401, "Unauthorized", headers={"www-authenticate": "Bearer"})

    async def _render_metrics(self, exchange: Exchange) -> None:
        await exchange.respond(200, self._metrics.render(), metrics.CONTENT_TYPE)
