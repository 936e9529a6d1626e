"""Where one node stands, across its attempts. This is what the health endpoints show."""

import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from enum import StrEnum

import trio

from trio_replica import (
    Arrived,
    Assembled,
    Departed,
    Dropped,
    Ended,
    Event,
    Joined,
    Listening,
    Replica,
    Restarting,
    StandingBy,
    Waiting,
)
from trio_replica_commands.wording import name_nodes

from .children import ChildRecord, Children
from .diagnosis.facts import Stacks
from .failure import Failure
from .readiness.tally import Tally


class State(StrEnum):
    assembling = "assembling"
    spare = "spare"  # Every seat is taken. We have no children, and wait for a seat to fall free.
    starting = "starting"  # Some node is not ready yet.
    running = "running"
    done = "done"  # Our children exited with 0, and we wait for the others.
    draining = "draining"
    stopping = "stopping"


_WHY_NOT_READY = {
    State.spare: "this node is a spare",
    State.starting: "the children have not started",
    State.done: "this node's children have finished",
    State.draining: "the replica is draining",
}


def is_this_process(host: str, pid: int) -> bool:
    return (host, pid) == (socket.gethostname(), os.getpid())


class NodeStatus:
    def __init__(self, rank: int | None, nnodes: int) -> None:
        self.rank = rank  # `None` on a spare, and until an automatic rank is first given.
        self.nnodes = nnodes
        self.attempt = 0
        self.restarts_spent = 0
        self.failures = 0
        self.preemptions = 0
        self.last_failure: Failure | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._clear_attempt()

    def _clear_attempt(self) -> None:
        self.state = State.assembling
        self._set_missing(set(range(1, self.nnodes)) if self.rank == 0 else {0})
        # The leader's, by host and pid. Containers on one host may have both in common.
        self.spares = Counter[tuple[str, int]]()
        self.replica: Replica | None = None
        self.children: Children | None = None
        self.seconds_since_progress: Callable[[], float | None] = lambda: None
        self.read_stacks: Callable[[], Awaitable[Stacks]] | None = None  # on the leader
        self.awaits_before_attempt = False
        self.tally: Tally | None = None

    def _set_missing(self, ranks: set[int]) -> None:
        self.missing = ranks
        self._newcomers = 0  # Nodes without a rank that have come since. Which is which is open.

    @property
    def nodes_missing(self) -> int:
        return max(len(self.missing) - self._newcomers, 0)

    @property
    def ready(self) -> bool:
        is_live = self.replica is not None and self.replica.ending is None
        all_pass = self.tally is not None and self.tally.is_ready
        return self.state == State.running and all_pass and is_live

    @property
    def wants_to_be_ready(self) -> bool:
        return self.state in (State.starting, State.running)

    def why_not_ready(self) -> str | None:
        """In our own words alone, since anyone may read this."""
        if self.ready:
            return None
        if self.state == State.assembling:
            if 0 in self.missing:
                return "dialling the leader"
            who = name_nodes(self.missing) if self.missing else "the other nodes"
            return f"waiting for {who} to join"
        if self.awaits_before_attempt and self.state == State.starting:
            return "waiting for the --before-attempt command to pass on every node"
        why = self.tally.why_not_ready() if self.tally and self.wants_to_be_ready else None
        return why.public if why else _WHY_NOT_READY.get(self.state, "the attempt is ending")

    def launched(self) -> list[ChildRecord]:
        return self.children.launched() if self.children else []

    def stand_down(self) -> None:
        """This node listened, but another is the leader."""
        self.rank = None
        self._clear_attempt()

    def observe(self, event: Event) -> None:
        match event:
            case Listening():
                self.rank = 0
                self._set_missing(set(range(1, self.nnodes)))
            case Joined(rank=rank):
                self.rank = 0 if self.rank == 0 else rank  # A worker hears only of itself.
                self.missing -= {0, rank}
            case Arrived(host, pid) if self.rank == 0 and not is_this_process(host, pid):
                self._newcomers += 1
            case Arrived() if self.state != State.assembling and self.rank == 0:
                pass  # A spare with our host name and pid, in another container.
            case Arrived():
                if self.rank == 0:  # We have left the port to another process on this host.
                    self.stand_down()
                self.missing.discard(0)
            case StandingBy(host, pid) if self.rank == 0:
                self.spares[host, pid] += 1
            case StandingBy():
                self.rank, self.state, self.missing = None, State.spare, set()
            case Departed() if self.state == State.assembling:
                self._newcomers -= 1
            case Departed(host, pid):
                self.spares -= Counter([(host, pid)])
            case Dropped(rank=rank):
                self.missing.add(rank)
            case Waiting(missing=missing):
                self._set_missing(set(missing))
            case Assembled(attempt=attempt):
                self.attempt, self.state = attempt, State.starting
                self._set_missing(set())
            case Ended():
                self.state = State.stopping
            case Restarting(attempt=attempt, restart=restart):
                self.attempt, self.restarts_spent = attempt, restart
                self._clear_attempt()
        self._changed.unpark_all()

    async def wait_until_assembling(self, assembling: bool) -> None:
        while (self.state == State.assembling) != assembling:
            await self._changed.park()
