"""Everything that the user asked of the launcher, checked and in one place."""

import ssl
from dataclasses import dataclass, field
from typing import Literal

from trio_replica import Rendezvous
from trio_replica.launching import Address


class CannotStart(ValueError):
    """The job makes no sense on the nodes that have assembled. It is no bug of ours."""


@dataclass(frozen=True, kw_only=True)
class Program:
    command: list[str]
    name: str  # What messages call it: its script or module, not the interpreter.


@dataclass(frozen=True, kw_only=True)
class HttpProbe:
    url: str
    body: bytes | None  # JSON to POST. Without it, the request is a GET.
    headers: dict[str, str] = field(repr=False)  # The names are in lower case.
    tls: ssl.SSLContext | None  # `None` for http://.


@dataclass(frozen=True, kw_only=True)
class ProbeTiming:
    interval: float
    timeout: float
    failures: int
    startup_timeout: float


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """Where the children's output goes. A stream's name is "stdout" or "stderr"."""

    log_dir: str | None
    prefix_all: bool  # Both streams of every child get a prefix, whichever are teed.
    # For each local rank, the streams that go to a file as well as to the console (`tee`), and
    # those that go to a file alone (`redirects`). No stream is in both.
    tee: tuple[frozenset[str], ...]
    redirects: tuple[frozenset[str], ...]
    local_ranks_filter: frozenset[int] | None  # Only these reach the console; `None` means all.
    # Lines that contain one of these texts are also copied to a file of their own.
    duplicate_stdout_filters: tuple[str, ...]
    duplicate_stderr_filters: tuple[str, ...]
    prefix_template: str | None  # It may use ${role_name}, ${local_rank} and ${rank}.


@dataclass(frozen=True, kw_only=True)
class Job:
    # Meeting the others
    rendezvous: Rendezvous
    preferred_rank: int | None  # With an automatic rank, the one to take if it is free.
    local: bool  # This process is every node.
    name: str | None
    bind: str | None
    local_addr: str | None  # The IP address that is every child's MASTER_ADDR if this node leads.
    silence_timeout: float
    config: dict[str, str]
    typed_command: tuple[str, ...]  # Without the path of a Python that we put before it.
    # `False` if the user wants none, and `None` if they have said nothing.
    secret: bytes | Literal[False] | None = field(repr=False)
    leader_tls: ssl.SSLContext | None  # `None` also on a node that cannot lead.
    worker_tls: ssl.SSLContext | None

    # The children
    leader_program: Program
    worker_program: Program  # The same, unless the user gave --worker-command.
    worker_port: str | None  # It may hold placeholders.
    leader_args: list[str]
    worker_args: list[str]
    nproc: int
    # For each local rank, if the user asked for it: the one GPU that it sees, and its list of CPUs.
    visible_devices: tuple[str, ...] | None
    bound_cpus: tuple[str, ...] | None
    master_port: int | None  # `None` lets the leader pick one for each attempt.
    role: str
    output: OutputSettings

    # Ending and restarting
    serve: bool
    grace: float
    signals: tuple[int, ...]  # Those that end the job. Others are only passed on.
    replace_preempted: bool
    drain_delay: float
    drain_timeout: float
    max_restarts: int
    stable_after: float
    no_restart_on: frozenset[int]  # Exit codes, as a shell gives them.
    before_attempt: str | None  # A shell command.
    before_attempt_timeout: float
    warm: bool
    preload: tuple[str, ...]  # Modules to import before the first attempt. It implies `warm`.

    # Watching
    probe: HttpProbe | str | None  # Text is a shell command.
    probe_on_workers: bool
    probe_any_server: bool  # Whether a pass counts even if our child cannot have caused it.
    probe_timing: ProbeTiming  # It serves for the workers' ports too.
    hang_timeout: float | None  # `None` does not watch for progress at all.
    startup_timeout: float
    stacks: bool  # whether Python children get the hook that lets us read their stacks
    health_addr: Address | None

    @property
    def re_forms(self) -> bool:
        """Whether the user expects the replica to outlive an attempt."""
        return self.max_restarts > 0 or self.replace_preempted

    @property
    def has_checks(self) -> bool:
        """Whether readiness takes more than starting the children."""
        return bool(self.probe or self.worker_port)

    @property
    def has_tls_alone(self) -> bool:
        return self.worker_tls is not None and not self.secret

    def program(self, node_rank: int) -> Program:
        return self.leader_program if node_rank == 0 else self.worker_program

    def speaks(self, rank: int) -> bool:
        """Whether this rank logs what all ranks know. Local nodes share a log, so one will do."""
        return rank == 0 or not self.local
