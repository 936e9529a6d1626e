"""Where one node stands, across its attempts: for the health endpoints, and for a terminal.

A status changes only in `observe`, which is given the library's events and the launcher's own.
"""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NoReturn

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
    Restarting,
    StandingBy,
    Waiting,
    format_ranks,
)
from trio_replica.launching import Address
from trio_replica_commands.wording import name_nodes

from ..options import flag
from ..plumbing import quoted
from .attempt import Attempt, Step
from .blame.failure import Failure, Kind
from .blame.history import History
from .children import ChildRecord
from .output.console import Console

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.25


def _parse_health_addr(text: str) -> Address:
    address = Address.parse(f":{text}" if text.strip().isdecimal() else text, default_port=-1)
    if address.port < 0:
        raise ValueError(f"{quoted(text)} needs a port, as in :8081")
    return address


@dataclass(frozen=True, kw_only=True)
class StatusOptions:
    health_addr: Address | None = flag(
        None, _parse_health_addr, "[HOST]:PORT", "Serve /livez, /readyz, /metrics and /status."
    )


@dataclass(frozen=True)
class Began:
    attempt: Attempt


@dataclass(frozen=True)
class Failed:
    """The attempt has, and a restart follows."""

    failure: Failure
    for_a_preemption: bool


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
        self.failures = Counter[tuple[Kind, int | None]]()  # by kind and node
        self.history = History()
        self.ended_at = 0.0  # when the latest replica did, as `time.time()` gives it
        self.preemptions = 0
        self.had_spares = False  # in the last attempt. They take a moment to come back.
        self.last_failure: Failure | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._clear_attempt()

    def _clear_attempt(self) -> None:
        self.state = State.assembling
        self._set_missing(set(range(1, self.nnodes)) if self.rank == 0 else {0})
        # The leader's, by host and pid. Containers on one host may have both in common.
        self.spares = Counter[tuple[str, int]]()
        self.listening: Address | None = None
        self.current: Attempt | None = None  # It stays until the next assembly begins.
        self._awaits_before_attempt = False

    def _set_missing(self, ranks: set[int]) -> None:
        self.missing = ranks
        self._newcomers = 0  # Nodes without a rank that have come since. Which is which is open.

    @property
    def nodes_missing(self) -> int:
        return max(len(self.missing) - self._newcomers, 0)

    @property
    def ready(self) -> bool:
        if self.current is None or self.state != State.running:
            return False
        return self.current.is_live and self.current.tally.is_ready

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
        if self._awaits_before_attempt and self.state == State.starting:
            return "waiting for the --before-attempt command to pass on every node"
        why = self.current and self.wants_to_be_ready and self.current.tally.why_not_ready()
        return why.public if why else _WHY_NOT_READY.get(self.state, "the attempt is ending")

    def launched(self) -> list[ChildRecord]:
        return self.current.children.launched() if self.current else []

    def observe(self, event: Event | Began | Step | Failed) -> None:
        match event:
            # Meeting
            case Listening(host, port):
                self.rank, self.listening = 0, Address(host, port)
                self._set_missing(set(range(1, self.nnodes)))
            case Step.stood_down:
                self.rank = None
                self._clear_attempt()
            case Joined(rank=rank):
                self.rank = 0 if self.rank == 0 else rank  # A worker hears only of itself.
                self.missing -= {0, rank}
            case Arrived(host, pid) if self.rank == 0 and not is_this_process(host, pid):
                self._newcomers += 1
            case Arrived() if self.state != State.assembling and self.rank == 0:
                pass  # A spare with our host name and pid, in another container.
            case Arrived():
                if self.rank == 0:  # We have left the port to another process on this host.
                    self.observe(Step.stood_down)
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

            # An attempt
            case Assembled(attempt=attempt):
                self.attempt, self.state = attempt, State.starting
                self.history.assembled(attempt)
                self._set_missing(set())
            case Began(attempt):
                self.current = attempt
                self.rank, self.restarts_spent = attempt.replica.rank, attempt.replica.restarts
            case Step.before_attempt_began | Step.before_attempt_passed:
                self._awaits_before_attempt = event is Step.before_attempt_began
            case Step.ready if self.state == State.starting:
                self.state = State.running
                self.history.is_ready()
            case Step.done:
                self.state = State.done
            case Step.draining:
                self.state = State.draining
            case Step.stopping:
                self.state = State.stopping
            case Ended():
                self.state, self.ended_at = State.stopping, time.time()

            # A restart
            case Failed(failure, for_a_preemption):
                self.preemptions += for_a_preemption
                if not for_a_preemption:
                    # A peer sends this number, and must not be able to add series without end.
                    node = failure.node if failure.node in range(self.nnodes) else None
                    self.failures[failure.kind, node] += 1
                self.history.failed(failure, self.ended_at)
                if not failure.orderly:
                    self.last_failure = failure
            case Restarting(attempt=attempt, restart=restart):
                self.attempt, self.restarts_spent = attempt, restart
                self.had_spares = bool(self.spares)
                self._clear_attempt()
        self._changed.unpark_all()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.park()


async def show_progress(status: NodeStatus, addr: str, console: Console) -> NoReturn:
    """Keep a line on a terminal that shows who assembly is waiting for."""
    while True:
        await status.wait_until(lambda: status.state == State.assembling)
        began = trio.current_time()
        try:
            while True:
                with trio.move_on_after(_REDRAW_SECONDS):
                    await status.wait_until(lambda: status.state != State.assembling)
                    break
                seconds = trio.current_time() - began
                console.show_status(f"{seconds:3.0f} s  {_describe(status, addr)}")
        finally:
            console.show_status("")


def _describe(status: NodeStatus, addr: str) -> str:
    if 0 in status.missing:
        return f"dialling the leader at {addr}"
    if not status.nodes_missing:
        return "joined; waiting for the others"
    here = status.nnodes - status.nodes_missing
    bar = ("#" * (_BAR_WIDTH * here // status.nnodes)).ljust(_BAR_WIDTH, ".")
    text = f"[{bar}] {here} of {status.nnodes} nodes"
    if status.nodes_missing != len(status.missing):
        return text  # Some have come without a rank, so we cannot say which are missing.
    return f"{text}; missing {format_ranks(status.missing)}"
