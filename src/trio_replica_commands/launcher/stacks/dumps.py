"""Reading the text that `faulthandler` writes."""

import re

import msgspec

from trio_replica import printable

from ..diagnosis.facts import Frame, Frames
from .places import is_users

_HEADING = re.compile(r"(Thread 0x|Current thread 0x|Stack \(most recent call first\))")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")

_CRASH = "Fatal Python error: "
_OUR_HOOK = "/_trio_replica_hook/stacks.py"

_FILE_CHARACTERS = 160
_FUNCTION_CHARACTERS = 60


def parse_threads(dump: str) -> list[Frames]:
    """The frames of each thread, oldest thread first."""
    threads: list[list[Frame]] = []
    for line in dump.splitlines():
        if _HEADING.match(line):
            threads.append([])
        elif threads and (match := _FRAME.fullmatch(line)):
            file, number, function = match.groups()
            number = int(number) if number.isdigit() else 0
            threads[-1].append(Frame(_unescape(file), number, _unescape(function)))
            if file.endswith(_OUR_HOOK):
                threads[-1].clear()  # All that it has called is ours too.
    return [tuple(frames) for frames in reversed(threads) if frames]


def parse_crash(text: str) -> tuple[Frames, str]:
    """The frames of the last crash that `text` tells of, and the whole of that report."""
    _, found, report = text.rpartition(_CRASH)
    if not found:
        return (), ""
    _, current, rest = report.partition("Current thread 0x")
    # A thread that is not Python's, such as NCCL's watchdog, has no frames. The main one has.
    threads = parse_threads(current + rest)[-1:] or parse_threads(report)[:1]
    return threads[0] if threads else (), found + report


def _unescape(text: str) -> str:
    """`faulthandler` writes only ASCII."""
    return _ESCAPE.sub(lambda match: printable(chr(int(match[0][2:], 16))), text)


def shorten(frames: Frames, limit: int = 4000) -> Frames:
    """Fit `limit` bytes of JSON. The user's innermost line stays, however deep a library went."""
    users = next((index for index, frame in enumerate(frames) if is_users(frame)), 0)
    kept: dict[int, Frame] = {}
    for index in sorted(range(len(frames)), key=lambda index: index != users):
        file, line, function = msgspec.structs.astuple(frames[index])
        if len(file) > _FILE_CHARACTERS:
            file = "..." + file[-_FILE_CHARACTERS:]
        frame = Frame(file, line, function[:_FUNCTION_CHARACTERS])
        limit -= len(msgspec.json.encode(frame)) + 1
        if limit < 1:
            break
        kept[index] = frame
    return tuple(kept[index] for index in sorted(kept))
