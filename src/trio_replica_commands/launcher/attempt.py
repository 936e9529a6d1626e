"""What the tasks of one attempt share, the ways to end it, and what a policy must decide.

The tasks themselves are in `node.py`.
"""

import abc
import enum
import logging
import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from trio_replica import Member, Replica
from trio_replica.launching import from_ranges, to_ranges

from .blame.failure import NO_RESTART, Failure, Kind
from .blame.inquiry import Inquirer, Witness
from .blame.observer import Observer
from .children import ChildRecord, Children
from .hangs import ProgressMeter
from .readiness.tally import Tally
from .restarts import RestartOptions
from .restarts.recent_signal import RecentSignal

if TYPE_CHECKING:
    from .readiness.probe import NodeChecks

logger = logging.getLogger("trio_replica.run")


class Step(enum.Enum):
    """An event of the launcher's own, which the node's status follows."""

    before_attempt_began = enum.auto()
    before_attempt_passed = enum.auto()
    ready = enum.auto()  # Every node is ready.
    done = enum.auto()  # Our children have exited with 0.
    draining = enum.auto()
    stopping = enum.auto()
    stood_down = enum.auto()  # This node listened, but another is the leader.


class Attempt:
    """One node's part in one assembly of the replica.

    `fail_with`, `fail`, `end_for_preemption` and `kill` each end it on every node, and a restart
    may follow. `request_stop` and `rule_out_restarts` end nothing, but after them none does.
    """

    def __init__(
        self,
        replica: Replica,
        children: Children,
        observer: Observer,
        progress: ProgressMeter,
        restarts: RestartOptions,
        on_step: Callable[[Step], None],
    ) -> None:
        self.replica = replica
        self.children = children
        self.observer = observer
        self.progress = progress
        self.restarts = restarts
        self._on_step = on_step
        self.inquiry = Witness(replica, children, observer, self.fail_with)
        self.inquirer: Inquirer | None = None  # on the leader
        self.tally = Tally(replica)
        self.began_at = trio.current_time()

        # How far the children have come
        self.waiting_to_start = trio.CancelScope()  # If this is cancelled, no child starts.
        self.start_was_called = False
        self.start_has_returned = trio.Event()  # even if some child could not be started
        self.readiness_checks: NodeChecks | None = None
        self.probing = trio.CancelScope()
        self.ready_since = math.inf
        self.ready_seconds = 0.0  # It is known once the attempt has ended.
        self.children_done = trio.Event()

        # How it is ending
        self.is_winding_down = False
        self.preempted = trio.Event()
        self.recent_signal = RecentSignal(replica)
        self.signal_before_failure: str | None = None  # As `recent_signal` described it then.
        self.requested_stop = False  # by this node
        self.is_the_last = False  # On the leader: whether any node has requested one.
        self.stopped: set[int] = set()  # Nodes whose children are known to have gone for good.

    @property
    def is_live(self) -> bool:
        return self.replica.ending is None

    def announce(self, step: Step) -> None:
        self.is_winding_down |= step in (Step.done, Step.draining, Step.stopping)
        self._on_step(step)

    def is_final(self, failure: Failure) -> bool:
        return bool(failure.ranks) and failure.exit_code in self.restarts.no_restart_on

    def fail_with(self, failure: Failure) -> None:
        """Fail the replica. That cancels this attempt on every node, and gives them the failure."""
        self.rule_out_restarts_if_signalled()
        if self.is_final(failure):
            self.rule_out_restarts()
            remark = f"; --no-restart-on {failure.exit_code} makes that final"
            failure = replace(failure, message=failure.message + remark)
        if self.is_live:
            stopped = to_ranges(self.stopped.union(from_ranges(failure.stopped)))
            replace(failure, stopped=stopped).announce(self.replica)

    def fail(self, kind: Kind, detail: str, exit_code: int = 1, lines: Sequence[str] = ()) -> None:
        """For a failure of the launcher's own finding, whose cause needs no inquiry."""
        node = self.replica.rank
        self.fail_with(
            Failure.on_node(node, detail, kind=kind, exit_code=exit_code, lines=tuple(lines))
        )

    def request_stop(self, reason: str) -> None:
        """After this no node restarts, and a server drains."""
        self.requested_stop |= self.is_live
        self.replica.request_stop(reason)

    def rule_out_restarts(self) -> None:
        """For a failure that is about to be reported, so a server does not drain for this."""
        self.request_stop(NO_RESTART)

    def rule_out_restarts_if_signalled(self) -> None:
        """Call this at any sign that the attempt is failing, even if the verdict is in by then."""
        self.signal_before_failure = self.signal_before_failure or self.recent_signal.describe()
        if self.signal_before_failure:
            self.rule_out_restarts()

    def preempt(self) -> None:
        """This node's machine is being taken away. The others are to go on with another."""
        if self.preempted.is_set():
            return
        self.preempted.set()
        self.replica.give_notice()
        logger.warning(f"node {self.replica.rank} got SIGTERM, and leaves its seat to another")
        if not self.start_was_called:
            self.end_for_preemption("it was preempted before its children had started")

    def end_for_preemption(self, detail: str, of: Member | None = None) -> None:
        """Only a loss makes the others re-form, so this is one, though nothing went wrong.

        `of` is the preempted node, if that is not this one.
        """
        node, host = (of.rank, of.host) if of else (self.replica.rank, None)
        failure = Failure.on_node(
            node, detail, host, kind=Kind.preemption, exit_code=128 + signal.SIGTERM, orderly=True
        )
        self.fail_with(replace(failure, stopped=[(node, node)]))

    def kill(self) -> None:
        self.fail(Kind.signal, "a second Ctrl-C killed the children", 128 + signal.SIGINT)
        self.children.kill()


@dataclass(frozen=True)
class Judgement:
    """What a policy makes of the way that a child has ended."""

    exit_code: int  # The job's, and 0 if the child has ended well.
    remark: str = ""  # It continues the child's description.
    needs_no_inquiry: bool = False


class Policy(abc.ABC):
    """All that differs between a job and a server. It lasts for one attempt."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def on_signal(self, number: int) -> None:
        """The launcher got this signal while the replica is live."""
        if number == signal.SIGTERM and self.attempt.restarts.replace_preempted:
            self.attempt.preempt()
        else:
            self._obey(number)

    @abc.abstractmethod
    def _obey(self, number: int) -> None:
        """Act on a signal that is no preemption."""

    @abc.abstractmethod
    async def during_before_attempt(self) -> None:
        """This runs while the nodes do their --before-attempt commands."""

    @abc.abstractmethod
    async def judge(self, child: ChildRecord) -> Judgement | None:
        """`None` if it no longer matters how a child ends.

        This may wait before it calls an exit a failure, as while a preempted node is saving.
        """

    @abc.abstractmethod
    async def work(self) -> None:
        """Return when this node is ready to finish."""

    @abc.abstractmethod
    async def watch_preemption(self) -> None:
        """Once the attempt is `preempted`, see to it that it ends."""
