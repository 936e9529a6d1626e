"""Reading large requests without starving everything else.

A body of 4 MB takes up to half a second to parse, and no other task runs meanwhile. If a hundred
were parsed in a row, the other ranks would take this one for dead. A thread would not help, since
the JSON decoder holds the interpreter's lock. So large bodies take turns, and after each one the
event loop gets as much time for other work as that body took.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import trio

from trio_replica_commands.http import Exchange

T = TypeVar("T")

_SMALL_BYTES = 16 * 1024


class BodyReader:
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
