import pytest

from tests.programs.search.__main__ import main
from tests.programs.search.bounds import QUICK, Bounds
from tests.programs.search.explore import Counterexample, explore
from trio_replica._protocol.leader import LeaderState


@pytest.mark.parametrize("bounds", QUICK, ids=lambda bounds: bounds.name)
def test_no_ordering_breaks_a_promise(bounds):
    assert explore(bounds).states > 1000


def test_every_ordering_is_visited():
    # A worker has not dialled, has dialled, has been seated, or has read that: 4 * 4 states.
    # In the 2 * 2 with both seated, either came first. Then the leader assembles, and each has
    # read none, one or both of its two messages, again for both orders of seating.
    size = explore(Bounds("calm", returns=False))
    assert size.states == 4 * 4 + 2 * 2 + 2 * 3 * 3
    assert size.depth == 2 * 4 + 1


def test_the_command_prints_a_shortest_counterexample(monkeypatch):
    monkeypatch.setattr(LeaderState, "full", property(lambda state: len(state.seats) > 1))
    with pytest.raises(SystemExit) as failure:
        main(["--quick"])
    heading, problem, *steps = failure.value.code.splitlines()
    assert heading == "FAILED search 'assembly'"
    assert problem == "broken: nobody enters until everybody is seated"
    assert [step.split()[3].strip(",") for step in steps] == ["dials", "reads", "assembles"]


def test_a_rank_that_waits_for_ever_is_found(monkeypatch):
    monkeypatch.setattr(LeaderState, "_call", lambda state, rank, call: [])
    with pytest.raises(Counterexample, match="stuck: every rank has called"):
        explore(Bounds("deaf", assembled=True, calls=1, call_kinds=("barrier",), returns=False))


def test_a_rank_that_dials_for_ever_is_found(monkeypatch):
    monkeypatch.setattr(
        LeaderState, "join", lambda state, peer, join, peer_closed: state._retry((peer,))
    )
    with pytest.raises(Counterexample, match="stuck: every rank is there"):
        explore(Bounds("endless retries", returns=False))
