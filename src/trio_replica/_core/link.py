"""One connection between the leader and a worker. Both of its ends follow the same rules.

LIVENESS

A host that loses power closes nothing, and neither does a cut cable or a frozen process. From the
other end, all of those look just like a healthy peer with nothing to say. So a healthy peer always
says something, and one from which no byte has come for a whole timeout is lost. Any byte counts,
so that a long line on a slow network does not look like silence.

A beat shows only that the peer was alive when it was sent. To learn that the peer is alive now,
and has read all that we sent, we send `ping` and wait for the `pong`. A peer that is about to
block its event loop, inside `allow_silence()`, sends `hush`. It is excused for that long.

Beats are most of what a large replica does at rest, so they are timed to be cheap. The leader
beats on a grid of times, and one wake-up serves every worker. A worker's own interval is a little
longer than the leader's, and it beats early when the leader's beat arrives. So its timer rarely
fires, and the leader gets all its workers' beats together.

THE GOODBYE

After a socket is closed, its kernel goes on delivering what was sent. But if a single byte arrives
for that socket, the kernel answers with a reset and throws the rest away. Our last line is the
verdict, and a peer that loses it can only blame us. Two rules prevent that, one on each side:

- The side that is leaving does not close at once. It waits for the peer to close, for as long as
  the peer makes progress with what is on its way, up to one silence timeout. A peer that makes
  none is given up in less than a second. See `Goodbye`.
- A side that wakes from a stall may find a long line half delivered. The peer may have closed
  meanwhile. So this side sends nothing, not even a beat, until it has read the rest. Only a
  failure of its own and the announcement of a silence cannot wait. See `CatchUp`.
"""

import math
from typing import Protocol

from .._events import EndingKind
from .._wire import messages as wire
from .._wire.codec import LineBuffer, decode, encode
from .._wire.limits import BULK_BYTES, MAX_LINE, PROGRESS_BYTES
from .._wire.losses import Silent
from .._wire.timers import (
    GOODBYE_SECONDS,
    GRACE_SECONDS,
    PROGRESS_CHECK_SECONDS,
    SHORTEST_BEAT_SECONDS,
)
from .effects import Close, Effect, MoveDeadline, Peer, Send, SendEof, Wake, WatchHost

_BEAT = encode(wire.Beat())
_LEADERS_BEATS_PER_TIMEOUT = 4
_WORKERS_BEATS_PER_TIMEOUT = 3
_MOST_KEPT_BYTES = 2 * MAX_LINE
_ABOUT_LIVENESS = frozenset({wire.Beat, wire.Ping, wire.Pong, wire.Hush})


class Link:
    """Bytes go in with `feed`, and messages come out of `next_message`."""

    def __init__(
        self, peer: Peer, me: wire.Join, peer_timeout: float, effects: list[Effect], now: float
    ) -> None:
        self.peer = peer
        self.rank: int | None = None  # On the leader: the seat that this peer holds.
        self.hung_up = False  # We send nothing more, and ignore what comes.
        self.closed = False
        self.queue: SendQueue | None = None
        self._effects = effects
        self._on_leader = me.rank == 0
        self._lines = LineBuffer(MAX_LINE)
        # The peer's signs of life
        self.last_heard = now
        self.excused_until: float | None = None
        self.pings_sent = self.pings_answered = 0
        self._timeout = me.silence_timeout
        self._silence = Timer(now + self._timeout, grace=self._timeout / 2)
        self._watching_host = False
        # Our own beats
        beats = _LEADERS_BEATS_PER_TIMEOUT if self._on_leader else _WORKERS_BEATS_PER_TIMEOUT
        self._peer_timeout = peer_timeout
        self._interval = max(peer_timeout / beats, SHORTEST_BEAT_SECONDS)
        self.next_beat = self._beat_after(now)
        self._last_beat = self._last_sent = now
        self._owes_a_beat = False
        # The end
        self.goodbye: Goodbye | None = None
        self._catch_up: CatchUp | None = None

    # Silence

    @property
    def deadline(self) -> float:
        """When to call `check`, unless more is heard first."""
        deadline = math.inf if self.hung_up else self._silence.deadline
        if self.goodbye is not None:
            deadline = min(deadline, self.goodbye.deadline)
        if self._catch_up is not None:
            deadline = min(deadline, self._catch_up.deadline)
        return deadline

    def check(self, unsent: int, now: float) -> Silent | None:
        """Return the loss, if the peer has run out of time. `unsent` has yet to reach the peer.

        If we are late in asking, the first call only moves `deadline` a little. See `Timer`.
        """
        if self.goodbye is not None and self.goodbye.is_overdue(unsent, now):
            return Silent(f"it did not answer within {GOODBYE_SECONDS} s")
        if not self.hung_up and self._silence.expired(now):
            detail = f"nothing was heard for {self._timeout:g} s"
            if self.excused_until is not None and self.excused_until > self.last_heard:
                detail += " beyond the silence allowed"
            return Silent(detail)
        if self._catch_up is not None and now >= self._catch_up.deadline:
            self.resume_sending(now)
        return None

    def _heard(self, now: float) -> None:
        self.last_heard = now
        if self.excused_until is None:
            self._silence.reset(now + self._timeout)
        else:
            self._silence.reset(max(now, self.excused_until) + self._timeout)

    # Receiving

    def feed(self, data: bytes, now: float) -> None:
        """`data` is empty if bytes came that TLS cannot decrypt yet. Those count too."""
        if self.hung_up:
            return
        self._lines.feed(data)
        if self._catch_up is not None:
            self._catch_up.heard(self.last_heard, now)
        elif len(data) >= BULK_BYTES:  # So much at once has piled up while we did not read.
            self._catch_up = CatchUp(self._last_sent, self._peer_timeout, now)
        if self.goodbye is not None and len(self._lines.data) > PROGRESS_BYTES:
            self.goodbye.renew(now)  # The verdict is queued behind this long line.
        self._heard(now)

    def next_message(self, now: float) -> wire.Message | None:
        """The next whole message that is not the link's own business. Raises `ProtocolError`."""
        while self._lines.data and (line := self._lines.next_line()) is not None:
            message = decode(line)
            if type(message) not in _ABOUT_LIVENESS:
                return message
            self._keep_alive(message, now)
        if self._catch_up is not None and not self._lines.data:
            self.resume_sending(now)
        return None

    def _keep_alive(self, message: wire.Message, now: float) -> None:
        match message:
            case wire.Beat():
                is_nearly_due = self.next_beat - now < self._interval / 2
                if self._owes_a_beat or (is_nearly_due and not self._on_leader):
                    self.beat(now)
            case wire.Ping(token):
                self.send(wire.Pong(token), now)
            case wire.Pong(token):
                if self.pings_answered < token <= self.pings_sent:
                    self.pings_answered = token
                self._effects.append(Wake())
            case wire.Hush(seconds):
                self.excused_until = now + seconds if seconds else None
                self._heard(now)
                if self._owes_a_beat:
                    self.beat(now)
                self.watch_host()
                self._effects.append(Wake())
        if self.queue is not None:
            self.queue.peer_said(self, message, now)

    def watch_host(self) -> None:
        """An excused peer sends no beats, but its kernel still answers ours while the host is up.

        Our kernel cannot tell a dead host from a peer whose buffers stay full. So it is not asked
        to watch a peer that has much to read.
        """
        has_much_to_read = self.queue is not None and self.queue.bulk_may_be_unread(self)
        should_watch = self.excused_until is not None and not has_much_to_read
        if should_watch != self._watching_host:
            self._watching_host = should_watch
            self._effects.append(WatchHost(self.peer, self._timeout if should_watch else None))

    # Sending

    def send(self, message: wire.Message, now: float) -> None:
        self.write(encode(message), now)

    def write(self, line: bytes, now: float) -> None:
        if self._catch_up is not None:
            self._catch_up.lines.append(line)
            self._catch_up.size += len(line)
            if self._catch_up.size > _MOST_KEPT_BYTES:  # A peer can ping without end.
                self.resume_sending(now)
        elif not self.hung_up:
            self._last_sent = now
            self._effects.append(Send(self.peer, line))

    def resume_sending(self, now: float) -> None:
        """Stop catching up, and send what was kept back."""
        catch_up, self._catch_up = self._catch_up, None
        if catch_up is not None:
            for line in catch_up.lines:
                self.write(line, now)

    def ping(self, now: float) -> int:
        """Returns a token. Pongs come in order, so `pings_answered` reaches it with the answer."""
        self.pings_sent += 1
        self.send(wire.Ping(self.pings_sent), now)
        return self.pings_sent

    def is_yet_to_answer(self, token: int) -> bool:
        return not self.hung_up and self.pings_answered < token

    def beat(self, now: float) -> None:
        self.next_beat = self._beat_after(now)
        # Hours of beats would fill the buffer of an excused peer that reads nothing.
        unanswered_for = self._last_beat - self.last_heard
        is_deaf = unanswered_for > max(self._timeout, self._peer_timeout)
        self._owes_a_beat = self.excused_until is not None and is_deaf
        if not self._owes_a_beat:
            self._last_beat = now
            self.write(_BEAT, now)

    def _beat_after(self, now: float) -> float:
        if not self._on_leader:
            return now + self._interval
        # The next time on the grid. The 0.01 keeps a rounding error from picking this one again.
        return math.floor(now / self._interval + 1.01) * self._interval

    def peer_may_have_given_up(self, now: float) -> bool:
        """Whether we have missed so many beats that the peer could take us for lost."""
        return now >= self.next_beat + self._peer_timeout / 2

    # Ending

    def send_last(self, message: wire.Leave | wire.End, line: bytes, now: float) -> None:
        """Send our last words. `line` is `message`, encoded."""
        # News of a failure must not wait, even while we are catching up. If the leader has already
        # closed, sending resets the connection and loses its verdict. We then report our own cause.
        if isinstance(message, wire.Leave) and message.kind != EndingKind.SHUTDOWN:
            self.resume_sending(now)
        if self.queue is None:
            self.write(line, now)
        else:
            self.queue.send_last(self, message, line, now)

    @property
    def is_delivering(self) -> bool:
        """Whether our last words are waiting behind messages that the peer must get."""
        return self.queue is not None and self.queue.holds_last_words

    def begin_goodbye(self, goodbye: "Goodbye") -> None:
        self.goodbye = goodbye
        self._effects.append(MoveDeadline(self.peer, self.deadline))

    def hang_up(self, goodbye: "Goodbye", now: float) -> None:
        """Send nothing more, and wait for the peer to hang up too."""
        if not self.hung_up:
            self._stop_talking(now)
            self._effects.append(SendEof(self.peer))
            self.begin_goodbye(goodbye)

    def close(self, now: float) -> None:
        self._stop_talking(now)
        self.closed, self.goodbye = True, None
        self._effects.append(Close(self.peer))

    def _stop_talking(self, now: float) -> None:
        self.resume_sending(now)
        self.hung_up, self.queue, self.next_beat = True, None, math.inf
        self._lines.data.clear()


class SendQueue(Protocol):
    """Where the services keep what they have yet to write to a link, so that a verdict can pass it.

    A link has none until a service first sends on it.
    """

    @property
    def holds_last_words(self) -> bool: ...

    def send_last(
        self, link: Link, message: wire.Leave | wire.End, line: bytes, now: float
    ) -> None:
        """After a good ending, `line` may have to wait its turn. After a failure it never does."""

    def peer_said(self, link: Link, message: wire.Message, now: float) -> None:
        """The link has dealt with a `beat`, `ping`, `pong` or `hush`."""

    def bulk_may_be_unread(self, link: Link) -> bool: ...


class Timer:
    """The time by which a peer must have done something.

    A timer that runs out does not show that the peer was slow. It may be this process that was
    stalled, by a long computation, a full machine or a debugger. So the tasks read what has arrived
    before they look at a timer. And a timer that is looked at late allows some more time, since
    whatever stalled us may have stalled the peer too. That happens when ranks share a machine.
    """

    def __init__(self, deadline: float, grace: float) -> None:
        self._grace = grace
        self.reset(deadline)

    def reset(self, deadline: float) -> None:
        self.deadline, self._extended = deadline, False

    def expired(self, now: float) -> bool:
        """The first time that we look late, extend the deadline by how late, up to `grace`."""
        if now >= self.deadline and not self._extended:
            self.deadline, self._extended = now + min(now - self.deadline, self._grace), True
        return now >= self.deadline


class Progress:
    """When bytes last got through to any of the peers that share this.

    The leader's connections share its network card. When that is full it drops packets, and TCP
    pauses the unlucky connections, often for over a second, while the others go on. A paused
    connection looks just like one whose peer has lost power. So no worker is taken for stuck while
    another makes progress. That costs nothing, since the leader is waiting for the other anyway.
    """

    at = -math.inf


class Goodbye:
    """The wait for a peer after our last words: short, but renewed by progress."""

    def __init__(self, start: float, longest: float, progress: Progress) -> None:
        self._progress = progress
        self._timer = Timer(start + GOODBYE_SECONDS, GRACE_SECONDS)
        self._latest = start + longest
        self._next_count = start + PROGRESS_CHECK_SECONDS
        self._unsent_before = 0  # The highest count since the last progress.

    @property
    def deadline(self) -> float:
        return min(self._timer.deadline, self._next_count)

    def renew(self, now: float) -> None:
        deadline = min(now + GOODBYE_SECONDS, self._latest)
        if deadline > self._timer.deadline:
            self._timer.reset(deadline)

    def count(self, unsent: int, now: float) -> None:
        """`unsent` is how many bytes have yet to reach the peer. A fall in that is progress."""
        if unsent <= self._unsent_before - PROGRESS_BYTES:
            self._progress.at, self._unsent_before = now, unsent
        elif not self._unsent_before and unsent >= PROGRESS_BYTES:
            # It takes two counts to see progress, and this is the first. Leave time for a second.
            self.renew(now - PROGRESS_CHECK_SECONDS)
        self._unsent_before = max(self._unsent_before, unsent)

    def is_overdue(self, unsent: int, now: float) -> bool:
        if now < self.deadline:
            return False
        self.count(unsent, now)
        self.renew(self._progress.at)
        # The kernel wakes nobody when it has delivered a little, so we have to keep looking.
        self._next_count = now + PROGRESS_CHECK_SECONDS if unsent >= PROGRESS_BYTES else math.inf
        return self._timer.expired(now)


class CatchUp:
    """The lines that we keep back while reading what piled up during a stall."""

    def __init__(self, last_sent: float, peer_timeout: float, now: float) -> None:
        self.lines: list[bytes] = []
        self.size = 0
        self._peer_gives_up_at = last_sent + peer_timeout
        self._peer_timeout = peer_timeout
        self.heard(-math.inf, now)

    def heard(self, last_heard: float, now: float) -> None:
        if now - last_heard > GOODBYE_SECONDS:  # We have just woken, perhaps from a second stall.
            # If the peer has not closed, it will call us silent when its timeout runs out. So keep
            # quiet for only half of the time that is left. If none is left, sending cannot save us
            # and may destroy the verdict, so take half a timeout.
            left = self._peer_gives_up_at - now
            self._latest = now + (left if left > 0 else self._peer_timeout) / 2
        self.deadline = min(now + GOODBYE_SECONDS, self._latest)
