"""One attempt on one node: join the replica, run the children, and end as the replica does."""

import logging
import math
import signal
from collections.abc import Callable
from enum import StrEnum

import msgspec
import trio

from trio_replica import (
    Dropped,
    Event,
    Joined,
    Listening,
    RankLost,
    Replica,
    ReplicaError,
    Waiting,
    open_replica,
    printable,
)
from trio_replica._util.logs import log

from .children import Child, Children, open_children, signal_name
from .console import Console
from .failure import Failure, FailureData
from .job import Job
from .placement import Placement, agree_on_placement

logger = logging.getLogger("trio_replica.run")

# An engine's workers often die of their leader's orderly exit, and may be noticed first.
_SETTLE_SECONDS = 1
_REPORT_SECONDS = 0.5  # A slow reader must not hold up the stop.
_STOPPED_CLEANLY = (0, 128 + signal.SIGTERM)


class State(StrEnum):
    assembling = "assembling"
    starting = "starting"  # Some rank is not ready yet.
    running = "running"
    done = "done"  # Our children exited with 0, and we wait for the others.
    draining = "draining"
    stopping = "stopping"


class LauncherNode:
    def __init__(
        self,
        job: Job,
        console: Console,
        rank: int,
        attempt: int,
        restarts_spent: int,
        announce: Callable[[Failure], None],
    ) -> None:
        self.rank = rank
        self.attempt = attempt
        self.restarts_spent = restarts_spent
        self.state = State.assembling
        self.missing = set(range(1, job.rendezvous.nnodes)) if rank == 0 else {0}
        self.listening: Listening | None = None
        self.listening_or_ended = trio.Event()
        self.done_assembling = trio.Event()
        self.replica: Replica | None = None
        self.children: Children | None = None
        self.failure: Failure | None = None
        self.told_to_stop = False
        self.ready_seconds = 0.0
        self._job = job
        self._console = console
        self._announce = announce
        self._speaks = rank == 0 or not job.local  # Local nodes share one log.
        self._assembly = trio.CancelScope()
        self._healthy = False
        self._signal_was_forwarded = False  # on any node
        self._ready_since = math.inf
        self._readiness_settled = trio.Event()
        self._children_done = trio.Event()
        self._recent_signal, self._signal_expiry = 0, -math.inf

    @property
    def ready(self) -> bool:
        return self.state == State.running and self._healthy and self._is_live()

    async def run(self, addr: str) -> None:
        async with open_children(self._job, self._console) as self.children:
            try:
                with self._assembly:
                    await self._take_part(addr, self.children)
            except RankLost as lost:
                self.failure = Failure.from_loss(lost, final=self._signal_was_forwarded)
                self._announce(self.failure)
            except ReplicaError as error:
                self.failure = Failure(str(error), final=True)
            except ValueError as error:
                is_usage = self.replica is None  # open_replica() refused a setting
                self.failure = Failure(printable(str(error)), 2 if is_usage else 1, final=True)
            self.state = State.stopping
            self.listening_or_ended.set()
            self.done_assembling.set()
            self.ready_seconds = max(trio.current_time() - self._ready_since, 0)
            if self.failure:  # Our report should precede whatever the children say as they stop.
                with trio.move_on_after(_REPORT_SECONDS):
                    await self._console.stderr.flush()
            await self.children.stop()

    async def _take_part(self, addr: str, children: Children) -> None:
        job = self._job
        async with open_replica(
            addr,
            rank=self.rank,
            nnodes=job.rendezvous.nnodes,
            # After a failure, the others may take their whole grace to come back.
            timeout=job.rendezvous.timeout + (job.grace if self.attempt else 0),
            silence_timeout=job.silence_timeout,
            name=job.name,
            attempt=self.attempt,
            config={**job.config, "--serve": job.serve, "--max-restarts": job.max_restarts},
            secret=job.secret,
            tls=job.leader_tls if self.rank == 0 else job.worker_tls,
            bind=job.bind if self.rank == 0 else None,
            on_event=self._observe,
        ) as replica:
            self.replica, self.attempt, self.state = replica, replica.attempt, State.starting
            self.missing.clear()
            self.done_assembling.set()
            everywhere = self.listening is not None and not self.listening.host
            placement = await agree_on_placement(
                replica, job, self.restarts_spent, listens_everywhere=everywhere
            )
            self.restarts_spent = placement.restarts_spent
            await children.start(placement)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch_children, children)
                probing = trio.CancelScope()
                nursery.start_soon(self._watch_health, children, placement, probing)
                nursery.start_soon(self._watch_for_end, replica, probing)
                if not job.serve:
                    nursery.start_soon(self._watch_for_forwarded_signal, replica)
                await self._await_readiness(replica)
                if job.serve:
                    await self._drain_when_asked(replica, children)
                else:
                    await self._children_done.wait()
                    self.state = State.done
                await replica.finish()
                nursery.cancel_scope.cancel()

    def _observe(self, event: Event) -> None:
        match event:
            case Listening():
                self.listening = event
                self.listening_or_ended.set()
            case Joined(rank=rank):
                self.missing -= {0, rank}
            case Dropped(rank=rank):
                self.missing.add(rank)
            case Waiting(missing=missing):
                self.missing = set(missing)

    async def _watch_children(self, children: Children) -> None:
        for _ in range(self._job.nproc):
            try:
                child = await children.endings.receive()
            except trio.EndOfChannel:
                self._fail("the launcher's guardian process died")
                return
            if await self._is_failure(child):
                self._fail_for(child)
                return
        self._children_done.set()

    async def _is_failure(self, child: Child) -> bool:
        if not self._job.serve:
            return child.returncode != 0 or bool(self._ending_signal())
        if not self.told_to_stop:
            return True
        if child.exit_code not in _STOPPED_CLEANLY and self.rank != 0:
            await trio.sleep(_SETTLE_SECONDS)
        return child.exit_code not in _STOPPED_CLEANLY

    def _fail_for(self, child: Child) -> None:
        detail, code = child.describe(), child.exit_code
        if code == 0 and self._job.serve:
            detail, code = f"{detail}, though nobody asked it to stop", 1
        self._fail(detail, code or 128 + self._ending_signal(), child.stderr.last_lines())

    async def _watch_health(
        self, children: Children, placement: Placement, probing: trio.CancelScope
    ) -> None:
        await children.started.wait()
        self._log_start(children, placement)
        probe = self._job.probe
        if probe is None or not (self.rank == 0 or probe.on_workers):
            self._set_healthy(True)
            return
        from .probe import watch

        with probing:
            problem = await watch(probe, placement.fill(probe.url), self._set_healthy)
            self._fail(problem, 1, children.launched()[0].stderr.last_lines())

    def _log_start(self, children: Children, placement: Placement) -> None:
        pids = [child.pid for child in children.launched()]
        program = children.launched()[0].program
        log(
            logger,
            logging.INFO,
            f"rank {self.rank} started {program} (pid {', '.join(map(str, pids))})",
            {"rank": self.rank, "pids": pids, "master": placement.master_endpoint},
        )

    def _set_healthy(self, healthy: bool) -> None:
        self._healthy = healthy
        if healthy:
            self._readiness_settled.set()

    async def _watch_for_end(self, replica: Replica, probing: trio.CancelScope) -> None:
        if self._job.serve:
            reason = await replica.stop_requested()
            self._begin_draining()
            if self._speaks:
                log(logger, logging.INFO, f"draining, because {reason}")
        else:
            await self._children_done.wait()
        probing.cancel()
        self._readiness_settled.set()

    async def _watch_for_forwarded_signal(self, replica: Replica) -> None:
        await replica.stop_requested()
        self._signal_was_forwarded = True

    async def _await_readiness(self, replica: Replica) -> None:
        # A collective cannot be abandoned, so a node that will never be ready says that instead.
        await self._readiness_settled.wait()
        if all(await replica.all_gather(self._healthy)) and not self.told_to_stop:
            self.state, self._ready_since = State.running, trio.current_time()
            if self._speaks and (self._job.serve or self._job.probe):
                log(logger, logging.INFO, "every rank is ready")

    async def _drain_when_asked(self, replica: Replica, children: Children) -> None:
        await replica.stop_requested()
        self._begin_draining()
        await replica.barrier()  # From here, no node takes its child's exit for a crash.
        if not replica.is_leader:
            return
        children.ask_to_stop(signal.SIGTERM, drain=True)
        with trio.move_on_after(self._job.drain_timeout) as drain:
            await self._children_done.wait()
            if any(child.returncode for child in children.launched()):
                await children.gone.wait()  # A wrapper script dies at once; its server drains on.
        if drain.cancelled_caught:
            limit = f"--drain-timeout {self._job.drain_timeout:g}"
            stderr = children.launched()[0].stderr.last_lines() if children.launched() else []
            self._fail(f"the drain did not complete within {limit}", 1, stderr)
            children.kill()

    def _begin_draining(self) -> None:
        self.told_to_stop, self.state = True, State.draining

    def handle_signal(self, number: int) -> None:
        got = f"the launcher got {signal_name(number)}"
        if self.replica is None or self.children is None:
            self._give_up_assembling(number)
        elif not self._is_live():
            self.told_to_stop = True
        elif self._job.serve:
            self._begin_draining()
            self.replica.request_stop(f"on rank {self.rank}, {got}")
        elif number in (signal.SIGTERM, signal.SIGINT):
            self.told_to_stop = True
            self._fail(got, 128 + number)
            self.children.ask_to_stop(number)
        else:
            # These may mean "save" or "reload". The job goes on unless a child ends of them.
            self._recent_signal = number
            self._signal_expiry = trio.current_time() + self._job.grace
            self._signal_was_forwarded = True
            # If this signal ends our child, children on other nodes may fail first. Tell those
            # nodes now that no restart should follow.
            self.replica.request_stop(got)
            self.children.forward(number)

    def kill(self) -> None:
        self.told_to_stop = True
        self._fail("a second Ctrl-C killed the children", 128 + signal.SIGINT)
        if self.children:
            self.children.kill()

    def abandon(self, failure: Failure) -> None:
        """Stop waiting for an assembly that cannot happen."""
        if self.state == State.assembling:
            self.failure = failure
            self._assembly.cancel("another local node was refused")

    def _give_up_assembling(self, number: int) -> None:
        self.told_to_stop = True
        self._assembly.cancel(f"got {signal_name(number)}")
        if not self._job.serve and not self.failure:
            message = f"got {signal_name(number)} before the replica had assembled"
            self.failure = Failure(message, 128 + number, final=True)

    def _ending_signal(self) -> int:
        return self._recent_signal if trio.current_time() <= self._signal_expiry else 0

    def _is_live(self) -> bool:
        return self.replica is not None and self.replica.ending is None

    def _fail(self, detail: str, exit_code: int = 1, stderr: list[str] | None = None) -> None:
        if self.replica and self._is_live():
            final = self.told_to_stop or self._signal_was_forwarded
            report = FailureData(exit_code, stderr or [], final)
            self.replica.fail(detail, data=msgspec.to_builtins(report))
