import dataclasses
import logging
import math
import pickle
import re
from types import SimpleNamespace

import pytest

from trio_replica import Rendezvous
from trio_replica._config.rendezvous import resolve
from trio_replica._net.seam import simulated_network

SINGLE = Rendezvous("", 0, 1)
OWN = {"TRIO_REPLICA_ADDR": "own:1", "TRIO_REPLICA_RANK": "1", "TRIO_REPLICA_NNODES": "5"}
TORCHRUN = {"MASTER_ADDR": "torch", "RANK": "2", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "job"}


def test_fields_hold_their_normal_form():
    worker = Rendezvous(" TCP://[::1] ", " 1 ", 2)
    assert dataclasses.astuple(worker) == ("[::1]:29600", 1, 2, 300)
    assert (worker.host, worker.port, worker.multi, worker.is_leader) == ("::1", 29600, True, False)
    leader = Rendezvous(":0", 0, 65536)
    assert (leader.host, leader.port, leader.multi, leader.is_leader) == ("", 0, True, True)


def test_it_is_a_frozen_value():
    rendezvous = Rendezvous("node0", 1, 2)
    assert {pickle.loads(pickle.dumps(rendezvous))} == {Rendezvous("node0:29600", 1, 2, 300)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rendezvous.rank = 0


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(None, 300), (0, 300), (-1, 300), (-math.inf, 300), (0.5, 0.5), (math.inf, math.inf)],
)
def test_timeout(given, seconds):
    assert Rendezvous("node0", 0, 2, given).timeout == seconds
    assert Rendezvous.from_env(TORCHRUN, timeout=given).timeout == seconds


@pytest.mark.parametrize(("addr", "nnodes"), [("node0", 1), ("node0", 0), ("", -1), (" ", 1)])
def test_a_single_node_is_rank_0_of_1(addr, nnodes, caplog):
    single = Rendezvous(addr, 0, nnodes)
    assert (single.rank, single.nnodes, single.multi, single.is_leader) == (0, 1, False, True)
    assert not caplog.records


def test_an_empty_address_overrules_nnodes_with_one_warning(caplog):
    assert Rendezvous.from_env({}, addr="", rank=0, nnodes=4) == SINGLE
    [record] = caplog.records
    assert (record.name, record.levelname, record.nnodes) == ("trio_replica", "WARNING", 4)


def test_a_log_record_factory_may_set_the_names_of_our_facts(caplog, record_factory):
    caplog.set_level(logging.INFO, "trio_replica")
    record_factory(rank="theirs", nnodes="theirs", sources="theirs")
    assert Rendezvous("", 0, 4) == SINGLE
    assert Rendezvous.from_env(TORCHRUN) == Rendezvous("torch", 2, 4)
    assert caplog.messages == [
        "addr is empty, so this rank runs as a single node although nnodes is 4",
        "rank 2 of 4 (nnodes, rank, addr from torchrun)",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("node0", 4, 4), "rank 4 is out of range for nnodes=4"),
        (("node0", -1, 4), "rank -1 is out of range"),
        (("node0", 1, 1), "nnodes counts the leader"),
        (("node0", 0, 65537), "at most 65536"),
        (("node0", 1.5, 4), "rank must be a whole number, not 1.5"),
        (("node0", True, 4), "rank must be a whole number, not True"),
        (("node0", 0, "four"), "nnodes must be a whole number, not 'four'"),
        (("node0", 0, 4, math.nan), "timeout must be a number"),
        (("node0", 0, 4, "5m"), "timeout must be a number"),
        (("", 1, 4), "addr is empty"),
        ((None, 0, 4), "give a string"),
        (("node0:0", 1, 4), "rank 1 cannot dial node0:0"),
        (("::1:29600", 1, 4), "brackets"),
    ],
)
def test_bad_settings_name_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        Rendezvous(*arguments)


@pytest.mark.parametrize("arguments", [{}, {"addr": ""}, {"nnodes": 1}, {"nnodes": 0, "rank": 0}])
def test_no_scheduler_means_a_single_node(arguments):
    assert resolve({}, **arguments) == (SINGLE, "")


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"rank": 1, "nnodes": 2}, "pass addr, or set TRIO_REPLICA_ADDR"),
        ({"rank": 0, "nnodes": 2}, "pass addr, or set TRIO_REPLICA_ADDR"),
        ({"addr": "node0", "nnodes": 2}, "pass rank, or set TRIO_REPLICA_RANK"),
        ({"addr": "node0", "rank": 0}, "pass nnodes, or set TRIO_REPLICA_NNODES"),
        ({"addr": "node0"}, "pass rank and nnodes"),
        ({"rank": 0}, "pass addr and nnodes"),
    ],
)
def test_half_the_settings_never_start_a_lone_rank(arguments, cure):
    with pytest.raises(ValueError, match=cure):
        Rendezvous.from_env({}, **arguments)


def test_half_the_settings_are_named_with_what_was_found():
    with pytest.raises(ValueError) as caught:
        Rendezvous.from_env({"TRIO_REPLICA_RANK": "1"})
    problem = "no addr or nnodes was given or found to go with rank=1"
    advice = "pass addr and nnodes, or set TRIO_REPLICA_ADDR and TRIO_REPLICA_NNODES"
    found = "(found TRIO_REPLICA_RANK='1')"
    assert str(caught.value) == f"{problem}; {advice} {found}"


def test_arguments_then_our_variables_then_the_scheduler_field_by_field():
    environ = TORCHRUN | {"TRIO_REPLICA_NNODES": " 8 ", "TRIO_REPLICA_RANK": "7"}
    assert resolve(environ) == (Rendezvous("torch", 7, 8), "job")
    assert resolve(environ, rank=0, name="") == (Rendezvous("torch", 0, 8), "")
    environ = TORCHRUN | OWN | {"TRIO_REPLICA_NAME": "ours"}
    assert resolve(environ) == (Rendezvous("own:1", 1, 5), "ours")
    assert resolve(environ, addr="arg", nnodes=2, name="x") == (Rendezvous("arg", 1, 2), "x")


def test_asking_for_one_node_sets_the_schedulers_rank_aside():
    assert resolve(TORCHRUN | OWN, nnodes=1) == (SINGLE, "job")
    assert Rendezvous.from_env(TORCHRUN | {"TRIO_REPLICA_NNODES": "1"}) == SINGLE


def test_an_empty_address_does_not_make_a_schedulers_worker_a_leader():
    with pytest.raises(ValueError, match=r"addr is empty.*RANK='2'"):
        Rendezvous.from_env(TORCHRUN, addr="")


def test_the_default_environment_is_the_nodes_in_a_simulation(monkeypatch):
    for variable, value in OWN.items():
        monkeypatch.setenv(variable, value)
    token = simulated_network.set(SimpleNamespace(environ=TORCHRUN))
    try:
        assert Rendezvous.from_env() == Rendezvous("torch", 2, 4)
    finally:
        simulated_network.reset(token)
    assert Rendezvous.from_env() == Rendezvous("own:1", 1, 5)
    assert Rendezvous.from_env({}) == SINGLE
