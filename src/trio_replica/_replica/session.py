"""All that `Replica` and `Channel` need of the block that they are in."""

from collections.abc import Callable
from typing import NoReturn, Protocol

import trio

from .._admission.observers import Outlook, Questions
from .._config.settings import Settings
from .._core.effects import Topic
from .._errors import rank_lost
from .._seats.leader import SeatingLeader
from .._seats.worker import SeatingWorker


class Session(Protocol):
    """`Block` is the one class that implements this, and explains each method."""

    settings: Settings
    rules: SeatingLeader | SeatingWorker
    questions: Questions  # On the leader only.
    forecast: Callable[[], Outlook] | None
    body_scope: trio.CancelScope
    closed: bool

    def perform(self) -> None: ...

    def read_waiting(self) -> None: ...

    async def wait_until(self, condition: Callable[[], object], topic: Topic = None) -> None: ...


def now(session: Session) -> float:
    """A `Replica` may be used after its block, when there may be no clock to ask."""
    return 0.0 if session.closed else trio.current_time()


def read_waiting_if_one_peer(session: Session) -> None:
    """For a call that is too frequent to read from thousands of workers first."""
    if len(session.rules.links) == 1:
        session.read_waiting()


async def raise_ended(session: Session) -> NoReturn:
    """End a call that cannot complete, because the replica has ended."""
    await trio.lowlevel.checkpoint()
    # Not cancelled, so the caller is shielded or outside the block. It must not hang.
    loss = session.rules.loss(cut_short=True)
    if loss is not None and not session.closed:
        raise rank_lost(loss)
    raise trio.ClosedResourceError("the replica has ended; to form it again, enter a new block")
