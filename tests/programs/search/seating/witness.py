"""What a witness also follows once ranks can be automatic: the bench, spares and `previous`.

With `rule.py`, it checks these:

- The leader assembles as soon as it can fill every seat. An earlier rank comes before a wish, and
  the rest are seated in natural order of host.
- A process passes on its last assembly, its rank there and the free seats.
- Nothing that a spare does ends the replica. It is held until it is told the verdict, and is not
  needed only if the replica ended well.
- A spare's deadline is suspended exactly while a leader holds it.
- A leader steps down if, and only if, a process on its host has a better claim.
- Nobody is stuck. While a leader runs, every other process must become a rank or a spare.
"""

import math
from dataclasses import dataclass, replace

from msgspec import structs

from trio_replica._core import effects
from trio_replica._core.member import Phase
from trio_replica._seats.plan import previous_of
from trio_replica._util.text import from_ranges
from trio_replica._wire import messages as wire

from ..record import LOCAL, LeaderWitness, Record, Witness, require
from .rule import Claims, has_better_claim_to_lead, seats_freed_by


@dataclass
class SeatRecord(Record):
    gave_notice: bool = False
    passes_on: wire.Previous | None = None  # If it enters another block: as `previous`.

    def remains(self):
        remains = super().remains()
        return replace(remains, gave_notice=False) if self.assembled else remains


def _meaning(previous):
    return previous and (
        previous.id,
        previous.attempt,
        previous.rank,
        {*from_ranges(previous.free)},
    )


class _AnyWitness(Witness):
    def __init__(self, me):
        super().__init__(me)
        self.record = SeatRecord(me.rank, me.pid, me.attempt)
        self.leaving = []  # As the verdict has it.

    def does(self, deed):
        super().does(deed)
        self.record.gave_notice |= isinstance(deed, wire.Notice)

    def looks_at(self, rules, new_effects, answer):
        super().looks_at(rules, new_effects, answer)
        record = self.record
        if record.assembled:
            require(rules.me.rank == record.rank, "a rank is the one that it was told")
        if record.loss and record.ending.kind != "finished" and not self.sockets:
            previous = previous_of(rules)
            free = seats_freed_by(record.ending, self.leaving)
            due = record.assembled.id, record.assembled.attempt, record.rank, free
            require(_meaning(previous) == due, "a survivor passes on its seat and the free ones")
            if not record.gave_notice and record.own_cause != "cancelled":
                record.passes_on = previous


class WorkerWitness(_AnyWitness):
    def __init__(self, me):
        super().__init__(me)
        self.claim = me.rank
        self.knows = _meaning(me.previous)
        self.has_been_a_spare = self.has_met_a_leader = False
        self.deadline_is_suspended = False
        self.is_not_needed = self.said_not_needed = False
        self._hangs_up(None)

    def _hangs_up(self, peer):
        self.is_held = self.is_spare = False
        self.seat = self.claim

    def _reads(self, peer, message):
        match message:
            case wire.Welcome():
                self.is_held = self.has_met_a_leader = True
            case wire.Seat(rank):
                self.seat = rank
            case wire.Assembled() if not self.gave_up:
                self.record.rank = self.seat
            case wire.Spare(replica_id, attempt):
                self.is_spare = self.has_been_a_spare = True
                self.knows = replica_id, attempt, None, set()
            case wire.End(kind) if self.is_spare:
                self.is_not_needed = kind in ("finished", "shutdown")
                self.knows = (*self.knows[:3], seats_freed_by(message, message.leaving))
                return
            case wire.End():
                self.leaving = message.leaving
        super()._reads(peer, message)

    def _sends(self, peer, message):
        if isinstance(message, wire.Join):
            require(message.rank == self.claim, "a rank that was only given is never claimed")
            require(_meaning(message.previous) == self.knows, "a `join` tells of the last assembly")
            may_not_lead = message.found_port_taken and self.has_met_a_leader
            require(not may_not_lead, "a process that has met a leader does not offer to lead")

    def sees(self, effect):
        super().sees(effect)
        match effect:
            case effects.MoveAssemblyDeadline(deadline):
                suspended = deadline == math.inf
                require(suspended != self.deadline_is_suspended, "no redial prolongs a deadline")
                self.deadline_is_suspended = suspended
            case effects.FailAssembly(wire.End()):
                self.said_not_needed = True

    def looks_at(self, rules, new_effects, answer):
        super().looks_at(rules, new_effects, answer)
        is_running = rules.phase is Phase.RUNNING
        require(not (self.gave_up and is_running), "a worker that has given up never starts")
        dismissed = self.said_not_needed == self.is_not_needed
        require(dismissed, "a spare is not needed if, and only if, the replica ended well")
        if not (rules.over or self.record.assembled or self.gave_up):
            suspended = self.deadline_is_suspended == (self.has_been_a_spare and self.is_held)
            require(suspended, "a spare's deadline is suspended exactly while a leader holds it")


class SeatingWitness(_AnyWitness, LeaderWitness):
    """The leader's. It works out afresh who may sit where."""

    def __init__(self, me):
        super().__init__(me)
        self.bench = []  # Who was told `standby`, and has not been seated or hung up on since.
        self.spares = []  # Those of them who were told `spare`.
        self.notices = []
        self.overdue = self.may_step_down = self.has_stepped_down = False

    @property
    def is_assembling(self):
        return not (self.record.seated or LOCAL in self.gone or self.has_stepped_down)

    def claims(self):
        joins = {rank: self.joins[peer] for rank, peer in self.seats.items()}
        fixed = {rank: join for rank, join in joins.items() if not (rank and join.automatic)}
        rankless = [join for rank, join in joins.items() if rank not in fixed]
        rankless += [self.joins[peer] for peer in self.bench]
        return Claims(fixed, rankless, overdue=self.overdue)

    def enters(self):
        """The seats are judged when it sends `assembled`, since it gives them out just before."""

    def _reads(self, peer, message):
        super()._reads(peer, message)
        if isinstance(message, wire.Join) and self.is_assembling:
            self.may_step_down = has_better_claim_to_lead(message, self.joins[LOCAL])
        elif isinstance(message, wire.Notice) and not self.record.first_cause:
            self.notices = sorted([*self.notices, self.joins[peer].rank])

    def _note_cause(self, peer, kind, *, blames_leader=False):
        if peer in self.bench:  # So it is no cause, and any verdict that follows is a violation.
            self.gone.append(peer)
        super()._note_cause(peer, kind, blames_leader=blames_leader)

    def sees(self, effect):
        super().sees(effect)
        if isinstance(effect, effects.StopListening) and self.is_assembling:
            require(self.may_step_down, "a leader steps down only for a better claim")
            self.has_stepped_down = True

    def _sends(self, peer, message):
        join = self.joins.get(peer)
        match message:
            case wire.Standby():
                self._puts_on_bench(peer, join)
            case wire.Seat(rank):
                require(peer in self.bench and join.automatic, "a seat goes to one on standby")
                require(self.seats.setdefault(rank, peer) == peer, "no rank is seated twice")
                self.joins[peer] = structs.replace(join, rank=rank)
                self.bench.remove(peer)
            case wire.Spare():
                require(peer in self.bench and self.record.seated, "a spare is one left over")
                self.spares.append(peer)
            case wire.Assembled() | wire.Result() | wire.Stop():
                require(peer in self.seats.values(), "a spare has no part in the replica")
                if not self.record.seated:
                    self._assembles()
            case wire.TimedOut():
                return self._times_out({*from_ranges(message.missing)})
            case wire.End():
                self.leaving = message.leaving
                listed = list(from_ranges(message.leaving)) == self.notices
                require(listed, "the verdict lists every notice that came before it")
        super()._sends(peer, message)

    def _puts_on_bench(self, peer, join):
        require(not self.may_step_down, "a leader gives way to a better claim")
        if join.automatic:
            is_there = any(self.joins[other].pid == join.pid for other in self.bench)
            require(not is_there, "a process that dials again is counted once")
        else:
            holder = self.joins[self.seats[join.rank]] if self.record.seated else None
            require(holder and holder.automatic, "a fixed rank wins its seat")
        self.bench.append(peer)

    def _assembles(self):
        LeaderWitness.enters(self)
        require(len({*self.record.seated}) == self.nnodes, "no process has two ranks")
        joins = {rank: self.joins[peer] for rank, peer in self.seats.items() if rank}
        self.claims().judge({rank: join for rank, join in joins.items() if join.automatic})

    def _times_out(self, named):
        if not self.record.seated:
            claims = self.claims()
            absent = named <= claims.open - claims.survivors.keys()
            require(absent and (named or claims.fill_every_seat), "a timeout names the absent")

    def _hangs_up(self, peer):
        if self.may_step_down:
            self.gone.append(peer)
        if peer in self.bench:
            pids = [join.pid for join in self.joins.values()]
            dialled_again = pids.count(self.joins[peer].pid) > 1
            has_cause = peer in self.gone or LOCAL in self.gone or dialled_again
            require(has_cause or peer in self.told, "a spare is held until it is told the verdict")
            self.bench.remove(peer)
        self.spares = [other for other in self.spares if other != peer]
        super()._hangs_up(peer)

    def looks_at(self, rules, new_effects, answer):
        super().looks_at(rules, new_effects, answer)
        if self.record.seated:
            require(self.spares == self.bench, "whoever is left over is told so")
        elif self.is_assembling and rules.ready:
            require(self.claims().fill_every_seat, "a seat waits for its survivor")
        elif self.is_assembling:
            require(not self.claims().fill_every_seat, "a full replica assembles at once")
