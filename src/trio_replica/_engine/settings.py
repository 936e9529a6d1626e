"""What one rank of the engine was asked to be."""

import ssl
from dataclasses import dataclass, field
from enum import StrEnum

from trio_replica import Rendezvous

from .faults import Faults


class Dialect(StrEnum):
    VLLM = "vLLM"
    SGLANG = "SGLang"


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    dialect: Dialect
    rendezvous: Rendezvous
    name: str | None
    bind: str | None
    silence_timeout: float
    secret: str | None = field(repr=False)
    tls: ssl.SSLContext | None

    model: str
    served_names: tuple[str, ...]
    max_model_len: int
    max_num_seqs: int

    host: str | None  # None for all interfaces
    port: int
    api_keys: tuple[str, ...] = field(repr=False)
    drain_timeout: float

    load_time: float
    token_time: float
    faults: Faults
