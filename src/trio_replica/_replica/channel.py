"""`Channel` and `Message`. Their rules are in `_services/channels.py`.

Every call waits until it can complete, and then completes in one step, with no cancellation
point after it. So a call that was cancelled has done nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, Self, final

import msgspec
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._errors import ReplicaError, no_channels
from .._services.channels import REPLIES, ranks_without_channels
from .._services.pacing import has_room, send_to_leader
from .._util.text import to_ranges
from .._wire import limits
from .._wire import messages as wire
from .._wire.values import TooLarge, json_encode, json_size
from .session import Session, raise_ended, read_waiting_if_one_peer

_THE_CONNECTION = "the connection"


class Outbox:
    """Where a rank's `send`, `ask` and `reply` wait for room, first come, first served.

    A message needs room twice: in its account with each addressee, and on the connection. If every
    waiting task simply tried again whenever there was room, a busy one would always take it. A send
    to several ranks would fare worst, since they would never all have room at once. So a sender
    holds a lock for each account while it waits, and only then joins the queue for the connection.
    One that waits for a rank which does not read therefore holds up no other channel.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._locks = defaultdict[Hashable, trio.StrictFIFOLock](trio.StrictFIFOLock)

    async def post(self, channel: str | None, to: list[int], value: object, ask: int = 0) -> None:
        """`to` is sorted, so all senders take the locks in the same order."""
        session, rules = self._session, self._session.rules
        mailbox, encoded = rules.services.mailbox, _encode(value, to)
        if lacking := ranks_without_channels(rules, to):
            raise no_channels(lacking)
        await checkpoint_if_cancelled()
        held: list[trio.StrictFIFOLock] = []
        try:
            for rank in to:
                held.append(await self._acquire((channel, rank)))
            await session.wait_until(lambda: rules.end or mailbox.has_room(channel, to), channel)
            held.append(await self._acquire(_THE_CONNECTION))
            await session.wait_until(lambda: rules.end or has_room(rules))
        finally:
            for lock in held:
                lock.release()
        read_waiting_if_one_peer(session)
        if rules.end is not None:
            await raise_ended(session)
        mailbox.post(rules, channel, to, encoded, ask, trio.current_time())
        session.perform()
        await cancel_shielded_checkpoint()

    async def _acquire(self, what: Hashable) -> trio.StrictFIFOLock:
        lock = self._locks[what]
        if lock.locked():
            await lock.acquire()
        else:
            lock.acquire_nowait()  # A checkpoint for each addressee would be slow.
        return lock


@final
class Message:
    """What `Channel.receive` returns.

    Attributes:
        sender: The rank that sent it.
        value: A copy of what that rank sent.
    """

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
        """Answer the `ask` that sent this message. If this is cancelled, it may be called again.

        A reply to an `ask` that was cancelled is dropped.

        Raises:
            RuntimeError: `wants_reply` is false.
            TypeError, ValueError, RankLost, trio.ClosedResourceError: As for `Channel.send`.
        """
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

    Messages from one sender arrive once and in order. Whatever was sent before a collective is
    there after it. Iterating receives until the replica has finished::

        if replica.is_leader:
            await replica.channel("steps").send({"step": 1})
        else:
            async for message in replica.channel("steps"):
                print(message.sender, message.value)

    This is for control traffic. All of it passes through the leader, and a connection carries
    about 24 KiB for each round trip.

    An addressee has room for 256 KiB of unread messages from each sender on each channel, and each
    message counts for its size plus 128 bytes. Above 64 ranks the room shrinks, down to 16 KiB from
    1,024 ranks on. While any is left, a message of any size is sent. If two ranks fill each other's
    room before either reads, both wait for ever, so read in a separate task.

    A message that is sent while this rank waits in `Replica.finish` is dropped if the replica
    finishes before it reaches the leader. A block that ends without `finish` first writes out what
    it has sent.
    """

    def __init__(self, session: Session, outbox: Outbox, name: str) -> None:
        self._session = session
        self._outbox = outbox
        self._name = name

    def __repr__(self) -> str:
        return f"<Channel {self._name!r}>"

    @property
    def name(self) -> str:
        """The name that was given to `Replica.channel`."""
        return self._name

    @enable_ki_protection
    async def send(self, value: object, *, to: int | Iterable[int] | None = None) -> None:
        """Wait until every addressee has room, and then send `value` to them all.

        An addressee that does not read makes this wait, and holds up no other channel. Sends go
        first come, first served, so one that waits for one of several addressees also keeps later
        sends on this channel from the others. If this is cancelled, it has sent nothing to anybody.

        Args:
            value: JSON of up to 1 MiB, under the same rules as for `Replica.all_gather`.
            to: A rank, which may be this one, several ranks, or `None` for all the others.

        Raises:
            TypeError, ValueError: `value` or `to` is wrong. Nothing was sent.
            ReplicaError: An addressee does not offer channels.
            RankLost: The replica has failed, and the caller is shielded from the cancellation.
            trio.ClosedResourceError: The replica has ended in another way, or the block is over.
        """
        await self._outbox.post(self._name, self._addressees(to), value)

    @enable_ki_protection
    async def ask(self, value: object, *, to: int | Iterable[int] | None = None) -> dict[int, Any]:
        """Send `value`, and return each addressee's `Message.reply`, by rank.

        This takes and raises what `send` does. It has no deadline of its own. If it is cancelled,
        the question may have been sent, and the replies are dropped.
        """
        session, rules = self._session, self._session.rules
        mailbox, addressees = rules.services.mailbox, self._addressees(to)
        question = mailbox.open_question(addressees)
        try:
            await self._outbox.post(self._name, addressees, value, question.number)
            await session.wait_until(lambda: not question.unanswered or rules.end, question.number)
        finally:
            mailbox.close_question(question)
        if question.unanswered:
            await raise_ended(session)
        return {rank: _decode(question.replies[rank], rank) for rank in addressees}

    @enable_ki_protection
    async def receive(self) -> Message:
        """Wait for the next message from any rank. If this is cancelled, no message is lost.

        Raises:
            trio.EndOfChannel: The replica has finished, and everything has been read.
            ReplicaError: A worker that does not use this library sent a value that cannot be read.
                That message is dropped.
            RankLost, trio.ClosedResourceError: As for `send`.
        """
        session, rules, name = self._session, self._session.rules, self._name
        mailbox = rules.services.mailbox
        await checkpoint_if_cancelled()
        await session.wait_until(lambda: mailbox.has_unread(name) or rules.end, name)
        if not mailbox.has_unread(name):
            if not rules.finished:
                await raise_ended(session)
            await trio.lowlevel.checkpoint()
            raise trio.EndOfChannel
        delivery, credit = mailbox.take(name)
        if credit is not None:
            read_waiting_if_one_peer(session)
            if rules.end is None:
                send_to_leader(rules, credit, trio.current_time())
                session.perform()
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
        me = self._session.rules.me
        if to is None:
            return [rank for rank in range(me.nnodes) if rank != me.rank]
        ranks = list(to) if isinstance(to, Iterable) and not isinstance(to, str | bytes) else [to]
        for rank in ranks:
            if not isinstance(rank, int) or isinstance(rank, bool):
                raise TypeError(f"`to` must be a rank, several ranks or None, but has {rank!r}")
            if not 0 <= rank < me.nnodes:
                raise ValueError(f"`to` must have ranks from 0 to {me.nnodes - 1}, not {rank}")
        return sorted({int(rank) for rank in ranks})


def _encode(value: object, to: list[int]) -> msgspec.Raw:
    # Thousands of scattered addressees take up part of the line too.
    naming = json_size(to_ranges(to)) if len(to) > 1 else 0
    limit = limits.MAX_RESULT_BYTES - max(naming - limits.MAX_ADDRESSEE_BYTES, 0)
    try:
        return json_encode(value, limit)
    except TooLarge as error:
        advice = "Send it in parts, or send a path or an address instead."
        raise ValueError(f"{error}. {advice}") from None


def _decode(value: msgspec.Raw, sender: int) -> Any:
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ReplicaError(
            f"rank {sender} sent a value that cannot be read ({error}). "
            "Check that all ranks run compatible releases."
        ) from None
