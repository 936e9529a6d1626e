"""Telling a live peer from a lost one. Both ends of a connection follow the same rules.

When a process dies, its kernel closes its connections, and the peer knows at once. But a host
that loses power closes nothing, and neither does a cut cable or a frozen process. From the other
end, all of those look just like a healthy peer with nothing to say.

So a healthy peer always says something. Each side sends `beat` several times within the other's
silence timeout, and a peer from which no byte has come for a whole timeout is lost. Any byte
counts, so that a long line on a slow link does not look like silence.

A beat shows only that the peer was alive when it was sent. To learn that the peer is alive now,
and has read all that we sent, we send `ping` and wait for the `pong`.

Beats are most of what a large replica does at rest, so they are timed to be cheap. The leader
beats on a grid of times, and one wake-up serves every worker. A worker's own interval is a little
longer than the leader's, and it beats early when the leader's beat arrives. So its timer rarely
fires, and the leader gets all its workers' beats together.
"""

import math

from . import messages as wire
from .allowed_silence import AllowedSilence, Pings
from .codec import encode_lines
from .losses import Silent
from .pacing import Pacer
from .timers import SHORTEST_BEAT_SECONDS, Timer

BEAT = encode_lines([wire.Beat()])
_LEADERS_BEATS_PER_TIMEOUT = 4
_WORKERS_BEATS_PER_TIMEOUT = 3

# The messages that `Liveness` takes. No other rule ever sees them.
LIVENESS_MESSAGES = frozenset({wire.Beat, wire.Ping, wire.Pong, wire.Hush})


class Liveness:
    """The methods return what to send: messages, and lines that are already encoded."""

    def __init__(self, me: wire.Join, peer_timeout: float, now: float) -> None:
        self.timeout = timeout = me.silence_timeout
        self.peer_timeout = peer_timeout
        self.last_heard = now
        self.pings = Pings()
        self.silence = AllowedSilence(self.pings)
        self.pacer = Pacer(self.pings, self.silence, me.nnodes)
        self.timer = Timer(now + timeout, grace=timeout / 2)
        self._on_leader = on_leader = me.rank == 0
        beats = _LEADERS_BEATS_PER_TIMEOUT if on_leader else _WORKERS_BEATS_PER_TIMEOUT
        self._interval = max(peer_timeout / beats, SHORTEST_BEAT_SECONDS)
        self._next_beat = self._beat_after(now)
        self._last_beat = now
        self._owes_a_beat = False

    @property
    def deadline(self) -> float:
        return min(self.timer.deadline, self._next_beat)

    @property
    def should_watch_host(self) -> bool:
        return self.silence.peer_is_excused and not self.pacer.bulk_may_be_unread

    def peer_may_have_given_up(self, now: float) -> bool:
        """Whether we have missed so many beats that the peer could take us for lost."""
        return now >= self._next_beat + self.peer_timeout / 2

    def heard(self, now: float) -> None:
        """Some bytes arrived."""
        self.last_heard = now
        excused_until = self.silence.excused_until
        self.timer.reset((now if excused_until is None else max(now, excused_until)) + self.timeout)

    def receive(self, message: wire.Message, now: float) -> list[wire.Message | bytes]:
        if type(message) is wire.Ping:
            return [wire.Pong(message.token)]
        if type(message) is wire.Pong:
            self.pings.receive(message)
            return self.pacer.peer_answered()
        if type(message) is wire.Hush:
            self.silence.excuse(message, now)
            self.heard(now)
            return self._peer_is_awake(now, echo=False)
        return self.peer_beat(now)

    def peer_beat(self, now: float) -> list[wire.Message | bytes]:
        echo = not self._on_leader and self._next_beat - now < self._interval / 2
        return self._peer_is_awake(now, echo)

    def _peer_is_awake(self, now: float, echo: bool) -> list[wire.Message | bytes]:
        """Send what was held back while it was not."""
        corrections = self.silence.peer_spoke(now)
        return corrections + self._beat(now) if echo or self._owes_a_beat else corrections

    def tick(self, now: float) -> list[wire.Message | bytes]:
        """Beat if it is time to. Raises `Silent` if the peer is lost."""
        if now >= self.timer.deadline and self.timer.expired(now):
            excused_until = self.silence.excused_until
            overran = excused_until is not None and excused_until > self.last_heard
            beyond = " beyond the silence allowed" if overran else ""
            raise Silent(f"nothing was heard for {self.timeout:g} s{beyond}")
        return self._beat(now) if now >= self._next_beat else []

    def _beat(self, now: float) -> list[wire.Message | bytes]:
        self._next_beat = self._beat_after(now)
        # Hours of beats would fill the buffer of an excused peer that reads nothing.
        self._owes_a_beat = self.silence.excused_until is not None and (
            self._last_beat - self.last_heard > max(self.timeout, self.peer_timeout)
        )
        if self._owes_a_beat:
            return []
        self._last_beat = now
        return [BEAT]

    def _beat_after(self, now: float) -> float:
        if not self._on_leader:
            return now + self._interval
        # The next time on the grid. The 0.01 keeps a rounding error from picking this one again.
        return math.floor(now / self._interval + 1.01) * self._interval
