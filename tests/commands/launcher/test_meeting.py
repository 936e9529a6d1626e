"""Lines that were written for torchrun, under schedulers and without."""

import logging
import os
import socket

import pytest

from tests.commands.launcher.test_options import PET, SLURM
from trio_replica import Rendezvous

C10D = "--rdzv-backend c10d --rdzv-endpoint a:7000"
TASK_0 = SLURM | {"SLURM_PROCID": "0"}
THREE_TASKS = SLURM | {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NUM_NODES": "3"}
CROWDED = TASK_0 | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "1"}
INDEXED = {"JOB_COMPLETION_INDEX": "1"}
SKYPILOT = {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_IPS": "192.0.2.1"}
BY_HAND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "pod0"}
POD = BY_HAND | {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}
LOCAL_MPI = {
    "OMPI_COMM_WORLD_RANK": "0",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
OUR_CHILD = BY_HAND | {
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "TRIO_REPLICA_ADDR": "pod0:40000",
    "TRIO_REPLICA_RANK": "1",
    "TRIO_REPLICA_NNODES": "2",
    "TRIO_REPLICA_NAME": "run-5e1f",
}
FOREIGN = "203.0.113.5"  # Reserved for examples, so no host has it.


@pytest.fixture
def job(invoke, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "trio_replica")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def job(line, env=None):
        result = invoke(f"{line} train.py", env)
        assert not isinstance(result, str), result
        return result

    return job


@pytest.mark.parametrize(
    ("line", "env", "rank", "preferred"),
    [
        (f"{C10D} --nnodes 2", {}, "auto", None),
        (f"{C10D} --nnodes 2 --node-rank 1", {}, "auto", 1),
        (f"{C10D} --nnodes 2 --node-rank 0", SLURM, "auto", 0),
        (f"{C10D} --nnodes 2 --node-rank 5", {}, "auto", 5),
        (f"{C10D} --nnodes 2", {"TRIO_REPLICA_RANK": "1"}, "auto", 1),
        (f"{C10D} --nnodes 2 --rank auto", SLURM, "auto", None),
        (C10D, SLURM, "auto", 1),
        ("", PET | {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "a:7000"}, "auto", 1),
        (f"{C10D} --nnodes 2 --rdzv-conf is_host=1", {}, "auto", 0),
        (f"{C10D} --rdzv-conf is_host=False", TASK_0, "auto", None),
        (f"{C10D} --rdzv-conf is_host=true", SLURM, "auto", 1),
        ("--addr a:7100 --nnodes 2 --rank auto", {}, "auto", None),
        ("--addr a:7100 --nnodes 2", SLURM | {"TRIO_REPLICA_RANK": "auto"}, "auto", None),
        ("--rdzv-endpoint a:7000 --nnodes 2", {}, "auto", 0),
        ("--rdzv-endpoint a:7000 --nnodes 2", SLURM, 1, None),
        ("--rdzv-endpoint a:7000 --nnodes 2 --node-rank 1", THREE_TASKS, 1, None),
        # More nodes than --nnodes
        ("--addr a:7100 --nnodes 2", THREE_TASKS, "auto", 1),
        ("--addr a:7100 --nnodes 2", THREE_TASKS | {"SLURM_PROCID": "2"}, "auto", 2),
        ("--addr a:7100 --nnodes 2", {"JOB_COMPLETION_INDEX": "2"}, "auto", 2),
        ("--addr a:7100 --nnodes 2", INDEXED, 1, None),
    ],
)
def test_which_rank_a_node_asks_for(job, line, env, rank, preferred):
    found = job(line, env)
    assert (found.meeting.rendezvous.addr, found.meeting.rendezvous.nnodes) == ("a:7100", 2)
    assert (found.meeting.rendezvous.rank, found.meeting.preferred_rank) == (rank, preferred)


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("", {}),
        ("--rank auto", {}),
        ("--node-rank 0", {}),
        ("--node-rank 1", {}),
        ("--rdzv-conf is_host=true", {}),
        ("--rdzv-conf is_host=false", TASK_0),
        ("", SLURM),
        ("", {"PET_NODE_RANK": "1"}),
        ("", {"TRIO_REPLICA_RANK": "1"}),
    ],
)
def test_c10ds_port_is_29400_on_every_node(job, line, env):
    found = job(f"--rdzv-backend c10d --rdzv-endpoint a --nnodes 2 {line}", env)
    assert (found.meeting.rendezvous.addr, found.meeting.master_port) == ("a:29500", 29400)


@pytest.mark.parametrize(
    ("line", "addr", "master_port"),
    [
        ("--rdzv-endpoint [fd00::1]", "[fd00::1]:29500", 29400),
        ("--master-addr a --node-rank 1", "a:29500", 29400),
        ("--rdzv-endpoint a --master-port 7000", "a:7100", 7000),
        ("--rdzv-endpoint localhost:0", "localhost:29600", None),
        ("--rdzv-endpoint localhost:0 --node-rank 1", "localhost:29600", None),
        ("", "127.0.0.1:29600", None),
    ],
)
def test_c10ds_port_is_for_an_endpoint_that_names_none(job, line, addr, master_port):
    found = job(f"--rdzv-backend c10d --nnodes 2 {line}")
    assert (found.meeting.rendezvous.addr, found.meeting.master_port) == (addr, master_port)


@pytest.mark.parametrize(
    ("line", "env"), [("--nnodes 1", {}), ("", {}), ("", TASK_0 | {"SLURM_STEP_NUM_TASKS": "1"})]
)
def test_jobs_of_one_node_do_not_compete_for_c10ds_port(job, line, env):
    assert (
        job(f"--rdzv-backend c10d --rdzv-endpoint localhost {line}", env).meeting.master_port
        is None
    )


def test_a_schedulers_name_is_left_to_the_library(job):
    assert job("", SLURM).replica_options(1)["name"] is None
    assert job("--rdzv-id j", SLURM).replica_options(1)["name"] == "j"


@pytest.mark.parametrize("port", [7000, 65435, 65436, 65535])
def test_launchers_meet_where_the_library_would_beside_that_store(job, port):
    theirs = Rendezvous.from_env(BY_HAND | {"MASTER_PORT": str(port)})
    ours = job(f"--master-addr pod0 --master-port {port} --nnodes 2 --rank 1").meeting.rendezvous
    assert ours == theirs


@pytest.mark.parametrize(
    ("line", "env", "reason"),
    [
        ("--nproc_per_node 2", CROWDED, "Slurm started 8 tasks on 1 node."),
        ("--nproc_per_node 2", INDEXED, "no size from Kubernetes Indexed Job"),
        (f"--master-addr {socket.gethostname()}", INDEXED, "since"),
        ("--master-addr localhost", INDEXED, "as localhost"),
        ("--master-addr localhost", SKYPILOT, "as localhost"),
        ("--master-addr 127.0.0.1", SLURM, "as 127.0.0.1"),
        ("--master-addr localhost", POD, "as localhost"),
        ("--master-addr localhost", OUR_CHILD, "as localhost"),
        ("--rdzv_endpoint=localhost:0", BY_HAND, "port 0"),
        ("--rdzv_endpoint=localhost:0", PET, "port 0"),
        ("--rdzv_backend=c10d --rdzv_endpoint=localhost:0", POD | PET, "port 0"),
        ("--rdzv_backend=c10d --rdzv_endpoint=localhost:0", OUR_CHILD, "port 0"),
    ],
)
def test_nodes_that_could_not_meet_run_alone_and_say_why(job, caplog, line, env, reason):
    found = job(line, env)
    assert (found.meeting.rendezvous.rank, found.meeting.rendezvous.nnodes, found.meeting.bind) == (
        0,
        1,
        None,
    )
    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "running as one node" in record.message and "--nnodes" in record.message
    assert reason in record.message


@pytest.mark.parametrize(
    ("line", "env", "source"),
    [
        ("--nproc_per_node 2", SLURM, "Slurm"),
        ("--nproc_per_node 2", SKYPILOT, "SkyPilot"),
        ("--nproc_per_node 2", OUR_CHILD, "the launcher that started this one"),
        ("--master-addr localhost", LOCAL_MPI, "Open MPI"),
        ("--rdzv-endpoint localhost:0", LOCAL_MPI, "Open MPI"),
        ("--master-addr localhost", BY_HAND, "torchrun"),
        ("--master-addr localhost --bind 0.0.0.0", TASK_0, "Slurm"),
    ],
)
def test_otherwise_the_schedulers_size_is_taken_and_named(job, caplog, line, env, source):
    assert job(line, env).meeting.rendezvous.nnodes == 2
    assert f"the job has 2 nodes, as {source} says" in caplog.text
    assert "add --standalone" in caplog.text
    caplog.clear()
    for choice in "--standalone", "--nnodes 1":
        assert job(f"{line} {choice}", env).meeting.rendezvous.nnodes == 1
    assert "--standalone" not in caplog.text


@pytest.mark.parametrize("line", ["--standalone", "--nnodes 1", "--local --nnodes 2"])
def test_a_job_within_a_child_leaves_the_outer_jobs_port_alone(job, line):
    child = OUR_CHILD | {"MASTER_PORT": "7000", "TORCHELASTIC_RUN_ID": "none"}
    assert job(line, child).meeting.master_port is None
    assert job(f"{line} --master-port 7000", child).meeting.master_port == 7000
    assert job(line, {"MASTER_PORT": "7000"}).meeting.master_port == 7000


@pytest.mark.parametrize(("typed", "nnodes"), [(True, 1), (False, 2)])
def test_under_srun_pty_only_a_typed_line_runs_alone(job, monkeypatch, typed, nnodes):
    monkeypatch.setattr(os, "getpgrp", lambda: os.getsid(0) + typed)
    assert job("", TASK_0 | {"SLURM_PTY_PORT": "40000"}).meeting.rendezvous.nnodes == nnodes


@pytest.mark.parametrize(
    ("line", "env", "advice"),
    [
        ("--nnodes 2:4", {}, "--nnodes 2: under --rdzv-backend c10d or --rank auto, further nodes"),
        ("--serve", INDEXED, "no addr or nnodes"),
        ("--serve --rdzv-backend c10d", {}, "no addr or nnodes"),
        ("--rdzv-backend c10d", {"TRIO_REPLICA_RANK": "1"}, "no addr or nnodes"),
        ("", {"TRIO_REPLICA_RANK": "1", "TRIO_REPLICA_NNODES": "1"}, "out of range"),
        ("--nnodes 2", INDEXED, "no addr"),
        ("--node-rank 1", {}, "no addr or nnodes"),
        ("--serve", CROWDED, "--ntasks-per-node=1"),
        (f"{C10D} --nnodes 2", CROWDED, "--ntasks-per-node=1"),
        ("", SKYPILOT | {"SKYPILOT_NUM_NODES": "two"}, "SKYPILOT_NUM_NODES='two'"),
        (
            f"{C10D} --nnodes 2",
            {"TRIO_REPLICA_RANK": "x"},
            "TRIO_REPLICA_RANK: give a whole number",
        ),
        ("--rdzv-endpoint a:b", {}, "--rdzv-endpoint: bad address"),
    ],
)
def test_what_is_still_refused(invoke, line, env, advice):
    assert advice in invoke(f"{line} train.py", env)


def test_node_rank_0_with_no_size_anywhere_is_one_node(job):
    assert (
        job(f"{C10D} --node-rank 0", {"JOB_COMPLETION_INDEX": "0"}).meeting.rendezvous.nnodes == 1
    )


def test_tasks_may_share_a_node_if_nnodes_counts_them(job):
    assert job(f"{C10D} --nnodes 8", CROWDED).meeting.rendezvous.nnodes == 8


def test_a_flag_overrides_a_malformed_variable(job):
    assert job("--nnodes 2", PET | {"PET_NNODES": "1:4"}).meeting.rendezvous.nnodes == 2


@pytest.mark.parametrize(
    ("line", "env", "bind"),
    [
        ("--master-addr localhost --rank 0", {}, ":29600"),
        ("--master-addr 127.0.1.1 --master-port 7000 --rank 0", {}, ":7100"),
        ("--rank 0", {}, ":29600"),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:7000", {}, ":7100"),
        (f"--master-addr {FOREIGN} --rank 0", {}, ":29600"),
        ("--master-addr localhost --rank 0 --bind localhost", {}, "localhost"),
        ("--master-addr localhost --rank 1", {}, None),
        ("--master-addr localhost", LOCAL_MPI, None),
        ("", LOCAL_MPI, None),
        ("--addr localhost --rank 0", {}, None),
        ("--rank 0", {"TRIO_REPLICA_ADDR": "localhost"}, None),
        (f"--addr {FOREIGN} --rank 0", {}, None),
    ],
)
def test_the_leader_listens_more_widely_only_with_a_warning(job, caplog, line, env, bind):
    assert job(f"--nnodes 2 {line}", env).meeting.bind == bind
    assert ("listens on all interfaces" in caplog.text) == (bind or "").startswith(":")


@pytest.mark.parametrize(
    ("line", "env", "warns"),
    [
        ("--addr localhost", SLURM, True),
        ("--addr localhost", TASK_0, True),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost", SLURM, True),
        ("", LOCAL_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}, True),
        ("--nnodes 2 --master-addr localhost", TASK_0, False),
        ("--addr localhost", LOCAL_MPI, False),
        ("--addr localhost --nnodes 2 --rank 1", {}, False),
    ],
)
def test_loopback_in_a_job_on_several_hosts_is_named(job, caplog, line, env, warns):
    assert job(line, env).meeting.rendezvous.nnodes == 2
    assert ("means that host itself" in caplog.text) == warns


@pytest.mark.parametrize(
    ("line", "env", "timeout"),
    [
        ("--rdzv-conf timeout=900", {}, 900),
        ("--rdzv-conf 'join_timeout=700, timeout = 900'", {}, 900),
        (f"{C10D} --rdzv-conf join_timeout=700,timeout=900", SLURM, 700),
        (f"{C10D} --rdzv-conf timeout=900", SLURM, 900),
        ("--rdzv-conf timeout=900 --timeout 300", {}, 300),
        ("", {"PET_RDZV_CONF": "timeout=900"}, 900),
    ],
)
def test_rdzv_conf_sets_the_time_for_assembly(job, caplog, line, env, timeout):
    assert job(line, env).meeting.rendezvous.timeout == timeout
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize(
    ("pair", "advice"),
    [
        ("read_timeout=60", "--timeout"),
        ("keep_alive_interval=5", "--silence-timeout"),
        ("last_call_timeout=1", "--nnodes"),
        ("rank=0", "--node-rank"),
        ("use_libuv=False", "USE_LIBUV"),
    ],
)
def test_a_good_pair_that_has_no_effect_is_named_with_what_to_use(job, caplog, pair, advice):
    assert job(f"--rdzv-conf '{pair}'").meeting.rendezvous.timeout == 300
    [record] = caplog.records
    assert record.message.startswith(f"ignoring {pair!a} in --rdzv-conf: ")
    assert advice in record.message


def test_is_host_needs_c10d(job, caplog):
    job("--rdzv-conf is_host=1")
    assert "ignoring is_host in --rdzv-conf: it needs --rdzv-backend c10d" in caplog.text


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.parametrize(
    ("pair", "advice"),
    [
        ("timeout=soon", "seconds above 0"),
        ("join_timeout=0", "seconds above 0"),
        ("timeout", "seconds above 0"),
        ("read_timeout=1m", "seconds above 0"),
        ("keep_alive_max_attempt=", "whole number"),
        ("is_host=maybe", "true or false"),
        ("store_type=file", "--rdzv-endpoint"),
        ("join_timout=900", "join_timeout"),
        ("\x1b[2J=1", "the keys"),
    ],
)
def test_a_bad_pair_in_rdzv_conf_is_a_usage_error(invoke, backend, pair, advice):
    error = invoke(f"--rdzv-backend {backend} --rdzv-conf 'timeout=5,{pair}' train.py")
    assert isinstance(error, str), "the job ran"
    assert ascii(pair) in error and advice in error
