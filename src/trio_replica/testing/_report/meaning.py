"""What the records of a simulation mean. The failure's report and the timeline both ask here.

There are three questions: how to say a record in words, what lasted from one record to another,
and which record is the first cause of a failure.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ..._events import (
    Assembled,
    Departed,
    Dropped,
    Ended,
    Ending,
    EndingKind,
    Joined,
    Listening,
    Refused,
    Restarting,
    StandingBy,
    Waiting,
)
from ..._util.text import describe_exception, name_ranks
from .._trace import ChildNews, Links, Naming, News, NodeNews, Record, shorten, texts

_LONGEST_HEADLINE = 300
_MOST_NAMES = 8  # on the larger side of a partition or a slow link
# A node notices a stall only when it wakes, so a fault may be just over when its symptom shows.
_AFTERMATH_SECONDS = 1.0
_MOST_HARMFUL_FIRST = ("freeze", "partition", "dns", "slow")
_TURNED_AWAY = ("raised JoinRefused", "raised BindError")
_GOOD_ENDS = ("returned", "returned 0", "raised SystemExit: 0")
_VERBS = {
    "start": "started:",
    "exit": "",
    "crash": "crashed",
    "power off": "lost power",
    "freeze": "froze",
    "thaw": "thawed",
    "signal": "got",
    "dns": "in DNS,",
    "heal": "the network healed",
    "note": "",
    "log": "",
    "print": "",
    "event": "",
    "end": "",
}


# In words


def sentence(record: Record) -> str:
    """What happened, without the host that it happened on. It is neither escaped nor cut."""
    match record.what:
        case Assembled(attempt=attempt):
            return f"entered the block, attempt {attempt}"
        case Ended(ending):
            detail = f": {ending.detail}" if ending.detail else ""
            if ending.kind is EndingKind.FINISHED:
                return "saw the replica finish"
            if ending.kind is EndingKind.SHUTDOWN:
                return f"saw rank {ending.rank} shut the replica down{detail}"
            return f"lost rank {ending.rank} ({ending.kind}){detail}"
        case Waiting(missing=missing) if missing:
            return f"waiting for {name_ranks(missing)}"
        case Dropped(rank=rank, reason=reason, detail=detail):
            return f"dropped rank {rank} before assembly ({reason}): {detail}"
        case StandingBy(pid=record.actor):
            return "is a spare"
        case StandingBy(host, pid):
            return f"holds {host} (pid {pid}) as a spare"
        case Departed(host, pid, reason, detail):
            return f"lost {host} (pid {pid}), which had no seat ({reason}): {detail}"
        case Refused(host=host, reason=reason, detail=detail):
            return f"refused {host} ({reason}): {detail}"
        case Restarting() as event:
            return (
                f"restart {event.restart} of {event.max_restarts}, in {event.delay:.1f} s, "
                f"after {describe_exception(event.error).partition(':')[0]}"
            )
        case ChildNews(pid, "start", command):
            return f"started child {command} (pid {pid})"
        case ChildNews(pid, kind, text, name):
            return _join(f"child {name} (pid {pid})", _VERBS.get(kind, kind), text)
        case Links() as links:
            return _say_links(links)
    return _join(_VERBS.get(record.kind, record.kind), *texts(record.what))


def headline(record: Record) -> str:
    """What happened and where, cut to the length of a few lines."""
    return shorten(_join(record.host, sentence(record)), _LONGEST_HEADLINE)


def _say_links(links: Links) -> str:
    """The smaller side comes first, since that is what was cut off."""
    smaller, larger = sorted([links.a, links.b], key=len)
    few = " ".join(smaller)
    many = " ".join(larger) if len(larger) <= _MOST_NAMES else f"{len(larger)} hosts"
    if links.settings:
        return f"slow link between {few} and {many}, {', '.join(links.settings)}"
    if not links.one_way:
        return f"partition between {few} and {many}"
    if smaller == links.a:
        return f"partition from {few} to {many}"
    return f"partition to {few} from {many}"


def _join(*words: str | None) -> str:
    return " ".join(filter(None, words))


# What lasts


@dataclasses.dataclass(slots=True)
class Span:
    """Something that lasts: a process, its time in a block, or a fault that stays in force."""

    kind: str
    """`process`, `child`, `block`, `spare`, `freeze`, `partition`, `slow`, `dns` or `power off`."""
    start: Record
    end: Record | None = None


def hosts_of(record: Record) -> tuple[str, ...]:
    """The hosts that this happened to. For a fault between two groups, they are the smaller."""
    match record.what:
        case Links(a, b):
            return min(b, a, key=len)
        case Naming(name, host):
            return (host or name,)
    return (record.host,) if record.host else ()


def find_spans(landmarks: Iterable[Record]) -> list[Span]:
    spans: list[Span] = []
    # By host, or None for the network. Then by kind, and what tells two of a kind apart.
    unfinished: dict[str | None, dict[tuple[str, object], Span]] = {}

    def begin(kind: str, which: object = None) -> None:
        if (kind, which) not in here:
            here[kind, which] = Span(kind, record)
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
            case "blocked", NodeNews(text=text):  # A blocking call says how long it will take.
                if length := re.match(r"for (\d\S*) s", text):
                    until = record._replace(time=record.time + float(length[1]))
                    spans.append(Span("freeze", record, until))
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
                begin(record.kind, links)
            case "heal", _:
                end(*[key for key in here if key[0] != "dns"])
            case "dns", Naming() as naming:
                end(("dns", naming.name.lower()))
                if naming.host is None or naming.delay:
                    begin("dns", naming.name.lower())
    return spans


# The first cause


def first_cause(landmarks: Sequence[Record], nnodes: int) -> Record | None:
    """The record that best explains those after it. `landmarks` must end at the failure.

    The very first fault would be a poor answer, since a long run recovers from many. So the trace
    is cut into episodes. One begins with a crash, a request to stop, a verdict or an exception, and
    ends when every rank has assembled again. The cause is what began the last episode. If that is
    only a symptom, such as a verdict of silence, the cause is the fault that was in force at the
    time. Losing a spare ends nothing, so that begins no episode.
    """
    if not landmarks:
        return None
    entrants: Counter[str] = Counter()
    began = lesser = None
    whole = False
    stopping: set[int] = set()  # children whose parents have told them to go
    spares: set[int] = set()
    hosts: dict[int, str] = {}  # by rank
    hosts_then: dict[int, str] = {}  # when the episode began
    for record in landmarks:
        match record.what:
            case StandingBy(pid=pid):
                spares.add(pid)
            case Joined(rank, host, pid):
                spares.discard(pid)
                hosts[rank] = host
            case Listening() if record.host:
                hosts[0] = record.host
            case NodeNews(pid=pid, text=text) if pid in spares and not text.startswith("raised"):
                lesser = record if is_fault(record) else lesser
                continue
            case Assembled(id=id):
                entrants[id] += 1
                whole = whole or entrants[id] == nnodes
                continue
            case ChildNews(kind="signal", pid=pid) if record.actor is not None:
                stopping.add(pid)
                continue
            case ChildNews(kind="exit", pid=pid) if pid in stopping:
                continue
            case NodeNews(kind="exit", text=text) if whole and text.startswith(_TURNED_AWAY):
                continue  # A replica that is running loses nothing by a misfit.
        if _is_blow(record) or is_symptom(record):
            if began is None or whole:
                began, whole, hosts_then = record, False, dict(hosts)
        elif is_fault(record) or isinstance(record.what, Refused):
            lesser = record

    spans = [span for span in find_spans(landmarks) if span.kind in _MOST_HARMFUL_FIRST]
    if whole and (fault := _in_force(spans, landmarks[-1], hosts)):
        return fault
    if began is not None and is_symptom(began) and not _is_own_exception(began):
        return _in_force(spans, began, hosts_then) or began
    return began or _in_force(spans, landmarks[-1], hosts) or lesser


def is_fault(record: Record) -> bool:
    """Whether the test did this to the cluster."""
    if isinstance(record.what, ChildNews):
        return record.actor is None and record.what.kind in ("signal", "freeze")
    return record.kind in ("crash", "power off", "signal", *_MOST_HARMFUL_FIRST)


def is_symptom(record: Record) -> bool:
    """Whether this is a verdict, or a process that came to a bad end."""
    match record.what:
        case Ended(ending):
            return ending.kind not in (EndingKind.FINISHED, EndingKind.SHUTDOWN)
        case News(kind="exit", text=text):
            return text not in _GOOD_ENDS and not text.startswith("raised NotNeeded")
    return False


def _is_blow(record: Record) -> bool:
    """Whether this is a fault that is meant to end something."""
    match record.what:
        case News(kind="signal", text=name):
            return name in ("SIGKILL", "SIGTERM", "SIGINT")
    return record.kind in ("crash", "power off")


def _is_own_exception(record: Record) -> bool:
    """Whether this comes from the user's code, and is no verdict or timeout of the library's."""
    match record.what:
        case Ended(Ending(kind=kind)):
            return kind in (EndingKind.RAISED, EndingKind.CANCELLED, EndingKind.LEFT)
        case ChildNews():
            return True
    return not any(name in str(record.what) for name in ("Timeout", "TooSlow", "Unreachable"))


def _in_force(spans: list[Span], moment: Record, hosts: Mapping[int, str]) -> Record | None:
    """The likeliest of the faults that held at that moment: best, one on a host that it names."""
    suspects = {moment.host}
    if isinstance(moment.what, Ended):
        suspects = {hosts.get(moment.what.ending.rank)}
    holding = [
        span
        for span in spans
        if span.start.number <= moment.number
        and (span.end is None or span.end.time >= moment.time - _AFTERMATH_SECONDS)
    ]
    holding.sort(
        key=lambda span: (
            suspects.isdisjoint(hosts_of(span.start)),
            _MOST_HARMFUL_FIRST.index(span.kind),
        )
    )
    return holding[0].start if holding else None
