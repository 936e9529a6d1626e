"""Finding the error that started a child's failure, and whether it reads like a victim's."""

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..output.lines import TAIL_LINES, shown_lines
from .facts import Blame, Quote
from .tracebacks import find_last_chain, first_cause, strip_prefix

# The words of gloo, NCCL, torch's store, and this library.
_PEER = (
    r"Connection closed by peer|Connection was likely closed|remote process exited|ncclRemoteError"
    r"|(pair\.cc|Dist\w+Error|TCPStore|NCCL).*(?i:connection (reset|closed)|broken pipe)"
    r"|NCCL communicator was aborted|op\.preamble\.length|collective mismatch"
    r"|mismatch between collectives|\bRankLost\b|, pid \d+\) (disconnected|went silent)\b"
)
_TIMEOUT = (
    r"Timed out waiting \d+ms|timeout caused pair closure|collective operation timeout"
    r"|failed to pass monitoredBarrier|seconds waiting for clients|wait timeout after"
    r"|Socket Timeout|client socket has timed out"
)
_SOME_CONNECTION = r"(?i:connection (closed|reset) by)"  # It may have been to a database.
_ANY_ERROR = r"(?i:\b(error|fatal|panic|panicked|assertion)\b)|\w(Error|Exception)\b|what\(\):"

_LINES_BEFORE = 11  # Of a traceback, the innermost frames.
_LINES_AFTER = 3  # An error's message may go on.
_LAST_LINES = 3  # They are always shown, in case the error that we found is an old one.
_RECORD_BYTES = 1024 * 1024


class _Extra(msgspec.Struct):
    py_callstack: str = ""


class _Recorded(msgspec.Struct):
    message: str
    extraInfo: _Extra = msgspec.field(default_factory=_Extra)


class _Record(msgspec.Struct):
    message: _Recorded | str


def find_error(lines: list[str]) -> Quote | None:
    """`lines` are a child's last, as a terminal would show them."""
    if chain := find_last_chain(lines):
        cause = first_cause(chain)
        said = [line for each in chain for line in lines[each.end : each.end + 2]]
        blame = _blame(lines[cause.end : cause.end + 2])
        if blame == Blame.itself and _blame(said) != Blame.itself:
            blame = Blame.unclear
        shown = range(max(cause.start, cause.end - _LINES_BEFORE), cause.end + 1 + _LINES_AFTER)
        lines_since = len(lines) - 1 - chain[-1].end
        return Quote(cause.exception, _excerpt(lines, shown), blame, cause.frames, lines_since)

    pattern = re.compile(f"{_ANY_ERROR}|{_PEER}|{_TIMEOUT}|{_SOME_CONNECTION}")
    errors = [index for index, line in enumerate(lines) if pattern.search(line)]
    if not errors:
        return None
    # One error often takes several such lines, so go back to the first of the last burst.
    first = errors.pop()
    while errors and first - errors[-1] <= TAIL_LINES:
        first = errors.pop()
    end = first + 1 + _LINES_AFTER
    excerpt = _excerpt(lines, [*range(first, end), *range(len(lines))[-TAIL_LINES:]])
    return Quote(strip_prefix(lines[first]).strip(), excerpt, _blame(lines[first:end]))


def read_record(path: Path) -> Quote | None:
    """The error that torch's `@record` has written, if it has. This blocks."""
    try:
        with path.open("rb") as file:
            recorded = msgspec.json.decode(file.read(_RECORD_BYTES), type=_Record).message
    except (OSError, ValueError, RecursionError):  # The child may be in the middle of writing it.
        return None
    if isinstance(recorded, str):
        return find_error(shown_lines(recorded))
    return find_error(shown_lines(recorded.extraInfo.py_callstack or recorded.message))


def _blame(lines: list[str]) -> Blame:
    text = "\n".join(lines)
    if re.search(_TIMEOUT, text):
        return Blame.timeout
    if re.search(_PEER, text):
        return Blame.peer
    return Blame.unclear if re.search(_SOME_CONNECTION, text) else Blame.itself


def _excerpt(lines: list[str], wanted: Iterable[int]) -> tuple[str, ...]:
    """The wanted lines and the last few, with a mark where some between them are left out."""
    indexes = range(len(lines))
    excerpt: list[str] = []
    previous = None
    for index in sorted({*filter(indexes.__contains__, wanted), *indexes[-_LAST_LINES:]}):
        if previous is not None and index > previous + 1:
            excerpt.append(f"[{index - previous - 1} more lines]")
        excerpt.append(lines[index])
        previous = index
    return tuple(excerpt)
