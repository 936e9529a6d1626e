"""The timeline: one HTML page with no script, which loads nothing.

Time runs down the page, a row for each thing that happened, beside a lane for each host. Above
that, an overview shows the same spans to scale. All text goes through `_text`.
"""

import html
import os
from collections.abc import Iterator, Sequence
from importlib import resources

from ..._util.text import describe_exception, printable
from .._trace import Record
from .cause import is_fault
from .spans import FAULTS, Span, find_spans
from .story import Story
from .timeline_rows import Row, duration, fold_rows, samples
from .words import sentence

_MOST_LANES = 24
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


def write_timeline(
    story: Story, path: str | os.PathLike[str], error: BaseException | None = None
) -> None:
    """`error` is what failed the test, in case the simulation itself ended well."""
    path = os.fspath(path)  # `open` would take a number too.
    failure = story.failure or (None if error is None else describe_exception(error))
    page = "\n".join(_Page(story, failure).lines())
    with open(path, "w", encoding="utf-8") as file:
        file.write(page)


class _Page:
    def __init__(self, story: Story, failure: str | None) -> None:
        self._story = story
        self._failure = failure
        self._end = story.end.time if story.end else story.recorder.elapsed()
        self._cause = story.cause()
        self._landmarks = story.before_end(story.recorder.landmarks())
        self._spans = find_spans(self._landmarks)
        records = story.before_end(story.recorder.everything())
        self._rows, self._row_of = fold_rows(records, self._spans, self._cause, self._end)
        self._names = _choose_lanes(list(story.hosts), self._cause, self._landmarks)
        self._lanes = dict.fromkeys(story.hosts, len(self._names) - 1)
        self._lanes |= {name: lane for lane, name in enumerate(self._names)}

    def lines(self) -> Iterator[str]:
        style = resources.files(__package__).joinpath("timeline.css").read_text("utf-8")
        lanes = len(self._names)
        roomy = lanes <= 6 and max(map(len, self._names)) <= 8
        width = 62 if roomy else max(20, min(40, 400 // lanes))
        yield f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{_text(self._story.test or "Simulation")}, seed {self._story.seed}</title>
<style>{style}</style>
<body class="{"roomy" if roomy else "tight"}" style="--lanes:{lanes};--lane:{width}px">"""
        yield from self._header()
        yield from self._overview()
        yield '<nav><span class="time">seconds</span>'
        for name in self._names:
            yield f'<span class="name" title="{_text(name)}"><b>{_text(name)}</b></span>'
        yield "</nav><main>"
        yield from self._upright_spans()
        yield from map(self._row, self._rows)
        ending = "the test failed" if self._failure else "the end"
        yield (
            f'<div class="row end" style="grid-row:{len(self._rows) + 1}">'
            f'<span class="time">{self._end:.3f}</span><span class="lanes"></span>'
            f"<p>{ending if self._story.end else 'so far'}</p></div></main>"
        )
        if self._story.end:
            waits = "\n".join(_text(line.strip()) for line in self._story.end.census.splitlines())
            yield f'<h2 id="waits">Who waited for what at the end</h2><pre>{waits}</pre>'
        yield "</body></html>\n"

    def _header(self) -> Iterator[str]:
        story = self._story
        hosts = f"{len(story.hosts)} host{'s' * (len(story.hosts) > 1)}"
        name = story.test.partition("::")[2] if story.test else "Simulation"
        yield f"<h1>{_text(name)} <small>seed {story.seed} · {hosts} · "
        yield f"{duration(self._end)}</small></h1><dl>"
        yield f"<dt>Replay<dd><code>{_text(story.replay)}</code>"
        if cause := self._cause:
            words = " ".join(filter(None, [cause.host, sentence(cause)]))
            yield f'<dt>First cause<dd><a href="#cause">{_text(words)}</a> at {cause.time:.3f} s'
        if self._failure:
            line = self._failure.partition("\n")[0].removesuffix(" Who waits for what:")
            yield f"<dt>Failure<dd>{_text(line[:400])}"
            if story.end:
                yield ' <a class="aside" href="#waits">who waited for what</a>'
        yield "</dl>"

    def _lanes_of(self, span: Span) -> list[int]:
        return sorted({self._lanes[host] for host in span.hosts if host in self._lanes})

    def _overview(self) -> Iterator[str]:
        def step(record: Record | None) -> int:
            share = record.time / self._end if record and self._end else record is None
            return round(min(share, 1) * _OVERVIEW_STEPS)

        # For each lane and kind, the steps that it covers. This bounds the overview's size.
        covered: list[dict[str, list[list[int]]]] = [{} for _ in self._names]
        for span in self._spans:
            start, end = step(span.start), step(span.end)
            for lane in self._lanes_of(span):
                runs = covered[lane].setdefault(span.kind, [])
                if runs and start <= runs[-1][1] and (start < runs[-1][1] or end <= start + 4):
                    runs[-1][1] = max(runs[-1][1], end)
                else:
                    runs.append([start, end])
        blows: list[dict[int, Record]] = [{} for _ in self._names]
        for record in filter(is_fault, self._landmarks):
            if record.host and record.kind not in FAULTS:
                blows[self._lanes[record.host]].setdefault(step(record) // 10, record)

        def percent(steps: int) -> str:
            return f"{100 * steps / _OVERVIEW_STEPS:g}%"

        yield '<section class="overview">'
        for lane, name in enumerate(self._names):
            yield f'<b title="{_text(name)}">{_text(name)}</b><div>'
            for kind in _LEGEND:
                for start, end in covered[lane].get(kind, ()):
                    place = f"left:{percent(start)};width:{percent(end - start)}"
                    yield f'<i class="{_class(kind)}" style="{place}"></i>'
            for record in blows[lane].values():
                yield (
                    f'<a class="blow" href="#{_anchor(self._rows[self._position(record)])}" '
                    f'title="{_text(sentence(record))}" style="left:{percent(step(record))}"></a>'
                )
            if self._cause:
                yield f'<i class="moment" style="left:{percent(step(self._cause))}"></i>'
            yield "</div>"
        yield '<b></b><div class="axis"><span>0</span><span class="legend">'
        kinds = {span.kind for span in self._spans}
        for kind, words in _LEGEND.items():
            if kind in kinds:
                yield f'<span><i class="{_class(kind)}"></i>{words}</span>'
        if any(blows):
            yield '<span><i class="blow"></i>fault</span>'
        yield f"</span><span>{duration(self._end)}</span></div></section>"

    def _position(self, record: Record | None) -> int:
        return self._row_of[record.number].position if record else len(self._rows)

    def _upright_spans(self) -> Iterator[str]:
        places = {
            (span.kind, lane, self._position(span.start), self._position(span.end)): None
            for span in self._spans
            for lane in self._lanes_of(span)
        }
        order = list(_LEGEND)
        for kind, lane, first, last in sorted(places, key=lambda place: order.index(place[0])):
            yield (
                f'<i class="span {_class(kind)}" '
                f'style="--at:{lane};grid-row:{first + 1}/{last + 1 + (first == last)}"></i>'
            )

    def _row(self, row: Row) -> str:
        classes = f"row is-{row.style}{' cause' * row.is_cause}"
        start = f'<div class="{classes}" id="{_anchor(row)}" style="grid-row:{row.position + 1}">'
        time = "" if row.style == "quiet" else f"{row.time:.3f}"
        start += f'<span class="time">{time}</span><span class="lanes">{self._marks(row)}</span>'
        if row.style == "quiet":
            return f"{start}<p>{_text(row.text)}</p></div>"
        words = ['<em class="flag">first cause</em>'] if row.is_cause else []
        if row.hosts:
            words.append(f"<b>{_text(_name_hosts(list(row.hosts), self._lanes))}</b>")
        if tag := row.label or (row.style if row.style in ("note", "log", "print") else ""):
            words.append(f"<em>{_text(tag)}</em>")
        if row.style == "held":
            words.append('<em class="warning">held up</em>')
        if row.count > max(1, len(row.hosts)):
            lasts = row.until - row.time
            over = f" over {duration(lasts)}" if lasts >= 0.5 else ""
            words.append(f"<small>&times;{row.count:,}{over}</small>")
        words.append(f"<span>{_text(row.text)}</span>")
        more = "\n".join(map(_text, samples(row)))
        return (
            f"{start}<details><summary>{' '.join(words)}</summary><pre>{more}</pre></details></div>"
        )

    def _marks(self, row: Row) -> str:
        marks = {f'<i class="dot" style="--at:{self._lanes[host]}"></i>': 0 for host in row.hosts}
        arrows = [(self._lanes[host], self._lanes[peer]) for host, peer in row.arrows]
        if arrows:
            left, right = min(map(min, arrows)), max(map(max, arrows))
            marks[f'<i class="wire" style="--at:{left};--across:{right - left}"></i>'] = 0
        for source, target in arrows:
            marks[f'<i class="tail" style="--at:{source}"></i>'] = 0
            if source != target:
                way = "right" if source < target else "left"
                marks[f'<i class="{way}" style="--at:{target}"></i>'] = 0
        return "".join(marks) or ('<i class="rule"></i>' if row.style != "quiet" else "")


def _choose_lanes(hosts: list[str], cause: Record | None, landmarks: Sequence[Record]) -> list[str]:
    """In a large cluster, the leader and the hosts that met faults. The rest share a lane."""
    if len(hosts) <= _MOST_LANES:
        return hosts
    struck = [record.host for record in reversed(landmarks) if is_fault(record)]
    ranked = dict.fromkeys(filter(None, [hosts[0], cause and cause.host, *struck, *hosts]))
    chosen = set(list(ranked)[: _MOST_LANES - 1])
    return [*(host for host in hosts if host in chosen), _OTHERS]


def _name_hosts(hosts: list[str], lanes: dict[str, int]) -> str:
    return (
        " ".join(sorted(hosts, key=lanes.__getitem__)) if len(hosts) <= 3 else f"{len(hosts)} hosts"
    )


def _anchor(row: Row) -> str:
    return "cause" if row.is_cause else f"r{row.position}"


def _class(kind: str) -> str:
    return kind.replace(" ", "-")


def _text(text: str) -> str:
    return html.escape(printable(text))
