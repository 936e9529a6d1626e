"""--before-attempt: each node checks or cleans itself, and no child starts until all have passed.

A node that fails gives notice, as a preempted one does. So it never comes back, a spare may have
its seat at once, and no restart is spent. That matters when a crash has just spent the last restart
and the check then finds the broken GPU behind it.

But a failure says something about a node only if other nodes pass. A typo fails everywhere, and
would use up the spares and then leave them waiting. So the nodes compare their results before any
of them ends the attempt. Each takes part, even one that has no command.
"""

import logging
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

import msgspec
import trio

from trio_replica import Replica, open_child, printable

from ...signals import describe_exit
from ...wording import name_nodes
from ..blame.failure import Failure, Kind
from ..output.console import Console
from ..output.lines import Tail
from ..output.relay import Relay
from ..placement import Placement, gather_from_all
from . import RestartOptions
from .leftovers import VARIABLE, Leftovers, listed_in_a_file

logger = logging.getLogger("trio_replica.run")

# Re-forming is free, so a scheduler that keeps starting a bad node could hold the job for ever.
MOST_FAILURES_IN_A_ROW = 10
_TIMED_OUT = 124  # the exit code that `timeout` gives
_LONGEST_GRACE = 5  # A check has nothing to save.


@dataclass(frozen=True)
class CheckFailure:
    exit_code: int
    detail: str
    lines: list[str]


class _Result(msgspec.Struct, array_like=True):
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)]
    failures_in_a_row: Annotated[int, msgspec.Meta(ge=0)]  # A newcomer learns this from the others.
    spares: int  # Only the leader knows of any.


@dataclass(kw_only=True)
class BeforeAttempt:
    """One node's part in the checks, across its attempts."""

    options: RestartOptions
    console: Console
    leftovers: Leftovers
    count_spares: Callable[[], int]
    grace: float
    local: bool
    _failures_in_a_row: int = 0

    async def run(self, replica: Replica, placement: Placement) -> None:
        """Return once every node has passed. Otherwise the replica ends, which cancels us."""
        if self.options.before_attempt:
            async with self._run_command(self.options.before_attempt, placement) as failure:
                if failure:
                    text = f"on node {replica.rank}, {printable(failure.detail)}"
                    logger.error(text, extra={"rank": replica.rank})
                    # A command that has timed out may be impossible to kill. Leaving the block
                    # waits for that, so the others hear first.
                    await self._compare(replica, failure)
        await self._compare(replica, None)

    @asynccontextmanager
    async def _run_command(
        self, command: str, placement: Placement
    ) -> AsyncIterator[CheckFailure | None]:
        """Leaving the block stops the command, and anything that it started in the background."""
        node, output, timeout = placement.node_rank, Tail(), self.options.before_attempt_timeout
        leftovers = await self.leftovers.paths()
        logger.info(f"node {node} is running the --before-attempt command")
        # All goes to standard error, since somebody may parse the job's standard output.
        prefix = f"[before-attempt {node}] " if self.local else "[before-attempt] "
        relay = Relay(self.console.stderr, prefix.encode(), tail=output)
        with ExitStack() as stack:
            for step in relay.show_all, relay.stop_reading, relay.catch_up, relay.write_end.close:
                stack.callback(step)  # They run in the opposite order.
            environ = placement.node_environ()
            environ[VARIABLE] = stack.enter_context(listed_in_a_file(leftovers))
            async with (
                open_child(
                    ["/bin/sh", "-c", command],
                    env=environ,
                    stdin=subprocess.DEVNULL,  # The launcher's own input is for the children.
                    stdout=relay.write_end,
                    stderr=relay.write_end,
                    grace=min(self.grace, _LONGEST_GRACE),
                ) as process,
                trio.open_nursery() as nursery,
            ):
                nursery.start_soon(relay.run)
                with trio.move_on_after(timeout):
                    await process.wait()
                relay.catch_up()
                relay.show_all()
                failure = _explain(process.returncode, output.last_lines(), timeout)
                if process.returncode is None:
                    process.terminate()
                yield failure
                nursery.cancel_scope.cancel()

    async def _compare(self, replica: Replica, own: CheckFailure | None) -> None:
        """Return only if every node has passed."""
        ours = _Result(own.exit_code if own else 0, self._failures_in_a_row, self.count_spares())
        results = await gather_from_all(replica, ours)
        failed = {node: each.exit_code for node, each in enumerate(results) if each.exit_code}
        if not failed:
            self._failures_in_a_row = 0
            return
        self._failures_in_a_row = 1 + max(each.failures_in_a_row for each in results)
        why_final = self._why_final(failed, replica.nnodes, results[0].spares)
        if own and why_final is None:
            replica.give_notice()
        await replica.barrier()  # Every notice must reach the leader before the failure does.

        speaker = min(failed, key=lambda node: failed[node] not in self.options.no_restart_on)
        if own and replica.rank == speaker:
            detail = own.detail
            if others := sorted(failed.keys() - {speaker}):
                detail += f"; it also failed on {name_nodes(others)}"
            if why_final is None:
                detail += "; those nodes leave" if others else "; that node leaves"
            else:
                detail += why_final
            failure = Failure.on_node(
                replica.rank,
                detail,
                exit_code=own.exit_code,
                kind=Kind.before_attempt,
                lines=tuple(own.lines),
            )
            failure.announce(replica, final=why_final is not None)
        await trio.sleep_forever()

    def _why_final(self, failed: dict[int, int], nnodes: int, spares: int) -> str | None:
        """The end of the message, or `None` if other nodes may take the seats of those."""
        for code in failed.values():
            if code in self.options.no_restart_on:
                return f"; --no-restart-on {code} makes that final"
        has_spares = 0 not in failed and spares >= len(failed)
        if self.local or nnodes == 1 or not (self.options.re_forms or has_spares):
            return ""  # Nobody expects a replacement in such a job.
        if len(failed) == nnodes:
            return "; no node passed, so none is replaced"
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            return f"; giving up, since it has ended {MOST_FAILURES_IN_A_ROW} attempts in a row"
        return None


def _explain(code: int | None, lines: list[str], timeout: float) -> CheckFailure | None:
    if code == 0:
        return None
    if code is None:
        code, how = _TIMED_OUT, f"ran past --before-attempt-timeout {timeout:g}"
    elif code < 0:
        code, how = 128 - code, describe_exit(code)
    else:
        how = describe_exit(code) + (f" ({lines[-1].strip()})" if lines else "")
    return CheckFailure(code, f"the --before-attempt command {how}", lines)
