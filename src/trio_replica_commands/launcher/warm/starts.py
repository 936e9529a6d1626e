"""Keeping a standby for each of a node's children, and starting a child from it."""

import functools
import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import trio

from trio_replica import Child, ChildStuck, printable

from ..hooking import has_hook, hook_environ
from ..job import Job
from ..joining import Rank
from ..placement import SECRET_VARIABLES, lasting_environ
from ..starting import open_cold
from .command import why_not_warm
from .standby import Importing, Plan, Ready, Standby, Started, SteppedAside, open_standby

logger = logging.getLogger("trio_replica.run")

# A standby is started without these, and leaves out any module that asks for one.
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
_HEAD_START_SECONDS = 1  # for a child that has just started, before the next one's imports begin
# RANK 0 hosts PyTorch's store. A rank that dials before it listens sleeps for about half a second.
_RANK_0_LEAD_SECONDS = 0.05
_MOST_LEFT_OUT = 16  # Each costs another standby, which imports all the rest again.
_NAMED = 8


@functools.cache
def _say_once(reason: str, module: str = "") -> None:
    text = f"--warm leaves out {module}: {reason}" if module else f"starting cold: {reason}"
    logger.warning(printable(text))


class WarmStart:
    """For one local rank, across the attempts."""

    def __init__(
        self,
        job: Job,
        command: list[str],
        local_rank: int,
        folder: str,
        nursery: trio.Nursery,
        on_change: Callable[[], None],
    ) -> None:
        self.ready: Ready | None = None  # The last word of the standby that is waiting.
        self._job = job
        self._local_rank = local_rank
        self._imports = os.path.abspath(f"{folder}/imports-{local_rank}")
        Path(self._imports).touch()
        self._nursery = nursery
        self._on_change = on_change
        self._left_out: list[str] = []
        self._standby: Standby | None = None
        self._is_preparing = False  # From before `_standby` is set, until it is taken or has gone.
        self._has_started = False
        # What the next standby is started with. Until a child has run, this is a guess.
        self._argv = command
        self._environ = _early_environ(job, command, local_rank)

    @asynccontextmanager
    async def open_child(
        self,
        argv: list[str],
        environ: dict[str, str],
        stdout: BinaryIO | None,
        stderr: BinaryIO | None,
    ) -> AsyncIterator[Child]:
        """As `open_cold`, but from the standby if that is fit."""
        job, standby = self._job, self._standby
        self._argv, self._environ = argv, environ
        environ = environ | {"TRIO_REPLICA_IMPORTS_FILE": self._imports}
        async with AsyncExitStack() as stack:
            process = None
            if standby:
                self._standby, self._is_preparing = None, False
                self._set_ready(None)
                await stack.enter_async_context(standby.taken_over())
                if environ["RANK"] != "0":
                    await trio.sleep(_RANK_0_LEAD_SECONDS)
                if await standby.give_its_turn(argv, environ, stdout, stderr):
                    process = standby.process
                else:
                    _say_once("the process that was standing by has gone, or does not answer")
                    with suppress(ChildStuck):  # It has run none of the job, so it holds nothing.
                        await stack.aclose()
            elif self._has_started or job.preload:
                _say_once("no process was standing by yet")
            process = process or await stack.enter_async_context(
                open_cold(job, self._local_rank, argv, environ, stdout, stderr)
            )
            self._has_started = True
            if job.re_forms and has_hook(environ) and not self._is_preparing:
                self._is_preparing = True
                self._nursery.start_soon(self._prepare, _HEAD_START_SECONDS)
            yield process

    async def preload(self) -> None:
        """Return once there is a standby for the first attempt."""
        self._is_preparing = True
        await self._nursery.start(self._prepare, 0)

    async def _prepare(
        self, delay: float, *, task_status: trio.TaskStatus[Any] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Hold a standby's block open, for as long as it waits and then as it is the child."""
        await trio.sleep(delay)
        volatile = _NEW_IN_EACH_ATTEMPT + ([] if self._has_started else _UNKNOWN_BEFORE_ASSEMBLY)
        if self._job.has_tls_alone:  # Then the leader makes a secret for each attempt.
            volatile += SECRET_VARIABLES
        plan = Plan(
            argv=self._argv,
            environ={key: value for key, value in self._environ.items() if key not in volatile},
            imports=self._imports,
            preload=list(self._job.preload),
            left_out=self._left_out,
            volatile=volatile,
        )
        left_out_before = len(self._left_out)
        async with AsyncExitStack() as stack:
            stack.enter_context(suppress(ChildStuck))  # If it was a child, its attempt has said so.
            try:
                standby = await stack.enter_async_context(
                    open_standby(self._job, self._local_rank, plan)
                )
            except OSError as error:
                _say_once(f"no process could be started to stand by: {error.strerror}")
                self._is_preparing = False
                return
            finally:
                task_status.started()
            self._standby = standby
            await self._follow(standby)
            if self._standby is not standby:
                await standby.released.wait()
                return
            self._standby = None
            self._set_ready(None)
            # Another may do better without that module. If none is to blame, wait for a restart.
            found_the_cause = len(self._left_out) > left_out_before
            self._is_preparing = found_the_cause and len(self._left_out) <= _MOST_LEFT_OUT
            if self._is_preparing:
                self._nursery.start_soon(self._prepare, 0)

    async def _follow(self, standby: Standby) -> None:
        """Return when it has nothing more to say."""
        importing = ""
        async for news in standby.news():
            match news:
                case Importing(module):
                    importing = module
                case Ready() if standby is self._standby:
                    self._set_ready(news)
                case SteppedAside(module, reason):
                    self._leave_out(module, reason)
                    return
                case Started():
                    return
        if standby is self._standby:
            blamed = "" if await standby.was_killed() else importing
            self._leave_out(blamed, "the process that was standing by has died")

    def _set_ready(self, ready: Ready | None) -> None:
        self.ready = ready
        self._on_change()

    def _leave_out(self, module: str, reason: str) -> None:
        _say_once(reason, module)
        if module and module not in self._left_out:
            self._left_out.append(module)


def _early_environ(job: Job, command: list[str], local_rank: int) -> dict[str, str]:
    environ, output = lasting_environ(job, local_rank), job.output
    is_relayed = "stdout" in output.tee[local_rank] | output.redirects[local_rank]
    if is_relayed or output.prefix_all or output.log_dir not in (None, os.devnull):
        environ.setdefault("PYTHONUNBUFFERED", "1")
    if job.hang_timeout is not None:
        environ["PYTHONUNBUFFERED"] = "1"
    return environ | hook_environ(environ, command)


class _Announcer:
    """Logs when all of a node's standbys have caught up, and again if they import more."""

    def __init__(self, starts: list[WarmStart]) -> None:
        self._starts = starts
        self._announced: list[str] = []

    def __call__(self) -> None:
        readies = [start.ready for start in self._starts if start.ready]
        if len(readies) < len(self._starts):
            self._announced = []
            return
        common = set.intersection(*(set(ready.modules) for ready in readies))
        modules = [
            name
            for name in readies[0].modules
            if name in common and name.partition(".")[0] not in sys.stdlib_module_names
        ]
        memory = sum(ready.memory or 0 for ready in readies)
        if modules == self._announced:
            return
        self._announced = modules
        named = ", ".join(modules[:_NAMED]) + (" and more" if len(modules) > _NAMED else "")
        text = f"the next start is warm: {named} imported, in {memory / 2**20:.0f} MiB"
        logger.info(printable(text), extra={"warm": modules, "warm_bytes": memory})


@asynccontextmanager
async def open_warm_starts(job: Job, rank: Rank) -> AsyncIterator[list[WarmStart]]:
    """One for each local rank, or none. The block must outlast every child that they start."""
    starts: list[WarmStart] = []
    command = job.program(1 if rank == "auto" else rank).command
    async with AsyncExitStack() as stack:
        if job.warm and (folder := await _prepare_folder(job, rank, command, stack)):
            nursery = await stack.enter_async_context(trio.open_nursery())
            stack.callback(nursery.cancel_scope.cancel)
            announce = _Announcer(starts)
            starts += [
                WarmStart(job, command, n, folder, nursery, announce) for n in range(job.nproc)
            ]
            async with trio.open_nursery() as preloading:
                for start in starts if job.preload else ():
                    preloading.start_soon(start.preload)
        yield starts


async def _prepare_folder(
    job: Job, rank: Rank, command: list[str], stack: AsyncExitStack
) -> str | None:
    """`None` if no child of this job can start warm."""
    if not (job.re_forms or job.preload):
        _say_once("--warm speeds up restarts, and this job has none; add --max-restarts N")
    elif rank == "auto" and job.worker_program != job.leader_program:
        _say_once("with --worker-command, a node needs a --rank to know which program to prepare")
    elif reason := await why_not_warm(command, _early_environ(job, command, 0)):
        _say_once(reason)
    else:
        try:
            return stack.enter_context(tempfile.TemporaryDirectory(prefix="trio-replica-"))
        except OSError as error:
            _say_once(f"cannot make a temporary folder: {error.strerror}; set TMPDIR")
    return None
