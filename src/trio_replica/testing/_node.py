"""One run of the user's function, as a process on a simulated machine."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

import trio

from .._errors import ReplicaError
from .._events import Assembled, Ended, Event
from .._net.seam import simulated_network
from ._cluster import Host
from ._errors import NodeCrashed, SimulationError
from ._guard import refuse_in_node
from ._process import Process

if TYPE_CHECKING:
    from ._simulation import Simulation

T = TypeVar("T", covariant=True)


class Node(Generic[T]):
    """A simulated process, from `Simulation.start`. A restart is a new node."""

    _result: T

    def __init__(
        self, simulation: Simulation, rank: int, host: Host, environ: Mapping[str, str]
    ) -> None:
        self._simulation = simulation
        self._rank = rank
        self._process = Process(simulation._cluster, host, environ, self._observe)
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
        if host.powered and self._simulation._latest[host] is self:
            self._record("power off")
            self._simulation._cluster.set_power(host, False)
        if self.running:
            self._error_seen = True
            self._kill("lost power")

    def _kill(self, fate: str) -> None:
        self._fate = fate
        self._exit()
        self._scope.cancel(f"{self} {fate}")

    def _exit(self) -> None:
        self._inside = None
        self._process.exit()

    async def _run(self, async_fn: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> None:
        self._task = trio.lowlevel.current_task()
        simulated_network.set(self._process)
        refuse_in_node.set(self._refuse)
        try:
            with self._scope:
                if self.running:
                    self._result = await async_fn(*args)
        except BaseException as error:
            self._error = error
            if _leaves(error, KeyboardInterrupt):
                self._simulation._abort(error)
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
        expected = len(_leaves(error, ReplicaError)) == len(_leaves(error, BaseException))
        return None if expected else error

    def _observe(self, event: Event) -> None:
        if isinstance(event, Assembled):
            self._inside = event.id
            self._simulation._entered(self, event.id)
        elif isinstance(event, Ended):
            self._inside = None

    def _refuse(self, what: str) -> NoReturn:
        error = SimulationError(
            f"{self} {what}. Threads, processes, signals, real I/O and os.environ are not "
            "simulated: let the launcher take that step as an argument, and pass it a fake"
        )
        self._simulation._abort(error)  # even if the node catches it
        raise error

    def _record(self, kind: str, text: str = "") -> None:
        self._simulation._cluster.recorder.add(kind, self.host, None, text)


def _leaves(error: BaseException, kind: type[BaseException]) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner, kind)]
    return [error] if isinstance(error, kind) else []
