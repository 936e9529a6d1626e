"""What a job's attempt and a server's have in common: start the children, and watch them."""

import abc
import logging
import math
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from trio_replica import Member, Replica, format_ranks
from trio_replica.launching import to_ranges
from trio_replica_commands.plumbing import clip

from .children import ChildRecord, Children
from .diagnosis.facts import Alarm, Kind
from .failure import NO_RESTART, FailureData
from .inquiry import hangs
from .inquiry.account import Account, own_account
from .inquiry.leader import Inquirer
from .inquiry.node import Inquiry
from .inquiry.observer import Observer
from .job import Job
from .placement import Placement
from .readiness.check import GaveUp
from .readiness.tally import Tally
from .status import NodeStatus, State

if TYPE_CHECKING:
    from .readiness.node import NodeChecks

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
        self._preempted = trio.Event()
        self._ready_since = math.inf
        self._tally = Tally(replica)
        self._checks: NodeChecks | None = None
        self._waiting_to_start = trio.CancelScope()  # If this is cancelled, no child starts.
        self._not_before = -math.inf
        self._stopped: set[int] = set()  # Nodes whose children are known to have gone for good.
        self._has_begun = False  # to start the children, which takes a moment
        self._start_has_returned = trio.Event()  # even if some child could not be started
        self._probing = trio.CancelScope()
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

    async def run(self, placement: Placement, not_before: float) -> None:
        """No child is started until the time `not_before`."""
        self._not_before = not_before
        # Start no child for a replica that has ended.
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_children, placement)
                nursery.start_soon(self._follow_readiness)
                nursery.start_soon(self._watch_preemption)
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
        logger.warning(f"node {self._replica.rank} got SIGTERM, and leaves its seat to another")
        if not self._has_begun:
            self._end_for_preemption("it was preempted before its children had started")

    def _end_for_preemption(self, detail: str) -> None:
        """Only a loss makes the others re-form, so this is one, though nothing went wrong."""
        if self.is_live:
            data = FailureData(128 + signal.SIGTERM, orderly=True, kind=Kind.preemption)
            data.stopped = to_ranges(self._stopped | {self._replica.rank})
            data.end(self._replica, detail)

    def kill(self) -> None:
        self._fail(Kind.signal, "a second Ctrl-C killed the children", 128 + signal.SIGINT)
        self._children.kill()

    def _request_stop(self, reason: str) -> None:
        """After this no node restarts, and a server drains."""
        self.requested_stop |= self.is_live
        self._replica.request_stop(reason)

    # The children

    async def _run_children(self, placement: Placement) -> None:
        members = await self._replica.members() if self._replica.is_leader else ()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_for_trouble, placement, members)
            with self._waiting_to_start:
                await trio.sleep_until(self._not_before)
                await self._wait_for_our_turn(placement)
            if self._waiting_to_start.cancel_called or not self.is_live:
                self._children_done.set()
                return
            self._has_begun = True
            await self._children.start(self._observer.environ)
            self._start_has_returned.set()
            nursery.start_soon(self._watch_children)
            await self._run_checks(placement)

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
            await trio.sleep_until(self._not_before)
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
            data.stopped = to_ranges(self._stopped)
            data.end(self._replica, detail)

    def _fail(self, kind: Kind, detail: str, exit_code: int = 1, lines: Sequence[str] = ()) -> None:
        """For a failure of the launcher's own finding, whose cause needs no inquiry."""
        self._conclude(Account(detail, FailureData(exit_code, list(lines), kind=kind)))

    # Readiness

    async def _wait_for_our_turn(self, placement: Placement) -> None:
        """With --worker-port, the leader's turn to start its children comes after the workers'."""
        if not self._job.has_checks:
            return
        from .readiness.node import NodeChecks  # A plain job need not load this.

        tell = self._tally.set_own_problem
        self._checks = NodeChecks(self._job, self._replica, placement, self._children, tell)
        try:
            await self._checks.before_the_start()
        except GaveUp as error:
            await self._raise_the_alarm(error)
            await trio.sleep_forever()  # The inquiry ends the attempt.

    async def _run_checks(self, placement: Placement) -> None:
        await self._children.started.wait()
        self._log_start(placement)
        if self._checks is None:
            self._tally.set_own_problem(None)
            return
        with self._probing:
            try:
                await self._checks.after_the_start()
            except GaveUp as error:
                await self._raise_the_alarm(error)

    async def _raise_the_alarm(self, error: GaveUp) -> None:
        lines = tuple(self._children.records[0].stderr.last_lines())
        detail = clip(str(error), 2000)
        await self._inquiry.report(Alarm(Kind.probe, self._replica.rank, detail, lines))

    async def _follow_readiness(self) -> None:
        job, tally, status = self._job, self._tally, self._status
        speaks, is_awaited = job.speaks(self._replica.rank), job.serve or job.has_checks
        status.tally = tally
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tally.exchange_news)
            if speaks:
                nursery.start_soon(tally.log_reasons, lambda: status.wants_to_be_ready, is_awaited)
            await tally.wait_until_ready()
            self._ready_since = trio.current_time()
            if status.state == State.starting:
                status.state = State.running
                if speaks and is_awaited:
                    logger.info("every node is ready")

    def _log_start(self, placement: Placement) -> None:
        rank, launched = self._replica.rank, self._children.launched()
        pids = [child.pid for child in launched]
        ranks = format_ranks(child.rank for child in launched)
        text = f"node {rank} started {launched[0].name} as RANK {ranks}"
        text += f" (pid {', '.join(map(str, pids))})"
        facts = {"rank": rank, "pids": pids, "master": placement.master_endpoint}
        logger.info(text, extra=facts)
