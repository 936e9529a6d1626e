"""One run of the user's function, as a process on a simulated machine."""

import contextvars
import os
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from .._events import Assembled, Ended, Event
from ._child import _Parent
from ._errors import NodeCrashed
from ._freezer import Freezer
from ._kernel.process import Process

T = TypeVar("T", covariant=True)


class Node(_Parent, Generic[T]):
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
        super().__init__(process, {**os.environ, **process.environ}, freezer, abort)
        self._rank = rank
        self._on_entry = on_entry
        process.on_event = self._observe
        self._replaced = False  # a later node has started on its machine
        self._inside: str | None = None  # the id of the assembly whose block is running
        self._watcher: Callable[[Event | None], None] = lambda _: None  # `None` is the exit.

    @property
    def rank(self) -> int:
        return self._rank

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

    def _launch(
        self, nursery: trio.Nursery, context: contextvars.Context, run: Callable[[], Awaitable[T]]
    ) -> None:
        async def main() -> None:
            self._result = await run()

        self._record("start", f"rank {self.rank}, pid {self.pid}")
        self._start(nursery, context, main)

    def _exit(self) -> None:
        self._inside = None
        super()._exit()
        self._watcher(None)

    def _observe(self, event: Event) -> None:
        if isinstance(event, Assembled):
            self._inside = event.id
            self._on_entry(self, event.id)
        elif isinstance(event, Ended):
            self._inside = None
        self._watcher(event)
