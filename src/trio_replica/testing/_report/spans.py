"""What lasts, read from the trace: processes, blocks, and the faults that stay in force."""

import dataclasses
import re
from collections.abc import Iterable

from ..._events import Assembled, Ended, StandingBy
from .._trace import ChildNews, Links, Naming, NodeNews, Record

FAULTS = ("freeze", "partition", "slow", "dns", "power off")


@dataclasses.dataclass(slots=True)
class Span:
    kind: str
    """`process`, `child`, `block`, `spare`, or one of `FAULTS`."""
    hosts: tuple[str, ...]
    start: Record
    end: Record | None = None


def find_spans(landmarks: Iterable[Record]) -> list[Span]:
    spans: list[Span] = []
    # By host, or None for the network. Then by kind, and what tells two of a kind apart.
    unfinished: dict[str | None, dict[tuple[str, object], Span]] = {}

    def begin(kind: str, which: object = None, hosts: tuple[str, ...] = ()) -> None:
        if (kind, which) not in here:
            here[kind, which] = Span(kind, (record.host,) if record.host else hosts, record)
            spans.append(here[kind, which])

    def end(*keys: tuple[str, object]) -> None:
        for key in keys:
            if span := here.pop(key, None):
                span.end = record

    for record in landmarks:
        here = unfinished.setdefault(record.host, {})
        node = record.what.pid if isinstance(record.what, NodeNews) else None
        match record.kind, record.what:
            case "start", _:
                end(("power off", None))
                begin("process", node)
            case "exit" | "crash", _:
                end(*[key for key in here if key[1] == node])
            case "power off", _:
                end(*here)
                begin("power off")
            case "freeze", _:
                begin("freeze", node)
            case "blocked", str(text) if record.host:  # A blocking call says how long it will take.
                if length := re.match(r"for (\d\S*) s", text):
                    until = record._replace(time=record.time + float(length[1]))
                    spans.append(Span("freeze", (record.host,), record, until))
                else:
                    begin("freeze", node)
            case "thaw", _:
                end(("freeze", node))
            case "event", Assembled():
                end(("spare", record.actor))
                begin("block", record.actor)
            case "event", StandingBy(pid=record.actor):
                begin("spare", record.actor)
            case "event", Ended():
                end(("block", record.actor))
            case "child", ChildNews(kind="start", pid=pid):
                begin("child", pid)
            case "child", ChildNews(kind="exit", pid=pid):
                end(("child", pid), ("block", pid), ("spare", pid))
            case "partition" | "slow", Links() as links:
                begin(record.kind, links, min(links.b, links.a, key=len))
            case "heal", _:
                end(*[key for key in here if key[0] != "dns"])
            case "dns", Naming() as naming:
                end(("dns", naming.name.lower()))
                if naming.host is None or naming.delay:
                    begin("dns", naming.name.lower(), (naming.host or naming.name,))
    return spans
