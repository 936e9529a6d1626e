"""One process: a real endpoint, driven by hand as `Session` drives it with trio.

There is no rule of the protocol here. Each method is one step that no other task can interrupt:
it shows the witness what goes in, tells the endpoint, and shows the witness what comes out.
"""

from enum import StrEnum
from functools import partial

from trio_replica._protocol import effects
from trio_replica._protocol import messages as wire
from trio_replica._protocol.leader_endpoint import LeaderEndpoint
from trio_replica._protocol.worker_endpoint import WorkerEndpoint

from .record import LeaderWitness, Witness, call_for, hex_of
from .talker import Talker

_ON_THE_NETWORK = effects.Dial | effects.Send | effects.SendEof | effects.Close | effects.WatchHost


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

    def __init__(self, me, secret, now, talk):
        kind = WorkerEndpoint if me.rank else LeaderEndpoint
        self.endpoint = kind(me, secret, partial(hex_of, me.pid), now)
        self.member = self.endpoint.member
        self.witness = (self.WORKER_WITNESS if me.rank else self.LEADER_WITNESS)(me)
        self.talker = talk and Talker(talk, self.endpoint, self.witness.record)
        self.stage = Stage.WAITING
        self.outbox = []  # What the model network has yet to perform.
        if me.rank:
            self._perform(now, self.endpoint.dial(now))

    # The network and the clock

    def connected(self, now, peer):
        self.witness.connected(peer)
        self._perform(now, self.endpoint.connected(peer, "10.0.0.1", "10.0.0.2", now))

    def dial_failed(self, now, peer):
        self.witness.dial_failed(peer)
        self._perform(now, self.endpoint.dial_failed(peer, ConnectionRefusedError(), now))

    def received(self, now, peer, data, loss=None):
        """`loss` is a subclass of `PeerLost`, since two exceptions are never equal."""
        for message in self.witness.received(peer, data, loss):
            if self.talker:
                self.talker.reads(peer, message)
        self._perform(now, self.endpoint.received(peer, data or None, loss and loss(), now))

    def tick(self, now, unsent=()):
        self._perform(now, self.endpoint.tick(now, dict(unsent)))

    # The block

    def enter(self, now):
        self.stage = Stage.BODY
        self.witness.enters()
        self._perform(now, self.endpoint.enter(now))

    def call(self, now, op, padding=0):
        record = self.witness.record
        self._act(now, call_for(op, record), self.member.call(call_for(op, record, padding)))

    def talk(self, now, method, *args):
        self._perform(now, self.endpoint.route(getattr(self.talker, method)(*args), now))

    def request_stop(self, now):
        stop = wire.Stop(f"asked by {self.member.me.pid}")
        self._act(now, stop, self.member.request_stop(stop.detail))

    def leave(self, now, kind):
        self._act(now, wire.Leave(kind), self.member.leave(wire.Leave(kind)))

    def give_up(self, now):
        self._act(now, wire.GiveUp(), self.member.give_up())

    def say_goodbye(self, now):
        self.stage = Stage.GOODBYE
        self._perform(now, self.endpoint.say_goodbye(now))

    def _act(self, now, deed, member_effects):
        self.witness.does(deed)
        self._perform(now, self.endpoint.route(member_effects, now))

    def _perform(self, now, new):
        for effect in new:
            self.witness.sees(effect)
        self.outbox += [effect for effect in new if isinstance(effect, _ON_THE_NETWORK)]
        self.witness.looks_at(self.endpoint, new)
        if self.talker:
            self.talker.looks_at(new)
        if self.stage is Stage.GOODBYE and not self.witness.sockets:
            self.stage = Stage.CLOSED
            self.witness.closes()
