"""What a job's attempt and a server's have in common: start the children, and watch them."""

import abc
import logging
import math
import signal
from collections.abc import Sequence

import trio

from trio_replica import Member, Replica, format_ranks
from trio_replica._util.logs import log
from trio_replica._util.text import clip

from .children import ChildRecord, Children
from .diagnosis.facts import Alarm, Kind
from .failure import NO_RESTART, FailureData
from .gathering import gather_reports
from .inquiry import hangs
from .inquiry.account import Account, own_account
from .inquiry.leader import Inquirer
from .inquiry.node import Inquiry
from .inquiry.observer import Observer
from .job import Job
from .placement import Placement
from .status import NodeStatus, State

logger = logging.getLogger("trio_replica.run")


class Attempt(abc.ABC):
    """One node's part in one assembly of the replica."""

    def __init__(
        self,
        job: Job,
        replica: Replica,
        children: Children,
        status: NodeStatus,
        may_stop: trio.Event,
    ) -> None:
        """Setting `may_stop` stops the children, with one grace however this attempt ends."""
        self.ready_seconds = 0.0  # Known once `run` has ended.
        self.requested_stop = False  # by this node
        self._job = job
        self._replica = replica
        self._children = children
        self._status = status
        self._may_stop = may_stop
        self._observer = Observer(job, replica.rank, children)
        self._inquiry = Inquiry(replica, children, self._observer, self._conclude)
        self._has_begun = False
        self._preempted = trio.Event()
        self._ready_since = math.inf
        self._probing = trio.CancelScope()
        self._has_been_healthy = trio.Event()
        self._children_done = trio.Event()

    @abc.abstractmethod
    def handle_signal(self, number: int) -> None:
        """The launcher got this signal while the replica is live."""

    @abc.abstractmethod
    async def _judge(self, child: ChildRecord) -> None:
        """Decide whether the way that `child` has ended is a failure, and `_report` it."""

    @abc.abstractmethod
    async def _work(self) -> None:
        """Return when this node is ready to finish."""

    @abc.abstractmethod
    async def _watch_preemption(self) -> None:
        """Once `_preempted` is set, see to it that the attempt ends."""

    @property
    def is_live(self) -> bool:
        return self._replica.ending is None

    @property
    def was_preempted(self) -> bool:
        return self._preempted.is_set()

    async def run(self, placement: Placement) -> None:
        # Start no child for a replica that has ended.
        await trio.lowlevel.checkpoint_if_cancelled()
        self._has_begun = True
        try:
            members = await self._replica.members() if self._replica.is_leader else ()
            await self._children.start(self._observer.environ)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch_children)
                nursery.start_soon(self._watch_health, placement)
                nursery.start_soon(self._await_readiness)
                nursery.start_soon(self._watch_preemption)
                nursery.start_soon(self._watch_for_trouble, placement, members)
                await self._work()
                if self._inquiry.has_trouble:
                    await trio.sleep_forever()
                await self._replica.finish()
                nursery.cancel_scope.cancel()
        finally:
            self.ready_seconds = max(trio.current_time() - self._ready_since, 0)

    def preempt(self) -> None:
        """This node's machine is being taken away. The others are to go on with another."""
        if self.was_preempted:
            return
        self._preempted.set()
        self._replica.give_notice()
        text = f"node {self._replica.rank} got SIGTERM, and leaves its seat to another"
        log(logger, logging.WARNING, text)
        if not self._has_begun:
            self._end_for_preemption("it was preempted before its children had started")

    def _end_for_preemption(self, detail: str) -> None:
        """Only a loss makes the others re-form, so this is one, though nothing went wrong."""
        if self.is_live:
            data = FailureData(128 + signal.SIGTERM, orderly=True, kind=Kind.preemption)
            data.end(self._replica, detail)

    def kill(self) -> None:
        self._fail(Kind.signal, "a second Ctrl-C killed the children", 128 + signal.SIGINT)
        self._children.kill()

    def _request_stop(self, reason: str) -> None:
        """After this no node restarts, and a server drains."""
        self.requested_stop |= self.is_live
        self._replica.request_stop(reason)

    # The children

    async def _watch_children(self) -> None:
        for _ in range(self._job.nproc):
            try:
                child = await self._children.endings.receive()
            except trio.EndOfChannel:
                self._fail(Kind.launcher, "the launcher's guardian process died")
                return
            await self._judge(child)
        self._children_done.set()

    async def _report(
        self, child: ChildRecord, exit_code: int, remark: str = "", *, at_once: bool = False
    ) -> None:
        """`exit_code` is the job's, and 0 if the child has ended well."""
        if exit_code and child.will_never_run:
            self._request_stop(NO_RESTART)
            remark += "; a restart cannot cure that" if self._job.max_restarts else ""
        facts = await self._observer.examine_ended(child, exit_code, remark)
        if at_once:
            self._conclude(own_account(facts))
        else:
            await self._inquiry.report(facts)

    # Failing

    async def _watch_for_trouble(self, placement: Placement, members: Sequence[Member]) -> None:
        replica, progress = self._replica, self._observer.progress
        self._status.seconds_since_progress = progress.seconds_since_progress

        async def inquire() -> None:
            inquirer = Inquirer(replica, placement.ranks_by_node, [each.host for each in members])
            self._status.read_stacks = inquirer.stacks
            nursery.start_soon(replica.answer_questions, inquirer.answer)
            self._conclude(await inquirer.wait_for_account())

        async def watch_for_a_hang() -> None:
            if detail := await hangs.wait_for_a_hang(replica, self._job, progress):
                await self._inquiry.report(Alarm(Kind.hang, replica.rank, detail))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._inquiry.take_part)
            nursery.start_soon(self._observer.log_stopped_children)
            if replica.is_leader:
                nursery.start_soon(inquire)
            if self._job.hang_timeout is not None:
                nursery.start_soon(hangs.answer_the_leader, replica, progress)
                if replica.is_leader:
                    nursery.start_soon(watch_for_a_hang)
            await self._inquiry.opened.wait()
            self._status.state = State.stopping

    def _conclude(self, account: Account) -> None:
        detail, data = account.detail, account.data
        if data.child_rank is not None and data.exit_code in self._job.no_restart_on:
            self._request_stop(NO_RESTART)
            detail += f"; --no-restart-on {data.exit_code} makes that final"
        if self.is_live:
            data.end(self._replica, detail)

    def _fail(self, kind: Kind, detail: str, exit_code: int = 1, lines: Sequence[str] = ()) -> None:
        """For a failure of the launcher's own finding, whose cause needs no inquiry."""
        self._conclude(Account(detail, FailureData(exit_code, list(lines), kind=kind)))

    # Readiness

    async def _watch_health(self, placement: Placement) -> None:
        await self._children.started.wait()
        self._log_start(placement)
        probe = self._job.probe
        if probe is None or not (self._replica.is_leader or probe.on_workers):
            self._set_healthy(True)
            return
        from .probe import watch

        with self._probing:
            problem = await watch(probe, placement.fill(probe.url), self._set_healthy)
            self._set_healthy(False)
            lines = tuple(self._children.launched()[0].stderr.last_lines())
            await self._inquiry.report(
                Alarm(Kind.probe, self._replica.rank, clip(problem, 2000), lines)
            )

    def _set_healthy(self, healthy: bool) -> None:
        self._status.healthy = healthy
        if healthy:
            self._has_been_healthy.set()

    async def _await_readiness(self) -> None:
        replica, job = self._replica, self._job
        all_ready = replica.channel("all ready")
        try:
            await gather_reports(replica, "ready", self._has_been_healthy)
            await (all_ready.send(None) if replica.is_leader else all_ready.receive())
        except (trio.EndOfChannel, trio.ClosedResourceError):
            return  # The replica has finished already.
        self._ready_since = trio.current_time()
        if self._status.state == State.starting:
            self._status.state = State.running
            if job.speaks(replica.rank) and (job.serve or job.probe):
                log(logger, logging.INFO, "every node is ready")

    def _log_start(self, placement: Placement) -> None:
        rank, launched = self._replica.rank, self._children.launched()
        pids = [child.pid for child in launched]
        ranks = format_ranks(child.rank for child in launched)
        text = f"node {rank} started {launched[0].name} as RANK {ranks}"
        text += f" (pid {', '.join(map(str, pids))})"
        facts = {"rank": rank, "pids": pids, "master": placement.master_endpoint}
        log(logger, logging.INFO, text, facts)
