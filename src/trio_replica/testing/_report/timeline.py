"""The timeline: one HTML page with no script, which loads nothing.

Time runs down the page, a row for each thing that happened, beside a lane for each host. Above
that, an overview shows the whole run to scale. The page is made in three steps:

1. `_fold` puts each record into a row. It loses no text: a row keeps every text that differs.
2. `_abridge` bounds the page. Only this step leaves anything out, and the page says what it was.
3. `_Page` draws the rows. All text goes through `_escape`.
"""

import bisect
import dataclasses
import html
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from importlib import resources

from ..._events import Arrived, Assembled, Joined, Listening, Waiting
from ..._util.text import describe_exception, printable, to_ranges
from .._trace import LONGEST_TEXT, WIRE_KINDS, ChildNews, Links, Record, shorten, texts
from .meaning import find_spans, headline, hosts_of, is_fault, is_symptom, sentence
from .story import Story


def write_timeline(
    story: Story, path: str | os.PathLike[str], error: BaseException | None = None
) -> None:
    """`error` is what failed the test, in case the simulation itself ended well."""
    failure = story.failure or (None if error is None else describe_exception(error))
    page = _Page(story, failure).draw()
    # Without `fspath`, `open` would take a number too.
    with open(os.fspath(path), "w", encoding="utf-8") as file:
        file.write(page)


# Folding

_SAME_MOMENT_SECONDS = 0.05
_REPEATS_SHOWN = 3
_LAST_RECORDS = 30  # These matter most, so they start afresh, whatever has repeated before.

_TYPE = re.compile(r'\{"type":"(\w{1,32})"')
_SUBJECT = re.compile(r'"(?:op|channel|kind)":"([^"\\]{1,40})"')
_PROCESS = re.compile(r" \(pid \d+\)|:? ?rank \w+, pid \d+|(?<=^seated) as rank \d+")
_HEARTBEATS = ("beat", "ping", "pong")
_HANDSHAKE = ("hello", "challenge", "proof", "join", "seated", "standby")


@dataclasses.dataclass(eq=False, slots=True)
class _Row:
    style: str
    label: str
    title: str
    """What its texts have in common. Messages have only their label in common."""
    time: float
    heartbeats: int
    """How many had been sent by then."""
    index: int
    records: dict[str, list[Record]] = dataclasses.field(default_factory=dict)
    """By their text."""
    shown: list[str] = dataclasses.field(default_factory=list)
    """The texts that the page has room for, the rarest first. If none, the row is left out."""


def _fold(
    records: Sequence[Record], held: Collection[int], cause: Record | None
) -> tuple[list[_Row], dict[int, _Row]]:
    """The rows, and the row of each record by its number.

    A record joins an earlier row in two cases. Either its host has repeated itself a few times
    since the last landmark, or the same thing has just happened elsewhere.
    """
    rows: list[_Row] = []
    row_of: dict[int, _Row] = {}
    latest: dict[Hashable, _Row] = {}  # by style, label and title
    repeats: dict[Hashable, list[_Row]] = {}
    last_of_host: dict[str | None, int] = {}
    heartbeats = 0

    def may_share(row: _Row, record: Record) -> bool:
        """A host's own doings stay in order. Messages need not, since they come in flurries."""
        if record == cause or record.host is None or record.time - row.time > _SAME_MOMENT_SECONDS:
            return False
        return record.peer is not None or last_of_host.get(record.host, -1) < row.index

    for position, record in enumerate(records):
        if position == len(records) - _LAST_RECORDS:
            repeats.clear()
        for style, label, title, text in _describe(record, held):
            if record.kind == "send" and label in _HEARTBEATS:
                heartbeats += 1
                continue
            earlier = repeats.setdefault((style, text, record.host, record.peer), [])
            row = latest.get((style, label, title))
            if len(earlier) >= _REPEATS_SHOWN and record != cause:
                row = earlier[-1]
            elif row is None or not may_share(row, record):
                if style == "fault" or record == cause:
                    latest.clear()  # Nothing that follows may be drawn above it.
                if not label and not isinstance(record.what, Waiting):
                    repeats.clear()  # It is a landmark.
                row = _Row(style, label, title, record.time, heartbeats, len(rows))
                rows.append(row)
                latest[style, label, title] = row
            if row not in earlier:
                earlier.append(row)
            if record.peer is None:
                last_of_host[record.host] = max(row.index, last_of_host.get(record.host, -1))
            row.records.setdefault(text, []).append(record)
            row_of[record.number] = row
    return rows, row_of


def _describe(record: Record, held: Collection[int]) -> Iterator[tuple[str, str, str, str]]:
    """A style, a label, a title and the whole text. One write may have several messages."""
    if record.kind in WIRE_KINDS:
        for text in texts(record.what):
            label = _label(record.kind, text)
            style = "message" if record.kind == "send" and label != "handshake" else "link"
            yield "held" if record.number in held else style, label, "", text or record.kind
    elif not isinstance(record.what, Arrived | Joined | Listening):  # The handshake shows these.
        text = sentence(record)
        if len(text) > LONGEST_TEXT:
            text = f"{text[:LONGEST_TEXT]}... (cut at {LONGEST_TEXT:,} characters)"
        if record.kind in ("log", "print", "note"):
            yield record.kind, record.kind, text, text
        elif isinstance(record.what, Links):  # The sentence may only count the larger side.
            yield "fault", "", text, f"{record.kind} {record.what}"
        else:
            yield _style(record), "", _PROCESS.sub("", text), text


def _label(kind: str, text: str) -> str:
    if kind != "send":
        return "handshake" if kind == "connect" else kind
    found = _TYPE.match(text)
    if found is None:
        return "data"
    if found[1] in _HANDSHAKE:
        return "handshake"
    subject = _SUBJECT.search(text)
    return f"{found[1]} {subject[1]}" if subject else found[1]


def _style(record: Record) -> str:
    if is_fault(record):
        return "fault"
    if isinstance(record.what, ChildNews):
        return "child"
    if is_symptom(record):
        return "loss"
    return "block" if isinstance(record.what, Assembled) else "step"


# Abridging

_MOST_ROWS = 700
_MOST_SEVERE_ROWS = 200  # that are kept for their severity alone
_RARE_WORD = 3  # occurrences, at most
_MOST_CHARACTERS = 300_000  # Beyond this, a row shows only its rarest text.

_WORD = re.compile(r"\w+")
_ERROR = re.compile(r"\b(ERROR|CRITICAL|FATAL|Traceback)\b|Error\b")


def _abridge(rows: list[_Row], cause: _Row | None) -> None:
    """Fill in what each row shows.

    The beginning, the first cause's surroundings and the end are always kept. Then come the most
    severe rows, and then the rarest.
    """
    ranked = _rarest_first(rows)
    candidates = list(dict.fromkeys(row for row, _ in ranked))
    severe = sorted(filter(_severity, candidates), key=_severity, reverse=True)
    around = rows[max(cause.index - 30, 0) : cause.index + 100] if cause else []
    wanted = [*rows[:50], *around, *rows[-100:], *severe[:_MOST_SEVERE_ROWS], *candidates]
    kept = set(list(dict.fromkeys(wanted))[:_MOST_ROWS])
    room = _MOST_CHARACTERS
    for row, text in ranked:
        if row in kept and (room > 0 or not row.shown):
            row.shown.append(text)
            room -= len(text) + 50  # Each has a line of times and hosts above it.


def _rarest_first(rows: list[_Row]) -> list[tuple[_Row, str]]:
    """Every text of every row.

    Texts are compared by how often their rarest words occur. Of the lines "request 7: status 200"
    each has one rare word, so "request 8: status 500" comes before them with two. Texts that
    differ only in numbers and rare words have one shape. The shapes take turns, so that one flood
    cannot fill the page.
    """
    occurrences: Counter[str] = Counter()
    every = [(row, text) for row in rows for text in row.records]
    for row, text in every:
        for word in _WORD.findall(text):
            occurrences[word] += len(row.records[text])
    every.sort(key=lambda pair: sorted(occurrences[word] for word in _WORD.findall(pair[1])))
    taken: Counter[Hashable] = Counter()

    def turn(pair: tuple[_Row, str]) -> int:
        words = filter(str.isalpha, _WORD.findall(pair[1]))
        shape = tuple(word for word in words if occurrences[word] > _RARE_WORD)
        taken[shape] += 1
        return taken[shape]

    return sorted(every, key=turn)


def _severity(row: _Row) -> int:
    """2 for a fault, a loss or an error, 1 for a warning or what was held up, and otherwise 0."""
    if row.style in ("fault", "loss") or any(map(_ERROR.search, row.records)):
        return 2
    return int(row.style == "held" or row.title.startswith("WARNING"))


# Drawing

_QUIET_SECONDS = 1.0
_MOST_LANES = 24
_FEWEST_LANES = 8  # for hosts of their own, in a cluster that is too large to give each one
_OTHERS = "(others)"  # No host can have this name.
_OVERVIEW_STEPS = 500
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LEGEND = {
    "process": "process",
    "block": "in the block",
    "spare": "spare",
    "child": "child",
    "freeze": "frozen",
    "partition": "cut off",
    "slow": "slow link",
    "dns": "bad name",
    "power off": "no power",
}
# What could forge a line, reverse the text around it, or not be encoded. A tab is none of those.
_MISLEADING = re.compile(
    r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u206f\ud800-\udfff\ufeff\ufff9-\ufffb]"
)


class _Page:
    def __init__(self, story: Story, failure: str | None) -> None:
        self._story = story
        self._failure = failure
        recorder = story.recorder
        time = story.end.time if story.end else recorder.elapsed()
        ending = "the test failed" if failure else "the end"
        text = ending if story.end else "so far"
        # The end is a record too, so that it has a row, at which unfinished spans can stop.
        self._end = Record(recorder.next_number(), time, "end", None, None, text, None)
        self._cause = story.cause()
        landmarks = story.before_end(recorder.landmarks())
        self._faults = list(filter(is_fault, landmarks))
        self._spans = {span.start.number: span for span in find_spans(landmarks)}

        records = [*story.before_end(recorder.everything()), self._end]
        self._rows, self._row_of = _fold(records, recorder.held, self._cause)
        self._cause_row = self._row_of[self._cause.number] if self._cause else None
        _abridge(self._rows, self._cause_row)
        self._kept = [row for row in self._rows if row.shown]

        self._names = self._choose_lanes()
        self._lanes = dict.fromkeys(story.hosts, len(self._names) - 1)
        self._lanes |= {name: lane for lane, name in enumerate(self._names)}

    def _choose_lanes(self) -> list[str]:
        """In a large cluster, the leader and the hosts that met faults. The rest share a lane."""
        hosts = list(self._story.hosts)
        if len(hosts) <= _MOST_LANES:
            return hosts
        # A partition of half the cluster must not push out a host that was singled out.
        faults = filter(None, [self._cause, *reversed(self._faults)])
        struck = [host for some in sorted(map(hosts_of, faults), key=len) for host in some]
        ranked = dict.fromkeys([hosts[0], *struck, *hosts[:_FEWEST_LANES]])
        chosen = list(ranked)[: _MOST_LANES - 1]
        return [*(host for host in hosts if host in chosen), _OTHERS]

    def _lanes_of(self, record: Record) -> list[int]:
        return sorted({self._lanes[host] for host in hosts_of(record) if host in self._lanes})

    def _line(self, row: _Row) -> int:
        """Its line in the page's grid.

        Each row that is kept has an even line, and the gap before it has the odd line above.
        The gap also stands for the rows that are left out there.
        """
        kept_before = bisect.bisect_left(self._kept, row.index, key=lambda kept: kept.index)
        return 2 * kept_before + (2 if row.shown else 1)

    def _line_of(self, record: Record) -> int:
        return self._line(self._row_of[record.number])

    def _anchor(self, row: _Row) -> str:
        return "cause" if row is self._cause_row else f"r{self._line(row)}"

    def draw(self) -> str:
        story = self._story
        style = resources.files(__package__).joinpath("timeline.css").read_text("utf-8")
        roomy = len(self._names) <= 6 and max(map(len, self._names)) <= 8
        names = [
            f'<span class="name" title="{name}"><b>{name}</b></span>'
            for name in map(_escape, self._names)
        ]
        later_rows = [self._gap(a, b) + self._row(b) for a, b in itertools.pairwise(self._kept)]
        page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{_escape(story.test or "Simulation")}, seed {story.seed}</title>
<style>{style}</style>
<body class="{"roomy" if roomy else "tight"}" style="--lanes:{len(self._names)}">
<h1>{_escape(story.test.partition("::")[2] if story.test else "Simulation")}
<small>seed {story.seed} · {_count(len(story.hosts), "host")} · {_duration(self._end.time)}</small>
</h1>
<dl>{"".join(self._facts())}</dl>
<section class="overview">{"".join(self._overview())}</section>
<nav><span class="time">seconds</span>{"".join(names)}</nav>
<main>{"".join(self._upright_spans())}
{self._row(self._kept[0])}{"".join(later_rows)}</main>
"""
        if story.end:
            waits = "\n".join(_escape(line.strip()) for line in story.end.census.splitlines())
            page += f'<h2 id="waits">Who waited for what at the end</h2><pre>{waits}</pre>'
        return f"{page}</body></html>\n"

    def _facts(self) -> Iterator[str]:
        yield f"<dt>Replay<dd><code>{_escape(self._story.replay)}</code>"
        if self._cause:
            link = f'<a href="#cause">{_escape(headline(self._cause))}</a>'
            yield f"<dt>First cause<dd>{link} at {self._cause.time:.3f} s"
        if self._failure:
            line = self._failure.partition("\n")[0].removesuffix(" Who waits for what:")
            yield f"<dt>Failure<dd>{_escape(shorten(line, 400))}"
            if self._story.end:
                yield ' <a class="aside" href="#waits">who waited for what</a>'
        left_out = sum(len(row.records) - len(row.shown) for row in self._rows)
        if left_out:
            yield (
                f"<dt>Left out<dd>{_count(left_out, 'text')} of the commonest kinds, "
                "for lack of room. Each place is marked below."
            )
        if self._story.recorder.is_full():
            yield "<dt>Forgotten<dd>The run was too long to keep its earliest records."

    def _overview(self) -> Iterator[str]:
        """Time is rounded to a fixed number of steps, which bounds the overview's size."""

        def step(record: Record) -> int:
            return round(min(record.time / (self._end.time or 1), 1) * _OVERVIEW_STEPS)

        def percent(steps: int) -> str:
            return f"{100 * steps / _OVERVIEW_STEPS:g}%"

        covered: dict[tuple[int, str], set[int]] = defaultdict(set)  # by lane and kind
        for span in self._spans.values():
            # A span stops a step short, so that a quick restart shows as a break.
            start, end = step(span.start), step(span.end or self._end) - 1
            for lane in self._lanes_of(span.start):
                covered[lane, span.kind].update(range(start, max(end, start + 1)))

        for lane, name in enumerate(self._names):
            yield f'\n<b title="{_escape(name)}">{_escape(name)}</b><div>'
            for kind in _LEGEND:
                for first, last in to_ranges(covered[lane, kind]):
                    place = f"left:{percent(first)};width:{percent(last + 1 - first)}"
                    yield f'<i class="{kind}" style="{place}"></i>'
            if self._cause:
                yield f'<i class="moment" style="left:{percent(step(self._cause))}"></i>'
            # Of the faults that would cover each other's diamonds, the earliest gets one.
            faults = [fault for fault in reversed(self._faults) if lane in self._lanes_of(fault)]
            for fault in {step(fault) // 5: fault for fault in faults}.values():
                yield (
                    f'<a class="blow" href="#{self._anchor(self._row_of[fault.number])}" '
                    f'title="{_escape(headline(fault))}" style="left:{percent(step(fault))}"></a>'
                )
            yield "</div>"

        kinds = {span.kind for span in self._spans.values()}
        legend = [
            f'<span><i class="{kind}"></i>{words}</span>'
            for kind, words in _LEGEND.items()
            if kind in kinds
        ]
        if self._faults:
            legend.append('<span><i class="blow"></i>fault</span>')
        yield (
            f'<b></b><div class="axis"><span>0</span><span class="legend">{" ".join(legend)}</span>'
            f"<span>{_duration(self._end.time)}</span></div>"
        )

    def _upright_spans(self) -> Iterator[str]:
        places = {
            (span.kind, lane, self._line_of(span.start), self._line_of(span.end or self._end))
            for span in self._spans.values()
            for lane in self._lanes_of(span.start)
        }
        order = list(_LEGEND)  # Later kinds are drawn over earlier ones.
        for kind, lane, first, last in sorted(places, key=lambda p: (order.index(p[0]), p)):
            lines = f"{first}/{max(last, first + 1)}"
            yield f'<i class="span {kind}" style="--at:{lane};grid-row:{lines}"></i>'

    def _gap(self, before: _Row, after: _Row) -> str:
        """What lies between two rows, if that is a while or some rows that are left out."""
        between = self._rows[before.index + 1 : after.index]
        left_out = Counter(row.label or row.style for row in between)
        if not left_out and after.time - before.time < _QUIET_SECONDS:
            return ""
        words = [_duration(after.time - before.time)]
        if after.heartbeats > before.heartbeats:
            words.append(_count(after.heartbeats - before.heartbeats, "heartbeat"))
        if left_out:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common(10))
            words.append(f"{_count(left_out.total(), 'row')} left out: {kinds}")
        line = self._line(after) - 1
        return (
            f'<div class="row is-quiet" id="r{line}" style="grid-row:{line}"><span class="time">'
            f'</span><span class="lanes"></span><p>{_escape(" · ".join(words))}</p></div>\n'
        )

    def _row(self, row: _Row) -> str:
        records = sorted(record for some in row.records.values() for record in some)
        return (
            f'<details class="row is-{row.style} severity-{_severity(row)}" '
            f'id="{self._anchor(row)}" style="grid-row:{self._line(row)}">'
            f'<summary><span class="time">{row.time:.3f}</span>'
            f'<span class="lanes">{"".join(dict.fromkeys(self._marks(row, records)))}</span>'
            f'<span class="words">{" ".join(self._words(row, records))}</span></summary>'
            f"<pre>{''.join(_details(row))}</pre></details>\n"
        )

    def _marks(self, row: _Row, records: list[Record]) -> Iterator[str]:
        arrows: dict[tuple[int, int], None] = {}
        for record in records:
            if record.host and record.peer:
                source, target = self._lanes[record.host], self._lanes[record.peer]
                # A handshake goes to and fro, but its arrow shows who dialled.
                if row.label != "handshake" or (target, source) not in arrows:
                    arrows[source, target] = None
            else:
                for lane in self._lanes_of(record):
                    yield f'<i class="dot" style="--at:{lane}"></i>'
        if records[0].host is None:
            yield '<i class="rule"></i>'
        if arrows:
            left, right = min(map(min, arrows)), max(map(max, arrows))
            yield f'<i class="wire" style="--at:{left};--across:{right - left}"></i>'
        for source, target in arrows:
            yield f'<i class="tail" style="--at:{source}"></i>'
            if source != target:
                way = "right" if source < target else "left"
                yield f'<i class="{way}" style="--at:{target}"></i>'

    def _words(self, row: _Row, records: list[Record]) -> Iterator[str]:
        """What a row says while it is closed."""
        if row is self._cause_row:
            yield '<em class="flag">first cause</em>'
        hosts = {record.host for record in records if record.host and not record.peer}
        if len(hosts) > 3:
            yield f"<b>{len(hosts)} hosts</b>"
        elif hosts:
            yield f"<b>{_escape(' '.join(host for host in self._story.hosts if host in hosts))}</b>"
        if row.label:
            yield f"<em>{_escape(row.label)}</em>"
        if row.style == "held":
            yield '<em class="warning">held up</em>'
        span = self._spans.get(records[0].number)
        if span and not hosts:  # A fault of the network does not say how long it will last.
            lasted = _duration((span.end or self._end).time - row.time)
            yield f"<em>for {lasted}{'' if span.end else ', to the end'}</em>"
        if len(records) > max(1, len(hosts)):
            lasts = records[-1].time - row.time
            over = f" over {_duration(lasts)}" if lasts >= 0.5 else ""
            yield f"<small>&times;{len(records):,}{over}</small>"
        if row.label != "handshake" and (records[0].kind == "send" or row.title):
            # One host's text names its process, which the title does not.
            is_alone = len(row.records) == 1 and hosts
            text = row.shown[0] if is_alone or not row.title else row.title
            yield f'<span class="text">{_escape(shorten(text, 300))}</span>'


def _details(row: _Row) -> Iterator[str]:
    """What an opened row says: each text in full, under when and where it occurred."""
    for text in sorted(row.shown, key=lambda text: row.records[text][0].number):
        records = row.records[text]
        times = dict.fromkeys(f"{record.time:.6f}" for record in (records[0], records[-1]))
        places = dict.fromkeys(f"{r.host} → {r.peer}" if r.peer else r.host or "" for r in records)
        count = f" &times;{len(records):,}" if len(records) > 1 else ""
        where = _escape(shorten(", ".join(places), 2000))
        yield f"<small>{' to '.join(times)}{count}  {where}</small>\n{_escape(text)}\n"
    if len(row.shown) < len(row.records):
        yield f"<small>{_count(len(row.records) - len(row.shown), 'more text')} left out</small>"


def _duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), ("h", "min", "s"), strict=True)
    return " ".join(f"{number} {unit}" for number, unit in parts if number)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _escape(text: str) -> str:
    return html.escape(_MISLEADING.sub(lambda found: printable(found[0]), text))
