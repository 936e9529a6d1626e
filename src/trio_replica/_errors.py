"""The errors that come out of a replica."""

from typing import Any

import trio

from ._events import LossReason, RefusalReason


class ReplicaError(Exception):
    """The base of this library's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__(*args), which lacks the subclasses' keywords.
        return _without_init, (type(self), self.args), self.__dict__


def _without_init(kind: type[ReplicaError], args: tuple[object, ...]) -> ReplicaError:
    return kind.__new__(kind, *args)


class AssemblyTimeout(ReplicaError, trio.TooSlowError):
    """The deadline passed before everybody was there. `missing` is who was not, sorted."""

    def __init__(self, message: str, *, missing: tuple[int, ...]) -> None:
        super().__init__(message)
        self.missing = missing


class LeaderUnreachable(AssemblyTimeout):
    """The deadline passed without a leader to talk to."""

    def __init__(self, message: str) -> None:
        super().__init__(message, missing=(0,))


class BindError(ReplicaError):
    """The leader could not listen."""


class JoinRefused(ReplicaError):
    """This worker does not belong with that leader, and trying again would not help."""

    def __init__(self, message: str, *, reason: RefusalReason) -> None:
        super().__init__(message)
        self.reason = reason


class RankLost(ReplicaError):
    """A rank was lost after assembly, which ended the replica.

    The message is escaped for display. `detail` and `data` are as that rank sent them.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int,
        reason: LossReason,
        detail: str = "",
        data: Any = None,
        host: str = "",
        pid: int = 0,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.reason = reason
        self.detail = detail
        self.data = data
        self.host = host
        self.pid = pid


class CollectiveMismatch(ReplicaError):
    """Ranks called different collectives at the same turn."""
