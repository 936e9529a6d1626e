"""An observer's question for the leader's program. No rank depends on any of this.

A `report` has only what the protocol knows. For anything else, such as where a job's processes are
stuck, a `query` carries a question. The leader then holds the report back until its program
has answered, and sends the two together.

That lets an outsider make the program work, and read what it says. So the outsider must have
proved who it is, only a few may wait, and none may wait for long. An asker
that gets no answer still gets its report, with the reason in place of the answer.

An asker stays in the `Lobby` while it waits, so it takes no more room than any other stranger,
and the leader's goodbye does not wait for it.
"""

import math
from typing import NamedTuple

from . import messages as wire
from .effects import Peer
from .leader import LeaderPhase
from .limits import MAX_WAITING_QUESTIONS
from .timers import QUESTION_SECONDS

# The reports that are now to be sent: to whom, and with what in response to its question.
Responses = list[tuple[Peer, wire.Response | None]]

_UNTRUSTED = (
    "it has no secret and demands no client certificate, so it cannot tell who asks. Start the "
    "replica with a secret, or with TLS and client certificates"
)
_ASSEMBLING = "the replica is still assembling. Ask again when it is running"
_ENDED = "the replica has ended"
_NOT_ANSWERING = "its program is not answering questions"
_CROWDED = f"{MAX_WAITING_QUESTIONS} questions are waiting already. Ask again later"
_OVERDUE = f"its program had no answer within {QUESTION_SECONDS:g} s"


class Asker(NamedTuple):
    question: str
    deadline: float


class Questions:
    def __init__(self, checks_diallers: bool) -> None:
        """`checks_diallers` says that every peer has shown the secret or a client certificate."""
        self._checks_diallers = checks_diallers
        self.answering = False  # Whether the program is there to answer.
        self.waiting: dict[Peer, Asker] = {}  # Oldest first, which is the order of answering.

    def ask(self, peer: Peer, question: str, phase: LeaderPhase, now: float) -> Responses:
        """A `query` has come. If nothing is returned, it waits."""
        if not question:
            return [(peer, None)]
        if problem := self._why_not(phase):
            return [(peer, wire.Response(problem=problem))]
        self.waiting[peer] = Asker(question, now + QUESTION_SECONDS)
        return []

    def _why_not(self, phase: LeaderPhase) -> str | None:
        if not self._checks_diallers:
            return _UNTRUSTED
        if phase is LeaderPhase.ASSEMBLING:
            return _ASSEMBLING
        if phase is LeaderPhase.ENDED:
            return _ENDED
        if not self.answering:
            return _NOT_ANSWERING
        return _CROWDED if len(self.waiting) >= MAX_WAITING_QUESTIONS else None

    def respond(self, peer: Peer, response: wire.Response) -> Responses:
        """A response for an asker that no longer waits is dropped."""
        return [(peer, response)] if self.waiting.pop(peer, None) else []

    def forget(self, peer: Peer) -> None:
        self.waiting.pop(peer, None)

    def start_answering(self) -> None:
        self.answering = True

    def stop_answering(self, phase: LeaderPhase) -> Responses:
        self.answering = False
        problem = _ENDED if phase is LeaderPhase.ENDED else _NOT_ANSWERING
        return self._dismiss(list(self.waiting), problem)

    @property
    def deadline(self) -> float:
        return min((asker.deadline for asker in self.waiting.values()), default=math.inf)

    def tick(self, now: float) -> Responses:
        overdue = [peer for peer, asker in self.waiting.items() if asker.deadline <= now]
        return self._dismiss(overdue, _OVERDUE)

    def _dismiss(self, peers: list[Peer], problem: str) -> Responses:
        for peer in peers:
            del self.waiting[peer]
        return [(peer, wire.Response(problem=problem)) for peer in peers]
