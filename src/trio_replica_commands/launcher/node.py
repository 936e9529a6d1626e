"""One node's whole life: `run_replica`, with an attempt as its body, and how that comes out."""

import logging
import signal
import sys
import time
from functools import partial
from typing import Any

import trio

from trio_replica import (
    Assembled,
    Ended,
    EndingKind,
    Event,
    Listening,
    RankLost,
    Replica,
    Restarting,
    StandingBy,
    run_replica,
)
from trio_replica_commands.signals import signal_name

from .attempt import Attempt
from .children import open_children
from .diagnosis.facts import Kind
from .failure import Failure, log_own_children
from .forwarded import may_be_forwarded_here, try_to_lead
from .handover import Handover
from .job import Job
from .job_attempt import JobAttempt, ends_the_job, is_a_warning
from .joining import Rank, replica_options
from .outcome import Success, explain, log_restart, stopped_before, unfinished
from .output.console import Console
from .placement import Placement, agree_on_placement
from .report.writer import write_report
from .restarts.before_attempt import BeforeAttempt
from .restarts.leftovers import Leftovers
from .restarts.stuck import StuckProcesses
from .server_attempt import ServerAttempt
from .status import NodeStatus, State
from .warm.glue import open_warm_starts
from .warm.standbys import WarmStart

logger = logging.getLogger("trio_replica.run")

_VERDICT_SECONDS = 0.75  # A frozen leader must not hold up the stop.
_REPORT_SECONDS = 0.5  # Nor must a slow reader.


class LauncherNode:
    def __init__(self, job: Job, console: Console, rank: Rank, leftovers: Leftovers) -> None:
        self.status = NodeStatus(None if rank == "auto" else rank, job.rendezvous.nnodes)
        self.listening: Listening | None = None
        self.began_listening = trio.Event()
        self._job = job
        self._console = console
        self._rank = rank  # As it was given.
        self._speaks = rank == "auto" or job.speaks(rank)
        self._leftovers = leftovers
        self._before_attempt = BeforeAttempt(job, console, self.status, leftovers)
        self._stuck = StuckProcesses()
        self._handover = Handover(job)
        self._assembly_id, self._ended_at = "", 0.0  # Of the latest attempt.
        self._warm_starts: list[WarmStart] = []
        self._scope = trio.CancelScope()
        self._attempt: Attempt | None = None
        self._verdict_is_in = trio.Event()
        self._outcome: Success | Failure | None = None  # What we end with, if cancelled now.
        self._pending_signals: list[int] = []
        self._run_started: int | None = None  # All attempts share it.
        self._ending_is_final = False
        self._warned_of_idle_spares = False

    async def run(self, addr: str) -> Success | Failure | None:
        """`None` if this node has no outcome of its own, as when it was told to `leave`."""
        # Outside our scope, since a warm child's block is in here, and leaving must not kill it.
        async with open_warm_starts(self._job, self._rank) as self._warm_starts:
            try:
                with self._scope:
                    await self._join(addr)
                    if self.status.replica is None:  # The leader has told us of a stop.
                        failure = Failure("the job was stopped before this node could join it")
                        self._outcome = Success.stopped_early if self._job.serve else failure
            except Exception as error:
                self._outcome = explain(error, self._job, self.status, self._attempt)
            finally:
                self.status.state = State.stopping
        return self._stuck.failure or self._outcome

    async def _join(self, addr: str) -> None:
        job = self._job
        ours: dict[str, Any] = {"stable_after": self._was_stable, "on_event": self._observe}

        async def run_as(rank: Rank, **changes: Any) -> None:
            options = replica_options(job, rank) | ours | changes
            await run_replica(partial(self._stuck.guard, self._run_attempt), addr, **options)

        if not await may_be_forwarded_here(job):
            await run_as(self._rank)
        elif not await try_to_lead(job, self.status, lambda bind: run_as(0, bind=bind)):
            await run_as("auto")

    @property
    def spent_its_restarts(self) -> bool:
        """Whether that is why no restart followed the last failure."""
        if self._attempt is None or self._attempt.requested_stop or self._ending_is_final:
            return False
        return 0 < self._job.max_restarts <= self.status.restarts_spent and not self._was_stable()

    # One attempt

    async def _run_attempt(self, replica: Replica) -> None:
        status, started = self.status, time.time()
        status.replica, status.rank = replica, replica.rank
        status.restarts_spent = replica.restarts
        try:
            await self._run_children(replica)
            if replica.ending is None:  # `run_replica` would take that for success, on every node.
                raise RuntimeError("an attempt ended before it had finished or failed")
        finally:
            self._leftovers.end(replica.attempt)
            lost = self._outcome if isinstance(self._outcome, Failure) else None
            failure = lost or unfinished(replica, sys.exception())
            with trio.CancelScope(shield=True):
                await write_report(self._job, status.children, failure, started)

    async def _run_children(self, replica: Replica) -> None:
        job, status = self._job, self.status
        may_stop = trio.Event()
        async with trio.open_nursery() as nursery:
            with trio.CancelScope(shield=True):  # A cancelled `start` would wait for its end.
                status.children = children = await nursery.start(self._keep_children, may_stop)
            try:
                kind = ServerAttempt if job.serve else JobAttempt
                self._attempt = attempt = kind(job, replica, children, status, may_stop)
                for number in self._pending_signals:
                    self.handle_signal(number)
                not_before = await self._handover.agree(replica)
                placement = await self._agree_on_placement(replica)
                await children.prepare(placement)
                await self._leftovers.name_new()
                await self._before_attempt.run(replica, placement, not_before)
                self._leftovers.begin(replica.attempt)
                await attempt.run(placement, not_before)
            finally:
                status.state = State.stopping
                with trio.CancelScope(shield=True):
                    await self._report_loss(replica)
                may_stop.set()

    async def _agree_on_placement(self, replica: Replica) -> Placement:
        listening = self.listening if replica.is_leader else None
        placement = await agree_on_placement(
            replica,
            self._job,
            listens_everywhere=listening is not None and not listening.host,
            run_started=self._run_started,
        )
        self._run_started = placement.run_started
        return placement

    async def _keep_children(
        self, may_stop: trio.Event, *, task_status: trio.TaskStatus[Any]
    ) -> None:
        """Shielded, so that their output is still passed on while a failed attempt stops them."""
        with trio.CancelScope(shield=True):
            async with open_children(self._job, self._console, self._warm_starts) as children:
                task_status.started(children)
                await may_stop.wait()
                await children.stop()

    async def _report_loss(self, replica: Replica) -> None:
        """Say why the children are about to be stopped, before they say anything of their own."""
        if replica.ending is None or replica.ending.kind in ("finished", "shutdown"):
            return
        with trio.move_on_after(_VERDICT_SECONDS):  # Another node may have failed before we did.
            await self._verdict_is_in.wait()
        lost = replica.loss
        if lost is not None:
            self._ending_is_final = lost.final
            self._outcome = failure = Failure.from_loss(lost)
            if self._speaks:
                failure.log("stopping: ", with_stderr=False)
            with trio.move_on_after(_REPORT_SECONDS):
                await self._console.stderr.flush()

    # Between attempts

    def _observe(self, event: Event) -> None:
        match event:
            case Listening():
                self.listening = event
                self.began_listening.set()
            case Assembled():
                self._assembly_id = event.id
            case Ended(ending=ending):
                self._verdict_is_in.set()
                self._ended_at = trio.current_time()
                if ending.kind is EndingKind.FINISHED:
                    self._outcome = Success.finished
                elif ending.kind is EndingKind.SHUTDOWN and self._job.serve:
                    # That is how a server ends if it is stopped during --before-attempt.
                    self._outcome = Success.stopped_early
            case Restarting():
                self._begin_restart(event)
            case StandingBy():
                self._warn_of_idle_spares()
        self.status.observe(event)
        if self.status.state == State.spare:
            self._handover.was_a_spare()

    def _warn_of_idle_spares(self) -> None:
        may_be_used = self._job.re_forms or self._job.before_attempt
        if not may_be_used and not self._warned_of_idle_spares:
            self._warned_of_idle_spares = True
            logger.warning(
                "a spare will never be used, since this job does not re-form; "
                "give every node --max-restarts N or --replace-preempted"
            )

    def _was_stable(self) -> bool:
        return self._attempt is not None and self._attempt.ready_seconds >= self._job.stable_after

    def _begin_restart(self, event: Restarting) -> None:
        if not isinstance(event.error, RankLost):
            raise event.error  # The launcher's own trouble, which another attempt would not cure.
        status, failure = self.status, Failure.from_loss(event.error)
        leaving, unfit = event.error.leaving, failure.kind == Kind.before_attempt
        # No node starts a child until all have passed --before-attempt.
        childless = range(status.nnodes) if unfit else {status.rank or 0, *failure.stopped}
        self._handover.attempt_failed(self._assembly_id, childless, self._ended_at)
        if leaving and not unfit:
            status.preemptions += 1
        else:
            status.failures += 1
        self._attempt, self._outcome, self._verdict_is_in = None, None, trio.Event()
        log_own_children(status.rank, status.launched(), failure)
        if not failure.orderly:
            status.last_failure = failure
            if self._speaks:
                failure.log("first failure: ")
        if self._pending_signals:
            self._leave_for(self._pending_signals[0], "re-formed")
        elif self._speaks:
            log_restart(event, leaving, unfit=unfit)

    # Signals

    def handle_signal(self, number: int) -> None:
        job, status, attempt = self._job, self.status, self._attempt
        if attempt is not None and attempt.is_live:
            if number == signal.SIGTERM and job.replace_preempted:
                attempt.preempt()
            else:
                attempt.handle_signal(number)
        elif is_a_warning(job, number):
            pass  # There is no child to warn.
        elif status.state == State.spare:
            # A signal that asks every node to save is no reason to give up a spare.
            if (job.serve or ends_the_job(job, number)) and not self._scope.cancel_called:
                logger.info(f"got {signal_name(number)}; this spare is leaving")
                self._outcome = Success.spare
                self.leave()
        elif status.state == State.assembling:
            self._leave_for(number, "re-formed" if status.attempt else "assembled")
        elif number not in self._pending_signals:
            # It waits for the attempt that is beginning, or for the restart after the one that is
            # ending. If no restart is due, we are about to end anyway, as the other nodes do.
            self._pending_signals.append(number)

    def _leave_for(self, number: int, verb: str) -> None:
        """End this launcher alone. The others wait for a replacement."""
        if not self._scope.cancel_called:
            self._outcome = stopped_before(number, verb, serve=self._job.serve)
        self.leave()

    def kill(self) -> None:
        if self._attempt is not None:
            self._attempt.kill()
        elif not self._scope.cancel_called:  # The first Ctrl-C is still waiting for its attempt.
            message = "got a second Ctrl-C before the children had started"
            self._outcome = Failure(message, 128 + signal.SIGINT)
        self.leave()

    def leave(self) -> None:
        """End as soon as the children are stopped."""
        self._scope.cancel("this node is leaving")
