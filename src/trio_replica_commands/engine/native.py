"""SGLang's own `/generate`: its request, and its answer."""

import uuid
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from .errors import ApiError
from .model import Sequence
from .requests import CompletionRequest, Positive, Stops, TokenIds
from .responses import DONE, event
from .scheduler import Delta

_NOT_EMPTY = Meta(min_length=1)
_DEFAULT_TOKENS = 128


class SamplingParams(Struct):
    max_new_tokens: Positive | None = None
    n: Positive | None = None
    sampling_seed: int | None = None
    stop: Stops | None = None


class GenerateRequest(Struct):
    text: str | Annotated[list[str], _NOT_EMPTY] | None = None
    input_ids: Annotated[list[int | TokenIds], _NOT_EMPTY] | None = None
    sampling_params: SamplingParams | None = None
    stream: bool | None = None

    def as_completion(self) -> CompletionRequest:
        if (self.text is None) == (self.input_ids is None):
            raise ApiError("give either text or input_ids")
        prompt: Any = self.input_ids or self.text
        params = self.sampling_params or SamplingParams()
        return CompletionRequest(
            prompt=prompt,
            max_tokens=params.max_new_tokens or _DEFAULT_TOKENS,
            n=params.n,
            seed=params.sampling_seed,
            stop=params.stop,
            stream=self.stream,
        )

    def is_batch(self) -> bool:
        has_many = isinstance(self.text, list) or isinstance((self.input_ids or [0])[0], tuple)
        return has_many or (self.sampling_params or SamplingParams()).n not in (None, 1)


class NativeAnswer:
    """Each event of a stream repeats all the text so far."""

    def __init__(self, request: GenerateRequest, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.streaming = bool(request.stream)
        self._is_batch = request.is_batch()
        self._ids = [uuid.uuid4().hex for _ in sequences]
        self._texts = [""] * len(sequences)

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
            events.append(event(msgspec.json.encode(result)))
        return b"".join(events)

    def closing(self) -> bytes:
        return DONE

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
