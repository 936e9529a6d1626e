"""A rank without a clock that can also give notice, and let the seats become overdue."""

from trio_replica._wire import messages as wire

from ..clockless.rank import ClocklessRank
from .witness import SeatingWitness, WorkerWitness


class SeatingRank(ClocklessRank):
    LEADER_WITNESS, WORKER_WITNESS = SeatingWitness, WorkerWitness

    def __init__(self, me, *, may_bind=False):
        super().__init__(me, None)
        self._may_bind = may_bind

    @property
    def may_lead(self):
        return self._may_bind and not self.witness.has_met_a_leader

    def connect(self, now, connection):
        if self.may_lead:  # It has tried to bind, and found the port taken.
            self.found_port_taken = True
        super().connect(now, connection)

    def give_notice(self, now):
        self._enter_if_ready(now)
        self.witness.does(wire.Notice())
        self.rules.services.notices.give_notice(self.rules, now)
        self._perform(now)

    def stop_holding_seats(self, now):
        self.witness.overdue = True
        self.rules._seats_held.reset(now)
        self.tick(now)
