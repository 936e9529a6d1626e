"""Where a rank's `send`, `ask` and `reply` wait for room, first come, first served.

A message needs room twice: in its account with each addressee, and on the connection. If every
waiting task simply tried again whenever there was room, a busy one would always take it. A send to
several ranks would fare worst, since they would never all have room at once. So a sender holds a
lock for each account while it waits, and only then joins the queue for the connection. One that
waits for a rank which does not read therefore holds up no other channel.
"""

from collections import defaultdict
from collections.abc import Hashable

import msgspec
import trio

from .._errors import no_channels
from .._protocol import limits
from .._protocol import messages as wire
from .._protocol.values import TooLarge, json_encode, json_size
from .._util.text import to_ranges
from .session import Session

_THE_CONNECTION = "the connection"


class Outbox:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._locks = defaultdict[Hashable, trio.StrictFIFOLock](trio.StrictFIFOLock)

    async def post(self, channel: str | None, to: list[int], value: object, ask: int = 0) -> None:
        """`to` is sorted, so all senders take the locks in the same order."""
        session = self._session
        member, endpoint = session.member, session.endpoint
        encoded = _encode(value, to)
        lacking = member.lacking(wire.CHANNELS)
        if lacking and not set(to).isdisjoint(lacking):
            raise no_channels(set(to).intersection(lacking))
        await trio.lowlevel.checkpoint_if_cancelled()
        held: list[trio.StrictFIFOLock] = []
        try:
            for rank in to:
                held.append(await self._acquire((channel, rank)))
            await session.wait_until(
                lambda: member.end or member.mailbox.has_room(channel, to), channel
            )
            held.append(await self._acquire(_THE_CONNECTION))
            await session.wait_until(lambda: member.end or endpoint.has_room)
        finally:
            for lock in held:
                lock.release()
        session.read_waiting_if_one_peer()
        if member.end is not None:
            await session.raise_ended()
        session.act(member.mailbox.post(channel, to, encoded, ask))
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def _acquire(self, what: Hashable) -> trio.StrictFIFOLock:
        lock = self._locks[what]
        if lock.locked():
            await lock.acquire()
        else:
            lock.acquire_nowait()  # A checkpoint for each addressee would be slow.
        return lock


def _encode(value: object, to: list[int]) -> msgspec.Raw:
    # Thousands of scattered addressees take up part of the line too.
    naming = json_size(to_ranges(to)) if len(to) > 1 else 0
    limit = limits.MAX_RESULT_BYTES - max(naming - limits.MAX_ADDRESSEE_BYTES, 0)
    try:
        return json_encode(value, limit)
    except TooLarge as error:
        advice = "Send it in parts, or send a path or an address instead."
        raise ValueError(f"{error}. {advice}") from None
