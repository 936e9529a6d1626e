"""`Replica.answer_questions`: runs the handler. The rules are in `_protocol/questions.py`.

An outsider decides when the handler runs, and with what. It must not be able to end the replica
or hold it open that way. So the handler's exception goes to the asker and the log, and the handler
is cancelled as soon as nobody waits for its answer.
"""

from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from .._protocol import messages as wire
from .._protocol.effects import Peer
from .._protocol.leader_endpoint import LeaderEndpoint
from .._protocol.limits import MAX_ANSWER_BYTES, MAX_DETAIL_CHARS
from .._protocol.questions import Responses
from .._protocol.values import TooLarge, json_copy
from .._util.text import clip, describe_exception
from .._util.unwinding import Outcome
from .session import Session

Handler = Callable[[str], Awaitable[object]]


class Answerer:
    def __init__(self, session: Session, endpoint: LeaderEndpoint, handler: Handler) -> None:
        self._session = session
        self._endpoint = endpoint
        self._questions = endpoint.questions
        self._handler = handler

    async def run(self) -> None:
        """Answer one question after another, until the replica has ended."""
        session, questions = self._session, self._questions
        if questions.answering:
            raise trio.BusyResourceError("another task is already answering questions")
        try:
            questions.start_answering()
            while True:
                await session.wait_until(lambda: questions.waiting or session.member.end)
                if session.member.end:
                    return
                await self._answer(next(iter(questions.waiting)))
        finally:
            self._send(questions.stop_answering(self._endpoint.state.phase))

    async def _answer(self, asker: Peer) -> None:
        question = self._questions.waiting[asker].question
        outcome = Outcome()  # So that the nursery does not wrap the handler's `SystemExit`.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_when_unwanted, asker, nursery.cancel_scope)
            with outcome.catch(cancellation=False):
                if (response := await self._call_handler(question)) is not None:
                    self._send(self._questions.respond(asker, response))
            nursery.cancel_scope.cancel()
        outcome.raise_if(BaseException)

    async def _cancel_when_unwanted(self, asker: Peer, scope: trio.CancelScope) -> None:
        session, waiting = self._session, self._questions.waiting
        await session.wait_until(lambda: asker not in waiting or session.member.end)
        scope.cancel("nobody is waiting for the answer any more")

    async def _call_handler(self, question: str) -> wire.Response | None:
        try:
            answer = _copy_answer(await self._handler(question))
        except Exception as error:
            if self._session.member.end:  # Its channels have closed, say. That is not its fault.
                return None
            problem = clip(f"its program raised {describe_exception(error)}", MAX_DETAIL_CHARS)
            self._session.log.question_failed(question, problem)
            return wire.Response(problem=problem)
        return wire.Response(answer)

    @enable_ki_protection
    def _send(self, responses: Responses) -> None:
        if responses:
            self._session.perform(self._endpoint.send_reports(responses, trio.current_time()))


def _copy_answer(answer: object) -> object:
    try:
        return json_copy(answer, MAX_ANSWER_BYTES)
    except TooLarge as error:
        raise ValueError(
            f"the answer is at least {error.size} bytes, and the limit is {MAX_ANSWER_BYTES}"
        ) from None
