"""The launcher's process: its nodes, its signals, its endpoints and its last words."""

import errno
import logging
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from trio_replica import LossReason
from trio_replica.launching import Address, make_room_for

from .blame import history
from .blame.failure import Failure
from .job import Job
from .network import explain_loopback
from .node import Node, log_own_children, run_node, spent_its_restarts
from .outcome import Success, exit_code, our_error, write_error_file, write_termination_log
from .output.console import Console
from .own_log import OwnLog
from .restarts.leftovers import Leftovers
from .signals import SignalRouter
from .status import NodeStatus, State, show_progress
from .terminal import PausingClock

logger = logging.getLogger("trio_replica.run")

_LEAST_FILES_PER_NODE = 4  # Both ends of its connection, and a child's two pipes.
# Each child may have two pipes and two log files, its guardian's socket and handle, as many again
# for a standby or for the last attempt's files, and a few more while it starts.
_FILES_PER_CHILD = 16
_LOOPBACK_SECONDS = 5  # Nodes that really are on one host have usually met by then.


class Supervisor:
    def __init__(self, job: Job, console: Console, own_log: OwnLog) -> None:
        ranks = (
            range(job.meeting.rendezvous.nnodes)
            if job.meeting.local
            else [job.meeting.rendezvous.rank]
        )
        self._job = job
        self._console = console
        self._own_log = own_log
        self._leftovers = Leftovers(job.restarts)
        self._nodes = [Node(job, console, own_log, rank, self._leftovers) for rank in ranks]
        self._store = self._nodes[0].store  # No other local node ever leads.
        self.clock = PausingClock()
        self._signals = SignalRouter(job, console, self._nodes, self.clock)

    async def run(self, signals: AsyncIterator[int]) -> int:
        """Return the exit code."""
        async with self._console.writing(), trio.open_nursery() as nursery:
            nursery.start_soon(self._signals.run, signals)
            await nursery.start(self._store.run)
            outcome = (
                self._make_room_for_files()
                or await self._serve_health(nursery)
                or await self._run_nodes()
            )
            if isinstance(outcome, Failure):
                write_termination_log(outcome)
                await write_error_file(outcome)
                await self._leftovers.log_new()
            self._log_last_words(outcome)
            if isinstance(outcome, Failure) and not outcome.orderly:
                await self._keep_the_store_for_other_nodes()
            if self._job.output.keeps_logs:
                await self._own_log.open_in(Path(self._job.output.log_dir or ""))
            if self._job.serve:
                self._console.hurry()  # A server ends because some node was told to stop.
            succeeded = isinstance(outcome, Success)
            if not await self._console.finish(succeeded=succeeded) and succeeded:
                outcome = Failure("some output could not be delivered")
            nursery.cancel_scope.cancel()
        return exit_code(outcome)

    def _make_room_for_files(self) -> Failure | None:
        """The usual soft limit of 1,024 is too low for a large node, or for many local ones."""
        nnodes = len(self._nodes)
        for_children = nnodes * self._job.command.nproc * _FILES_PER_CHILD
        hard_limit = make_room_for(for_children + self._job.meeting.rendezvous.nnodes)
        # Local nodes that lack descriptors for their sockets would wait for each other in vain.
        if nnodes == 1 or hard_limit >= nnodes * _LEAST_FILES_PER_NODE:
            return None
        cause = os.strerror(errno.EMFILE)
        return Failure(f"cannot run {len(self._nodes)} nodes here: {cause}; raise `ulimit -n`")

    async def _serve_health(self, nursery: trio.Nursery) -> Failure | None:
        addr = self._job.status.health_addr
        if addr is None:
            return None
        from . import health

        launcher = health.Launcher(self._job, [node.status for node in self._nodes])
        try:
            await nursery.start(health.serve, launcher, addr)
        except OSError as error:
            return Failure(f"cannot listen on --health-addr {addr}: {error.strerror or error}")
        return None

    async def _run_nodes(self) -> Success | Failure:
        rendezvous, (first, *local_workers) = self._job.meeting.rendezvous, self._nodes
        outcomes: list[Success | Failure | None] = []

        async def run_one(node: Node, addr: str) -> None:
            outcomes.append(await run_node(node, addr))
            for other in self._nodes:
                other.leave()  # Nobody will come to take a local node's place.
            helpers.cancel_scope.cancel()

        async def start_local_workers() -> None:
            await first.status.wait_until(lambda: first.status.listening)
            assert first.status.listening is not None
            addr = str(Address(rendezvous.host, first.status.listening.port))
            for node in local_workers:
                nodes.start_soon(run_one, node, addr)

        async with trio.open_nursery() as nodes, trio.open_nursery() as helpers:
            nodes.start_soon(run_one, first, rendezvous.addr)
            helpers.start_soon(start_local_workers)
            if not self._job.meeting.local:
                helpers.start_soon(explain_a_slow_assembly, first.status, rendezvous.host)
            if self._console.animated:
                helpers.start_soon(show_progress, first.status, rendezvous.addr, self._console)
        # The first node to end made the others leave, so it has the cause. But a node's own
        # trouble, such as a child that is stuck, is in no other node's verdict.
        for outcome in outcomes:
            if isinstance(outcome, Failure) and not outcome.ended_an_attempt:
                return outcome
        return next(iter(outcomes), None) or our_error(None)

    async def _keep_the_store_for_other_nodes(self) -> None:
        """Their children have --grace to save, and ours may have gone sooner."""
        status = self._nodes[0].status
        if status.current is None or len(self._nodes) == status.nnodes:
            return
        loss = status.current.replica.loss
        # The connections of a host that has gone silent would never close.
        if loss is not None and loss.reason != LossReason.SILENT:
            passed = time.time() - status.ended_at
            await self._store.outlast_its_clients(self._job.stopping.grace - passed)

    def _log_last_words(self, outcome: Success | Failure) -> None:
        first = self._nodes[0]
        if isinstance(outcome, Success):
            _log_the_attempts(first.status, "succeeded" if outcome is Success.finished else "ended")
            return
        for node in self._nodes:
            log_own_children(node.status, outcome)
        if outcome.ended_an_attempt:
            first.status.history.failed(outcome, first.status.ended_at)
            if spent_its_restarts(first):
                limit = self._job.restarts.max_restarts
                logger.error(f"giving up: all of --max-restarts {limit} are spent")
        outcome.log("first failure: " if outcome.ended_an_attempt else "")
        _log_the_attempts(first.status, "ended")


def _log_the_attempts(status: NodeStatus, last_state: str) -> None:
    """Only for a job that has restarted. Somebody may read this days after the first failure."""
    attempts = status.history.with_the_current(last_state)
    if len(attempts) > 1:
        facts = {"attempts": attempts, "details": history.describe(attempts)}
        logger.info("the job's attempts:", extra=facts)


async def explain_a_slow_assembly(status: NodeStatus, leader_host: str) -> None:
    await trio.sleep(_LOOPBACK_SECONDS)
    is_first_assembly = status.state == State.assembling and status.attempt == 0
    if is_first_assembly and (status.listening or 0 in status.missing):
        await explain_loopback(leader_host, status.listening)
