"""`plan_seats` keeps every promise of the seating rule, for every small set of processes."""

import itertools

import pytest

from tests.programs.promises import Violation
from tests.programs.search.seating.bounds import Node
from tests.programs.search.seating.rule import Claims
from trio_replica._seats.plan import plan_seats
from trio_replica._wire.messages import Previous

NNODES = 4
PASTS = (
    None,
    Previous("last", 1),
    Previous("last", 1, None, [(2, 3)]),
    Previous("last", 1, 1, [(3, 3)]),
    Previous("last", 1, 2),
    Previous("earlier", 0, 1, [(1, 2)]),
    Previous("miscounted", 1, 3),  # An earlier one too, of a caller that does not count attempts.
)
LEADERS_PASTS = (None, Previous("last", 1, 0, [(1, 1)]), Previous("earlier", 0, 0, [(2, 2)]))
FIXED = ((), (Node(7, rank=2),), (Node(7, rank=3, previous=Previous("last", 1, 3, [(2, 2)])),))
HOSTS = (10, 9, 9)  # Neither in natural order nor in that of the alphabet, and with a tie.


def every_bench():
    kinds = list(itertools.product((None, 2), PASTS))
    for size in range(len(HOSTS) + 1):
        for chosen in itertools.product(kinds, repeat=size):
            seats = [(past.id, past.rank) for _, past in chosen if past and past.rank]
            if len(set(seats)) == len(seats):  # Two processes never had one seat.
                yield {
                    pid: Node(host, prefers=wish, previous=past).join(pid, NNODES)
                    for pid, host, (wish, past) in zip((1, 2, 3), HOSTS, chosen, strict=False)
                }


@pytest.mark.slow
@pytest.mark.parametrize("overdue", [False, True], ids=["waiting", "overdue"])
def test_every_plan_keeps_the_rule(overdue):
    benches, filled = list(every_bench()), set()
    for past, others in itertools.product(LEADERS_PASTS, FIXED):
        nodes = (Node(0, rank=0, previous=past), *others)
        fixed = {node.rank: node.join(10 + node.rank, NNODES) for node in nodes}
        for bench in benches:
            plan = plan_seats(fixed[0], fixed, bench, overdue=overdue)
            claims = Claims(fixed, list(bench.values()), overdue=overdue)
            try:
                claims.judge({rank: bench[peer] for rank, peer in plan.items()})
            except Violation as promise:
                pytest.fail(f"{promise}, but the plan is {plan} for {bench} beside {fixed}")
            assert claims.fill_every_seat == (len(fixed) + len(plan) == NNODES), (fixed, bench)
            filled.add(len(plan))
    assert filled == {0, 1, 2, 3}
