"""What happened in a simulation. Recording is cheap; text is made only when it is asked for."""

import dataclasses
import enum
import heapq
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import trio

from .._events import Event
from .._net.seam import simulated_network
from .._util.text import printable

_MOST_RECORDS = 1_000_000
_MOST_LANDMARKS = 200_000
_MOST_OUTPUT_LINES = 100_000
LONGEST_TEXT = 10_000
_LONGEST_OUTPUT_LINE = LONGEST_TEXT + 1  # One more, so that the timeline can tell that it was cut.
_LONGEST_SEND = 4096
WIRE_KINDS = frozenset({"send", "connect", "refuse", "close", "reset", "timeout"})
TLS_RECORD = re.compile(rb"[\x14-\x17]\x03")
_MERMAID_SYNTAX = re.compile(r"""[^\w .,:=/'"(){}\[\]+*?!@-]""")


@dataclasses.dataclass(frozen=True, slots=True)
class TraceEntry:
    """One thing that happened in a simulation. `str()` gives it as one line.

    Attributes:
        time: Virtual seconds since the simulation opened.
        kind: For a node, `start`, `seated`, `event`, `signal`, `freeze`, `thaw`, `blocked`,
            `sleep`, `crash`, `power off` or `exit`. For a child process, `child`. For a
            connection, `connect`, `refuse`, `send`, `close`, `reset` or `timeout`. For the
            network, `partition`, `slow`, `dns` or `heal`. For `Simulation.note`, `note`.
            `seated` is a new automatic rank, and `event` is what `on_event` would be given.
            `blocked` is a call that holds up the event loop, and `sleep` is one in a thread.
        host: The machine where it happened, or `None` if there is no one such machine.
        peer: The machine at the other end of the connection, if there is one.
        text: The details, such as the line that was sent, already escaped for a terminal.
    """

    time: float
    kind: str
    host: str | None
    peer: str | None
    text: str

    def __str__(self) -> str:
        where = f"{self.host} -> {self.peer}" if self.peer else self.host or ""
        return f"{self.time:11.6f}  {where:<14}  {_summary(self)}"


class Trace(tuple[TraceEntry, ...]):
    """A tuple of `TraceEntry`, in order, from `Simulation.trace`. `print()` it for one line each.

    It has the latest million records from the wire, with the first 4 KiB of each write (256 bytes
    on your own sockets), and the latest 200,000 others.
    """

    __slots__ = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self))


class Record(NamedTuple):
    """What a `TraceEntry` is made from."""

    number: int
    time: float
    kind: str
    host: str | None
    peer: str | None
    what: object
    actor: int | None
    """The pid of the process whose code did this, or `None` for the test and the network."""


@dataclasses.dataclass(frozen=True, slots=True)
class Links:
    """The links between two groups of hosts."""

    a: tuple[str, ...]
    b: tuple[str, ...]
    one_way: bool = False
    settings: tuple[str, ...] = ()

    def __str__(self) -> str:
        joint = "to" if self.one_way else "and"
        return ", ".join([" ".join([*self.a, joint, *self.b]), *self.settings])


@dataclasses.dataclass(frozen=True, slots=True)
class Naming:
    name: str
    host: str | None
    delay: float

    def __str__(self) -> str:
        answer = f"is {self.host}" if self.host else "gets no answer"
        return f"{self.name} {answer}" + (f", after {self.delay:g} s" if self.delay else "")


@dataclasses.dataclass(frozen=True, slots=True)
class News:
    """What happened to a process. It says which, since a machine may have several."""

    pid: int
    kind: str
    text: str


@dataclasses.dataclass(frozen=True, slots=True)
class NodeNews(News):
    shares_its_host: bool

    def __str__(self) -> str:
        if self.shares_its_host and not self.text.endswith(f"pid {self.pid}"):
            return f"{self.text} (pid {self.pid})".lstrip()
        return self.text


@dataclasses.dataclass(frozen=True, slots=True)
class ChildNews(News):
    name: str

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid}): {self.kind} {self.text}".rstrip()


# Plain tuples, since making a `Record` takes several times as long.
_Fields = tuple[int, float, str, str | None, str | None, object, int | None]


class Recorder:
    """Keeps three kinds of record apart, so that a flood of one cannot push out the others.

    They are what went over the wire, the nodes' output, and all the rest, called landmarks.
    Output is no part of the trace, since it depends on log levels and may show the real time.
    """

    def __init__(self) -> None:
        self._now = trio.lowlevel.current_clock().current_time
        self._start = self._now()
        self.next_number = itertools.count().__next__
        self._wire: deque[_Fields] = deque(maxlen=_MOST_RECORDS)
        self._landmarks: deque[_Fields] = deque(maxlen=_MOST_LANDMARKS)
        self._output: deque[_Fields] = deque(maxlen=_MOST_OUTPUT_LINES)
        self._unfinished: dict[int | None, _Fields] = {}  # printed lines, by process
        # The numbers of the records from the wire that a partition or a power cut held up.
        self.held: set[int] = set()

    def elapsed(self) -> float:
        return self._now() - self._start

    def add(self, kind: str, host: str | None, peer: str | None, what: object = "") -> None:
        records = self._wire if kind in WIRE_KINDS else self._landmarks
        records.append(self._fields(kind, host, peer, what))

    def sent(self, host: str, peer: str, data: bytes) -> None:
        what = data[:_LONGEST_SEND], len(data)
        now = self._now() - self._start
        self._wire.append((self.next_number(), now, "send", host, peer, what, None))

    def last_on_wire(self) -> int:
        """The number of the latest record from the wire."""
        return self._wire[-1][0]

    def said(self, kind: str, host: str, line: str) -> None:
        self._output.append(self._fields(kind, host, None, line[:_LONGEST_OUTPUT_LINE]))

    def printed(self, host: str, text: str) -> None:
        if begun := self._unfinished.pop(_actor(), None):
            text = f"{begun[5]}{text}"
        *lines, rest = text.split("\n")
        for line in filter(None, lines):
            self.said("print", host, line)
        if rest:
            fields = self._fields("print", host, None, rest[:_LONGEST_OUTPUT_LINE])
            self._unfinished[_actor()] = fields

    def is_full(self) -> bool:
        """Whether new records of some kind push out the oldest."""
        return any(len(kept) == kept.maxlen for kept in (self._wire, self._landmarks, self._output))

    def landmarks(self) -> list[Record]:
        return list(map(Record._make, self._landmarks))

    def latest(self, count: int) -> list[Record]:
        """The end of the trace."""
        newest_first = heapq.merge(reversed(self._wire), reversed(self._landmarks), reverse=True)
        return list(map(Record._make, itertools.islice(newest_first, count)))[::-1]

    def everything(self) -> list[Record]:
        """The trace and the output together."""
        every = [*self._wire, *self._landmarks, *self._output, *self._unfinished.values()]
        return list(map(Record._make, sorted(every)))

    def trace(self) -> Trace:
        return Trace(entries(sorted([*self._wire, *self._landmarks])))

    def _fields(self, kind: str, host: str | None, peer: str | None, what: object) -> _Fields:
        return self.next_number(), self.elapsed(), kind, host, peer, what, _actor()


def _actor() -> int | None:
    process = simulated_network.get()
    return None if process is None else process.pid


def entries(records: Iterable[_Fields]) -> Iterator[TraceEntry]:
    for _, time, kind, host, peer, what, _ in records:
        for text in texts(what):
            yield TraceEntry(round(time, 9), kind, host, peer, printable(text))


def texts(what: object) -> list[str]:
    match what:
        case (bytes(head), int(size)):
            if TLS_RECORD.match(head):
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


def shorten(text: str, longest: int = 160) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."


def fold(trace: Iterable[TraceEntry]) -> Iterator[TraceEntry]:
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


def mermaid(trace: Trace, hosts: Iterable[str]) -> str:
    ids = {host: f"h{index}" for index, host in enumerate(hosts)}
    everyone = "h0" if len(ids) == 1 else f"h0,h{len(ids) - 1}"
    lines = [f"participant {id} as {_escape(host)}" for host, id in ids.items()]
    for entry in fold(trace):
        label = _escape(shorten(f"{entry.time:.3f} s {_summary(entry)}"))
        if entry.host and entry.peer:
            arrow = {"send": "->>", "connect": "-->>"}.get(entry.kind, "--x")
            lines.append(f"{ids[entry.host]}{arrow}{ids[entry.peer]}: {label}")
        else:
            lines.append(f"Note over {ids[entry.host] if entry.host else everyone}: {label}")
    return "sequenceDiagram\n" + "".join(f"    {line}\n" for line in lines)


def _escape(text: str) -> str:
    return _MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0])};", text)
