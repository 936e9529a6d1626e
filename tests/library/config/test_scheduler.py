"""What `trio_replica.launching` tells a launcher of its surroundings."""

import pytest

from trio_replica.launching import Address, Scheduler, choose_secret, find_scheduler

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node0"}


def test_our_own_variables_are_no_scheduler():
    assert find_scheduler({"TRIO_REPLICA_RANK": "1"}) is None


def test_a_scheduler_is_described():
    assert find_scheduler(TORCHRUN | {"TRIO_REPLICA_RANK": "3"}) == Scheduler(
        label="torchrun", rank=1, nnodes=4, addr="node0:29600", spans_hosts=True
    )


def test_a_malformed_variable_spoils_only_what_needs_it():
    scheduler = find_scheduler(TORCHRUN | {"RANK": "one"})
    assert (scheduler.rank, scheduler.nnodes) == (None, 4)
    assert scheduler.malformed == {"rank": "RANK='one': expected a whole number"}


@pytest.mark.parametrize(("inner", "label"), [({}, "Flux"), (TORCHRUN, "torchrun")])
def test_a_scheduler_that_is_not_read_comes_with_advice(inner, label):
    scheduler = find_scheduler({"FLUX_TASK_RANK": "1"} | inner)
    assert scheduler.label == label
    assert "TRIO_REPLICA_RANK=$FLUX_TASK_RANK" in scheduler.advice


def test_an_address_is_read_and_written_as_the_block_does():
    assert Address.parse("[::1]") == ("::1", 29600)
    assert str(Address.parse(" Node0 ", default_port=7)) == "node0:7"


def test_a_file_wins_over_the_secrets_variable(monkeypatch, tmp_path):
    monkeypatch.delenv("TRIO_REPLICA_NO_SECRET", raising=False)
    monkeypatch.setenv("TRIO_REPLICA_SECRET", "one\n")
    (tmp_path / "secret").write_text("two\n")
    assert (choose_secret(), choose_secret(tmp_path / "secret")) == (b"one", b"two")
