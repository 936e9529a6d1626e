"""The promises about time: losses are noticed, and blocks are left, as soon as is documented."""

from tests.programs.faults.allowances import (
    GOODBYE,
    GRACE,
    after,
    awaited,
    backlog,
    delivering,
    hop,
    last_message_round_trips,
    stalled,
)
from tests.programs.faults.history import NEVER
from tests.programs.promises import require

TEARDOWN = 1
ROUNDING = 1e-6


def _body_ended_at(history, stay):
    return min(stay.cancelled_at, stay.unwound_at, stay.finished_at, history.end)


def blocks_end_in_time(history, members, seats):
    leaders = [stay for stay in members if stay.rank == 0]
    leader_timeout = max(stay.silence_timeout for stay in leaders or history.stays)
    allowed = sum(stay.allowed_silence for stay in members)
    processes = {stay.process for stay in members} | set(seats.values())
    hosts = {process.node.host for process in processes}
    cuts = [cut for host in hosts for cut in history.cuts_between("node0", host)]
    start = max(member.entered_at for member in members)
    # These are announced, by the rank or by its kernel; a power cut or a partition is not.
    announcements = [(p.killed_at, p) for p in processes if not p.lost_power]
    for stay in members:
        verbs = stay.calls.get("fail", NEVER), stay.calls.get("shutdown", NEVER)
        announcements.append((min(stay.unwound_at, *verbs), stay.process))
    loud, culprit = min(announcements, key=lambda item: (item[0], item[1].node.pid))
    power_cut = min((p.killed_at for p in processes if p.lost_power), default=NEVER)

    for stay in members:
        over = _body_ended_at(history, stay)
        hops = 4 * max(hop(history, host, start, over) for host in hosts) + ROUNDING
        # The news may wait behind a value on its way to the leader, and again on its way here.
        ends = [member for member in members if member is stay or member.process is culprit]
        hops += sum(
            backlog(history, members, end, min(loud, power_cut, over), over) for end in ends
        )
        relays = [stay.process, *(leader.process for leader in leaders)]

        if workers := awaited(members, stay):
            hops += max(delivering(history, members, worker) for worker in workers)
            relays += processes if stay.rank == 0 else ()

        patience = leader_timeout + stay.silence_timeout + allowed + hops
        grace = max(leader_timeout, stay.silence_timeout) / 2
        deadline = after(max(min(loud, power_cut), start), patience, relays, grace=grace)
        for cut in cuts:
            noticed = after(max(cut.start, start), patience, relays, grace=grace)
            if cut.end > noticed:
                deadline = min(deadline, noticed)
        soon = after(max(loud, start), hops, [culprit, *relays])
        if power_cut > soon and not any(cut.overlaps(stay.opened_at, soon) for cut in cuts):
            deadline = min(deadline, soon)
        detail = f"{stay} ran until {over:.6f} s, past {deadline:.6f} s"
        require(over <= deadline, "every block is cancelled in time after a loss", detail)


def silence_is_noticed_in_time(history, members, leader):
    """Tighter than the bound above: each end of a connection needs only its own timeout."""
    bulky = any(stay.sizes for stay in members)
    for worker in members:
        for stay, peer in [(leader, worker), (worker, leader)] if worker is not leader else []:
            over = _body_ended_at(history, stay)
            # Keepalive watches a host that was excused, except while bulk data waits for it.
            excuse = peer.allowed_silence if bulky else 0
            outages = [
                (cut.start, cut.end, excuse)
                for cut in history.cuts
                if (peer.host, stay.host) in cut.paths
            ]
            if peer.process.lost_power:
                outages.append((peer.process.killed_at, NEVER, excuse))
            for stall in peer.process.stalls:
                # Its kernel answers keepalives, and goes on sending what it has, even after a cut.
                cuts = history.cuts_between(stay.host, peer.host)
                start = max([stall.start, *(cut.end for cut in cuts if cut.start <= stall.end)])
                sending = backlog(history, members, worker, stall.start, over)
                outages.append((start, stall.end, peer.allowed_silence + sending))
            for start, end, extra in outages:
                patience = stay.silence_timeout + extra + ROUNDING
                patience += 2 * hop(history, worker.host, start, over)
                start, grace = max(start, stay.entered_at), stay.silence_timeout / 2
                deadline = after(start, patience, [stay.process], grace=grace)
                detail = f"{stay} ran until {over:.6f} s, past {deadline:.6f} s"
                require(over <= deadline or end <= deadline, "silence is noticed in time", detail)


def leaving_is_prompt(history, stay):
    over = min(stay.left_at, stay.process.killed_at, history.end)
    if stay.id is None:
        deadline = after(stay.opened_at + stay.timeout, TEARDOWN, [stay.process])
        require(over <= deadline, "assembly has a deadline", f"{stay} waited until {over:.6f} s")
    elif stay.unwound_at < NEVER:
        deadline = after(stay.unwound_at, _longest_teardown(history, stay, over), [stay.process])
        detail = f"{stay} unwound at {stay.unwound_at:.6f} s and was there at {over:.6f} s"
        require(over < deadline, "teardown is prompt", detail)


def _longest_teardown(history, stay, over):
    """Under a second, with the four documented exceptions."""
    members, start = history.assemblies[stay.id], stay.unwound_at
    seconds = TEARDOWN
    # A value is still moving. The peer may have been stuck for most of a goodbye before that.
    workers = [stay] if stay.rank else members
    if moving := max(backlog(history, members, worker, start, over) for worker in workers):
        seconds = min(GOODBYE + moving + TEARDOWN, stay.silence_timeout + GRACE + ROUNDING)
    # The leader's leaving has finished the replica, and it has messages left to deliver.
    if stay.rank == 0 and stay.finished_at == NEVER:
        for worker in awaited(members, stay):
            waiting = delivering(history, members, worker)
            stuck = stalled(worker.process, start, over)
            if worker.process.lost_power or history.was_cut(stay.host, worker.host, 0, over):
                stuck = NEVER
            patience = stay.silence_timeout + worker.allowed_silence
            seconds = max(seconds, moving + waiting + min(stuck, patience) + TEARDOWN)
    # A worker's shutdown() waits for a leader that had announced its silence, and is silent.
    leader = next((member for member in members if member.rank == 0), None)
    if stay.rank and leader and "shutdown" in stay.calls:
        silent = stalled(leader.process, start, over) or leader.process.lost_power
        if silent or history.was_cut(leader.host, stay.host, leader.entered_at, over):
            for excuse in leader.excuses:
                until = excuse.until + hop(history, stay.host, excuse.asked_at, over)
                seconds = max(seconds, until - start + stay.silence_timeout + TEARDOWN)
    # A worker whose body has returned has the rest of a message to write, under the usual liveness.
    if leader and last_message_round_trips(stay) and stay.finished_at == NEVER:
        stuck = stalled(leader.process, start, over)
        if leader.process.lost_power or history.was_cut(leader.host, stay.host, 0, over):
            stuck = NEVER
        patience = stay.silence_timeout + leader.allowed_silence
        seconds = max(seconds, moving + min(stuck, patience) + TEARDOWN)
    return seconds
