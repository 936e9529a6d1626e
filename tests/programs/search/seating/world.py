"""The worlds without a clock, for a given list of nodes that may have no rank.

This adds what the block and `run_replica` do around the rules: binding the port, stepping down,
and entering a second block after a loss. With N nodes, the second block of pid P is pid P + N.
"""

from msgspec.structs import replace

from trio_replica._core.member import Phase
from trio_replica._seats.worker import Unseated
from trio_replica._wire.messages import NO_RANK

from .. import invariants
from ..clockless import world as clockless
from ..clockless.world import CLOSED, Move, World
from ..memo import memo
from ..moves import ACT, START, SYSTEM
from ..process import dead, snapshot
from .rank import SeatingRank

_BINDS = "binds the port"
_WAITING = (Unseated.STANDING_BY, Phase.SEATED)


def _started(me, *, may_bind=False):
    return snapshot(SeatingRank(me, may_bind=may_bind))[0]


@memo
def _first_block(pid, bounds):
    node = bounds.nodes[pid % len(bounds.nodes)]
    return _started(node.join(pid, bounds.nnodes), may_bind=node.at_address)


@memo
def _second_block(first, bounds):
    node, previous = bounds.nodes[first.pid], first.record.passes_on
    me = node._replace(previous=previous).join(first.pid + len(bounds.nodes), bounds.nnodes)
    return _started(me, may_bind=node.at_address and previous.rank == 0)


@memo
def _in_role(process, rank):
    return _started(replace(process.live.me, rank=rank))


def _with(world, process):
    pid, processes = process.pid, world.processes
    return world._replace(processes=(*processes[:pid], process, *processes[pid + 1 :]))


def _leader(world):
    return next((it for it in world.processes if it.live and it.rank == 0), None)


def first_world(bounds):
    count = len(bounds.nodes) * (2 if bounds.forms_again else 1)
    nobody = tuple(dead(_first_block(pid, bounds)) for pid in range(count))
    world = World(nobody, clockless.network_of(()), bounds.faults, bounds.acts, False)
    for pid, node in enumerate(bounds.nodes):
        if not node.late:
            world = _with(world, _first_block(pid, bounds))
    while bounds.assembled and (steps := [m for m in moves(world, bounds) if m.kind == SYSTEM]):
        world = after(world, steps[0], bounds)
    for pid, node in enumerate(bounds.nodes):
        if node.late and node.rank:  # It may dial at any moment, so it need not also start at any.
            world = _with(world, _first_block(pid, bounds))
    return world


def after(world, move, bounds):
    before = world.processes[move.pid]
    if move.kind == START:
        return _with(world, _first_block(move.pid, bounds))
    if move.story == _BINDS:
        return _with(world, _in_role(before, 0))
    world = clockless.after(world, move, bounds)
    process = world.processes[move.pid]
    if process.live and process.rank == 0 and process.live.witness.has_stepped_down:
        network = clockless.changed(world.network, ("die", None, CLOSED))
        return _with(world._replace(network=network), _in_role(process, NO_RANK))
    comes_back = bounds.forms_again and move.pid < len(bounds.nodes) and not process.live
    if comes_back and getattr(process.record, "passes_on", None):
        return _with(world, _second_block(process, bounds))
    return world


def moves(world, bounds):
    found, leader = clockless.moves(world, bounds), _leader(world)
    for process in world.processes:
        if process.live:
            found += _own_moves(process, bounds, world.acts > 0, leader is None)
    if leader is None:
        for pid, node in enumerate(bounds.nodes):
            if node.late and node.rank == 0 and world.processes[pid].record.assembled is None:
                found.append(Move(START, "starts as the new leader", pid))
    return found


@memo
def _own_moves(process, bounds, may_act, port_is_free):
    rank, pid, found = process.live, process.pid, []
    if port_is_free and rank.may_lead and rank.witness.dials:
        found.append(Move(SYSTEM, _BINDS, pid))
    if process.rank == 0 and rank.witness.is_assembling and not rank.witness.overdue:
        claims = rank.witness.claims()
        if claims.for_anybody != claims.open:
            found.append(Move(SYSTEM, "finds the seats overdue", pid, "stop_holding_seats"))
    may_give_notice = may_act and "notice" in bounds.act_kinds and not process.record.gave_notice
    if may_give_notice and process.phase is Phase.RUNNING:
        found.append(Move(ACT, "calls give_notice()", pid, "give_notice"))
    return found


def undone(world, bounds):
    live, leader = [it for it in world.processes if it.live], _leader(world)
    workers = [it for it in live if it is not leader]
    if leader is None:
        if any(it.live.may_lead for it in workers):
            return "nobody leads, though somebody may"
        at_rest = (Phase.DIALLING,)
    elif leader.phase is Phase.RUNNING:
        at_rest = (Phase.RUNNING, Unseated.SPARE)
    elif leader.live.witness.is_assembling:
        if len(live) >= bounds.nnodes:
            return "there is somebody for every seat, but the replica has not formed"
        at_rest = _WAITING
    else:
        return f"{_name(leader)} has not closed its port"
    for process in workers:
        if process.phase not in at_rest:
            return f"{_name(process)} is still {process.phase}"
    running = tuple(it for it in live if it.phase is Phase.RUNNING)
    return invariants.undone(world._replace(processes=running))


def _name(process):
    return f"pid {process.pid}" + (f" (rank {process.rank})" if process.rank != NO_RANK else "")


def tell(world, move):
    return f"{_name(world.processes[move.pid])} {move.story}"
