"""Slurm's host lists, such as `node[001,007-015],rack[0-63]_blade[0-41]`."""

import re

# Possessive, so that a list that does not match costs one pass and no backtracking.
_RANGE = r"[0-9]++(?:-[0-9]++)?+"
_ENTRY = rf"(?:[^\[\],\s]++|\[{_RANGE}(?:,{_RANGE})*+\])++"
_HOSTLIST = re.compile(rf"({_ENTRY})(?:[,\s]++{_ENTRY})*+")
_BRACKETS = re.compile(r"\[([0-9]++)[^\]]*+\]")


def first_host(hostlist: str) -> str:
    """Return the first host without expanding the list, which may stand for billions."""
    match = _HOSTLIST.fullmatch(hostlist.strip())
    if not match:
        raise ValueError("expected a Slurm host list, such as node[001,007-015],host2")
    return _BRACKETS.sub(r"\1", match[1])
