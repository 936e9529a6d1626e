"""The error that ended a child, and whether it reads like a victim's.

A Python process tells us its own exceptions, and `from_exceptions` words them. For other programs,
and for C++ that aborts, `from_text` looks at the end of standard error.

A victim's error says that a peer has gone, that a wait has timed out, or that collectives do not
match. It never makes a child the cause. A bare "connection reset" is unclear, since it may be from
a database, and so is a victim's error that was raised while another was being handled. Such a child
is the cause only if every other RANK was waiting for a peer.

Of a chain of exceptions we quote the first, or the one that was raised `from` it, and pass over
routine ones such as `StopIteration`. Of a group we quote the first member. In text we look for the
last traceback that is not from a thread, a helper process or an exit handler, and then for lines
that say "error", "fatal" and the like. Other last lines are quoted, but not taken for an error.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ..output.lines import TAIL_LINES, shown_lines
from .facts import Blame, Error, Evidence, Frame, Frames

# The words of gloo, NCCL, torch's store, JAX, and this library.
_PEER = re.compile(
    r"Connection closed by (remote )?peer|Connection was likely closed|remote process exited"
    r"|ncclRemoteError|NET/IB\S* ?: Got (completion|CQE)|NCCL communicator was aborted"
    r"|(pair\.cc|Dist\w+Error|TCPStore|NCCL|nccl|Gloo|socket(Progress|Start|Poll))"
    r"(?s:.*)(?i:connection (reset|closed|refused)|broken pipe|socket closed)"
    r"|op\.preamble\.length|collective mismatch|mismatch between collectives"
    r"|another task died|JAX distributed service detected fatal|Shutdown barrier"
    r"|\bRankLost\b|, pid \d+\) disconnected\b"
)
_TIMEOUT = re.compile(
    r"Timed out waiting \d+ms|timeout caused pair closure|collective operation time(out|d out)"
    r"|NCCL operation timed out|due to a collective timeout|failed to pass monitoredBarrier"
    r"|seconds waiting for clients|wait timeout after|Socket Timeout|client socket has timed out"
    r"|DEADLINE_EXCEEDED: (Barrier|Gloo|GetKeyValue)|, pid \d+\) went silent\b"
)
# These may be a victim's or not. A connection may be to a database, and vLLM's API servers leave
# when an engine dies on any node, this one included.
_UNCLEAR = re.compile(
    r"(?i:connection (closed|reset) by)|Process ApiServer_\d+ .* died with exit code (None|0)"
)
_AN_ERROR = re.compile(
    r"(?i:\b(error|fatal|panic|panicked|assertion)\b)|\w(Error|Exception)\b|what\(\):"
    rf"|{_PEER.pattern}|{_TIMEOUT.pattern}|(?i:connection (closed|reset) by)"
)
# Code that handles one of these is usually on an ordinary path, or is about to say more.
_SAYS_LITTLE = re.compile(
    r"(StopIteration|_?queue\.Empty|EOFError|Connection\w+Error|BrokenPipeError)\b"
)

_LINES_BEFORE = 11  # Of a traceback, the innermost frames.
_LINES_AFTER = 3  # An error's message may go on.
_MOST_FRAMES, _END_OF_A_MESSAGE = 7, 6  # With those, a quote has at most 20 lines.
_MESSAGE_LINES = 8  # NCCL gives the reason for an error on its fourth or fifth line.
_LAST_LINES = 3  # They are always shown, in case the error that we found is an old one.
_HEADING = "Traceback (most recent call last):"


class Raised(msgspec.Struct, frozen=True):
    """One exception of a chain."""

    text: str  # Its type and its whole message.
    frames: Frames = ()
    explains: bool = False  # It was raised `from` the one before, or is a member of that group.


def _first_cause(chain: Sequence[Raised]) -> int:
    """The error that started it. One raised `from` another says the same in better words."""
    for index, (raised, following) in enumerate(itertools.pairwise(chain)):
        if not following.explains and not _SAYS_LITTLE.match(raised.text):
            return index
    return len(chain) - 1


def _blame_for_chain(chain: Sequence[Raised]) -> Blame:
    count = _first_cause(chain) + 1
    blame = _blame("\n".join(raised.text for raised in chain[:count]))
    if blame == Blame.itself and any(_blame(each.text) != blame for each in chain[count:]):
        return Blame.unclear
    return blame


def _blame(text: str) -> Blame:
    if _TIMEOUT.search(text):
        return Blame.timeout
    if _PEER.search(text):
        return Blame.peer
    return Blame.unclear if _UNCLEAR.search(text) else Blame.itself


# What Python told us


def from_exceptions(chain: Sequence[Raised], stderr: list[str]) -> Error:
    """`chain` has the earliest first. If the child printed that error, we quote what it printed."""
    cause = chain[_first_cause(chain)]
    headline, *rest = shown_lines(cause.text) or [""]
    rest = [line for line in rest if not line.startswith("frame #")]  # PyTorch's C++ frames
    printed = from_text(stderr)
    if printed and printed.headline == headline and len(rest) <= _LINES_AFTER:
        lines = printed.lines
    else:
        frames = [
            f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            for frame in reversed(cause.frames[:_MOST_FRAMES])
        ]
        traceback = shown_lines("\n".join([_HEADING, *frames])) if frames else []
        # A data loader's message ends with the traceback of its worker.
        shown = [*range(_LINES_AFTER), *range(len(rest))[-_END_OF_A_MESSAGE:]]
        lines = (*traceback, headline, *_excerpt(rest, shown))
    return Error(headline, lines, _blame_for_chain(chain), cause.frames)


def with_a_helpers(error: Error | None, helpers: Sequence[Error]) -> Error | None:
    """A parent's "the worker did not come up" gives way to the worker's own error.

    `helpers` are the errors that ended its subprocesses before that, earliest first.
    """
    telling = [each for each in helpers if not _SAYS_LITTLE.match(each.headline)]
    if not telling or (error and error.blame.is_a_victims):
        return error
    cause = min(telling, key=lambda each: each.blame != Blame.itself)
    if error is None or error.headline in cause.lines:
        return cause
    after = f"[that was in a subprocess; then its parent raised] {error.headline}"
    return msgspec.structs.replace(cause, lines=(*cause.lines, after))


# PyTorch's `@record`

_RECORD_BYTES = 1024 * 1024


class _Extra(msgspec.Struct):
    py_callstack: str = ""


class _Recorded(msgspec.Struct):
    message: str
    extraInfo: _Extra = msgspec.field(default_factory=_Extra)


class _ErrorFile(msgspec.Struct):
    message: _Recorded | str


def from_error_file(path: Path) -> Error | None:
    """The error that torch's `@record` has written, if it has. This blocks."""
    try:
        with path.open("rb") as file:
            recorded = msgspec.json.decode(file.read(_RECORD_BYTES), type=_ErrorFile).message
    except (OSError, ValueError, RecursionError):  # The child may be in the middle of writing it.
        return None
    if isinstance(recorded, _Recorded):
        recorded = recorded.extraInfo.py_callstack or recorded.message
    error = from_text(shown_lines(recorded))
    return error and msgspec.structs.replace(error, evidence=Evidence.exception)


# Text

# What torch and vLLM put before each line, and the margin of an exception group.
_PREFIX = re.compile(
    r"(\[rank\d+\]: ?)?(\(\w+ pid=\d+\) )?(ERROR \d\d-\d\d [\d:]+ \[[\w./]+:\d+\] ?)?( +\|( |$))?"
)
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}), in (.*)')
# Python prints these before the traceback of something that does not end the process.
_ASIDE = re.compile(
    r"Exception (ignored|in thread) |Process \S+:$|Task exception was never|future:"
)
_POINTS_UP = re.compile(r"(?i)see (the )?root cause above|see stack trace for root cause")


class _Traceback(msgspec.Struct, frozen=True):
    before: str  # The line above it, which says how it is related to the last one.
    start: int  # The index of its heading,
    end: int  # and that of the line with its exception.
    frames: Frames

    @property
    def explains(self) -> bool:
        return self.before.startswith("The above exception was the") or "+-+---" in self.before

    @property
    def is_chained(self) -> bool:
        return self.explains or self.before.lstrip().startswith(("During handling of", "+---"))


def from_text(lines: list[str], *, was_killed: bool = False) -> Error | None:
    """`lines` are a child's last. A script may have logged any number of errors before the end.

    A traceback ends a Python process with an exit code. So if the process `was_killed` by a
    signal, as C++ code ends, any later error is the one, and a traceback far above is none.
    """
    bare = [_PREFIX.sub("", line, count=1) for line in lines]
    chain = _last_chain(bare)
    if not chain:
        return _last_burst(lines, bare, 0)
    after = chain[-1].end + 1 + _MESSAGE_LINES
    later = _last_burst(lines, bare, chain[-1].end + 1 if was_killed else after)
    if was_killed and (later or len(lines) > after + TAIL_LINES):
        return later

    starts = [*(each.start for each in chain[1:]), len(bare)]
    texts = [
        bare[each.end : stop][:_MESSAGE_LINES] for each, stop in zip(chain, starts, strict=True)
    ]
    raised = [
        Raised("\n".join(text), each.frames, each.explains)
        for each, text in zip(chain, texts, strict=True)
    ]
    cause, blame = chain[_first_cause(raised)], _blame_for_chain(raised)
    if later and blame == Blame.itself and later.blame != Blame.itself:
        blame = Blame.unclear
    shown = range(max(cause.start, cause.end - _LINES_BEFORE), cause.end + 1 + _LINES_AFTER)
    return Error(bare[cause.end], _excerpt(lines, shown), blame, cause.frames)


def _last_burst(lines: list[str], bare: list[str], start: int) -> Error | None:
    """One error often takes several lines that say "error", so go back to the first of those."""
    errors = [index for index in range(start, len(lines)) if _AN_ERROR.search(lines[index])]
    if not errors:
        return None
    first = last = errors.pop()
    while errors and first - errors[-1] <= TAIL_LINES:
        first = errors.pop()
    blame = _blame("\n".join(lines[first : first + _MESSAGE_LINES]))
    if blame == Blame.itself and any(_blame(line) != blame for line in lines[first : last + 1]):
        blame = Blame.unclear
    shown = [*range(first, first + 1 + _LINES_AFTER), *range(len(lines))[-TAIL_LINES:]]
    return Error(bare[first].strip(), _excerpt(lines, shown), blame)


def _last_chain(lines: list[str]) -> list[_Traceback]:
    chains: list[list[_Traceback]] = []
    for traceback in _find_tracebacks(lines):
        if not chains or not traceback.is_chained:
            chains.append([])
        chains[-1].append(traceback)
    fatal = [chain for chain in chains if not _ASIDE.match(chain[0].before)]
    if len(fatal) > 1 and _POINTS_UP.search(lines[fatal[-1][-1].end]):
        fatal.pop()
    return (fatal or chains or [[]])[-1]


def _find_tracebacks(lines: list[str]) -> list[_Traceback]:
    found: list[_Traceback] = []
    start, before, previous = None, "", ""
    frames: list[Frame] = []
    for index, line in enumerate(lines):
        if line.endswith(_HEADING):  # A progress bar may have left the line unfinished.
            start, before, frames = index, previous, []
        elif start is not None and (frame := _FRAME.fullmatch(line)):
            frames.append(Frame(frame[1], int(frame[2]), frame[3]))
        elif start is not None and re.match(r"[\w.<>]+(:|$)", line):
            found.append(_Traceback(before, start, index, tuple(reversed(frames))))
            start = None
        previous = line or previous
    return found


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
