"""Every message of one assembly, and the promises about channels, checked as things happen.

It sees only what the ranks' programs see, and how much their kernels hold. The numbers restate
the documented limits, and so are not imported from the library.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field

import trio

from tests.programs import promises
from tests.programs.faults.allowances import WINDOW, after
from tests.programs.faults.history import NEVER
from tests.programs.promises import require

ALLOWANCE = 256 * 1024  # the most that an addressee leaves unread before its sender must wait
REPLIES = None  # in place of a channel's name
_SHORT_LINES = 4096  # beats, pings and the like, and what surrounds a value


@dataclass(eq=False)
class Letter(promises.Sent):
    """One call of `send`, `ask` or `reply`."""

    channel: str | None
    to: list[int]
    size: int
    asks: bool
    answers: "Letter | None"
    begun_at: float
    cancelled: bool = False
    waited: bool = False
    read_at: dict[int, float] = field(default_factory=dict)  # by addressee

    def value(self):
        return [self.sender.id, self.number, "x" * self.size]


class Ledger:
    def __init__(self, members):
        self.members = members
        self.letters = []
        self._unread = defaultdict(list)  # by channel and addressee

    @contextlib.contextmanager
    def sending(self, stay, channel, to, size, *, asks=False, answers=None):
        now = trio.current_time()
        letter = Letter(
            channel, to, size, asks, answers, now, number=len(self.letters), sender=stay
        )
        self.letters.append(letter)
        stay.letters.append(letter)
        for rank in to if channel is not REPLIES else ():
            self._unread[channel, rank].append(letter)
        try:
            yield letter
        except (trio.Cancelled, trio.ClosedResourceError):
            # An `ask` may have been cancelled before it sent, or after.
            letter.cancelled = stay.process.node.running and not asks
            arrived = letter.cancelled and letter.read_at
            require(not arrived, "a cancelled send has sent nothing", f"{letter} was read")
            raise
        else:
            letter.sent_before, letter.after_turn = len(self.letters), len(stay.collectives)
            self._check_inboxes(letter)
            self._check_connections()
        finally:
            letter.waited = trio.current_time() > now

    def received(self, stay, channel, message, since):
        """The reader had been waiting `since` then. Returns the letter."""
        letter, unread = self._find(stay, message.value), self._unread[channel, stay.rank]
        require(not letter.cancelled, "a cancelled send has sent nothing", f"{letter} was read")
        promises.check_arrival(unread, stay, letter, message.sender)
        self._check_none_was_due(stay, unread, since)
        unread.remove(letter)
        letter.read_at[stay.rank] = trio.current_time()
        return letter

    def answered(self, question, replies):
        invariant = "an ask returns its own replies"
        require(list(replies) == question.to, invariant, f"{question} has those of {[*replies]}")
        for rank, value in replies.items():
            reply = self._find(question.sender, value)
            right = reply.answers is question and reply.sender.rank == rank
            require(right, invariant, f"{question} has {reply}")
            require(not reply.cancelled, "a cancelled send has sent nothing", f"{reply} was read")
            reply.read_at[question.sender.rank] = trio.current_time()

    def read_all(self, stay, channel):
        """Iteration has ended."""
        unread = self._unread[channel, stay.rank]
        promises.check_nothing_is_late(unread, stay, results=0, finished=True)

    def _find(self, stay, value):
        require(value[0] == stay.id, "no message crosses assemblies", f"{stay} has {value[:2]}")
        letter = self.letters[value[1]]
        require(value == letter.value(), "a value arrives unchanged", f"{letter} on {stay}")
        return letter

    def _check_none_was_due(self, stay, unread, since):
        """A `receive` takes no time if there is a message. So one that waited had none."""
        now = trio.current_time()
        for turn, answered in stay.answered.items():
            waited = now > after(max(since, answered), 0, [stay.process]) + 1e-6
            if waited:
                promises.check_nothing_is_late(unread, stay, results=turn)

    def _check_inboxes(self, letter):
        for rank in letter.to:
            sizes = sorted(
                other.size
                for other in self._unread[letter.channel, rank]
                if other.sender is letter.sender and other.sent_before < NEVER
            )
            # One message may go over the limit, and the reader may have just taken another.
            if self._is_in_its_block(rank):
                promises.check_backlog(f"rank {rank}", sum(sizes[:-2]), ALLOWANCE)

    def _is_in_its_block(self, rank):
        return all(stay.process.node.running for stay in self.members if stay.rank == rank)

    def _check_connections(self):
        value = max((size for stay in self.members for size in stay.sizes.values()), default=0)
        for stay in self.members:
            if stay.ending is None and stay.unwound_at == NEVER:
                for file in stay.process.node._process.open_files:
                    held = file.unacknowledged() if hasattr(file, "unacknowledged") else 0
                    bounded = held <= WINDOW + value + _SHORT_LINES
                    detail = f"{held} bytes are on their way from {stay}"
                    require(bounded, "a connection holds one window of messages", detail)
