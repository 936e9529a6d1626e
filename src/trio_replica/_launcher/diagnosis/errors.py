"""Finding the error that started a child's failure."""

import re
from pathlib import Path

import msgspec

from trio_replica._util.text import clip

from ..output.tail import Tail
from .facts import Blame, Quote

_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_PEER = re.compile(r"(?i)connection (closed|reset) by peer|DistNetworkError|RankLost")
_TIMEOUT = re.compile(r"Timed out waiting|collective operation timeout|DistStoreError")


def find_error(tail: Tail) -> Quote | None:
    return _quote(tail.last_lines())


def read_record(path: Path) -> Quote | None:
    try:
        text = msgspec.json.decode(path.read_bytes())["message"]["extraInfo"]["py_callstack"]
    except (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError):
        return None
    return _quote(str(text).splitlines())


def _quote(lines: list[str]) -> Quote | None:
    lines = [clip(_PREFIX.sub("", line), 300) for line in lines]
    for index, line in enumerate(lines):
        if index and lines[index - 1].startswith("  ") and re.match(r"[\w.]+(: |$)", line):
            blame = Blame.peer if _PEER.search(line) else Blame.itself
            blame = Blame.timeout if _TIMEOUT.search(line) else blame
            return Quote(line, tuple(lines[: index + 1][-12:]), blame)
    return None
