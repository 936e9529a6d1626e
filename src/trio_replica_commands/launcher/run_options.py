"""The options of `trio-replica run` as click has parsed them, before they are checked together."""

from dataclasses import dataclass
from typing import Literal

from trio_replica_commands.click_options import Security


@dataclass(kw_only=True, repr=False, eq=False)
class RunOptions:
    """A field for each option, named after its first flag. `None` means that it was not given."""

    command: tuple[str, ...]

    # Finding the others
    addr: str | None
    rank: int | Literal["auto"] | None
    nnodes: str | None  # Text, since torchrun's may be a range.
    local: bool
    timeout: float | None
    silence_timeout: float | None
    name: str | None
    bind: str | None
    config: tuple[str, ...]
    security: Security

    # Running and stopping the command
    worker_command: str | None
    worker_port: str | None
    leader_args: tuple[str, ...]
    worker_args: tuple[str, ...]
    serve: bool
    grace: float | None
    drain_delay: float
    drain_timeout: float
    max_restarts: int
    stable_after: float
    replace_preempted: bool
    no_restart_on: tuple[str, ...]
    before_attempt: str | None
    before_attempt_timeout: float
    warm: bool
    preload: tuple[str, ...]

    # Watching
    hang_timeout: float | None
    no_stacks: bool
    probe: str | None
    probe_body: str | None
    probe_header: tuple[str, ...]
    probe_ca: str | None
    probe_command: str | None
    probe_any_server: bool
    probe_on: Literal["leader", "all"]
    probe_interval: float
    probe_timeout: float
    probe_failures: int
    startup_timeout: float
    health_addr: str | None
    log_format: str

    # As in torchrun
    nproc_per_node: str
    master_addr: str | None
    master_port: int | None
    rdzv_endpoint: str | None
    rdzv_id: str | None
    rdzv_backend: str | None
    rdzv_conf: str | None
    local_addr: str | None
    standalone: bool
    module: bool
    no_python: bool
    run_path: bool
    virtual_local_rank: bool
    numa_binding: str | None
    log_dir: str | None
    tee: str
    redirects: str | None
    local_ranks_filter: str | None
    duplicate_stdout_filters: str | None
    duplicate_stderr_filters: str | None
    shutdown_timeout: str | None
    signals_to_handle: str | None
    role: str

    # torchrun's too, but they have no effect here
    monitor_interval: str | None
    start_method: str | None
    event_log_handler: str | None
    logs_specs: str | None
