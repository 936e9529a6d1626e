"""The launcher's whole life: attempts, the restarts between them, signals and the last words."""

import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import suppress

import trio

from trio_replica import format_ranks
from trio_replica._util.address import Address
from trio_replica._util.groups import leaves
from trio_replica._util.logs import log

from . import guardian
from .console import Console
from .failure import Failure, log_own_children
from .job import Job
from .node import LauncherNode, State

logger = logging.getLogger("trio_replica.run")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5
_BAR_WIDTH = 20


class Supervisor:
    def __init__(self, job: Job, console: Console) -> None:
        self.job = job
        self.last_failure: Failure | None = None
        self.failures = 0
        self._console = console
        self._addr = job.rendezvous.addr
        self._interrupted = False
        self._pause = trio.CancelScope()
        self._flushing = trio.CancelScope()
        self._plan_attempt(0, 0)

    def _plan_attempt(self, attempt: int, restarts_spent: int) -> None:
        job = self.job
        ranks = range(job.rendezvous.nnodes) if job.local else [job.rendezvous.rank]
        self._announced = False
        self.nodes = [
            LauncherNode(job, self._console, rank, attempt, restarts_spent, self._announce)
            for rank in ranks
        ]

    def _announce(self, failure: Failure) -> None:
        """Each node calls this before it stops its children. Local nodes need only one line."""
        if not self._announced:
            self._announced = True
            failure.log("stopping: ", with_stderr=False)

    async def run(self, signals: AsyncIterator[int]) -> int:
        """Return the exit code."""
        guardian.adopt_orphans()
        async with self._console.writing(), trio.open_nursery() as nursery:
            nursery.start_soon(self._handle_signals, signals)
            try:
                failure = await self._serve_health(nursery) or await self._run_attempts()
            except* OSError as errors:
                cause = leaves(errors)[0]
                failure = Failure(f"cannot start the children: {cause}; see `ulimit -a`")
            if failure:
                failure.log("first failure: " if failure.rank is not None else "")
            with self._flushing:
                await self._console.flush()
            nursery.cancel_scope.cancel()
        return failure.exit_code if failure else 0

    async def _serve_health(self, nursery: trio.Nursery) -> Failure | None:
        if (addr := self.job.health_addr) is None:
            return None
        from . import health

        try:
            await nursery.start(health.serve, self, addr)
        except OSError as error:
            return Failure(f"cannot listen on --health-addr {addr}: {error.strerror or error}")
        return None

    async def _run_attempts(self) -> Failure | None:
        while failure := await self._run_attempt():
            self.last_failure = failure
            self.failures += 1
            for node in self.nodes:
                if node.children:
                    log_own_children(node.rank, node.children.launched(), failure)
            node = self.nodes[0]
            spent = 0 if node.ready_seconds >= self.job.stable_after else node.restarts_spent
            if failure.final or any(node.told_to_stop for node in self.nodes):
                return failure
            if spent >= self.job.max_restarts:
                if spent:
                    text = f"giving up: all of --max-restarts {spent} are spent"
                    log(logger, logging.ERROR, text)
                return failure
            failure.log("first failure: ")
            log(
                logger,
                logging.WARNING,
                f"restart {spent + 1} of {self.job.max_restarts}",
                {"attempt": node.attempt + 1},
            )
            self._plan_attempt(node.attempt + 1, spent + 1)
            with trio.CancelScope() as self._pause:
                await trio.sleep(min(_FIRST_PAUSE * 2 ** min(spent, 10), _LONGEST_PAUSE))
        return None

    async def _run_attempt(self) -> Failure | None:
        first, *local_workers = self.nodes
        async with trio.open_nursery() as nursery:
            nursery.start_soon(first.run, self._addr)
            if self._console.animated:
                nursery.start_soon(self._show_progress, first)
            if local_workers:
                await first.listening_or_ended.wait()
                if first.listening and first.state == State.assembling:
                    addr = str(Address(self.job.rendezvous.host, first.listening.port))
                    for node in local_workers:
                        nursery.start_soon(self._run_local_worker, node, addr)
        if first.listening and self.job.rendezvous.port == 0 and not self.job.local:
            # Workers were told this port by hand, and will come back to it.
            self._addr = str(Address(self.job.rendezvous.host, first.listening.port))
        if any(node.children and node.children.lost_guardian for node in self.nodes):
            await _kill_orphans()
        return next((node.failure for node in self.nodes if node.failure), None)

    async def _run_local_worker(self, worker: LauncherNode, addr: str) -> None:
        await worker.run(addr)
        if worker.failure and worker.replica is None:  # Nobody will come to take its place.
            for node in self.nodes:
                node.abandon(worker.failure)

    async def _show_progress(self, node: LauncherNode) -> None:
        nnodes, began = self.job.rendezvous.nnodes, trio.current_time()
        while True:
            with trio.move_on_after(0.25):
                await node.done_assembling.wait()
                break
            here = nnodes - len(node.missing)
            bar = ("#" * (_BAR_WIDTH * here // nnodes)).ljust(_BAR_WIDTH, ".")
            if 0 in node.missing:
                status = f"dialling the leader at {self.job.rendezvous.addr}"
            elif not node.missing:
                status = "joined; waiting for the others"
            else:
                status = f"[{bar}] {here} of {nnodes} nodes; missing {format_ranks(node.missing)}"
            self._console.show_status(f"{trio.current_time() - began:3.0f} s  {status}")
        self._console.show_status("")

    async def _handle_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            at_once = number == signal.SIGINT and self._interrupted
            self._interrupted |= number == signal.SIGINT
            self._pause.cancel()
            for node in self.nodes:
                if at_once:
                    node.kill()
                else:
                    node.handle_signal(number)
            if at_once:
                self._flushing.relative_deadline = 0.5


def signals_to_handle() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [
        signal.SIGTERM,
        signal.SIGINT,
        signal.SIGUSR1,
        *([] if under_nohup else [signal.SIGHUP]),
    ]


async def _kill_orphans() -> None:
    """A killed guardian leaves its tree to us, and nothing tells us when an orphan has died."""
    with trio.move_on_after(guardian.KILL_SECONDS):
        while orphans := guardian.descendants():
            for pid in orphans:
                guardian.send_signal(pid, signal.SIGKILL)
            await trio.sleep(0.01)
            for pid in orphans:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)  # noqa: ASYNC222 - it does not block
