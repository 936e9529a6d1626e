"""OpenAI's response bodies: whole answers and server-sent events."""

import time
import uuid
from typing import Any

import msgspec

from .model import Sequence
from .requests import ChatRequest, Request
from .scheduler import Delta

EVENT_STREAM = "text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class Answer:
    """Renders the answer to one request, with `whole`, or `opening`, `chunks` and `closing`."""

    def __init__(self, request: Request, model: str, sequences: list[Sequence]) -> None:
        self._chat = isinstance(request, ChatRequest)
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._sequences = sequences
        self._copies = request.n or 1
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, texts: list[str]) -> bytes:
        choices = []
        for index, (sequence, text) in enumerate(zip(self._sequences, texts, strict=True)):
            message = {"role": "assistant", "content": text}
            content = {"message": message} if self._chat else {"text": text}
            choices.append(_choice(index, content, sequence.finish_reason))
        return msgspec.json.encode({**self._envelope, "choices": choices, "usage": self._usage()})

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        indexes = range(len(self._sequences) if self._chat else 0)
        return b"".join(self._chunk([_choice(index, role, None)]) for index in indexes)

    def chunks(self, deltas: list[Delta]) -> bytes:
        chunks = []
        for index, text, finish_reason in deltas:
            content = {"delta": {"content": text}} if self._chat else {"text": text}
            chunks.append(self._chunk([_choice(index, content, finish_reason)]))
        return b"".join(chunks)

    def closing(self) -> bytes:
        usage = self._chunk([], self._usage()) if self._include_usage else b""
        return usage + DONE

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        chunk = {**self._envelope, "choices": choices}
        if self._include_usage:
            chunk["usage"] = usage
        return event(msgspec.json.encode(chunk))

    def _usage(self) -> dict[str, int]:
        # A prompt counts once, however many choices were made from it.
        prompt = sum(sequence.prompt_tokens for sequence in self._sequences) // self._copies
        completion = sum(sequence.tokens for sequence in self._sequences)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
