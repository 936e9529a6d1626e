"""The trio block on a thread of its own, driven from another thread.

The user's body runs elsewhere, so the block here has a stand-in for a body. It waits until the
real one has left, and then ends in the same way. When the replica ends, the stand-in is
cancelled as any body is. It tells the adapter, whose job is to stop the real body.

The `Replica` is changed only on trio's thread. Other threads hand it work through `soon`. No
code of the user's runs there, so nothing that the user does can hold up a heartbeat.
"""

import contextlib
import logging
import math
import os
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

import trio

from trio_replica import (
    Assembled,
    Ended,
    EndingKind,
    Event,
    LossReason,
    RankLost,
    Replica,
    ReplicaOptions,
    open_replica,
)
from trio_replica._util.callbacks import check_callback
from trio_replica._util.groups import leaves
from trio_replica._util.logs import log
from trio_replica._util.text import ExceptionText, describe_exception
from trio_replica._util.unwinding import HeldError

from .calls import Call, Latch, has_started
from .resolver import Resolver

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

LOGGER = logging.getLogger("trio_replica")

# Ranks that leave together still leave one after another. So when another rank has left, a body
# that makes no further call has this long to leave too, before it counts as cut short.
LEAVING_TOGETHER_SECONDS = 1
# When a peer dies, gloo or NCCL may raise here before the leader has seen that peer's connection
# close. So an error in their words waits a moment, in case the replica fails meanwhile. No other
# does, since a peer's `shutdown()` or failure in that moment would hide it.
_FROM_A_BACKEND = re.compile(r"(?i:gloo|nccl)|Dist\w+Error")
_PEER_HUNG_UP = re.compile(
    r"(closed|reset) by (remote )?peer|was likely closed|remote process exited|Broken pipe"
)
_VICTIM_SECONDS = 0.25
# Strangers can cause events at will, and `on_event` may be slow.
_MAX_WAITING_EVENTS = 65536


class Adapter(Protocol):
    """What trio's thread tells an adapter. None of these may block."""

    def post(self, function: Callable[[], object]) -> None:
        """Run `function` soon where the user's callbacks run, in order."""

    def entered(self) -> None:
        """Everybody is there, and the body may run."""

    def ended(self, loss: RankLost | None) -> None:
        """The body must stop. `None` is a shutdown, which a loss can still overrule."""

    def closed(self) -> None:
        """The block is over, and the thread is about to end."""


class BlockThread:
    def __init__(
        self, adapter: Adapter, addr: str | None, previous: Replica | None, options: ReplicaOptions
    ) -> None:
        self.replica: Replica | None = None
        self.block_error: BaseException | None = None
        # Whether the body was stopped before it had done its work. The adapter sets this.
        self.cut_short = False
        self._adapter = adapter
        self._on_event = check_callback("on_event", options.get("on_event"))
        options = options | {"on_event": self._pass_on_event}
        self._block = open_replica(addr, previous=previous, **options)
        self._events: deque[Event] = deque()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="trio-replica", daemon=True)
        self._token: trio.lowlevel.TrioToken | None = None
        self._late_call = threading.RLock()
        # By id, since users' exceptions, which are looked up here, need not be hashable.
        self._marked: weakref.WeakValueDictionary[int, BaseException]
        self._marked = weakref.WeakValueDictionary()
        self._callback_error: BaseException | None = None
        # What other threads have asked for. `_obey` acts on it, once trio is running.
        self._leaving = self._cancelling = False
        self._failure: str | None = None
        self._may_be_a_victim = False
        # The rest belongs to trio's thread.
        self._nursery: trio.Nursery
        self._around_block = trio.CancelScope()
        self._left = trio.Event()
        self._verdict_or_left = trio.Event()
        self._block_is_over = False
        self._running: set[Call[Any]] = set()
        self._silences: set[trio.Event] = set()

    # The block, on trio's thread

    def _run(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:  # trio itself failed, perhaps for lack of descriptors.
            self.block_error = error
        finally:
            self._adapter.closed()

    async def _main(self) -> None:
        trio.socket.set_custom_hostname_resolver(Resolver())
        self._token = trio.lowlevel.current_trio_token()
        self._obey()
        # Calls run beside the block, so that one which the end overtakes can say why it failed.
        async with trio.open_nursery() as self._nursery:
            try:
                with self._around_block:
                    async with self._block as replica:
                        await self._stand_in(replica)
            except BaseException as error:
                self.block_error = error
            self._block_is_over = True
            del self._block  # Or its `previous` could keep all earlier blocks alive.
            for over in self._silences:
                over.set()

    async def _stand_in(self, replica: Replica) -> None:
        if self._around_block.cancel_called:  # The caller gave up in this very instant.
            await trio.lowlevel.checkpoint()
        self.replica = replica
        self._adapter.entered()
        try:
            await self._left.wait()
            if self._may_be_a_victim and replica.nnodes > 1 and replica.ending is None:
                await trio.sleep(_VICTIM_SECONDS)
        finally:
            with trio.CancelScope(shield=True):
                if self.has_ended:
                    await self._announce_ending(replica)
                await self._left.wait()
            if self._failure is not None:
                replica.fail(self._failure)  # The other ranks cannot tell this from an exception.

    async def _announce_ending(self, replica: Replica) -> None:
        for call in self._running:
            call.cancel()
        while self._running:  # A result that arrived before the verdict goes first.
            await trio.lowlevel.checkpoint()
        loss = replica.loss
        self._adapter.ended(loss)
        if loss is None:
            # A worker's own shutdown stands only if the leader has heard of no loss.
            await self._verdict_or_left.wait()
            if replica.loss is not None:
                self._adapter.ended(replica.loss)

    def _obey(self) -> None:
        if self._cancelling or (self._leaving and self.replica is None):
            self._around_block.cancel()
        if self._leaving:
            self._left.set()
            self._verdict_or_left.set()

    # The block, from the caller's thread

    def start(self) -> None:
        self._thread.start()

    @property
    def started(self) -> bool:
        return has_started(self._thread)

    @property
    def out_of_reach(self) -> bool:
        """A forked child has no such thread, and an interpreter that is exiting has stopped it."""
        return os.getpid() != self._pid or sys.is_finalizing()

    @property
    def has_ended(self) -> bool:
        """Whether the replica has ended in a way that stops a body: by a loss or a shutdown."""
        ending = self.replica and self.replica.ending
        return ending is not None and ending.kind is not EndingKind.FINISHED

    def leave(self, failure: BaseException | None = None) -> None:
        """The body has ended, perhaps with an exception of its own, or is no longer wanted."""
        if failure is not None and self._failure is None:
            self._failure = ExceptionText(describe_exception(failure))
            self._may_be_a_victim = all(
                _FROM_A_BACKEND.search(text) and _PEER_HUNG_UP.search(text)
                for text in map(describe_exception, leaves(failure))
            )
        self._leaving = True
        self.soon(self._obey)

    def cancel(self) -> None:
        """Like cancelling a scope around the block. That also cuts a long goodbye short."""
        self._cancelling = True
        self.leave()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def conclude(self, raised: BaseException | None, *, is_own: bool) -> bool:
        """Finish `__exit__`: raise what the block raises, or return whether to swallow `raised`.

        `is_own` says that the body raised it, and not because the replica's end made it.
        """
        held, error = HeldError(), self.block_error
        if isinstance(error, RankLost):
            # The stand-in is always cut short. Whether `left` is harmless depends on the real body.
            if error.reason is LossReason.LEFT and not self.cut_short and raised is None:
                error = None
            elif not is_own and isinstance(raised, RankLost) and raised.args == error.args:
                error = raised  # This one's traceback shows where the body was.
        if is_own:
            error = raised
        elif self._callback_error is not None:
            error = self._callback_error
        if self._callback_error is not None and error is not self._callback_error:
            log(LOGGER, logging.ERROR, "on_event raised an exception", error=self._callback_error)
        if error is None:
            return True
        if error is not raised:
            held.keep(error)
            held.raise_if(BaseException)
        return False

    def mark(self, error: E) -> E:
        """Note that `error` only tells its catcher that this replica has ended."""
        self._marked[id(error)] = error
        return error

    def caused(self, error: BaseException) -> bool:
        """Whether `error` is nothing but this replica's end, on its way out of the body."""
        return all(self._marked.get(id(leaf)) is leaf for leaf in leaves(error))

    # Events

    def _pass_on_event(self, event: Event) -> None:
        if isinstance(event, Ended):
            self._verdict_or_left.set()
        has_room = len(self._events) < _MAX_WAITING_EVENTS or isinstance(event, Assembled | Ended)
        if self._on_event is not None and has_room:
            self._events.append(event)
            self._adapter.post(self._deliver_event)

    def _deliver_event(self) -> None:
        assert self._on_event is not None
        try:
            self._on_event(self._events.popleft())
        except BaseException as error:
            if self.caused(error):  # It made a call after the end.
                return
            if self._callback_error is not None:
                log(LOGGER, logging.ERROR, "on_event raised another exception", error=error)
                return
            self._callback_error = error
            self.soon(partial(self._abort, ExceptionText(describe_exception(error))))

    def _abort(self, detail: str) -> None:
        if self.replica is None:
            self._around_block.cancel()
        else:
            self.replica.fail(detail)

    # Calls, from any thread

    def soon(self, function: Callable[[], object]) -> None:
        """Run `function` on trio's thread, or here if trio has finished. Signal handlers may."""
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                return self._token.run_sync_soon(function)
            function()

    def check_reach(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"this replica belongs to process {self._pid}, and a forked child cannot use it. "
                "Pass the child the values that it needs, and let the parent make the calls."
            )
        if sys.is_finalizing():
            raise trio.ClosedResourceError("the replica has ended, as Python is exiting")

    def submit(self, call: Call[Any]) -> None:
        self.check_reach()
        self.soon(partial(self._start, call))

    def cancel_when_waiting(self, call: Call[Any]) -> None:
        """Cancel `call`, unless it can complete without waiting. So a timeout of zero polls."""

        def look() -> None:
            if call.is_over or self._block_is_over:
                return
            if call.is_waiting:
                call.cancel()
            else:
                self.soon(look)

        self.soon(look)

    def run_sync(self, function: Callable[[], T], patience: float = math.inf) -> T | None:
        """Call a plain method of the replica, which takes one turn of trio's scheduler.

        After `patience` seconds this returns `None`, and the method is called later.
        """
        self.check_reach()
        done = Latch()
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)
            done.set()

        self.soon(run)
        return result.result() if done.wait(patience) else None

    def _start(self, call: Call[Any]) -> None:
        if threading.current_thread() is self._thread:
            with contextlib.suppress(RuntimeError):  # The nursery has just closed.
                return self._nursery.start_soon(self._perform, call)
        # The block is over, so nothing waits any more. But there may be unread messages, say.
        with self._late_call:
            late = threading.Thread(target=trio.run, args=(self._perform, call), daemon=True)
            late.start()
            late.join()

    async def _perform(self, call: Call[Any]) -> None:
        self._running.add(call)
        try:
            if not self.has_ended:
                await call.run()
            if self.has_ended and not call.completed:
                call.error = call.error or self._why_ended()
                if isinstance(call.error, RankLost | trio.ClosedResourceError):
                    self.mark(call.error)
        finally:
            self._running.remove(call)
            call.wake_caller()

    def _why_ended(self) -> Exception:
        assert self.replica is not None
        loss = self.replica.loss
        if loss is not None and not self._block_is_over:
            return loss
        return trio.ClosedResourceError(
            "the replica has ended; to form it again, enter a new block"
        )

    @contextlib.contextmanager
    def silence(self, seconds: float) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yield an operation that enters `allow_silence`. It is left when this is."""
        over = trio.Event()

        async def hold(task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
            assert self.replica is not None
            async with self.replica.allow_silence(seconds):
                task_status.started()
                if not self._block_is_over:
                    self._silences.add(over)
                    await over.wait()
                    self._silences.remove(over)

        async def begin() -> None:
            await (hold() if self._block_is_over else self._nursery.start(hold))

        try:
            yield begin
        finally:
            if not self.out_of_reach:
                self.soon(over.set)
