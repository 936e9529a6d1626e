"""One connection, from its first byte to its goodbye.

A link turns bytes into messages, and passes through up to three stages. In the handshake it has
a deadline. Then `Liveness` watches the peer. At the end there is a goodbye.

The goodbye exists because of how TCP closes. After a socket is closed, its kernel goes on
delivering what was sent. But if a single byte arrives for that socket, the kernel answers with a
reset and throws the rest away. Our last line is the verdict, and a peer that loses it can only
blame us. Two rules prevent that, one on each side:

- The side that is leaving does not close at once. It waits for the peer to close, for as long as
  the peer makes progress with what is on its way. A stuck peer must not hold up the teardown, so
  it adds less than a second. See `Goodbye` and `Progress`.
- A side that wakes from a stall may find a long line half delivered. The peer may have closed
  meanwhile. So this side sends nothing, not even a beat, until it has read the rest. Only a
  failure of its own and the announcement of a silence cannot wait. See `CatchUp`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .._events import EndingKind
from . import messages as wire
from .codec import LineBuffer, decode, decode_handshake, encode_lines
from .effects import Effect, Peer, Send, SendEof, Wake, WatchHost
from .handshake import DiallerHandshake, LeaderHandshake
from .limits import KIB, MAX_HANDSHAKE_LINE, MAX_LINE
from .liveness import BEAT, LIVENESS_MESSAGES, Liveness
from .losses import Silent
from .pacing import BULK_BYTES, GOOD_ENDINGS, PACED_MESSAGES
from .timers import GOODBYE_SECONDS, GRACE_SECONDS, PROGRESS_CHECK_SECONDS, Timer

# Fewer bytes than this are no sign of progress. They may be beats, or the last bit of a packet
# that a stuck peer's kernel finds room for.
_PROGRESS_BYTES = 2 * KIB
_HANDSHAKE_ROUND_TRIPS = 4  # After the first line: two for TLS, and two for the secret.


class HandshakeWait:
    """The wait for the peer's next line. Progress renews it, but only up to a limit."""

    def __init__(self, now: float, first: float, later: float) -> None:
        self.deadline = now + first
        self._later = later
        self._latest = self.deadline + _HANDSHAKE_ROUND_TRIPS * later

    def renew(self, now: float) -> None:
        self.deadline = min(now + self._later, self._latest)


class Progress:
    """When bytes last got through to any of the peers that share this.

    The leader's connections share its link. When that is full it drops packets, and TCP pauses
    the unlucky connections, often for over a second, while the others go on. A paused connection
    looks just like one whose peer has lost power. So no worker is taken for stuck while another
    makes progress. That costs nothing, since the leader is waiting for the other one anyway.
    """

    def __init__(self) -> None:
        self.at = -math.inf


class Goodbye:
    """The wait for a peer after our last words: short, but renewed by progress."""

    def __init__(self, start: float, longest: float, progress: Progress | None = None) -> None:
        self._progress = progress or Progress()
        self._timer = Timer(start + GOODBYE_SECONDS, GRACE_SECONDS)
        self._latest = start + longest
        self._next_check = start + PROGRESS_CHECK_SECONDS
        self._unsent = 0  # The count that progress is measured against.

    @property
    def deadline(self) -> float:
        return min(self._timer.deadline, self._next_check)

    def renew(self, now: float) -> None:
        if (deadline := min(now + GOODBYE_SECONDS, self._latest)) > self._timer.deadline:
            self._timer.reset(deadline)

    def count(self, now: float, unsent: int) -> None:
        """`unsent` is how many bytes have yet to reach the peer."""
        if unsent <= self._unsent - _PROGRESS_BYTES:
            self._progress.at, self._unsent = now, unsent
        elif not self._unsent and unsent >= _PROGRESS_BYTES:
            # This is the first count. If we are late with it, leave time for a second.
            self.renew(now - PROGRESS_CHECK_SECONDS)
        self._unsent = max(self._unsent, unsent)

    def tick(self, now: float, unsent: int) -> None:
        """Raises `Silent` to give up."""
        self.count(now, unsent)
        self.renew(self._progress.at)
        # The kernel wakes nobody when it has delivered a little, so we have to keep looking.
        self._next_check = now + PROGRESS_CHECK_SECONDS if unsent >= _PROGRESS_BYTES else math.inf
        if self._timer.expired(now):
            raise Silent(f"it did not answer within {GOODBYE_SECONDS} s")


class CatchUp:
    """The lines that we keep back while reading what piled up during a stall."""

    def __init__(
        self, now: float, last_sent: float, peer_timeout: float, lines: list[bytes]
    ) -> None:
        self.lines = lines
        # If the peer has not closed, it will call us silent when its timeout runs out. So keep
        # quiet for only half of the time that is left. If none is left, sending cannot save us
        # and may destroy the verdict, so take half a timeout.
        allowed = last_sent + peer_timeout - now
        self._latest = now + (allowed if allowed > 0 else peer_timeout) / 2
        self.renew(now)

    def renew(self, now: float) -> None:
        self.deadline = min(now + GOODBYE_SECONDS, self._latest)


class Link:
    def __init__(
        self,
        peer: Peer,
        host: str,
        local_host: str,
        handshake: DiallerHandshake | LeaderHandshake,
        wait: HandshakeWait,
    ) -> None:
        self.peer = peer
        self.host = host  # The IP addresses of the peer's end, and of ours.
        self.local_host = local_host
        # The stage. A link has `handshake`, then `liveness`, and neither once we have hung up.
        self.handshake: DiallerHandshake | LeaderHandshake | None = handshake
        self.liveness: Liveness | None = None
        self.goodbye: Goodbye | None = None
        self._handshake_wait = wait
        self._lines = LineBuffer(MAX_HANDSHAKE_LINE)
        self._parts = LineBuffer(MAX_LINE)  # A long line that comes in parts.
        self._catch_up: CatchUp | None = None
        self._last_sent = -math.inf
        self._watching_host = False

    # Stages

    def start_liveness(self, me: wire.Join, peer_timeout: float, now: float) -> None:
        self.handshake = None
        self.liveness = Liveness(me, peer_timeout, now)
        self._lines.limit = MAX_LINE

    def suspend_deadline(self) -> None:
        """Stay in the handshake, but with no deadline: it is the peer that now waits for us."""
        self._handshake_wait = HandshakeWait(0, math.inf, math.inf)

    def hang_up(self, now: float, goodbye: Goodbye) -> list[Effect]:
        """Send nothing more, and wait for the peer to hang up too."""
        if self.hung_up:
            return []
        self.handshake = self.liveness = None
        self._lines.data.clear()
        self._parts.data.clear()
        self.goodbye = goodbye
        return [*self.resume_sending(now), SendEof(self.peer)]

    @property
    def still_delivering(self) -> bool:
        """Whether our last words are waiting behind messages that the peer must get."""
        pacer = self.liveness.pacer if self.liveness else None
        return pacer is not None and pacer.closed and bool(pacer.waiting)

    @property
    def hung_up(self) -> bool:
        return self.handshake is None and self.liveness is None

    # Time

    @property
    def deadline(self) -> float:
        if self.handshake is not None:
            return self._handshake_wait.deadline
        deadline = self.liveness.deadline if self.liveness else math.inf
        if self.goodbye is not None:
            deadline = min(deadline, self.goodbye.deadline)
        return min(deadline, self._catch_up.deadline) if self._catch_up else deadline

    @property
    def loss_deadline(self) -> float:
        """Like `deadline`, but without the times at which only a beat is due."""
        if self.liveness is not None and self.goodbye is None:
            return self.liveness.timer.deadline
        return self.deadline

    def tick(self, now: float, unsent: int) -> list[Effect]:
        """Raises `Silent` if the peer has run out of time, in whichever stage."""
        if self.handshake is not None and now >= self._handshake_wait.deadline:
            raise Silent("it said too little")
        if self.goodbye is not None and now >= self.goodbye.deadline:
            self.goodbye.tick(now, unsent)
        effects = self._write(self.liveness.tick(now), now) if self.liveness else []
        if self._catch_up is not None and now >= self._catch_up.deadline:
            effects += self.resume_sending(now)
        return effects

    # Receiving

    def receive(
        self, data: bytes | None, now: float, effects: list[Effect]
    ) -> Iterator[wire.Message]:
        """Take bytes from the peer, and yield the messages that are not the link's own business.

        The link answers the handshake, beats and pings itself, by adding to `effects`.
        Raises `ProtocolError`.
        """
        if data is None or self.hung_up:
            return
        lines = self._lines
        if data == BEAT and self.liveness is not None and not lines.data:
            # At rest this is all that ever arrives, from thousands of peers. It needs no parsing.
            self.liveness.heard(now)
            if replies := self.liveness.peer_beat(now):
                effects += self._write(replies, now)
            return
        lines.feed(data)
        if self.liveness is not None:
            self._heard(self.liveness, len(data), now)
        elif not data or len(lines.data) > _PROGRESS_BYTES:  # TLS, or a long line, is under way.
            self._handshake_wait.renew(now)
        while lines.data and (line := lines.next_line()) is not None:
            if self.liveness is not None:
                if type(message := decode(line)) in LIVENESS_MESSAGES:
                    effects += self._keep_alive(message, now)
                elif type(message) is wire.Part:
                    self._parts.feed(message.data)
                    yield from map(decode, iter(self._parts.next_line, None))
                else:
                    yield message
            elif self.handshake is not None:
                from_leader = isinstance(self.handshake, DiallerHandshake)
                message = decode_handshake(line, from_leader=from_leader)
                if (reply := self.handshake.receive(message)) is None:
                    yield message
                else:
                    effects += self.send(reply, now)
                    self._handshake_wait.renew(now)
        if self._catch_up is not None and not lines.data:
            effects += self.resume_sending(now)

    def _heard(self, liveness: Liveness, nbytes: int, now: float) -> None:
        if self._catch_up is None:
            if nbytes >= BULK_BYTES:  # So much at once has piled up while we did not read.
                self._catch_up = CatchUp(now, self._last_sent, liveness.peer_timeout, [])
        elif now - liveness.last_heard > GOODBYE_SECONDS:  # We stalled while catching up.
            kept = self._catch_up.lines
            self._catch_up = CatchUp(now, self._last_sent, liveness.peer_timeout, kept)
        else:
            self._catch_up.renew(now)
        liveness.heard(now)
        if self.goodbye is not None and len(self._lines.data) > _PROGRESS_BYTES:
            self.goodbye.renew(now)  # The verdict is queued behind this long line.

    def _keep_alive(self, message: wire.Message, now: float) -> list[Effect]:
        assert self.liveness is not None
        effects = self._write(self.liveness.receive(message, now), now)
        if type(message) in (wire.Pong, wire.Hush):
            effects += [*self._watch_host(), Wake()]  # `allow_silence` or a `send` may wait for it.
        return effects

    # Sending

    def send(self, message: wire.Message, now: float, line: bytes = b"") -> list[Effect]:
        """`line` is `message` already encoded, for when it goes to many."""
        line = line or encode_lines([message])
        if self.liveness is None:
            return [] if self.hung_up else self._write([line], now)
        # A failure is sent even while catching up. If that costs the verdict, we report our own.
        is_failure = type(message) is wire.Leave and message.kind != EndingKind.SHUTDOWN
        effects = self.resume_sending(now) if is_failure else []
        ends_well = type(message) is wire.End and message.kind in GOOD_ENDINGS
        if type(message) in PACED_MESSAGES or ends_well:
            items = self.liveness.pacer.send(message, line)
            return effects + self._watch_host() + self._write(items, now)
        return effects + self._write([line], now)

    def ping(self, now: float, effects: list[Effect]) -> "SentPing":
        """Send a ping, by adding to `effects`."""
        assert self.liveness is not None
        ping = self.liveness.pings.next()
        effects += self._write([ping], now)
        return SentPing(self.peer, ping.token)

    def has_answered(self, token: int) -> bool:
        return self.liveness is not None and self.liveness.pings.answered >= token

    @property
    def owes_a_pong(self) -> bool:
        return self.liveness is not None and not self.has_answered(self.liveness.pings.sent)

    def announce_silence(self, until: float, now: float) -> list[Effect]:
        if self.liveness is None:
            return []
        self.liveness.pacer.due_before_silence = len(self.liveness.pacer.waiting)
        # If we are about to block, whatever is kept back now would stay unsent throughout.
        effects = self.resume_sending(now) if until > now else []
        return effects + self._write(self.liveness.silence.announce(until, now), now)

    @property
    def ready_for_silence(self) -> bool:
        """Whether the peer knows that we will block, and has what we had for it."""
        if (liveness := self.liveness) is None:
            return True
        all_sent = not liveness.pacer.due_before_silence or liveness.silence.peer_is_excused
        return liveness.silence.peer_knows and all_sent

    def resume_sending(self, now: float) -> list[Effect]:
        """Stop catching up, and send what was kept back."""
        catch_up, self._catch_up = self._catch_up, None
        return self._write(catch_up.lines, now) if catch_up else []

    def _write(self, items: Iterable[wire.Message | bytes], now: float) -> list[Effect]:
        effects: list[Effect] = []
        for item in items:
            line = item if isinstance(item, bytes) else encode_lines([item])
            if self._catch_up is not None:
                self._catch_up.lines.append(line)
            else:
                self._last_sent = now
                effects.append(Send(self.peer, line))
        return effects

    def _watch_host(self) -> list[Effect]:
        assert self.liveness is not None
        if self._watching_host == self.liveness.should_watch_host:
            return []
        self._watching_host = not self._watching_host
        return [WatchHost(self.peer, self.liveness.timeout if self._watching_host else None)]


class SentPing(NamedTuple):
    peer: Peer
    token: int

    def is_awaited(self, links: Mapping[Peer, Link]) -> bool:
        link = links.get(self.peer)
        return link is not None and not link.hung_up and not link.has_answered(self.token)
