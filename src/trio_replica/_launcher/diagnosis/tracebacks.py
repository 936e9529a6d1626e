"""Finding Python's tracebacks among a child's lines, and the one that tells why it failed."""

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


def find_first_cause(lines: list[str]) -> list[Traceback]:
    """The error that started the failure, after any that it was raised `from`.

    A script may log any number of errors that it has handled, so only the last chain counts.
    """
    chains: list[list[Traceback]] = []
    for traceback in _parse([strip_prefix(line) for line in lines]):
        if not chains or traceback.link in (_Link.none, _Link.aside):
            chains.append([])
        chains[-1].append(traceback)
    fatal = [chain for chain in chains if chain[0].link != _Link.aside]
    if len(fatal) > 1 and _POINTS_UP.search(fatal[-1][-1].exception):
        fatal.pop()
    chain = (fatal or chains or [[]])[-1]
    later = (index for index, each in enumerate(chain) if index and each.link == _Link.follows)
    return chain[: next(later, len(chain))]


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
