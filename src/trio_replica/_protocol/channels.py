"""Channels: messages from any rank to any others, which cannot pile up without limit.

A rank `post`s a value to the leader, which sends each addressee a `delivery`. There is one path
from a sender to an addressee, so its messages arrive once and in order with no numbering.

The hard part is an addressee that does not read. TCP's own answer is to stop reading the
connection, but that would hold up the other channels, the beats and the verdict too. So a rank
always reads its connection, and it is the sender that waits. For each channel and addressee, the
sender keeps an account of the bytes that it has sent. When that reaches the allowance, it sends
no more. As the addressee's program takes messages, the addressee gives `credit` for them.

So a sender knows by itself whether there is room. It can wait first and then send in one step,
which is why a cancelled `send` has sent nothing.

A rank that waits in `ask` is not reading. If the replies shared the channel's account, unread
messages could keep them out for ever. So replies travel on no channel, with an account of their
own, and are credited as they arrive.

`Mailbox` is one rank's part, and `Relay` is the leader's. Neither looks inside a value.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Final

from msgspec import Raw, Struct

from .._util.text import from_ranges, to_ranges
from . import limits
from . import messages as wire
from .effects import TellLeader, Wake
from .losses import ProtocolError

REPLIES: Final = None  # In place of a channel's name.


def allowance(nnodes: int) -> int:
    """Less in a large replica, where thousands may write to one rank that does not read."""
    return min(max(16 * limits.MIB // nnodes, 16 * limits.KIB), 256 * limits.KIB)


def _cost(value: Raw) -> int:
    return len(value) + limits.MESSAGE_OVERHEAD_BYTES


class Accounts:
    """Bytes sent and not yet credited. The sender, the leader and the addressee each keep count."""

    def __init__(self, nnodes: int) -> None:
        self.allowance = allowance(nnodes)
        self.least_credit = self.allowance // 2
        self._owed: dict[Hashable, int] = {}

    def has_room(self, account: Hashable) -> bool:
        """Any room will do for any message. Otherwise one over the allowance could never go."""
        return self._owed.get(account, 0) < self.allowance

    def charge(self, account: Hashable, size: int) -> None:
        if not self.has_room(account):
            raise ProtocolError("a message for which there was no room")
        self._owed[account] = self._owed.get(account, 0) + size

    def credit(self, account: Hashable, size: int) -> None:
        owed = self._owed.get(account, 0)
        if not self.least_credit <= size <= owed:
            raise ProtocolError(f"a credit of {size} bytes, when {owed} were owed")
        self._owed[account] = owed - size


class ChannelNames:
    """The channels that each rank has sent on. Without a limit on those, accounts limit nothing."""

    def __init__(self) -> None:
        self._by_sender: dict[int, set[str]] = defaultdict(set)

    def add(self, sender: int, channel: str | None) -> None:
        if channel is not REPLIES:
            (names := self._by_sender[sender]).add(channel)
            if len(names) > limits.MAX_CHANNELS:
                raise ProtocolError(f"messages on more than {limits.MAX_CHANNELS} channels")


class Question(Struct):
    """An `ask` that is waiting for its replies."""

    number: int
    unanswered: set[int]
    replies: dict[int, Raw] = {}


class Mailbox:
    def __init__(self, me: wire.Join) -> None:
        self._me = me
        self._sent = Accounts(me.nnodes)  # By channel and addressee.
        self._received = Accounts(me.nnodes)  # By channel and sender.
        self._names = ChannelNames()
        self._inboxes: dict[str, deque[wire.Delivery]] = {}
        self._taken: dict[tuple[str | None, int], int] = {}  # Bytes that we owe credit for.
        self._questions: dict[int, Question] = {}
        self._questions_asked = 0

    # Sending

    def has_room(self, channel: str | None, to: Iterable[int]) -> bool:
        return all(self._sent.has_room((channel, rank)) for rank in to)

    def post(
        self, channel: str | None, to: list[int], value: Raw, ask: int = 0
    ) -> list[TellLeader]:
        """Call this only when there is room. A reply gives the `ask` that it answers."""
        for rank in to:
            self._sent.charge((channel, rank), _cost(value))
        return [TellLeader(wire.Post(to_ranges(to), value, channel, ask))] if to else []

    def open_question(self, to: list[int]) -> Question:
        self._questions_asked += 1
        question = Question(self._questions_asked, set(to))
        self._questions[question.number] = question
        return question

    def close_question(self, question: Question) -> None:
        """Replies that come after this are dropped."""
        del self._questions[question.number]

    # Receiving

    def receive(self, message: wire.Delivery | wire.Credit) -> list[TellLeader | Wake]:
        if isinstance(message, wire.Credit):
            self._sent.credit((message.channel, message.rank), message.size)
            return [Wake(message.channel)]
        if message.sender >= self._me.nnodes:
            raise ProtocolError(f"a message from rank {message.sender}, which does not exist")
        self._names.add(message.sender, message.channel)
        self._received.charge((message.channel, message.sender), _cost(message.value))
        # A `Raw` keeps its whole line in memory, and only the value has been paid for.
        value = message.value.copy()
        if message.channel is REPLIES:
            return [*self._give_credit(message), *self._note_reply(message, value)]
        if (inbox := self._inboxes.get(message.channel)) is None:
            inbox = self._inboxes[message.channel] = deque()
        inbox.append(wire.Delivery(message.sender, value, message.channel, message.ask))
        return [Wake(message.channel)] if len(inbox) == 1 else []

    def _note_reply(self, reply: wire.Delivery, value: Raw) -> list[Wake]:
        question = self._questions.get(reply.ask)
        if question is None or reply.sender not in question.unanswered:
            return []
        question.unanswered.remove(reply.sender)
        question.replies[reply.sender] = value
        return [] if question.unanswered else [Wake(question.number)]

    def has_unread(self, channel: str) -> bool:
        return bool(self._inboxes.get(channel))

    def take(self, channel: str) -> tuple[wire.Delivery, list[TellLeader]]:
        delivery = self._inboxes[channel].popleft()
        return delivery, self._give_credit(delivery)

    def _give_credit(self, delivery: wire.Delivery) -> list[TellLeader]:
        account = delivery.channel, delivery.sender
        taken = self._taken.pop(account, 0) + _cost(delivery.value)
        if taken < self._received.least_credit:  # Too little to be worth a message yet.
            self._taken[account] = taken
            return []
        self._received.credit(account, taken)
        return [TellLeader(wire.Credit(delivery.sender, taken, delivery.channel))]


class Relay:
    """The leader checks every account too, so that a rank which overdraws gets the blame for it."""

    def __init__(self, nnodes: int, without_channels: wire.Ranges) -> None:
        self._nnodes = nnodes
        self._without_channels = frozenset(from_ranges(without_channels))
        self._accounts = Accounts(nnodes)  # By channel, sender and addressee.
        self._names = ChannelNames()

    def pass_on(
        self, rank: int, message: wire.Post | wire.Credit
    ) -> tuple[tuple[int, ...], wire.Delivery | wire.Credit]:
        """Returns which ranks to tell, and what."""
        if isinstance(message, wire.Credit):
            self._accounts.credit((message.channel, message.rank, rank), message.size)
            return (message.rank,), wire.Credit(rank, message.size, message.channel)
        to = from_ranges(message.to)
        if not to or to[-1] >= self._nnodes:
            raise ProtocolError("a message for no rank, or for one that does not exist")
        if self._without_channels and not self._without_channels.isdisjoint((rank, *to)):
            raise ProtocolError("a message from or for a rank that did not announce channels")
        if len(message.value) > limits.MAX_RESULT_BYTES:
            raise ProtocolError(f"a `value` of over {limits.MAX_RESULT_BYTES} bytes")
        self._names.add(rank, message.channel)
        for addressee in to:
            self._accounts.charge((message.channel, rank, addressee), _cost(message.value))
        return to, wire.Delivery(rank, message.value, message.channel, message.ask)
