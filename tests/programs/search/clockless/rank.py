"""A rank for the searches without a clock, where the time is always 0.

No timer can run out by itself then, so this makes them do so on request. It also keeps the number
of states finite and small, by forgetting prose and by joining steps whose order changes nothing.
"""

import math

from trio_replica._core.effects import SendEof

from ..driver import Rank, Stage
from ..record import EndOfStream

_BY_THE_BODY = ("call", "talk", "request_stop", "leave")


class ClocklessRank(Rank):
    PAUSE = 0

    def __init__(self, me, talk):
        super().__init__(me, 0, talk)
        self.connection = None  # On a worker: the network's name for its one connection.
        self._forget()

    def step(self, now, method, args):
        # Entering shows to nobody else, so a worker puts it off until its body has to do something.
        if method in _BY_THE_BODY:
            self._enter_if_ready(now)
        getattr(self, method)(now, *args)
        if self.me.rank:
            self._finish_workers_step(now)
        else:
            # Closing at once, not within a second, keeps a retrying worker's leftovers finite.
            for effect in list(self.outbox):
                if isinstance(effect, SendEof) and effect.peer in self.witness.sockets:
                    self.received(now, effect.peer, b"", EndOfStream)
        self._forget()

    def _finish_workers_step(self, now):
        if self.rules.over:
            self._enter_if_ready(now)
            self.say_goodbye(now)
        elif self.deadline <= now:  # The pause before the next dial.
            self.tick(now)
        if not self.witness.sockets:
            self.connection = None

    def _enter_if_ready(self, now):
        waiting = self.stage is Stage.WAITING and not self.witness.gave_up
        if self.me.rank and waiting and self.rules.ready:
            self.enter(now)

    def _forget(self):
        self.rules.deadline = math.inf
        self.alarms.clear()
        if self.me.rank:
            self.rules.why_no_leader = self.rules.address = self.rules.leader_host = ""
            self.rules.was_welcomed_back = False  # It only chooses an error, after the rules end.
        else:
            self.rules._absences._notes.clear()
            self.rules._next_roll_call = math.inf

    def connect(self, now, connection):
        self.connection = connection
        self.connected(now, self.witness.dials[0])

    def read(self, now, connection, data, loss=None):
        if self.me.rank:
            [connection] = self.witness.sockets
        elif connection not in self.witness.sockets:  # Accepting shows to nobody else either.
            self.connected(now, connection)
        self.received(now, connection, data, loss)

    # Timers

    def call_the_roll(self, now):
        self.rules._next_roll_call = now
        self.tick(now)

    def pings_awaited(self):
        return [(peer, claim.holder.peer, claim.token) for peer, claim in self.rules.claims.items()]

    def tire_of_ping(self, now, claimant):
        self.rules.claims[claimant].timer.reset(now)
        self.tick(now)
