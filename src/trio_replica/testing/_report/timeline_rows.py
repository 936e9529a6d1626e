"""Fold a trace of any length into a few hundred rows that tell the same story.

Four things make it short. What several hosts do at the same moment shares a row. What repeats is
shown a few times and then counted. Heartbeats are only counted. If that is not enough, the
beginning, the first cause and the end are kept, and the rows between them are left out.
"""

import dataclasses
import re
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence

from ..._events import Arrived, Assembled, Joined, Listening, Waiting
from ..._util.text import printable
from .._trace import WIRE_KINDS, ChildNews, Links, Record, texts
from .cause import is_fault, is_symptom
from .spans import Span
from .words import sentence

_SAME_MOMENT_SECONDS = 0.05
_QUIET_SECONDS = 1.0
_SAMPLES = 3  # from each end of what a row has folded
_MOST_ROWS = 700
_MOST_SHAPES = 60  # between two landmarks
_LAST_RECORDS = 30  # These matter most, so they start afresh, whatever has repeated before.

_TYPE = re.compile(r'\{"type":"(\w{1,32})"')
_SUBJECT = re.compile(r'"(?:op|channel|kind)":"([^"\\]{1,40})"')
_PROCESS = re.compile(r"\(pid \d+\) ?|:? ?rank \w+, pid \d+|(?<=^seated) as rank \d+")
_NUMBER = re.compile(r"\d+")
_HEARTBEATS = ("beat", "ping", "pong")
_HANDSHAKE = ("hello", "challenge", "proof", "join", "seated", "standby")


@dataclasses.dataclass(slots=True)
class Row:
    style: str
    time: float
    text: str = ""
    label: str = ""
    until: float = 0
    count: int = 0
    hosts: dict[str, None] = dataclasses.field(default_factory=dict)
    arrows: dict[tuple[str, str], None] = dataclasses.field(default_factory=dict)
    first: list[tuple[Record, str]] = dataclasses.field(default_factory=list)
    last: deque[tuple[Record, str]] = dataclasses.field(
        default_factory=lambda: deque(maxlen=_SAMPLES)
    )
    is_cause: bool = False
    position: int = 0

    def take(self, record: Record, text: str) -> None:
        self.count += 1
        self.until = record.time
        (self.first if len(self.first) < _SAMPLES else self.last).append((record, text))
        if record.host and record.peer:
            if self.label != "handshake" or not self._answers(record.host, record.peer):
                self.arrows[record.host, record.peer] = None
        elif record.host:
            self.hosts[record.host] = None

    def _answers(self, host: str, peer: str) -> bool:
        return (peer, host) in self.arrows


def fold_rows(
    records: Sequence[Record], spans: Sequence[Span], cause: Record | None, end: float
) -> tuple[list[Row], dict[int, Row]]:
    """The rows, and the row of each landmark, by its number."""
    for repeats in 30, 2:
        folder = _Folder(spans, cause, repeats)
        for index, record in enumerate(records):
            if index == len(records) - _LAST_RECORDS:
                folder.start_afresh()
            folder.add(record)
        folder.pass_time(end)
        if len(folder.rows) <= _MOST_ROWS:
            break
    return _abridge(folder.rows), folder.row_of


class _Folder:
    def __init__(self, spans: Sequence[Span], cause: Record | None, repeats: int) -> None:
        self.rows: list[Row] = []
        self.row_of: dict[int, Row] = {}
        self._cause = cause
        self._most_repeats = repeats
        self._latest: dict[Hashable, Row] = {}  # by shape
        self._repeats: Counter[Hashable] = Counter()
        self._last_of_host: dict[str | None, int] = {}
        self._heartbeats = 0
        self._time = 0.0
        self._barriers: Counter[object] = Counter()  # the cut paths, and the hosts that are off
        self._changes: dict[int, Counter[object]] = {}
        for span in spans:
            if barriers := _barriers(span):
                self._changes.setdefault(span.start.number, Counter()).update(barriers)
                if span.end:
                    self._changes.setdefault(span.end.number, Counter()).subtract(barriers)

    def add(self, record: Record) -> None:
        if record.kind in WIRE_KINDS:
            for text in texts(record.what):
                self._add_message(record, text)
        elif isinstance(record.what, Arrived | Joined | Listening):
            pass  # The handshake's arrows show it.
        elif record.kind in ("log", "print", "note") or isinstance(record.what, Waiting):
            self._add_line(record)
        else:
            self._barriers.update(self._changes.get(record.number, ()))
            self._add_landmark(record)

    def start_afresh(self) -> None:
        self._repeats.clear()

    def pass_time(self, now: float) -> None:
        if now - self._time >= _QUIET_SECONDS:
            beats = f"{self._heartbeats:,} heartbeat{'s' * (self._heartbeats > 1)}"
            text = duration(now - self._time) + (f" · {beats}" if self._heartbeats else "")
            self.rows.append(Row("quiet", self._time, text, position=len(self.rows)))
        self._time, self._heartbeats = now, 0

    def _add_message(self, record: Record, text: str) -> None:
        label = _label(record.kind, text)
        if label in _HEARTBEATS:
            self._heartbeats += 1
            return
        held = self._barriers[record.host, record.peer] or self._barriers[record.peer]
        style = "held" if held else "message" if record.kind == "send" else "link"
        if label == "handshake":
            style = "link"
        row = self._fold((style, label), record, 3, ordered=False)
        if row.count == 0:
            row.style, row.label = style, row.label or label
            row.text = "" if label == "handshake" else printable(text[:200])
        row.take(record, text or record.kind)

    def _add_line(self, record: Record) -> None:
        text = sentence(record, 1000)
        style = "step" if record.kind == "event" else record.kind
        shape = style, _NUMBER.sub("0", text)
        row = self._fold(shape, record, self._most_repeats, ordered=True, text=text)
        if row.count == 0:
            row.style, row.text = style, text
        row.take(record, text)

    def _fold(
        self, shape: Hashable, record: Record, most: int, *, ordered: bool, text: str = ""
    ) -> Row:
        """The row for something that may come in floods."""
        overflows = shape not in self._repeats and len(self._repeats) >= _MOST_SHAPES
        if overflows:
            shape, most = ("other", ordered), 1
        row = self._latest.get(shape)
        if row and self._repeats[shape] >= most:
            return row
        if row and ordered and row.text == text and self._may_share(row, record):
            self._last_of_host[record.host] = row.position
            return row
        if row and not ordered and record.time - row.time <= _SAME_MOMENT_SECONDS:
            return row
        self._repeats[shape] += 1
        row = self._new_row(shape, record, ordered=ordered)
        if overflows:
            row.label = "and others"
        return row

    def _add_landmark(self, record: Record) -> None:
        text, style = sentence(record), _style(record)
        common = " ".join(_PROCESS.sub("", text).split())
        row = self._latest.get((style, common))
        is_cause = self._cause is not None and record.number == self._cause.number
        if row and not is_cause and self._may_share(row, record):
            row.text = common
            self._last_of_host[record.host] = row.position
        else:
            self.start_afresh()
            if is_cause or style == "fault":  # Nothing that follows may be drawn above it.
                self._latest.clear()
            row = self._new_row((style, common), record, ordered=True)
            row.style, row.text, row.is_cause = style, text, is_cause
        row.take(record, text)
        self.row_of[record.number] = row

    def _may_share(self, row: Row, record: Record) -> bool:
        return (
            record.host is not None
            and record.time - row.time <= _SAME_MOMENT_SECONDS
            and self._last_of_host.get(record.host, -1) < row.position
        )

    def _new_row(self, shape: Hashable, record: Record, *, ordered: bool) -> Row:
        self.pass_time(record.time)
        row = self._latest[shape] = Row("", record.time, position=len(self.rows))
        self.rows.append(row)
        if ordered:
            self._last_of_host[record.host] = row.position
        return row


def _barriers(span: Span) -> list[object]:
    links = span.start.what
    if span.kind == "partition" and isinstance(links, Links):
        paths = [(one, other) for one in links.a for other in links.b]
        return [*paths, *(() if links.one_way else (path[::-1] for path in paths))]
    return list(span.hosts) if span.kind == "power off" else []


def _label(kind: str, text: str) -> str:
    if kind != "send":
        return "handshake" if kind == "connect" else kind
    if not (found := _TYPE.match(text)):
        return "data"
    if found[1] in _HANDSHAKE:
        return "handshake"
    subject = _SUBJECT.search(text)
    return printable(f"{found[1]} {subject[1]}") if subject else found[1]


def _style(record: Record) -> str:
    if is_fault(record):
        return "fault"
    if isinstance(record.what, ChildNews):
        return "child"
    if is_symptom(record):
        return "loss"
    return "block" if isinstance(record.what, Assembled) else "step"


def _abridge(rows: list[Row]) -> list[Row]:
    """Leave rows out if there are too many. Those get the position of the row that says so."""
    if len(rows) <= _MOST_ROWS:
        return rows
    cause = next((row.position for row in rows if row.is_cause), 0)
    kept: list[Row] = []
    for index, row in enumerate(rows):
        if index < 100 or cause - 50 <= index < cause + 200 or index >= len(rows) - 350:
            kept.append(row)
        else:
            if kept[-1].label != "left out":
                kept.append(Row("quiet", row.time, label="left out", position=len(kept)))
            gap = kept[-1]
            gap.count += 1
            gap.text = f"{duration(row.time - gap.time)} · {gap.count:,} rows left out"
        row.position = len(kept) - 1
    return kept


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), ("h", "min", "s"), strict=True)
    return " ".join(f"{number} {unit}" for number, unit in parts if number)


def samples(row: Row) -> Iterator[str]:
    """A line for each of the first and last things in the row."""
    for index, (record, text) in enumerate([*row.first, *row.last]):
        if index == _SAMPLES and row.count > 2 * _SAMPLES:
            yield f"... {row.count - 2 * _SAMPLES:,} more"
        where = f"{record.host} → {record.peer}" if record.peer else record.host or ""
        longest = 1000 if row.count == 1 else 200
        clipped = text if len(text) <= longest else f"{text[:longest]}..."
        yield printable(f"{record.time:.6f}  {where}  {clipped}")
