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

from .._core.effects import Wake
from .._core.leader import Leader
from .._core.member import Member
from .._util.text import from_ranges, to_ranges
from .._wire import limits
from .._wire import messages as wire
from .._wire.losses import ProtocolError
from .pacing import pacer_of, send_to_leader, send_to_ranks

REPLIES: Final = None  # In place of a channel's name.


def allowance(nnodes: int) -> int:
    """Less in a large replica, where thousands may write to one rank that does not read."""
    return min(max(16 * limits.MIB // nnodes, 16 * limits.KIB), 256 * limits.KIB)


def ranks_without_channels(member: Member, ranks: Iterable[int]) -> set[int]:
    """A worker that was written in another language need not offer them."""
    assert member.assembled is not None
    lacking = member.assembled.lacking.get(wire.CHANNELS)
    return set(from_ranges(lacking)).intersection(ranks) if lacking else set()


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
    def __init__(self, nnodes: int) -> None:
        self._nnodes = nnodes
        self._sent = Accounts(nnodes)  # By channel and addressee.
        self._received = Accounts(nnodes)  # By channel and sender.
        self._names = ChannelNames()
        self._inboxes: dict[str, deque[wire.Delivery]] = defaultdict(deque)
        self._taken: dict[tuple[str | None, int], int] = {}  # Bytes that we owe credit for.
        self._questions: dict[int, Question] = {}
        self._questions_asked = 0

    # Sending

    def has_room(self, channel: str | None, to: Iterable[int]) -> bool:
        return all(self._sent.has_room((channel, rank)) for rank in to)

    def post(
        self, member: Member, channel: str | None, to: list[int], value: Raw, ask: int, now: float
    ) -> None:
        """Call this only when there is room. A reply gives the `ask` that it answers."""
        for rank in to:
            self._sent.charge((channel, rank), _cost(value))
        if to:
            send_to_leader(member, wire.Post(to_ranges(to), value, channel, ask), now)

    def open_question(self, to: list[int]) -> Question:
        self._questions_asked += 1
        question = Question(self._questions_asked, set(to))
        self._questions[question.number] = question
        return question

    def close_question(self, question: Question) -> None:
        """Replies that come after this are dropped."""
        del self._questions[question.number]

    # Receiving

    def receive(self, member: Member, message: wire.Delivery | wire.Credit, now: float) -> None:
        if isinstance(message, wire.Credit):
            self._sent.credit((message.channel, message.rank), message.size)
            member.effects.append(Wake(message.channel))
            return
        if message.sender >= self._nnodes:
            raise ProtocolError(f"a message from rank {message.sender}, which does not exist")
        self._names.add(message.sender, message.channel)
        self._received.charge((message.channel, message.sender), _cost(message.value))
        # A `Raw` keeps its whole line in memory, and only the value has been paid for.
        value = message.value.copy()
        if message.channel is REPLIES:
            if credit := self._credit_for(message):
                send_to_leader(member, credit, now)
            self._note_reply(member, message, value)
            return
        inbox = self._inboxes[message.channel]
        inbox.append(wire.Delivery(message.sender, value, message.channel, message.ask))
        if len(inbox) == 1:
            member.effects.append(Wake(message.channel))

    def _note_reply(self, member: Member, reply: wire.Delivery, value: Raw) -> None:
        question = self._questions.get(reply.ask)
        if question is not None and reply.sender in question.unanswered:
            question.unanswered.remove(reply.sender)
            question.replies[reply.sender] = value
            if not question.unanswered:
                member.effects.append(Wake(question.number))

    def has_unread(self, channel: str) -> bool:
        return bool(self._inboxes.get(channel))

    def take(self, channel: str) -> tuple[wire.Delivery, wire.Credit | None]:
        """Returns the next message, and any credit that is now to be sent."""
        delivery = self._inboxes[channel].popleft()
        return delivery, self._credit_for(delivery)

    def _credit_for(self, delivery: wire.Delivery) -> wire.Credit | None:
        account = delivery.channel, delivery.sender
        taken = self._taken.pop(account, 0) + _cost(delivery.value)
        if taken < self._received.least_credit:  # Too little to be worth a message yet.
            self._taken[account] = taken
            return None
        self._received.credit(account, taken)
        return wire.Credit(delivery.sender, taken, delivery.channel)


class Relay:
    """The leader checks every account too, so that a rank which overdraws gets the blame for it."""

    def __init__(self, nnodes: int) -> None:
        self._nnodes = nnodes
        self._accounts = Accounts(nnodes)  # By channel, sender and addressee.
        self._names = ChannelNames()

    def pass_on(
        self, leader: Leader, rank: int, message: wire.Post | wire.Credit, now: float
    ) -> None:
        if isinstance(message, wire.Credit):
            if rank != 0:
                pacer_of(leader, leader.seats[rank]).peer_credited(message)
            self._accounts.credit((message.channel, message.rank, rank), message.size)
            credit = wire.Credit(rank, message.size, message.channel)
            send_to_ranks(leader, [message.rank], credit, now)
            return
        to = from_ranges(message.to)
        if not to or to[-1] >= self._nnodes:
            raise ProtocolError("a message for no rank, or for one that does not exist")
        if ranks_without_channels(leader, (rank, *to)):
            raise ProtocolError("a message from or for a rank that did not announce channels")
        if len(message.value) > limits.MAX_RESULT_BYTES:
            raise ProtocolError(f"a `value` of over {limits.MAX_RESULT_BYTES} bytes")
        self._names.add(rank, message.channel)
        for addressee in to:
            self._accounts.charge((message.channel, rank, addressee), _cost(message.value))
        delivery = wire.Delivery(rank, message.value, message.channel, message.ask)
        send_to_ranks(leader, to, delivery, now)
