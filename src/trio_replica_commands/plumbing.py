"""Small things that any program needs."""

from trio_replica import printable

MAX_PORT = 65535


def clip(text: str, limit: int) -> str:
    """Make `text` fit for a message: valid Unicode, of at most `limit` characters."""
    valid = text[: limit + 1].encode(errors="backslashreplace").decode()
    return valid if len(valid) <= limit else f"{valid[: limit - 3]}..."


def quoted(value: object) -> str:
    """Someone's input, for a message: escaped, and short whatever its size."""
    return clip(ascii(value), 100)


def sentence(start: str, detail: str) -> str:
    """`detail` may come from a peer, so it may be unsafe, empty or have a full stop of its own."""
    text = f"{start}: {printable(detail).strip()}".removesuffix(": ")
    return text if text.endswith((".", "!", "?")) else f"{text}."


def leaves(error: BaseException) -> list[BaseException]:
    """Every exception in `error` that is not itself a group, in order."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for inner in error.exceptions for leaf in leaves(inner)]
