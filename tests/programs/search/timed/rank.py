"""A rank for the searches with a clock: it has a stopwatch on it, and can use `allow_silence`."""

from trio_replica._protocol.losses import Silent

from ..driver import Rank
from .stopwatch import Stopwatch


class TimedRank(Rank):
    def __init__(self, me, secret, now, talk):
        self.stopwatch = Stopwatch(is_leader=me.rank == 0)
        self.silent_until = None  # Inside `allow_silence`: when the allowance is over.
        self.has_blocked = False
        super().__init__(me, secret, now, talk)

    def step(self, now, method, args):
        getattr(self, method)(now, *args)

    def connected(self, now, peer):
        self.stopwatch.connected(now, peer)
        super().connected(now, peer)

    def dial_failed(self, now, peer):
        self.stopwatch.lacks_a_leader(now)
        super().dial_failed(now, peer)

    def received(self, now, peer, data, loss=None):
        self.stopwatch.received(now, peer, data)
        super().received(now, peer, data, loss)

    def tick(self, now, unsent=()):
        self.stopwatch.is_told_unsent(now, unsent)
        new = self.endpoint.tick(now, dict(unsent))
        for peer in self.stopwatch.found_silent(now, new):
            self.witness.received(peer, b"", Silent)
        self._perform(now, new)

    def say_goodbye(self, now):
        self.stopwatch.says_goodbye(now, own_cause=self.witness.record.own_cause)
        super().say_goodbye(now)

    def begin_silence(self, now, seconds):
        self.silent_until = now + seconds
        self._perform(now, self.endpoint.begin_silence(self.silent_until, now))

    def block(self, now):
        self.has_blocked = True

    def end_silence(self, now):
        until, self.silent_until, self.has_blocked = self.silent_until, None, False
        self._perform(now, self.endpoint.end_silence(until, now))

    def _perform(self, now, new):
        for effect in new:
            self.stopwatch.sees(now, effect)
        super()._perform(now, new)
