"""The promises about time that one process can keep by itself, watched from outside.

The numbers are those of the specification. They are spelled out here, and not imported, so that a
wrong constant in the source cannot agree with itself.

With `invariants.py`, it checks these:

- A silent peer is lost by its timeout, and nobody is lost before it, or before its allowance is
  over.
- Nobody is blamed for up to 6 s of stalls and held links, for a thin link, or for any stall of the
  leader before it assembles. The protocol makes two exceptions, since a goodbye is short: a
  worker's `shutdown()` blames a leader that is stalled unannounced, and last words can be lost if
  the link is held for the whole goodbye.
- A stuck peer costs the goodbye under a second, and no goodbye outlasts the silence timeout. For a
  shutdown, both count from when the leader's announced silence is over.
- A claimant has its answer within the silence timeout.
- A peer inside `allow_silence` is sent a bulky value only when it has just shown that it is
  reading.
- No task sleeps past something that is due, and the clock never stands still.
- By the horizon, everything that was due has happened. So slowness only slows an assembly, and a
  dead holder loses its seat.
"""

from dataclasses import dataclass

from trio_replica._core import effects
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import decode

from ..record import require, without_padding

SILENCE_TIMEOUT = 10
_GOODBYE = 1
_BULK = 32 * 1024
# A rank that was stalled may allow its peer a little longer, counted from when it woke.
_AFTER_OWN_STALL = SILENCE_TIMEOUT / 2
_ROUNDING = 1e-9


@dataclass
class _Connection:
    heard_at: float
    part_of_a_line: bytes = b""
    beating: bool = False  # from `seated` or `wait` until a hang-up
    hushed_at: float = 0
    excused_until: float = 0
    told_to_wait_at: float | None = None
    sent_bulk_blindly: bool = False
    goodbye_at: float | None = None
    progress_at: float = 0
    unsent: int = 0

    @property
    def lost_at(self):
        return max(self.heard_at, self.excused_until) + SILENCE_TIMEOUT


class Stopwatch:
    def __init__(self, is_leader):
        self.is_leader = is_leader
        self.connections = {}
        self.shutting_down = False
        self.wrote_leave = False

    # What goes in

    def connected(self, now, peer):
        self.connections[peer] = _Connection(now)

    def received(self, now, peer, data):
        connection = self.connections[peer]
        if not data:
            return
        connection.heard_at = now
        data = connection.part_of_a_line + without_padding(data)
        *lines, rest = data.split(b"\n")
        if connection.part_of_a_line or rest:  # Only a bulky line arrives in parts.
            connection.progress_at = now
        connection.part_of_a_line = rest
        for message in map(decode, lines):
            if isinstance(message, wire.Welcome):
                connection.beating = True
            elif isinstance(message, wire.Hush):
                connection.hushed_at = now
                connection.excused_until = now + message.seconds if message.seconds else 0

    def is_told_unsent(self, now, peer, size):
        connection = self.connections[peer]
        if connection.goodbye_at is not None:
            if size < connection.unsent:
                connection.progress_at = now
            connection.unsent = size

    def says_goodbye(self, now, *, own_cause):
        self.shutting_down = own_cause == "shutdown"
        if own_cause == "left" and not (self.is_leader or self.wrote_leave):
            return  # Its `leave` is behind its last message, and the goodbye begins with that.
        for connection in self.connections.values():
            if connection.goodbye_at is None:
                connection.goodbye_at = now

    # What comes out

    def found_silent(self, now, effects_of_a_tick):
        """The peers that were given up for their silence."""
        silent = []
        for effect in effects_of_a_tick:
            it = isinstance(effect, effects.Close) and self.connections.get(effect.peer)
            if it and it.beating and it.goodbye_at is None:
                promise = "nobody is lost before its timeout and its allowance are over"
                require(now >= it.lost_at - _ROUNDING, promise)
                silent.append(effect.peer)
        return silent

    def sees(self, now, effect):
        if isinstance(effect, effects.Send) and len(effect.line) > _BULK:
            it = self.connections[effect.peer]
            it.sent_bulk_blindly |= it.excused_until > now > it.heard_at
        match effect:
            case effects.Send(peer, line) if self.is_leader:
                connection, message = self.connections[peer], decode(without_padding(line))
                if isinstance(message, wire.Welcome):
                    connection.beating = True
                    connection.told_to_wait_at = now if isinstance(message, wire.Wait) else None
            case effects.Send(peer, line) if line.startswith(b'{"type":"leave","kind":"left"'):
                self.wrote_leave, self.connections[peer].goodbye_at = True, now
            case effects.SendEof(peer):
                connection = self.connections[peer]
                connection.beating, connection.goodbye_at = False, now
            case effects.Close(peer) if peer in self.connections:
                del self.connections[peer]

    # What is due

    def sleeps_until(self, then, woke_at):
        """Check that it may do nothing until `then`. Its last stall ended at `woke_at`."""
        for it in self.connections.values():
            # Only a last line may be sent so, since then there is no host left to watch.
            blind = it.beating and it.sent_bulk_blindly
            require(not blind, "an excused peer gets bulk only when it is reading")
        for due, grace, promise in self._due():
            latest = max(due, woke_at + grace) if woke_at else due
            require(then <= latest + _ROUNDING, promise)

    def _due(self):
        for it in self.connections.values():
            if it.beating:
                yield it.lost_at, _AFTER_OWN_STALL, "a silent peer is lost by its timeout"
            if (start := it.goodbye_at) is not None:
                if self.shutting_down and not self.is_leader:
                    excused_until = it.excused_until and it.excused_until + SILENCE_TIMEOUT
                    start = max(start, it.hushed_at, excused_until)
                stuck = max(start, it.progress_at) + _GOODBYE
                yield stuck, _GOODBYE, "a stuck peer costs the goodbye under a second"
                yield start + SILENCE_TIMEOUT, _GOODBYE, "no goodbye outlasts the silence timeout"
            elif it.told_to_wait_at is not None:
                due = it.told_to_wait_at + SILENCE_TIMEOUT
                yield due, _GOODBYE, "a claimant waits no longer than the silence timeout"
