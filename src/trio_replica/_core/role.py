"""What the leader and the workers do alike: run tasks, follow the leader's word, and leave."""

import abc
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import ParkingLot, enable_ki_protection

from .._config.settings import Settings
from .._errors import AssemblyTimeout
from .._events import Assembled, Ended, Ending, EndingKind, Event, Waiting
from .._protocol import messages as wire
from .._protocol.member import MemberState, Phase
from .._util.text import from_ranges
from . import explain
from .link import GOODBYE_SECONDS
from .liveness import Lifeline, wait_fairly
from .log import Log
from .outcome import Outcome

# When a rank that is still waiting says so: first, and from then on.
FIRST_REMINDER_SECONDS = 1.0
REMINDER_SECONDS = 5.0


class Role(abc.ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.member = MemberState(settings.me)
        self.outcome = Outcome()
        self.block = trio.CancelScope()
        self.lifelines: dict[int, Lifeline] = {}
        self.leader_host = "127.0.0.1"
        self.closed = False
        self.log = Log(settings.me)
        self._entered = self._reported_end = False
        self._changes = ParkingLot()
        self._tasks: dict[trio.CancelScope, None] = {}

    @abc.abstractmethod
    def tell_leader(self, message: wire.Message) -> None: ...

    @abc.abstractmethod
    async def _gather(self) -> None:
        """Start this role's tasks, and return when everybody is seated."""

    @abc.abstractmethod
    async def _say_goodbye(self) -> None:
        """Return when the peers have heard our last words."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Close every socket, now."""

    # The steps of `open_replica`

    async def gather(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._gather()

    def enter(self) -> None:
        assert self.member.assembled is not None
        self.emit(Assembled(self.member.assembled.id, self.member.assembled.attempt))
        self._entered = True
        self.changed()

    async def leave(self, *, timed_out: bool) -> None:
        try:
            if not timed_out:
                self.report(self.outcome.as_cause())
            elif self.member.give_up():
                self.tell_leader(wire.GiveUp())
            await wait_fairly(GOODBYE_SECONDS, self._say_goodbye, shield=True)
        finally:
            self.closed = True
            self._close()
            for task in self._tasks:
                task.cancel()
            self.changed()

    def timeout_error(self) -> AssemblyTimeout:
        return explain.assembly_timeout(self.settings.me.nnodes, self.member.timed_out)

    def raise_outcome(self) -> None:
        self.outcome.raise_if(BaseException)
        if loss := self.member.loss(cut_short=self.block.cancelled_caught):
            raise explain.rank_lost(loss) from None  # Not from the body's Cancelled.

    # Tasks

    def spawn(self, async_fn: Callable[[], Awaitable[object]]) -> None:
        """Start a task that only `leave` can cancel.

        The shield keeps a cancelled rank beating while its body unwinds, and able to say why.
        """
        if not self.closed:
            scope = trio.CancelScope(shield=True)
            self._tasks[scope] = None
            self._nursery.start_soon(self._run_task, async_fn, scope, name=async_fn)

    @enable_ki_protection
    async def _run_task(
        self, async_fn: Callable[[], Awaitable[object]], scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                if not self.closed:
                    await async_fn()
        except BaseException as error:
            self.abort(error)
        finally:
            del self._tasks[scope]

    def abort(self, error: BaseException) -> None:
        """End the block as if its body had raised `error`."""
        self.outcome.keep(error, unless_taken=True)
        self.block.cancel(f"the replica failed with {type(error).__name__}")
        self.report(self.outcome.as_cause())

    # Following the replica

    def report(self, cause: wire.Leave) -> None:
        if self.member.leave(cause):
            self.tell_leader(cause)
        self.changed()

    def deliver(self, message: wire.Message) -> None:
        """Act on a message from the leader."""
        was_seated = self.member.phase is Phase.SEATED
        self.member.receive(message)
        if was_seated and isinstance(message, wire.Roll):
            missing = from_ranges(message.missing)
            self.emit(Waiting(message.joined, self.settings.me.nnodes, missing))
        elif was_seated and isinstance(message, wire.TimedOut):
            self.abort(self.timeout_error())
        self.changed()

    def changed(self) -> None:
        # Waking comes before cancelling, so that what arrived before the end still counts.
        self._changes.unpark_all()
        if (end := self.member.end) is None:
            return
        if end.kind != EndingKind.FINISHED and not self.block.cancel_called:
            self.block.cancel(f"the replica ended: {end.kind}, at rank {end.rank}")
        if self._entered and self.member.over and not self._reported_end:
            self._reported_end = True
            self.emit(Ended(Ending(EndingKind(end.kind), end.rank, end.detail)))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Not a checkpoint if `condition` already holds."""
        while not condition():
            await self._changes.park()

    def emit(self, event: Event) -> None:
        self.settings.network.observe(event)
        self.log.event(event)
        if self.settings.on_event is not None:
            try:
                self.settings.on_event(event)
            except BaseException as error:
                self.abort(error)
