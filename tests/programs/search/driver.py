"""One process: the real rules, driven by hand as the tasks in `_block.py` drive them with trio.

Each method is one step that no other task can interrupt: it shows the witness what goes in, tells
the rules, and shows the witness what comes out.

Admission is trio code, so it cannot run here. A plain stand-in takes its place: one dial at a time,
no secret, and terms that always agree.
"""

import math
from enum import StrEnum

from trio_replica._core import effects
from trio_replica._seats.leader import STILL_BUSY, SeatingLeader
from trio_replica._seats.worker import SeatingWorker
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import decode, encode

from .record import Dial, LeaderWitness, Witness, call_for, hex_of
from .talker import Talker

_ON_THE_NETWORK = Dial | effects.Send | effects.SendEof | effects.Close | effects.WatchHost
_SERVICES = ("collectives", "mailbox", "relay", "notices", "silence")
_THE_DIAL = 1
_OURS, _THEIRS = "10.0.0.2", "10.0.0.1"
_RESTART_TIMEOUT = 300


class Stage(StrEnum):
    WAITING = "waiting for everybody"
    BODY = "in its body"
    GOODBYE = "saying goodbye"
    CLOSED = "closed"


def join_of(rank, nnodes, pid, silence_timeout, attempt=0):
    who = rank, nnodes, f"host{pid}", pid
    return wire.Join(wire.VERSION, *who, silence_timeout, attempt=attempt, features=wire.FEATURES)


class Rank:
    LEADER_WITNESS, WORKER_WITNESS = LeaderWitness, Witness
    PAUSE = 0.25  # between two dials

    def __init__(self, me, now, talk):
        if me.rank:
            self.rules = SeatingWorker(me, math.inf, _RESTART_TIMEOUT, now)
        else:
            self.rules = SeatingLeader(me, hex_of(me.pid, 8), math.inf, now)
        for name in _SERVICES:  # Or two states could differ only in which of them had been made.
            getattr(self.rules.services, name)
        self.me = me
        self.witness = (self.WORKER_WITNESS if me.rank else self.LEADER_WITNESS)(me)
        self.talker = talk and Talker(talk, self.rules, self.witness.record)
        self.stage = Stage.WAITING
        self.outbox = []  # What the model network has yet to perform.
        self.alarms = {}  # When each connection's task wakes by itself.
        # The stand-in for admission
        self.found_port_taken = False
        self._patience = me.silence_timeout  # for the answer to a `join`
        self.next_dial = math.inf
        if me.rank:
            self._dial(now)

    @property
    def deadline(self):
        return min([self.rules.deadline, self.next_dial, *self.alarms.values()])

    # The network and the clock

    def connected(self, now, peer):
        self.witness.connected(peer)
        if self.me.rank:
            join = self.rules.join(_OURS, self.found_port_taken, now)
            self.rules.effects.append(effects.Send(peer, encode(join)))
            self.alarms[peer] = now + self._patience
        self._perform(now)

    def dial_failed(self, now, peer):
        self.witness.dial_failed(peer)
        self._perform(now)

    def received(self, now, peer, data, loss=None):
        """`loss` is a subclass of `PeerLost`, since two exceptions are never equal."""
        for message in self.witness.received(peer, data, loss):
            if self.talker:
                self.talker.reads(peer, message)
        link = self.rules.links.get(peer)
        if link is None:
            line, _, data = data.partition(b"\n")
            link = self._admit(now, peer, line and decode(line), loss)
        if link is not None:
            if data:
                self.rules.received(link, data, now)
            if loss and not link.closed:
                self.rules.lost(link, loss(), now)
            self.alarms[peer] = link.deadline
        self._perform(now)

    def check(self, now, peer, unsent):
        """One connection's alarm has gone off."""
        link = self.rules.links.get(peer)
        if link is None:
            self._patience *= 2
            self.rules.effects.append(effects.Close(peer))
        elif silence := link.check(unsent, now):
            self.rules.lost(link, silence, now)
        else:
            self.alarms[peer] = link.deadline

    def tick(self, now):
        if now >= self.next_dial:
            self._dial(now)
        else:
            self.rules.tick(now)
            self._perform(now)

    # The stand-in for admission

    def _dial(self, now):
        self.next_dial = math.inf
        self.rules.effects.append(Dial(_THE_DIAL))
        self._perform(now)

    def _admit(self, now, peer, first, loss):
        """Return the link, if the first message on this connection leads to one."""
        rules = self.rules
        if isinstance(first, wire.Welcome):
            return rules.welcomed(peer, first, _OURS, _THEIRS, now)
        if isinstance(first, wire.Join) and rules.over:
            rules.effects.append(effects.Send(peer, encode(wire.Retry(wire.VERSION, STILL_BUSY))))
        elif isinstance(first, wire.Join) and not loss:
            return rules.join(peer, first, _THEIRS, now)
        rules.effects.append(effects.Close(peer))
        return None

    def _go_on_with_admission(self, now):
        sockets, dials = self.witness.sockets, self.witness.dials
        if self.stage is Stage.GOODBYE:
            self.next_dial = math.inf
            unlinked = [peer for peer in sockets if peer not in self.rules.links]
            self._carry_out(now, [effects.Close(peer) for peer in (*dials, *unlinked)])
        elif self.me.rank and not (self.rules.over or sockets or dials):
            self.next_dial = min(self.next_dial, now + self.PAUSE)

    # The block

    def enter(self, now):
        self.stage = Stage.BODY
        self.witness.enters()
        self.rules.enter(now)
        self._perform(now)

    def call(self, now, op, padding=0):
        record = self.witness.record
        call = call_for(op, record, padding)
        self.witness.does(call_for(op, record))
        self.rules.services.collectives.call(self.rules, call, now)
        self._perform(now)

    def talk(self, now, method, *args):
        getattr(self.talker, method)(now, *args)
        self._perform(now)

    def request_stop(self, now):
        stop = wire.Stop(f"asked by {self.me.pid}")
        self.witness.does(stop)
        self.rules.services.notices.request_stop(self.rules, stop.detail, now)
        self._perform(now)

    def leave(self, now, kind):
        self.witness.does(wire.Leave(kind))
        self.rules.leave(wire.Leave(kind), now)
        self._perform(now)

    def give_up(self, now):
        self.witness.does(wire.GiveUp())
        self.rules.give_up(now)
        self._perform(now)

    def say_goodbye(self, now):
        self.stage = Stage.GOODBYE
        self.rules.say_goodbye(now)
        self._perform(now)

    def _perform(self, now):
        new, collectives = self.rules.effects.copy(), self.rules.services.collectives
        self.rules.effects.clear()
        self._carry_out(now, new)
        answer, collectives.answer = collectives.answer, None
        self.witness.looks_at(self.rules, new, answer)
        if self.talker:
            self.talker.looks_at(new)
        self._go_on_with_admission(now)
        if self.stage is Stage.GOODBYE and not self.witness.sockets:
            self.stage = Stage.CLOSED

    def _carry_out(self, now, new):
        for effect in new:
            self.witness.sees(effect)
            if isinstance(effect, effects.MoveDeadline):
                self.alarms[effect.peer] = effect.deadline
            elif isinstance(effect, effects.Close):
                self.alarms.pop(effect.peer, None)
        self.outbox += [effect for effect in new if isinstance(effect, _ON_THE_NETWORK)]
