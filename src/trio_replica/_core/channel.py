"""`Channel` and `Message`. Their rules are in `_protocol/channels.py`.

Every call waits until it can complete, and then completes in one step, with no cancellation
point after it. So a call that was cancelled has done nothing.
"""

from collections.abc import Iterable
from typing import Any, Self, final

import msgspec
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._errors import ReplicaError
from .._protocol import messages as wire
from .._protocol.channels import REPLIES
from .outbox import Outbox
from .session import Session


@final
class Message:
    """What `Channel.receive` returns: a `value`, and the rank of its `sender`."""

    def __init__(self, outbox: Outbox, delivery: wire.Delivery) -> None:
        self.sender: int = delivery.sender
        self.value: Any = _decode(delivery.value, delivery.sender)
        self._outbox = outbox
        self._ask = delivery.ask
        self._replied = False

    def __repr__(self) -> str:
        return f"<Message from rank {self.sender}: {self.value!r}>"

    @property
    def wants_reply(self) -> bool:
        """Whether this came from `ask`, and has had no reply yet."""
        return bool(self._ask) and not self._replied

    @enable_ki_protection
    async def reply(self, value: object) -> None:
        """Answer the `ask` that sent this message."""
        if not self._ask:
            raise RuntimeError("this message came from send(), and only ask() takes a reply")
        if self._replied:
            raise RuntimeError("this message has had its reply already")
        self._replied = True  # Before waiting, in case another task replies meanwhile.
        try:
            await self._outbox.post(REPLIES, [self.sender], value, self._ask)
        except BaseException:
            self._replied = False
            raise


@final
class Channel:
    """Messages between the ranks, for any task at any time. `Replica.channel` makes it.

    `to` is a rank, several ranks, or `None` for all the others. A value is JSON, up to 1 MiB.
    Messages from one sender arrive once and in order.
    """

    def __init__(self, session: Session, outbox: Outbox, name: str) -> None:
        self._session = session
        self._outbox = outbox
        self._name = name

    def __repr__(self) -> str:
        return f"<Channel {self._name!r}>"

    @property
    def name(self) -> str:
        return self._name

    @enable_ki_protection
    async def send(self, value: object, *, to: int | Iterable[int] | None = None) -> None:
        """Wait until every addressee has room, and then send `value` to them all."""
        await self._outbox.post(self._name, self._addressees(to), value)

    @enable_ki_protection
    async def ask(self, value: object, *, to: int | Iterable[int] | None = None) -> dict[int, Any]:
        """Send `value`, and return each addressee's reply, by rank."""
        session, member = self._session, self._session.member
        addressees = self._addressees(to)
        question = member.mailbox.open_question(addressees)
        try:
            await self._outbox.post(self._name, addressees, value, question.number)
            await session.wait_until(lambda: not question.unanswered or member.end, question.number)
        finally:
            member.mailbox.close_question(question)
        if question.unanswered:
            await session.raise_ended()
        return {rank: _decode(question.replies[rank], rank) for rank in addressees}

    @enable_ki_protection
    async def receive(self) -> Message:
        """Raises `trio.EndOfChannel` once the replica has finished and all is read."""
        session, member, name = self._session, self._session.member, self._name
        await checkpoint_if_cancelled()
        await session.wait_until(lambda: member.mailbox.has_unread(name) or member.end, name)
        if not member.mailbox.has_unread(name):
            if not member.finished:
                await session.raise_ended()
            await trio.lowlevel.checkpoint()
            raise trio.EndOfChannel
        delivery, credit = member.mailbox.take(name)
        if credit:
            session.read_waiting_if_one_peer()
            session.act([] if member.end else credit)
        await cancel_shielded_checkpoint()
        return Message(self._outbox, delivery)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def _addressees(self, to: int | Iterable[int] | None) -> list[int]:
        me = self._session.member.me
        if to is None:
            return [rank for rank in range(me.nnodes) if rank != me.rank]
        ranks = list(to) if isinstance(to, Iterable) and not isinstance(to, str | bytes) else [to]
        for rank in ranks:
            if not isinstance(rank, int) or isinstance(rank, bool):
                raise TypeError(f"`to` must be a rank, several ranks or None, but has {rank!r}")
            if not 0 <= rank < me.nnodes:
                raise ValueError(f"`to` must have ranks from 0 to {me.nnodes - 1}, not {rank}")
        return sorted({int(rank) for rank in ranks})


def _decode(value: msgspec.Raw, sender: int) -> Any:
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ReplicaError(
            f"rank {sender} sent a value that cannot be read ({error}). "
            "Check that all ranks run compatible releases."
        ) from None
