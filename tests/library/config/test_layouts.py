"""Jobs whose first task is not on the first host, jobs of several steps, and mpirun within one."""

import pytest

from tests.library.config.test_environment import MPICH, OPEN_MPI, found

STEP = {
    "SLURM_JOB_ID": "10",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NODELIST": "gpu[1-3]",
    "MASTER_PORT": "7000",
}


def tasks(*hosts, **variables):
    """Each task's variables, where task N runs on the Nth of `hosts`."""
    return [
        STEP
        | variables
        | {"SLURM_PROCID": str(task), "SLURM_STEP_NUM_TASKS": str(len(hosts))}
        | {"SLURMD_NODENAME": host, "SLURM_LOCALID": str(hosts[:task].count(host))}
        for task, host in enumerate(hosts)
    ]


def meeting(environs, **arguments):
    addrs, ranks, _, names = zip(*(found(each, **arguments) for each in environs), strict=True)
    [addr], [_] = set(addrs), set(names)
    return addr, list(ranks)


@pytest.mark.parametrize("word", ["HET", "PACK"])
def test_a_heterogeneous_job_is_led_from_its_first_part(word):
    parts = {f"SLURM_JOB_NODELIST_{word}_GROUP_{n}": v for n, v in enumerate(["gpu3", "gpu[1-2]"])}
    assert meeting(tasks("gpu3", "gpu1", "gpu2", **parts)) == ("gpu3:7100", [0, 1, 2])


def test_a_part_that_the_step_leaves_out_does_not_lead():
    lists = ["cpu[1-2]", "gpu[2-3]", "gpu1"]
    parts = {f"SLURM_JOB_NODELIST_HET_GROUP_{n}": v for n, v in enumerate(lists)}
    assert meeting(tasks("gpu2", "gpu3", "gpu1", **parts)) == ("gpu2:7100", [0, 1, 2])


@pytest.mark.parametrize(
    ("hosts", "ranks"),
    [
        (["gpu1", "gpu3", "gpu2"], [0, 1, 2]),
        (["gpu1", "gpu1", "gpu2", "gpu3"], [0, 1, 2, 3]),
        (["gpu3", "gpu2", "gpu1"], ["auto", 1, 0]),
        (["gpu3", "gpu1", "gpu3", "gpu1", "gpu2"], ["auto", 0, 2, 3, 4]),
    ],
)
def test_task_0_trades_ranks_only_if_the_others_cannot_find_it(hosts, ranks, caplog):
    assert meeting(tasks(*hosts)) == ("gpu1:7100", ranks)
    assert ("set TRIO_REPLICA_ADDR=gpu3" in caplog.text) == ("auto" in ranks)


def test_with_an_address_every_task_keeps_its_number():
    environs = tasks("gpu3", "gpu1", "gpu2")
    assert meeting(environs, addr="gpu3") == ("gpu3:29600", [0, 1, 2])
    with_variable = [environ | {"TRIO_REPLICA_ADDR": "gpu3"} for environ in environs]
    assert meeting(with_variable) == ("gpu3:29600", [0, 1, 2])


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"addr": "gpu1", "rank": 2, "nnodes": 3}, "10"),
        ({"addr": "gpu1", "rank": "auto", "nnodes": 2}, "10.1"),
        ({"addr": "gpu1", "rank": 1, "nnodes": 2}, "10.1"),
        ({"rank": "auto"}, "10.1"),
        ({"addr": "gpu1", "rank": 2, "nnodes": 3, "name": "mine"}, "mine"),
    ],
)
def test_a_replica_that_other_steps_may_join_is_named_after_the_job(arguments, name):
    assert found(tasks("gpu2", "gpu3")[1], **arguments)[3] == name


@pytest.mark.parametrize(
    "mpi", [OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, MPICH | {"MPI_LOCALNRANKS": "1"}]
)
def test_under_mpirun_the_allocations_first_host_leads(mpi, tmp_path):
    (tmp_path / "nodes").write_text("x7.cluster\nx7.cluster\nx2.cluster\n")
    # The step is that of mpirun's daemons, which leaves out the host where mpirun itself runs.
    slurm = tasks("gpu2", "gpu3", SLURM_STEP_NODELIST="gpu[2-3]", SLURM_JOB_NODELIST="gpu[1-3]")[0]
    assert found(mpi | slurm)[0] == "gpu1:7100"
    assert found(mpi | {"LSB_MCPU_HOSTS": "hostB 4 hostA 4 "})[0] == "hostb:29600"
    assert found(mpi | {"PBS_NODEFILE": str(tmp_path / "nodes")})[0] == "x7.cluster:29600"
    assert found(mpi | slurm | {"MASTER_ADDR": "mine"})[0] == "mine:7100"


def test_mpirun_on_one_host_of_an_allocation_stays_on_loopback():
    assert found(OPEN_MPI | {"SLURM_JOB_NODELIST": "gpu[1-3]"})[0] == "127.0.0.1:29600"


def test_a_node_file_that_names_no_host_is_named(tmp_path):
    (tmp_path / "nodes").write_bytes(b"\xff" * 10**6)
    with pytest.raises(ValueError, match="PBS_NODEFILE="):
        found({"PMI_RANK": "1", "PMI_SIZE": "2", "PBS_NODEFILE": str(tmp_path / "nodes")})
