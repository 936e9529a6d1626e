"""Which rank each process gets, when it has not claimed one.

For the first assembly, any order would do. After a failure it matters: a survivor may have its
rank's shard on its own disk, so it should keep that rank. But survivors are slow to come back,
since they have to clean up first, while a spare dials at once. Seating in order of arrival would
give a survivor's seat to the spare.

The leader cannot simply remember who sat where, because it may itself be a replacement. So each
process says, as `previous`, which assembly it was last in, with which rank, and whose seats the
verdict left free. The other seats wait for their holders, until those are overdue.

A process that gave notice and came back all the same is last in line. It has offered its seat to
the spares, and one of those may be slow to dial. So it gets no seat until the holders are overdue.

Nobody is told a rank before every seat has somebody. Until then a plan is only a plan, and is
made afresh when somebody comes or goes. So no race between two processes needs a rule of its own.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from .._core.member import Member
from .._events import EndingKind
from .._util.text import from_ranges, to_ranges
from .._wire import messages as wire
from .._wire.limits import MAX_FREE_RANGES

Peer = TypeVar("Peer")

# After these, the process of the rank in the verdict is still there, and may be expected back.
_HOLDER_STAYS = (EndingKind.RAISED, EndingKind.FINISHED, EndingKind.SHUTDOWN)


def plan_seats(
    leader: wire.Join,
    fixed: Mapping[int, wire.Join],
    rankless: Mapping[Peer, wire.Join],
    *,
    overdue: bool,
) -> dict[int, Peer]:
    """Give the seats that are not in `fixed` to `rankless`, as far as that can be done now.

    The order of the claims is the policy. First come the survivors of the last assembly, and then
    their replacements. The seats that need not wait then go to those who had them earlier, to those
    who prefer them, and to the rest in order of host. Those who are last in line claim nothing.
    """
    everybody = [*fixed.values(), *rankless.values()]
    last = _last_assembly(leader, everybody)
    empty = set(range(leader.nnodes)) - fixed.keys()
    plan: dict[int, Peer] = {}

    def grant(peers: Iterable[Peer], claim: Callable[[wire.Join], int | None]) -> list[Peer]:
        """Give each the rank that it claims, if that is empty. Return those who are left."""
        left = []
        for peer in peers:
            if (rank := claim(rankless[peer])) is not None and rank in empty:
                empty.remove(rank)
                plan[rank] = peer
            else:
                left.append(peer)
        return left

    last_in_line = [peer for peer, join in rankless.items() if join.last_in_line]
    left = [peer for peer, join in rankless.items() if not join.last_in_line]
    left = grant(left, lambda join: _rank_in(last, join))
    left.sort(key=lambda peer: _natural_order(rankless[peer]))
    left = grant(left, _rank_to_replace)
    if last is not None and not overdue:  # The other seats wait for their survivors.
        empty &= _freed_after(last, everybody)
    left = grant(left, _earlier_rank)
    left = grant(left, lambda join: join.prefers)
    if overdue:
        left += sorted(last_in_line, key=lambda peer: _order_at_the_back(rankless[peer]))
    return plan | dict(zip(sorted(empty), left, strict=False))


def _last_assembly(leader: wire.Join, everybody: Iterable[wire.Join]) -> str | None:
    """Its id. A process that was cut off for a while may know only of an earlier one."""
    witnesses = Counter((past.attempt, past.id) for join in everybody if (past := join.previous))
    leaders = leader.previous.id if leader.previous else None
    # A caller need not count its attempts, so there may be a tie. Then the leader knows best.
    ranking = [(attempt, id == leaders, count, id) for (attempt, id), count in witnesses.items()]
    return max(ranking)[-1] if ranking else None


def _rank_in(assembly: str | None, join: wire.Join) -> int | None:
    return join.previous.rank if join.previous and join.previous.id == assembly else None


def _rank_to_replace(join: wire.Join) -> int | None:
    """A new process that prefers a rank is the scheduler's replacement for its last holder."""
    return join.prefers if join.previous is None else None


def _earlier_rank(join: wire.Join) -> int | None:
    """One that has missed an assembly would still like the rank that it had before."""
    return join.previous.rank if join.previous else None


def _freed_after(assembly: str, everybody: Iterable[wire.Join]) -> set[int]:
    free: set[tuple[int, int]] = set()
    for join in everybody:
        past = join.previous
        if past is None or past.id != assembly:
            continue
        free.update(past.free)
        if join.last_in_line and past.rank is not None:  # Its notice may have missed the verdict.
            free.update(to_ranges([past.rank]))
    return set(from_ranges(free))


def _natural_order(join: wire.Join) -> tuple[list[str | int], str, int]:
    """As a person would sort: gpu2 comes before gpu10."""
    parts = re.split(r"([0-9]+)", join.host.lower())  # Every second part is a number.
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], join.host, join.pid


def _order_at_the_back(join: wire.Join) -> tuple[bool, tuple[list[str | int], str, int]]:
    """One that has just given up a seat goes behind those that have been spares since they did."""
    return _earlier_rank(join) is not None, _natural_order(join)


def previous_of(member: Member) -> wire.Previous:
    """What a rank tells the leader of the next assembly about this one."""
    assert member.assembled is not None
    free = seats_freed_by(member.end)
    return wire.Previous(member.assembled.id, member.assembled.attempt, member.me.rank, free)


def seats_freed_by(verdict: wire.End | None) -> wire.Ranges:
    """The seats that need not wait, because their holders were lost or will not come back."""
    if verdict is None:
        return []
    lost = [] if verdict.kind in _HOLDER_STAYS else to_ranges([verdict.rank])
    return (lost + verdict.leaving)[:MAX_FREE_RANGES]


def should_give_way(leader: wire.Join, newcomer: wire.Join) -> bool:
    """Whether a leader that only happened to bind first should leave the port to `newcomer`.

    Between two attempts the port is free for a moment. Without this rule, a process that starts
    on the leader's host just then would take rank 0 from the process that has held it all along.
    """
    if not (leader.automatic and newcomer.found_port_taken):
        return False
    return _claim_to_lead(newcomer) > _claim_to_lead(leader)


def _claim_to_lead(join: wire.Join) -> tuple[bool, bool]:
    return join.previous is not None and join.previous.rank == 0, join.prefers == 0
