"""The metrics that routers and benchmarks read, under each engine's names and labels."""

import math
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from .model import Sequence

_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_VLLM_BLOCK_TOKENS = 16

_RUNNING = "Sequences in the batch."
_WAITING = "Sequences waiting for a slot."
_USAGE = "Share of token slots held, 0 to 1."
_PROMPT = "Prompt tokens read."
_GENERATED = "Tokens generated."
_FIRST_TOKEN = "From arrival to the first token."
_LATENCY = "From arrival to the last token."


class Load(NamedTuple):
    running: int
    waiting: int
    tokens: int  # held by the running sequences


class Metrics:
    """What the scheduler reports. Each engine's subclass records the part that the real one does.

    Its metrics share some labels. A counter or histogram may add one of its own.
    """

    def __init__(self, labels: dict[str, str], token_slots: int) -> None:
        self._registry = CollectorRegistry()
        self._labels = labels
        self._token_slots = token_slots

    def watch(self, load: Callable[[], Load]) -> None:
        """The gauges are to call `load` whenever they are read."""

    def stepped(self, tokens: int) -> None:
        """A step has made this many tokens."""

    def began(self, sequence: Sequence, seconds: float, streaming: bool) -> None:
        """`sequence` has its first token, this long after its request arrived."""

    def finished(self, sequence: Sequence, seconds: float, streaming: bool) -> None:
        """`sequence` has its last token, this long after its request arrived."""

    def aborted(self) -> None:
        """A sequence's client has left."""

    def _gauge(self, name: str, meaning: str, read: Callable[[], float], **extra: object) -> None:
        labels = self._labels | extra
        Gauge(name, meaning, labels, registry=self._registry).labels(**labels).set_function(read)

    def _counter(self, name: str, meaning: str, *extra: str) -> Callable[..., Counter]:
        family = Counter(name, meaning, [*self._labels, *extra], registry=self._registry)
        return lambda *values: family.labels(*self._labels.values(), *values)

    def _histogram(
        self, name: str, meaning: str, buckets: tuple[float, ...], *extra: str
    ) -> Callable[..., Histogram]:
        names = [*self._labels, *extra]
        family = Histogram(name, meaning, names, registry=self._registry, buckets=buckets)
        return lambda *values: family.labels(*self._labels.values(), *values)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class VllmMetrics(Metrics):
    def __init__(self, model_name: str, token_slots: int) -> None:
        super().__init__({"model_name": model_name, "engine": "0"}, token_slots)
        self._prompt = self._counter("vllm:prompt_tokens", _PROMPT)()
        self._generated = self._counter("vllm:generation_tokens", _GENERATED)()
        self._first = self._histogram("vllm:time_to_first_token_seconds", _FIRST_TOKEN, _SECONDS)()
        self._latency = self._histogram("vllm:e2e_request_latency_seconds", _LATENCY, _SECONDS)()
        self._step = self._histogram("vllm:iteration_tokens_total", "Tokens in a step.", _TOKENS)()
        ended = self._counter("vllm:request_success", "Sequences ended.", "finished_reason")
        self._ended = {reason: ended(reason) for reason in ("stop", "length", "abort")}

        cache = {
            "block_size": _VLLM_BLOCK_TOKENS,
            "num_gpu_blocks": math.ceil(token_slots / _VLLM_BLOCK_TOKENS),
            "engine": 0,
        }
        info = Gauge("vllm:cache_config_info", "The cache's size.", cache, registry=self._registry)
        info.labels(**cache).set(1)

    def watch(self, load: Callable[[], Load]) -> None:
        self._gauge("vllm:num_requests_running", _RUNNING, lambda: load().running)
        self._gauge("vllm:num_requests_waiting", _WAITING, lambda: load().waiting)
        self._gauge("vllm:kv_cache_usage_perc", _USAGE, lambda: load().tokens / self._token_slots)

    def stepped(self, tokens: int) -> None:
        self._generated.inc(tokens)
        self._step.observe(tokens)

    def began(self, sequence: Sequence, seconds: float, streaming: bool) -> None:
        self._prompt.inc(sequence.prompt_tokens)
        self._first.observe(seconds)

    def finished(self, sequence: Sequence, seconds: float, streaming: bool) -> None:
        self._ended[str(sequence.finish_reason)].inc()
        self._latency.observe(seconds)

    def aborted(self) -> None:
        self._ended["abort"].inc()


class SglangMetrics(Metrics):
    """Unlike vLLM, SGLang counts a request's tokens only when it ends."""

    def __init__(self, model_name: str, token_slots: int) -> None:
        super().__init__({"model_name": model_name, "engine_type": "unified"}, token_slots)
        by = "is_streaming"
        self._prompt = self._counter("sglang:prompt_tokens", _PROMPT, by)
        self._generated = self._counter("sglang:generation_tokens", _GENERATED, by)
        self._ended = self._counter("sglang:num_requests", "Sequences finished.", by)
        self._aborted = self._counter("sglang:num_aborted_requests", "Sequences aborted.")()
        self._first = self._histogram(
            "sglang:time_to_first_token_seconds", _FIRST_TOKEN, _SECONDS, by
        )
        self._latency = self._histogram(
            "sglang:e2e_request_latency_seconds", _LATENCY, _SECONDS, by
        )

    def watch(self, load: Callable[[], Load]) -> None:
        slots = self._token_slots
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("sglang:num_running_reqs", _RUNNING, lambda: load().running),
            ("sglang:num_queue_reqs", _WAITING, lambda: load().waiting),
            ("sglang:token_usage", _USAGE, lambda: load().tokens / slots),
            ("sglang:num_used_tokens", "Token slots held.", lambda: load().tokens),
            ("sglang:max_total_num_tokens", "Token slots in all.", lambda: slots),
            ("sglang:page_size", "Token slots in a page.", lambda: 1),
            ("sglang:num_pages", "Pages in all.", lambda: slots),
        ]
        for name, meaning, read in gauges:
            self._gauge(name, meaning, read, tp_rank=0, pp_rank=0, moe_ep_rank=0)

    def began(self, sequence: Sequence, seconds: float, streaming: bool) -> None:
        self._first(str(streaming).lower()).observe(seconds)

    def finished(self, sequence: Sequence, seconds: float, streaming: bool) -> None:
        label = str(streaming).lower()
        self._prompt(label).inc(sequence.prompt_tokens)
        self._generated(label).inc(sequence.tokens)
        self._ended(label).inc()
        self._latency(label).observe(seconds)

    def aborted(self) -> None:
        self._aborted.inc()
