"""The first cause of a failure: the record that best explains those after it.

The very first fault would be a poor answer, since a long run recovers from many. So the trace is
cut into episodes. One begins with a crash, a request to stop, a verdict or an exception, and ends
when every rank has assembled again. The cause is what began the last episode. If that is only a
symptom, such as a verdict of silence, the cause is the fault that was in force at the time.
Losing a spare ends nothing, so that begins no episode.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..._events import Assembled, Ended, Ending, EndingKind, Joined, Listening, Refused, StandingBy
from .._trace import ChildNews, NodeNews, Record
from .spans import Span, find_spans

# A node notices a stall only when it wakes, so a fault may be just over when its symptom shows.
_AFTERMATH_SECONDS = 1.0
_MOST_HARMFUL_FIRST = ("freeze", "partition", "dns", "slow")
_TURNED_AWAY = ("raised JoinRefused", "raised BindError")
_GOOD_ENDS = ("returned", "returned 0", "raised SystemExit: 0")


def first_cause(landmarks: Sequence[Record], nnodes: int) -> Record | None:
    """`landmarks` must end at the moment of the failure."""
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
            case NodeNews(pid=pid) as text if pid in spares and not text.startswith("raised"):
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
            case str(text) if whole and record.kind == "exit" and text.startswith(_TURNED_AWAY):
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
    match record.kind, record.what:
        case "event", Ended(ending):
            return ending.kind not in (EndingKind.FINISHED, EndingKind.SHUTDOWN)
        case ("exit", str(text)) | ("child", ChildNews(kind="exit", text=text)):
            return text not in _GOOD_ENDS and not text.startswith("raised NotNeeded")
    return False


def _is_blow(record: Record) -> bool:
    """Whether this is a fault that is meant to end something."""
    match record.kind, record.what:
        case ("signal", str(name)) | ("child", ChildNews(kind="signal", text=name)):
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
        key=lambda span: (suspects.isdisjoint(span.hosts), _MOST_HARMFUL_FIRST.index(span.kind))
    )
    return holding[0].start if holding else None
