"""The launcher under a real Slurm."""

import re
import sys
from pathlib import Path

import pytest

from tests.cluster.stand_ins import CLIENT, DEPLOY, path_with_stand_ins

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


@pytest.fixture
def placements(slurm, tmp_path):
    """Run a script in which `$run` is the launcher, and each `say.sh LABEL` tells where it is."""
    (tmp_path / "say.sh").write_text('echo "$1 $(hostname):$RANK/$WORLD_SIZE@$MASTER_ADDR"\n')

    async def run_script(script):
        job = await slurm(f"run='trio-replica run --timeout 40'\n{script}")
        assert await job.exit_code() == 0, job
        out = job.out.replace("\x1b[K", "")  # On a terminal, that erases the progress line.
        found = {}
        for label, place in sorted(re.findall(r"(\w+) (gpu\d:\d/\d@[\d.]+)", out)):
            found.setdefault(label, []).append(place)
        return found, job.out + job.err

    return run_script


def led_by(leader, **ranks):
    address = f"192.0.2.{int(leader[-1]) + 1}"
    return [f"{host}:{rank}/{len(ranks)}@{address}" for host, rank in ranks.items()]


async def test_task_0_need_not_be_on_the_first_host(placements):
    found, log = await placements("""
        srun -w gpu3 $run sh say.sh parts : -w gpu1,gpu2 $run sh say.sh parts
        srun -m arbitrary -w gpu3,gpu2,gpu1 -n3 $run sh say.sh arbitrary
    """)
    assert found["parts"] == led_by("gpu3", gpu1=1, gpu2=2, gpu3=0)
    assert found["arbitrary"] == led_by("gpu1", gpu1=0, gpu2=1, gpu3=2)
    assert log.count("To keep Slurm's numbers, set TRIO_REPLICA_ADDR=gpu3") == 1


async def test_steps_and_mpirun_within_an_allocation(placements, tmp_path):
    (tmp_path / "job.sh").write_text("""
        run="$1 --addr gpu3 --nnodes 3"
        srun -N1 -w gpu3 $run --rank 0 sh say.sh steps &
        srun -N2 -w gpu1,gpu2 sh -c "$run --rank \\$((SLURM_PROCID + 1)) sh say.sh steps"
        wait $!
        mpirun --allow-run-as-root -N 1 $1 sh say.sh mpirun
    """)
    found, _ = await placements('salloc -N3 bash -e job.sh "$run"')
    assert found["steps"] == led_by("gpu3", gpu1=1, gpu2=2, gpu3=0)
    assert found["mpirun"] == led_by("gpu1", gpu1=0, gpu2=1, gpu3=2)


async def test_under_c10d_the_endpoints_host_leads(placements):
    found, _ = await placements("""
        run="$run --rdzv_backend c10d --no_python"
        srun -N3 $run --nnodes 3 --node_rank 0 --rdzv_endpoint gpu2:29500 sh say.sh zeros
        srun -N3 $run --nnodes 3 --rdzv_endpoint 192.0.2.4 sh say.sh elsewhere
        # The job lasts until the spare has come.
        wait='until grep -q "standing by" log; do sleep 0.05; done'
        srun -N3 -e log $run --nnodes 2 --rdzv_endpoint gpu1 sh -c "$wait; sh say.sh spare"
    """)
    assert found["zeros"] == led_by("gpu2", gpu1=1, gpu2=0, gpu3=2)
    assert found["elsewhere"] == led_by("gpu3", gpu1=2, gpu2=1, gpu3=0)
    # A seat is not kept for a node that may never come, so either of the others may get it.
    assert found["spare"] in (led_by("gpu1", gpu1=0, gpu2=1), led_by("gpu1", gpu1=0, gpu3=1))


async def test_under_srun_pty_only_a_typed_line_is_one_node(placements):
    found, log = await placements("""
        line="$run --nproc_per_node 2 --no_python sh say.sh"
        echo "$line typed; exit" | script -qec 'srun -N2 --pty bash --norc' /dev/null
        script -qec "srun -N2 --pty bash -c '$line everywhere; exit'" /dev/null
    """)
    assert found["typed"] == ["gpu1:0/2@127.0.0.1", "gpu1:1/2@127.0.0.1"]
    assert found["everywhere"] == ["gpu1:0/4@192.0.2.2", "gpu1:1/4@192.0.2.2"]
    assert "running as one node" in log and "the job has 2 nodes, as Slurm says" in log


async def test_the_sbatch_example_serves_and_drains_on_usr1(slurm, tmp_path):
    script = (DEPLOY / "vllm.sbatch").read_text()
    (tmp_path / "job.sbatch").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))
    job = await slurm(f"""
        touch log; tail -f log >&2 &
        sbatch --wait --output=log job.sbatch & batch=$!
        until [ "$(grep -c 'every node is ready' log)" = 2 ]; do kill -0 $batch; sleep 0.1; done
        {sys.executable} {CLIENT} gpu1 8000 0 | {{ read -r _; scancel --signal=USR1 1; cat; }}
        wait $batch
        scontrol show job 1
    """)
    assert await job.exit_code() == 0, job
    assert '"whole": true' in job.out and "JobState=COMPLETED" in job.out
    assert (tmp_path / "log").read_text().count("the launcher got SIGUSR1") == 2
