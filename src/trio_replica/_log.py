"""What a block writes to the log. The facts of each line are attributes of its record.

The launcher words some of these lines itself, from the facts alone. So a line that names a rank
must have everything that it says among its facts.
"""

import logging
import math
from collections.abc import Callable

import trio

from ._config.settings import Settings
from ._events import (
    Arrived,
    Assembled,
    Departed,
    Dropped,
    Ended,
    Event,
    Joined,
    Listening,
    RefusalReason,
    Refused,
    StandingBy,
    Waiting,
)
from ._util.address import quoted
from ._util.logs import LAST_OF_BURST, log
from ._util.text import name_process, name_ranks, printable

LOGGER = logging.getLogger("trio_replica")

_BURST = 10
_BURST_SECONDS = 60


class Log:
    def __init__(self, settings: Settings, obstacle: Callable[[], object] = str) -> None:
        """A worker's `obstacle` returns why it has no leader yet."""
        self._obstacle = obstacle
        self._settings = settings
        self._me = me = settings.me
        self._is_leader = me.rank == 0
        self._rank = None if me.automatic and not self._is_leader else me.rank
        self._seen: set[int] = set()
        self._bursts: dict[str, tuple[float, int]] = {}

    def _write(self, level: int, event: str, text: str, **facts: object) -> None:
        if LOGGER.isEnabledFor(level):
            facts = {"event": event, "rank": self._rank, "nnodes": self._me.nnodes, **facts}
            extra = {k: printable(v) if isinstance(v, str) else v for k, v in facts.items()}
            log(LOGGER, level, printable(text), extra)

    def _write_rarely(self, level: int, kind: str, event: str, text: str, **facts: object) -> None:
        """For what strangers can cause at will: only so many lines of a kind per minute."""
        now = trio.current_time()
        began, count = self._bursts.get(kind, (-math.inf, 0))
        if now - began > _BURST_SECONDS:
            began, count = now, 0
        self._bursts[kind] = (began, count + 1)
        if count < _BURST - 1:
            self._write(level, event, text, **facts)
        elif count == _BURST - 1:
            self._write(level, event, text + LAST_OF_BURST, last_of_burst=True, **facts)

    def accept_failed(self, error: OSError) -> None:
        text = f"cannot accept a connection: {error}"
        self._write_rarely(logging.WARNING, "accept", "accept_failed", text)

    def stranger(self, host: str, detail: str) -> None:
        self._write_rarely(logging.DEBUG, "stranger", "stranger", f"ignored {host}: {detail}")

    def question_failed(self, question: str, problem: str) -> None:
        text = f"the leader could not answer {quoted(question)}: {problem}"
        self._write_rarely(logging.WARNING, "question", "question_failed", text)

    def joining(self) -> None:
        addr = self._settings.rendezvous.addr
        verb = "looking for" if self._settings.may_lead else "joining"
        self._write(logging.INFO, "joining", f"{verb} the leader at {addr}", addr=addr)

    def stepping_down(self) -> None:
        text = "leaving the port to another process on this host, which is to be rank 0"
        self._write(logging.INFO, "stepping_down", text)

    def other_leaders(self, why: str) -> None:
        self._write(logging.WARNING, "other_leaders", why, addr=self._settings.rendezvous.addr)

    def event(self, event: Event) -> None:
        info, workers = logging.INFO, self._me.nnodes - 1
        match event:
            case Listening():
                text = f"waiting for workers: {workers} to join at {event.addr}"
                self._write(info, "listening", text, addr=event.addr)
            case Joined(rank, host, pid):
                if not self._is_leader:  # A worker hears only of itself.
                    self._rank = rank
                who = name_process(rank, host, pid)
                text = f"a worker joined: {who}" if self._is_leader else f"joined as {who}"
                facts = {**_peer(rank, host), "peer_pid": pid}
                if rank in self._seen:
                    self._write_rarely(info, "rejoined", "joined", text, **facts)
                else:
                    self._seen.add(rank)
                    self._write(info, "joined", text, **facts)
            case Arrived(host, pid):
                text = f"a worker arrived: {host}, pid {pid}"
                text = text if self._is_leader else "reached the leader"
                self._write_rarely(info, "arrived", "arrived", text, **_rankless(host, pid))
            case StandingBy(host, pid):
                text = f"a spare is standing by: {host}, pid {pid}"
                text = text if self._is_leader else "every seat is taken; standing by as a spare"
                self._write_rarely(info, "spare", "standing_by", text, **_rankless(host, pid))
            case Departed(host, pid, reason, detail):
                text = f"a process without a seat ({host}, pid {pid}) has gone: {detail}"
                facts = {**_rankless(host, pid), "reason": reason, "detail": detail}
                self._write_rarely(logging.WARNING, "departed", "departed", text, **facts)
            case Refused(rank, host, reason, detail):
                text = f"refused {host}: {detail}"
                if reason is RefusalReason.SECRET:
                    text += f". {self._settings.credentials.secret_advice}"
                facts = {**_peer(rank, host), "reason": reason}
                self._write_rarely(logging.WARNING, reason, "refused", text, **facts)
            case Dropped(rank, host, pid, reason, detail):
                when = "while this process had no seat" if self._rank is None else "before assembly"
                text = f"{name_process(rank, host, pid)} dropped out {when}: {detail}"
                facts = {**_peer(rank, host), "peer_pid": pid, "reason": reason, "detail": detail}
                self._write_rarely(logging.WARNING, "dropped", "dropped", text, **facts)
            case Waiting(missing=(0,)):
                text = f"missing the leader at {self._settings.rendezvous.addr}: {self._obstacle()}"
                self._write(info, "waiting", text, missing=(0,))
            case Waiting(joined, _, missing) if missing:
                if not LOGGER.isEnabledFor(info):
                    return  # Naming thousands of ranks takes milliseconds.
                text = f"{joined} of {workers} workers have joined; missing {name_ranks(missing)}"
                self._write(info, "waiting", text, joined=joined, missing=missing)
            case Assembled(replica_id, attempt) if workers:
                text = f"every worker joined: replica {replica_id}, attempt {attempt}"
                self._write(info, "assembled", text, replica_id=replica_id, attempt=attempt)
            case Ended(ending) if workers:
                text = f"the replica ended: {ending.kind}, at rank {ending.rank}"
                text += f": {ending.detail}" if ending.detail else ""
                self._write(info, "ended", text, kind=ending.kind, peer_rank=ending.rank)


def _peer(rank: int | None, host: str) -> dict[str, object]:
    return {"peer_rank": rank, "peer_host": host}


def _rankless(host: str, pid: int) -> dict[str, object]:
    return {**_peer(None, host), "peer_pid": pid}
