"""The launcher's process: its nodes, its signals, its endpoints and its last words."""

import errno
import logging
import os
from collections.abc import AsyncIterator

import trio

from trio_replica.launching import Address, make_room_for

from .error_file import write_error_file
from .failure import Failure, log_own_children
from .job import Job
from .loopback import explain_loopback
from .node import LauncherNode
from .outcome import Success, exit_code, our_error
from .output.console import Console
from .progress import show_progress
from .restarts.leftovers import Leftovers
from .signals import SignalRouter
from .terminal import PausingClock
from .termination_log import write_termination_log

logger = logging.getLogger("trio_replica.run")

_LEAST_FILES_PER_NODE = 4  # Both ends of its connection, and a child's two pipes.


class Supervisor:
    def __init__(self, job: Job, console: Console) -> None:
        ranks = range(job.rendezvous.nnodes) if job.local else [job.rendezvous.rank]
        self._job = job
        self._console = console
        self._leftovers = Leftovers(job)
        self._nodes = [LauncherNode(job, console, rank, self._leftovers) for rank in ranks]
        self.clock = PausingClock()
        self._signals = SignalRouter(job, console, self._nodes, self.clock)

    async def run(self, signals: AsyncIterator[int]) -> int:
        """Return the exit code."""
        async with self._console.writing(), trio.open_nursery() as nursery:
            nursery.start_soon(self._signals.run, signals)
            outcome = (
                self._check_open_files()
                or await self._serve_health(nursery)
                or await self._run_nodes()
            )
            if isinstance(outcome, Failure):
                write_termination_log(outcome)
                await write_error_file(outcome)
                await self._leftovers.name_new()
                self._log_last_words(outcome)
            if self._job.serve:
                self._console.hurry()  # A server ends because some node was told to stop.
            succeeded = isinstance(outcome, Success)
            if not await self._console.finish(succeeded=succeeded) and succeeded:
                outcome = Failure("some output could not be delivered")
            nursery.cancel_scope.cancel()
        return exit_code(outcome)

    def _check_open_files(self) -> Failure | None:
        """Local nodes that lack descriptors for their sockets would wait for each other in vain."""
        needed = _LEAST_FILES_PER_NODE * len(self._nodes)
        if len(self._nodes) == 1 or make_room_for(needed) >= needed:
            return None
        cause = os.strerror(errno.EMFILE)
        return Failure(f"cannot run {len(self._nodes)} nodes here: {cause}; raise `ulimit -n`")

    async def _serve_health(self, nursery: trio.Nursery) -> Failure | None:
        if (addr := self._job.health_addr) is None:
            return None
        from . import health

        launcher = health.Launcher(self._job, [node.status for node in self._nodes])
        try:
            await nursery.start(health.serve, launcher, addr)
        except OSError as error:
            return Failure(f"cannot listen on --health-addr {addr}: {error.strerror or error}")
        return None

    async def _run_nodes(self) -> Success | Failure:
        rendezvous, (first, *local_workers) = self._job.rendezvous, self._nodes
        outcomes: list[Success | Failure | None] = []

        async def run_node(node: LauncherNode, addr: str) -> None:
            outcomes.append(await node.run(addr))
            for other in self._nodes:
                other.leave()  # Nobody will come to take a local node's place.
            helpers.cancel_scope.cancel()

        async def start_local_workers() -> None:
            await first.began_listening.wait()
            assert first.listening is not None
            for node in local_workers:
                nodes.start_soon(
                    run_node, node, str(Address(rendezvous.host, first.listening.port))
                )

        async with trio.open_nursery() as nodes, trio.open_nursery() as helpers:
            nodes.start_soon(run_node, first, rendezvous.addr)
            helpers.start_soon(start_local_workers)
            if not self._job.local:
                helpers.start_soon(explain_loopback, first, rendezvous.host)
            if self._console.animated:
                helpers.start_soon(show_progress, first.status, rendezvous.addr, self._console)
        # The first node to end made the others leave, so it has the cause. But a node's own
        # trouble, such as a child that is stuck, is in no other node's verdict.
        for outcome in outcomes:
            if isinstance(outcome, Failure) and outcome.rank is None:
                return outcome
        return next(iter(outcomes), None) or our_error(None)

    def _log_last_words(self, failure: Failure) -> None:
        for node in self._nodes:
            log_own_children(node.status.rank, node.status.launched(), failure)
        if failure.rank is not None and self._nodes[0].spent_its_restarts:
            logger.error(f"giving up: all of --max-restarts {self._job.max_restarts} are spent")
        failure.log("first failure: " if failure.rank is not None else "")
