"""One run of the user's function, as a process on a simulated machine."""

import contextvars
import math
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

import trio

from .._errors import ReplicaError
from .._events import Assembled, Ended, Event
from .._net.seam import simulated_network
from .._util.groups import leaves
from ._arguments import check_seconds
from ._errors import NodeCrashed, SimulationError
from ._freezer import Freezer
from ._guard import refuse_in_node
from ._process import Process

T = TypeVar("T", covariant=True)


class Node(Generic[T]):
    """A simulated process, from `Simulation.start`. A restart is a new node."""

    _result: T

    def __init__(
        self,
        rank: int,
        process: Process,
        freezer: Freezer,
        *,
        on_entry: Callable[["Node[object]", str], None],
        abort: Callable[[BaseException], None],
    ) -> None:
        self._rank = rank
        self._process = process
        self._cluster = process.cluster
        self._freezer = freezer
        self._on_entry = on_entry
        self._abort = abort
        process.on_event = self._observe
        self._thaw_at = math.inf
        self._replaced = False  # a later node has started on its machine
        self._scope = trio.CancelScope(shield=True)  # the network must be cut first
        self._task: trio.lowlevel.Task | None = None
        self._done = trio.Event()
        self._inside: str | None = None  # the id of the assembly whose block is running
        self._fate: str | None = None  # how it was killed
        self._error: BaseException | None = None
        self._error_seen = False

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def host(self) -> str:
        return self._process.hostname

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether it has not yet returned, raised or been killed."""
        return self._process.alive

    def __repr__(self) -> str:
        return f"<Node: {self}>"

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, pid {self.pid})"

    async def wait(self) -> T:
        """Return the function's result or raise its exception; `NodeCrashed` if it was killed."""
        await self._done.wait()
        if self._fate is not None:
            raise NodeCrashed(f"{self} {self._fate}") from self._error
        self._error_seen = True
        if self._error is not None:
            raise self._error
        return self._result

    def crash(self) -> None:
        """Kill the process: peers see its connections end. Does nothing if it has ended."""
        if self.running:
            self._record("crash")
            self._error_seen = True  # a real process would not have lived to raise
            self._kill("crashed")

    def power_off(self) -> None:
        """Cut the machine's power: peers see nothing. Starting a node there boots it again."""
        host = self._process.host
        if host.powered and not self._replaced:
            self._record("power off")
            self._cluster.set_power(host, False)
        if self.running:
            self._error_seen = True
            self._kill("lost power")

    def freeze(self, seconds: float = math.inf) -> None:
        """Stop all its tasks, as SIGSTOP does, for `seconds` or until `thaw()`.

        Its kernel still accepts, buffers and sends. A task that freezes its own node stops at
        its next checkpoint. A second call sets a new time to thaw. Does nothing if it has ended.
        """
        check_seconds("seconds", seconds, may_be_infinite=True)
        if not self.running:
            return
        self._record("freeze", f"for {seconds:g} s" if seconds < math.inf else "")
        if not self._frozen:
            self._freezer.freeze(self._process)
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

    @property
    def _frozen(self) -> bool:
        return self._freezer.is_frozen(self._process)

    def _thaw_if_due(self) -> None:
        if self._thaw_at <= self._cluster.timers.now():
            self.thaw()

    def _unfreeze(self) -> None:
        self._process.defer_socket_news(False)
        self._freezer.thaw(self._process)

    def _kill(self, fate: str) -> None:
        self._fate = fate
        self._exit()
        self._scope.cancel(f"{self} {fate}")

    def _exit(self) -> None:
        self._inside = None
        if self._frozen:
            self._unfreeze()  # so that its tasks can be cancelled
        self._process.exit()

    def _start(
        self, nursery: trio.Nursery, async_fn: Callable[..., Awaitable[T]], args: tuple[object, ...]
    ) -> None:
        self._record("start", f"rank {self.rank}, pid {self.pid}")
        # The task belongs to this node from birth, so that it can be frozen before its first step.
        context = contextvars.copy_context()
        context.run(simulated_network.set, self._process)
        context.run(lambda: nursery.start_soon(self._run, async_fn, args, name=str(self)))

    async def _run(self, async_fn: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> None:
        self._task = trio.lowlevel.current_task()
        refuse_in_node.set(self._refuse)
        try:
            with self._scope:
                if self.running:
                    self._result = await async_fn(*args)
        except BaseException as error:
            self._error = error
            if any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves(error)):
                self._abort(error)
        if self.running:
            self._record("exit", self._outcome())
            self._exit()
        self._task = None
        self._done.set()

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
        expected = all(isinstance(leaf, ReplicaError) for leaf in leaves(error))
        return None if expected else error

    def _observe(self, event: Event) -> None:
        if isinstance(event, Assembled):
            self._inside = event.id
            self._on_entry(self, event.id)
        elif isinstance(event, Ended):
            self._inside = None

    def _refuse(self, what: str) -> NoReturn:
        error = SimulationError(
            f"{self} {what}. Threads, processes, signals, real I/O and os.environ are not "
            "simulated: let the launcher take that step as an argument, and pass it a fake"
        )
        self._abort(error)  # even if the node catches it
        raise error

    def _record(self, kind: str, text: str = "") -> None:
        self._cluster.recorder.add(kind, self.host, None, text)
