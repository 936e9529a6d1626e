"""The life of one simulated process, be it a node or a child: it runs, stops, and dies."""

import contextvars
import math
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

import trio

from .._net.seam import simulated_network
from .._util.groups import leaves
from .._util.seconds import check_seconds
from .._util.signals import signal_name
from ._errors import SimulationError, is_ordinary
from ._freezer import Freezer
from ._interrupter import Interrupter
from ._kernel.debt import Sleep, Unwind
from ._kernel.process import Process
from ._resident import Resident, resident
from ._signals import Effect, Handlers, check_signal, default_effect
from ._threads import Threads, local


class _Runner:
    """What `Node` and `ChildProcess` have in common. Its public members are theirs."""

    def __init__(
        self,
        process: Process,
        environ: Mapping[str, str],
        freezer: Freezer,
        abort: Callable[[BaseException], None],
    ) -> None:
        self._process = process
        self._cluster = process.cluster
        self._environ = environ  # what it finds in `os.environ`
        self._freezer = freezer
        self._abort = abort
        self._thaw_at = math.inf
        self._handlers = Handlers(self._default_action)
        self._interrupter = Interrupter()
        self._pending: set[int] = set()  # signals that wait for it to thaw
        self._scope = trio.CancelScope(shield=True)  # the network must be cut first
        self._task: trio.lowlevel.Task | None = None
        self._done = trio.Event()  # its function has ended, which after a kill takes a moment
        self._fate: str | None = None  # how it was killed
        self._error: BaseException | None = None
        self._error_seen = False
        self._threads = Threads(self._cluster, self._fail)
        self._debt = process.debt
        self._debt.on_sleep = self._block
        self._debt.on_paid = self._unblock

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
        """
        check_seconds("seconds", seconds, may_be_zero=True, may_be_infinite=True)
        if not self.running:
            return
        self._record("freeze", f"for {seconds:g} s" if seconds < math.inf else "")
        if not self._frozen:
            self._freezer.freeze(self._process)
            self._threads.freeze(True)
            self._debt.pause(True)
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
            self._unfreeze()
            self._deliver_pending()

    @property
    def _frozen(self) -> bool:
        return self._freezer.is_frozen(self._process)

    def _thaw_if_due(self) -> None:
        if self._thaw_at <= self._cluster.timers.now():
            self.thaw()

    def _unfreeze(self) -> None:
        self._process.defer_socket_news(False)
        self._freezer.thaw(self._process)
        self._threads.freeze(False)
        self._debt.pause(False)

    # Blocking calls

    def _block(self, sleep: Sleep) -> None:
        length = f"for {sleep.seconds:g} s" if sleep.seconds < math.inf else "for ever"
        self._record("blocked", f"{length}: {sleep.where}")
        self._freezer.block(self._process)
        self._deliver_pending()

    def _unblock(self) -> None:
        self._freezer.unblock(self._process)
        self._deliver_pending()

    def _blocking_calls(self) -> list[str]:
        """Where it waits, other than in its tasks."""
        calls = [f"a thread in {worker.waiting_at()}" for worker in self._threads.workers]
        if sleep := self._debt.sleep:
            loop = "a loop with no await round " if sleep.seconds == math.inf else ""
            calls.insert(0, f"its event loop is blocked by {loop}{sleep.where}")
        return calls

    # Signals

    def send_signal(self, number: int) -> None:
        """Send a signal to this process alone, as `kill` does. Does nothing if it has ended.

        The signal goes to its `trio.open_signal_receiver`, or else has its default effect.
        While it is frozen, all but SIGKILL and SIGCONT wait for it to thaw.
        """
        check_signal(number)
        if not self.running:
            return
        self._record("signal", signal_name(number))
        if number == signal.SIGCONT:
            self._pending = {n for n in self._pending if default_effect(n) is not Effect.STOP}
        elif default_effect(number) is Effect.STOP:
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
            # In `time.sleep` the code has run ahead, and may have opened or closed receivers since.
            sleep = self._debt.sleep
            if not (due := self._pending - sleep.receivers if sleep else self._pending):
                return
            self._pending.remove(number := min(due))
            if sleep:
                self._default_action(number)
            else:
                self._handlers.deliver(number)

    def _default_action(self, number: int) -> None:
        if not self.running:
            return
        match default_effect(number):
            case Effect.STOP:
                self.freeze()
            case Effect.INTERRUPT if sleep := self._debt.sleep:
                self._fail(
                    f"got SIGINT in {sleep.where}. That call has already returned here, so it "
                    "cannot raise KeyboardInterrupt. Use `await trio.sleep()`, or a thread"
                )
            case Effect.INTERRUPT if self._task is not None:
                self._interrupter.interrupt(self._task)
            case Effect.INTERRUPT | Effect.TERMINATE:
                self._die_of(number)

    def _die_of(self, number: int) -> None:
        self._record("exit", f"was killed by {signal_name(number)}")
        self._error_seen = True  # a real process would not have lived to raise
        self._kill(f"was killed by {signal_name(number)}")

    # Starting and ending

    def _start(
        self,
        nursery: trio.Nursery,
        context: contextvars.Context,
        main: Callable[[], Awaitable[None]],
    ) -> None:
        # The task belongs to this process from birth, so it can be frozen before its first step.
        self._threads.nursery = nursery
        context.run(simulated_network.set, self._process)
        context.run(lambda: nursery.start_soon(self._run, main, name=str(self)))

    async def _run(self, main: Callable[[], Awaitable[None]]) -> None:
        self._task = trio.lowlevel.current_task()
        resident.set(
            Resident(
                self._environ, self._handlers, self._refuse, self._debt, self._threads, self._record
            )
        )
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
        if self._debt.sleep is not None:
            await self._debt.paid()
            if not self.running:  # It did not live to get this far.
                failure = None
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
        self._error_seen = self._error is None or self._interrupter.raised(self._error)

    def _kill(self, fate: str) -> None:
        self._fate = fate
        self._exit()
        self._scope.cancel(f"{self} {fate}")

    def _exit(self) -> None:
        self._interrupter.withdraw()
        self._pending.clear()
        self._debt.cancel()
        self._threads.kill()
        if self._frozen:
            self._unfreeze()  # so that its tasks can be cancelled
        self._process.exit()

    def _outcome(self) -> str:
        if self._fate is None and self._error is not None:
            return f"raised {type(self._error).__name__}: {self._error}"
        return self._fate or "returned"

    def _unseen_error(self) -> BaseException | None:
        error = self._error
        if error is None or self._error_seen:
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
        if worker := local.worker:
            worker.on_loop(lambda: self._abort(error))
        else:
            self._abort(error)
        return error

    def _record(self, kind: str, text: str = "") -> None:
        self._cluster.recorder.add(kind, self.host, None, text)


def _without_unwinding(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup) and error.subgroup(Unwind):
        return error.split(Unwind)[1]
    return None if isinstance(error, Unwind) else error
