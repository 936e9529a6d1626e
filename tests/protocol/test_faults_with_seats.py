"""The fault simulation's story of seats: it reaches its races, and each invariant can fail."""

import logging

import pytest
from msgspec.structs import replace

from tests.programs.faults.__main__ import run_seed, story_of
from tests.programs.faults.seats.story import SeatingStory
from tests.programs.promises import Violation
from trio_replica import Joined
from trio_replica._core.session import Session
from trio_replica._protocol import bench, member, seating
from trio_replica._protocol import messages as wire
from trio_replica._protocol.bench import Bench
from trio_replica._protocol.effects import RestartDeadline, SuspendDeadline
from trio_replica._protocol.endpoint import Endpoint
from trio_replica._protocol.leader import LeaderPhase, LeaderState
from trio_replica._protocol.leader_endpoint import LeaderEndpoint
from trio_replica._protocol.member import MemberState
from trio_replica._restart import late_stop
from trio_replica.testing._kernel.process import Process

pytestmark = pytest.mark.slow

SEEDS = [seed for seed in range(2000) if isinstance(story_of(seed), SeatingStory)]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, logger="trio_replica")


def test_forty_seeds_keep_every_invariant_and_reach_every_way_to_a_seat():
    reached = {name for seed in SEEDS[:40] for name in run_seed(seed, SeatingStory).tally()}
    assert reached >= {"seats for fixed ranks", "seats for survivors", "seats by wish"}
    assert reached >= {"free seats taken", "overdue seats taken", "seatings under a new leader"}
    assert reached >= {"notices", "spares lost", "leaders that gave way"}
    assert reached >= {"spares that raised NotNeeded", "spares that raised RankLost"}


def test_a_seed_replays_exactly():
    assert run_seed(4, SeatingStory).sim.trace == run_seed(4, SeatingStory).sim.trace


def overlook_a_departure(self, peer, reason, detail):
    self.take(peer)
    return []


def ignore_wishes(leader, fixed, rankless, *, overdue):
    rankless = {peer: replace(join, prefers=None) for peer, join in rankless.items()}
    return seating.plan_seats(leader, fixed, rankless, overdue=overdue)


def take_a_fixed_rank_for_any(self, peer, join, original=LeaderState.join, **facts):
    return original(self, peer, replace(join, ticket=str(join.pid)), **facts)


def take_a_late_rank_for_a_duplicate(self, peer, join, original=LeaderState.join, **facts):
    return original(self, peer, join if join.automatic else replace(join, features=()), **facts)


async def always(*_):
    return True


def tell_everybody_rank_1(self, *args, assemble=LeaderState.assemble):
    decisions = assemble(self, *args)
    for each in decisions:
        if isinstance(getattr(each, "message", None), wire.Seat):
            each.message = wire.Seat(1)
    return decisions


def seat_a_spare_too(self, *args, assemble=LeaderState.assemble):
    decisions = assemble(self, *args)
    return [Joined(1, it.host, it.pid) for it in self.bench.joins.values()] + decisions


def hold_no_seats(leader, fixed, rankless, *, overdue):
    return seating.plan_seats(leader, fixed, rankless, overdue=True)


def end_with_the_spare(self, peer, reason, detail, lost=LeaderState.lost):
    if peer in self.bench.joins and self.phase is LeaderPhase.RUNNING:
        peer = self.seats[1]
    return lost(self, peer, reason, detail)


def ignoring(*kinds, perform=Session._perform_one):
    return lambda session, effect: isinstance(effect, kinds) or perform(session, effect)


def tell_the_workers_only(self, kind, rank, detail, data=None, end=LeaderState._end):
    verdict, *rest = end(self, kind, rank, detail, data)
    verdict.peers = tuple(peer for peer in verdict.peers if peer not in self.bench.joins)
    return [verdict, *rest]


def take_any_end_for_good(self, verdict, hear=MemberState._hear_verdict_as_spare):
    return hear(self, replace(verdict, kind="finished"))


async def tell_nobody(*_, **__):
    pass


def room_for_one(self, join, seated):
    return not self.joins


DEADLINE_EFFECTS = SuspendDeadline, RestartDeadline
MAY_ALWAYS_LEAD = property(lambda session: session.settings.me.automatic)

# What to replace with what, a seed that is known to show it, and how the broken promise begins.
BUGS = [
    (Bench, "remove", overlook_a_departure, 384, "no process has two places"),
    (LeaderState, "assemble", tell_everybody_rank_1, 4, "a process has the rank it was given"),
    (LeaderState, "assemble", seat_a_spare_too, 19, "no rank is seated twice"),
    (LeaderState, "join", take_a_fixed_rank_for_any, 99, "a fixed rank wins its seat"),
    (LeaderState, "join", take_a_late_rank_for_a_duplicate, 99, "nobody is refused"),
    (seating, "_rank_in", lambda *_: None, 289, "a survivor keeps its rank"),
    (bench, "plan_seats", ignore_wishes, 59, "a wish is granted"),
    (bench, "plan_seats", hold_no_seats, 19, "a seat waits for its holder"),
    (member, "seats_freed_by", lambda _: [], 54, "a free seat is filled at once"),
    (MemberState, "give_notice", lambda _: [], 44, "a verdict lists those who gave notice"),
    (Session, "may_lead", MAY_ALWAYS_LEAD, 44, "a process that has been a worker or a spare"),
    (Process, "is_own", always, 4, "only the leader's host binds"),
    (LeaderState, "lost", end_with_the_spare, 34, "a spare ends nothing"),
    (LeaderEndpoint, "ready_for_silence", Endpoint.ready_for_silence, 59, "a spare delays nothing"),
    (Session, "_perform_one", ignoring(*DEADLINE_EFFECTS), 4, "a spare has no deadline"),
    (Session, "_perform_one", ignoring(RestartDeadline), 64, "without a leader"),
    (LeaderState, "_end", tell_the_workers_only, 4, "a spare hears that it was not needed"),
    (late_stop, "tell", tell_nobody, 1019, "a spare raises the failure"),
    (MemberState, "_hear_verdict_as_spare", take_any_end_for_good, 19, "no failure passes"),
    (Bench, "has_room_for", room_for_one, 4, "once faults stop"),
]


@pytest.mark.parametrize(
    ("owner", "name", "bug", "start", "promise"), BUGS, ids=[bug[-1] for bug in BUGS]
)
def test_each_invariant_can_fail(monkeypatch, owner, name, bug, start, promise):
    monkeypatch.setattr(owner, name, bug)
    for seed in SEEDS[SEEDS.index(start) :]:
        try:
            run_seed(seed, SeatingStory)
        except Violation as violation:
            if violation.invariant.startswith(promise):
                return
    pytest.fail("no seed showed the bug")
