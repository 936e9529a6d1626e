import logging
import re

import pytest

from trio_replica import Rendezvous
from trio_replica._config.rendezvous import resolve

TORCHRUN = {
    "RANK": "5",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "8",
    "MASTER_ADDR": "torch0",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "none",
}
KUBEFLOW = {
    "PET_NODE_RANK": "1",
    "PET_NNODES": "2:2",
    "PET_MASTER_ADDR": "job-master-0",
    "PET_MASTER_PORT": "23456",
}
LWS = {"LWS_WORKER_INDEX": "2", "LWS_GROUP_SIZE": "3", "LWS_LEADER_ADDRESS": "llm-0.llm.default"}
SLURM = {
    "SLURM_PROCID": "3",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "node[007-009],host2",
    "SLURM_JOB_NODELIST": "node[001-009],host2",
    "SLURM_NTASKS": "10",
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "2",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "6",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "6",
    "PMIX_NAMESPACE": "2070937601",
}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}
SKYPILOT = {
    "SKYPILOT_NODE_RANK": "1",
    "SKYPILOT_NUM_NODES": "2",
    "SKYPILOT_NODE_IPS": "10.0.0.9\n10.0.0.2\n",
    "SKYPILOT_TASK_ID": "sky-1",
}
AWS_BATCH = {
    "AWS_BATCH_JOB_NODE_INDEX": "1",
    "AWS_BATCH_JOB_NUM_NODES": "3",
    "AWS_BATCH_JOB_MAIN_NODE_INDEX": "0",
    "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "10.0.0.5",
    "AWS_BATCH_JOB_ID": "c0ffee#1",
}
SAGEMAKER = {
    "SM_CURRENT_HOST": "algo-2",
    "SM_HOSTS": '["algo-1", "algo-2", "algo-3"]',
    "TRAINING_JOB_NAME": "train",
}
INDEXED_JOB = {"JOB_COMPLETION_INDEX": "1"}


def found(environ, **arguments):
    rendezvous, name = resolve(environ, **arguments)
    return rendezvous.addr, rendezvous.rank, rendezvous.nnodes, name


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (TORCHRUN, ("torch0:29600", 5, 8, "")),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "job"}, ("torch0:29600", 5, 8, "job")),
        (TORCHRUN | {"MASTER_ADDR": "FD00::1"}, ("[fd00::1]:29600", 5, 8, "")),
        ({"RANK": " 1", "WORLD_SIZE": "2\n", "MASTER_ADDR": " A "}, ("a:29600", 1, 2, "")),
        (KUBEFLOW, ("job-master-0:23556", 1, 2, "")),
        (KUBEFLOW | {"RANK": "1", "WORLD_SIZE": "16"}, ("job-master-0:23556", 1, 2, "")),
        (LWS, ("llm-0.llm.default:29600", 2, 3, "llm-0.llm.default")),
        (INDEXED_JOB | {"TRIO_REPLICA_NNODES": "2", "MASTER_ADDR": "j"}, ("j:29600", 1, 2, "")),
        (SLURM | {"MASTER_PORT": "12000"}, ("node007:12100", 3, 4, "4711.2")),
        (OPEN_MPI, ("127.0.0.1:29600", 1, 6, "2070937601")),
        (MPICH, ("127.0.0.1:29600", 2, 4, "")),
        (MPICH | {"MPI_LOCALNRANKS": "1", "MASTER_ADDR": "n0"}, ("n0:29600", 2, 4, "")),
        (SKYPILOT, ("10.0.0.9:29600", 1, 2, "sky-1")),
        (AWS_BATCH, ("10.0.0.5:29600", 1, 3, "c0ffee")),
        (SAGEMAKER, ("algo-1:29600", 1, 3, "train")),
    ],
)
def test_each_system(environ, expected):
    assert found(environ) == expected


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (SLURM, TORCHRUN),
        (KUBEFLOW, TORCHRUN),
        (LWS, TORCHRUN),
        (OPEN_MPI, TORCHRUN),
        (SLURM, OPEN_MPI),
        (SLURM, MPICH),
        (SAGEMAKER, OPEN_MPI),
        (INDEXED_JOB, KUBEFLOW),
        # srun's own PMI server is not MPICH's launcher.
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, SLURM),
    ],
)
def test_only_the_innermost_scheduler_counts(outer, inner):
    assert found(outer | inner) == found(inner)


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "1"},
        SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"},
        {"RANK": "captain"},
        {"MASTER_ADDR": "torch0", "MASTER_PORT": "29500"},
        dict.fromkeys([*TORCHRUN, *SLURM, "TRIO_REPLICA_RANK", "TRIO_REPLICA_ADDR"], " "),
    ],
    ids=["batch script", "salloc's shell", "stray RANK", "stray MASTER_ADDR", "empty variables"],
)
def test_what_is_not_a_launch_is_a_single_node(environ):
    assert found(environ) == ("", 0, 1, "")


@pytest.mark.parametrize(
    ("environ", "missing"),
    [
        (INDEXED_JOB, "addr or nnodes"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, "addr"),
        ({"PMI_RANK": "1", "PMI_SIZE": "6"}, "addr"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3", "PBS_NODEFILE": "/absent"}, "addr"),
    ],
)
def test_what_a_scheduler_does_not_know_comes_from_the_user(environ, missing):
    with pytest.raises(ValueError, match=f"no {missing} was given or found"):
        found(environ)
    assert found(environ, addr="node0", nnodes=6)[:3] == ("node0:29600", 1, 6)


@pytest.mark.parametrize(
    ("master_port", "port"),
    [("29600", 29700), ("65435", 65535), ("65436", 65336), ("0", 29600), ("", 29600)],
)
def test_the_port_is_never_the_engines(master_port, port):
    assert Rendezvous.from_env(TORCHRUN | {"MASTER_PORT": master_port}).port == port


def test_slurm_steps_that_share_a_host_get_ports_and_names_of_their_own():
    steps = [
        SLURM | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}
        for job in range(4711, 4716)
        for step in range(5)
    ]
    ports = {Rendezvous.from_env(step).port for step in steps}
    assert len(ports) == len({resolve(step)[1] for step in steps}) == len(steps)
    assert all(20000 <= port < 29000 for port in ports)
    assert found(SLURM | {"SLURM_PROCID": "0"})[0] == found(SLURM)[0]


def test_ranks_with_an_srun_each_share_a_name():
    lone = SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    for rank in 0, 1:
        environ = lone | {"SLURM_STEP_ID": str(rank)}
        assert found(environ, addr="n0", rank=rank, nnodes=2) == ("n0:29600", rank, 2, "4711")


def test_aws_batchs_main_node_leads_whatever_its_index():
    def node(index):
        environ = AWS_BATCH | {"AWS_BATCH_JOB_MAIN_NODE_INDEX": "2"}
        environ["AWS_BATCH_JOB_NODE_INDEX"] = str(index)
        if index == 2:
            del environ["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"]
        return found(environ)[:2]

    assert node(2) == (":29600", 0)
    assert [node(0), node(1)] == [("10.0.0.5:29600", 2), ("10.0.0.5:29600", 1)]


@pytest.mark.parametrize(
    ("environ", "variable", "value"),
    [
        (TORCHRUN, "RANK", "1.0"),
        (TORCHRUN, "RANK", "8"),
        (TORCHRUN, "WORLD_SIZE", "1"),
        (TORCHRUN, "WORLD_SIZE", "1_0"),
        (TORCHRUN, "MASTER_ADDR", "torch0:29500"),
        (TORCHRUN, "MASTER_PORT", "99999"),
        (TORCHRUN, "TRIO_REPLICA_RANK", "$(POD_INDEX)"),
        (TORCHRUN, "TRIO_REPLICA_NNODES", "\x1b[2J"),
        (TORCHRUN, "TRIO_REPLICA_ADDR", "::1:29600"),
        (TORCHRUN, "TRIO_REPLICA_ADDR", "node0:0"),
        (KUBEFLOW, "PET_NNODES", "2:4"),
        (KUBEFLOW, "PET_NNODES", "2:"),
        (SLURM, "SLURM_STEP_NODELIST", "node[1-"),
        (SLURM, "SLURM_JOB_ID", "x"),
        (SAGEMAKER, "SM_HOSTS", "algo-1,algo-2"),
        (SAGEMAKER, "SM_HOSTS", "[]"),
        (SAGEMAKER, "SM_HOSTS", '["\udcff"]'),
        (SAGEMAKER, "SM_CURRENT_HOST", "algo-9"),
    ],
)
def test_a_bad_variable_is_named_with_its_value(environ, variable, value):
    with pytest.raises(ValueError, match=re.escape(f"{variable}={value!a}")):
        found(environ | {variable: value})


def test_an_argument_overrides_a_malformed_variable():
    environ = SLURM | {"SLURM_STEP_NODELIST": "[", "TRIO_REPLICA_RANK": "x"}
    assert found(environ, addr="node0", rank=1) == ("node0:29600", 1, 4, "4711.2")


def test_the_log_says_where_each_setting_came_from(caplog):
    caplog.set_level(logging.INFO, "trio_replica")
    resolve(SLURM | {"TRIO_REPLICA_ADDR": "node0"}, name="given")
    [record] = caplog.records
    assert record.message == "rank 3 of 4 (nnodes, rank from Slurm; addr from TRIO_REPLICA_*)"
    assert record.sources == {"nnodes": "Slurm", "rank": "Slurm", "addr": "TRIO_REPLICA_*"}
