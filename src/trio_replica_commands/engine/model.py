"""The "model": a linear congruential generator whose multiplier is split among the ranks.

A token needs every rank's share, as under tensor parallelism. The shares always sum to the same
multiplier, so the text does not depend on the number of nodes.
"""

import hashlib
import zlib
from array import array
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

import msgspec
import trio

from trio_replica import Replica

from .faults import Faults

FinishReason = Literal["stop", "length"]

_MODULUS = 2**32
_MULTIPLIER = 1664525
_INCREMENT = 1013904223
_VOCABULARY = 10_000
_SHARES_PER_STEP = 80_000  # at 11 bytes each, within the 1 MiB that a collective may return


def forward(states: list[int], rank: int, nnodes: int) -> list[int]:
    """One rank's share of the next state of each sequence."""
    weight = _MULTIPLIER * (rank + 1) // nnodes - _MULTIPLIER * rank // nnodes
    return [state * weight % _MODULUS for state in states]


def token_id(word: str) -> int:
    return zlib.crc32(word.encode()) % _VOCABULARY


class Sequence:
    """One answer in the making. Everything in `identity` changes its text, and nothing else."""

    def __init__(
        self,
        identity: object,
        *,
        prompt_tokens: int,
        max_tokens: int,
        ends_itself: bool = False,
        stop: Iterable[str] = (),
    ) -> None:
        self.state = int.from_bytes(hashlib.sha256(msgspec.json.encode(identity)).digest()[:4])
        self.prompt_tokens = prompt_tokens
        self.token_ids = array("H")
        self.matched_stop: str | None = None
        self.finish_reason: FinishReason | None = None
        self._max_tokens = max_tokens
        self._natural_length = 16 + self.state % 32 if ends_itself else None
        self._stop = [text for text in stop if text]
        self._withheld = ""

    @property
    def tokens(self) -> int:
        return len(self.token_ids)

    def advance(self, shares: Iterable[int]) -> str:
        """Make a token from every rank's share, and return the text that may now be shown."""
        self.state = (sum(shares) + _INCREMENT) % _MODULUS
        space = " " if self.tokens else ""
        self.token_ids.append(self.state * _VOCABULARY // _MODULUS)
        text = f"{self._withheld}{space}tok{self.token_ids[-1]:04}"

        stops = [(text.index(stop), stop) for stop in self._stop if stop in text]
        if stops:
            self.finish_reason = "stop"
            end, self.matched_stop = min(stops)
            return text[:end]
        if self.tokens in (self._natural_length, self._max_tokens):
            self.finish_reason = "stop" if self.tokens == self._natural_length else "length"
            return text
        # The end of the text may yet turn out to be the start of a stop string.
        shown = max(0, len(text) + 1 - max(map(len, self._stop), default=1))
        self._withheld = text[shown:]
        return text[:shown]


class Shard:
    """One rank's part in each step: a broadcast of the batch, then a gather of the shares."""

    def __init__(self, replica: Replica, faults: Faults) -> None:
        self.max_batch = _SHARES_PER_STEP // replica.nnodes
        self._replica = replica
        self._faults = faults
        self._answered = 0

    async def lead(self, states: list[int], answered: int) -> list[tuple[int, ...]]:
        """Run one step on every rank, and return each sequence's shares."""
        by_rank = await self._step({"states": states, "answered": answered})
        return list(zip(*by_rank, strict=True))

    async def follow(self) -> NoReturn:
        while True:
            await self._step(None)

    async def _step(self, order: dict[str, Any] | None) -> list[Any]:
        step = await self._replica.broadcast(order)
        self._faults.fire_on_requests(self._answered, step["answered"])
        self._answered = step["answered"]
        if step["states"]:
            await trio.sleep(self._faults.sim_token_time)
        shares = forward(step["states"], self._replica.rank, self._replica.nnodes)
        return await self._replica.all_gather(shares)
