"""The promises about seats, checked against the history of one seed.

They use only what the processes' programs saw, and restate the manual. Those about what
a spare may and may not cause are in spares.py.

- Channels, collectives and `members()` use the ranks that were given.
- A free seat is filled at once. A survivor that missed the last assembly keeps its rank, unless
  another has a claim to it.
- Only the leader's host binds, and never a process that has been a worker or a spare.
- A spare ends no replica, and delays no assembly or `allow_silence`. The leader's teardown keeps
  its bound.
- A spare has no deadline while a leader holds it, and has one when none does. It is told when it is
  not needed, and when its leader gives up. No process takes a failed job for a success.
- Once the faults stop, the replica forms again and finishes.

A test plants a bug for each promise, and sees it caught. The promises about seating are not checked
in one case. Two processes may name different assemblies as the last, where the later assembly did
not continue the earlier one's count of attempts. No leader can then tell which to believe.
"""

from tests.programs import promises
from tests.programs.faults.allowances import after
from tests.programs.faults.deadlines import ROUNDING
from tests.programs.faults.history import NEVER
from tests.programs.faults.seats import spares
from tests.programs.promises import Claim, require
from trio_replica import Arrived, BindError, Joined, JoinRefused, Listening, RankLost, StandingBy

MILLISECOND = 0.001  # A time in a join is rounded to this.


def check_seats(history, *, gives_up_aloud):
    reigns = history.reigns()
    assemblies = [reign for reign in reigns if reign.assembled_at < NEVER]
    only_a_new_process_or_the_last_leader_binds(history)
    for reign in assemblies:
        each_seat_has_one_process(history, reign)
    for reign in assemblies:
        notices_are_in_the_verdict(history, reign)
        if (seating := Seating(history, assemblies, reign)).is_in_doubt:
            continue
        promises.check_seats(list(map(seating.claim, reign.at_assembly)), seating.free_seats())
        a_survivor_that_missed_the_last_assembly_keeps_its_rank(seating)
        assembly_waits_for_nobody_else(history, seating)
    for visit in history.visits:
        was_turned_away = isinstance(visit.error, JoinRefused | BindError)
        if was_turned_away and gives_up_aloud and visit.own(StandingBy):
            # A spare that missed the verdict hears only that the job is over.
            was_turned_away = getattr(visit.error, "reason", None) != "stopped"
        if was_turned_away:  # No two processes here have the same fixed rank.
            promises.check_refusal(f"{visit}: {visit.error}", has_rival=False)
    spares.check(history, reigns, gives_up_aloud=gives_up_aloud)


class Seating:
    """One assembly, beside the last one that anybody who is there had heard of."""

    def __init__(self, history, assemblies, reign):
        self.reign = reign
        self._history = history
        self._earlier = [other for other in assemblies if other.assembled_at < reign.since + 1e-9]
        self._earlier = [other for other in self._earlier if other is not reign]
        self.knows = {
            guest: self._last_heard_of(guest.process, guest.since) for guest in reign.guests
        }
        self.leader_knows = self._last_heard_of(reign.leader.process, reign.since)
        known = [self.leader_knows, *map(self.knows.get, reign.at_assembly)]
        self.last = max(filter(None, known), key=assemblies.index, default=None)
        self.holders = self.last.seats if self.last else {}
        self.last_ranks = [v for v in history.visits if self.last and v.id == self.last.leader.id]
        default = min(reign.leader.timeout / 2, 60)
        wait = default if history.seat_timeout is None else history.seat_timeout
        self.overdue_by = self.overdue_from = reign.since + wait
        # No seat waits until another survivor gives up. With our timeouts, it waits half as long.
        for guest in reign.guests:
            if self.latest_rank(guest) is not None and guest.since <= reign.assembled_at:
                *_, visit = (v for v in self._visits(guest.process) if v.opened_at <= guest.since)
                halfway = (guest.since + max(visit.opened_at + visit.timeout, guest.since)) / 2
                self.overdue_from = min(self.overdue_from, halfway - MILLISECOND)
                if history.undisturbed([guest.process, reign.leader.process], 0, guest.since):
                    self.overdue_by = min(self.overdue_by, halfway + history.latency + MILLISECOND)

    @property
    def is_in_doubt(self):
        """Whether the last assembly formed with nobody from an earlier one that is also known.

        It then counted its attempts afresh, and no leader can tell which of the two came later.
        """
        others = {self.leader_knows, *self.knows.values()} - {None, self.last}
        return self.last and any(it.leader.attempt >= self.last.leader.attempt for it in others)

    def _visits(self, process):
        return [visit for visit in self._history.visits if visit.process is process]

    def _last_heard_of(self, process, when):
        """The last assembly that it had entered by then, or been told that it was a spare of."""
        visits = self._visits(process)
        entered = {visit.id for visit in visits if visit.entered_at <= when}
        told = [at for visit in visits for at in visit.own(StandingBy) if at <= when]
        for reign in reversed(self._earlier):
            held = [g.since for g in reign.guests if g.process is process and g.is_spare]
            if reign.leader.id in entered:
                return reign
            if held and max(told, default=-1) >= max(held[0], reign.assembled_at):
                return reign
        return None

    def claim(self, guest):
        first, known = self._visits(guest.process)[0], self.knows[guest]
        kept = self.old_rank(guest) if known is self.last else None
        wish = first.wish if known is None else None
        return Claim(first.pid, guest.rank, first.fixed_rank, kept, wish)

    def latest_rank(self, guest):
        """`None` if it never had one, or has been a spare since."""
        known = self.knows[guest]
        seats = known.seats.items() if known else ()
        return next((rank for rank, process in seats if process is guest.process), None)

    def old_rank(self, guest):
        """Its rank, if it is a survivor.

        That is so even if it never heard that the last assembly had begun, provided that it had
        the same rank before. Nothing has happened that should cost it its seat.
        """
        rank = self.latest_rank(guest)
        return rank if self.holders.get(rank) is guest.process else None

    def free_seats(self):
        if self.last is None or self.reign.assembled_at >= self.overdue_from - ROUNDING:
            return range(self._history.nnodes)
        gave_notice = {visit.rank for visit in self.last_ranks if "notice" in visit.calls}
        return gave_notice | _seats_known_to_be_free(self.last_ranks)


def _seats_known_to_be_free(visits):
    free = set()
    for visit in visits:
        if visit.ending:
            leaving = visit.error.leaving if isinstance(visit.error, RankLost) else ()
            free |= promises.seats_freed_by(visit.ending, leaving)
    return free


def only_a_new_process_or_the_last_leader_binds(history):
    has_followed = set()
    for visit in history.visits:
        for _, event in visit.events:
            if isinstance(event, Arrived | Joined) and event.pid == visit.pid:
                has_followed.add(visit.pid)
            elif isinstance(event, Listening):
                invariant = "a process that has been a worker or a spare never binds"
                require(visit.pid not in has_followed, invariant, f"{visit} did")
                at_home = visit.process.node.host == "node0"
                require(at_home, "only the leader's host binds", f"{visit} did")


def each_seat_has_one_process(history, reign):
    ranks = [guest.rank for guest in reign.at_assembly if guest.rank is not None]
    require(len({0, *ranks}) == len(ranks) + 1, "no rank is seated twice", reign, ranks)
    visits = [visit for visit in history.visits if visit.id == reign.leader.id]
    seats = {rank: process.node.pid for rank, process in reign.seats.items()}
    promises.check_entry(history.nnodes, seats, [(visit.rank, visit.pid) for visit in visits])
    # These need no knowledge of the last assembly, so they hold even when that is in doubt.
    claims = [Claim(visit.pid, visit.rank, visit.fixed_rank) for visit in visits]
    promises.check_seats(claims, free=seats)


def a_survivor_that_missed_the_last_assembly_keeps_its_rank(seating):
    """It cannot show that it sat there, so it yields to a claim, or to another that once did."""
    holders = {guest.rank: guest for guest in seating.reign.at_assembly}
    for guest in seating.reign.at_assembly:
        rank = seating.old_rank(guest)
        if rank and seating.knows[guest] is not seating.last:
            holder = holders[rank]  # This may be the survivor itself.
            fair = seating.claim(holder).is_met or seating.latest_rank(holder) == rank
            require(fair, "a survivor keeps its rank", seating.claim(guest), f"it had {rank}")


def assembly_waits_for_nobody_else(history, seating):
    """Once those who get the seats are there, nothing is left to wait for."""
    reign, leader = seating.reign, seating.reign.leader.process
    seated = [guest for guest in reign.at_assembly if guest.rank]
    newcomers = [guest for guest in seated if not seating.claim(guest).is_met]
    times = [reign.since, *(guest.since for guest in seated)]
    for guest in reign.guests:  # Its coming or going may change which assembly counts as the last.
        if guest.since <= reign.assembled_at and seating.knows[guest] not in (None, seating.last):
            times += [at for at in (guest.since, guest.until) if at <= reign.assembled_at]
    processes = [leader, *(guest.process for guest in seated)]
    witnesses = [visit for visit in seating.last_ranks if visit.process in processes]
    if seating.last and {guest.rank for guest in newcomers} - _seats_known_to_be_free(witnesses):
        times.append(seating.overdue_by)
    deadline, invariant = max(times) + ROUNDING, "a free seat is filled at once"
    if any(stall.overlaps(reign.since, reign.assembled_at) for stall in leader.stalls):
        # A leader that has stalled asks who is still there. It need not hear from a spare.
        if newcomers or not history.undisturbed(processes[1:], reign.since, reign.assembled_at):
            return
        deadline = after(max(times), 4 * history.latency + ROUNDING, [leader])
        invariant = "a spare delays nothing"
    require(reign.assembled_at <= deadline, invariant, f"{reign} was due at {deadline:.6f} s")


def notices_are_in_the_verdict(history, reign):
    leader = reign.leader
    if not isinstance(leader.error, RankLost):
        return
    for visit in history.visits:
        if visit.id == leader.id:
            given_at, listed = visit.calls.get("notice", NEVER), visit.rank in leader.error.leaving
            in_time = given_at + history.latency < leader.ended_at
            due = in_time and history.undisturbed(
                [visit.process, leader.process], given_at, leader.ended_at
            )
            right = given_at < NEVER if listed else not due
            require(
                right, "a verdict lists those who gave notice", f"{visit}: {leader.error.leaving}"
            )
