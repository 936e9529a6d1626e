"""OpenAI's request bodies, checked and turned into sequences. Unknown fields are ignored."""

import hashlib
import re
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import ApiError
from .model import Sequence

MAX_CHOICES = 128

_Positive = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(max_length=256)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Request(Struct, kw_only=True):
    model: str | None = None
    max_tokens: _Positive | None = None
    n: _Positive | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def prompts(self) -> list[tuple[object, int]]:
        """Each prompt, with its number of tokens. A token is a word."""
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
        prompts, limit, copies = self.prompts(), self.token_limit(), self.n or 1
        if len(prompts) * copies > MAX_CHOICES:
            raise ApiError(f"a request may have at most {MAX_CHOICES} choices", param="n")
        sequences = []
        for prompt, prompt_tokens in prompts:
            room = max_model_len - prompt_tokens
            if room < (limit or 1):
                raise ApiError(
                    f"This model's maximum context length is {max_model_len} tokens, but the "
                    f"prompt has {prompt_tokens} and the answer needs {limit or 1}. "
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


class CompletionRequest(Request, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]

    def prompts(self) -> list[tuple[object, int]]:
        is_single = isinstance(self.prompt, str) or all(isinstance(p, int) for p in self.prompt)
        prompts: list[tuple[object, int]] = []
        for prompt in [self.prompt] if is_single else self.prompt:
            if isinstance(prompt, int):
                raise ApiError("prompt mixes token ids with whole prompts", param="prompt")
            prompts.append((prompt, len(prompt.split() if isinstance(prompt, str) else prompt)))
        return prompts

    def token_limit(self) -> int:
        return self.max_tokens or 16


class ContentPart(Struct):
    text: str = "<media>"


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None

    def text(self) -> str:
        if isinstance(self.content, list):
            return " ".join(part.text for part in self.content)
        return self.content or ""


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: _Positive | None = None

    def prompts(self) -> list[tuple[object, int]]:
        turns = [(message.role, message.text()) for message in self.messages]
        return [(turns, sum(1 + len(text.split()) for _, text in turns))]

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


_R = TypeVar("_R", bound=Request)


def parse(body: bytes, kind: type[_R]) -> _R:
    try:
        request = msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `)([^`]+)`$", str(error))
        raise ApiError(str(error), kind="Bad Request", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"the request body is not valid JSON: {error}"
        raise ApiError(message, kind="Bad Request") from None
    return request
