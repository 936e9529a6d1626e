"""`open_replica` for asyncio. trio runs on a thread of its own, and a loss cancels the task.

Every call crosses to trio's thread and back, so that it returns only once it has taken effect.
A small message therefore costs several times the CPU that it does under trio. To send many small
values, put several in one message. Errors keep their types, including `trio.EndOfChannel` and
`trio.ClosedResourceError`.
"""

# asyncio's cancellation differs from trio's in two ways that shape this file. It strikes once, so a
# call that is made afterwards has to raise the loss by itself. And it strikes even a task whose
# result is ready, so care is needed not to lose that result.
#
# A result may also be on its way to the body through any number of other tasks, and asyncio does
# not tell when it has arrived. So the replica's end reaches the body in three stages:
#
# 1. If another rank has merely left, this body may be about to leave too, and a cancellation
#    would turn that into a failure. It gets `LEAVING_TOGETHER_SECONDS`, unless a call fails.
# 2. Results that came before the end settle, and then the body is cancelled.
# 3. That cancellation settles in the body's child tasks, and then the calls that are left raise.

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Self, TypeVar, Unpack, final

import trio

import trio_replica
from trio_replica import LossReason, Member, RankLost, ReplicaOptions

from ._adapters.calls import Call, Inbox
from ._adapters.members import BaseChannel, BaseMessage, BaseReplica, copy_ranks, unwrap_previous
from ._adapters.thread import LEAVING_TOGETHER_SECONDS, BlockThread
from ._util.callbacks import check_handler

__all__ = ["Channel", "Message", "Replica", "open_replica"]

_T = TypeVar("_T")

# How long a result or a cancellation is given to pass through `gather`, `wait_for` and the like.
_SETTLING_SECONDS = 0.01
_TIMER_STEPS = 10
# A value may take 1 MiB, and each item of a list or a mapping takes two bytes or more.
_MOST_ITEMS = 2**20 // 2
_LONG_PART_ITEMS = 512  # A longer container is copied only once, however often a value holds it.
_SCALARS = frozenset({str, int, float, bool, type(None)})  # Ruling out a `Mapping` is slow.
# A `TaskGroup` whose child fails cancels the parent task. Before Python 3.13 it often forgets to
# withdraw that request, so `Task.cancelling()` stays too high for the rest of the task's life.
_COUNT_MAY_BE_STALE = sys.version_info < (3, 13)


def open_replica(
    addr: str | None = None,
    *,
    previous: "Replica | None" = None,
    **options: Unpack[ReplicaOptions],
) -> AbstractAsyncContextManager["Replica"]:
    """Enter once every rank is here, and be cancelled as soon as one is lost.

    This is `trio_replica.open_replica` for asyncio, and its arguments are explained there::

        async def main() -> None:
            async with trio_replica.aio.open_replica("node0:29400", rank=0, nnodes=2) as replica:
                print(await replica.all_gather(replica.address))
                await replica.finish()

    Heartbeats come from another thread, so they go on while the event loop is busy. `on_event`
    runs on the event loop. `previous` is a `Replica` of this module.

    A loss cancels the task that entered the block, once, and the block raises `RankLost`. After a
    `shutdown` it raises nothing. Do not swallow that `CancelledError`: a body that goes on to wait
    for something other than the replica is not cancelled again. The cancellation comes about 10 ms
    after the loss, so that a result which came first can pass through `gather` or a `TaskGroup`.

    If another rank leaves its block without `finish`, this body has a second to leave too. That
    rank counts as lost if the body stays longer, or if any task is in a call or makes one.

    If the task is cancelled from outside, the other ranks are told so. The cancellation then comes
    out of the block, even if it crossed a loss. `asyncio.run` treats Ctrl-C this way. A spare waits
    in the `async with` statement, and cancelling that wait harms no other node.

    An error in which gloo or NCCL says that a peer hung up is reported to the other ranks a quarter
    of a second late, so that a peer which has died is the one blamed.

    Raises:
        AssemblyTimeout, BindError, JoinRefused: The body never ran.
        NotNeeded: This process was a spare, and the replica ended well without it.
        RankLost: The replica failed. If the body raised too, its exception comes out instead.
        TypeError, ValueError: An option is unknown, or has a bad value.
        RuntimeError: This is no asyncio task, or the block has been entered before.
    """
    return _Block(addr, previous, options)


@final
class Replica(BaseReplica):
    """This rank's handle on an assembled replica. `open_replica` makes it; any task may use it.

    Its members do and raise what those of `trio_replica.Replica` do, with these differences:

    - A loss cancels only the task that entered the block. A call that this does not cancel raises
      `RankLost`. After a shutdown, or once the block is over, it raises `trio.ClosedResourceError`.
    - Calls are performed on another thread, so a cancellation can come too late to stop one. The
      call then returns its result, and the task is cancelled at its next `await`.
    - In a forked child, calls raise `RuntimeError`.

    As under trio, a rank that calls a collective after a cancelled one fails the replica.
    """

    def __init__(self, block: "_Block") -> None:
        super().__init__(block.thread)
        self._block = block
        self._channels: dict[Inbox, Channel] = {}

    async def members(self) -> tuple[Member, ...]:
        """Return who is there, in order of rank. The other ranks need not call this.

        This is `trio_replica.Replica.members`.
        """
        return await self._block.call(self._replica.members)

    def channel(self, name: str) -> "Channel":
        """Return the channel of this name. Messages that came for it earlier have been kept.

        This is `trio_replica.Replica.channel`.
        """
        inbox = self._inbox(name)
        return self._channels.setdefault(inbox, Channel(self._block, inbox))

    async def answer_questions(self, handler: Callable[[str], Awaitable[object]]) -> None:
        """Answer each `ask_leader(addr, question)` with `await handler(question)`.

        This is `trio_replica.Replica.answer_questions`, and returns when the replica has finished.
        `handler` runs on the event loop, in a task of its own, and is cancelled if this is.
        """
        check_handler(handler)
        loop, context, turn = _current_task().get_loop(), contextvars.copy_context(), asyncio.Lock()

        async def in_asyncio(question: str) -> object:
            async with turn:  # The last one may still be unwinding from its cancellation.
                return _copy(await handler(question))

        async def in_trio(question: str) -> object:
            done = trio.Event()
            future = context.run(asyncio.run_coroutine_threadsafe, in_asyncio(question), loop)
            future.add_done_callback(lambda _: self._thread.soon(done.set))
            try:
                await done.wait()
            finally:
                future.cancel()
            return future.result()

        await self._block.call(partial(self._replica.answer_questions, in_trio))

    async def barrier(self) -> None:
        """Return when every rank has called this.

        This is `trio_replica.Replica.barrier`.
        """
        await self._block.call(self._replica.barrier)

    async def broadcast(self, value: object = None, *, root: int = 0) -> Any:
        """Return a copy of the `value` of rank `root`, on every rank.

        This is `trio_replica.Replica.broadcast`.
        """
        return await self._block.call(partial(self._replica.broadcast, _copy(value), root=root))

    async def all_gather(self, value: object) -> list[Any]:
        """Return a copy of every rank's `value`, in order of rank.

        This is `trio_replica.Replica.all_gather`.
        """
        return await self._block.call(partial(self._replica.all_gather, _copy(value)))

    async def finish(self) -> None:
        """Say that this rank's work is done, and wait until every rank's is.

        This is `trio_replica.Replica.finish`. After it, nothing cancels the rest of the block.
        """
        await self._block.call(self._replica.finish)

    async def stop_requested(self) -> str:
        """Wait until some rank has called `request_stop`, and return the first reason.

        This is `trio_replica.Replica.stop_requested`. Cancelling it has no effect on the replica.
        """
        return await self._block.call(self._replica.stop_requested)

    def allow_silence(self, seconds: float) -> AbstractAsyncContextManager[None]:
        """Announce that this rank may hold the GIL for up to `seconds`, inside an `async with`.

        This is `trio_replica.Replica.allow_silence`. Work that only blocks the event loop does not
        need it, since heartbeats come from another thread.
        """
        return self._allow_silence(seconds)  # With the decorator, `help()` would show an iterator.

    @contextlib.asynccontextmanager
    async def _allow_silence(self, seconds: float) -> AsyncIterator[None]:
        with self._thread.silence(seconds) as begin:
            await self._block.call(begin)
            yield

    def _after_ending(self) -> None:
        self._block.cancel_at_next_await()


@final
class Channel(BaseChannel):
    """Messages between the ranks, for any task at any time. `Replica.channel` makes it.

    This is `trio_replica.Channel` for asyncio. `asyncio.timeout` is safe around any call, and
    `async for` yields messages until the replica has finished and all are read::

        async for message in replica.channel("prompts"):
            await message.reply(message.value.upper())
    """

    def __init__(self, block: "_Block", inbox: Inbox) -> None:
        super().__init__(inbox)
        self._block = block

    async def send(self, value: object, *, to: int | Iterable[int] | None = None) -> None:
        """Wait until every addressee has room, and then send `value` to them all.

        This is `trio_replica.Channel.send`. If it raises `CancelledError`, it has sent nothing. If
        the message had already gone, it returns, and the task is cancelled at its next `await`.
        """
        await self._block.call(partial(self._channel.send, _copy(value), to=copy_ranks(to)))

    async def ask(self, value: object, *, to: int | Iterable[int] | None = None) -> dict[int, Any]:
        """Send `value`, and return each addressee's reply, by rank.

        This is `trio_replica.Channel.ask`. If it is cancelled, `value` may have been sent, and late
        replies are dropped.
        """
        return await self._block.call(partial(self._channel.ask, _copy(value), to=copy_ranks(to)))

    async def receive(self) -> "Message":
        """Wait for the next message, and return it. If this is cancelled, no message is lost.

        This is `trio_replica.Channel.receive`. It raises `trio.EndOfChannel` once the replica has
        finished and all is read.
        """
        _, message = await self._block.call(self._inbox.receive, undo=self._inbox.put_back)
        return Message(self._block, message)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> "Message":
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None


@final
class Message(BaseMessage):
    """What `Channel.receive` returns. This is `trio_replica.Message`, with its own `reply`.

    Attributes:
        sender: The rank that sent it.
        value: A copy of the value that was sent.
    """

    def __init__(self, block: "_Block", message: trio_replica.Message) -> None:
        super().__init__(message)
        self._block = block

    async def reply(self, value: object) -> None:
        """Answer the `ask` that sent this message.

        This is `trio_replica.Message.reply`. Cancelling it is like cancelling `Channel.send`.
        """
        await self._block.call(partial(self._message.reply, _copy(value)))


class _Block:
    def __init__(self, addr: str | None, previous: Replica | None, options: ReplicaOptions) -> None:
        self.thread = BlockThread(self, addr, unwrap_previous(previous), options)
        self._used = False
        self._inside = False
        self._stopping_body = False
        self._cancelled_body = False
        self._requests_before_ours = 0
        self._cancel_message = f"the replica ended (block {id(self):#x})"
        self._entered_or_closed = asyncio.Event()
        self._body_was_told = asyncio.Event()
        self._closed = asyncio.Event()

    def __enter__(self) -> None:
        raise TypeError(
            "use `async with` for trio_replica.aio.open_replica, "
            "or trio_replica.blocking.open_replica with a plain `with`"
        )

    def __exit__(self, *exc_info: object) -> None:
        """Without this, `with` would not get as far as the error above."""

    async def __aenter__(self) -> Replica:
        if self._used:
            raise RuntimeError("a block can be entered only once; call open_replica again")
        self._used = True
        self._task = _current_task()
        self._loop = self._task.get_loop()
        self._context = contextvars.copy_context()
        self._earlier_cancellations = self._task.cancelling()
        try:
            self.thread.start()
            await self._entered_or_closed.wait()
        except BaseException:
            self.thread.cancel()
            await self._wait_until_closed()
            raise
        if self.thread.replica is None:
            self.thread.join()
            self.thread.conclude(None, is_own=False)
        self._inside = True
        return Replica(self)

    async def __aexit__(self, kind: object, raised: BaseException | None, tb: object) -> bool:
        if self.thread.out_of_reach:
            return False
        self._inside = False
        self._body_was_told.set()
        only_ours = self._cancelled_body and self._withdraw_cancellation(raised)
        if isinstance(raised, asyncio.CancelledError):
            is_own = not only_ours
        else:
            is_own = raised is not None and not self.thread.caused(raised)
        cancelled = is_own and isinstance(raised, asyncio.CancelledError)
        if cancelled:
            self.thread.cancel()
        else:
            self.thread.leave(raised if is_own else None)

        task = _current_task()
        earlier = task.cancelling()
        if (cancellation := await self._wait_until_closed()) and not cancelled:
            if not is_own:
                raise cancellation
            _cancel_again(task, cancellation, earlier)  # The body's exception comes first.
        return self.thread.conclude(raised, is_own=is_own)

    def _withdraw_cancellation(self, raised: BaseException | None) -> bool:
        """Take back our own request, and return whether nobody else has cancelled the body too."""
        remaining = self._task.uncancel()
        if remaining <= self._earlier_cancellations:
            return True
        # The others came before ours. If one were real, the body would be unwinding from it.
        may_be_stale = _COUNT_MAY_BE_STALE and remaining <= self._requests_before_ours
        return may_be_stale and _cancel_messages(raised) == {self._cancel_message}

    async def _wait_until_closed(self) -> asyncio.CancelledError | None:
        """Cancelling this only hurries it. Returns the cancellation, if there was one."""
        cancellation = None
        while self.thread.started and not self._closed.is_set():
            try:
                await self._closed.wait()
            except asyncio.CancelledError as error:
                cancellation = error
                self.thread.cancel()
        self.thread.join()
        return cancellation

    # What trio's thread tells us

    def post(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed with the block still open.
            self._loop.call_soon_threadsafe(function, context=self._context)

    def entered(self) -> None:
        self.post(self._entered_or_closed.set)

    def ended(self, loss: RankLost | None) -> None:
        if loss is not None and loss.reason is LossReason.LEFT:
            self.post(partial(self._after, LEAVING_TOGETHER_SECONDS, self._stop_body))
        else:
            self.post(self._stop_body)

    def closed(self) -> None:
        self.post(self._entered_or_closed.set)
        self.post(self._closed.set)

    # Stopping the body

    def _stop_body(self) -> None:
        if not self._stopping_body:
            self._stopping_body = True
            self._after(_SETTLING_SECONDS, self._cancel_body)

    def _cancel_body(self) -> None:
        if self._inside and not self._cancelled_body:
            earlier = max(self._requests_before_ours, self._earlier_cancellations)
            self._requests_before_ours = self._task.cancelling()
            if _COUNT_MAY_BE_STALE and self._requests_before_ours > earlier:
                # Let that request land first, or ours could replace its message.
                self._after(_SETTLING_SECONDS, self._cancel_body)
                return
            if self._task.cancel(self._cancel_message):
                self._cancelled_body = self.thread.cut_short = True
        # The body's child tasks are cancelled in their turn. Any call that is left then raises.
        self._after(_SETTLING_SECONDS, self._body_was_told.set)

    def cancel_at_next_await(self) -> None:
        """After the body's own `shutdown()` or `fail()`, as under trio."""
        with contextlib.suppress(RuntimeError):  # This thread has no loop.
            if asyncio.current_task() is self._task and self.thread.has_ended:
                self._loop.call_soon(self._cancel_body)

    def _after(self, seconds: float, function: Callable[[], None]) -> None:
        """Call `function` once the loop has run for `seconds`, unless the body leaves first.

        The time passes in steps, so that a task which blocks the loop uses up only one of them.
        """

        def step(remaining: int) -> None:
            if not remaining:
                function()
            elif not self._body_was_told.is_set():
                self._loop.call_later(seconds / _TIMER_STEPS, step, remaining - 1)

        step(_TIMER_STEPS)

    # Calls

    async def call(
        self, operation: Callable[[], Awaitable[_T]], undo: Callable[[_T], None] | None = None
    ) -> _T:
        """Perform `operation` on trio's thread. If this is cancelled, it has had no effect."""
        task, done = _current_task(), asyncio.Event()
        loop, earlier = task.get_loop(), task.cancelling()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(done.set)

        call = Call(operation, wake, undo)
        cancellation = None
        try:
            await asyncio.sleep(0)  # A cancellation that is already on its way lands here.
        except asyncio.CancelledError as error:
            cancellation = error
            call.abandon()  # It still goes to the replica, which must know of a missed collective.
        self.thread.submit(call)
        while not done.is_set():
            try:
                await done.wait()
            except asyncio.CancelledError as error:
                cancellation = cancellation or error
                self.thread.soon(call.abandon)

        if cancellation is not None:
            if not call.completed or undo is not None:
                raise cancellation
            _cancel_again(task, cancellation, earlier)  # Too late: the message has gone, say.
        if call.error is not None:
            if self.thread.caused(call.error) and loop is self._loop:
                self._stop_body()
                await self._body_was_told.wait()  # If we are the body, we are cancelled here.
            raise call.error
        return call.value


def _current_task() -> asyncio.Task[Any]:
    with contextlib.suppress(RuntimeError):
        if (task := asyncio.current_task()) is not None:
            return task
    raise RuntimeError(
        "trio_replica.aio works only in an asyncio task. Under trio, and so in a simulation, "
        "use trio_replica.open_replica."
    )


def _cancel_messages(error: BaseException | None) -> set[str]:
    """Those of `error`, and of each cancellation that was being handled when it was raised."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__context__
    return {str(link) for link in chain.values() if isinstance(link, asyncio.CancelledError)}


def _cancel_again(task: asyncio.Task[Any], error: asyncio.CancelledError, earlier: int) -> None:
    """Deliver at the task's next `await` a cancellation that we have caught.

    By then it may have left the `asyncio.timeout` that asked for it, which withdraws the request.
    """

    def deliver() -> None:
        if not task.done() and task.cancelling() > earlier:
            task.uncancel()
            task.cancel(*error.args[:1])

    task.get_loop().call_soon(deliver)


class _TooManyItems(Exception):
    pass


def _copy(value: object) -> object:
    """Take a snapshot, since other tasks may change `value` before trio's thread reads it.

    That thread checks and measures the snapshot. The count here only puts an end to the copying.
    """
    items = 0
    # By id: a long container, which keeps that id its own, and its copy.
    long_parts: dict[int, tuple[object, object]] = {}

    def copy(item: object) -> object:
        nonlocal items
        if type(item) in _SCALARS or not isinstance(item, (list, tuple, dict, Mapping)):
            return item
        if id(item) in long_parts:
            return long_parts[id(item)][1]
        items_before = items
        items += len(item)
        if items > _MOST_ITEMS:
            raise _TooManyItems
        copied: object
        if isinstance(item, (list, tuple)):
            copied = [copy(inner) for inner in item]
        else:
            copied = {key: copy(inner) for key, inner in item.items()}
        if items - items_before > _LONG_PART_ITEMS:
            long_parts[id(item)] = item, copied
        return copied

    try:
        return copy(value)
    except RecursionError:
        return value
    except _TooManyItems:
        # Raising here would leave a collective's other callers waiting. So trio's thread gets
        # something to refuse that is just over the limit too, and that no task can change.
        return "0," * _MOST_ITEMS
