"""Everything that `open_child` asks of its machine: the seam that `testing` replaces.

A tree only does as it is told. When to ask, when to kill and when to give up is decided in
`child.py`, so those rules are the same in the simulation.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import trio


@dataclass(frozen=True, kw_only=True)
class Command:
    """What to start. It has been checked, as far as that can be done without the machine."""

    argv: tuple[str, ...]
    env: dict[str, str] | None  # `None` inherits this process's.
    cwd: str | None
    # `None` inherits too. A number is a file descriptor, or one of `subprocess`'s constants.
    stdin: int | None
    stdout: int | None
    stderr: int | None
    pass_fds: tuple[int, ...]
    ignore_signals: tuple[int, ...]


class Tree(Protocol):
    """A child and all of its descendants. No method raises because a process is already gone."""

    pid: int
    lost_guardian: bool  # whether the tree was killed because its guardian process was
    stdin: trio.abc.SendStream | None
    stdout: trio.abc.ReceiveStream | None
    stderr: trio.abc.ReceiveStream | None

    @property
    def returncode(self) -> int | None:
        """The child's, which is negative for a signal."""

    async def wait_exited(self) -> None:
        """A checkpoint. Returns once `returncode` is set. Several tasks may wait at once."""

    async def wait_gone(self) -> None:
        """The same, until the descendants have exited too."""

    def pids(self) -> tuple[int, ...]:
        """The processes that are left, sorted. Empty exactly when the tree is gone."""

    def send_signal(self, number: int, *, group: bool = False) -> None:
        """Signal the child, or with `group` its whole process group."""

    def begin_stopping(self) -> None:
        """Called once, just after the child has been asked to stop.

        Wake the child if it is suspended. Once it has exited, send SIGTERM to each descendant
        whose parent has exited. Let no process block on a pipe that nobody reads.
        """

    def kill(self) -> None:
        """Send SIGKILL to the child and to every descendant. May be repeated."""

    def close(self) -> None:
        """Called once, as the block ends, even if processes are left."""


# Returns once the program runs. If it raises (an `OSError`, or `Cancelled`), no process is left.
StartTree = Callable[[Command], Awaitable[Tree]]

simulated_start: ContextVar[StartTree | None] = ContextVar("simulated_start", default=None)
