"""OpenAI's request bodies, checked and turned into sequences. Unknown fields are ignored."""

import hashlib
import re
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import ApiError
from .model import Sequence

MAX_CHOICES = 128

Positive = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(max_length=256)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=16)]
_ModelName = Annotated[str, Meta(max_length=1024)]  # Every chunk of an answer repeats it.
# A body may hold a million of these. The garbage collector looks at a tuple of numbers only once.
TokenIds = tuple[int, ...]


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
    prompt: str | Annotated[list[str | int | TokenIds], Meta(min_length=1)]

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
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None

    def prompts(self, most: int) -> list[tuple[object, int]]:
        turns = [(message.role, message.text()) for message in self.messages[: most + 1]]
        return [(turns, sum(1 + _count_words(text, most) for _, text in turns))]

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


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


def check_model(name: str | None, served_names: tuple[str, ...]) -> None:
    if name and name not in served_names:
        raise ApiError(
            f"The model `{name}` does not exist. This engine has: {', '.join(served_names)}",
            status=404,
            kind="NotFoundError",
            param="model",
        )


_R = TypeVar("_R", bound=Struct)


def parse(body: bytes, kind: type[_R]) -> _R:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `)([^`]+)`$", str(error))
        raise ApiError(str(error), kind="Bad Request", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"the request body is not valid JSON: {error}"
        raise ApiError(message, kind="Bad Request") from None
