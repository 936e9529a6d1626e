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

It goes whole, since earlier releases know no parts. A long one is called bulk. A peer inside
`allow_silence` has no room for bulk, and may not read for minutes. So bulk is held back until that
peer answers a `ping`, which shows that it is reading now.
"""

from typing import NamedTuple

from msgspec.structs import replace

from .._events import EndingKind
from . import messages as wire
from .allowed_silence import AllowedSilence, Pings
from .codec import encode_lines
from .limits import KIB, MESSAGE_OVERHEAD_BYTES
from .losses import ProtocolError

# The kernel of a peer that is not reading has room for this much, and for one part more.
BULK_BYTES = WINDOW_BYTES = 32 * KIB
PART_BYTES = 12 * KIB  # Half a window, in base64.
_DELIVERIES_AT_ONCE = 2048  # About as many as all the workers' windows together may ask for.

PACED_MESSAGES = frozenset(
    {wire.Call, wire.Result, wire.CallFailed, wire.Leave}
    | {wire.Post, wire.Delivery, wire.Credit, wire.Members}
)
# After these verdicts a rank may still complete its work, so they must not overtake what it needs.
GOOD_ENDINGS = (EndingKind.FINISHED, EndingKind.LEFT)


class _Waiting(NamedTuple):
    line: bytes  # Shared by all its addressees, which is why a part is cut only when it is due.
    needs_room: bool
    part_from: int | None = None
    work: int = 0  # The room that it takes up beyond its bytes.

    def encode(self) -> bytes:
        if (start := self.part_from) is None:
            return self.line
        return encode_lines([wire.Part(self.line[start : start + PART_BYTES])])


def _in_parts(line: bytes, work: int = 0) -> list[_Waiting]:
    if len(line) <= PART_BYTES:
        return [_Waiting(line, needs_room=True, work=work)]
    *starts, last = range(0, len(line), PART_BYTES)
    return [*(_Waiting(line, True, start) for start in starts), _Waiting(line, True, last, work)]


class Pacer:
    """The methods return what to write now: messages, and lines that are already encoded."""

    def __init__(self, pings: Pings, silence: AllowedSilence, nnodes: int) -> None:
        self.waiting: list[_Waiting] = []
        self.closed = False  # Our last words are written, or are the last of those.
        self.due_before_silence = 0  # How many lines were waiting when we announced a silence.
        # A credit has no place in the order, so it goes first. Two for one account become one.
        self._credits: dict[tuple[str | None, int], wire.Credit] = {}
        self._pings = pings
        self._silence = silence
        self._nnodes = nnodes
        self._unread = 0  # Bytes in the window.
        self._since_ping = 0
        self._confirms: dict[int, int] = {}  # By token, the bytes that each pong will free.
        self._uncredited = 0
        self._ping_before_bulk = 0
        self._ping_after_bulk = 0

    @property
    def has_room(self) -> bool:
        return not self.waiting and self._unread < WINDOW_BYTES

    @property
    def bulk_may_be_unread(self) -> bool:
        return self._pings.answered < self._ping_after_bulk

    def send(self, message: wire.Message, line: bytes) -> list[wire.Message | bytes]:
        if self.closed and type(message) is not wire.Leave:
            # Anything behind our last words would hide how far those have got.
            return []
        match message:
            case wire.Call() | wire.Result() | wire.CallFailed():
                if not self.waiting and not self._is_bulk(line):
                    return [line]  # As nearly always.
                self.waiting.append(_Waiting(line, needs_room=False))
            case wire.Post():
                # A full window then holds this worker's share of the deliveries at once.
                deliveries = sum(last - first + 1 for first, last in message.to)
                work = deliveries * self._nnodes * WINDOW_BYTES // _DELIVERIES_AT_ONCE
                self.waiting += _in_parts(line, work)
            case wire.Delivery() | wire.Members():
                self.waiting += _in_parts(line)
            case wire.Credit():
                account = message.channel, message.rank
                earlier = self._credits[account].size if account in self._credits else 0
                self._credits[account] = replace(message, size=earlier + message.size)
            case wire.End(EndingKind.FINISHED):  # The one verdict that waits its turn.
                self._close([*self.waiting, _Waiting(line, needs_room=True)])
            case wire.End():  # It is `left`, so the peer needs only the result that it waits for.
                result = [waiting for waiting in self.waiting if not waiting.needs_room]
                self._close([])
                return [*(item for waiting in result for item in self._write(waiting)), line]
            case wire.Leave(EndingKind.LEFT) if posts := [w for w in self.waiting if w.needs_room]:
                # If we are the last, this finishes the replica, and no message may be missing.
                self._close([*posts, _Waiting(line, needs_room=True)])
            case wire.Leave():
                self._close([])
                return [line]
        return self._release()

    def peer_answered(self) -> list[wire.Message | bytes]:
        for token in [token for token in self._confirms if token <= self._pings.answered]:
            self._unread -= self._confirms.pop(token)
        return self._release()

    def peer_credited(self, credit: wire.Credit) -> None:
        """A worker that could credit what is still waiting here could make it pile up for ever."""
        self._uncredited -= credit.size
        if self._uncredited < 0:
            raise ProtocolError("credit for messages that it has not been sent yet")

    def _close(self, still_to_write: list[_Waiting]) -> None:
        self.waiting, self._credits, self.closed = still_to_write, {}, True

    def _release(self) -> list[wire.Message | bytes]:
        items: list[wire.Message | bytes] = []
        while self._credits and self._unread < WINDOW_BYTES:
            credit = self._credits.pop(next(iter(self._credits)))
            items += self._write(_Waiting(encode_lines([credit]), needs_room=True))
        released = 0
        for waiting in self.waiting:
            if waiting.needs_room:
                if self._unread >= WINDOW_BYTES:
                    break
            elif self._is_bulk(waiting.line) and self._silence.peer_is_excused:
                if not self._ping_before_bulk:
                    items.append(ping := self._pings.next())
                    self._ping_before_bulk = ping.token
                if self._pings.answered < self._ping_before_bulk:
                    break
            items += self._write(waiting)
            released += 1
        del self.waiting[:released]
        self.due_before_silence = max(self.due_before_silence - released, 0)
        return items

    def _is_bulk(self, line: bytes) -> bool:
        return self._unread + len(line) > BULK_BYTES

    def _write(self, waiting: _Waiting) -> list[wire.Message | bytes]:
        line = waiting.encode()
        if not waiting.needs_room:
            self._ping_before_bulk = 0
            if not self._is_bulk(line):
                return [line]
            ping = self._pings.next()
            self._ping_after_bulk = ping.token
            return [line, ping]
        self._unread += len(line) + waiting.work
        self._since_ping += len(line) + waiting.work
        self._uncredited += len(line) + MESSAGE_OVERHEAD_BYTES
        if self._since_ping < WINDOW_BYTES // 2:
            return [line]
        ping = self._pings.next()
        self._confirms[ping.token], self._since_ping = self._since_ping, 0
        return [line, ping]
