"""The life of one simulated process, be it a node or a child: it runs, stops, and dies.

It gets signals as a Python process does on Linux.
"""

import contextvars
import errno
import math
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

import trio

from .._net.seam import simulated_network
from .._util.groups import leaves
from .._util.seconds import check_seconds
from .._util.signals import signal_name
from ._errors import SimulationError, Unwind, is_ordinary
from ._network.cluster import os_error
from ._network.kernel import Process
from ._tasks import Freezer, Interrupter, Killer, Suspendable, calling_line
from ._threads import Threads, local

# The process that the running code belongs to. Its tasks and threads inherit this.
resident = contextvars.ContextVar["_Runner | None"]("resident", default=None)

# What signals do to a process that has no receiver for them. The rest end it. Python itself ignores
# SIGPIPE and SIGXFSZ. SIGCONT wakes a process as it is sent, whether or not there is a receiver,
# and does nothing more.
_IGNORED = {
    signal.SIGCHLD,
    signal.SIGCONT,
    signal.SIGURG,
    signal.SIGWINCH,
    signal.SIGPIPE,
    signal.SIGXFSZ,
}
_STOPPING = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


class _Runner:
    """What `Node` and `ChildProcess` have in common. Its public members are theirs."""

    def __init__(
        self,
        process: Process,
        environ: Mapping[str, str],
        nursery: trio.Nursery,
        abort: Callable[[BaseException], None],
    ) -> None:
        self._process = process
        process.on_refusal = self._refuse
        self._cluster = process.cluster
        self._environ = environ  # what it finds in `os.environ`
        self._nursery = nursery  # the simulation's
        self._abort = abort
        self._token = trio.lowlevel.current_trio_token()
        self._freezer = Freezer(process)
        self._thaw_at = -math.inf  # when its latest freeze ends, or ended
        self._blocked_in = ""  # the call that holds up its event loop, if one does
        self._blocking = trio.CancelScope()  # round that call's wait
        self._clock_readings = 0.0, 0  # the time that it last read, and how often in a row
        self._handlers = _Handlers(self._default_action)
        self._interrupter = Interrupter(lambda: self._freezer.blocker or self._task)
        self._pending: set[int] = set()  # signals that wait for it to thaw
        self._scope = trio.CancelScope(shield=True)  # the network must be cut first
        self._task: trio.lowlevel.Task | None = None
        self._done = trio.Event()  # its function has ended, which after a kill takes a moment
        self._fate: str | None = None  # how it was killed
        self._died = False  # It was killed, and not merely stopped as the simulation ended.
        self._error: BaseException | None = None
        self._error_excused = False  # The simulation need not raise it.
        self._children: list[Any] = []  # of `ChildProcess`, until its descendants are gone too
        self._threads = Threads(process, self._freezer, nursery, self._fail)

    @property
    def host(self) -> str:
        """The name of its machine, such as `"node1"`."""
        return self._process.hostname

    @property
    def pid(self) -> int:
        """Its simulated process id, which is the one that its peers see."""
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether it has not yet returned, raised or been killed."""
        return self._process.alive

    # Freezing

    def freeze(self, seconds: float = math.inf) -> None:
        """Stop all its tasks and threads, as SIGSTOP does, for `seconds` or until `thaw()`.

        Its kernel still accepts, buffers and sends, and its children run on. A task that freezes
        its own process stops at its next checkpoint. A second call sets a new time to thaw. Does
        nothing if it has ended.

        When it thaws, its timers are overdue and its sockets have data waiting. If a task has both
        data and a deadline that has passed, the seed picks which of the two it sees.
        """
        check_seconds("seconds", seconds, may_be_zero=True, may_be_infinite=True)
        if not self.running:
            return
        self._record("freeze", f"for {seconds:g} s" if seconds < math.inf else "")
        if not self._frozen:
            self._freezer.set_frozen(True)
            # Say a task waits for a socket under a deadline, and both data and the deadline come
            # meanwhile. After a blocking call, trio sees the data first. After SIGSTOP it sees
            # the deadline first. Code must survive both, so the seed chooses.
            self._process.defer_socket_news(self._cluster.random.random() < 0.5)
        self._thaw_at = self._cluster.timers.now() + seconds
        if seconds < math.inf:
            self._cluster.timers.call_at(self._thaw_at, self._thaw_if_due)

    def thaw(self) -> None:
        """Let its tasks run again, as SIGCONT does. Does nothing if it is not frozen."""
        if self._frozen:
            self._record("thaw")
            self._thaw_at = self._cluster.timers.now()
            self._unfreeze()
            self._deliver_pending()

    @property
    def _frozen(self) -> bool:
        return self._freezer.frozen

    def _thaw_if_due(self) -> None:
        if self._thaw_at <= self._cluster.timers.now():
            self.thaw()

    def _unfreeze(self) -> None:
        self._process.defer_socket_news(False)
        self._freezer.set_frozen(False)
        self._threads.changed.unpark_all()

    # Blocking calls

    @trio.lowlevel.enable_ki_protection
    def _block(self, seconds: float, event: trio.Event | None = None) -> None:
        """Hold up the calling thread, or else the event loop, for `seconds` or until `event`."""
        if not self.running:
            raise Unwind
        where = calling_line(sys._getframe()) or "a blocking call"
        length = f"for {seconds:g} s" if event is None else "until a lock is released"
        if worker := local.worker:
            if event is None:
                self._record("sleep", f"{length} in a thread: {where}")
            return worker.wait(seconds, event)

        task = trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None
        if task is None or not isinstance(task.coro, Suspendable):
            raise self._fail(f"blocked outside its tasks, in {where}. That is not simulated")
        self._record("blocked", f"{length}: {where}")
        self._blocked_in = where
        self._freezer.set_blocker(task)
        try:
            task.coro.wait(self._wait_undisturbed(seconds, event))
        finally:
            self._blocked_in = ""
            self._freezer.set_blocker(None)
        if not self.running:
            raise Unwind

    async def _wait_undisturbed(self, seconds: float, event: trio.Event | None) -> None:
        """trio's cancellations do not reach a blocking call. Only a kill or Ctrl-C ends it."""
        with trio.move_on_after(seconds, shield=True) as self._blocking:
            await (trio.Event() if event is None else event).wait()

    def _blocking_calls(self) -> list[str]:
        """Where it waits, other than in its tasks."""
        calls = [f"a thread in {worker.waiting_at()}" for worker in self._threads.workers]
        if self._blocked_in:
            calls.insert(0, f"its event loop is blocked by {self._blocked_in}")
        return calls

    # Signals

    def send_signal(self, number: int) -> None:
        """Send a signal to this process alone, as `kill` does. Does nothing if it has ended.

        The signal goes to its `trio.open_signal_receiver`, or else has its default effect.
        While it is frozen, all but SIGKILL and SIGCONT wait for it to thaw.

        Receivers keep trio's rules: the one that was opened last gets the signal, unread repeats
        count once, and what is unread when it closes is delivered again. Without a receiver:

        - SIGCHLD, SIGURG, SIGWINCH, SIGPIPE and SIGXFSZ do nothing.
        - SIGSTOP, SIGTSTP, SIGTTIN and SIGTTOU freeze it. SIGCONT always thaws it.
        - SIGINT raises `KeyboardInterrupt` in `time.sleep`, or else in its first task. If that ends
          a node, `Node.wait` raises `NodeCrashed` from it, so that pytest goes on.
        - Any other kills it.
        """
        _check_signal(number)
        if not self.running:
            return
        self._record("signal", signal_name(number))
        if number == signal.SIGCONT:
            self._pending -= _STOPPING
        elif number in _STOPPING:
            self._pending.discard(signal.SIGCONT)
        self._pending.add(int(number))
        self._notice_signal(number)

    def _notice_signal(self, number: int) -> None:
        if number == signal.SIGCONT:
            self.thaw()
        elif number == signal.SIGSTOP:  # It also turns a freeze for some seconds into one for good.
            self._pending.remove(number)
            self.freeze()
        self._deliver_pending()

    def _deliver_pending(self) -> None:
        if signal.SIGKILL in self._pending and self.running:
            self._die_of(signal.SIGKILL)
        while self._pending and self.running and not self._frozen:
            number = min(self._pending)
            self._pending.remove(number)
            self._handlers.deliver(number)

    def _default_action(self, number: int) -> None:
        if not self.running or number in _IGNORED:
            return
        if number in _STOPPING:
            self.freeze()
        elif number == signal.SIGINT and self._task is not None:
            self._interrupter.interrupt()
        else:
            self._die_of(number)

    def _die_of(self, number: int) -> None:
        self._record("exit", f"was killed by {signal_name(number)}")
        self._kill(f"was killed by {signal_name(number)}")

    # Starting and ending

    def _start(self, context: contextvars.Context, main: Callable[[], Awaitable[None]]) -> None:
        # The task belongs to this process from birth, so it can be frozen before its first step.
        context.run(simulated_network.set, self._process)
        context.run(resident.set, self)
        context.run(lambda: self._nursery.start_soon(self._run, main, name=str(self)))

    async def _run(self, main: Callable[[], Awaitable[None]]) -> None:
        self._task = trio.lowlevel.current_task()
        failure = None
        try:
            with self._scope:
                if self.running:
                    await main()
        except BaseException as error:
            failure = _without_unwinding(error)
            ctrl_c = any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves(error))
            if ctrl_c and not self._interrupter.raised(error):
                self._abort(error)
        self._error = failure
        interrupted = failure is not None and self._interrupter.raised(failure)
        if self.running and (self._interrupter.withdraw() or interrupted):
            self._end_by_interrupt()
        elif self.running:
            self._record("exit", self._outcome())
            self._exit()
        await self._threads.ended()
        self._task = None
        self._done.set()

    def _end_by_interrupt(self) -> None:
        """As Python does. A `KeyboardInterrupt` that reached the test would end all of pytest."""
        self._die_of(signal.SIGINT)
        if isinstance(self._error, BaseExceptionGroup):
            self._error = self._error.split(KeyboardInterrupt)[1] or self._error
        # The process did live to raise, so a bug in its cleanup must show.
        self._error_excused = self._error is None or self._interrupter.raised(self._error)

    def _kill(self, fate: str) -> None:
        """Its tasks unwind, as they must in trio, but none goes on from where it waits."""
        self._fate, self._died = fate, not self._cluster.closed
        self._error_excused |= self._died  # A real process would not have lived to raise.
        self._scope.cancel(f"{self} {fate}")
        self._blocking.cancel()
        self._exit()
        if self._died and self._task is not None:
            Killer(self._task, self._scope)

    def _exit(self) -> None:
        self._interrupter.withdraw()
        self._pending.clear()
        self._threads.kill()
        self._unfreeze()  # so that its tasks can be cancelled
        self._freezer.set_blocker(None)
        self._process.exit()

    def _outcome(self) -> str:
        if self._fate is None and self._error is not None:
            return f"raised {type(self._error).__name__}: {self._error}"
        return self._fate or "returned"

    def _unseen_error(self) -> BaseException | None:
        error = self._error
        if error is None or self._error_excused:
            return None
        if isinstance(error, SystemExit) and not error.code:
            return None
        return None if is_ordinary(error) else error

    def _refuse(self, what: str) -> NoReturn:
        raise self._fail(
            f"{what}. That is not simulated: let the launcher take that step as an "
            "argument, and pass it a fake. For a process use open_child() and sim.program(), and "
            "for a signal use trio.open_signal_receiver() and node.send_signal(). "
            "For a thread use trio.to_thread.run_sync()"
        )

    def _fail(self, story: str) -> SimulationError:
        """Fail the simulation, even if the node catches the error."""
        error = SimulationError(f"{self} {story}")
        if local.worker:
            self._token.run_sync_soon(self._abort, error)
        else:
            self._abort(error)
        return error

    def _record(self, kind: str, text: str = "") -> None:
        """Add to the trace what has happened to it."""
        raise NotImplementedError


def _without_unwinding(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup) and error.subgroup(Unwind):
        return error.split(Unwind)[1]
    return None if isinstance(error, Unwind) else error


# Receiving signals


def _check_signal(number: object) -> None:
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"a signal is a number such as signal.SIGTERM, not {number!r}")
    if not 0 < number < signal.NSIG:
        raise ValueError(f"there is no signal number {number}: try signal.SIGTERM")


class _Handlers:
    """Which receiver gets each signal in one process. The one that was opened last wins."""

    def __init__(self, unhandled: Callable[[int], None]) -> None:
        self._unhandled = unhandled
        self._receivers: dict[int, _Receiver | None] = {}

    def deliver(self, number: int) -> None:
        if receiver := self._receivers.get(number):
            receiver.add(number)
        else:
            self._unhandled(number)

    def receive(self, numbers: Iterable[int]) -> Iterator[AsyncIterator[int]]:
        """The generator behind `trio.open_signal_receiver`. A test compares it with trio's."""
        earlier = {}
        for number in numbers:
            _check_signal(number)
            if number in (signal.SIGKILL, signal.SIGSTOP):
                raise os_error(errno.EINVAL)
            earlier[int(number)] = self._receivers.get(number)
        if not earlier:
            raise TypeError("No signals were provided")
        receiver = _Receiver()
        self._receivers.update(dict.fromkeys(earlier, receiver))
        try:
            yield receiver
        finally:
            self._receivers.update(earlier)
            for number in receiver.close():
                self.deliver(number)


class _Receiver:
    def __init__(self) -> None:
        self._unread: dict[int, None] = {}  # A signal that comes twice unread counts once.
        self._reader = trio.lowlevel.ParkingLot()
        self._busy = False
        self._closed = False

    def add(self, number: int) -> None:
        self._unread[number] = None
        self._reader.unpark()

    def close(self) -> list[int]:
        """Return the signals that nobody has read."""
        self._closed = True
        return list(self._unread)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        if self._closed:
            raise RuntimeError("open_signal_receiver block already exited")
        if self._busy:
            raise trio.BusyResourceError("only one task can iterate on a signal receiver at a time")
        self._busy = True
        try:
            if self._unread:
                await trio.lowlevel.checkpoint()
            else:
                await self._reader.park()
        finally:
            self._busy = False
        number = next(iter(self._unread))
        del self._unread[number]
        return number
