"""TCP, with as much detail as the timing rules depend on.

Bytes take time to arrive, a receive buffer fills up, and the kernel goes on working while its
process is stalled or gone. A byte that reaches a closed socket resets the connection, and whatever
that socket had yet to send is thrown away.
"""

import math
from typing import NamedTuple

from trio_replica._core import effects
from trio_replica._wire.losses import Disconnected, Silent

from .. import record
from ..memo import memo
from ..record import EndOfStream

RECEIVE_BUFFER = 36 * 1024
SECONDS_PER_BURST = 0.5

# A socket is new until its process has noticed it, and dead when its host has lost power.
NEW, OPEN, CLOSED, DEAD = "new", "open", "closed", "dead"


class Dial(NamedTuple):
    pid: int
    peer: int
    done_at: float
    refused: bool = False


class Socket(NamedTuple):
    pid: int
    peer: int  # what its process calls it
    state: str = NEW
    noticeable_at: float = 0
    # Outgoing
    queued: bytes = b""
    eof_queued: bool = False
    held_until: float = 0
    next_burst: float = 0
    flying: tuple = ()  # (when it arrives, bytes or a kind of loss)
    # Incoming
    arrived: bytes = b""
    loss: type | None = None
    # The kernel's own timeout, and since when it has had no answer or no room
    watch_seconds: float | None = None
    stuck_since: float | None = None

    @property
    def readable(self):
        return self.state == OPEN and bool(self.arrived or self.loss)

    @property
    def bytes_flying(self):
        return sum(len(item) for _, item in self.flying if isinstance(item, bytes))


@memo
def _shared(data):
    """Many worlds hold the same part of a bulky line. One copy will do for all."""
    return data


class Network:
    """A working copy, for one step. Sockets `i` and `i ^ 1` are the two ends of a connection."""

    def __init__(self, dials, sockets, now, bounds):
        self.dials, self.sockets = list(dials), list(sockets)
        self.now, self.bounds = now, bounds

    def _set(self, index, **fields):
        self.sockets[index] = self.sockets[index]._replace(**fields)

    # What processes do

    def perform(self, pid, kind, peer, argument=None):
        if kind is record.Dial:
            self.dials.append(Dial(pid, peer, self.now + self.bounds.dial_seconds))
        elif kind is effects.Close and any(dial[:2] == (pid, peer) for dial in self.dials):
            self.forget_dial(pid, peer)
        else:
            [index] = (i for i in self._owned_by(pid) if self.sockets[i].peer == peer)
            if kind is effects.Send:
                self._set(index, queued=_shared(self.sockets[index].queued + argument))
            elif kind is effects.SendEof:
                self._set(index, eof_queued=True)
            elif kind is effects.WatchHost:
                self._set(index, watch_seconds=argument)
            else:
                self._close(index)

    def _owned_by(self, pid):
        return [i for i, it in enumerate(self.sockets) if it.pid == pid and it.state in (NEW, OPEN)]

    def forget_dial(self, pid, peer):
        self.dials = [dial for dial in self.dials if dial[:2] != (pid, peer)]

    def notice(self, index):
        self._set(index, state=OPEN, noticeable_at=0)

    def read(self, index):
        self._set(index, arrived=b"")

    def stop_listening(self, pid):
        for index in self._owned_by(pid):
            if self.sockets[index].state == NEW:
                self._close(index)

    def _close(self, index):
        unread = self.sockets[index].arrived
        self._set(index, state=CLOSED, eof_queued=True, arrived=b"", loss=None, watch_seconds=None)
        if unread:
            self._reset(index)

    def _reset(self, index):
        socket = self.sockets[index]
        arrival = max(self.now, socket.held_until) + self.bounds.latency
        flying = (*socket.flying, (arrival, Disconnected))
        self._set(index, queued=b"", eof_queued=False, flying=flying)

    # Faults

    def hold(self, index, seconds):
        self._set(index, held_until=self.now + seconds)

    def cut_power(self, pid):
        self.dials = [dial for dial in self.dials if dial.pid != pid]
        for index, socket in enumerate(self.sockets):
            if socket.pid == pid:
                self.sockets[index] = Socket(pid, socket.peer, DEAD, flying=socket.flying)
                never = tuple((math.inf, item) for _, item in self.sockets[index ^ 1].flying)
                self._set(index ^ 1, flying=never, held_until=math.inf)

    # What the kernels do

    def answer_dials(self, *, listening):
        for dial in [dial for dial in self.dials if dial.done_at <= self.now and not dial.refused]:
            self.forget_dial(dial.pid, dial.peer)
            if listening:
                accept_at = self.now + self.bounds.accept_seconds
                theirs = Socket(0, len(self.sockets) // 2 + 1, noticeable_at=accept_at)
                self.sockets += [Socket(dial.pid, dial.peer), theirs]
            else:
                self.dials.append(dial._replace(refused=True))

    def flow(self):
        for index in range(len(self.sockets)):
            while (flying := self.sockets[index].flying) and flying[0][0] <= self.now:
                self._set(index, flying=flying[1:])
                self._arrive(index ^ 1, flying[0][1])
        for index, socket in enumerate(self.sockets):
            if socket.queued or socket.eof_queued:
                self._launch(index)
            if socket.watch_seconds or socket.stuck_since is not None:
                self._watch(index)

    def _arrive(self, index, item):
        socket = self.sockets[index]
        if isinstance(item, bytes) and socket.state == CLOSED:
            self._reset(index)
        elif isinstance(item, bytes):
            self._set(index, arrived=_shared(socket.arrived + item))
        elif socket.state != CLOSED:
            self._set(index, loss=socket.loss or item)

    def _room(self, index):
        waiting = len(self.sockets[index ^ 1].arrived)
        return RECEIVE_BUFFER - waiting - self.sockets[index].bytes_flying

    def _launch(self, index):
        socket, arrival = self.sockets[index], self.now + self.bounds.latency
        if self.now < max(socket.held_until, socket.next_burst):
            return
        size = min(len(socket.queued), self._room(index), self.bounds.burst)
        flying, queued = socket.flying, _shared(socket.queued[size:])
        if size:
            flying += ((arrival, _shared(socket.queued[:size])),)
        if socket.eof_queued and not queued:
            flying += ((arrival, EndOfStream),)
        self._set(
            index,
            queued=queued,
            eof_queued=socket.eof_queued and bool(queued),
            next_burst=self.now + SECONDS_PER_BURST if size == self.bounds.burst else 0,
            flying=flying,
        )

    def _watch(self, index):
        socket = self.sockets[index]
        stuck = self.sockets[index ^ 1].state == DEAD or (socket.queued and not self._room(index))
        if not (stuck and socket.watch_seconds):
            self._set(index, stuck_since=None)
        elif socket.stuck_since is None:
            self._set(index, stuck_since=self.now)
        elif self.now >= socket.stuck_since + socket.watch_seconds:
            self._set(index, loss=socket.loss or Silent)

    def next_event(self):
        times = [dial.done_at for dial in self.dials]
        for socket in self.sockets:
            times += [socket.noticeable_at, *(arrival for arrival, _ in socket.flying[:1])]
            if socket.queued or socket.eof_queued:
                times.append(max(socket.held_until, socket.next_burst))
            if socket.stuck_since is not None:
                times.append(socket.stuck_since + socket.watch_seconds)
        return min((time for time in times if time > self.now), default=math.inf)
