"""A rank for the searches with a clock: it has a stopwatch on it, and can use `allow_silence`."""

from trio_replica._wire.losses import Silent

from ..driver import Rank
from .stopwatch import Stopwatch


class TimedRank(Rank):
    def __init__(self, me, now, talk):
        self.stopwatch = Stopwatch(is_leader=me.rank == 0)
        self.silent_until = None  # Inside `allow_silence`: when the allowance is over.
        self.has_blocked = False
        super().__init__(me, now, talk)

    def step(self, now, method, args):
        getattr(self, method)(now, *args)

    def connected(self, now, peer):
        self.stopwatch.connected(now, peer)
        super().connected(now, peer)

    def received(self, now, peer, data, loss=None):
        self.stopwatch.received(now, peer, data)
        super().received(now, peer, data, loss)

    def check(self, now, peer, unsent):
        self.stopwatch.is_told_unsent(now, peer, unsent)
        super().check(now, peer, unsent)
        for silent in self.stopwatch.found_silent(now, self.rules.effects):
            self.witness.received(silent, b"", Silent)
        self._perform(now)

    def say_goodbye(self, now):
        self.stopwatch.says_goodbye(now, own_cause=self.witness.record.own_cause)
        super().say_goodbye(now)

    def begin_silence(self, now, seconds):
        self.silent_until = now + seconds
        self.rules.services.silence.begin(self.rules, self.silent_until, now)
        self._perform(now)

    def block(self, now):
        self.has_blocked = True

    def end_silence(self, now):
        until, self.silent_until, self.has_blocked = self.silent_until, None, False
        self.rules.services.silence.end(self.rules, until, now)
        self._perform(now)

    def _carry_out(self, now, new):
        for effect in new:
            self.stopwatch.sees(now, effect)
        super()._carry_out(now, new)
