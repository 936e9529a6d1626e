"""The ordinary way to start a child."""

import os
import signal
from contextlib import AbstractAsyncContextManager
from typing import BinaryIO

from trio_replica import Child, open_child

from .job import Job
from .placement import bind_to_cpus


def open_cold(
    job: Job,
    local_rank: int,
    argv: list[str],
    environ: dict[str, str],
    stdout: BinaryIO | int | None,
    stderr: BinaryIO | int | None,
    pass_fds: tuple[int, ...] = (),
) -> AbstractAsyncContextManager[Child]:
    """Leaving the block kills at once. It is for the caller to give any grace."""
    # Slurm may send the signal that asks us for a drain to every process of the step.
    ignored = [signal.SIGUSR1] if job.serve and "SLURM_STEP_ID" in os.environ else []
    return open_child(
        bind_to_cpus(job, local_rank, argv),
        env=environ,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        ignore_signals=ignored,
        grace=0,
    )
