"""The launcher under a real Slurm."""

import re
from pathlib import Path

import pytest

from tests.cluster.stand_ins import DEPLOY, path_with_stand_ins

pytestmark = pytest.mark.cluster


@pytest.fixture
def slurm(lab, tmp_path):
    async def run_on_login_host(script):
        command = [Path(__file__).with_name("with-slurm"), "bash", "-ec", script]
        return await lab.spawn(command, env={"PATH": path_with_stand_ins(tmp_path)}, cwd=tmp_path)

    return run_on_login_host


async def test_srun_needs_no_option(slurm):
    say = "echo $SLURMD_NODENAME $RANK/$WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_RUN_ID"
    job = await slurm(f"srun -N3 trio-replica run --nproc-per-node 2 -- sh -c '{say}'")
    assert await job.exit_code() == 0, job
    lines = [line.split() for line in sorted(job.out.splitlines())]
    assert [line[:2] for line in lines] == [[f"gpu{r // 2 + 1}", f"{r}/6"] for r in range(6)]
    assert {tuple(line[2:]) for line in lines} == {("192.0.2.2", "1.0")}


async def test_one_failure_ends_every_task_with_its_code(slurm):
    crash = "[ $RANK != 2 ] || { echo no GPU >&2; exit 9; }; sleep 600"
    job = await slurm(f"srun -N3 --label trio-replica run --max-restarts 1 sh -c '{crash}'")
    assert await job.exit_code() == 9, job
    for task in range(3):
        assert len(re.findall(rf"^{task}: .* first failure: node 2 ", job.err, re.MULTILINE)) == 2
        assert f"{task}:     | no GPU" in job.err


async def test_more_tasks_than_nodes_is_refused(slurm):
    job = await slurm("srun -N2 -n4 trio-replica run echo ran")
    assert await job.exit_code() == 2, job
    assert "--ntasks-per-node=1" in job.err
    assert job.out == ""


async def test_jobs_that_share_hosts_do_not_mix(slurm, tmp_path):
    # Each job's children wait for the other's, so both rendezvous ports are open at once.
    (tmp_path / "meet.sh").write_text(
        "touch $1.$RANK; until [ -e $2.0 ] && [ -e $2.1 ]; do sleep 0.05; done\n"
        "echo $1 $TRIO_REPLICA_NAME\n"
    )
    srun = "srun -N2 -w gpu1,gpu2 --oversubscribe --mem=1 trio-replica run sh meet.sh"
    job = await slurm(f"{srun} a b & {srun} b a; wait $!")
    assert await job.exit_code() == 0, job
    a0, a1, b0, b1 = (line.split()[1] for line in sorted(job.out.splitlines()))
    assert a0 == a1 != b0 == b1


async def test_a_torchrun_line_with_c10d_takes_its_ranks_from_slurm(slurm):
    flags = "--nnodes 2 --rdzv_id 5 --rdzv_backend c10d --rdzv_endpoint gpu1:29500 --no-python"
    job = await slurm(f"srun -N2 trio-replica run {flags} sh -c 'echo $RANK $MASTER_PORT'")
    assert await job.exit_code() == 0, job
    assert sorted(job.out.splitlines()) == ["0 29500", "1 29500"]


async def test_the_sbatch_example_serves_and_drains_on_usr1(slurm, tmp_path):
    script = (DEPLOY / "vllm.sbatch").read_text()
    (tmp_path / "job.sbatch").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))
    job = await slurm("""
        touch log; tail -f log >&2 &
        sbatch --wait --output=log job.sbatch & batch=$!
        until [ "$(grep -c 'every node is ready' log)" = 2 ]; do kill -0 $batch; sleep 0.1; done
        scancel --signal=USR1 1
        wait $batch
        scontrol show job 1
    """)
    assert await job.exit_code() == 0, job
    assert "JobState=COMPLETED" in job.out
    assert (tmp_path / "log").read_text().count("the launcher got SIGUSR1") == 2
