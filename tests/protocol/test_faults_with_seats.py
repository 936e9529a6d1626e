"""The fault simulation's story of seats: it reaches its races, and each invariant can fail."""

import logging
import math

import pytest
import trio
from msgspec.structs import replace

from tests.programs.faults.__main__ import run_seed, story_of
from tests.programs.faults.seats.story import SeatingStory
from tests.programs.promises import Violation
from trio_replica import Joined
from trio_replica._admission.dialler import Dialler
from trio_replica._block import Block
from trio_replica._core.effects import MoveAssemblyDeadline
from trio_replica._core.leader import Leader
from trio_replica._core.link import Link
from trio_replica._restart import call_off
from trio_replica._seats import plan, unseated
from trio_replica._seats.leader import SeatingLeader
from trio_replica._seats.unseated import UnseatedPeers
from trio_replica._seats.worker import SeatingWorker
from trio_replica._services.notices import Notices
from trio_replica._services.silence import Silence
from trio_replica._wire import messages as wire
from trio_replica.testing._network.kernel import Process

pytestmark = pytest.mark.slow

SEEDS = [seed for seed in range(6000) if isinstance(story_of(seed), SeatingStory)]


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


def overlook_a_departure(self, link, reason, detail, now):
    self.unseated.remove(link)


def ignore_wishes(leader, fixed, rankless, *, overdue):
    rankless = {peer: replace(join, prefers=None) for peer, join in rankless.items()}
    return plan.plan_seats(leader, fixed, rankless, overdue=overdue)


def take_a_fixed_rank_for_any(self, link, join, now, place=SeatingLeader._place):
    place(self, link, replace(join, ticket=str(join.pid)), now)


def take_a_late_rank_for_a_duplicate(self, link, join, now, place=SeatingLeader._place):
    place(self, link, join if join.automatic else replace(join, features=()), now)


async def always(*_):
    return True


def tell_everybody_rank_1(self, message, now, send=Link.send):
    send(self, wire.Seat(1) if isinstance(message, wire.Seat) else message, now)


def seat_a_spare_too(self, link, now, keep=SeatingLeader._keep_as_spare):
    join = self.unseated.joins[link]
    if not self._entered:
        self.effects.append(Joined(1, join.host, join.pid))
    keep(self, link, now)


def hold_no_seats(leader, fixed, rankless, *, overdue):
    return plan.plan_seats(leader, fixed, rankless, overdue=True)


def end_with_the_spare(self, link, *args, drop=Leader.drop):
    is_a_spare = link in self.unseated.joins and self.assembled
    drop(self, self.seats[1] if is_a_spare else link, *args)


def ignoring_deadlines(up_to, perform=Block._perform_one):
    def perform_the_others(block, effect):
        if not (isinstance(effect, MoveAssemblyDeadline) and effect.deadline <= up_to):
            perform(block, effect)

    return perform_the_others


def tell_the_workers_only(self, *args, send_last=Link.send_last):
    if self.rank is not None or not self._on_leader:
        send_last(self, *args)


def take_any_end_for_good(self, verdict, hear=SeatingWorker._hear_verdict_as_spare):
    hear(self, replace(verdict, kind="finished"))


async def tell_nobody(*_, **__):
    pass


def room_for_one(self, join, seated):
    """It lets the first assembly through, or else chaos itself would fail the run."""
    return not self.joins or trio.current_time() < 0.5


def always_try_to_lead(self, dial=Dialler._dial):
    self._may_lead = self._settings.me.automatic
    return dial(self)


def wait_for_spares_too(self, member, link, is_ready=Silence.peer_is_ready):
    return is_ready(self, member, link) and (link.hung_up or link.queue.hushes.peer_knows(link))


# What to replace with what, a seed that is known to show it, and how the broken promise begins.
BUGS = [
    (SeatingLeader, "_let_go", overlook_a_departure, 619, "no process has two places"),
    (Link, "send", tell_everybody_rank_1, 4, "a process has the rank it was given"),
    (SeatingLeader, "_keep_as_spare", seat_a_spare_too, 4, "no rank is seated twice"),
    (SeatingLeader, "_place", take_a_fixed_rank_for_any, 99, "a fixed rank wins its seat"),
    (SeatingLeader, "_place", take_a_late_rank_for_a_duplicate, 54, "nobody is refused"),
    (plan, "_rank_in", lambda *_: None, 54, "a survivor keeps its rank"),
    (unseated, "plan_seats", ignore_wishes, 49, "a wish is granted"),
    (unseated, "plan_seats", hold_no_seats, 4, "a seat waits for its holder"),
    (plan, "seats_freed_by", lambda _: [], 104, "a free seat is filled at once"),
    (Notices, "give_notice", lambda *_: None, 9, "a verdict lists those who gave notice"),
    (Dialler, "_dial", always_try_to_lead, 74, "a process that has been a worker or a spare"),
    (Process, "is_own", always, 4, "only the leader's host binds"),
    (Leader, "drop", end_with_the_spare, 59, "a spare ends nothing"),
    (Silence, "peer_is_ready", wait_for_spares_too, 409, "a spare delays nothing"),
    (Block, "_perform_one", ignoring_deadlines(math.inf), 4, "a spare has no deadline"),
    (Block, "_perform_one", ignoring_deadlines(1e9), 49, "without a leader"),
    (Link, "send_last", tell_the_workers_only, 4, "a spare hears that it was not needed"),
    (call_off, "tell_the_workers", tell_nobody, 4254, "a spare raises the failure"),
    (SeatingWorker, "_hear_verdict_as_spare", take_any_end_for_good, 4, "no failure passes"),
    (UnseatedPeers, "has_room_for", room_for_one, 4, "once faults stop"),
]


@pytest.mark.parametrize(
    ("owner", "name", "bug", "start", "promise"), BUGS, ids=[bug[-1] for bug in BUGS]
)
def test_each_invariant_can_fail(monkeypatch, owner, name, bug, start, promise):
    monkeypatch.setattr(owner, name, bug)
    for seed in SEEDS[SEEDS.index(start) :][:400]:
        try:
            run_seed(seed, SeatingStory)
        except Violation as violation:
            if violation.invariant.startswith(promise):
                return
    pytest.fail("no seed showed the bug")
