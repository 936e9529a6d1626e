"""One run of the user's function, as a process on a simulated machine."""

import contextvars
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, Literal, TypeVar

import trio

from .._events import Assembled, BlockLeft, Ended, Event, Joined, Listening, StandingBy
from ._child import _Parent
from ._errors import NodeCrashed
from ._network.kernel import Process
from ._trace import NodeNews

T = TypeVar("T", covariant=True)


class Node(_Parent, Generic[T]):
    """A simulated process, from `Simulation.start`. A restart is a new node.

    A node that is killed never gets past the `await` or sleep where it was, even a shielded one.
    Its `finally` clauses run, but they can reach no peer, start no child, and write only to files
    that are already open. Its children are killed whenever it ends.
    """

    _result: T

    def __init__(
        self,
        rank: int | Literal["auto"],
        process: Process,
        nursery: trio.Nursery,
        *,
        on_its_host: list["Node[object]"],
        on_entry: Callable[["Node[object]", str], None],
        abort: Callable[[BaseException], None],
    ) -> None:
        super().__init__(process, {**os.environ, **process.environ}, nursery, abort)
        self._automatic = rank == "auto"
        self._rank = None if rank == "auto" else rank
        self._offered_rank: int | None = None  # It counts only if the assembly completes.
        self._is_spare = False
        self._on_its_host = on_its_host  # itself included, until it is replaced
        self._on_entry = on_entry
        process.on_event = self._observe
        self._assembly = ""  # the id of the one that it entered last, if any
        self._place: Literal["outside", "inside", "unwinding"] = "outside"  # as to that block
        self._watcher: Callable[[Event | None], None] = lambda _: None  # `None` is the exit.

    @property
    def rank(self) -> int | None:
        """The rank that it was started with.

        With `"auto"`, its rank in its latest assembly: `None` before the first, and as a spare.
        """
        return self._rank

    @property
    def unwinding(self) -> bool:
        """Whether it knows that its replica has ended, and has yet to leave that block."""
        return self._place == "unwinding"

    def __repr__(self) -> str:
        return f"<Node: {self}>"

    def __str__(self) -> str:
        without_one = "a spare" if self._is_spare else "a node with no rank"
        name = without_one if self.rank is None else f"rank {self.rank}"
        return f"{name} ({self.host}, pid {self.pid})"

    async def wait(self) -> T:
        """Wait for the node to end, and return its function's result or raise its exception.

        The simulation does not raise that exception again as it ends. Cancelling the wait leaves
        the node running.

        Raises:
            NodeCrashed: It was killed. Any exception from its cleanup is the `__cause__`.
        """
        await self._done.wait()
        if self._fate is not None:
            raise NodeCrashed(f"{self} {self._fate}") from self._error
        self._error_excused = True
        if self._error is not None:
            raise self._error
        return self._result

    def crash(self) -> None:
        """Kill the process: peers see its connections end. Does nothing if it has ended."""
        if self.running:
            self._record("crash")
            self._kill("crashed")

    def power_off(self) -> None:
        """Cut the machine's power, which kills every node on it. Peers see only silence.

        The next `Simulation.start` there boots the machine, which resets the old connections.
        Does nothing if this node has ended and a later one has started there.
        """
        if self._replaced:
            return
        if self._process.host.powered:
            self._record("power off")
            self._cluster.set_power(self._process.host, False)
        for node in self._on_its_host:
            if node.running:
                node._kill("lost power")

    @property
    def _replaced(self) -> bool:
        """Whether a later node has started on its machine since it ended."""
        return self not in self._on_its_host

    def _launch(self, context: contextvars.Context, run: Callable[[], Awaitable[T]]) -> None:
        async def main() -> None:
            self._result = await run()

        self._record("start", f"rank {'auto' if self._automatic else self.rank}, pid {self.pid}")
        self._start(context, main)

    def _exit(self) -> None:
        self._place = "outside"
        super()._exit()
        self._watcher(None)

    def _observe(self, event: Event) -> None:
        match event:
            case Listening():
                self._offered_rank = 0
            case Joined(pid=self.pid):
                self._offered_rank = event.rank
            case StandingBy(pid=self.pid):
                self._is_spare = True
                if self._automatic:
                    self._rank = None
            case Assembled():
                self._assembly, self._place = event.id, "inside"
                self._is_spare = False
                self._take_rank(self._offered_rank or 0)  # A single node does not even listen.
                self._on_entry(self, event.id)
            case Ended() if self._place == "inside":
                self._place = "unwinding"
            case BlockLeft():
                self._place = "outside"
        self._watcher(event)

    def _take_rank(self, rank: int) -> None:
        if self._automatic and rank != self._rank:
            self._rank = rank
            self._record("seated", f"as rank {rank}")

    def _record(self, kind: str, text: str = "") -> None:
        shares_its_host = len(self._on_its_host) > 1 and kind != "power off"
        news = NodeNews(self.pid, kind, text, shares_its_host)
        self._cluster.recorder.add(kind, self.host, None, news)


def is_whole(nodes: Iterable[Node[object]], nnodes: int) -> bool:
    """Whether `nnodes` of these are inside their blocks, in one and the same assembly."""
    inside = Counter(node._assembly for node in nodes if node._place == "inside")
    return max(inside.values(), default=0) >= nnodes
