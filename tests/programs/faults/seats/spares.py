"""The promises about spares: they harm nobody, they wait while they are held, and they do end."""

from tests.programs.faults.allowances import after
from tests.programs.faults.deadlines import ROUNDING, TEARDOWN
from tests.programs.faults.history import NEVER
from tests.programs.faults.seats.program import LONGEST_SILENCE
from tests.programs.promises import require
from trio_replica import AssemblyTimeout, NotNeeded, RankLost, StandingBy

ENDED_WELL = ("finished", "shutdown")
TELLING = 2  # the seconds for which a leader that gives up waits for its spares


def check(history, reigns, *, gives_up_aloud):
    for reign in reigns:
        if reign.assembled_at < NEVER:
            only_its_own_ranks_end_a_replica(history, reign)
            a_spare_delays_no_rank(history, reign, gives_up_aloud)
            for guest in reign.guests:
                if guest.is_spare:
                    a_spare_is_held_and_told(history, reign, guest, gives_up_aloud)
    for visit in history.visits:
        if visit.id is None:
            held = [(r, g) for r in reigns for g in r.guests if _is_during(g, visit)]
            nobody_waits_for_ever(history, visit, held)
            no_failure_passes_for_success(visit, held)


def _is_during(guest, visit):
    return guest.process is visit.process and visit.opened_at <= guest.since <= visit.over_at


def only_its_own_ranks_end_a_replica(history, reign):
    leader, seats = reign.leader, reign.seats
    if leader.ending is None or leader.ending.kind == "finished":
        return
    kind, rank, at = leader.ending.kind, leader.ending.rank, leader.ended_at
    visits = [visit for visit in history.visits if visit.process is seats[rank]]
    calls = {verb for visit in visits if visit.id == leader.id for verb in visit.calls}
    # A worker that is cut off blames the leader, and the leader may hear of that.
    suspects = [leader.process, seats[rank]] if rank else seats.values()
    disturbed = not history.undisturbed(suspects, reign.since, at)
    # It never entered, as its deadline passed at assembly. One that has been a spare has none.
    late = any(
        isinstance(visit.error, AssemblyTimeout) and not visit.own(StandingBy) for visit in visits
    )
    real = {
        "raised": calls & {"raise", "fail"},
        "shutdown": "shutdown" in calls,
        "silent": disturbed,
        "disconnected": disturbed or late,
        "cancelled": disturbed or late,
    }
    require(real.get(kind), "a spare ends nothing", f"{reign} ended with {leader.ending}")


def a_spare_delays_no_rank(history, reign, gives_up_aloud):
    leader, ranks = reign.leader, reign.seats.values()
    for asking in leader.excuses:
        over = min(asking.end, leader.ended_at, leader.over_at)
        if history.undisturbed(ranks, asking.start, over):
            prompt = over <= asking.start + 2 * history.latency + ROUNDING
            require(prompt, "a spare delays nothing", f"{leader} waited to be silent, until {over}")
    if leader.unwound_at < NEVER:
        over, gave_up = min(leader.over_at, history.end), leader.was_the_last and leader.error
        seconds = TEARDOWN + (TELLING + TEARDOWN if gives_up_aloud and gave_up else 0)
        prompt = over <= after(leader.unwound_at, seconds, [leader.process])
        require(prompt, "a spare delays nothing", f"{leader} was in its block until {over:.6f} s")


def a_spare_is_held_and_told(history, reign, guest, gives_up_aloud):
    """With no fault near it, a spare stays until the verdict, and does what the verdict means."""
    leader, both = reign.leader, [reign.leader.process, guest.process]
    visit = next((visit for visit in history.visits if _is_during(guest, visit)), None)
    heard_at = guest.until + history.latency + ROUNDING
    if not history.undisturbed(both, guest.since, min(heard_at, history.end)):
        return
    told = visit and any(at >= max(guest.since, reign.assembled_at) for at in visit.own(StandingBy))
    if not told:
        return  # Its deadline passed while the word was on its way.
    invariant = "a spare has no deadline while a leader holds it"
    require(guest.farewell is None, invariant, f"{visit}: {guest.farewell}")
    if leader.ending is None:
        return
    if leader.ending.kind in ENDED_WELL:
        told = isinstance(visit.error, NotNeeded) and visit.left_at <= heard_at
        require(told, "a spare hears that it was not needed", f"{visit} has {visit.error!r}")
    elif leader.was_the_last and "notice" not in leader.calls and gives_up_aloud:
        _a_spare_shares_the_last_failure(history, leader, visit)
    elif isinstance(visit.error, RankLost) and visit.id is None and not gives_up_aloud:
        # It dials for the next assembly, with a deadline that has begun anew.
        require(visit.left_at >= guest.until + visit.timeout - ROUNDING, invariant, f"{visit}")


def _a_spare_shares_the_last_failure(history, leader, spare):
    due = leader.left_at + 4 * history.latency + ROUNDING
    others = [v for v in history.visits if v.process.node.host == "node0" and v is not leader]
    if any(v.opened_at <= due and v.over_at >= leader.ended_at for v in others):
        return  # Another process may have taken the port, and goes on with the job.
    if spare.timeout > due - leader.ended_at and history.undisturbed(
        [leader.process, spare.process], leader.ended_at, due
    ):
        told = isinstance(spare.error, RankLost) and spare.left_at <= due
        detail = f"{spare} has {spare.error!r} at {spare.left_at:.6f} s, past {due:.6f} s"
        require(told, "a spare raises the failure that its leader gave up on", detail)


def nobody_waits_for_ever(history, visit, held):
    start, seconds = visit.opened_at, visit.timeout + TEARDOWN + 2 * history.worst_latency
    if visit.own(StandingBy):
        # It may take a while to notice that the leader is gone, and longer if that was excused.
        start = max(start, *(min(guest.until, history.end) for _, guest in held))
        if not history.undisturbed(
            [visit.process, *(r.leader.process for r, _ in held)], 0, start + seconds
        ):
            seconds += (2 + LONGEST_SILENCE) * history.silence_timeout
    over, deadline = (
        min(visit.over_at, history.end),
        after(start, seconds, [visit.process], grace=1),
    )
    detail = f"{visit} waited until {over:.6f} s, past {deadline:.6f} s"
    require(over <= deadline, "without a leader, a spare has a deadline", detail)


def no_failure_passes_for_success(visit, held):
    if visit.left_at < NEVER and (visit.error is None or isinstance(visit.error, NotNeeded)):
        endings = [reign.leader.ending for reign, _ in held if reign.leader.ending]
        deserved = visit.error and any(ending.kind in ENDED_WELL for ending in endings)
        require(deserved, "no failure passes for success", f"{visit} ended with {visit.error!r}")
