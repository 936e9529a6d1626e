"""Looking up a name while a command line is checked, before the launcher's own `trio.run`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

T = TypeVar("T")

_PATIENCE_SECONDS = 20  # A resolver waits 5 s for each name server that is down.


def look_up(host: str, ask: Callable[[str], Awaitable[T]]) -> T:
    """Return `await ask(host)`. Raises `ValueError` if the resolver fails or takes too long."""

    async def ask_in_time() -> T:
        with trio.fail_after(_PATIENCE_SECONDS):
            return await ask(host)

    try:
        return trio.run(ask_in_time)
    except trio.TooSlowError:
        raise ValueError(f"cannot look up {host}: no answer in {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        cause = str(error.strerror).removeprefix(f"looking up {host}: ")
        raise ValueError(f"cannot look up {host}: {cause}") from None
