"""The seating rule of docs/protocol/specification.md, as promises about a plan.

It makes no plan and imports nothing from `seating.py`, so the rule cannot vouch for itself.
"""

from tests.programs import promises
from tests.programs.promises import Claim, require
from trio_replica._util.text import from_ranges


def seats_freed_by(verdict, leaving):
    return promises.seats_freed_by(verdict, from_ranges(leaving))


def has_better_claim_to_lead(worker, leader):
    def claim(join):
        return 2 * bool(join.previous and join.previous.rank == 0) + (join.prefers == 0)

    return leader.automatic and worker.found_port_taken and claim(worker) > claim(leader)


class Claims:
    """Who is entitled to what. `fixed` has the leader as rank 0, and `rankless` is a list."""

    def __init__(self, fixed, rankless, *, overdue):
        leader = fixed[0]
        self.fixed, self.rankless = fixed, rankless
        self.open = set(range(leader.nnodes)) - fixed.keys()
        pasts = [join.previous for join in (*fixed.values(), *rankless) if join.previous]
        ids, leaders = [past.id for past in pasts], leader.previous and leader.previous.id
        pasts.sort(key=lambda it: (it.attempt, it.id == leaders, ids.count(it.id), it.id))
        last = pasts[-1].id if pasts else None
        self.survivors = {
            past.rank: join
            for join in rankless
            if (past := join.previous) and past.id == last and past.rank in self.open
        }
        free = {rank for past in pasts if past.id == last for rank in from_ranges(past.free)}
        self.for_anybody = self.open if overdue or last is None else self.open & free

    def may_take(self, join, rank):
        if rank in self.survivors or join in self.survivors.values():
            return self.survivors.get(rank) == join
        replaces_its_holder = join.previous is None and join.prefers == rank
        return rank in self.for_anybody or (rank in self.open and replaces_its_holder)

    @property
    def fill_every_seat(self):
        wanted = all(any(self.may_take(join, rank) for join in self.rankless) for rank in self.open)
        return wanted and len(self.rankless) >= len(self.open)

    def judge(self, plan):
        """`plan` has a `join` by rank, and may leave seats empty."""
        unseated = [join for join in self.rankless if join not in plan.values()]
        claims = [Claim(join.pid, rank, fixed=rank) for rank, join in self.fixed.items()]
        for rank, join in *plan.items(), *((None, join) for join in unseated):
            kept = join.previous.rank if join in self.survivors.values() else None
            replaces = join.previous is None and join.prefers in self.open
            claims.append(Claim(join.pid, rank, kept=kept, wish=join.prefers if replaces else None))
        promises.check_seats(claims, self.for_anybody)
        # The rest needs the joins themselves, which the fault simulation does not see.
        for rank in self.open - plan.keys():
            is_wanted = any(self.may_take(join, rank) for join in unseated)
            require(not is_wanted, "no seat stays empty that somebody may take")
        for join in self.rankless:
            if self.may_take(join, rank := _earlier_rank(join)):
                holder = plan.get(rank)
                is_replacement = holder and not holder.previous and holder.prefers == rank
                is_fair = is_replacement or (holder and _earlier_rank(holder) == rank)
                require(is_fair, "an earlier rank comes before a wish")
            has_earlier_rank = plan.get(_earlier_rank(join)) == join
            if self.may_take(join, wish := join.prefers) and not has_earlier_rank:
                granted = wish in plan and wish in _wishes_of(plan[wish])
                require(granted, "a wish gives way only to another")
        the_rest = [
            join
            for rank, join in sorted(plan.items())
            if rank not in self.survivors and rank not in _wishes_of(join)
        ]
        order = [_number_of(join) for join in the_rest] + sorted(map(_number_of, unseated))
        require(order == sorted(order), "the rest are seated in natural order of host")


def _earlier_rank(join):
    return join.previous and join.previous.rank


def _wishes_of(join):
    return _earlier_rank(join), join.prefers


def _number_of(join):
    """Every host here is `gpu` and a number."""
    return int(join.host.removeprefix("gpu")), join.pid
