"""One rank's part in each decoding step: a broadcast of the batch, then a gather of the shares."""

from typing import Any, NoReturn

import trio

from trio_replica import Replica

from . import model
from .faults import Faults

_SHARES_PER_STEP = 80_000  # at 11 bytes each, within the 1 MiB that a collective may return


class Shard:
    def __init__(self, replica: Replica, token_time: float, faults: Faults) -> None:
        self.max_batch = _SHARES_PER_STEP // replica.nnodes
        self._replica = replica
        self._token_time = token_time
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
            await trio.sleep(self._token_time)
        shares = model.forward(step["states"], self._replica.rank, self._replica.nnodes)
        return await self._replica.all_gather(shares)
