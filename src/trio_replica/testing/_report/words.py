"""A record in plain words, for the failure's first cause and for the timeline."""

from ..._events import (
    Assembled,
    Departed,
    Dropped,
    Ended,
    EndingKind,
    Refused,
    Restarting,
    StandingBy,
    Waiting,
)
from ..._util.text import describe_exception, name_ranks, printable
from .._trace import ChildNews, Links, Record, texts

_VERBS = {
    "start": "started:",
    "exit": "",
    "crash": "crashed",
    "power off": "lost power",
    "freeze": "froze",
    "thaw": "thawed",
    "signal": "got",
    "slow": "slow link between",
    "dns": "in DNS,",
    "heal": "the network healed",
    "note": "",
    "log": "",
    "print": "",
    "event": "",
}


def sentence(record: Record, longest: int = 300) -> str:
    """What happened, without the host that it happened on."""
    text = printable(_sentence(record)[: longest + 1].strip())
    return text if len(text) <= longest else text[: longest - 3] + "..."


def _sentence(record: Record) -> str:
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
        case ChildNews(name, pid, "start", command):
            return f"started child {command} (pid {pid})"
        case ChildNews(name, pid, kind, text):
            return " ".join(
                filter(None, [f"child {name} (pid {pid})", _VERBS.get(kind, kind), text])
            )
        case Links(one_way=one_way) if record.kind == "partition":
            return f"partition {'from' if one_way else 'between'} {record.what}"
    return f"{_VERBS.get(record.kind, record.kind)} {' '.join(texts(record.what))}"
