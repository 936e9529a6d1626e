"""Comparing the RANKs' stacks: who is at the same place, and who stands out."""

from collections.abc import Iterable, Mapping

import msgspec

from trio_replica import printable
from trio_replica.launching import to_ranges
from trio_replica_commands.plumbing import clip

from ..diagnosis.facts import Stack, StackGroup, Stacks
from .dumps import shorten
from .places import describe_place, is_in_a_collective

STOPPED = "stopped by a signal"

_MAX_BYTES = 24_000
_MAX_GROUPS = 16
_FRAMES_BYTES = 4000
_PLACE_CHARACTERS = 160
_SHOWN_RANGES = 16


def _by_place(stacks: Mapping[int, Stack]) -> dict[str, list[int]]:
    """The commonest place comes first."""
    places: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        if stack.problem and not stack.frames:
            place = clip(printable(stack.problem), _PLACE_CHARACTERS)
        else:
            place = describe_place(stack.frames)
        places.setdefault(place, []).append(rank)
    return dict(sorted(places.items(), key=lambda item: -len(item[1])))


def odd_ranks(stacks: Mapping[int, Stack]) -> list[int]:
    """The suspects, likeliest first."""
    return _odd_ranks(stacks, _by_place(stacks))


def _odd_ranks(stacks: Mapping[int, Stack], places: dict[str, list[int]]) -> list[int]:
    if len(places) < 2:
        return []
    groups = list(places.values())
    waiting = {rank for rank, stack in stacks.items() if is_in_a_collective(stack.frames)}
    odd = set(places.get(STOPPED, ()))
    if waiting:
        odd |= stacks.keys() - waiting
    # A RANK whose stack is unknown may well be waiting too, so it does not clear the others.
    if not any(stacks[rank].frames or stacks[rank].problem == STOPPED for rank in odd):
        usual = groups[0]
        if stacks[usual[0]].frames and len(usual) * 3 >= len(stacks) * 2:
            odd |= stacks.keys() - usual
    company = {rank: len(ranks) for ranks in groups for rank in ranks}

    def order(rank: int) -> tuple[bool, bool, int, int]:
        return stacks[rank].problem != STOPPED, not stacks[rank].frames, company[rank], rank

    return sorted(odd, key=order)


def group_ranks(stacks: Mapping[int, Stack]) -> tuple[StackGroup, ...]:
    """The largest group comes first. Where there are too many, the last one holds the rest."""
    places = _by_place(stacks)
    rest: list[int] = []
    others = 0
    if len(places) > _MAX_GROUPS:
        # The commonest place and the suspects' places are the ones worth naming.
        place_of = {rank: place for place, ranks in places.items() for rank in ranks}
        suspects = [place_of[rank] for rank in _odd_ranks(stacks, places)]
        by_worth = list(dict.fromkeys([next(iter(places)), *suspects, *places]))
        for place in by_worth[_MAX_GROUPS - 1 :]:
            rest += places.pop(place)
            others += 1
    groups = [StackGroup(tuple(to_ranges(ranks)), place) for place, ranks in places.items()]
    if rest:
        groups.append(StackGroup(tuple(to_ranges(rest)), f"{others} other places"))

    # Only thousands of RANKs that alternate between places have too many ranges.
    while (room := _MAX_BYTES - len(msgspec.json.encode(groups))) < 0:
        index, group = max(enumerate(groups), key=lambda item: len(item[1].ranks))
        groups[index] = StackGroup(group.ranks[: len(group.ranks) // 2], group.place)

    for index, group in enumerate(groups[: len(places)]):
        frames = stacks[group.ranks[0][0]].frames
        frames = shorten(frames, min(room // len(places), _FRAMES_BYTES))
        groups[index] = StackGroup(group.ranks, group.place, frames)
    return tuple(groups)


def describe_in_full(stacks: Stacks) -> str:
    """The suspects, and then each group with the frames of its first RANK."""
    lines = describe_suspects(stacks)
    for heading, group in zip(describe_groups(stacks.groups), stacks.groups, strict=True):
        lines.append(heading)
        lines += [f"    {each.file}:{each.line} in {each.function}" for each in group.frames]
    return "\n".join(map(printable, lines))


def describe_suspects(stacks: Stacks) -> list[str]:
    return [
        printable(f"suspect: RANK {each.rank} (node {each.node} on {each.host}) {each.reason}")
        for each in stacks.suspects
    ]


def describe_groups(groups: Iterable[StackGroup]) -> list[str]:
    """A line for each, as in "RANKs 0-6: all_reduce, from train.py:88"."""
    return [
        f"{_name_ranks(group.ranks)}: {clip(printable(group.place), _PLACE_CHARACTERS)}"
        for group in groups
    ]


def _name_ranks(ranges: tuple[tuple[int, int], ...]) -> str:
    # The ranges may be a peer's, so they are counted and never expanded.
    counts = [last - first + 1 for first, last in ranges]
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:_SHOWN_RANGES])
    if unshown := sum(counts[_SHOWN_RANGES:]):
        text += f" and {unshown} more"
    return f"RANK {text}" if sum(counts) == 1 else f"RANKs {text}"
