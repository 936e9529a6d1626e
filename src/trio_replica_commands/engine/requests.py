"""Request bodies: reading them, checking them and turning them into sequences.

Unknown fields are ignored.
"""

import hashlib
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import trio
from msgspec import Meta, Struct

from ..http import Exchange
from .dialects import ApiError
from .model import Sequence

T = TypeVar("T")

_SMALL_BYTES = 16 * 1024
MAX_CHOICES = 128

_NOT_EMPTY = Meta(min_length=1)
Positive = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(max_length=256)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=16)]
_ModelName = Annotated[str, Meta(max_length=1024)]  # Every chunk of an answer repeats it.
# A body may hold a million of these. The garbage collector looks at a tuple of numbers only once.
TokenIds = tuple[int, ...]


class BodyReader:
    """Reads large requests without starving everything else.

    A body of 4 MB takes up to half a second to parse, and no other task runs meanwhile. If a
    hundred were parsed in a row, the other ranks would take this one for dead. A thread would not
    help, since the JSON decoder holds the interpreter's lock. So large bodies take turns, and after
    each one the event loop gets as much time for other work as that body took.
    """

    def __init__(self) -> None:
        self._turn = trio.Lock()
        self._next_turn_at = -math.inf

    async def read(self, exchange: Exchange, parse: Callable[[bytes], T]) -> T:
        """`parse` should return only what the answer needs, so that the rest can be freed."""
        if exchange.body_size <= _SMALL_BYTES:
            return parse(exchange.take_body())
        async with self._turn:
            await trio.sleep_until(self._next_turn_at)
            began = trio.current_time()
            try:
                return parse(exchange.take_body())
            finally:
                ended = trio.current_time()
                self._next_turn_at = ended + (ended - began)


def parse(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `)([^`]+)`$", str(error))
        raise ApiError(str(error), kind="Bad Request", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"the request body is not valid JSON: {error}"
        raise ApiError(message, kind="Bad Request") from None


# OpenAI's requests


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(Struct, kw_only=True):
    model: _ModelName | None = None
    max_tokens: Positive | None = None
    n: Positive | None = None
    seed: int | None = None
    stop: Stops | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def prompts(self, most: int) -> list[tuple[object, int]]:
        """Each prompt, with its number of tokens. Counting may stop once it is past `most`."""
        raise NotImplementedError

    def token_limit(self) -> int | None:
        """How many tokens to generate, or `None` to let the model end by itself."""
        raise NotImplementedError

    def check_strictly(self, served_names: tuple[str, ...]) -> None:
        """Refuse what vLLM refuses and SGLang lets pass."""
        check_model(self.model, served_names)
        if self.stream_options not in (None, StreamOptions()) and not self.stream:
            message = "stream_options needs stream=true"
            raise ApiError(message, kind="Bad Request", param="stream_options")

    def sequences(self, model: str, max_model_len: int) -> list[Sequence]:
        prompts, limit, copies = self.prompts(max_model_len), self.token_limit(), self.n or 1
        _check_choices(len(prompts) * copies)
        sequences = []
        for prompt, prompt_tokens in prompts:
            room = max_model_len - prompt_tokens
            if room < (limit or 1):
                count = prompt_tokens if room >= 0 else "more than that"
                raise ApiError(
                    f"This model's maximum context length is {max_model_len} tokens, but the "
                    f"prompt has {count} and the answer needs {limit or 1}. "
                    "Shorten the prompt or lower max_tokens.",
                )
            digest = hashlib.sha256(msgspec.json.encode(prompt, order="sorted")).hexdigest()
            sequences += [
                Sequence(
                    (model, digest, self.seed, copy),
                    prompt_tokens=prompt_tokens,
                    max_tokens=limit or room,
                    ends_itself=limit is None,
                    stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
                )
                for copy in range(copies)
            ]
        return sequences


def _count_words(text: str, most: int) -> int:
    """A token is a word."""
    return len(text.split(maxsplit=most))


def _check_choices(count: int) -> None:
    if count > MAX_CHOICES:
        raise ApiError(f"a request may have at most {MAX_CHOICES} choices", param="n")


class CompletionRequest(Request, kw_only=True):
    prompt: str | Annotated[list[str | int | TokenIds], _NOT_EMPTY]

    def prompts(self, most: int) -> list[tuple[object, int]]:
        is_single = isinstance(self.prompt, str) or set(map(type, self.prompt)) == {int}
        _check_choices(1 if is_single else len(self.prompt))
        prompts: list[tuple[object, int]] = []
        for prompt in [self.prompt] if is_single else self.prompt:
            if isinstance(prompt, int):
                raise ApiError("prompt mixes token ids with whole prompts", param="prompt")
            tokens = _count_words(prompt, most) if isinstance(prompt, str) else len(prompt)
            prompts.append((prompt, tokens))
        return prompts

    def token_limit(self) -> int:
        return self.max_tokens or 16


# A request may hold 300,000 of these two, and none can be part of a cycle.
class ContentPart(Struct, gc=False):
    text: str = "<media>"


class ChatMessage(Struct, gc=False):
    role: str
    content: str | list[ContentPart] | None = None

    def text(self) -> str:
        if isinstance(self.content, list):
            return " ".join(part.text for part in self.content)
        return self.content or ""


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[ChatMessage], _NOT_EMPTY]
    max_completion_tokens: Positive | None = None

    def prompts(self, most: int) -> list[tuple[object, int]]:
        turns = [(message.role, message.text()) for message in self.messages[: most + 1]]
        return [(turns, sum(1 + _count_words(text, most) for _, text in turns))]

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


def check_model(name: str | None, served_names: tuple[str, ...]) -> None:
    if name and name not in served_names:
        raise ApiError(
            f"The model `{name}` does not exist. This engine has: {', '.join(served_names)}",
            status=404,
            kind="NotFoundError",
            param="model",
        )


# vLLM's `/tokenize`


class TokenizeRequest(Struct):
    model: _ModelName | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None

    def words(self) -> list[str]:
        if self.prompt is not None:
            return self.prompt.split()
        if self.messages is None:
            raise ApiError("give a prompt or messages", kind="Bad Request", param="prompt")
        return [word for each in self.messages for word in (each.role, *each.text().split())]


# SGLang's `/generate`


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
            max_tokens=params.max_new_tokens or 128,
            n=params.n,
            seed=params.sampling_seed,
            stop=params.stop,
            stream=self.stream,
        )

    def is_batch(self) -> bool:
        has_many = isinstance(self.text, list) or isinstance((self.input_ids or [0])[0], tuple)
        return has_many or (self.sampling_params or SamplingParams()).n not in (None, 1)
