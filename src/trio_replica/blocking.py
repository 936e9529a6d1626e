"""`open_replica` for code with no event loop, such as a training loop.

Nothing can cancel a thread. So after a loss the body is asked to stop: its pending or next call
raises, and `on_loss` is called. If it is stuck where neither reaches it, the process is ended.

trio runs on a thread of its own. The user's callbacks run on a second one, so they may take
their time and may call the replica. They run in order, and the end of the block waits for them for
30 s, or for `exit_after` if that is longer.

Every call crosses to trio's thread and back, so that it returns only once it has taken effect.
That costs CPU, so to send many small values, put several in one message. Errors keep their types,
including `trio.EndOfChannel` and `trio.ClosedResourceError`. A forked child, such as a `DataLoader`
worker, does not disturb the replica.
"""

import contextlib
import contextvars
import logging
import math
import queue
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, TypeVar, Unpack, final

import trio

import trio_replica
from trio_replica import LossReason, Member, RankLost, ReplicaOptions

from ._adapters.calls import Call, Inbox, Latch, has_started
from ._adapters.last_resort import end_process
from ._adapters.members import BaseChannel, BaseMessage, BaseReplica, copy_ranks, unwrap_previous
from ._adapters.thread import LEAVING_TOGETHER_SECONDS, LOGGER, BlockThread
from ._util.callbacks import check_callback, check_handler
from ._util.logs import log
from ._util.seconds import check_seconds

__all__ = ["Channel", "Message", "Replica", "open_replica"]

_T = TypeVar("_T")

# How long the end of the block waits for a callback: as a rule, and after Ctrl-C.
_CALLBACK_SECONDS = 30
_HURRIED_SECONDS = 1


def open_replica(
    addr: str | None = None,
    *,
    previous: "Replica | None" = None,
    on_loss: Callable[[RankLost], object] | None = None,
    exit_after: float = 30,
    **options: Unpack[ReplicaOptions],
) -> AbstractContextManager["Replica"]:
    """Enter once every rank is here. After a loss, calls and the block's end raise `RankLost`.

    This is `trio_replica.open_replica` for code with no event loop::

        with trio_replica.blocking.open_replica("node0:29400", rank=0, nnodes=2) as replica:
            for batch in batches:
                replica.check()
                train(batch)
            replica.finish()

    Heartbeats come from another thread, so they go on while the body is busy. Nothing can cancel
    the body, so it learns of a loss from its pending or next call. After a `shutdown` that call
    unwinds the block, which raises nothing. Ctrl-C fails the replica, as any exception does.

    If another rank leaves its block without `finish`, this body has a second to leave too. If it
    does, and makes no further call, `on_loss` is not called and the block raises nothing.

    To restart in a loop, decide by `replica.loss`, and not by the type of the exception. An error
    from gloo or NCCL often comes out in place of `RankLost`, and names only a neighbour that hung
    up. So that a neighbour which has died is the one blamed, such an error is reported to the
    other ranks a quarter of a second late.

    Pass `previous=replica` and `attempt=replica.attempt + 1` to the next block. A spare waits in
    the `with` statement, where Ctrl-C harms no other node.

    Nothing here can run while the body is stuck with the GIL held. The other ranks see it go
    silent. To end that process too, run it under `trio-replica run`.

    Args:
        addr, options: See `trio_replica.open_replica`. `on_event` runs on the thread of `on_loss`.
        previous: This process's last `Replica` of this module, so that survivors keep their ranks.
            After `give_notice()` on it, an automatic process is last in line for a seat instead.
        on_loss: Called once with the `RankLost`, on a thread of the library's. It may block, and
            may call the replica. If it raises, that is logged.
        exit_after: If the body is still inside this many seconds after a loss, the cause and
            the threads' stacks are printed, and the process exits with 1. No `finally` or `atexit`
            code runs. `math.inf` is never. It does not apply after a shutdown.

    Raises:
        AssemblyTimeout, BindError, JoinRefused: The body never ran.
        NotNeeded: This process was a spare, and the replica ended well without it.
        RankLost: The replica failed. If the body raised too, its exception comes out instead,
            with a note that names any other rank that was lost first.
        TypeError, ValueError: An option is unknown, or has a bad value.
        RuntimeError: The block has been entered before.
    """
    return _Block(addr, previous, options, on_loss, exit_after)


@final
class Replica(BaseReplica):
    """This rank's handle on an assembled replica. `open_replica` makes it; any thread may use it.

    Its members do and raise what those of `trio_replica.Replica` do, with these differences:

    - Calls block. One with a `timeout` raises `TimeoutError` after that many seconds. Zero polls.
    - After a loss, a pending or later call raises `RankLost`.
    - After a shutdown, such a call unwinds the block, and `except Exception` does not stop that.
      In other threads, or once the block is over, it raises `trio.ClosedResourceError`.
    - Ctrl-C interrupts a call. The call may have taken effect, but a `receive` has lost nothing.
    - In a forked child, calls raise `RuntimeError`.
    """

    def __init__(self, block: "_Block") -> None:
        super().__init__(block.thread)
        self._block = block
        self._channels: dict[Inbox, Channel] = {}

    def check(self) -> None:
        """Raise `RankLost` after a loss, or unwind the block after a shutdown. Otherwise, return.

        While the replica runs, this waits for nothing, so it is cheap enough for every step.
        """
        self._thread.check_reach()
        if self._thread.has_ended:
            self._block.call(trio.lowlevel.checkpoint)  # Any call would raise now.

    def members(self) -> tuple[Member, ...]:
        """Return who is there, in order of rank. The other ranks need not call this.

        This is `trio_replica.Replica.members`.
        """
        return self._block.call(self._replica.members)

    def channel(self, name: str) -> "Channel":
        """Return the channel of this name. Messages that came for it earlier have been kept.

        This is `trio_replica.Replica.channel`.
        """
        inbox = self._inbox(name)
        return self._channels.setdefault(inbox, Channel(self._block, inbox))

    def answer_questions(self, handler: Callable[[str], object]) -> None:
        """Answer each `ask_leader(addr, question)` with `handler(question)`.

        This is `trio_replica.Replica.answer_questions`, and blocks until the replica has finished.
        `handler` is a plain function, and runs on another thread. It cannot be cancelled, so a late
        answer is dropped.
        """
        check_handler(check_callback("handler", handler))
        context, one_at_a_time = contextvars.copy_context(), trio.CapacityLimiter(1)

        async def in_trio(question: str) -> object:
            return await trio.to_thread.run_sync(
                context.run, handler, question, abandon_on_cancel=True, limiter=one_at_a_time
            )

        self._block.call(partial(self._replica.answer_questions, in_trio))

    def barrier(self) -> None:
        """Return when every rank has called this.

        This is `trio_replica.Replica.barrier`.
        """
        self._block.call(self._replica.barrier)

    def broadcast(self, value: object = None, *, root: int = 0) -> Any:
        """Return a copy of the `value` of rank `root`, on every rank.

        This is `trio_replica.Replica.broadcast`.
        """
        return self._block.call(partial(self._replica.broadcast, value, root=root))

    def all_gather(self, value: object) -> list[Any]:
        """Return a copy of every rank's `value`, in order of rank.

        This is `trio_replica.Replica.all_gather`.
        """
        return self._block.call(partial(self._replica.all_gather, value))

    def finish(self) -> None:
        """Say that this rank's work is done, and wait until every rank's is.

        This is `trio_replica.Replica.finish`. After it, `exit_after` no longer applies, so the rest
        of the block may take as long as it likes.
        """
        self._block.call(self._replica.finish)

    def stop_requested(self, *, timeout: float | None = None) -> str:
        """Wait until some rank has called `request_stop`, and return the first reason.

        This is `trio_replica.Replica.stop_requested`, but raises `TimeoutError` after `timeout`
        seconds.
        """
        return self._block.call(self._replica.stop_requested, timeout)

    def allow_silence(self, seconds: float) -> AbstractContextManager[None]:
        """Announce that this rank may hold the GIL for up to `seconds`, inside a `with`.

        This is `trio_replica.Replica.allow_silence`. Work that releases the GIL does not need it,
        since heartbeats come from another thread.
        """
        return self._allow_silence(seconds)  # With the decorator, `help()` would show an iterator.

    @contextlib.contextmanager
    def _allow_silence(self, seconds: float) -> Iterator[None]:
        with self._thread.silence(seconds) as begin:
            self._block.call(begin)
            yield


@final
class Channel(BaseChannel):
    """Messages between the ranks, for any thread at any time. `Replica.channel` makes it.

    This is `trio_replica.Channel`, with calls that block. A `timeout` is in seconds: `None` is no
    limit, and zero polls. `for` yields messages until the replica has finished and all are read::

        for message in replica.channel("prompts"):
            message.reply(message.value.upper())
    """

    def __init__(self, block: "_Block", inbox: Inbox) -> None:
        super().__init__(inbox)
        self._block = block

    def send(
        self, value: object, *, to: int | Iterable[int] | None = None, timeout: float | None = None
    ) -> None:
        """Wait until every addressee has room, and then send `value` to them all.

        This is `trio_replica.Channel.send`. After `timeout` seconds it raises `TimeoutError`, and
        has sent nothing.
        """
        self._block.call(partial(self._channel.send, value, to=copy_ranks(to)), timeout)

    def ask(
        self, value: object, *, to: int | Iterable[int] | None = None, timeout: float | None = None
    ) -> dict[int, Any]:
        """Send `value`, and return each addressee's reply, by rank.

        This is `trio_replica.Channel.ask`. After `timeout` seconds it raises `TimeoutError`.
        `value` may then have been sent, and late replies are dropped.
        """
        return self._block.call(partial(self._channel.ask, value, to=copy_ranks(to)), timeout)

    def receive(self, *, timeout: float | None = None) -> "Message":
        """Wait for the next message, and return it.

        This is `trio_replica.Channel.receive`. It raises `trio.EndOfChannel` once the replica has
        finished and all is read. After `timeout` seconds it raises `TimeoutError`, and has lost
        nothing.
        """
        _, message = self._block.call(self._inbox.receive, timeout, undo=self._inbox.put_back)
        return Message(self._block, message)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> "Message":
        try:
            return self.receive()
        except trio.EndOfChannel:
            raise StopIteration from None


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

    def reply(self, value: object, *, timeout: float | None = None) -> None:
        """Answer the `ask` that sent this message.

        This is `trio_replica.Message.reply`. After `timeout` seconds it raises `TimeoutError`, and
        has sent nothing, so it may be called again.
        """
        self._block.call(partial(self._message.reply, value), timeout)


class _ShutDown(BaseException):
    """Unwinds the body after a shutdown. Like a cancellation, it passes `except Exception`."""


class _Block:
    def __init__(
        self,
        addr: str | None,
        previous: Replica | None,
        options: ReplicaOptions,
        on_loss: Callable[[RankLost], object] | None,
        exit_after: float,
    ) -> None:
        self._on_loss = check_callback("on_loss", on_loss)
        self._exit_after = check_seconds(
            "exit_after", exit_after, may_be_zero=True, may_be_infinite=True
        )
        self.thread = BlockThread(self, addr, unwrap_previous(previous), options)
        self._body_thread: threading.Thread | None = None
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._entered_or_closed = Latch()
        self._left = Latch()
        self._closed = Latch()
        self._callbacks_done = Latch()

    async def __aenter__(self) -> None:
        raise TypeError(
            "use a plain `with` for trio_replica.blocking.open_replica. With `async with`, use "
            "trio_replica.open_replica under trio, or trio_replica.aio.open_replica under asyncio"
        )

    async def __aexit__(self, *exc_info: object) -> None:
        """Without this, `async with` would not get as far as the error above."""

    def __enter__(self) -> Replica:
        if self._body_thread is not None:
            raise RuntimeError("a block can be entered only once; call open_replica again")
        self._body_thread = threading.current_thread()
        try:
            self._start_threads()
            self._entered_or_closed.wait()
            if self.thread.replica is not None:
                return Replica(self)
        except BaseException as error:
            self._leave(error)
            raise
        self._leave(None)
        self.thread.conclude(None, is_own=False)
        raise AssertionError("the block neither began nor failed")

    def __exit__(self, kind: object, raised: BaseException | None, tb: object) -> bool:
        if self.thread.out_of_reach:
            return False
        is_own = raised is not None and not self.thread.caused(raised)
        self._leave(raised if is_own else None)
        if is_own and isinstance(raised, Exception):
            self._note_first_cause(raised)
        return self.thread.conclude(raised, is_own=is_own)

    def _note_first_cause(self, error: Exception) -> None:
        """A collective library's error names whichever neighbour hung up, not the rank at fault."""
        loss, replica = self.thread.block_error, self.thread.replica
        if isinstance(loss, RankLost) and replica is not None and loss.rank != replica.rank:
            error.add_note(f"The replica had already ended: {loss}")

    def _start_threads(self) -> None:
        try:
            self._start_helper("callbacks", contextvars.copy_context().run, self._run_callbacks)
            self.thread.start()
        except Exception as error:
            error.add_note(
                "trio_replica.blocking runs trio on a thread of its own. Under trio, and so in a "
                "simulation, use trio_replica.open_replica."
            )
            raise

    def _start_helper(self, job: str, function: Callable[..., object], *args: object) -> None:
        thread = threading.Thread(None, function, f"trio-replica {job}", args, daemon=True)
        self._helpers.append(thread)
        thread.start()

    def _leave(self, failure: BaseException | None) -> None:
        """Tear everything down. Ctrl-C, however often, only hurries this, and is then raised."""
        interruption = None
        while True:
            try:
                self._left.set()
                self.thread.leave(failure)
                if interruption is not None:
                    self.thread.cancel()
                self._join_threads(hurry=interruption is not None)
                break
            except BaseException as error:
                interruption = error
        if interruption is not None:
            raise interruption

    def _join_threads(self, *, hurry: bool) -> None:
        if self.thread.started:
            self._closed.wait()
        self.thread.join()
        self._callbacks.put(None)
        seconds = _HURRIED_SECONDS if hurry else max(self._exit_after, _CALLBACK_SECONDS)
        helpers = [thread for thread in self._helpers if has_started(thread)]
        if helpers and not self._callbacks_done.wait(seconds):
            text = "the block has ended, but on_loss or on_event has still not returned"
            log(LOGGER, logging.WARNING, text)
            return
        for thread in helpers:
            thread.join()

    # What trio's thread tells us

    def post(self, function: Callable[[], object]) -> None:
        self._callbacks.put(function)

    def entered(self) -> None:
        self.post(self._entered_or_closed.set)  # So that `on_event` sees `Assembled` first.

    def ended(self, loss: RankLost | None) -> None:
        if loss is not None:
            if self._on_loss is not None:
                self.post(partial(self._call_on_loss, self.thread.mark(loss)))
            if self._exit_after != math.inf:
                self._start_helper("exit_after", self._exit_if_stuck, loss, threading.get_ident())

    def closed(self) -> None:
        self._closed.set()
        self._entered_or_closed.set()

    # Stopping the body

    def _run_callbacks(self) -> None:
        for function in iter(self._callbacks.get, None):
            function()
        self._callbacks_done.set()

    def _call_on_loss(self, loss: RankLost) -> None:
        if loss.reason is LossReason.LEFT and not self.thread.cut_short:
            if self._left.wait(LEAVING_TOGETHER_SECONDS) and not self.thread.cut_short:
                return
            self.thread.cut_short = True  # `on_loss` may well make the body stop early.
        assert self._on_loss is not None
        try:
            self._on_loss(loss)
        except BaseException as error:
            if not self.thread.caused(error):
                log(LOGGER, logging.ERROR, "on_loss raised an exception", error=error)

    def _exit_if_stuck(self, loss: RankLost, trio_thread: int) -> None:
        if not self._left.wait(self._exit_after):
            end_process(loss, self._exit_after, trio_thread)

    # Calls

    def call(
        self,
        operation: Callable[[], Awaitable[_T]],
        timeout: float | None = None,
        undo: Callable[[_T], None] | None = None,
    ) -> _T:
        seconds = math.inf
        if timeout is not None:
            seconds = check_seconds("timeout", timeout, may_be_zero=True, may_be_infinite=True)
        self.thread.check_reach()
        done = Latch()
        call = Call(operation, done.set, undo)
        try:
            self.thread.submit(call)
            if not done.wait(seconds):
                self.thread.cancel_when_waiting(call)
                done.wait()
        except BaseException:  # Ctrl-C, or another signal's handler.
            self.thread.soon(call.abandon)
            done.wait(_HURRIED_SECONDS)
            raise
        if call.completed:
            return call.value
        if call.error is None:
            raise TimeoutError(f"the call was still waiting after {seconds:g} s")
        if self.thread.caused(call.error) and not self._left.is_set:
            self.thread.cut_short = True
            in_body = threading.current_thread() is self._body_thread
            if in_body and not isinstance(call.error, RankLost):
                raise self.thread.mark(_ShutDown("the replica was shut down"))
        raise call.error
