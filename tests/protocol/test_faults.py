import logging

import pytest

from tests.programs.faults.__main__ import main, run_seed, tally
from trio_replica._protocol.leader import LeaderState


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, logger="trio_replica")


def test_a_hundred_seeds_keep_every_invariant_and_reach_every_ending():
    histories = [run_seed(seed).history for seed in range(100)]
    reached = {name for history in histories for name in tally(history)}
    endings = ["finished", "shutdown", "disconnected", "silent", "raised", "cancelled", "left"]
    errors = ["AssemblyTimeout", "LeaderUnreachable", "JoinRefused", "CollectiveMismatch"]
    assert reached >= {*(f"ended {kind}" for kind in endings), *errors}
    sizes = {history.nnodes for history in histories}
    assert min(sizes) == 2 and max(sizes) > 8


def test_a_seed_replays_exactly():
    assert run_seed(5).sim.trace == run_seed(5).sim.trace


def test_the_command_fails_with_the_seed_of_a_violation(monkeypatch, capsys):
    monkeypatch.setattr(LeaderState, "full", property(lambda state: len(state.seats) > 1))
    with pytest.raises(SystemExit, match=r"FAILED seed (\d+)\. Replay .* --start \1 "):
        main(["--seeds", "20"])
    assert "The trace ends" in capsys.readouterr().err
