"""Where one node stands, across its attempts. This is what the health endpoints show."""

from enum import StrEnum

import trio

from trio_replica import Assembled, Dropped, Ended, Event, Joined, Replica, Restarting, Waiting

from .children import ChildRecord, Children
from .failure import Failure


class State(StrEnum):
    assembling = "assembling"
    starting = "starting"  # Some node is not ready yet.
    running = "running"
    done = "done"  # Our children exited with 0, and we wait for the others.
    draining = "draining"
    stopping = "stopping"


class NodeStatus:
    def __init__(self, rank: int, nnodes: int) -> None:
        self.rank = rank
        self.nnodes = nnodes
        self.attempt = 0
        self.restarts_spent = 0
        self.failures = 0
        self.last_failure: Failure | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._clear_attempt()

    def _clear_attempt(self) -> None:
        self.state = State.assembling
        self.missing = set(range(1, self.nnodes)) if self.rank == 0 else {0}
        self.replica: Replica | None = None
        self.children: Children | None = None
        self.healthy = False  # as this node's latest probe found

    @property
    def ready(self) -> bool:
        is_live = self.replica is not None and self.replica.ending is None
        return self.state == State.running and self.healthy and is_live

    def launched(self) -> list[ChildRecord]:
        return self.children.launched() if self.children else []

    def observe(self, event: Event) -> None:
        match event:
            case Joined(rank=rank):
                self.missing -= {0, rank}
            case Dropped(rank=rank):
                self.missing.add(rank)
            case Waiting(missing=missing):
                self.missing = set(missing)
            case Assembled(attempt=attempt):
                self.attempt, self.state, self.missing = attempt, State.starting, set()
            case Ended():
                self.state = State.stopping
            case Restarting(attempt=attempt, restart=restart):
                self.attempt, self.restarts_spent = attempt, restart
                self._clear_attempt()
        self._changed.unpark_all()

    async def wait_until_assembling(self, assembling: bool) -> None:
        while (self.state == State.assembling) != assembling:
            await self._changed.park()
