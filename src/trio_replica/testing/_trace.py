"""What happened in a simulation. Recording is cheap; text is made only when it is asked for."""

import dataclasses
import enum
import re
from collections import deque
from collections.abc import Iterable, Iterator

import trio

from .._events import Event
from .._util.text import printable

_MOST_RECORDS = 1_000_000
_LONGEST_SEND = 4096
_LONGEST_LINE = 160
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03")
_MERMAID_SYNTAX = re.compile(r"""[^\w .,:=/'"(){}\[\]+*?!@-]""")


@dataclasses.dataclass(frozen=True, slots=True)
class TraceEntry:
    """One thing that happened on `host`, or went from `host` to `peer`."""

    time: float
    """Virtual seconds since the simulation opened."""
    kind: str
    host: str | None
    peer: str | None
    text: str
    """Already escaped for a terminal."""

    def __str__(self) -> str:
        where = f"{self.host} -> {self.peer}" if self.peer else self.host or ""
        return f"{self.time:11.6f}  {where:<14}  {_summary(self)}"


class Trace(tuple[TraceEntry, ...]):
    """Entries in order. `print()` it for one line each."""

    __slots__ = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self))


class Recorder:
    def __init__(self) -> None:
        self._now = trio.lowlevel.current_clock().current_time
        self._start = self._now()
        self._records: deque[tuple[float, str, str | None, str | None, object]]
        self._records = deque(maxlen=_MOST_RECORDS)

    def add(self, kind: str, host: str | None, peer: str | None, what: object = "") -> None:
        self._records.append((self._now(), kind, host, peer, what))

    def sent(self, host: str, peer: str, data: bytes) -> None:
        what = data[:_LONGEST_SEND], len(data)
        self._records.append((self._now(), "send", host, peer, what))

    def trace(self) -> Trace:
        return Trace(
            TraceEntry(round(time - self._start, 9), kind, host, peer, printable(text))
            for time, kind, host, peer, what in self._records
            for text in _texts(what)
        )


def _texts(what: object) -> list[str]:
    match what:
        case (bytes(head), int(size)):
            if _TLS_RECORD.match(head):
                return [f"({size} bytes of TLS)"]
            lines = head.decode(errors="backslashreplace").removesuffix("\n").split("\n")
            if size > len(head):
                lines[-1] += f"... ({size} bytes in all)"
            return lines
        case Event():
            return [_describe(what)]
        case _:
            return [str(what)]


def _describe(value: object) -> str:
    """Like `repr`, without its noise round enums."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        fields = ", ".join(f"{name}={_describe(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({fields})"
    return str(value) if isinstance(value, enum.Enum) else repr(value)


def _summary(entry: TraceEntry) -> str:
    return entry.text if entry.kind in ("send", "event") else f"{entry.kind} {entry.text}".strip()


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."


def _fold(trace: Iterable[TraceEntry]) -> Iterator[TraceEntry]:
    """Count repeats instead of showing them, so that heartbeats do not bury the story."""
    seen: set[object] = set()
    repeats: list[TraceEntry] = []

    def counted() -> Iterator[TraceEntry]:
        if len(repeats) > 3:
            yield TraceEntry(repeats[-1].time, "...", None, None, f"{len(repeats)} repeats")
        else:
            yield from repeats
        repeats.clear()

    for entry in trace:
        key = entry.kind, entry.host, entry.peer, entry.text
        if key in seen:
            repeats.append(entry)
            continue
        yield from counted()
        if entry.kind not in ("send", "refuse") and not entry.text.startswith("Waiting("):
            seen.clear()
        seen.add(key)
        yield entry
    yield from counted()


def tail(trace: Trace, lines: int) -> str:
    return "\n".join(_shorten(str(entry)) for entry in deque(_fold(trace), maxlen=lines))


def mermaid(trace: Trace, hosts: Iterable[str]) -> str:
    ids = {host: f"h{index}" for index, host in enumerate(hosts)}
    everyone = "h0" if len(ids) == 1 else f"h0,h{len(ids) - 1}"
    lines = [f"participant {id} as {_escape(host)}" for host, id in ids.items()]
    for entry in _fold(trace):
        label = _escape(_shorten(f"{entry.time:.3f} s {_summary(entry)}"))
        if entry.host and entry.peer:
            arrow = {"send": "->>", "connect": "-->>"}.get(entry.kind, "--x")
            lines.append(f"{ids[entry.host]}{arrow}{ids[entry.peer]}: {label}")
        else:
            lines.append(f"Note over {ids[entry.host] if entry.host else everyone}: {label}")
    return "sequenceDiagram\n" + "".join(f"    {line}\n" for line in lines)


def _escape(text: str) -> str:
    return _MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0])};", text)
