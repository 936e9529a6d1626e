"""The contract's promises, checked against the history of one seed.

Those about values and sockets are checked as they happen, in ranks.py.
"""

from tests.programs.faults.history import NEVER, require
from trio_replica import Assembled, CollectiveMismatch, Dropped, Joined, RankLost

TEARDOWN = 1
ROUNDING = 1e-6


def check_history(history):
    seatings = {stay: _seating(history, stay) for stay in history.stays if stay.rank == 0}
    for members in history.assemblies.values():
        leader = next((stay for stay in members if stay.rank == 0), None)
        all_were_seated(history, members, leader, seatings)
        shared_facts_are_equal(members)
        blocks_end_in_time(history, members, seatings.get(leader, {}))
        if leader is not None:
            silence_is_noticed_in_time(history, members, leader)
            causes_agree(history, members, leader)
            causes_are_real(history, members, leader, seatings[leader])
        for stay in members:
            no_work_is_cut_short_in_silence(history, members, stay)
    for stay in history.stays:
        leaving_is_prompt(history, stay)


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
            real = event.reason != "silent" or cut or process.killed_at <= at
            require(real, "a live holder keeps its seat", f"{event} on {leader}")
        elif isinstance(event, Assembled):
            break
    return seats


def all_were_seated(history, members, leader, seatings):
    ranks = [stay.rank for stay in members]
    require(len(set(ranks)) == len(ranks), "no rank is seated twice", f"{ranks} entered")
    first = members[0]
    # A leader may be killed between admitting the others and entering itself.
    leaders = [leader] if leader else [stay for stay in seatings if stay.id is None]
    require(
        any(
            len(seatings[stay]) == history.nnodes - 1
            and all(seatings[stay][m.rank] is m.process for m in members if m.rank)
            and all(at <= first.entered_at for at, e in stay.events if isinstance(e, Joined))
            for stay in leaders
        ),
        "nobody enters unless all were seated",
        f"{first} entered",
    )


def shared_facts_are_equal(members):
    attempts = {stay.attempt for stay in members}
    highest = max(stay.own_attempt for stay in members)
    require(len(attempts) == 1 and min(attempts) >= highest, "one attempt", f"{attempts}")
    reasons = {stay.stop_reason for stay in members} - {None}
    require(len(reasons) <= 1, "one reason to stop", f"{reasons}")


def _hears(history, leader, stay):
    """Whether both lived, and nothing came between them, until this rank had its ending."""
    until = min(stay.ended_at, history.end)
    gone = stay.process.killed_at <= until or stay.ending is None
    dark = leader.process.lost_power and leader.process.killed_at <= until
    since = leader.entered_at - stay.silence_timeout
    return not (gone or dark or history.was_cut(leader.host, stay.host, since, until))


def causes_agree(history, members, leader):
    invariant = "ranks that hear the leader agree on the first cause"
    for stay in members:
        if leader.ending is not None and _hears(history, leader, stay):
            detail = f"{stay} has {stay.ending}, the leader {leader.ending}"
            require(stay.ending == leader.ending, invariant, detail)
        if isinstance(lost := stay.error, RankLost) and stay.left_at < NEVER:
            same = stay.ending and (lost.rank, lost.reason) == (stay.ending.rank, stay.ending.kind)
            require(same, invariant, f"{stay} raised {lost!r} but has {stay.ending}")
            require(lost.data in (None, stay.id), "no value crosses assemblies", f"{lost.data}")


def causes_are_real(history, members, leader, seats):
    """The leader blames nobody who was healthy, reachable and at work."""
    if leader.ending is None or leader.ending.kind == "finished":
        return
    kind, rank, at = leader.ending.kind, leader.ending.rank, leader.ended_at
    blamed = next((stay for stay in members if stay.rank == rank), None)
    if blamed is None or any("stray" in stay.calls for stay in members):
        return  # it never entered, or the collectives were made to disagree
    # A worker that is cut off blames the leader, and the leader may hear of that.
    suspects = [seats[rank]] if rank else seats.values()
    since = leader.opened_at
    unreachable = any(history.was_cut(leader.host, p.node.host, since, at) for p in suspects)
    real = {
        "shutdown": "shutdown" in blamed.calls,
        "raised": blamed.raised is not None or "fail" in blamed.calls,
        "cancelled": blamed.gave_up,
        "left": blamed.completed,
        "silent": unreachable or blamed.process.lost_power,
        "disconnected": unreachable or blamed.process.killed_at <= at,
    }
    require(real.get(kind), "every cause is real", f"{leader} has {leader.ending}")


def blocks_end_in_time(history, members, seats):
    leader_timeout = max(
        (stay.silence_timeout for stay in members if stay.rank == 0),
        default=max(stay.silence_timeout for stay in history.stays),
    )
    allowed = sum(stay.allowed_silence for stay in members)
    hops = 4 * history.latency + ROUNDING
    processes = {stay.process for stay in members} | set(seats.values())
    hosts = {process.node.host for process in processes}
    cuts = [cut for host in hosts for cut in history.cuts_between("node0", host)]
    # These are announced, by the rank or by its kernel; a power cut or a partition is not.
    loud = min(
        *(process.killed_at for process in processes if not process.lost_power),
        *(min(stay.unwound_at, stay.calls.get("fail", NEVER)) for stay in members),
        *(stay.calls.get("shutdown", NEVER) for stay in members),
    )
    power_cut = min((p.killed_at for p in processes if p.lost_power), default=NEVER)

    for stay in members:
        patience = leader_timeout + stay.silence_timeout + allowed + hops
        start = max(member.entered_at for member in members)
        losses = [loud, power_cut]
        losses += [cut.start for cut in cuts if cut.end > max(cut.start, start) + patience]
        deadline = max(min(losses), start) + patience
        soon = max(loud, start) + hops
        if power_cut > soon and not any(
            cut.start <= soon and cut.end >= stay.opened_at for cut in cuts
        ):
            deadline = min(deadline, soon)
        over = min(stay.cancelled_at, stay.unwound_at, stay.finished_at, history.end)
        detail = f"{stay} ran until {over:.6f} s, past {deadline:.6f} s"
        require(over <= deadline, "every block is cancelled in time after a loss", detail)


def silence_is_noticed_in_time(history, members, leader):
    """Tighter than the bound above: each end of a connection needs only its own timeout."""
    bulky = any("bulk" in stay.calls for stay in members)
    for worker in members:
        for stay, peer in [(leader, worker), (worker, leader)] if worker is not leader else []:
            # Keepalive watches a host that was excused, except while bulk data waits for it.
            patience = stay.silence_timeout + 2 * history.latency + ROUNDING
            patience += peer.allowed_silence if bulky else 0
            outages = [(c.start, c.end) for c in history.cuts if (peer.host, stay.host) in c.paths]
            if peer.process.lost_power:
                outages.append((peer.process.killed_at, NEVER))
            over = min(stay.cancelled_at, stay.unwound_at, stay.finished_at, history.end)
            for start, end in outages:
                deadline = max(start, stay.entered_at) + patience
                detail = f"{stay} ran until {over:.6f} s, past {deadline:.6f} s"
                require(over <= deadline or end <= deadline, "silence is noticed in time", detail)


def no_work_is_cut_short_in_silence(history, members, stay):
    invariant = "no work is cut short in silence"
    if stay.finished_at < NEVER:
        called = sum(m.calls.get("finish", NEVER) <= stay.finished_at for m in members)
        left = sum(m.completed and "finish" not in m.calls for m in members)
        done = called + min(left, 1) == history.nnodes
        require(done, invariant, f"finish() returned on {stay} when {called} had called it")
    if stay.left_at == NEVER:
        return
    require(stay.ending is not None, invariant, f"{stay} has no ending")
    if stay.finished_at < NEVER:
        require(stay.completed and not stay.error, invariant, f"{stay} failed after finish()")
    elif stay.raised is not None:
        require(stay.error is stay.raised, "the body's exception wins", f"{stay.error!r}")
    elif stay.completed:
        for_leaving = isinstance(stay.error, RankLost) and stay.error.reason == "left"
        require(not for_leaving, "a whole body ignores another's leaving", f"{stay}")
    elif stay.error is None and not stay.gave_up:
        meant = stay.ending.kind == "shutdown" and any("shutdown" in m.calls for m in members)
        require(meant, invariant, f"{stay} was cancelled, and raised nothing")
    if isinstance(stay.error, CollectiveMismatch):
        require(any("stray" in m.calls for m in members), "every cause is real", f"{stay.error}")


def leaving_is_prompt(history, stay):
    over = min(stay.left_at, stay.process.killed_at, history.end)
    if stay.id is None:
        deadline = stay.opened_at + stay.timeout + TEARDOWN
        require(over <= deadline, "assembly has a deadline", f"{stay} waited until {over:.6f} s")
    else:
        detail = f"{stay} unwound at {stay.unwound_at:.6f} s and was there at {over:.6f} s"
        require(over < stay.unwound_at + TEARDOWN, "teardown takes under a second", detail)
