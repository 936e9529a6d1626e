"""Finding Python's tracebacks among a child's lines, and the one that tells why it failed."""

import itertools
import re
from dataclasses import dataclass
from enum import Enum, auto

from .facts import Frame, Frames

# What torch and vLLM put before each line, and the margin of an exception group.
_PREFIX = re.compile(
    r"(\[rank\d+\]: ?)?(\(\w+ pid=\d+\) )?(ERROR \d\d-\d\d [\d:]+ \[[\w./]+:\d+\] ?)?( +\|( |$))?"
)
_HEADING = "Traceback (most recent call last):"
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}), in (.*)')
# Python prints these before the traceback of something that does not end the process.
_ASIDE = re.compile(
    r"Exception (ignored|in thread) |Process \S+:$|Task exception was never|future:"
)
# Code that handles one of these is usually on an ordinary path, or is about to say more.
_SAYS_LITTLE = re.compile(r"(StopIteration|_?queue\.Empty|EOFError|Connection\w+Error)\b")
_POINTS_UP = re.compile(r"(?i)see (the )?root cause above|see stack trace for root cause")


class _Link(Enum):
    """How a traceback is related to the one before it."""

    none = auto()
    aside = auto()
    explains = auto()  # It was raised `from` that one, or is the first member of that group.
    follows = auto()  # It was raised while that one was being handled.


@dataclass(frozen=True)
class Traceback:
    link: _Link
    start: int  # The index of its heading,
    end: int  # and that of the line with its exception.
    exception: str
    frames: Frames


def strip_prefix(line: str) -> str:
    found = _PREFIX.match(line)
    assert found is not None  # Every part is optional.
    return line[found.end() :]


def find_last_chain(lines: list[str]) -> list[Traceback]:
    """The one that ended the process. A script may log any number of errors that it has handled."""
    chains: list[list[Traceback]] = []
    for traceback in _parse([strip_prefix(line) for line in lines]):
        if not chains or traceback.link in (_Link.none, _Link.aside):
            chains.append([])
        chains[-1].append(traceback)
    fatal = [chain for chain in chains if chain[0].link != _Link.aside]
    if len(fatal) > 1 and _POINTS_UP.search(fatal[-1][-1].exception):
        fatal.pop()
    return (fatal or chains or [[]])[-1]


def first_cause(chain: list[Traceback]) -> Traceback:
    """The error that started it. One raised `from` another says the same in better words."""
    for traceback, following in itertools.pairwise(chain):
        if following.link == _Link.follows and not _SAYS_LITTLE.match(traceback.exception):
            return traceback
    return chain[-1]


def _parse(lines: list[str]) -> list[Traceback]:
    found: list[Traceback] = []
    start, link, before = None, _Link.none, ""
    frames: list[Frame] = []
    for index, line in enumerate(lines):
        if line.endswith(_HEADING):  # A progress bar may have left the line unfinished.
            start, link, frames = index, _link(before), []
        elif start is not None and (frame := _FRAME.fullmatch(line)):
            frames.append(Frame(frame[1], int(frame[2]), frame[3]))
        elif start is not None and re.match(r"[\w.<>]+(:|$)", line):
            found.append(Traceback(link, start, index, line, tuple(reversed(frames))))
            start = None
        before = line or before
    return found


def _link(before: str) -> _Link:
    if before.startswith("The above exception was the direct cause") or "+-+---" in before:
        return _Link.explains
    if before.startswith("During handling of the above") or before.lstrip().startswith("+---"):
        return _Link.follows
    return _Link.aside if _ASIDE.match(before) else _Link.none
