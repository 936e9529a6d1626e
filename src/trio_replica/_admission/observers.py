"""The leader's answers to observers, who take no seat. No rank depends on any of this.

When a launch hangs, the first question is who is missing or who is waiting for whom. Only the
leader knows, so anyone who could have joined may ask it for a report.

A report has only what the protocol knows. For anything else, such as where a job's processes are
stuck, a `query` carries a question. The leader then holds the report back until its program
has answered, and sends the two together.

That lets an outsider make the program work, and read what it says. So the outsider must have
proved who it is, only a few may wait, and none may wait for long. It must not be able to end the
replica or hold it open either. So the handler's exception goes to the asker and the log, and the
handler is cancelled as soon as nobody waits for its answer. An asker that gets no answer still
gets its report, with the reason in place of the answer.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

import trio

from .._core.link import Link
from .._log import Log
from .._seats.leader import SeatingLeader
from .._util.text import clip, describe_exception, to_ranges
from .._wire import messages as wire
from .._wire.limits import MAX_ANSWER_BYTES, MAX_DETAIL_CHARS, MAX_WAITING_QUESTIONS
from .._wire.losses import ProtocolError
from .._wire.timers import QUESTION_SECONDS
from .._wire.values import TooLarge, json_copy
from .handshake import Conversation

Handler = Callable[[str], Awaitable[object]]
# A report's `state` after the verdict. The rules cannot tell whether another assembly will follow,
# so whoever opened the block is asked.
Outlook = Literal["restarting", "stopping", "ended"]

_UNTRUSTED = (
    "it has no secret and demands no client certificate, so it cannot tell who asks. Start the "
    "replica with a secret, or with TLS and client certificates"
)
_ASSEMBLING = "the replica is still assembling. Ask again when it is running"
_ENDED = "the replica has ended"
_NOT_ANSWERING = "its program is not answering questions"
_CROWDED = f"{MAX_WAITING_QUESTIONS} questions are waiting already. Ask again later"
_OVERDUE = f"its program had no answer within {QUESTION_SECONDS:g} s"


async def send_report(
    leader: SeatingLeader,
    questions: "Questions",
    outlook: Callable[[], Outlook],
    query: wire.Query,
    observer: Conversation,
) -> None:
    def respond(response: wire.Response | None) -> None:
        state = _state_of(leader, outlook)
        observer.send(_report_on(leader, state, response, trio.current_time()))

    if not query.question:
        respond(None)
    elif problem := questions.why_not(leader):
        respond(wire.Response(problem=problem))
    else:
        await questions.ask(_Asker(query.question, respond), observer)


@dataclass(eq=False)
class _Asker:
    question: str
    respond: Callable[[wire.Response], None]
    waiting: trio.CancelScope = field(default_factory=trio.CancelScope)  # In its own task.
    handling: trio.CancelScope = field(default_factory=trio.CancelScope)  # In the program's.


class Questions:
    """The askers that wait for the leader's program, and the loop that answers them."""

    def __init__(self, checks_diallers: bool, log: Log) -> None:
        """`checks_diallers` says that every peer has shown the secret or a client certificate."""
        self._checks_diallers = checks_diallers
        self._log = log
        self._askers: list[_Asker] = []  # Oldest first, which is the order of answering.
        self._arrivals = trio.lowlevel.ParkingLot()
        self._is_answering = False

    def why_not(self, leader: SeatingLeader) -> str | None:
        if not self._checks_diallers:
            return _UNTRUSTED
        if leader.over:
            return _ENDED
        if leader.assembled is None:
            return _ASSEMBLING
        if not self._is_answering:
            return _NOT_ANSWERING
        return _CROWDED if len(self._askers) >= MAX_WAITING_QUESTIONS else None

    async def ask(self, asker: _Asker, observer: Conversation) -> None:
        """Return once the asker has been sent a response. Raises `PeerLost` if it leaves first."""
        self._askers.append(asker)
        self._arrivals.unpark()
        observer.deadline = math.inf  # It is the peer that now waits for us.
        asker.waiting.relative_deadline = QUESTION_SECONDS
        try:
            with asker.waiting:
                message = await observer.receive()
                raise ProtocolError(f"a {wire.tag(message)!r} before its request was answered")
            self._dismiss(asker, wire.Response(problem=_OVERDUE))
        finally:
            self._dismiss(asker, None)

    @trio.lowlevel.enable_ki_protection
    def _dismiss(self, asker: _Asker, response: wire.Response | None) -> None:
        """Only the first call for an asker counts."""
        if asker in self._askers:
            self._askers.remove(asker)
            if response is not None:
                asker.respond(response)
            asker.waiting.cancel()
            asker.handling.cancel("nobody is waiting for the answer any more")

    async def answer(self, leader: SeatingLeader, handler: Handler) -> None:
        """Answer one question after another, until cancelled."""
        if self._is_answering:
            raise trio.BusyResourceError("another task is already answering questions")
        try:
            self._is_answering = True
            while True:
                while not self._askers:
                    await self._arrivals.park()
                await self._answer_one(self._askers[0], leader, handler)
        finally:
            self._is_answering = False
            problem = _ENDED if leader.over else _NOT_ANSWERING
            for asker in list(self._askers):
                self._dismiss(asker, wire.Response(problem=problem))

    async def _answer_one(self, asker: _Asker, leader: SeatingLeader, handler: Handler) -> None:
        try:
            # The scope is inside, so that it takes its cancellation out of an exception group
            # before the rest is judged.
            with asker.handling:
                self._dismiss(asker, wire.Response(_copy_answer(await handler(asker.question))))
        except Exception as error:
            problem = _ENDED  # Its channels have closed, say. That is not its fault.
            if not leader.over:
                problem = clip(f"its program raised {describe_exception(error)}", MAX_DETAIL_CHARS)
                self._log.question_failed(asker.question, problem)
            self._dismiss(asker, wire.Response(problem=problem))


def _copy_answer(answer: object) -> object:
    try:
        return json_copy(answer, MAX_ANSWER_BYTES)
    except TooLarge as error:
        raise ValueError(
            f"the answer is at least {error.size} bytes, and the limit is {MAX_ANSWER_BYTES}"
        ) from None


def _state_of(leader: SeatingLeader, outlook: Callable[[], Outlook]) -> str:
    if leader.over:
        return outlook()
    return "running" if leader.assembled else "assembling"


def _report_on(
    leader: SeatingLeader, state: str, response: wire.Response | None, now: float
) -> wire.Report:
    def last_word(link: Link | None) -> float:
        if link is None:  # The leader's own rank.
            return 0.0
        return round(now - link.last_heard, 3)

    assembled = leader.assembled
    ranks = []
    for rank, join in sorted(leader.joins.items()):
        seconds = last_word(leader.seats.get(rank))
        doing = _doing(leader, state, rank)
        ranks.append(wire.RankReport(rank, join.host, join.pid, doing, seconds))
    waits_as = "spare" if assembled else "waiting"
    spares = [
        wire.SpareReport(join.host, join.pid, waits_as, last_word(link))
        for link, join in leader.unseated.joins.items()
        if not leader.over
    ]
    return wire.Report(
        wire.VERSION,
        leader.me.name,
        leader.me.nnodes,
        state,
        assembled.id if assembled else None,
        (assembled or leader.me).attempt,
        ranks,
        to_ranges(leader.missing()),
        spares,
        response,
    )


def _doing(leader: SeatingLeader, state: str, rank: int) -> str:
    if leader.over:
        if leader.end is not None and leader.end.rank == rank:
            return leader.end.kind
        return "ended" if state == "ended" else "stopping"
    if leader.assembled is None:
        return "waiting"
    if call := leader.services.collectives.turn.calls.get(rank):
        return "finished" if call.op == "finish" else f"in {call.op}"
    is_excused = rank != 0 and leader.seats[rank].excused_until is not None
    return "excused" if is_excused else "running"
