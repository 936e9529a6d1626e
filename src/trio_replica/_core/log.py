"""Events as log records. The facts go in `extra`, under names that `logging` leaves free."""

import logging
import math

import trio

from .._events import Assembled, Dropped, Ended, Event, Joined, Listening, Refused, Waiting
from .._protocol.messages import Join
from .._util.text import name_process, name_ranks, printable

LOGGER = logging.getLogger("trio_replica")

_BURST = 10
_BURST_SECONDS = 60


class Log:
    def __init__(self, me: Join) -> None:
        self._me = me
        self._seen: set[int] = set()
        self._bursts: dict[str, tuple[float, int]] = {}

    def write(self, level: int, event: str, text: str, **facts: object) -> None:
        if LOGGER.isEnabledFor(level):
            extra = {"event": event, "rank": self._me.rank, "nnodes": self._me.nnodes}
            extra |= {k: printable(v) if isinstance(v, str) else v for k, v in facts.items()}
            LOGGER.log(level, "%s", printable(text), extra=extra)

    def write_rarely(self, level: int, kind: str, event: str, text: str, **facts: object) -> None:
        """For what strangers can cause at will: only so many lines of a kind per minute."""
        now = trio.current_time()
        began, count = self._bursts.get(kind, (-math.inf, 0))
        if now - began > _BURST_SECONDS:
            began, count = now, 0
        self._bursts[kind] = (began, count + 1)
        if count < _BURST:
            last = " (more like this are not logged for a minute)" if count == _BURST - 1 else ""
            self.write(level, event, text + last, **facts)

    def event(self, event: Event) -> None:
        info, workers = logging.INFO, self._me.nnodes - 1
        match event:
            case Listening():
                text = f"waiting for workers: {workers} to join at {event.addr}"
                self.write(info, "listening", text, addr=event.addr)
            case Joined(rank, host, pid):
                who = name_process(rank, host, pid)
                text = f"joined as {who}" if self._me.rank else f"a worker joined: {who}"
                facts = {**_peer(rank, host), "peer_pid": pid}
                if rank in self._seen:
                    self.write_rarely(info, "rejoined", "joined", text, **facts)
                else:
                    self._seen.add(rank)
                    self.write(info, "joined", text, **facts)
            case Refused(rank, host, reason, detail):
                text = f"refused {host}: {detail}"
                facts = {**_peer(rank, host), "reason": reason}
                self.write_rarely(logging.WARNING, reason, "refused", text, **facts)
            case Dropped(rank, host, pid, reason, detail):
                text = f"{name_process(rank, host, pid)} dropped out before assembly: {detail}"
                facts = {**_peer(rank, host), "reason": reason}
                self.write_rarely(logging.WARNING, "dropped", "dropped", text, **facts)
            case Waiting(joined, _, missing) if missing and missing != (0,):
                text = f"{joined} of {workers} workers have joined; missing {name_ranks(missing)}"
                self.write(info, "waiting", text, joined=joined, missing=missing)
            case Assembled(replica_id, attempt) if workers:
                text = f"every worker joined: replica {replica_id}, attempt {attempt}"
                self.write(info, "assembled", text, replica_id=replica_id, attempt=attempt)
            case Ended(ending) if workers:
                text = f"the replica ended: {ending.kind}, at rank {ending.rank}"
                text += f": {ending.detail}" if ending.detail else ""
                self.write(info, "ended", text, kind=ending.kind, peer_rank=ending.rank)


def _peer(rank: int | None, host: str) -> dict[str, object]:
    return {"peer_rank": rank, "peer_host": host}
