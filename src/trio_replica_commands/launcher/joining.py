"""The terms on which a node joins: the job's settings, as arguments of `run_replica`."""

import hashlib
import os
import ssl
from typing import Any, Literal

from .job import Job

Rank = int | Literal["auto"]

# Launchers that would misunderstand each other refuse to meet. The value is the release that last
# changed what they say.
VERSION_CONFIG = {"launcher version": "0.3.0"}
# What a survivor needs besides its grace: to pass on the last output, to pause and to dial.
_RETURN_SECONDS = 15
# The nodes of --local are all in this process, so they need no file to share a secret.
_LOCAL_SECRET = os.urandom(32).hex()


def replica_options(job: Job, rank: Rank) -> dict[str, Any]:
    timeout = job.rendezvous.timeout
    flags: dict[str, object] = {"--serve": job.serve, "--max-restarts": job.max_restarts}
    if job.replace_preempted:
        flags["--replace-preempted"] = True
    if job.hang_timeout is not None:
        flags["--hang-timeout"] = f"{job.hang_timeout:g}"  # As text, since JSON has no `inf`.
    if job.drain_delay:
        flags["--drain-delay"] = job.drain_delay
    if job.worker_port:
        flags["--worker-port"] = job.worker_port
    if job.no_restart_on:
        flags["--no-restart-on"] = sorted(job.no_restart_on)
    # The library compares this only where no name and no fixed rank tell two jobs apart.
    command = b"\0".join(map(os.fsencode, job.typed_command))
    flags["trio_replica.command"] = hashlib.sha256(command).hexdigest()
    return {
        "rank": rank,
        "preferred_rank": job.preferred_rank if rank == "auto" else None,
        "nnodes": job.rendezvous.nnodes,
        "max_restarts": job.max_restarts,
        "timeout": timeout,
        # After a failure, the others may take their whole grace to come back. A spare must not get
        # the seat of one that does, but must get an abandoned seat before the deadline.
        "restart_timeout": job.grace + timeout,
        "seat_timeout": job.grace + min(_RETURN_SECONDS, timeout / 2),
        "silence_timeout": job.silence_timeout,
        "name": job.name,
        "config": {**job.config, **flags, **VERSION_CONFIG},
        "secret": _LOCAL_SECRET if job.local and job.secret is None else job.secret,
        "tls": _tls(job, rank),
        "bind": job.bind if rank in (0, "auto") else None,
    }


def _tls(job: Job, rank: Rank) -> ssl.SSLContext | tuple[ssl.SSLContext, ssl.SSLContext] | None:
    if rank == "auto" and job.leader_tls and job.worker_tls:
        return job.leader_tls, job.worker_tls
    return job.leader_tls if rank == 0 else job.worker_tls
