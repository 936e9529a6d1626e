"""Slurm's host lists, such as `node[001,007-015],rack[0-63]_blade[0-41]`."""

import re

# Possessive, so that a list that does not match costs one pass and no backtracking.
_RANGE = r"[0-9]++(?:-[0-9]++)?+"
_ENTRY = rf"(?:[^\[\],\s]++|\[{_RANGE}(?:,{_RANGE})*+\])++"
_HOSTLIST = re.compile(rf"({_ENTRY})(?:[,\s]++{_ENTRY})*+")
_BRACKETS = re.compile(r"\[([0-9]++)[^\]]*+\]")
_RANGES = re.compile(r"\[([^\]]*+)\]")


def first_host(hostlist: str) -> str:
    """Return the first host without expanding the list, which may stand for billions."""
    match = _HOSTLIST.fullmatch(hostlist.strip())
    if not match:
        raise ValueError("expected a Slurm host list, such as node[001,007-015],host2")
    return _BRACKETS.sub(r"\1", match[1])


def has_host(hostlist: str, host: str) -> bool:
    """Whether `host` is in a well-formed list, again without expanding it."""
    return any(_entry_has(entry, host) for entry in re.findall(_ENTRY, hostlist))


def _entry_has(entry: str, host: str) -> bool:
    rests = {host}  # What may remain of the name, after the pieces that have matched so far.
    for place, piece in enumerate(_RANGES.split(entry)):
        if place % 2 == 0:
            rests = {rest.removeprefix(piece) for rest in rests if rest.startswith(piece)}
        else:
            cuts = [(rest[:end], rest[end:]) for rest in rests for end in range(1, len(rest) + 1)]
            rests = {rest for number, rest in cuts if _ranges_have(piece, number)}
    return "" in rests


def _ranges_have(ranges: str, number: str) -> bool:
    if not (number.isascii() and number.isdecimal()):
        return False
    for each in ranges.split(","):
        low, _, high = each.partition("-")
        # The first number of a range gives the width that all of them are padded to.
        if int(low) <= int(number) <= int(high or low) and f"{int(number):0{len(low)}}" == number:
            return True
    return False
