"""One node's whole life: `run_replica`, with an attempt as its body, and how that comes out."""

import logging
import signal
import socket
from contextlib import suppress
from typing import Any

import trio

from trio_replica import (
    ChildStuck,
    Ended,
    Ending,
    EndingKind,
    Event,
    Listening,
    RankLost,
    Replica,
    ReplicaError,
    Restarting,
    printable,
    run_replica,
)
from trio_replica._util.groups import leaves
from trio_replica._util.logs import log
from trio_replica._util.signals import signal_name

from .attempt import Attempt
from .children import open_children
from .console import Console
from .failure import Failure, log_own_children
from .job import Job
from .job_attempt import JobAttempt
from .placement import agree_on_placement
from .server_attempt import ServerAttempt
from .status import NodeStatus, State
from .wording import reword

logger = logging.getLogger("trio_replica.run")

# Launchers that would misunderstand each other refuse to meet. The value is the release that last
# changed what they say. The name is worded so that 0.1.0's refusal, too, gives both versions.
VERSION_CONFIG = {"launcher version, which is 0.1.0 if unset": "0.2.0"}
_VERDICT_SECONDS = 0.75  # A frozen leader must not hold up the stop.
_REPORT_SECONDS = 0.5  # Nor must a slow reader.


class LauncherNode:
    def __init__(self, job: Job, console: Console, rank: int) -> None:
        self.status = NodeStatus(rank, job.rendezvous.nnodes)
        self.listening: Listening | None = None
        self.began_listening = trio.Event()
        self._job = job
        self._console = console
        self._scope = trio.CancelScope()
        self._attempt: Attempt | None = None
        self._verdict_is_in = trio.Event()
        self._failure: Failure | None = None  # What we end with, if we are cancelled now.
        self._pending_signals: list[int] = []
        self._heard_of_stop = False

    async def run(self, addr: str) -> Failure | None:
        job, rank = self._job, self.status.rank
        flags = {"--serve": job.serve, "--max-restarts": job.max_restarts}
        try:
            with self._scope:
                await run_replica(
                    self._run_attempt,
                    addr,
                    rank=rank,
                    nnodes=job.rendezvous.nnodes,
                    max_restarts=job.max_restarts,
                    stable_after=self._was_stable,
                    timeout=job.rendezvous.timeout,
                    # After a failure, the others may take their whole grace to come back.
                    restart_timeout=job.rendezvous.timeout + job.grace,
                    silence_timeout=job.silence_timeout,
                    name=job.name,
                    config={**job.config, **flags, **VERSION_CONFIG},
                    secret=job.secret,
                    tls=job.leader_tls if rank == 0 else job.worker_tls,
                    bind=job.bind if rank == 0 else None,
                    on_event=self._observe,
                )
                if self.status.replica is None and not job.serve:
                    return Failure("the job was stopped before this node could join it")
        except Exception as error:
            if (failure := self._explain(error)) is None:
                raise
            return failure
        finally:
            self.status.state = State.stopping
        return self._failure

    def _explain(self, error: Exception) -> Failure | None:
        """`None` means a bug of ours."""
        match leaves(error)[0]:
            case RankLost() as lost:
                return Failure.from_loss(lost)
            case ChildStuck() as stuck:
                return Failure(f"node {self.status.rank} on {socket.gethostname()}: {stuck}")
            case ReplicaError() as cause:
                return Failure(reword(str(cause)))
            case ValueError() as cause:
                is_usage = self.status.replica is None  # The library refused a setting.
                return Failure(printable(str(cause)), 2 if is_usage else 1)
            case OSError() as cause:
                return Failure(f"cannot start the children: {cause}; see `ulimit -a`")
        return None

    @property
    def spent_its_restarts(self) -> bool:
        """Whether that is why no restart followed the last failure."""
        if self._attempt is None or self._attempt.requested_stop or self._heard_of_stop:
            return False
        return 0 < self._job.max_restarts <= self.status.restarts_spent and not self._was_stable()

    # One attempt

    async def _run_attempt(self, replica: Replica) -> None:
        job, status = self._job, self.status
        status.replica = replica
        may_stop = trio.Event()
        async with trio.open_nursery() as nursery:
            with trio.CancelScope(shield=True):  # A cancelled `start` would wait for its end.
                status.children = children = await nursery.start(self._keep_children, may_stop)
            try:
                kind = ServerAttempt if job.serve else JobAttempt
                self._attempt = attempt = kind(job, replica, children, status)
                for number in self._pending_signals:
                    self.handle_signal(number)
                everywhere = self.listening is not None and not self.listening.host
                placement = await agree_on_placement(
                    replica, job, status.restarts_spent, listens_everywhere=everywhere
                )
                status.restarts_spent = placement.restarts_spent
                await attempt.run(placement)
            finally:
                status.state = State.stopping
                with trio.CancelScope(shield=True):
                    await self._report_loss(replica)
                may_stop.set()

    async def _keep_children(
        self, may_stop: trio.Event, *, task_status: trio.TaskStatus[Any]
    ) -> None:
        """Shielded, so that their output is still passed on while a failed attempt stops them."""
        with trio.CancelScope(shield=True):
            async with open_children(self._job, self._console) as children:
                task_status.started(children)
                await may_stop.wait()
                await children.stop()

    async def _report_loss(self, replica: Replica) -> None:
        """Say why the children are about to be stopped, before they say anything of their own."""
        if replica.ending is None or replica.ending.kind in ("finished", "shutdown"):
            return
        with trio.move_on_after(_VERDICT_SECONDS):  # Another node may have failed before we did.
            await self._verdict_is_in.wait()
        with suppress(RankLost):  # The replica has ended, so this does not wait.
            await replica.stop_requested()
            self._heard_of_stop = True
        try:
            await replica.barrier()  # In a shield, this is how a body gets to see the `RankLost`.
        except RankLost as lost:
            self._failure = Failure.from_loss(lost)
            if self._job.speaks(replica.rank):
                self._failure.log("stopping: ", with_stderr=False)
            with trio.move_on_after(_REPORT_SECONDS):
                await self._console.stderr.flush()

    # Between attempts

    def _observe(self, event: Event) -> None:
        match event:
            case Listening():
                self.listening = event
                self.began_listening.set()
            case Ended(ending=ending):
                self._verdict_is_in.set()
                if self._stopped_the_job(ending):
                    self.leave()
            case Restarting():
                self._begin_restart(event)
        self.status.observe(event)

    def _stopped_the_job(self, ending: Ending) -> bool:
        """Whether this worker asked the leader for a stop, and then failed the replica itself.

        A leader that is alive has read both, in that order. One that is frozen or dead never
        confirms the stop, and `run_replica` would go on trying to tell it for half a minute.
        """
        is_ours = ending.kind is EndingKind.RAISED and ending.rank == self.status.rank != 0
        return is_ours and self._attempt is not None and self._attempt.requested_stop

    def _was_stable(self) -> bool:
        return self._attempt is not None and self._attempt.ready_seconds >= self._job.stable_after

    def _begin_restart(self, event: Restarting) -> None:
        if not isinstance(event.error, RankLost):
            raise event.error  # The launcher's own trouble, which another attempt would not cure.
        status, failure = self.status, Failure.from_loss(event.error)
        status.failures, status.last_failure = status.failures + 1, failure
        self._attempt, self._failure, self._verdict_is_in = None, None, trio.Event()
        log_own_children(status.rank, status.launched(), failure)
        if self._job.speaks(status.rank):
            failure.log("first failure: ")
        if self._pending_signals:
            self._leave_for(self._pending_signals[0])
        elif self._job.speaks(status.rank):
            text = f"restart {event.restart} of {event.max_restarts}"
            log(logger, logging.WARNING, text, {"attempt": event.attempt})

    # Signals

    def handle_signal(self, number: int) -> None:
        if self.status.state == State.assembling:
            self._leave_for(number)
        elif self._attempt is not None and self._attempt.is_live:
            self._attempt.handle_signal(number)
        elif number not in self._pending_signals:
            # It waits for the attempt that is beginning, or for the restart after the one that is
            # ending. If no restart is due, we are about to end anyway, as the other nodes do.
            self._pending_signals.append(number)

    def _leave_for(self, number: int) -> None:
        """End this launcher alone. The others wait for a replacement."""
        if not self._job.serve and not self._scope.cancel_called:
            verb = "re-formed" if self.status.failures else "assembled"
            message = f"got {signal_name(number)} before the replica had {verb}"
            self._failure = Failure(message, 128 + number)
        self.leave()

    def kill(self) -> None:
        if self._attempt is not None:
            self._attempt.kill()
        elif not self._scope.cancel_called:  # The first Ctrl-C is still waiting for its attempt.
            message = "got a second Ctrl-C before the children had started"
            self._failure = Failure(message, 128 + signal.SIGINT)
        self.leave()

    def leave(self) -> None:
        """End as soon as the children are stopped."""
        self._scope.cancel("this node is leaving")
