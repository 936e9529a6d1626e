"""Everything that the user asked of the launcher: each feature's options, and what joins them."""

import hashlib
import math
import os
import signal
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..options import Given, UsageError, flag
from ..plumbing import quoted
from ..security import SecurityOptions
from .command import Command, read_command, with_secret
from .hangs import JOBS_STARTUP_SECONDS, HangOptions
from .meeting import Meeting, Rank, find_meeting
from .output import OutputOptions
from .output.console import Console
from .output.routing import Router
from .placement import Needs
from .readiness import ReadinessOptions
from .restarts import RestartOptions
from .server_policy import ServingOptions
from .status import StatusOptions
from .stopping import StoppingOptions
from .store import choose_python
from .warm import WarmOptions

# Launchers that would misunderstand each other refuse to meet. The value is the release that last
# changed what they say.
VERSION_CONFIG = {"launcher version": "0.3.0"}
# What a survivor needs besides its grace: to pass on the last output, to pause and to dial.
_RETURN_SECONDS = 15
# The nodes of --local are all in this process, so they need no file to share a secret.
_LOCAL_SECRET = os.urandom(32).hex()


def _parse_config(pairs: list[str]) -> dict[str, str]:
    config: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"give KEY=VALUE, not {quoted(pair)}")
        if config.setdefault(key.strip(), value) != value:
            raise ValueError(f"{quoted(key)} has two values; keep one")
    return config


@dataclass(frozen=True, kw_only=True)
class ConfigOptions:
    config: dict[str, str] | None = flag(
        None,
        _parse_config,
        "KEY=VALUE",
        "Refuse nodes where this differs. It may be repeated.",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class Job:
    meeting: Meeting
    config: dict[str, str]
    security: SecurityOptions
    leader_tls: ssl.SSLContext | None  # `None` also on a node that cannot lead.
    worker_tls: ssl.SSLContext | None
    command: Command
    store_python: str | None  # It hosts the store for the launcher, if it has PyTorch.
    output: OutputOptions
    stopping: StoppingOptions
    restarts: RestartOptions
    warm: WarmOptions
    hangs: HangOptions
    serving: ServingOptions
    readiness: ReadinessOptions
    status: StatusOptions

    @property
    def serve(self) -> bool:
        return self.serving.serve

    @property
    def has_tls_alone(self) -> bool:
        return self.security.has_tls and not self.security.secret

    def is_a_preemption_warning(self, number: int) -> bool:
        """Schedulers warn with SIGUSR1 or SIGUSR2, which must not rule out the replacement."""
        if not self.restarts.replace_preempted or self.serve or self.stopping.ends_the_job(number):
            return False
        return number in (signal.SIGUSR1, signal.SIGUSR2)

    def new_router(self, console: Console) -> Router:
        watches_progress = self.hangs.hang_timeout is not None
        return Router(
            self.output, console, local=self.meeting.local, watches_progress=watches_progress
        )

    def needs(self, *, hosts_the_store: bool) -> Needs:
        return Needs(
            hosts_the_store=hosts_the_store,
            has_a_check=self.restarts.before_attempt is not None,
            has_tls_alone=self.has_tls_alone,
            makes_a_secret=self.security.has_tls and self.security.secret is None,
            worker_port=self.readiness.worker_port,
            probe=self.readiness.any_probe,
        )

    def replica_options(self, rank: Rank) -> dict[str, Any]:
        """The terms on which a node joins, as arguments of `run_replica`."""
        meeting, grace, secret = self.meeting, self.stopping.grace, self.security.secret
        timeout = meeting.rendezvous.timeout
        tls: object = self.leader_tls if rank == 0 else self.worker_tls
        if rank == "auto" and self.leader_tls:
            tls = self.leader_tls, self.worker_tls
        return {
            "rank": rank,
            "preferred_rank": meeting.preferred_rank if rank == "auto" else None,
            "nnodes": meeting.rendezvous.nnodes,
            "max_restarts": self.restarts.max_restarts,
            "timeout": timeout,
            # After a failure, the others may take their whole grace to come back. A spare must not
            # get the seat of one that does, but must get an abandoned seat before the deadline.
            "restart_timeout": grace + timeout,
            "seat_timeout": grace + min(_RETURN_SECONDS, timeout / 2),
            "silence_timeout": meeting.silence_timeout,
            "name": meeting.name,
            "config": {**self.config, **self._shared_flags(), **VERSION_CONFIG},
            "secret": _LOCAL_SECRET if meeting.local and secret is None else secret,
            "tls": tls,
            "bind": meeting.bind if rank in (0, "auto") else None,
        }

    def _shared_flags(self) -> dict[str, object]:
        """These must be equal on every node."""
        restarts, hang_timeout = self.restarts, self.hangs.hang_timeout
        if_given = {
            "--replace-preempted": restarts.replace_preempted,
            "--no-restart-on": sorted(restarts.no_restart_on),
            "--hang-timeout": hang_timeout and f"{hang_timeout:g}",  # JSON has no `inf`.
            "--drain-delay": self.serving.drain_delay,
            "--worker-port": self.readiness.worker_port,
        }
        command = b"\0".join(map(os.fsencode, self.command.typed))
        return {
            "--serve": self.serve,
            "--max-restarts": restarts.max_restarts,
            **{name: value for name, value in if_given.items() if value},
            # The library compares this only where no name and no fixed rank tell two jobs apart.
            "trio_replica.command": hashlib.sha256(command).hexdigest(),
        }


def read_job(given: Given, words: Sequence[str]) -> Job:
    """`words` is the command. Raises `UsageError`."""
    security, serving = given.read(SecurityOptions), given.read(ServingOptions)
    restarts, hangs = given.read(RestartOptions), given.read(HangOptions)
    readiness = given.read(ReadinessOptions)
    if math.isfinite(hangs.startup_timeout) and not (readiness.has_checks or hangs.hang_timeout):
        raise UsageError(
            "--startup-timeout limits the wait for --probe URL, --probe-command, --worker-port, "
            "or the first progress under --hang-timeout; add one of those too"
        )
    if hangs.hang_timeout is not None and not serving.serve and "--startup-timeout" not in given:
        hangs = replace(hangs, startup_timeout=max(JOBS_STARTUP_SECONDS, hangs.hang_timeout))
    if serving.serve or restarts.re_forms:
        # Any other job gains little by ending early, so it sits out a brief outage.
        given.fall_back("--silence-timeout", ["10"], source="--silence-timeout")

    meeting = find_meeting(given, may_be_torchruns=_may_be_torchruns(given, words, serving))
    rank = meeting.rendezvous.rank
    # A node with no rank and no certificate can still be a worker.
    may_lead = rank == 0 or (rank == "auto" and security.tls_cert is not None)
    environ = dict(os.environ) | {
        "GROUP_WORLD_SIZE": str(meeting.rendezvous.nnodes),
        "CROSS_SIZE": str(meeting.rendezvous.nnodes),  # DeepSpeed's name for that
        "TORCHELASTIC_MAX_RESTARTS": str(restarts.max_restarts),
    }
    if security.secret is not None:  # Otherwise the children find the user's own file, as we do.
        environ = with_secret(environ, os.fsdecode(security.secret) if security.secret else None)
    command = read_command(given, words, environ, serve=serving.serve)
    return Job(
        meeting=meeting,
        config=given.read(ConfigOptions).config or {},
        security=security,
        leader_tls=security.tls(is_leader=True) if may_lead else None,
        worker_tls=security.tls(is_leader=False),
        command=command,
        store_python=choose_python(given, command, serve=serving.serve),
        output=given.read(OutputOptions),
        stopping=given.read(StoppingOptions),
        restarts=restarts,
        warm=given.read(WarmOptions),
        hangs=hangs,
        serving=serving,
        readiness=readiness,
        status=given.read(StatusOptions),
    )


def _may_be_torchruns(given: Given, words: Sequence[str], serving: ServingOptions) -> bool:
    """Whether torchrun could run this command, or the line has one of its flags."""
    flags = ["--master-addr", "--master-port", "--rdzv-endpoint", "--rdzv-backend"]
    flags += ["--module", "--no-python", "--run-path"]
    has_a_flag = any(given.text(name) not in (None, "0") for name in flags)
    has_several_children = given.text("--nproc-per-node") not in (None, "1")
    is_a_script = bool(words) and words[0].endswith(".py")
    return not serving.serve and (has_a_flag or has_several_children or is_a_script)
