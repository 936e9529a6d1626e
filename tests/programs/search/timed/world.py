"""All the processes and connections at one time, and everything that can happen next.

Steps take no time. When no process has a step left that it must take, the clock jumps to the next
thing that is due. Faults and the bodies' acts can come between any two steps.

A process reads what has arrived before it looks at its timers or acts for its body, as the block
does. Here that is a condition on those steps, so that reading stays a step of its own.
"""

import math
from typing import NamedTuple

from trio_replica._core.member import Phase

from .. import channels, invariants
from ..driver import Stage, join_of
from ..moves import ACT, BODY, FAULT, START, SYSTEM
from ..process import Process, dead, snapshot, step
from ..record import peers_are_ready, require, without_padding
from .invariants import check_deadline, check_nobody_is_blamed
from .network import CLOSED, DEAD, NEW, OPEN, Network
from .rank import TimedRank
from .stopwatch import SILENCE_TIMEOUT

# A rank may have been quiet for a third of the timeout when it stalls, so it has under 6.7 s.
_HARMLESS_SECONDS = 6
_ON_TIME_SECONDS = 0.01
_ACTS = {
    "fail": ("leave", "raised"),
    "shutdown": ("leave", "shutdown"),
    "return": ("leave", "left"),
    "request_stop": ("request_stop",),
}


class World(NamedTuple):
    now: float
    processes: tuple[Process, ...]  # by pid
    wakes_at: tuple[float, ...]  # when each one's last stall ends, or it starts
    dials: tuple
    sockets: tuple
    faults: int  # how many may still happen
    acts: int
    silences: int
    # For how long ranks have been kept from hearing each other, unannounced.
    delay: float = 0
    leader_was_slow: bool = False
    duplicated: bool = False


class Move(NamedTuple):
    kind: str
    story: str
    pid: int | None  # `None` when time passes
    step: tuple = ()  # a method of the rank, and its arguments
    change: tuple = ()  # a method of the network, and its arguments
    stall: float = 0
    delay: float = 0


def first_world(bounds):
    world = World(0, (), (), (), (), bounds.faults, bounds.acts, bounds.silences)
    for rank, when in enumerate(bounds.start_times):
        world = _start(world, rank, when, bounds)
    return world._replace(delay=math.inf if bounds.hopeless else 0)


def _start(world, rank, when, bounds):
    pid = len(world.processes)
    me = join_of(rank, len(bounds.start_times), pid, SILENCE_TIMEOUT)
    process, sent = snapshot(TimedRank(me, when, bounds.talk))
    network = Network(world.dials, world.sockets, when, bounds)
    for effect in sent:
        network.perform(pid, *effect)
    return world._replace(
        processes=(*world.processes, process),
        wakes_at=(*world.wakes_at, when),
        dials=tuple(network.dials),
    )


def after(world, move, bounds):
    """The next world. Raises if a promise is broken on the way."""
    if move.pid is None:
        return _later(world, bounds)
    if move.kind == START:
        [rank] = move.step
        return _start(world._replace(duplicated=True), rank, world.now, bounds)
    now, pid, delay = world.now, move.pid, world.delay + move.delay
    processes, wakes_at = list(world.processes), list(world.wakes_at)
    before, network = processes[pid], Network(world.dials, world.sockets, now, bounds)
    if move.change:
        getattr(network, move.change[0])(*move.change[1:])
    if move.change[:1] == ("cut_power",):
        processes[pid] = dead(before)
    elif move.step:
        processes[pid], sent = step(before, now, move.step[0], move.step[1:])
        for effect in sent:
            network.perform(pid, *effect)
    network.flow()
    if any(it.state == CLOSED and it.held_until > now for it in network.sockets):
        delay = math.inf  # Its last words could not get through while it waited, so it is cut off.
    if move.stall:
        wakes_at[pid] = now + move.stall
    leader_was_slow = world.leader_was_slow or (move.delay > 0 and not (move.stall and pid))
    if processes[pid].frozen_record is not before.frozen_record:
        invariants.check_safety(processes, world.duplicated)
        channels.check_safety(processes, bounds.talk)
        if delay <= _HARMLESS_SECONDS:
            records = [process.record for process in processes]
            blocked = wakes_at[0] > bounds.start_times[0]
            check_nobody_is_blamed(records, leader_was_slow=leader_was_slow, leader_blocked=blocked)
    return World(
        now,
        tuple(processes),
        tuple(wakes_at),
        tuple(network.dials),
        tuple(network.sockets),
        world.faults - (move.kind == FAULT),
        world.acts - (move.kind == ACT),
        world.silences - (move.step[:1] == ("begin_silence",)),
        delay if delay <= _HARMLESS_SECONDS else math.inf,
        leader_was_slow,
        world.duplicated,
    )


def _later(world, bounds):
    network = Network(world.dials, world.sockets, world.now, bounds)
    then, awake = min(network.next_event(), bounds.horizon), []
    for process, wakes_at in zip(world.processes, world.wakes_at, strict=True):
        if process.live and wakes_at > world.now:
            then = min(then, wakes_at)
        elif process.live:
            then = min(then, process.deadline)
            awake.append((process, wakes_at))
    for process, woke_at in awake:
        check_deadline(process)
        process.live.stopwatch.sleeps_until(then, woke_at)
    # A process that is still stalled at the horizon has had no chance to do what it owes.
    if then == bounds.horizon and len(awake) == sum(bool(it.live) for it in world.processes):
        owed = invariants.undone(world) or channels.undone(world.processes, bounds.talk)
        require(not owed, f"in the end nothing is owed, yet {owed}")
    leader, network.now = world.processes[0].live, then
    started = then >= bounds.start_times[0]
    network.answer_dials(listening=leader and leader.stage is not Stage.GOODBYE and started)
    network.flow()
    return world._replace(now=then, dials=tuple(network.dials), sockets=tuple(network.sockets))


def undone(world, bounds):
    return "the clock stands still" if world.now < bounds.horizon else None


def moves(world, bounds):
    if world.now >= bounds.horizon:
        return []
    found = []
    for process, wakes_at in zip(world.processes, world.wakes_at, strict=True):
        if process.live and wakes_at <= world.now:
            found += _steps(world, process, bounds)
    if not any(move.kind == SYSTEM for move in found):
        found.append(Move(SYSTEM, "", None))
    if bounds.window[0] <= world.now <= bounds.window[1]:
        found += _newcomers(world, bounds)
        if world.faults:
            found += _faults(world, bounds)
    return found


def _steps(world, process, bounds):
    now, pid, rules = world.now, process.pid, process.live.rules
    unread, alarms = set(), process.live.alarms
    for dial in world.dials:
        if dial.pid == pid and dial.refused:
            change = ("forget_dial", pid, dial.peer)
            yield Move(SYSTEM, "finds no listener", pid, ("dial_failed", dial.peer), change)
    for index, socket in enumerate(world.sockets):
        if socket.pid != pid:
            continue
        peer, where = socket.peer, f"connection {index // 2 + 1}"
        if socket.state == NEW and socket.noticeable_at <= now:
            yield Move(SYSTEM, f"takes up {where}", pid, ("connected", peer), ("notice", index))
        elif socket.readable:
            unread.add(peer)
            reading = ("received", peer, socket.arrived, socket.loss)
            yield Move(SYSTEM, f"reads, on {where},", pid, reading, ("read", index))
        elif socket.state == OPEN and alarms.get(peer, math.inf) <= now:
            check = ("check", peer, len(socket.queued) + socket.bytes_flying)
            yield Move(SYSTEM, f"looks at the deadline of {where}", pid, check)
    due = min(rules.deadline, process.live.next_dial)
    woke_on_time = now - due < _ON_TIME_SECONDS and len(rules.links) > 1
    if due <= now and (woke_on_time or unread.isdisjoint(rules.links)):
        yield Move(SYSTEM, "looks at its timer", pid, ("tick",))
    yield from _block_steps(world, process, bounds, caught_up=not unread)


def _block_steps(world, process, bounds, *, caught_up):
    rank, record, pid = process.live, process.record, process.pid
    may_choose = bounds.window[0] <= world.now <= bounds.window[1]
    if rank.stage is Stage.WAITING and rank.rules.ready:
        if process.rank or rank.rules.deadline > world.now:  # The leader looks at its timer first.
            yield Move(SYSTEM, "enters its block", pid, ("enter",))
    elif rank.silent_until is not None:
        yield from _silence_steps(process, bounds, caught_up=caught_up)
    elif rank.stage is not Stage.GOODBYE and (rank.rules.over or record.own_cause):
        in_finish = rank.rules.is_delivering and not record.own_cause
        if (caught_up or rank.rules.over) and not in_finish:
            yield Move(SYSTEM, "says goodbye", pid, ("say_goodbye",), ("stop_listening", pid))
    elif rank.stage is Stage.BODY:
        for story, deed in rank.talker.choices() if rank.talker and caught_up else ():
            yield Move(SYSTEM, story, pid, ("talk", *deed))
        may_call = not record.calls and (not rank.talker or rank.talker.has_sent_all)
        if bounds.call and may_call and (bounds.calls_at_once or may_choose):
            kind = SYSTEM if bounds.calls_at_once else BODY
            yield Move(kind, f"calls {bounds.call}()", pid, ("call", bounds.call, bounds.padding))
        if caught_up and may_choose and world.silences:
            story = f"enters allow_silence({bounds.allowance})"
            yield Move(BODY, story, pid, ("begin_silence", bounds.allowance))
        if caught_up and may_choose and world.acts:
            for name in bounds.act_kinds:
                story = "returns from its body" if name == "return" else f"calls {name}()"
                yield Move(ACT, story, pid, _ACTS[name])


def _silence_steps(process, bounds, *, caught_up):
    rank, pid = process.live, process.pid
    if rank.has_blocked or process.phase is not Phase.RUNNING:
        if caught_up:
            yield Move(SYSTEM, "leaves allow_silence", pid, ("end_silence",))
    elif peers_are_ready(rank.rules):
        for seconds in bounds.blocks:
            story, overrun = f"blocks for {seconds} s", max(seconds - bounds.allowance, 0)
            yield Move(SYSTEM, story, pid, ("block",), stall=seconds, delay=overrun)


def _newcomers(world, bounds):
    if bounds.newcomer and not world.duplicated:
        yield Move(START, "starts as another rank 1", len(world.processes), (1,))


def _faults(world, bounds):
    for process, wakes_at in zip(world.processes, world.wakes_at, strict=True):
        pid = process.pid
        if not process.live or process.rank not in bounds.victims:
            continue
        if bounds.power_cuts:
            yield Move(FAULT, "loses power", pid, change=("cut_power", pid), delay=math.inf)
        for seconds in bounds.stalls if wakes_at <= world.now else ():
            # However long the leader takes to assemble the replica, that may only slow it.
            free = process.rank == 0 and process.live.stage is Stage.WAITING
            delay = 0 if free else seconds
            yield Move(FAULT, f"stalls for {seconds} s", pid, stall=seconds, delay=delay)
    for index, socket in enumerate(world.sockets):
        if socket.state not in (CLOSED, DEAD) and socket.held_until <= world.now:
            for seconds in bounds.holds:
                story = f"cannot be heard on connection {index // 2 + 1} for {seconds} s"
                yield Move(FAULT, story, socket.pid, change=("hold", index, seconds), delay=seconds)


def tell(world, move):
    if move.pid is None:
        return f"{world.now:7.3f}  time passes"
    who = world.processes[move.pid] if move.pid < len(world.processes) else f"pid {move.pid}"
    words = [f"{world.now:7.3f} ", str(who), move.story]
    if move.step[:1] == ("received",):
        _, _, data, loss = move.step
        words += without_padding(data).decode().splitlines()
        words += [f"({len(data)} bytes)"] if data != without_padding(data) else []
        words += [f"and meets {loss.__name__}"] if loss else []
    return " ".join(words)
