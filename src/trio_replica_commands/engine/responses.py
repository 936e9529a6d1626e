"""OpenAI's response bodies: whole answers and server-sent events."""

import time
import uuid
from typing import Any

import msgspec

from .model import Sequence
from .requests import ChatRequest, Request, StreamOptions
from .scheduler import Delta

EVENT_STREAM = "text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class OpenAIAnswer:
    """Renders the answer to one request, with `whole`, or `opening`, `chunks` and `closing`."""

    def __init__(
        self,
        request: Request,
        model: str,
        sequences: list[Sequence],
        *,
        running_usage_needs_include: bool,
    ) -> None:
        self.sequences = sequences
        self.streaming = bool(request.stream)
        self._chat = isinstance(request, ChatRequest)
        options = request.stream_options or StreamOptions()
        self._include_usage = bool(options.include_usage)
        self._running_usage = options.continuous_usage_stats and (
            self._include_usage or not running_usage_needs_include
        )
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
        return b"".join(
            self._piece(d, {"delta": {"content": d.text}} if self._chat else {"text": d.text})
            for d in deltas
        )

    def closing(self) -> bytes:
        usage = self._chunk([], self._total_usage()) if self._include_usage else b""
        return usage + DONE

    def _piece(self, delta: Delta, content: dict[str, Any]) -> bytes:
        prompt_tokens = self.sequences[delta.choice].prompt_tokens
        usage = _usage(prompt_tokens, delta.tokens) if self._running_usage else None
        return self._chunk([_choice(delta.choice, content, delta.finish_reason)], usage)

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        chunk = {**self._envelope, "choices": choices}
        if self._include_usage or usage:
            chunk["usage"] = usage
        return event(msgspec.json.encode(chunk))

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
