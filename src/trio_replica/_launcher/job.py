"""Everything that the user asked of the launcher, checked and in one place."""

import ssl
from dataclasses import dataclass, field

from trio_replica import Rendezvous
from trio_replica._util.address import Address


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    url: str
    on_workers: bool
    interval: float
    timeout: float
    failures: int
    startup_timeout: float


@dataclass(frozen=True, kw_only=True)
class Job:
    # Meeting the others
    rendezvous: Rendezvous
    local: bool  # This process is every node.
    name: str | None
    bind: str | None
    silence_timeout: float
    config: dict[str, str]
    secret: str | None = field(repr=False)
    leader_tls: ssl.SSLContext | None
    worker_tls: ssl.SSLContext | None

    # The children
    command: list[str]
    leader_args: list[str]
    worker_args: list[str]
    nproc: int
    master_port: int | None  # `None` lets the leader pick one for each attempt.
    role: str
    prefix_output: bool
    log_dir: str | None

    # Ending and restarting
    serve: bool
    grace: float
    drain_timeout: float
    max_restarts: int
    stable_after: float

    # Watching
    probe: ProbeSettings | None
    health_addr: Address | None

    def speaks(self, rank: int) -> bool:
        """Whether this rank logs what all ranks know. Local nodes share a log, so one will do."""
        return rank == 0 or not self.local
