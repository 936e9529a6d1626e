"""The members that never wait for another rank, and so are the same in both adapters."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import trio_replica
from trio_replica import Ending, RankLost, Rendezvous

from .calls import Inbox
from .thread import BlockThread

# A signal handler may call `shutdown()` while the code that it interrupted holds a lock of
# `logging`. If trio's thread needs that lock, it cannot answer until the handler has returned.
_ANSWER_SECONDS = 5


class BaseReplica:
    def __init__(self, thread: BlockThread) -> None:
        assert thread.replica is not None
        self._thread = thread
        self._replica = thread.replica
        self._inboxes: dict[str, Inbox] = {}

    def __repr__(self) -> str:
        return repr(self._replica)

    @property
    def rendezvous(self) -> Rendezvous:
        """The address, rank, size and timeout in use. The rank is always a number."""
        return self._replica.rendezvous

    @property
    def rank(self) -> int:
        """This process's rank, from 0 to `nnodes - 1`."""
        return self._replica.rank

    @property
    def nnodes(self) -> int:
        """How many ranks there are, the leader included."""
        return self._replica.nnodes

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0."""
        return self._replica.is_leader

    @property
    def name(self) -> str:
        """The replica's name, on which all its ranks agree."""
        return self._replica.name

    @property
    def id(self) -> str:
        """The same on every rank, and new for each assembly."""
        return self._replica.id

    @property
    def attempt(self) -> int:
        """The highest `attempt` that any rank gave."""
        return self._replica.attempt

    @property
    def restarts(self) -> int:
        """How many restarts have been spent, as in `trio_replica.Replica.restarts`."""
        return self._replica.restarts

    @property
    def leader_host(self) -> str:
        """An IP address of the leader that is known to work from this rank."""
        return self._replica.leader_host

    @property
    def address(self) -> str:
        """The IP address at which the other ranks can reach this one."""
        return self._replica.address

    @property
    def ending(self) -> Ending | None:
        """The first cause of the replica's end, whatever the block raised, or `None` until then.

        This is `trio_replica.Replica.ending`. It can be set before the body has been told.
        """
        return self._replica.ending

    @property
    def loss(self) -> RankLost | None:
        """The `RankLost` that describes the verdict if the replica has failed, or else `None`.

        This is `trio_replica.Replica.loss`. Reading it neither waits nor raises, and it can be set
        before the body has been told.
        """
        return self._replica.loss

    def request_stop(self, reason: str = "") -> None:
        """Wake `stop_requested` on every rank. This cancels nothing.

        This is `trio_replica.Replica.request_stop`, but any thread or signal handler may call it.
        """
        self._thread.run_sync(partial(self._replica.request_stop, reason), _ANSWER_SECONDS)

    def give_notice(self) -> None:
        """Say that this rank will not come back. The replica goes on.

        This is `trio_replica.Replica.give_notice`, but any thread or signal handler may call it.
        """
        self._thread.run_sync(self._replica.give_notice, _ANSWER_SECONDS)

    def shutdown(self, reason: str = "") -> None:
        """Cut every rank's block short, on purpose and with no exception.

        This is `trio_replica.Replica.shutdown`, but any thread or signal handler may call it. It
        returns, and the body stops at its next `await` under asyncio, or at its next call in
        blocking code.

        Do not call this in `finally`, where it would hide a crash.
        """
        self._thread.run_sync(partial(self._replica.shutdown, reason), _ANSWER_SECONDS)
        self._after_ending()

    def fail(self, detail: str, *, data: object = None, final: bool = False) -> None:
        """Report this rank's failure now. Every block raises `RankLost`, carrying `data`.

        This is `trio_replica.Replica.fail`, but any thread or signal handler may call it. It
        returns, and the body stops as it does after `shutdown`.
        """
        fail = partial(self._replica.fail, detail, data=data, final=final)
        self._thread.run_sync(fail, _ANSWER_SECONDS)
        self._thread.cut_short = True  # So the block raises, even if another rank had just left.
        self._after_ending()

    def _after_ending(self) -> None:
        pass

    def _inbox(self, name: str) -> Inbox:
        if not isinstance(name, str) or name not in self._inboxes:
            channel = self._thread.run_sync(partial(self._replica.channel, name))
            assert channel is not None
            self._inboxes.setdefault(name, Inbox(channel))  # Another thread may have been first.
        return self._inboxes[name]


class BaseChannel:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._channel = inbox.channel

    def __repr__(self) -> str:
        return repr(self._channel)

    @property
    def name(self) -> str:
        """The name that was given to `Replica.channel`."""
        return self._channel.name


class BaseMessage:
    def __init__(self, message: trio_replica.Message) -> None:
        self.sender: int = message.sender
        self.value: Any = message.value
        self._message = message

    def __repr__(self) -> str:
        return repr(self._message)

    @property
    def wants_reply(self) -> bool:
        """Whether this came from `ask`, and has had no reply yet."""
        return self._message.wants_reply


def unwrap_previous(previous: BaseReplica | None) -> trio_replica.Replica | None:
    """The trio block takes only its own kind of `Replica`, and says so of anything else."""
    if isinstance(previous, BaseReplica):
        return previous._replica
    return previous


def copy_ranks(to: int | Iterable[int] | None) -> int | Iterable[int] | None:
    """`to` may be a generator, and the user's code must not run on trio's thread."""
    return list(to) if isinstance(to, Iterable) and not isinstance(to, str | bytes) else to
