"""What one rank of the engine was asked to be."""

import ssl
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trio_replica import Rendezvous

from .dialects import Behaviour, Dialect
from .faults import Faults


class Sizes(NamedTuple):
    """Of each kind of parallelism."""

    tensor: int
    pipeline: int
    data: int


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    dialect: Dialect
    behaviour: Behaviour
    rendezvous: Rendezvous
    name: str | None
    bind: str | None
    silence_timeout: float
    secret: bytes | Literal[False] = field(repr=False)
    tls: ssl.SSLContext | None
    further_ranks: tuple[int, ...]  # of the other data-parallel engines in this process
    further_ranks_tls: ssl.SSLContext | None

    model: str
    served_names: tuple[str, ...]
    max_model_len: int
    max_num_seqs: int
    sizes: Sizes

    host: str | None  # None for all interfaces
    port: int
    api_keys: tuple[str, ...] = field(repr=False)
    enable_metrics: bool

    load_time: float
    token_time: float
    faults: Faults

    @property
    def token_slots(self) -> int:
        """The size of the cache, which has room for a full batch of the longest sequences."""
        return self.max_num_seqs * self.max_model_len
