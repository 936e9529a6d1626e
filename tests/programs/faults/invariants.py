"""Holds the history of one seed to the promises of `promises.py`, and to the simulation's own.

Those about time are in deadlines.py. Those about values and sockets are checked as they happen,
in ranks.py and ledger.py.

The simulation's own promises are these:

- No stranger is seated, and `members()` lists those who are there.
- The first cause really happened.
- A stall that leaves a third of the timeout and a round trip to spare changes no verdict. Nor does
  a slow link. The exceptions are those that the protocol lists.
- Nobody is refused for being slow, and the replica forms while the slowness lasts.
- A worker's `shutdown()` waits out the leader's announced silence.
- After a loss, every block is cancelled within the leader's silence timeout plus its own, plus
  latency, any allowed silence, and the stalls and transfers that the seed really had.
- However many messages are waiting, the news of a loss is behind at most 48 KiB of them. A worker
  whose body has returned also sends the rest of its last message first.
- Assembly keeps its deadline.
- Teardown takes under a second, with four exceptions. A value may still be moving, or a
  `shutdown()` may be waiting for the leader. The leader may be delivering a finished replica's
  messages. Or a worker whose body has returned may be sending the rest of its last message.
- No value crosses from another assembly, and a body's own exception comes out of its block.
- A cancelled `send` has sent nothing, and a cancelled `receive` has lost nothing.
- A rank is not lost for not reading. Nobody stays blocked by ranks that do read.
- No socket or task outlives its block.
- Once the faults stop, the replica forms again.
"""

import itertools

from tests.programs import promises
from tests.programs.faults import allowances
from tests.programs.faults.allowances import (
    GOODBYE,
    ONE_ROUND_TRIP,
    TWO_KERNELS,
    stalled,
    stalled_too_long,
)
from tests.programs.faults.deadlines import (
    blocks_end_in_time,
    leaving_is_prompt,
    silence_is_noticed_in_time,
)
from tests.programs.faults.history import NEVER
from tests.programs.promises import require
from trio_replica import (
    Assembled,
    CollectiveMismatch,
    Dropped,
    Ending,
    Joined,
    JoinRefused,
    RankLost,
)


def check_history(history):
    seatings = {stay: _seating(history, stay) for stay in history.stays if stay.rank == 0}
    for members in history.assemblies.values():
        leader = next((stay for stay in members if stay.rank == 0), None)
        all_were_seated(history, members, leader, seatings)
        promises.check_attempt(history.nnodes, members)
        promises.check_stop(members)
        members_are_listed(members)
        blocks_end_in_time(history, members, seatings.get(leader, {}))
        if leader is not None:
            silence_is_noticed_in_time(history, members, leader)
            causes_are_real(history, members, leader, seatings[leader])
        for stay in members:
            if stay.ending is not None:
                ending_is_right(history, members, leader, stay)
            if stay.left_at < NEVER:
                block_raises_what_is_due(members, stay)
    for stay in history.stays:
        leaving_is_prompt(history, stay)
        refusals_are_deserved(history, stay)


def _seating(history, leader):
    """Replay the leader's events. Returns the process in each worker's seat at the end."""
    seats = {}
    for at, event in leader.events:
        if isinstance(event, Joined):
            require(event.rank not in seats, "no rank is seated twice", f"{event} on {leader}")
            process = seats[event.rank] = history.processes.get(event.pid)
            fits = process and not process.stranger and process.node.rank == event.rank
            require(fits, "no stranger is seated", f"{event} on {leader}")
        elif isinstance(event, Dropped):
            process = seats.pop(event.rank, None)
            require(process, "only the seated are dropped", f"{event} on {leader}")
            cut = history.was_cut(leader.host, event.host, leader.opened_at, at)
            stuck = stalled_too_long(
                history, process, leader.silence_timeout, event.host, leader.opened_at, at
            )
            real = event.reason != "silent" or cut or stuck or process.killed_at <= at
            require(real, "a live holder keeps its seat", f"{event} on {leader}")
        elif isinstance(event, Assembled):
            break
    return seats


def all_were_seated(history, members, leader, seatings):
    entered = [(stay.rank, stay.process.node.pid) for stay in members]
    candidates = []
    # A leader may be killed between admitting the others and entering itself.
    for stay in [leader] if leader else [stay for stay in seatings if stay.id is None]:
        if all(at <= members[0].entered_at for at, e in stay.events if isinstance(e, Joined)):
            seats = {0: stay.process} | seatings[stay]
            candidates.append({rank: process.node.pid for rank, process in seats.items()})
    best = max(candidates, key=lambda it: (len(it), len(it.items() & entered)), default={})
    promises.check_entry(history.nnodes, best, entered)


def refusals_are_deserved(history, stay):
    """Only a stranger is refused, or a claimant with a living rival. Never one that was slow."""
    if isinstance(stay.error, JoinRefused) and not stay.process.stranger:
        rivals = [
            other
            for other in history.stays
            if other.rank == stay.rank
            and other.process is not stay.process
            and not other.process.stranger
            and other.opened_at <= stay.left_at
            and min(other.left_at, other.process.killed_at) >= stay.opened_at
        ]
        promises.check_refusal(f"{stay} raised {stay.error!r}", has_rival=bool(rivals))


def members_are_listed(members):
    for stay, other in itertools.product([stay for stay in members if stay.listed], members):
        listed, node = stay.listed[other.rank], other.process.node
        right = (listed.rank, listed.host, listed.pid) == (node.rank, node.host, node.pid)
        require(right, "members() lists those who are there", f"{stay} has {listed}")


def _hears(history, leader, stay):
    """Whether both lived, and nothing came between them, until this rank had its ending."""
    until = min(stay.ended_at, history.end)
    gone = stay.process.killed_at <= until or stay.ending is None
    dark = leader.process.lost_power and leader.process.killed_at <= until
    since = leader.entered_at - stay.silence_timeout
    return not (gone or dark or history.was_cut(leader.host, stay.host, since, until))


def _too_slow_to_agree(history, members, leader, stay):
    """The documented ways in which slowness alone leaves a worker with a verdict of its own."""
    start, end = min(leader.ended_at, stay.unwound_at, stay.ended_at), stay.ended_at
    round_trip = 2 * allowances.hop(history, stay.host, start, end)
    backlog = allowances.backlog(history, members, stay, start, end)

    # The leader was silent for too long.
    timeout, since = stay.silence_timeout, leader.entered_at
    if stalled_too_long(history, leader.process, timeout, stay.host, since, end, leader):
        return True
    # The worker had a cause of its own, and the leader did not answer within the goodbye.
    # A shutdown() waits longer, but only for a leader that had announced its silence.
    if stay.unwound_at <= end:
        stalls = [stall for stall in leader.process.stalls if stall.overlaps(stay.unwound_at, end)]
        if "shutdown" in stay.calls:
            stalls = [s for s in stalls if allowances.excused_until(leader, s) == -NEVER]
        waited = sum(min(stall.end, end) - max(stall.start, stay.unwound_at) for stall in stalls)
        # With no latency the wait is exactly a goodbye, which subtraction can round down.
        if waited + round_trip >= GOODBYE - 1e-9:
            return True
    size = allowances.bulk(members, stay, start, end)
    # The leader died before its kernel had sent the verdict.
    queued = size > ONE_ROUND_TRIP or allowances.was_slowed(history, stay.host, start, end)
    if queued and leader.process.killed_at <= end:
        return True
    # `finished` waited behind messages, and the leader died or gave the worker up meanwhile.
    if allowances.awaited(members, stay):
        timeout = leader.silence_timeout
        stuck = stalled_too_long(history, stay.process, timeout, stay.host, start, end, stay)
        if stuck or leader.process.killed_at <= end:
            return True
    if not size:
        return False
    # The verdict was behind more than the kernels hold, and the worker was stuck or given up.
    asleep = stalled(stay.process, start, end)
    given_up = (leader.ending.kind, leader.ending.rank) == ("silent", stay.rank)
    if size > TWO_KERNELS and (given_up or asleep + round_trip >= GOODBYE):
        return True
    # The worker woke so near the leader's timeout that it had to beat before it had read it all.
    # It reads for half of the time that is left, and its last beat may be a third of it old.
    timeout, reading = leader.silence_timeout, backlog + round_trip
    for stall in stay.process.stalls if size > ONE_ROUND_TRIP else []:
        most_left = timeout - (stall.end - stall.start)
        hurried = most_left > 0 and (most_left - timeout / 3) / 2 < reading
        if hurried and stall.overlaps(start - reading, end):
            return True
    # The value took longer to arrive than any goodbye lasts.
    moving = reading + stalled(leader.process, start, end) + (asleep if asleep < GOODBYE else 0)
    return moving >= min(leader.silence_timeout, stay.silence_timeout)


def ending_is_right(history, members, leader, stay):
    verdict = leader and leader.ending
    hears = stay.ending == verdict
    if verdict and not hears and _hears(history, leader, stay):
        hears = not _too_slow_to_agree(history, members, leader, stay)
        if hears:
            slowness_is_not_why_they_differ(history, leader, stay)
    promises.check_ending(history.nnodes, members, stay, verdict, hears_leader=hears)


def slowness_is_not_why_they_differ(history, leader, stay):
    """Names the promise about slowness, if any, that the disagreement of these two breaks."""
    period = min(leader.ended_at, stay.unwound_at, stay.ended_at), stay.ended_at
    detail = f"{stay} has {stay.ending}, the leader {leader.ending}"
    announced = "shutdown" in stay.calls and leader.excuses and stalled(leader.process, *period)
    require(not announced, "shutdown() waits out an announced silence", detail)
    stall = stalled(stay.process, *period) or stalled(leader.process, *period)
    require(not stall, "a stall changes no verdict", detail)
    slow_link = allowances.was_slowed(history, stay.host, *period)
    require(not slow_link, "a slow link changes no verdict", detail)


def causes_are_real(history, members, leader, seats):
    """The leader blames nobody who was healthy, reachable and at work."""
    if leader.ending is None or leader.ending.kind == "finished":
        return
    kind, rank, at = leader.ending.kind, leader.ending.rank, leader.ended_at
    blamed = next((stay for stay in members if stay.rank == rank), None)
    if any("stray" in stay.calls for stay in members):
        return  # the collectives were made to disagree
    # A worker that is cut off blames the leader, and the leader may hear of that.
    suspects = [seats[rank]] if rank else seats.values()
    since = leader.opened_at
    unreachable = any(history.was_cut(leader.host, p.node.host, since, at) for p in suspects)
    # So does one for which the leader stalled too long. A stall before assembly is no excuse.
    leader_stuck = any(
        stalled_too_long(
            history, leader.process, stay.silence_timeout, stay.host, leader.entered_at, at, leader
        )
        for stay in history.stays
        if stay.process in suspects and stay.opened_at <= leader.entered_at <= stay.left_at
    )
    process = seats[rank] if rank else leader.process
    host = process.node.host
    stuck = rank and stalled_too_long(
        history, process, leader.silence_timeout, host, since, at, blamed
    )
    real = {
        "silent": unreachable or process.lost_power or (stuck if rank else leader_stuck),
        "disconnected": unreachable or process.killed_at <= at,
    }
    if blamed is None:
        # It never entered: its deadline had passed, or it had given the leader up and hung up.
        late = any(
            stay.process is process
            and stay.id is None
            and stay.left_at >= since
            and stay.opened_at + stay.timeout <= min(at, stay.left_at)
            for stay in history.stays
        )
        real["cancelled"] = late
        real["disconnected"] |= late or leader_stuck
    else:
        real["shutdown"] = "shutdown" in blamed.calls
        real["raised"] = blamed.raised is not None or "fail" in blamed.calls
        real["cancelled"] = blamed.gave_up
        real["left"] = blamed.completed
        # Its last words to a stuck leader were behind a large value, and its beat reset them.
        too_much = allowances.bulk([blamed], blamed, blamed.ended_at, at) > ONE_ROUND_TRIP
        real["disconnected"] |= leader_stuck and too_much
    slow = any(p.stalls for p in (leader.process, *suspects)) or history.slowdowns
    invariant = "slowness ends no replica" if slow else "every cause is real"
    require(real.get(kind), invariant, f"{leader} has {leader.ending}")


def block_raises_what_is_due(members, stay):
    error = stay.error
    require(stay.ending is not None, "a block that was entered has an ending", stay)
    if stay.finished_at < NEVER:
        require(stay.completed and not error, "nothing fails after finish()", stay)
    if isinstance(error, RankLost):
        promises.check_loss(stay, Ending(error.reason, error.rank, error.detail))
        require(error.data in (None, stay.id), "no value crosses assemblies", error.data)
    elif error is None and not stay.gave_up:
        promises.check_loss(stay, None)
        require(
            stay.completed or stay.ending.kind != "finished", "`finished` cancels no body", stay
        )
    if stay.raised is not None or not isinstance(error, RankLost):
        require(error is stay.raised, "the body's exception wins", repr(error))
    if isinstance(error, CollectiveMismatch):
        require(any("stray" in m.calls for m in members), "every cause is real", error)
