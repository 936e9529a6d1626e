"""An attempt at serving: it goes on until a signal, and then the leader drains first."""

import logging
import math
import signal
from contextlib import suppress

import trio

from trio_replica import Replica
from trio_replica_commands.signals import signal_name

from .attempt import Attempt
from .children import ChildRecord, Children
from .diagnosis.facts import Kind
from .failure import NO_RESTART
from .gathering import gather_reports
from .job import Job
from .status import NodeStatus, State

logger = logging.getLogger("trio_replica.run")

# An engine's workers often die of their leader's orderly exit, and may be noticed first.
_SETTLE_SECONDS = 1
_STOPPED_CLEANLY = (0, 128 + signal.SIGTERM)
_PREEMPTED, _DRAINED = "preempted", "drained"  # channels


class ServerAttempt(Attempt):
    def __init__(
        self,
        job: Job,
        replica: Replica,
        children: Children,
        status: NodeStatus,
        may_stop: trio.Event,
    ) -> None:
        super().__init__(job, replica, children, status, may_stop)
        self._draining = trio.Event()
        self._delay_ends = math.inf  # Until then, every child is meant to keep serving.
        self._is_final = False  # whether we drain for a stop, and not only for a preemption
        self._send_reason, self._reasons = trio.open_memory_channel[str](2)

    async def _work(self) -> None:
        replica = self._replica
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hear_of_stop)
            if self._job.replace_preempted:
                nursery.start_soon(self._hear_of_preemption)
            reason = await self._reasons.receive()
            self._begin_draining()
            if self._job.speaks(replica.rank):
                logger.info(f"draining, because {reason}")
            # The leader's engine may take the others with it. So first, every node must know not
            # to take its child's exit for a crash.
            await gather_reports(replica, "draining", self._draining)
            if replica.is_leader:
                await self._wait_for_routers()
                await self._drain()
                if not self._is_final and self.is_live:
                    await self._stop_every_node()
                if not self._is_final:
                    self._end_for_preemption(f"it has drained, because {reason}")
            nursery.cancel_scope.cancel()

    async def _hear_of_stop(self) -> None:
        if (reason := await self._replica.stop_requested()) != NO_RESTART:
            self._is_final = True
            self._send_reason.send_nowait(reason)

    async def _hear_of_preemption(self) -> None:
        message = await self._replica.channel(_PREEMPTED).receive()
        self._send_reason.send_nowait(f"node {message.sender} was preempted")

    async def _watch_preemption(self) -> None:
        """Requests in flight need every node, so all drain first, as they would for a stop."""
        async with trio.open_nursery() as nursery:
            if self._job.replace_preempted:
                nursery.start_soon(self._stop_when_drained)
            await self._preempted.wait()
            self._begin_draining()
            with suppress(trio.ClosedResourceError):  # A drain for a stop has just finished.
                await self._replica.channel(_PREEMPTED).send(None, to=range(self._replica.nnodes))

    async def _stop_every_node(self) -> None:
        """Once the attempt has ended, a preempted node could not say when its children had gone."""
        nodes = range(self._replica.nnodes)
        await self._replica.channel(_DRAINED).ask(None, to=nodes)
        self._stopped.update(nodes)

    async def _stop_when_drained(self) -> None:
        with suppress(trio.ClosedResourceError):  # A drain for a stop has finished.
            async for question in self._replica.channel(_DRAINED):
                if self._has_begun:
                    await self._start_has_returned.wait()
                    self._may_stop.set()
                    await self._children.gone.wait()
                await question.reply(None)

    @property
    def _delay(self) -> float:
        """No router sends requests to a replica that has never been ready."""
        return self._job.drain_delay if self._ready_since < math.inf else 0

    async def _wait_for_routers(self) -> None:
        """They go on sending requests for a while after /readyz has turned 503."""
        if delay := self._delay:
            logger.info(f"/readyz is 503 on every node; serving for --drain-delay {delay:g} more")
            await trio.sleep(delay)

    async def _drain(self) -> None:
        children = self._children
        children.ask_to_stop(signal.SIGTERM)
        with trio.move_on_after(self._job.drain_timeout) as drain:
            await self._children_done.wait()
            if any(child.returncode for child in children.launched()):
                await children.gone.wait()  # A wrapper script dies at once; its server drains on.
        if drain.cancelled_caught:
            limit = f"--drain-timeout {self._job.drain_timeout:g}"
            lines = children.records[0].stderr.last_lines()
            self._fail(Kind.drain, f"the drain did not complete within {limit}", 1, lines)
            children.kill()

    def _begin_draining(self) -> None:
        self._inquiry.cut_short()  # It would take the children that we stop for culprits.
        self._delay_ends = min(self._delay_ends, trio.current_time() + self._delay)
        self._draining.set()
        self._waiting_to_start.cancel()
        self._probing.cancel()
        self._observer.progress.excuse()
        if self.is_live:
            self._status.state = State.draining

    async def _judge(self, child: ChildRecord) -> None:
        if trio.current_time() >= self._delay_ends:
            if child.exit_code in _STOPPED_CLEANLY or self._interrupted_itself(child):
                return
            if not self._replica.is_leader:
                await trio.sleep(_SETTLE_SECONDS)
        if self._may_stop.is_set():
            return  # The drain is over, so it no longer matters how a child ends.
        remark = "" if child.exit_code else ", though nobody asked it to stop"
        # A drain ends the other children anyway, so an inquiry would learn nothing from them.
        await self._report(child, child.exit_code or 1, remark, at_once=self._draining.is_set())

    def _interrupted_itself(self, child: ChildRecord) -> bool:
        """vLLM turns our SIGTERM into a SIGINT while it is still starting."""
        was_asked_to_stop = child.signals[-1:] == [signal.SIGTERM]
        if child.exit_code != 128 + signal.SIGINT or not was_asked_to_stop:
            return False
        logger.warning(
            f"{child.describe()}; some engines end a drain so, and it counts as complete"
        )
        return True

    def handle_signal(self, number: int) -> None:
        rank = self._replica.rank
        self._request_stop(f"on node {rank}, the launcher got {signal_name(number)}")
        self._begin_draining()
