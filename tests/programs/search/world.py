"""All the processes and connections at one moment, and everything that can happen next.

A world is immutable, and its parts are interned, so that it is cheap to hash. Each distinct step
of a process runs the real code once, on a copy, and is remembered.
"""

import io
import itertools
import pickle
from typing import NamedTuple

from trio_replica import LossReason
from trio_replica._protocol import messages as wire
from trio_replica._protocol.codec import decode, encode
from trio_replica._protocol.member import Phase

from .invariants import check_safety
from .memo import memo
from .ranks import NNODES, Leader, Socket, Worker

# What a step uses up. The system's own steps and a body's calls and return use up nothing.
SYSTEM, BODY, FAULT, ACT, START = "system", "body", "fault", "act", "start"


def _freeze(value):
    """Equal bytes mean equal state, whatever attributes the real classes have."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Or the bytes would depend on which equal objects are also identical.
    pickler.dump(value)
    return buffer.getvalue()


class Process:
    """One state of one process. Of a dead one, only the record is left."""

    def __init__(self, frozen):
        self.frozen = frozen
        self.live, self.record = pickle.loads(frozen)
        self.rank, self.pid = self.record.rank, self.record.pid
        self.phase = self.live and self.live.member.phase
        self.frozen_record = _intern(_freeze(self.record))

    def __str__(self):
        return f"rank {self.rank}" + (f" (pid {self.pid})" if self.pid != self.rank else "")


_process = memo(Process)


@memo
def _intern(value):
    return value


def _snapshot(rank):
    return _process(_freeze((rank if rank.alive else None, rank.record)))


@memo
def _started(rank, pid, attempt):
    return _snapshot((Worker if rank else Leader)(rank, pid, attempt))


@memo
def _dead(process):
    return _process(_freeze((None, process.record.remains())))


@memo
def _step(process, method, args):
    rank, _ = pickle.loads(process.frozen)
    getattr(rank, method)(*(decode(arg) if isinstance(arg, bytes) else arg for arg in args))
    rank.settle()
    outbox, rank.outbox = rank.outbox, []
    sent = tuple((peer, it if isinstance(it, Socket) else encode(it)) for peer, it in outbox)
    return _snapshot(rank), sent


# A connection is a positive number, which is the leader's name for the peer. Each direction is a
# queue of lines: `+peer` to the leader, `-peer` to the worker. A queue exists while its reader
# has the socket open, and may end in one of these. The last two can overtake unread lines.
CLOSED, RESET, SILENCE = "the end of the stream", "a reset", "silence"
_PEERS_PER_PID = 10


class Network:
    def __init__(self, queues):
        self.queues = dict(queues)


_network = memo(Network)


def _append(queues, end, item):
    queue = queues.get(end)
    if queue is not None and not (queue and isinstance(queue[-1], str)):
        queues[end] = (*queue, item)


@memo
def _changed(network, change, direction=0, sent=()):
    """The network after `change`, and after a process has sent `sent` in `direction`."""
    queues = dict(network.queues)
    match change:
        case "connect", peer:
            queues[peer] = queues[-peer] = ()
        case "read", end:
            queues[end] = queues[end][1:]
        case "reset", peer:
            _append(queues, peer, RESET)
            _append(queues, -peer, RESET)
        case "forget ping", claimant, holder:  # A late pong would be ignored.
            stale = (encode(wire.Ping(claimant)), encode(wire.Pong(claimant)))
            for end in queues.keys() & {holder, -holder}:
                queues[end] = tuple(item for item in queues[end] if item not in stale)
        case "die", pid, last_sign:
            for end in list(queues):
                if end > 0 if pid is None else -end // _PEERS_PER_PID == pid:
                    del queues[end]
                    _append(queues, -end, last_sign)
    for peer, item in sent:
        _append(queues, direction * peer, CLOSED if isinstance(item, Socket) else item)
        if item is Socket.CLOSE:
            queues.pop(-direction * peer, None)
    return _network(tuple(sorted(queues.items())))


class World(NamedTuple):
    processes: tuple[Process, ...]  # by pid
    network: Network
    faults: int  # how many may still happen
    acts: int
    duplicated: bool


class Move(NamedTuple):
    kind: str
    story: str
    pid: int
    method: str | None = None  # the step that process `pid` takes
    args: tuple = ()
    change: tuple = ()  # what else happens to the network


def first_world(bounds):
    processes = tuple(_started(rank, rank, 0) for rank in range(NNODES))
    world = World(processes, _network(()), bounds.faults, bounds.acts, False)
    while bounds.assembled and not world.processes[0].record.seated:
        # The highest rank joins first, so that the order of joining is not that of the ranks.
        steps = [move for move in moves(world, bounds) if move.kind == SYSTEM]
        dials = [move for move in steps if move.method == "dial"]
        world = after(world, next((move for move in steps if move.pid == 0), None) or dials[-1])
    return world


def after(world, move):
    """The next world. Raises if a promise is broken on the way."""
    processes, network, faults, acts, duplicated = world
    kind, _, pid, method, args, change = move
    if kind == START:
        rank, is_duplicate = args
        process, duplicated = _started(rank, pid, 1), duplicated or is_duplicate
    elif method is None:
        process = processes[pid] if change[0] == "reset" else _dead(processes[pid])
        network = _changed(network, change)
    else:
        process, sent = _step(processes[pid], method, args)
        network = _changed(network, change, 1 if process.rank else -1, sent)
    earlier, later = processes[:pid], processes[pid + 1 :]
    if kind == START or process.frozen_record is not processes[pid].frozen_record:
        check_safety((*earlier, process, *later), duplicated)
    processes = (*earlier, process if process.live else _dead(process), *later)
    return World(processes, network, faults - (kind == FAULT), acts - (kind == ACT), duplicated)


def moves(world, bounds):
    processes, network, faults, acts, _ = world
    found, leader = [], None
    for process in processes:
        if process.live:
            found += _own_moves(process, bounds, faults > 0, acts > 0)
            leader = leader if process.rank else process
    found += _network_moves(network, leader and leader.pid, bounds, faults > 0)
    if leader:
        found += _probe_moves(leader, network, bounds, faults > 0)
        for process in processes:
            if process.rank and process.live and process.live.peer is None:
                found.append(_dial(process.pid, network, tuple(leader.live.probes)))
    if len(processes) < NNODES + bounds.starts:
        taken = {process.rank for process in processes if process.live}
        for rank in range(NNODES):
            if rank not in taken or (rank and bounds.duplicates):
                story = f"starts as {'a second' if rank in taken else 'the new'} rank {rank}"
                found.append(Move(START, story, len(processes), args=(rank, rank in taken)))
    return found


@memo
def _own_moves(process, bounds, may_fault, may_act):
    rank, record, pid, phase = process.live, process.record, process.pid, process.phase
    found = []

    def offer(kind, story, method, *args, change=()):
        found.append(Move(kind, story, pid, method, args, change))

    def fault(name, *move, **change):
        if may_fault and name in bounds.fault_kinds:
            offer(FAULT, *move, **change)

    who = pid if process.rank else None
    fault("crash", "crashes", None, change=("die", who, RESET))
    fault("power cut", "loses power", None, change=("die", who, SILENCE))
    if rank.member.over:
        offer(SYSTEM, "closes its listener and exits", "exit", change=("die", who, CLOSED))
    elif phase not in (Phase.GIVING_UP, Phase.LEAVING):
        fault("cancel", "is cancelled", "leave", "cancelled")
        # A worker's deadline can pass between reading `assembled` and entering its block.
        untouched = process.rank and not (record.calls or record.asked_to_stop)
        if phase is not Phase.RUNNING or untouched:
            fault("deadline", "reaches its deadline", "deadline")
    if process.rank == 0 and rank.assembling and rank.state.full:
        offer(SYSTEM, "assembles the replica", "assemble")
    elif process.rank == 0 and rank.assembling and may_act:
        offer(ACT, "calls the roll", "call_the_roll")
    if phase is Phase.RUNNING:
        # All but a further call can happen during a call: from another task, or on cancelling it.
        if bounds.returns:
            offer(BODY, "returns from its body", "leave", "left")
        if len(record.answers) == len(record.calls) < bounds.calls:
            for op in bounds.call_kinds:
                offer(BODY, f"calls {op}()", "call", op)
        if may_act:
            offer(ACT, "calls fail()", "leave", "raised")
            offer(ACT, "calls shutdown()", "leave", "shutdown")
            if not record.asked_to_stop:
                offer(ACT, "calls request_stop()", "stop")
    return found


@memo
def _network_moves(network, leader_pid, bounds, may_fault):
    found = []
    for end, queue in network.queues.items():
        peer = abs(end)
        pid = leader_pid if end > 0 else peer // _PEERS_PER_PID
        source = f"on connection {peer}"
        last_sign = queue[-1] if queue and isinstance(queue[-1], str) else None
        if queue and isinstance(line := queue[0], bytes):
            story = f"reads, {source}, {line.decode().strip()}"
            found.append(Move(SYSTEM, story, pid, "receive", (peer, line), ("read", end)))
        if queue == (CLOSED,):
            found.append(Move(SYSTEM, f"meets {CLOSED} {source}", pid, "hung_up", (peer,)))
        elif last_sign in (RESET, SILENCE):
            reason = LossReason.SILENT if last_sign == SILENCE else LossReason.DISCONNECTED
            found.append(Move(SYSTEM, f"meets {last_sign} {source}", pid, "lost", (peer, reason)))
        if may_fault and last_sign != SILENCE and "false silence" in bounds.fault_kinds:
            story = f"tires of waiting {source}"
            found.append(Move(FAULT, story, pid, "lost", (peer, LossReason.SILENT)))
        if may_fault and end < 0 and not last_sign and "reset" in bounds.fault_kinds:
            found.append(Move(FAULT, f"has connection {peer} reset", pid, change=("reset", peer)))
    return found


def _probe_moves(leader, network, bounds, may_fault):
    for probe, answered in leader.live.probes.items():
        holder = probe[1]
        if answered is not None:
            yield Move(SYSTEM, f"acts on its ping of {holder}", leader.pid, "probed", probe)
            continue
        kind = FAULT if -holder in network.queues else SYSTEM
        if kind == SYSTEM or (may_fault and "false silence" in bounds.fault_kinds):
            story = f"tires of waiting for a pong on connection {holder}"
            yield Move(kind, story, leader.pid, "probed", probe, ("forget ping", *probe))


@memo
def _dial(pid, network, probes):
    in_use = {*map(abs, network.queues), *itertools.chain(*probes)}
    peer = min({*range(pid * _PEERS_PER_PID, (pid + 1) * _PEERS_PER_PID)} - in_use)
    return Move(SYSTEM, f"dials connection {peer}", pid, "dial", (peer,), ("connect", peer))
