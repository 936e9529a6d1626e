"""The routes that generate text: from a request's body to the last byte of its answer."""

from trio_replica._util.http import JSON, Exchange

from . import requests, responses
from .errors import ApiError, EngineFailed, render_error
from .health import SHUTTING_DOWN, Status
from .requests import ChatRequest, CompletionRequest, Request
from .scheduler import Generation, Scheduler
from .settings import EngineSettings


class Generating:
    def __init__(self, settings: EngineSettings, status: Status, scheduler: Scheduler) -> None:
        self._settings = settings
        self._status = status
        self._scheduler = scheduler

    async def complete(self, exchange: Exchange) -> None:
        await self._answer(exchange, CompletionRequest)

    async def chat(self, exchange: Exchange) -> None:
        await self._answer(exchange, ChatRequest)

    async def _answer(self, exchange: Exchange, kind: type[Request]) -> None:
        settings = self._settings
        request = requests.parse(exchange.body, kind)
        if settings.behaviour.checks_requests_strictly:
            request.check_strictly(settings.served_names)
        sequences = request.sequences(settings.model, settings.max_model_len)
        answer = responses.Answer(request, request.model or settings.served_names[0], sequences)
        if self._status.draining and not settings.behaviour.serves_while_draining:
            raise EngineFailed(SHUTTING_DOWN)
        with self._scheduler.generate(sequences) as generation:
            if request.stream:
                await self._stream(exchange, generation, answer)
                return
            pieces: list[list[str]] = [[] for _ in sequences]
            async for deltas in generation:
                for delta in deltas:
                    pieces[delta.choice].append(delta.text)
            await exchange.respond(200, answer.whole(["".join(each) for each in pieces]), JSON)

    async def _stream(
        self, exchange: Exchange, generation: Generation, answer: responses.Answer
    ) -> None:
        await exchange.start_stream(responses.EVENT_STREAM)
        try:
            opening = answer.opening()  # sent with the first token, which is what clients time
            async for deltas in generation:
                await exchange.send(opening + answer.chunks(deltas))
                opening = b""
        except ApiError as error:
            # As in vLLM, the stream ends as usual, which fools a client that skips this event.
            _, body = render_error(self._settings.dialect, error)
            await exchange.send(responses.event(body) + responses.DONE, last=True)
            raise
        await exchange.send(answer.closing(), last=True)
