"""Writing to a peer no faster than it reads, so that the verdict never stands in a long queue.

What has been written to a connection cannot be taken back, and nothing can overtake it. If the
leader wrote megabytes of channel traffic to a slow worker, a verdict would wait behind them all.
So that traffic waits here, where beats and verdicts do overtake it. Only a small window of it is
on the connection at a time, and a long line is cut into parts to fit. A `ping` follows each half
window, and its `pong` shows that the peer has read that far.

The leader hears all its workers at once. If each had a window full of tiny messages, the leader
could be busy with them for so long that it missed its beats. So a `post` also takes up room for
the work that it causes, and more so in a larger replica.

A collective's `call` or answer needs no room in the window, as there is only one at a time. But
it waits its turn. That is why messages that were sent before a collective are there after it.

It goes whole, since a worker need not know of parts. A long one is called bulk. A peer inside
`allow_silence` has no room for bulk, and may not read for minutes. So bulk is held back until that
peer answers a `ping`, which shows that it is reading now.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from .._core.leader import Leader
from .._core.link import Link
from .._core.member import Member
from .._core.worker import Worker
from .._events import EndingKind
from .._wire import messages as wire
from .._wire.codec import LineBuffer, decode, encode
from .._wire.limits import BULK_BYTES, KIB, MAX_LINE, MESSAGE_OVERHEAD_BYTES
from .._wire.losses import ProtocolError
from .hush import Hushes

WINDOW_BYTES = BULK_BYTES
PART_BYTES = 12 * KIB  # Half a window, in base64.
_DELIVERIES_AT_ONCE = 2048  # About as many as all the workers' windows together may ask for.


def send_to_leader(member: Member, message: wire.Message, now: float) -> None:
    if not isinstance(member, Worker):
        member.tell_leader(message, now)
    elif member.link is not None:
        pacer_of(member, member.link).send(member.link, message, encode(message), now)


def send_to_ranks(leader: Leader, ranks: Iterable[int], message: wire.Message, now: float) -> None:
    line = encode(message)
    for rank in ranks:
        if rank != 0:
            link = leader.seats[rank]
            pacer_of(leader, link).send(link, message, line, now)
        elif type(message) is wire.Result:  # It is made of values that are still encoded.
            leader.hear_leader(decode(line), now)
        else:
            leader.hear_leader(message, now)


def has_room(member: Member) -> bool:
    """Whether the way to the leader has room for a message on a channel."""
    if not isinstance(member, Worker):
        return True
    return member.link is not None and pacer_of(member, member.link).has_room


def pacer_of(member: Member, link: Link) -> "Pacer":
    if not isinstance(link.queue, Pacer):
        link.queue = Pacer(member.me.nnodes)
    return link.queue


class _Waiting(NamedTuple):
    line: bytes  # Shared by all its addressees, which is why a part is cut only when it is due.
    needs_room: bool
    part_from: int | None = None
    work: int = 0  # The room that it takes up beyond its bytes.

    def encode(self) -> bytes:
        if (start := self.part_from) is None:
            return self.line
        return encode(wire.Part(self.line[start : start + PART_BYTES]))


def _in_parts(line: bytes, work: int = 0) -> list[_Waiting]:
    if len(line) <= PART_BYTES:
        return [_Waiting(line, needs_room=True, work=work)]
    *starts, last = range(0, len(line), PART_BYTES)
    return [*(_Waiting(line, True, start) for start in starts), _Waiting(line, True, last, work)]


class Pacer:
    """One link's `SendQueue`."""

    def __init__(self, nnodes: int) -> None:
        self.waiting: list[_Waiting] = []
        self.hushes = Hushes()
        self.due_before_silence = 0  # How many lines were waiting when we announced a silence.
        self._closed = False  # Our last words are written, or are the last of `waiting`.
        # A credit has no place in the order, so it goes first. Two for one account become one.
        self._credits: dict[tuple[str | None, int], wire.Credit] = {}
        self._nnodes = nnodes
        self._unread = 0  # Bytes in the window.
        self._since_ping = 0
        self._confirms: dict[int, int] = {}  # By token, the bytes that each pong will free.
        self._uncredited = 0
        self._ping_before_bulk = 0
        self._ping_after_bulk = 0
        self._parts = LineBuffer(MAX_LINE)  # The peer's long line, so far.

    @property
    def has_room(self) -> bool:
        return not self.waiting and self._unread < WINDOW_BYTES

    @property
    def holds_last_words(self) -> bool:
        return self._closed and bool(self.waiting)

    def bulk_may_be_unread(self, link: Link) -> bool:
        return link.pings_answered < self._ping_after_bulk

    def send(self, link: Link, message: wire.Message, line: bytes, now: float) -> None:
        if self._closed:  # Anything behind our last words would hide how far those have got.
            return
        match message:
            case wire.Result() | wire.Call() | wire.CallFailed():
                if not self.waiting and not self._is_bulk(line):
                    link.write(line, now)  # As nearly always.
                    return
                self.waiting.append(_Waiting(line, needs_room=False))
            case wire.Post():
                # A full window then holds this worker's share of the deliveries at once.
                deliveries = sum(last - first + 1 for first, last in message.to)
                work = deliveries * self._nnodes * WINDOW_BYTES // _DELIVERIES_AT_ONCE
                self.waiting += _in_parts(line, work)
            case wire.Credit():
                account = message.channel, message.rank
                earlier = self._credits[account].size if account in self._credits else 0
                self._credits[account] = replace(message, size=earlier + message.size)
            case _:
                self.waiting += _in_parts(line)
        self._release(link, now)

    def send_last(
        self, link: Link, message: wire.Leave | wire.End, line: bytes, now: float
    ) -> None:
        waiting, self.waiting = self.waiting, []
        self._credits, self._closed = {}, True
        if message.kind == EndingKind.FINISHED:  # The one verdict that waits its turn.
            self.waiting = waiting
        elif message.kind == EndingKind.LEFT and isinstance(message, wire.Leave):
            # If we are the last, this finishes the replica, and no message may be missing.
            self.waiting = [each for each in waiting if each.needs_room]
        elif message.kind == EndingKind.LEFT:
            # The peer may still complete its work, so it needs the result that it waits for.
            for each in waiting:
                if not each.needs_room:
                    self._write(link, each, now)
        if self.waiting or message.kind == EndingKind.FINISHED:
            self.waiting.append(_Waiting(line, needs_room=True))
            self._release(link, now)
        else:
            link.write(line, now)

    def peer_said(self, link: Link, message: wire.Message, now: float) -> None:
        if isinstance(message, wire.Pong):
            for token in [token for token in self._confirms if token <= link.pings_answered]:
                self._unread -= self._confirms.pop(token)
            self._release(link, now)
            link.watch_host()
        elif not isinstance(message, wire.Ping):
            self.hushes.peer_spoke(link, message, now)

    def peer_credited(self, credit: wire.Credit) -> None:
        """A worker that could credit what is still waiting here could make it pile up for ever."""
        self._uncredited -= credit.size
        if self._uncredited < 0:
            raise ProtocolError("credit for messages that it has not been sent yet")

    def join_parts(self, part: wire.Part) -> Iterator[wire.Message]:
        """The messages that are complete with this part from the peer."""
        self._parts.feed(part.data)
        return map(decode, iter(self._parts.next_line, None))

    def _release(self, link: Link, now: float) -> None:
        while self._credits and self._unread < WINDOW_BYTES:
            credit = self._credits.pop(next(iter(self._credits)))
            self._write(link, _Waiting(encode(credit), needs_room=True), now)
        released = 0
        for waiting in self.waiting:
            if waiting.needs_room:
                if self._unread >= WINDOW_BYTES:
                    break
            elif self._is_bulk(waiting.line) and link.excused_until is not None:
                self._ping_before_bulk = self._ping_before_bulk or link.ping(now)
                if link.pings_answered < self._ping_before_bulk:
                    break
            self._write(link, waiting, now)
            released += 1
        del self.waiting[:released]
        self.due_before_silence = max(self.due_before_silence - released, 0)

    def _is_bulk(self, line: bytes) -> bool:
        return self._unread + len(line) > BULK_BYTES

    def _write(self, link: Link, waiting: _Waiting, now: float) -> None:
        line = waiting.encode()
        link.write(line, now)
        if not waiting.needs_room:
            self._ping_before_bulk = 0
            if self._is_bulk(line):
                self._ping_after_bulk = link.ping(now)
                link.watch_host()
            return
        self._unread += len(line) + waiting.work
        self._since_ping += len(line) + waiting.work
        self._uncredited += len(line) + MESSAGE_OVERHEAD_BYTES
        if self._since_ping >= WINDOW_BYTES // 2:
            self._confirms[link.ping(now)] = self._since_ping
            self._since_ping = 0
