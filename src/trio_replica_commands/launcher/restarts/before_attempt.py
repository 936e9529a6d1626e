"""--before-attempt: each node checks or cleans itself, and no child starts until all have passed.

A node that fails gives notice, as a preempted one does. So it never comes back, a spare may have
its seat at once, and no restart is spent. That matters when a crash has just spent the last restart
and the check then finds the broken GPU behind it.

But a failure says something about a node only if other nodes pass. A typo fails everywhere, and
would use up the spares and then leave them waiting. So the nodes compare their results before any
of them ends the attempt. Each takes part, even one that has no command.
"""

import logging
from typing import Annotated

import msgspec
import trio

from trio_replica import Replica, printable
from trio_replica_commands.wording import name_nodes

from ..diagnosis.facts import Kind
from ..failure import NO_RESTART, FailureData
from ..job import CannotStart, Job
from ..output.console import Console
from ..placement import Placement
from ..status import NodeStatus
from .check import CheckFailure, open_check
from .leftovers import Leftovers

logger = logging.getLogger("trio_replica.run")

# Re-forming is free, so a scheduler that keeps starting a bad node could hold the job for ever.
MOST_FAILURES_IN_A_ROW = 10


class _Result(msgspec.Struct, array_like=True):
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)]
    failures_in_a_row: Annotated[int, msgspec.Meta(ge=0)]  # A newcomer learns this from the others.
    spares: int  # Only the leader knows of any.


class BeforeAttempt:
    """One node's part in the checks, across its attempts."""

    def __init__(
        self, job: Job, console: Console, status: NodeStatus, leftovers: Leftovers
    ) -> None:
        self._job = job
        self._status = status
        self._console = console
        self._leftovers = leftovers
        self._failures_in_a_row = 0

    async def run(self, replica: Replica, placement: Placement, not_before: float) -> None:
        """Return once every node has passed. Otherwise the replica ends, which cancels us."""
        if not placement.any_node_checks:
            return
        self._status.awaits_before_attempt = True
        async with trio.open_nursery() as nursery:
            if self._job.serve:
                nursery.start_soon(_shut_down_on_stop, replica)
            await trio.sleep_until(not_before)  # A command may clean up after the old children.
            if self._job.before_attempt:
                await self._check(replica, placement)
            await self._compare(replica, None)
            self._status.awaits_before_attempt = False
            nursery.cancel_scope.cancel()

    async def _check(self, replica: Replica, placement: Placement) -> None:
        leftovers = await self._leftovers.paths()
        async with open_check(self._job, placement, self._console, leftovers) as check:
            if failure := await check.wait():
                text = f"on node {replica.rank}, {printable(failure.detail)}"
                logger.error(text, extra={"rank": replica.rank})
                # A command that has timed out may be impossible to kill. Leaving the block waits
                # for that, so the others hear first.
                await self._compare(replica, failure)

    async def _compare(self, replica: Replica, own: CheckFailure | None) -> None:
        """Return only if every node has passed."""
        mine = [own.exit_code if own else 0, self._failures_in_a_row, self._status.spares.total()]
        try:
            results = msgspec.convert(await replica.all_gather(mine), list[_Result])
        except msgspec.ValidationError as error:
            raise CannotStart(f"a peer's launcher sent a malformed result: {error}") from None
        failed = {node: each.exit_code for node, each in enumerate(results) if each.exit_code}
        if not failed:
            self._failures_in_a_row = 0
            return
        self._failures_in_a_row = 1 + max(each.failures_in_a_row for each in results)
        why_final = self._why_final(failed, replica.nnodes, results[0].spares)
        if own and why_final is None:
            replica.give_notice()
        await replica.barrier()  # Every notice must reach the leader before the failure does.

        speaker = min(failed, key=lambda node: failed[node] not in self._job.no_restart_on)
        if own and replica.rank == speaker:
            detail = own.detail
            if others := sorted(failed.keys() - {speaker}):
                detail += f"; it also failed on {name_nodes(others)}"
            if why_final is None:
                detail += "; those nodes leave" if others else "; that node leaves"
            else:
                detail += why_final
            data = FailureData(own.exit_code, own.lines, kind=Kind.before_attempt)
            data.end(replica, detail, final=why_final is not None)
        await trio.sleep_forever()

    def _why_final(self, failed: dict[int, int], nnodes: int, spares: int) -> str | None:
        """The end of the message, or `None` if other nodes may take the seats of those."""
        job = self._job
        if code := next((code for code in failed.values() if code in job.no_restart_on), None):
            return f"; --no-restart-on {code} makes that final"
        has_spares = 0 not in failed and spares >= len(failed)
        if job.local or nnodes == 1 or not (job.re_forms or has_spares):
            return ""  # Nobody expects a replacement in such a job.
        if len(failed) == nnodes:
            return "; no node passed, so none is replaced"
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            return f"; giving up, since it has ended {MOST_FAILURES_IN_A_ROW} attempts in a row"
        return None


async def _shut_down_on_stop(replica: Replica) -> None:
    """A server that has not started has nothing to drain."""
    if (reason := await replica.stop_requested()) != NO_RESTART:
        logger.info(f"not starting the children, because {printable(reason)}")
        replica.shutdown(reason)
