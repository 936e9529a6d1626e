"""How a node's children are started: with our hook in their Python, and warm if that was asked."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from trio_replica import Child

from .children import OpenChild
from .command import SECRET_VARIABLES, is_python, with_its_interpreter
from .job import Job
from .meeting import Rank
from .output.console import Console
from .placement import NEW_IN_EACH_ATTEMPT, SETTLED_BY_AN_ASSEMBLY
from .scratch import open_scratch

if TYPE_CHECKING:
    from .warm.standbys import WarmStart

logger = logging.getLogger("trio_replica.run")

_FOLDER = Path(__file__).with_name("hook")


@asynccontextmanager
async def open_starter(job: Job, rank: Rank, console: Console) -> AsyncIterator[OpenChild]:
    """Yield a function that starts a child. The block must outlast every child that it starts."""

    def open_child(
        local_rank: int,
        argv: list[str],
        environ: dict[str, str],
        stdout: BinaryIO | None,
        stderr: BinaryIO | None,
    ) -> AbstractAsyncContextManager[Child]:
        if warm_starts or _wants_the_hook(job, argv, environ):
            environ = environ | hook_environ(environ)
        if warm_starts:
            return warm_starts[local_rank].open_child(argv, environ, stdout, stderr)
        return job.command.open_cold(local_rank, argv, environ, stdout, stderr)

    async with AsyncExitStack() as stack:
        warm_starts = (
            await _prepare_warm_starts(job, rank, console, stack) if job.warm.is_on else []
        )
        yield open_child


async def _prepare_warm_starts(
    job: Job, rank: Rank, console: Console, stack: AsyncExitStack
) -> "list[WarmStart]":
    """One for each local rank, or none if no child of this job can start warm."""
    from .warm.standbys import open_warm_starts

    command, router = job.command, job.new_router(console)
    if rank == "auto" and command.has_two_programs:
        logger.warning(
            "starting cold: with --worker-command, a node needs a --rank to know which program to "
            "prepare"
        )
        return []
    try:
        folder = stack.enter_context(open_scratch())
    except OSError as error:
        logger.warning(
            f"starting cold: cannot make a temporary folder: {error.strerror}; set TMPDIR"
        )
        return []
    words = command.program(1 if rank == "auto" else rank).words
    environs = [command.lasting_environ(n) | router.buffering(n) for n in range(command.nproc)]
    # Under TLS alone, the leader makes a secret for each attempt.
    secrets = SECRET_VARIABLES if job.has_tls_alone else ()
    return await stack.enter_async_context(
        open_warm_starts(
            command=words,
            environs=[environ | hook_environ(environ) for environ in environs],
            open_cold=command.open_cold,
            volatile=[*NEW_IN_EACH_ATTEMPT, *secrets],
            unknown_before_assembly=SETTLED_BY_AN_ASSEMBLY,
            preload=job.warm.preload,
            re_forms=job.restarts.re_forms,
            folder=folder,
        )
    )


def _wants_the_hook(job: Job, argv: list[str], environ: dict[str, str]) -> bool:
    """A shell script may notice that PYTHONPATH is no longer unset, as in `${PYTHONPATH:-/app}`.

    So any command but Python gets the hook only if that is set already, or the user needs stacks.
    """
    if job.hangs.no_stacks:
        return False
    if environ.get("PYTHONPATH") or job.hangs.hang_timeout is not None or job.readiness.any_probe:
        return True
    return is_python(with_its_interpreter(argv, environ)[0])


def hook_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`, to get `hook/sitecustomize.py` into a child's Python."""
    theirs = environ.get("PYTHONPATH")
    if theirs:
        return {"PYTHONPATH": f"{_FOLDER}{os.pathsep}{theirs}", "TRIO_REPLICA_PATH_WAS_EMPTY": ""}
    return {"PYTHONPATH": str(_FOLDER), "TRIO_REPLICA_PATH_WAS_EMPTY": "1"}
