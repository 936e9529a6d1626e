"""A server goes on until a signal, and then it drains: the leader first, and the workers after."""

import logging
import math
import signal
from contextlib import suppress
from dataclasses import dataclass

import trio

from trio_replica import Member, Replica, printable

from ..options import flag, seconds_or_inf, seconds_or_zero, switch
from ..signals import signal_name
from ..wording import name_nodes
from .attempt import Attempt, Judgement, Policy, Step
from .blame.failure import NO_RESTART, Kind
from .children import ChildRecord

logger = logging.getLogger("trio_replica.run")

# An engine's workers often die of their leader's orderly exit, and may be noticed first.
_SETTLE_SECONDS = 1
_REMINDER_SECONDS = 60
_STOPPED_CLEANLY = (0, 128 + signal.SIGTERM)
_PREEMPTED, _DRAINED = "preempted", "drained"  # channels


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    serve: bool = switch("COMMAND should never exit, and a signal drains it.")
    drain_delay: float = flag(
        0,
        seconds_or_zero,
        "SECONDS",
        "Time to keep serving after /readyz turns 503. A child that ends in it has failed. It is "
        "skipped if the replica has never been ready.",
    )
    drain_timeout: float = flag(
        60, seconds_or_inf, "SECONDS", "Time for the leader's child to finish, after that."
    )

    def __post_init__(self) -> None:
        if self.drain_delay and not self.serve:
            raise ValueError(
                "--drain-delay is for a server, since a job is not drained; add --serve"
            )


class ServerPolicy(Policy):
    def __init__(self, attempt: Attempt, options: ServingOptions, *, logs_for_all: bool) -> None:
        super().__init__(attempt)
        self._options = options
        self._logs_for_all = logs_for_all
        self._draining = trio.Event()
        self._delay_ends = math.inf  # Until then, every child is meant to keep serving.
        self._is_final = False  # whether we drain for a stop, and not only for a preemption
        self._preempted: Member | None = None  # On the leader: the first node that was.
        self._send_reason, self._reasons = trio.open_memory_channel[str](2)

    def _obey(self, number: int) -> None:
        rank = self.attempt.replica.rank
        self.attempt.request_stop(f"on node {rank}, the launcher got {signal_name(number)}")
        self._begin_draining()

    async def during_before_attempt(self) -> None:
        """A server that has not started has nothing to drain."""
        reason = await self.attempt.replica.stop_requested()
        if reason != NO_RESTART:
            logger.info(f"not starting the children, because {printable(reason)}")
            self.attempt.replica.shutdown(reason)

    async def judge(self, child: ChildRecord) -> Judgement | None:
        if trio.current_time() >= self._delay_ends:
            if child.exit_code in _STOPPED_CLEANLY or _interrupted_itself(child):
                return None
            if not self.attempt.replica.is_leader:
                await trio.sleep(_SETTLE_SECONDS)
        if self.attempt.children.begin_stop.is_set():
            return None  # The drain is over.
        remark = "" if child.exit_code else ", though nobody asked it to stop"
        # A drain ends the other children anyway, so an inquiry would learn nothing from them.
        return Judgement(child.exit_code or 1, remark, needs_no_inquiry=self._draining.is_set())

    # Draining

    async def work(self) -> None:
        attempt, replica = self.attempt, self.attempt.replica
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hear_of_stop)
            if attempt.restarts.replace_preempted:
                nursery.start_soon(self._hear_of_preemption)
            reason = await self._reasons.receive()
            self._begin_draining()
            if self._logs_for_all:
                logger.info(f"draining, because {reason}")
            # The leader's engine may take the others with it. So first, every node must know not
            # to take its child's exit for a crash.
            await tell_the_leader_of_the_drain(replica)
            if replica.is_leader:
                await self._wait_for_routers()
                await self._drain()
                if not self._is_final and attempt.is_live:
                    await self._stop_every_node()
                if not self._is_final:
                    detail = "it was preempted, and the replica has drained"
                    attempt.end_for_preemption(detail, of=self._preempted)
            nursery.cancel_scope.cancel()

    async def _hear_of_stop(self) -> None:
        reason = await self.attempt.replica.stop_requested()
        if reason != NO_RESTART:
            self._is_final = True
            self._send_reason.send_nowait(reason)

    def _begin_draining(self) -> None:
        attempt = self.attempt
        attempt.inquiry.cut_short()  # It would take the children that we stop for culprits.
        self._delay_ends = min(self._delay_ends, trio.current_time() + self._delay)
        self._draining.set()
        attempt.waiting_to_start.cancel()
        attempt.probing.cancel()
        attempt.progress.excuse()
        if attempt.is_live:
            attempt.announce(Step.draining)

    @property
    def _delay(self) -> float:
        """No router sends requests to a replica that has never been ready."""
        return self._options.drain_delay if self.attempt.ready_since < math.inf else 0

    async def _wait_for_routers(self) -> None:
        """They go on sending requests for a while after /readyz has turned 503."""
        delay = self._delay
        if delay:
            logger.info(f"/readyz is 503 on every node; serving for --drain-delay {delay:g} more")
            await trio.sleep(delay)

    async def _drain(self) -> None:
        children, timeout = self.attempt.children, self._options.drain_timeout
        children.ask_to_stop(signal.SIGTERM)
        with trio.move_on_after(timeout) as drain:
            await self.attempt.children_done.wait()
            if any(child.returncode for child in children.launched()):
                await children.gone.wait()  # A wrapper script dies at once; its server drains on.
        if drain.cancelled_caught:
            detail = f"the drain did not complete within --drain-timeout {timeout:g}"
            self.attempt.fail(Kind.drain, detail, 1, children.records[0].stderr.last_lines())
            children.kill()

    # Preemption

    async def watch_preemption(self) -> None:
        """Requests in flight need every node, so all drain first, as they would for a stop."""
        attempt, replica = self.attempt, self.attempt.replica
        async with trio.open_nursery() as nursery:
            if attempt.restarts.replace_preempted:
                nursery.start_soon(self._stop_when_drained)
            await attempt.preempted.wait()
            self._begin_draining()
            with suppress(trio.ClosedResourceError):  # A drain for a stop has just finished.
                await replica.channel(_PREEMPTED).send(None, to=range(replica.nnodes))

    async def _hear_of_preemption(self) -> None:
        replica = self.attempt.replica
        message = await replica.channel(_PREEMPTED).receive()
        if replica.is_leader:
            self._preempted = (await replica.members())[message.sender]
        self._send_reason.send_nowait(f"node {message.sender} was preempted")

    async def _stop_every_node(self) -> None:
        """Once the attempt has ended, a preempted node could not say when its children had gone."""
        nodes = range(self.attempt.replica.nnodes)
        await self.attempt.replica.channel(_DRAINED).ask(None, to=nodes)
        self.attempt.stopped.update(nodes)

    async def _stop_when_drained(self) -> None:
        attempt = self.attempt
        with suppress(trio.ClosedResourceError):  # A drain for a stop has finished.
            async for question in attempt.replica.channel(_DRAINED):
                if attempt.start_was_called:
                    await attempt.start_has_returned.wait()
                    attempt.children.begin_stop.set()
                    await attempt.children.gone.wait()
                await question.reply(None)


async def tell_the_leader_of_the_drain(replica: Replica) -> None:
    """The leader returns only when every worker has called this, and logs who has not.

    A barrier would do that too. But it would hold up the workers, which need not wait.
    """
    channel = replica.channel("draining")
    if not replica.is_leader:
        await channel.send(None, to=0)
        return
    missing = set(range(1, replica.nnodes))
    while missing:
        with trio.move_on_after(_REMINDER_SECONDS):
            while missing:
                missing.discard((await channel.receive()).sender)
        if missing:
            text = f"waiting for {name_nodes(missing)} to be draining"
            logger.info(text, extra={"missing": sorted(missing)})


def _interrupted_itself(child: ChildRecord) -> bool:
    """vLLM turns our SIGTERM into a SIGINT while it is still starting."""
    was_asked_to_stop = child.signals[-1:] == [signal.SIGTERM]
    if child.exit_code != 128 + signal.SIGINT or not was_asked_to_stop:
        return False
    logger.warning(f"{child.describe()}; some engines end a drain so, and it counts as complete")
    return True
