"""The engine's metrics, under vLLM's names and labels."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._registry = registry = CollectorRegistry()
        labels = {"model_name": model_name, "engine": "0"}

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, labels, registry=registry).labels(**labels)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry).labels(**labels)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            family = Histogram(name, meaning, labels, registry=registry, buckets=buckets)
            return family.labels(**labels)

        self.running = gauge("vllm:num_requests_running", "Sequences in the batch.")
        self.waiting = gauge("vllm:num_requests_waiting", "Sequences waiting for a slot.")
        self.cache_usage = gauge("vllm:kv_cache_usage_perc", "Share of token slots held, 0 to 1.")
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens read.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.first_token = histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token.", _SECONDS
        )
        self.latency = histogram(
            "vllm:e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS
        )
        self.step_tokens = histogram(
            "vllm:iteration_tokens_total", "Tokens generated in one step.", _TOKENS
        )
        finished = Counter(
            "vllm:request_success",
            "Sequences ended, by reason.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self.finished = {
            reason: finished.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "abort")
        }

    def render(self) -> bytes:
        return generate_latest(self._registry)
