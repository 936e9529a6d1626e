"""All the processes and connections at one moment, and everything that can happen next.

There is no clock here: a timeout is a step that may happen at any moment. A world is immutable,
and its parts are interned, so that it is cheap to hash.

- always: a dial, the delivery of one message, noticing that a peer has gone, assembling, acting on
  a ping
- fault: a crash or a power cut, either of which may lose messages in flight; a reset connection; a
  false silence, where a live peer is given up; a deadline; a cancellation
- newcomer: a new process restarts a rank that has gone, the leader included, or claims a live
  worker's rank
- call: `barrier`, `broadcast`, `all_gather` or `finish`
- act: `fail`, `shutdown`, `request_stop`, or the leader's roll call
- return: a body ends
"""

from typing import NamedTuple

from trio_replica._core import effects
from trio_replica._core.member import Phase
from trio_replica._wire.losses import Disconnected, Silent

from .. import channels, invariants
from ..driver import Stage, join_of
from ..memo import memo
from ..moves import ACT, BODY, FAULT, START, SYSTEM
from ..process import Process, dead, snapshot, step
from ..record import LOCAL, EndOfStream
from .rank import ClocklessRank

NNODES = 3


@memo
def _started(rank, pid, attempt, talk):
    return snapshot(ClocklessRank(join_of(rank, NNODES, pid, 10, attempt), talk))[0]


# A connection is a positive number, which is the leader's name for the peer. Each direction is a
# queue of lines: `+peer` to the leader, `-peer` to the worker. A queue exists while its reader
# has the socket open, and may end in one of these. The last two can overtake unread lines.
CLOSED, RESET, SILENCE = "the end of the stream", "a reset", "silence"
_LOSSES = {CLOSED: EndOfStream, RESET: Disconnected, SILENCE: Silent}
_PEERS_PER_PID = 10


class Network:
    def __init__(self, queues):
        self.queues = dict(queues)


network_of = memo(Network)


def _append(queues, end, item):
    queue = queues.get(end)
    if queue is not None and not (queue and isinstance(queue[-1], str)):
        queues[end] = (*queue, item)


@memo
def changed(network, change, sent=(), connection=None):
    """The network after `change` and the effects `sent`. A worker also gives its `connection`."""
    queues = dict(network.queues)
    match change:
        case "connect", peer:
            queues[peer] = queues[-peer] = ()
        case "read", end:
            queues[end] = queues[end][1:]
        case "reset", peer:
            _append(queues, peer, RESET)
            _append(queues, -peer, RESET)
        case "die", pid, last_sign:
            for end in list(queues):
                if end > 0 if pid is None else -end // _PEERS_PER_PID == pid:
                    del queues[end]
                    _append(queues, -end, last_sign)
    for kind, peer, *line in sent:
        end = connection or -peer
        if kind is effects.Send:
            _append(queues, end, *line)
        elif kind in (effects.SendEof, effects.Close):
            _append(queues, end, CLOSED)
        if kind is effects.Close:
            queues.pop(-end, None)
    return network_of(tuple(sorted(queues.items())))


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
    processes = tuple(_started(rank, rank, 0, bounds.talk) for rank in range(NNODES))
    world = World(processes, network_of(()), bounds.faults, bounds.acts, False)
    while bounds.assembled and not world.processes[0].record.seated:
        # The highest rank joins first, so that the order of joining is not that of the ranks.
        steps = [move for move in moves(world, bounds) if move.kind == SYSTEM]
        dials = [move for move in steps if move.method == "connect"]
        move = next((move for move in steps if move.pid == 0), None) or dials[-1]
        world = after(world, move, bounds)
    return world


def after(world, move, bounds):
    """The next world. Raises if a promise is broken on the way."""
    processes, network, faults, acts, duplicated = world
    kind, _, pid, method, args, change = move
    if kind == START:
        rank, is_duplicate = args
        process, duplicated = _started(rank, pid, 1, bounds.talk), duplicated or is_duplicate
    elif method is None:
        process = processes[pid] if change[0] == "reset" else dead(processes[pid])
        network = changed(network, change)
    else:
        connection = args[0] if method == "connect" else processes[pid].live.connection
        process, sent = step(processes[pid], 0, method, args)
        if connection or not process.rank:  # Otherwise it has only cancelled a dial.
            network = changed(network, change, sent, connection)
    earlier, later = processes[:pid], processes[pid + 1 :]
    if kind == START or process.frozen_record is not processes[pid].frozen_record:
        invariants.check_safety((*earlier, process, *later), duplicated)
        channels.check_safety((*earlier, process, *later), bounds.talk)
    processes = (*earlier, process if process.live else dead(process), *later)
    return World(processes, network, faults - (kind == FAULT), acts - (kind == ACT), duplicated)


def undone(world, bounds):
    return invariants.undone(world) or channels.undone(world.processes, bounds.talk)


def moves(world, bounds):
    processes, network, faults, acts, _ = world
    found, leader = [], None
    for process in processes:
        if process.live:
            found += _own_moves(process, bounds, faults > 0, acts > 0)
            leader = leader if process.rank else process
    found += _network_moves(network, leader and leader.pid, bounds, faults > 0)
    if leader:
        found += _ping_moves(leader, network, bounds, faults > 0)
        for process in processes:
            if process.live and process.live.witness.dials:
                found.append(_dial(process.pid, network))
    if bounds.starts and len(processes) < NNODES + bounds.starts:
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

    def act(name, *move):
        if may_act and name in bounds.act_kinds:
            offer(ACT, f"calls {name}()", *move)

    who = pid if process.rank else None
    fault("crash", "crashes", None, change=("die", who, RESET))
    fault("power cut", "loses power", None, change=("die", who, SILENCE))
    if rank.rules.over:
        if not rank.rules.is_delivering:
            change = ("die", who, CLOSED)
            offer(SYSTEM, "closes its listener and exits", "say_goodbye", change=change)
    elif phase not in (Phase.GIVING_UP, Phase.LEAVING):
        fault("cancel", "is cancelled", "leave", "cancelled")
        # A worker's deadline can pass between reading `assembled` and entering its block.
        if rank.stage is Stage.WAITING:
            fault("deadline", "reaches its deadline", "give_up")
    if process.rank == 0 and rank.rules.ready:
        offer(SYSTEM, "assembles the replica", "enter")
    elif process.rank == 0 and phase is Phase.SEATED and may_act and "roll" in bounds.act_kinds:
        offer(ACT, "calls the roll", "call_the_roll")
    if phase is Phase.RUNNING:
        # All but a further call can happen during a call: from another task, or on cancelling it.
        if bounds.returns:
            offer(BODY, "returns from its body", "leave", "left")
        if len(record.answers) == len(record.calls) < bounds.calls:
            for op in bounds.call_kinds:
                offer(BODY, f"calls {op}()", "call", op)
        for story, deed in rank.talker.choices() if rank.talker else ():
            offer(BODY, story, "talk", *deed)
        act("fail", "leave", "raised")
        act("shutdown", "leave", "shutdown")
        if not record.asked_to_stop and not bounds.talk:  # It has no bearing on a message.
            act("request_stop", "request_stop")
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
            found.append(Move(SYSTEM, story, pid, "read", (peer, line), ("read", end)))
        if queue == (CLOSED,) or last_sign in (RESET, SILENCE):
            story = f"meets {last_sign} {source}"
            found.append(Move(SYSTEM, story, pid, "read", (peer, b"", _LOSSES[last_sign])))
        if may_fault and last_sign != SILENCE and "false silence" in bounds.fault_kinds:
            story = f"tires of waiting {source}"
            found.append(Move(FAULT, story, pid, "read", (peer, b"", Silent)))
        if may_fault and end < 0 and not last_sign and "reset" in bounds.fault_kinds:
            found.append(Move(FAULT, f"has connection {peer} reset", pid, change=("reset", peer)))
    return found


@memo
def _ping_moves(leader, network, bounds, may_fault):
    found = []
    for claimant, holder, token in leader.live.pings_awaited():
        # Only the first ping of a dead holder runs out for free, or tokens would grow for ever.
        kind = SYSTEM if -holder not in network.queues and token == 1 else FAULT
        if kind == SYSTEM or (may_fault and "false silence" in bounds.fault_kinds):
            story = f"tires of waiting for a pong on connection {holder}"
            found.append(Move(kind, story, leader.pid, "tire_of_ping", (claimant,)))
    return found


@memo
def _dial(pid, network):
    ours = range(pid * _PEERS_PER_PID, (pid + 1) * _PEERS_PER_PID)
    peer = min({*ours} - {LOCAL, *map(abs, network.queues)})
    return Move(SYSTEM, f"dials connection {peer}", pid, "connect", (peer,), ("connect", peer))


def tell(world, move):
    who = world.processes[move.pid] if move.pid < len(world.processes) else f"pid {move.pid}"
    return f"{who} {move.story}"
