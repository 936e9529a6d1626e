"""Which RANKs of a live job the others keep waiting for.

Every collective waits for its last member. So we compare when each came to the same collective, as
PyTorch has recorded it. The ages in the records are placed on the leader's clock, to within half
the time that its question and the answer took to travel.

One long wait is an evaluation or a checkpoint. A RANK is slow only if it is late nearly all along.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .collectives import Member, members_of_groups
from .facts import ChildFacts

_WINDOW_SECONDS = 60  # Older collectives count only if there are too few without them.
_PARTS = 20  # The window is cut into so many, each with at least one collective.
_LATE_PARTS = 15
_LATE_SHARE = 0.2  # of a part's time
JITTER_SECONDS = 0.015  # A busy host's scheduler alone makes a difference of some milliseconds.


class _Visit(NamedTuple):
    """When one process came to one collective, and when its other members did."""

    own: float
    usual: float
    last: float
    doubt: float  # A difference of this much may be only the clocks'.


def find_slow(children: Sequence[ChildFacts]) -> Iterator[tuple[ChildFacts, str]]:
    """Each comes with the reason, and the slowest comes first."""
    visits: defaultdict[tuple[int, int], list[_Visit]] = defaultdict(list)
    for group, members in members_of_groups(children).items():
        for (child, record), visit in _compare_arrivals(group, members):
            visits[child.rank, id(record)].append(visit)
    by_rank = {child.rank: child for child in children}
    lateness = [(*_measure(sorted(each)), rank) for (rank, _), each in visits.items()]
    for share, reason, rank in sorted(lateness, reverse=True):
        if share:
            yield by_rank[rank], reason


def _compare_arrivals(group: str, members: list[Member]) -> Iterator[tuple[Member, _Visit]]:
    by_number = defaultdict(list)
    for member in members:
        child, record = member
        arrivals = record.arrivals.get(group)
        if arrivals is None or len(arrivals.ages) != len(arrivals.numbers):
            return
        is_timed = len(arrivals.durations) == len(arrivals.numbers)
        for index, number in enumerate(arrivals.numbers):
            duration = arrivals.durations[index] / 1000 if is_timed else None
            by_number[number].append((child.seen_at - arrivals.ages[index] / 1000, duration))

    usual_doubt = statistics.median_high(child.uncertainty for child, _ in members)
    for arrived in by_number.values():
        if len(arrived) != len(members):
            continue
        times = [time for time, _ in arrived]
        durations = [duration for _, duration in arrived if duration is not None]
        if len(durations) == len(members):
            # A slow GPU is given its work on time. But a collective ends together on every GPU, so
            # the one that came to it last spent the least time in it.
            end = max(times) + max(durations)
            times = [end - duration for duration in durations]
        usual, last = statistics.median_low(times), max(times)
        for member, own in zip(members, times, strict=True):
            doubt = member[0].uncertainty + usual_doubt + JITTER_SECONDS
            yield member, _Visit(own, usual, last, doubt)


def _measure(visits: list[_Visit]) -> tuple[float, str]:
    """The share of the time for which others waited for it, or 0 if it is not slow."""
    recent = sum(visit.own > visits[-1].own - _WINDOW_SECONDS for visit in visits)
    visits = visits[-max(recent, _PARTS + 1) :]
    if len(visits) <= _PARTS:
        return 0, ""
    late_parts, lost = 0, 0.0
    for part in range(_PARTS):
        # Each part begins where the last one ended, so its first visit only gives that time.
        first, last = ((len(visits) - 1) * each // _PARTS for each in (part, part + 1))
        seconds = _net_lateness(visits[first + 1 : last + 1], since=visits[first].own)
        late_parts += seconds > _LATE_SHARE * (visits[last].own - visits[first].own)
        lost += max(seconds, 0)
    window = visits[-1].own - visits[0].own
    if late_parts < _LATE_PARTS or window <= 0:
        return 0, ""
    delays = [each.own - each.usual for each in visits if each.own - each.usual > each.doubt]
    return lost / window, (
        f"kept the others waiting for {lost / window:.0%} of the last {window:.0f} s, "
        f"typically by {statistics.median(delays) * 1000:.0f} ms"
    )


def _net_lateness(visits: list[_Visit], since: float) -> float:
    """A RANK that had to wait for a slow one in one group is late in the next, but is not slow."""
    late = [(max(v.usual, since), v.own) for v in visits if v.own - v.usual > v.doubt]
    early = [(v.own, v.last) for v in visits if v.last - v.own > v.doubt]
    return _length_of_union(late) - _length_of_union(early)


def _length_of_union(spans: Iterable[tuple[float, float]]) -> float:
    """Collectives that do not block overlap, and so do the waits for them."""
    length, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        length += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return length
