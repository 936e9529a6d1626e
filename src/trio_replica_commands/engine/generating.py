"""The routes that generate text: from a request's body to the last byte of its answer.

An `Answer` renders one request's text: with `whole`, or with `opening`, `chunks` and `closing`.
"""

import io
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec

from ..http import JSON, Exchange
from .dialects import ApiError, EngineFailed, render_error
from .health import SHUTTING_DOWN, Status
from .requests import (
    BodyReader,
    ChatRequest,
    GenerateRequest,
    Request,
    StreamOptions,
    parse,
)
from .scheduler import Delta, Generation, Scheduler
from .settings import Settings

Answer: TypeAlias = "OpenAIAnswer | NativeAnswer"

_DONE = b"data: [DONE]\n\n"


@dataclass
class Generating:
    settings: Settings
    status: Status
    scheduler: Scheduler
    reader: BodyReader

    async def openai(self, kind: type[Request], exchange: Exchange) -> None:
        await self._answer(exchange, lambda body: OpenAIAnswer(parse(body, kind), self.settings))

    async def native(self, exchange: Exchange) -> None:
        try:
            await self._answer(
                exchange, lambda body: NativeAnswer(parse(body, GenerateRequest), self.settings)
            )
        except ApiError as error:
            if error.kind != "BadRequestError":
                raise
            # A request that is well formed but impossible gets a shape of its own on this route.
            body = msgspec.json.encode({"error": {"message": error.message}})
            await exchange.respond(error.status, body, JSON)

    async def _answer(self, exchange: Exchange, prepare: Callable[[bytes], Answer]) -> None:
        if self.status.draining and not self.settings.behaviour.serves_while_draining:
            raise EngineFailed(SHUTTING_DOWN)
        with self.scheduler.expect_request():
            answer = await self.reader.read(exchange, prepare)
        with self.scheduler.generate(answer.sequences, streaming=answer.streaming) as generation:
            if answer.streaming:
                await self._stream(exchange, generation, answer)
                return
            texts = [io.StringIO() for _ in answer.sequences]
            async for deltas in generation:
                for delta in deltas:
                    texts[delta.choice].write(delta.text)
            await exchange.respond(200, answer.whole([text.getvalue() for text in texts]), JSON)

    async def _stream(self, exchange: Exchange, generation: Generation, answer: Answer) -> None:
        await exchange.start_stream("text/event-stream; charset=utf-8")
        try:
            opening = answer.opening()  # sent with the first token, which is what clients time
            async for deltas in generation:
                await exchange.send(opening + answer.chunks(deltas))
                opening = b""
        except EngineFailed as error:
            # As in vLLM, the stream ends as usual, which fools a client that skips this event.
            _, body = render_error(self.settings.dialect, error)
            await exchange.send(_event(body) + _DONE, last=True)
            raise
        await exchange.send(answer.closing(), last=True)


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class OpenAIAnswer:
    """A completion's or a chat's. Each event of a stream has only the new text."""

    def __init__(self, request: Request, settings: Settings) -> None:
        if settings.behaviour.checks_requests_strictly:
            request.check_strictly(settings.options.served_names)
        self.sequences = request.sequences(settings.options.model, settings.options.max_model_len)
        self.streaming = bool(request.stream)
        self._chat = isinstance(request, ChatRequest)
        options = request.stream_options or StreamOptions()
        self._include_usage = bool(options.include_usage)
        self._running_usage = options.continuous_usage_stats and (
            self._include_usage or not settings.behaviour.running_usage_needs_include
        )
        self._copies = request.n or 1
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model or settings.options.served_names[0],
        }

    def whole(self, texts: list[str]) -> bytes:
        choices = []
        for index, (sequence, text) in enumerate(zip(self.sequences, texts, strict=True)):
            message = {"role": "assistant", "content": text}
            content = {"message": message} if self._chat else {"text": text}
            choices.append(_choice(index, content, sequence.finish_reason))
        return msgspec.json.encode(
            {**self._envelope, "choices": choices, "usage": self._total_usage()}
        )

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        indexes = range(len(self.sequences) if self._chat else 0)
        return b"".join(self._piece(Delta(index, "", 0, None), role) for index in indexes)

    def chunks(self, deltas: list[Delta]) -> bytes:
        if self._chat:
            return b"".join(self._piece(each, {"delta": {"content": each.text}}) for each in deltas)
        return b"".join(self._piece(each, {"text": each.text}) for each in deltas)

    def closing(self) -> bytes:
        usage = self._chunk([], self._total_usage()) if self._include_usage else b""
        return usage + _DONE

    def _piece(self, delta: Delta, content: dict[str, Any]) -> bytes:
        prompt_tokens = self.sequences[delta.choice].prompt_tokens
        usage = _usage(prompt_tokens, delta.tokens) if self._running_usage else None
        return self._chunk([_choice(delta.choice, content, delta.finish_reason)], usage)

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        chunk = {**self._envelope, "choices": choices}
        if self._include_usage or usage:
            chunk["usage"] = usage
        return _event(msgspec.json.encode(chunk))

    def _total_usage(self) -> dict[str, int]:
        # A prompt counts once, however many choices were made from it.
        prompt = sum(sequence.prompt_tokens for sequence in self.sequences) // self._copies
        completion = sum(sequence.tokens for sequence in self.sequences)
        return _usage(prompt, completion)


def _usage(prompt: int, completion: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


class NativeAnswer:
    """That of SGLang's `/generate`. Each event of a stream repeats all the text so far."""

    def __init__(self, request: GenerateRequest, settings: Settings) -> None:
        options = settings.options
        self.sequences = request.as_completion().sequences(options.model, options.max_model_len)
        self.streaming = bool(request.stream)
        self._is_batch = request.is_batch()
        self._ids = [uuid.uuid4().hex for _ in self.sequences]
        self._texts = [""] * len(self.sequences)

    def whole(self, texts: list[str]) -> bytes:
        results = [
            self._result(Delta(index, text, sequence.tokens, sequence.finish_reason), text)
            for index, (sequence, text) in enumerate(zip(self.sequences, texts, strict=True))
        ]
        return msgspec.json.encode(results if self._is_batch else results[0])

    def opening(self) -> bytes:
        return b""

    def chunks(self, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self._texts[delta.choice] += delta.text
        events = []
        # A client that has fallen behind needs only the latest event of each choice.
        for index, delta in {delta.choice: delta for delta in deltas}.items():
            result = self._result(delta, self._texts[index])
            if self._is_batch:
                result["index"] = index
            events.append(_event(msgspec.json.encode(result)))
        return b"".join(events)

    def closing(self) -> bytes:
        return _DONE

    def _result(self, delta: Delta, text: str) -> dict[str, Any]:
        sequence = self.sequences[delta.choice]
        reasons = {
            None: None,
            "length": {"type": "length", "length": delta.tokens},
            "stop": {"type": "stop", "matched": sequence.matched_stop},
        }
        return {
            "text": text,
            "output_ids": sequence.token_ids[: delta.tokens].tolist(),
            "meta_info": {
                "id": self._ids[delta.choice],
                "finish_reason": reasons[delta.finish_reason],
                "prompt_tokens": sequence.prompt_tokens,
                "completion_tokens": delta.tokens,
                "cached_tokens": 0,
            },
        }
