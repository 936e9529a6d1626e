import pytest

from tests.programs.search.__main__ import QUICK, main
from tests.programs.search.clockless.bounds import Bounds
from tests.programs.search.explore import Counterexample, explore
from tests.programs.search.seating import bounds as seating
from tests.programs.search.timed.bounds import FAILING, TimedBounds
from trio_replica._core.leader import Leader
from trio_replica._core.member import Member, Phase
from trio_replica._seats.leader import SeatingLeader
from trio_replica._seats.unseated import UnseatedPeers
from trio_replica._seats.worker import MOVES, SeatingWorker, Unseated
from trio_replica._services.channels import Mailbox
from trio_replica._services.collectives import Collectives
from trio_replica._services.pacing import Pacer
from trio_replica._wire import messages as wire

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("bounds", QUICK, ids=lambda bounds: bounds.name)
def test_no_ordering_breaks_a_promise(bounds):
    assert explore(bounds).depth > 10


@pytest.mark.xfail(strict=True, raises=Counterexample, reason="see docs/protocol/verification.md")
@pytest.mark.parametrize("bounds", FAILING, ids=lambda bounds: bounds.name)
def test_slowness_at_the_worst_moment_changes_no_verdict(bounds):
    assert explore(bounds).depth > 10


def test_every_ordering_is_visited():
    # A worker has not dialled, has dialled, has been seated, or has read that: 4 * 4 states.
    # In the 2 * 2 with both seated, either came first. Then the leader assembles, and each has
    # read none, one or both of its two messages, again for both orders of seating.
    size = explore(Bounds("calm", returns=False))
    assert size.states == 4 * 4 + 2 * 2 + 2 * 3 * 3
    assert size.depth == 2 * 4 + 1


def test_the_command_prints_a_shortest_counterexample(monkeypatch):
    monkeypatch.setattr(Leader, "full", property(lambda leader: bool(leader.seats)))
    with pytest.raises(SystemExit) as failure:
        main(["--quick"])
    heading, problem, *steps = failure.value.code.splitlines()
    assert heading == "FAILED search 'assembly'"
    assert problem == "broken: nobody enters until everybody is seated"
    assert [step.split()[3].strip(",") for step in steps] == ["dials", "reads", "assembles"]


def test_a_rank_that_waits_for_ever_is_found(monkeypatch):
    monkeypatch.setattr(Collectives, "hear_call", lambda *_: None)
    with pytest.raises(Counterexample, match="stuck: every rank has called"):
        explore(Bounds("deaf", assembled=True, calls=1, call_kinds=("barrier",), returns=False))


def _note_waits(monkeypatch, owner, name, waits, seen):
    real = getattr(owner, name)
    call = real.fget if isinstance(real, property) else real

    def watched(*args):
        if (result := call(*args)) is waits:
            seen.add(owner)
        return result

    monkeypatch.setattr(owner, name, property(watched) if call is not real else watched)


def test_the_tiny_limits_make_every_kind_of_wait_occur(monkeypatch):
    seen = set()
    _note_waits(monkeypatch, Mailbox, "has_room", False, seen)
    _note_waits(monkeypatch, Pacer, "has_room", False, seen)
    _note_waits(monkeypatch, Leader, "is_delivering", True, seen)
    for bounds in QUICK:
        if bounds.name in ("credit", "messages and finish"):
            explore(bounds)
    assert seen == {Mailbox, Pacer, Leader}


def test_the_seating_searches_take_every_move_of_a_worker_without_a_seat(monkeypatch):
    seen, move = set(), Member.move
    monkeypatch.setattr(Member, "move", lambda it, m: seen.add((it.phase, m)) or move(it, m))
    for bounds in seating.QUICK:
        explore(bounds)
    phases = Unseated.STANDING_BY, Unseated.SPARE
    crossings = {(Phase.GIVING_UP, wire.Seat), (Phase.GIVING_UP, wire.Spare)}
    assert (
        {(phase, move) for phase in phases for move in MOVES[phase]} | crossings
    ) - seen == set()


def test_a_spare_that_dials_for_ever_is_found(monkeypatch):
    monkeypatch.setattr(UnseatedPeers, "has_room_for", lambda bench, join, seated: seated < 2)
    with pytest.raises(Counterexample, match=r"stuck: pid \d is still dialling"):
        explore(seating.SeatingBounds("no room", nnodes=2, nodes=seating.THREE))


def test_a_rank_that_dials_for_ever_is_found(monkeypatch):
    monkeypatch.setattr(SeatingLeader, "_place", lambda it, link, _, now: it._retry(link, "", now))
    with pytest.raises(Counterexample, match="stuck: every rank is there"):
        explore(Bounds("endless retries", returns=False))


def test_a_timer_that_keeps_the_clock_from_moving_is_found(monkeypatch):
    monkeypatch.setattr(SeatingWorker, "tick", lambda worker, now: None)
    with pytest.raises(Counterexample, match="stuck: the clock stands still"):
        explore(TimedBounds("spinning", 5, start_times=(3, 0)))


def test_a_counterexample_with_a_clock_says_when(monkeypatch):
    monkeypatch.setattr("trio_replica._core.link.GOODBYE_SECONDS", 5)
    with pytest.raises(Counterexample, match="a stuck peer costs the goodbye") as failure:
        explore(TimedBounds("slow goodbye", 20, (1, 2.5), faults=1, power_cuts=True, acts=1))
    assert "1.125  rank 1 looks at the deadline of connection 1" in str(failure.value)
