"""The routes that generate text: from a request's body to the last byte of its answer."""

import io
from collections.abc import Callable
from functools import partial

import msgspec

from trio_replica_commands.http import JSON, Exchange

from . import requests, responses
from .errors import ApiError, EngineFailed, render_error
from .health import SHUTTING_DOWN, Status
from .native import GenerateRequest, NativeAnswer
from .reading import BodyReader
from .requests import ChatRequest, CompletionRequest, Request
from .responses import OpenAIAnswer
from .scheduler import Generation, Scheduler
from .settings import EngineSettings

Answer = OpenAIAnswer | NativeAnswer


class Generating:
    def __init__(
        self, settings: EngineSettings, status: Status, scheduler: Scheduler, reader: BodyReader
    ) -> None:
        self._settings = settings
        self._status = status
        self._scheduler = scheduler
        self._reader = reader

    async def complete(self, exchange: Exchange) -> None:
        await self._answer(exchange, partial(self._prepare, CompletionRequest))

    async def chat(self, exchange: Exchange) -> None:
        await self._answer(exchange, partial(self._prepare, ChatRequest))

    async def generate(self, exchange: Exchange) -> None:
        try:
            await self._answer(exchange, self._prepare_native)
        except ApiError as error:
            if error.kind != "BadRequestError":
                raise
            # A request that is well formed but impossible gets a shape of its own on this route.
            body = msgspec.json.encode({"error": {"message": error.message}})
            await exchange.respond(error.status, body, JSON)

    def _prepare(self, kind: type[Request], body: bytes) -> Answer:
        settings, request = self._settings, requests.parse(body, kind)
        if settings.behaviour.checks_requests_strictly:
            request.check_strictly(settings.served_names)
        return OpenAIAnswer(
            request,
            request.model or settings.served_names[0],
            request.sequences(settings.model, settings.max_model_len),
            running_usage_needs_include=settings.behaviour.running_usage_needs_include,
        )

    def _prepare_native(self, body: bytes) -> Answer:
        settings, request = self._settings, requests.parse(body, GenerateRequest)
        sequences = request.as_completion().sequences(settings.model, settings.max_model_len)
        return NativeAnswer(request, sequences)

    async def _answer(self, exchange: Exchange, prepare: Callable[[bytes], Answer]) -> None:
        if self._status.draining and not self._settings.behaviour.serves_while_draining:
            raise EngineFailed(SHUTTING_DOWN)
        with self._scheduler.expect_request():
            answer = await self._reader.read(exchange, prepare)
        with self._scheduler.generate(answer.sequences, streaming=answer.streaming) as generation:
            if answer.streaming:
                await self._stream(exchange, generation, answer)
                return
            texts = [io.StringIO() for _ in answer.sequences]
            async for deltas in generation:
                for delta in deltas:
                    texts[delta.choice].write(delta.text)
            await exchange.respond(200, answer.whole([text.getvalue() for text in texts]), JSON)

    async def _stream(self, exchange: Exchange, generation: Generation, answer: Answer) -> None:
        await exchange.start_stream(responses.EVENT_STREAM)
        try:
            opening = answer.opening()  # sent with the first token, which is what clients time
            async for deltas in generation:
                await exchange.send(opening + answer.chunks(deltas))
                opening = b""
        except EngineFailed as error:
            # As in vLLM, the stream ends as usual, which fools a client that skips this event.
            _, body = render_error(self._settings.dialect, error)
            await exchange.send(responses.event(body) + responses.DONE, last=True)
            raise
        await exchange.send(answer.closing(), last=True)
