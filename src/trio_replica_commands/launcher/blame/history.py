"""The attempts of a job so far: the table that shows them, and whether a host is to lose its seat.

Every node keeps the history. One that is new, such as a spare or a replaced leader, is given it at
the next assembly.

A host loses its seat if it is the only cause of two attempts in a row, by a failed child or as the
suspect of a hang. An unknown cause does not count, and nor does an error that most RANKs share, or
an early exit with 0. The host stays as the last spare, and no failing host gives way to it.
"""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import msgspec

from trio_replica import Replica, printable

from ...plumbing import align, clip
from ..placement import gather_from_all
from .facts import Time
from .failure import Failure, Kind, name_ranks

HISTORY_QUESTION = "attempts, version 1"  # A leader answers this with a list of `PastAttempt`.

_SOON_SECONDS = 3600
_MOST_KEPT = 100
_MOST_SHOWN = 10
_LONGEST_CAUSE = 70

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]

_WHAT_HAPPENED = {
    Kind.child: "a child failed",
    Kind.hang: "the job hangs",
    Kind.probe: "a probe failed",
    Kind.drain: "the drain did not complete",
    Kind.signal: "the launcher got a signal",
    Kind.preemption: "it was preempted",
    Kind.before_attempt: "the --before-attempt command failed",
    Kind.node_lost: "it was lost",
    Kind.launcher: "the launcher failed",
}


class PastAttempt(msgspec.Struct, kw_only=True):
    attempt: int
    started_at: Time
    seconds: _Seconds  # It ran for so long before its trouble began.
    # From then until the children were ready again. `None` while they are not yet.
    seconds_lost: _Seconds | None = None
    kind: Kind | None = None  # `None` for one that has not failed.
    cause: str  # In our own words, which anybody may read.
    error: str | None = None  # In a child's.
    node: int | None = None
    host: str | None = None
    is_alone: bool = False  # That node was the only cause.
    gave_up_its_seat: bool = False


class _Known(msgspec.Struct, array_like=True):
    count: int
    last_attempt: int


def summarize(failure: Failure) -> str:
    """The failure's own message may quote a child, a probe or a command, and this does not."""
    if failure.ranks:
        return f"{name_ranks(failure.ranks)} failed"
    what = _WHAT_HAPPENED[failure.kind]
    if failure.suspects:
        return f"{what}; the suspect is RANK {failure.suspects[0].rank}"
    return what if failure.node is not None else f"{what}, cause unknown"


class History:
    def __init__(self) -> None:
        self.attempts: list[PastAttempt] = []  # Those that have failed.
        self._current: tuple[int, float] | None = None  # Its number, and when it began.

    async def begin(self, replica: Replica) -> None:
        """Every node calls this at each assembly. After the first, it is a round with the rest."""
        if replica.attempt == 0:
            return
        last = self.attempts[-1].attempt if self.attempts else -1
        known = await gather_from_all(replica, _Known(len(self.attempts), last))
        if any(each != known[0] for each in known):
            best = max(range(replica.nnodes), key=lambda n: (known[n].last_attempt, known[n].count))
            theirs = await replica.broadcast(msgspec.to_builtins(self.attempts), root=best)
            with suppress(msgspec.ValidationError):  # The job can do without.
                self.attempts = msgspec.convert(theirs, list[PastAttempt])[-_MOST_KEPT:]

    def assembled(self, attempt: int) -> None:
        self._current = attempt, time.time()

    def is_ready(self, at: float | None = None) -> None:
        """The job is at work again, so no more time is lost to the last failure."""
        if self.attempts and self.attempts[-1].seconds_lost is None:
            last = self.attempts[-1]
            last.seconds_lost = max((at or time.time()) - last.started_at - last.seconds, 0)

    def failed(self, failure: Failure, at: float) -> None:
        """`at` is when the replica ended."""
        if self._current is None:
            return
        (attempt, started_at), self._current = self._current, None
        seconds = max(at - failure.age - started_at, 0)
        self.is_ready(started_at + seconds)
        past = PastAttempt(
            attempt=attempt,
            started_at=started_at,
            seconds=seconds,
            kind=failure.kind,
            cause=summarize(failure),
            error=failure.error and clip(failure.error, _LONGEST_CAUSE),
            node=failure.node,
            host=failure.host and clip(failure.host, 255),
            is_alone=failure.is_alone,
            gave_up_its_seat=failure.gives_up_its_seat,
        )
        self.attempts = [*self.attempts, past][-_MOST_KEPT:]

    def with_the_current(self, state: str) -> list[PastAttempt]:
        """`state` stands in for the cause of an attempt that has not failed."""
        if self._current is None:
            return self.attempts
        attempt, started_at = self._current
        seconds = max(time.time() - started_at, 0)
        current = PastAttempt(attempt=attempt, started_at=started_at, seconds=seconds, cause=state)
        return [*self.attempts, current]

    # Seats

    def is_on_probation(self, node: int | None, host: str | None) -> bool:
        """Whether that node is to lose its seat, if it is the only cause of this attempt too."""
        if not self.attempts or node == 0:  # The leader's address is fixed.
            return False
        last = self.attempts[-1]
        if not last.is_alone or (last.node, last.host) != (node, host):
            return False
        # A seat's new holder may have the old one's host name, as containers do.
        return not last.gave_up_its_seat and not self._has_followed(node)

    def _has_followed(self, node: int | None) -> bool:
        """Whether that seat soon failed again on its new host. Then no host is at fault."""
        for moved, following in itertools.pairwise(self.attempts):
            is_soon = following.seconds < max(2 * moved.seconds, _SOON_SECONDS)
            is_the_same_seat = following.is_alone and moved.node == following.node == node
            if moved.gave_up_its_seat and is_the_same_seat and is_soon:
                return True
        return False

    def unseated_hosts(self) -> Counter[str]:
        """They are spares now, but no better than a host that fails today."""
        return Counter(each.host or "" for each in self.attempts if each.gave_up_its_seat)


def describe(attempts: Sequence[PastAttempt]) -> list[str]:
    """A table, and then the hosts that were the cause more than once. It is safe to show."""
    rows = [["ATTEMPT", "STARTED", "RAN", "LOST", "HOST", "CAUSE"]]
    for each in attempts[-_MOST_SHOWN:]:
        cause = f"{each.cause}: {each.error}" if each.error else each.cause
        rows.append(
            [
                str(each.attempt),
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.started_at)),
                _duration(each.seconds),
                "-" if each.seconds_lost is None else _duration(each.seconds_lost),
                printable(each.host or "-"),
                clip(printable(cause), _LONGEST_CAUSE),
            ]
        )
    lines = align(rows)
    lost = _duration(sum(each.seconds_lost or 0 for each in attempts))
    if len(attempts) > _MOST_SHOWN:
        lines.append(f"{lost} were lost in the last {len(attempts)} attempts")
    return lines + _name_repeaters(attempts)


def _name_repeaters(attempts: Sequence[PastAttempt]) -> list[str]:
    came_from_outside = Kind.signal, Kind.preemption
    blamed = [each for each in attempts if each.host and each.kind not in came_from_outside]
    # Where a probe failed says nothing about whose fault that was.
    blamed = [each for each in blamed if each.kind != Kind.probe or each.is_alone]
    lines = []
    for host, count in Counter(each.host for each in blamed).most_common(_MOST_SHOWN):
        own = [each for each in blamed if each.host == host]
        line = f"{printable(host or '')} was the cause of {count} attempts"
        if any(each.gave_up_its_seat for each in own):
            line += ", and gave its seat to a spare"
        elif all(each.node == 0 for each in own):
            line += "; it is the leader's host, whose seat no spare can take"
        if count > 1:
            lines.append(line)
    return lines


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
