"""What one rank of the engine was asked to be."""

import logging
import os
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..options import Given, UsageError, any_seconds, flag, seconds, switch, whole_number
from ..plumbing import MAX_PORT, quoted
from ..security import SecurityOptions
from .dialects import BEHAVIOURS, KILLED, Behaviour, Dialect
from .faults import Faults, read_faults, true_or_false
from .placement import NodeOptions, ParallelOptions, Placement, place

T = TypeVar("T")

logger = logging.getLogger("trio_replica.engine")

_MAX_MODEL_LEN = 32768


def _model_name(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{quoted(text)} cannot be a model's name")
    return text


def _token_count(text: str) -> int:
    if text in ("auto", "-1"):
        return _MAX_MODEL_LEN
    units = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM]?)", text)
    count = int(float(match[1]) * units[match[2]]) if match else 0
    if count < 1:
        raise ValueError(f"give a number of tokens, such as 8192 or 32K, not {quoted(text)}")
    return count


def _not_empty(texts: list[str]) -> tuple[str, ...]:
    return tuple(text for text in texts if text)


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineOptions:
    model: str = flag(
        "synthetic",
        _model_name,
        "NAME",
        "Must be the same on every rank. [default: synthetic]",
        aliases=["--model-path"],
    )
    served_model_name: tuple[str, ...] = flag(
        (), _not_empty, "NAME...", "The model's names in the API.", repeated=True
    )
    host: str | None = flag(
        None,
        lambda text: text.strip("[]") or None,
        "HOST",
        "Where to serve HTTP. [default: all interfaces; SGLang: 127.0.0.1]",
    )
    port: int = flag(  # `read_settings` fills in the engine's own default.
        None,
        whole_number(0, MAX_PORT),
        "PORT",
        "The HTTP port. 0 takes a free one, which the log names. [default: 8000; SGLang: 30000]",
    )
    api_key: tuple[str, ...] = flag(
        (),
        _not_empty,
        "KEY...",
        "Clients must send one of these. vLLM also reads $VLLM_API_KEY, and guards only /v1. "
        "SGLang guards all but health checks, /ready and /metrics.",
        repeated=True,
    )
    max_model_len: int = flag(
        _MAX_MODEL_LEN,
        _token_count,
        "N",
        "The most tokens in a prompt and its answer.",
        aliases=["--context-length"],
    )
    max_num_seqs: int = flag(
        256,
        whole_number(1),
        "N",
        "The size of a batch; further requests wait.",
        aliases=["--max-running-requests"],
    )
    shutdown_timeout: float | None = flag(
        None,
        any_seconds,
        "SECONDS",
        "How long requests may run after SIGTERM. [default: 0; SGLang: no limit]",
    )
    enable_metrics: bool = switch("SGLang: without it, /metrics is 404.")
    config: str | None = flag(
        None,
        str,
        "FILE",
        "A YAML file of up to 64 KiB, with lines such as `port: 8000`. The command line wins. "
        "As in both engines, --config=FILE reads nothing.",
    )

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)


@dataclass(frozen=True, kw_only=True)
class Settings:
    dialect: Dialect
    behaviour: Behaviour
    options: EngineOptions
    sizes: ParallelOptions
    placement: Placement
    faults: Faults
    security: SecurityOptions
    tls: ssl.SSLContext | None
    further_ranks_tls: ssl.SSLContext | None

    @property
    def batch_size(self) -> int:
        """Each data-parallel engine has a batch of its own, and they step together."""
        return self.options.max_num_seqs * self.sizes.engines

    @property
    def token_slots(self) -> int:
        """The size of the cache, which has room for a full batch of the longest sequences."""
        return self.batch_size * self.options.max_model_len


def read_settings(
    dialect: Dialect, flags: Mapping[str, list[str]], ignored: Sequence[str]
) -> Settings:
    """Raises `CommandError`."""
    # To a real engine an empty value is not unset: `--node-rank "$UNSET"` must fail here too.
    given = Given({})
    for name, texts in flags.items():
        given.put(name, texts, source=name)
    given.fall_back("--host", [BEHAVIOURS[dialect].host], source="--host")
    given.fall_back("--port", [str(BEHAVIOURS[dialect].port)], source="--port")
    if dialect is Dialect.VLLM:
        given.fall_back_on_variable("--api-key", "VLLM_API_KEY")

    options, sizes = given.read(EngineOptions), given.read(ParallelOptions)
    placement = place(dialect, given.read(NodeOptions), sizes, ignored)
    faults = read_faults(flags, placement.ranks, placement.rendezvous.nnodes)

    security = Given(flags).read(SecurityOptions)
    is_leader, has_further_ranks = placement.rendezvous.is_leader, len(placement.ranks) > 1
    if is_leader and has_further_ranks and security.tls_cert and not security.tls_ca:
        raise UsageError("a head's own engines dial it as workers do, so it needs --tls-ca")
    has_several_servers = is_leader and sizes.api_servers > 1
    return Settings(
        dialect=dialect,
        behaviour=_behaviour(dialect, options, faults, has_several_servers=has_several_servers),
        options=options,
        sizes=sizes,
        placement=placement,
        faults=faults,
        security=security,
        tls=security.tls(is_leader=is_leader),
        further_ranks_tls=security.tls(is_leader=False) if has_further_ranks else None,
    )


def _behaviour(
    dialect: Dialect, options: EngineOptions, faults: Faults, *, has_several_servers: bool
) -> Behaviour:
    """The engine's defaults, with what its flags and variables change in them."""
    behaviour = BEHAVIOURS[dialect]
    if options.shutdown_timeout is not None:
        behaviour = replace(behaviour, drain_timeout=options.shutdown_timeout)
    if faults.sim_kill_after_drain:
        behaviour = replace(behaviour, exit_after_drain=KILLED)
    if dialect is Dialect.VLLM and has_several_servers:
        # The process that supervises several API servers has exit codes of its own.
        behaviour = replace(behaviour, exit_after_loss=1, leader_exit_on_signal=0)
    if dialect is Dialect.VLLM and faults.sim_hang_on_loss:
        name = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
        step_timeout = _variable(name, seconds, behaviour.step_timeout)
        behaviour = replace(behaviour, step_timeout=step_timeout)
    if dialect is Dialect.SGLANG:
        if options.shutdown_timeout is not None:
            logger.warning("the real SGLang would refuse --shutdown-timeout")
        behaviour = replace(
            behaviour,
            health_timeout=_variable(
                "SGLANG_HEALTH_CHECK_TIMEOUT", seconds, behaviour.health_timeout
            ),
            health_generates=_variable(
                "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
                true_or_false,
                behaviour.health_generates,
            ),
        )
    return behaviour


def _variable(name: str, parse: Callable[[str], T], default: T) -> T:
    text = os.environ.get(name)
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
