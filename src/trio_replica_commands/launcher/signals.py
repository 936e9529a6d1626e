"""Which signals the launcher catches, and what it does with each.

Children are in sessions of their own, so what a terminal or a scheduler sends reaches only us.
That lets us order a drain, and spare a script's helpers while it saves. In return we must pass on
everything that the command would have had without us.
"""

import logging
import signal
from collections.abc import AsyncIterator, Sequence

import trio

from trio_replica_commands.signals import fatal_signals, signal_name

from .job import Job
from .job_attempt import ends_the_job
from .node import LauncherNode
from .output.console import Console
from .terminal import SUSPENDING, JobControl, PausingClock

logger = logging.getLogger("trio_replica.run")

# With --serve these drain, and so does any that --signals-to-handle names.
DRAINING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_HURRIED_FLUSH_SECONDS = 0.5


def signals_to_catch(job: Job) -> set[int]:
    """A signal that we were started ignoring stays ignored, and the children inherit that.

    Those that end a job are exceptions, since a shell script starts its background jobs ignoring
    SIGINT and SIGQUIT, and may still send them. Only `nohup` overrules even that.
    """
    always = {*DRAINING, *job.signals} - {signal.SIGHUP}
    suspending = {number for number in SUSPENDING if signal.getsignal(number) != signal.SIG_IGN}
    return {*fatal_signals(), *always, *suspending, signal.SIGCONT, signal.SIGWINCH}


class SignalRouter:
    def __init__(
        self, job: Job, console: Console, nodes: Sequence[LauncherNode], clock: PausingClock
    ) -> None:
        self._job = job
        self._console = console
        self._nodes = nodes
        self._job_control = JobControl(job, console, [node.status for node in nodes], clock)
        self._interrupted = False

    async def run(self, signals: AsyncIterator[int]) -> None:
        async with trio.open_nursery() as nursery:
            async for number in signals:
                if number in SUSPENDING:
                    self._job_control.begin_suspending(number, nursery)
                elif number == signal.SIGCONT:
                    self._job_control.cancel_suspending()
                elif number == signal.SIGWINCH:
                    nursery.start_soon(self._job_control.resize)
                elif number == signal.SIGINT and self._interrupted:
                    self._kill()
                elif self._job.serve and number not in (*DRAINING, *self._job.signals):
                    self._pass_to_server(number)
                else:
                    self._tell_nodes(number)

    def _tell_nodes(self, number: int) -> None:
        self._interrupted |= number == signal.SIGINT
        # A job may outlive another signal, and its output should not pay for that hours later.
        if ends_the_job(self._job, number) or self._console.is_finishing:
            self._console.hurry()
        for node in self._nodes:
            node.handle_signal(number)

    def _kill(self) -> None:
        self._console.hurry(_HURRIED_FLUSH_SECONDS)
        for node in self._nodes:
            node.kill()

    def _pass_to_server(self, number: int) -> None:
        """It may mean "reload" or "dump your stacks", so it neither drains nor bars a restart."""
        logger.info(f"got {signal_name(number)}; passing it to any running children")
        for node in self._nodes:
            if node.status.children:
                node.status.children.forward(number)
