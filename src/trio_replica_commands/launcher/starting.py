"""How a node's children are started: with our hook in their Python, and warm if that was asked."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import BinaryIO

from trio_replica import Child

from .children import OpenChild
from .hooking import hook_environ
from .job import Job
from .meeting import Rank
from .output.routing import Router


@asynccontextmanager
async def open_starter(job: Job, rank: Rank, router: Router) -> AsyncIterator[OpenChild]:
    def open_child(
        local_rank: int,
        argv: list[str],
        environ: dict[str, str],
        stdout: BinaryIO | None,
        stderr: BinaryIO | None,
    ) -> AbstractAsyncContextManager[Child]:
        if not job.hangs.no_stacks:
            environ = environ | hook_environ(environ, argv)
        return job.command.open_cold(local_rank, argv, environ, stdout, stderr)

    yield open_child
