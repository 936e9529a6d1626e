"""From a `Job` to the plain arguments of `standbys.open_warm_starts`."""

import functools
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ..hooking import hook_environ
from ..job import Job
from ..joining import Rank
from ..placement import SECRET_VARIABLES, lasting_environ
from ..starting import open_cold
from . import standbys

logger = logging.getLogger("trio_replica.run")

_NEW_IN_EACH_ATTEMPT = [
    "MASTER_PORT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_RESTART_COUNT",
    *(f"TRIO_REPLICA_{name}" for name in ("ADDR", "NAME", "PROGRESS_FILE", "STACKS_FILE")),
]
_UNKNOWN_BEFORE_ASSEMBLY = [
    *("RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "ROLE_WORLD_SIZE", "MASTER_ADDR"),
    *("TORCHELASTIC_RUN_ID", "TRIO_REPLICA_RANK", "TRIO_REPLICA_NNODES"),
]


@asynccontextmanager
async def open_warm_starts(job: Job, rank: Rank) -> AsyncIterator[list[standbys.WarmStart]]:
    folder = _make_folder(job, rank)
    if folder is None:
        yield []
        return
    command = job.program(1 if rank == "auto" else rank).command
    volatile = _NEW_IN_EACH_ATTEMPT.copy()
    if job.has_tls_alone:  # Then the leader makes a secret for each attempt.
        volatile += SECRET_VARIABLES
    with folder:
        async with standbys.open_warm_starts(
            command=command,
            environs=[_early_environ(job, command, n) for n in range(job.nproc)],
            open_cold=functools.partial(open_cold, job),
            volatile=volatile,
            unknown_before_assembly=_UNKNOWN_BEFORE_ASSEMBLY,
            preload=job.preload,
            re_forms=job.re_forms,
            folder=Path(folder.name),
        ) as starts:
            yield starts


def _make_folder(job: Job, rank: Rank) -> tempfile.TemporaryDirectory[str] | None:
    if not job.warm:
        return None
    reason = "with --worker-command, a node needs a --rank to know which program to prepare"
    if rank != "auto" or job.worker_program == job.leader_program:
        try:
            return tempfile.TemporaryDirectory(prefix="trio-replica-")
        except OSError as error:
            reason = f"cannot make a temporary folder: {error.strerror}; set TMPDIR"
    logger.warning(f"starting cold: {reason}")
    return None


def _early_environ(job: Job, command: list[str], local_rank: int) -> dict[str, str]:
    environ, output = lasting_environ(job, local_rank), job.output
    is_relayed = "stdout" in output.tee[local_rank] | output.redirects[local_rank]
    if is_relayed or output.prefix_all or output.log_dir not in (None, os.devnull):
        environ.setdefault("PYTHONUNBUFFERED", "1")
    if job.hang_timeout is not None:
        environ["PYTHONUNBUFFERED"] = "1"
    return environ | hook_environ(environ, command)
