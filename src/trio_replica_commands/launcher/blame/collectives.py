"""PyTorch's record of collectives: reading one process's, and finding who waits for whom.

The members of a group count its collectives alike. So if some are in number 6, and one has entered
only 5, they are waiting for that one. This holds under NCCL too, where a RANK's stack is not in the
collective, but wherever the result is next needed. A RANK that others wait for may itself be
waiting in another group, so only one that waits for nobody is to blame.

The record is PyTorch's flight recorder, which is on by default for gloo and NCCL. Its functions are
private, and a PyTorch without them only gives less evidence.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from ...plumbing import clip
from .facts import Arrivals, ChildFacts, Collective, Record, State

_MOST_GROUPS = 64  # of one process
_LONGEST_NAME = 64


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    profiling_name: str  # as in "nccl:all_reduce"
    collective_seq_id: int
    time_created_ns: int
    is_p2p: bool
    retired: bool = False  # gloo sets only this, and never the state.
    state: str = ""
    duration_ms: float | None = None

    @property
    def group(self) -> str:
        # A group may have both gloo and NCCL behind it, and each keeps its own count.
        backend = self.profiling_name.partition(":")[0]
        return f"{backend}:{self.process_group[0]}"[:_LONGEST_NAME]

    @property
    def is_finished(self) -> bool:
        return self.retired or self.state == "completed"

    def age(self, now: float) -> float:
        return now - self.time_created_ns / 1e9

    def as_collective(self, now: float) -> Collective:
        name = clip(self.profiling_name.partition(":")[2], _LONGEST_NAME)
        return Collective(self.group, self.collective_seq_id, name, self.age(now))


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []


def read_record(data: bytes, now: float, most_arrivals: int = 0) -> Record | None:
    """`data` is what our hook wrote. `None` if the process has had no part in any group."""
    heading, *dumps = data.split(b"\n")
    rank, *groups = heading.decode(errors="replace").split() or [""]
    try:
        recorders = [msgspec.json.decode(dump, type=_Dump) for dump in dumps]
    except (ValueError, RecursionError):  # Another version of PyTorch may write something else.
        return None
    entries = [entry for recorder in recorders for entry in recorder.entries]
    if not entries and not groups:
        return None
    entries.sort(key=lambda entry: entry.time_created_ns)
    collectives = [entry for entry in entries if not entry.is_p2p]
    latest = {entry.group: entry for entry in collectives}
    unfinished = {entry.group: entry for entry in reversed(collectives) if not entry.is_finished}
    if len(latest) > _MOST_GROUPS:
        return None
    # The stages of a pipeline are meant to arrive at different times.
    has_arrivals = most_arrivals and len(collectives) == len(entries)
    return Record(
        rank=int(rank) if rank.isdecimal() else None,
        groups=frozenset(name[:_LONGEST_NAME] for name in groups[:_MOST_GROUPS]),
        entered={group: entry.collective_seq_id for group, entry in latest.items()},
        unfinished=tuple(entry.as_collective(now) for entry in unfinished.values()),
        last=collectives[-1].as_collective(now) if collectives else None,
        is_waiting=not all(entry.is_finished for entry in entries),
        arrivals=_arrivals(collectives[-most_arrivals:], now) if has_arrivals else {},
    )


def _arrivals(entries: list[_Entry], now: float) -> dict[str, Arrivals]:
    by_group: defaultdict[str, Arrivals] = defaultdict(lambda: Arrivals([], [], []))
    for entry in entries:
        arrivals = by_group[entry.group]
        if entry.is_finished and arrivals.numbers[-1:] != [entry.collective_seq_id]:
            arrivals.numbers.append(entry.collective_seq_id)
            arrivals.ages.append(round(entry.age(now) * 1000))
            if entry.duration_ms is not None:
                arrivals.durations.append(round(entry.duration_ms))
    return dict(by_group)


Member = tuple[ChildFacts, Record]


def members_of_groups(children: Sequence[ChildFacts]) -> dict[str, list[Member]]:
    """Of the groups in which anybody has entered a collective."""
    everybody = [(child, record) for child in children for record in child.records]
    ranks = Counter(record.rank for _, record in everybody if record.rank is not None)
    if any(count > 1 for count in ranks.values()):
        return {}  # The job has several worlds, whose groups have the same names.
    by_name = defaultdict(set)
    for _, record in everybody:
        for group in record.entered:
            by_name[group.partition(":")[2]].add(group)
    members = defaultdict(list)
    for child, record in everybody:
        groups = set(record.entered).union(*(by_name[name] for name in record.groups))
        for group in groups:
            members[group].append((child, record))
    return members


def _waits_of(child: ChildFacts, record: Record) -> Sequence[Collective]:
    """gloo counts a collective that has failed as finished."""
    if child.is_a_victim and record.last and not record.unfinished:
        return [record.last]
    return record.unfinished if child.is_a_victim or child.state == State.running else ()


def find_awaited(children: Sequence[ChildFacts]) -> Iterator[tuple[ChildFacts, str]]:
    """Those that keep others waiting, and wait for nobody themselves. Each has the reason."""
    for group, members in members_of_groups(children).items():
        waits = [
            (child, wait)
            for child, record in members
            for wait in _waits_of(child, record)
            if wait.group == group
        ]
        if not waits:
            continue
        furthest = max((wait for _, wait in waits), key=lambda wait: (wait.number, wait.age))
        which = f"{furthest.name} number {furthest.number} of group {group}"
        behind = [each for each in members if each[1].entered.get(group, 0) < furthest.number]
        for child, record in behind:
            if not (record.is_waiting or child.is_a_victim):
                yield child, f"has not entered {which}, which others did {furthest.age:.0f} s ago"
        if not behind:
            yield from _find_mismatched(waits)


def _find_mismatched(
    waits: list[tuple[ChildFacts, Collective]],
) -> Iterator[tuple[ChildFacts, str]]:
    """A RANK that has skipped a collective is in another kind than the rest, at the same count."""
    calls = Counter((wait.number, wait.name) for _, wait in waits)
    (number, usual), count = calls.most_common(1)[0]
    if count <= len(waits) / 2:
        # With no majority, the odd one is the one that has an error, as in `finally: barrier()`.
        healthy = {(wait.number, wait.name) for child, wait in waits if not child.has_own_error}
        if len(healthy) != 1:
            return
        [(number, usual)] = healthy
    for child, wait in waits:
        if wait.number == number and wait.name != usual:
            which = f"number {number} of group {wait.group}"
            yield child, f"entered {wait.name} as {which}, where others entered {usual}"


def is_ahead_of(child: ChildFacts, others: Sequence[ChildFacts]) -> bool:
    """Whether the last collective that it entered is one that some of `others` never did."""
    lasts = [record.last for record in child.records if record.last]
    return any(
        record.entered.get(last.group, last.number) < last.number
        for last in lasts
        for other in others
        for record in other.records
    )
