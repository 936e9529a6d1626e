"""Small things that any program needs."""

from collections.abc import Callable

import trio

from trio_replica import printable

MAX_PORT = 65535
_WRITE_SECONDS = 5  # A file may be on a shared file system that has stopped answering.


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


async def try_to_write(write: Callable[[], None]) -> str | None:
    """Run `write` in a thread, for a limited time. Return why it failed, or `None` if it worked."""
    try:
        with trio.fail_after(_WRITE_SECONDS):
            await trio.to_thread.run_sync(write, abandon_on_cancel=True)
    except OSError as error:
        return str(error.strerror)
    except trio.TooSlowError:
        return "it takes too long"
    return None


def align(rows: list[list[str]]) -> list[str]:
    """A table's lines."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
