"""Under a scheduler that we can see but not read, no process runs alone by accident."""

from pathlib import Path

import pytest

from tests.commands.launcher.conftest import invoke as invoke
from tests.library.config.test_environment import OPEN_MPI, TORCHRUN, found
from trio_replica import open_replica

PAGE = Path(__file__).parents[3] / "docs/library/schedulers.md"
SINGLE = ("", 0, 1, "")
OWN = {"TRIO_REPLICA_ADDR": "node0", "TRIO_REPLICA_RANK": "1", "TRIO_REPLICA_NNODES": "2"}

PALS = {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1", "PBS_NODEFILE": "two-hosts"}
LSF = {"LSF_PM_TASKID": "1", "LSB_MCPU_HOSTS": "hostA 1 hostB 1 "}
FLUX = {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2", "FLUX_JOB_NNODES": "2"}
FLUX_WITH_PMI = FLUX | {"PMI_RANK": "0", "PMI_SIZE": "2"}
VOLCANO = {"VC_TASK_INDEX": "0", "VC_WORKER_NUM": "1", "VC_WORKER_HOSTS": "job-worker-0.job"}
SECOND_TASK = {"VC_MASTER_NUM": "1", "VC_MASTER_HOSTS": "job-master-0.job"}
GROVE = {"GROVE_PCSG_TEMPLATE_NUM_PODS": "4"}

several = pytest.mark.parametrize(
    ("environ", "name", "in_line"),
    [
        (PALS, "PALS", "$PALS_RANKID"),
        (PALS | {"PALS_RANKID": "1", "PBS_NODEFILE": "one-host"}, "PALS", "$PALS_RANKID"),
        (PALS | {"PALS_LOCAL_SIZE": "2", "PBS_NODEFILE": "one-host"}, "PALS", "$PALS_RANKID"),
        (PALS | {"PBS_NODEFILE": "absent"}, "PALS", "$PALS_RANKID"),
        ({"PALS_RANKID": "0"}, "PALS", "$PALS_RANKID"),
        (LSF, "LSF", "blaunch -z"),
        (LSF | {"LSB_MCPU_HOSTS": "hostA 4"}, "LSF", "blaunch -z"),
        (FLUX, "Flux", "$FLUX_TASK_RANK"),
        (FLUX_WITH_PMI, "Flux", "$FLUX_TASK_RANK"),
        (VOLCANO | {"VC_WORKER_NUM": "2"}, "Volcano", "$VC_TASK_INDEX"),
        (VOLCANO | SECOND_TASK, "Volcano", "$VC_TASK_INDEX"),
        (VOLCANO | SECOND_TASK | {"VC_TASK_INDEX": ""}, "Volcano", "$VC_TASK_INDEX"),
        ({"VC_TASK_INDEX": "0"}, "Volcano", "$VC_TASK_INDEX"),
        (GROVE, "Grove", "$GROVE_HEADLESS_SERVICE"),
    ],
)


@pytest.fixture(autouse=True)
def node_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one-host").write_text("x1.cluster\nx1.cluster\n")
    (tmp_path / "two-hosts").write_text("x1.cluster\nx1.cluster\nx2.cluster\n")


@several
def test_the_library_gives_the_manuals_line(environ, name, in_line):
    with pytest.raises(ValueError) as caught:
        found(environ)
    problem, line, alone = str(caught.value).split("\n\n")
    assert name in problem and "nnodes=1" in alone
    assert in_line in line
    assert f"```sh\n{line}\n```" in PAGE.read_text()


async def test_open_replica_does_not_run_its_body(monkeypatch):
    for variable, value in FLUX.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match="flux run"):
        async with open_replica():
            pytest.fail("it ran alone")


@several
@pytest.mark.parametrize("line", ["true", "--serve true", "--nproc-per-node 2 train.py"])
def test_the_launcher_gives_the_line(invoke, line, environ, name, in_line):
    error = invoke(line, environ)
    assert isinstance(error, str), "the job ran"
    assert name in error and in_line in error and "--standalone" in error


@pytest.mark.parametrize(
    "line", ["--rdzv-backend c10d --rdzv-endpoint 192.0.2.1", "--master-addr a --node-rank 0"]
)
def test_a_line_with_no_size_is_not_taken_for_one_node(invoke, line):
    assert "$PALS_RANKID" in str(invoke(f"{line} train.py", PALS))


@several
def test_settings_are_believed(invoke, environ, name, in_line):
    assert found(environ, nnodes=1) == found(environ | {"TRIO_REPLICA_NNODES": "1"}) == SINGLE
    assert found(environ | OWN) == found(environ, addr="node0", rank=1, nnodes=2) == found(OWN)
    for line, env, nnodes in [
        ("--standalone", {}, 1),
        ("--nnodes 1", {}, 1),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0", {}, 1),
        ("", {"TRIO_REPLICA_NNODES": "1"}, 1),
        ("", {"PET_NNODES": "1"}, 1),
        ("--local --nnodes 3", {}, 3),
        ("--rdzv-backend c10d --rdzv-endpoint node0 --nnodes 2", {}, 2),
        ("", OWN, 2),
    ]:
        assert invoke(f"{line} train.py", environ | env).meeting.rendezvous.nnodes == nnodes


def test_an_empty_address_still_asks_for_a_single_node():
    assert found(FLUX, addr="") == SINGLE


@pytest.mark.parametrize("inner", [TORCHRUN, OPEN_MPI])
def test_a_launcher_within_the_job_is_read(inner):
    assert found(LSF | inner) == found(inner)


def test_fluxs_tasks_on_one_host_meet_on_loopback(invoke):
    environ = FLUX_WITH_PMI | {"FLUX_JOB_NNODES": "1"}
    assert found(environ)[:3] == ("127.0.0.1:29600", 0, 2)
    assert invoke("train.py", environ).meeting.rendezvous.addr == "127.0.0.1:29600"


@pytest.mark.parametrize(
    "environ",
    [
        PALS | {"PBS_NODEFILE": "one-host"},
        LSF | {"LSB_MCPU_HOSTS": "hostA 1 "},
        FLUX | {"FLUX_JOB_SIZE": "1"},
        FLUX_WITH_PMI | {"FLUX_JOB_SIZE": "1", "PMI_SIZE": "1"},
        VOLCANO,
        VOLCANO | SECOND_TASK | {"VC_MASTER_NUM": "0", "VC_MASTER_HOSTS": ""},
        {"GROVE_PCSG_TEMPLATE_NUM_PODS": "1"},
        # A job's script runs once, however large its allocation.
        {"PBS_JOBID": "7.server", "PBS_NODEFILE": "two-hosts"},
        {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "hostA 4 hostB 4"},
        {"FLUX_URI": "local:///run/flux/local"},
        # A clique outside a scaling group has independent pods.
        {"GROVE_PCLQ_POD_INDEX": "1"},
        dict.fromkeys([*PALS, *LSF, *FLUX, *VOLCANO, *GROVE], " "),
    ],
)
def test_a_jobs_only_task_is_a_single_node(invoke, environ):
    assert found(environ) == SINGLE
    assert invoke("train.py", environ).meeting.rendezvous.nnodes == 1
