"""One run of the --before-attempt command on one node: its process, its output and its limit."""

import logging
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import trio

from trio_replica import Child, open_child
from trio_replica_commands.signals import signal_name

from ..job import Job
from ..output.console import Console
from ..output.relay import Relay
from ..output.tail import Tail
from ..placement import Placement
from .leftovers import VARIABLE, listed_in_a_file

logger = logging.getLogger("trio_replica.run")

_TIMED_OUT = 124  # the exit code that `timeout` gives
_LONGEST_GRACE = 5  # A check has nothing to save.


@dataclass(frozen=True)
class CheckFailure:
    exit_code: int
    detail: str
    lines: list[str]


@dataclass(frozen=True)
class Check:
    process: Child
    timeout: float
    relay: Relay
    output: Tail

    async def wait(self) -> CheckFailure | None:
        with trio.move_on_after(self.timeout):
            await self.process.wait()
        self.relay.catch_up()
        self.relay.show_all()
        code, lines = self.process.returncode, self.output.last_lines()
        if code == 0:
            return None
        if code is None:
            self.process.terminate()
            code, how = _TIMED_OUT, f"ran past --before-attempt-timeout {self.timeout:g}"
        elif code < 0:
            code, how = 128 - code, f"was killed by {signal_name(-code)}"
        else:
            how = f"exited with code {code}" + (f" ({lines[-1].strip()})" if lines else "")
        return CheckFailure(code, f"the --before-attempt command {how}", lines)


@asynccontextmanager
async def open_check(
    job: Job, placement: Placement, console: Console, leftovers: list[str]
) -> AsyncIterator[Check]:
    """Leaving the block stops the command, and anything that it started in the background."""
    assert job.before_attempt is not None
    node, output = placement.node_rank, Tail()
    logger.info(f"node {node} is running the --before-attempt command")
    # All goes to standard error, since somebody may parse the job's standard output.
    prefix = f"[before-attempt {node}] " if job.local else "[before-attempt] "
    relay = Relay(console.stderr, prefix.encode(), tail=output)
    with ExitStack() as stack:
        for step in relay.show_all, relay.stop_reading, relay.catch_up, relay.write_end.close:
            stack.callback(step)  # They run in the opposite order.
        environ = placement.node_environ(job)
        environ[VARIABLE] = stack.enter_context(listed_in_a_file(leftovers))
        async with (
            open_child(
                ["/bin/sh", "-c", job.before_attempt],
                env=environ,
                stdin=subprocess.DEVNULL,  # The launcher's own input is for the children.
                stdout=relay.write_end,
                stderr=relay.write_end,
                grace=min(job.grace, _LONGEST_GRACE),
            ) as process,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(relay.run)
            yield Check(process, job.before_attempt_timeout, relay, output)
            nursery.cancel_scope.cancel()
