"""What one rank of the engine was asked to be."""

import ssl
from dataclasses import dataclass, field

from trio_replica import Rendezvous

from .dialects import Behaviour, Dialect
from .faults import Faults


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    dialect: Dialect
    behaviour: Behaviour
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

    load_time: float
    token_time: float
    faults: Faults
