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

from .blame.failure import Failure
from .job import Job
from .node import Node
from .outcome import Success, stopped_before
from .output.console import Console
from .status import State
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
    always = {*DRAINING, *job.stopping.signals_to_handle} - {signal.SIGHUP}
    suspending = {number for number in SUSPENDING if signal.getsignal(number) != signal.SIG_IGN}
    return {*fatal_signals(), *always, *suspending, signal.SIGCONT, signal.SIGWINCH}


class SignalRouter:
    def __init__(
        self, job: Job, console: Console, nodes: Sequence[Node], clock: PausingClock
    ) -> None:
        self._job = job
        self._console = console
        self._nodes = nodes
        self._job_control = JobControl(job.meeting, console, [node.status for node in nodes], clock)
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
                elif self._job.serve and number not in (
                    *DRAINING,
                    *self._job.stopping.signals_to_handle,
                ):
                    self._pass_to_server(number)
                else:
                    self._tell_nodes(number)

    def _tell_nodes(self, number: int) -> None:
        self._interrupted |= number == signal.SIGINT
        # A job may outlive another signal, and its output should not pay for that hours later.
        if self._job.stopping.ends_the_job(number) or self._console.is_finishing:
            self._console.hurry()
        for node in self._nodes:
            _tell_node(node, number)

    def _kill(self) -> None:
        self._console.hurry(_HURRIED_FLUSH_SECONDS)
        for node in self._nodes:
            _kill_node(node)

    def _pass_to_server(self, number: int) -> None:
        """It may mean "reload" or "dump your stacks", so it neither drains nor bars a restart."""
        logger.info(f"got {signal_name(number)}; passing it to any running children")
        for node in self._nodes:
            if node.status.current:
                node.status.current.children.forward(number)


def _tell_node(node: Node, number: int) -> None:
    job, status = node.job, node.status
    if node.policy is not None and node.policy.attempt.is_live:
        node.policy.on_signal(number)
    elif node.store.is_lingering and number == signal.SIGINT:
        node.store.abandon_clients()
    elif job.is_a_preemption_warning(number):
        pass  # There is no child to warn.
    elif status.state == State.spare:
        # A signal that asks every node to save is no reason to give up a spare.
        if (job.serve or job.stopping.ends_the_job(number)) and not node.scope.cancel_called:
            logger.info(f"got {signal_name(number)}; this spare is leaving")
            node.leave_with(Success.spare)
    elif status.state == State.assembling:  # The others will wait for a replacement.
        verb = "re-formed" if status.attempt else "assembled"
        node.leave_with(stopped_before(number, verb, serve=job.serve))
    elif number not in node.pending_signals:
        # It waits for the attempt that is beginning, or for the restart after the one that is
        # ending. If no restart is due, we are about to end anyway, as the other nodes do.
        node.pending_signals.append(number)


def _kill_node(node: Node) -> None:
    node.store.abandon_clients()
    if node.policy is not None:
        node.policy.attempt.kill()
        node.leave()
    else:  # The first Ctrl-C is still waiting for its attempt.
        message = "got a second Ctrl-C before the children had started"
        node.leave_with(Failure(message, 128 + signal.SIGINT))
