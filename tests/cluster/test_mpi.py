"""The launcher under Open MPI's mpirun."""

import os
import shlex
import signal
import sys

import pytest
import trio

from tests.cluster.lines import DEPLOYING, block_with
from tests.commands.launcher.harness import alive, eventually

pytestmark = pytest.mark.cluster

# With no port to go by, the leader takes the usual one, so give it its own loopback.
PRIVATE = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
LAUNCHER = [sys.executable, "-m", "trio_replica"]

# Its save takes longer than any Open MPI allows after SIGTERM.
TRAIN = """
import os, signal, sys, time
def save(number, frame):
    time.sleep(1.5)
    os.write(1, b"saved\\n")
    sys.exit()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
os.write(1, b"CPUs %a\\n" % sorted(os.sched_getaffinity(0)))
time.sleep(600)
"""


@pytest.fixture
def mpirun(lab):
    async def launch(script):
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3, *LAUNCHER]
        return await lab.spawn([*PRIVATE, *command, "run", "sh", "-c", script])

    return launch


def the_manuals_line():
    """It is changed to run on this host alone, with two children."""
    line = block_with(DEPLOYING, "mpirun ").replace("\\\n", "")
    line = line.replace("node0,node1", "localhost").replace("node0", "127.0.0.1")
    line = line.replace("mpirun", "mpirun --allow-run-as-root")
    line = line.replace("trio-replica run", f"{shlex.join(LAUNCHER)} run --nproc-per-node 2")
    return shlex.split(line)


async def test_the_manuals_line_leaves_the_children_every_cpu_and_time_to_save(lab, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    assert len(cpus) > 1, "with one CPU, a binding would not show"
    await trio.Path(tmp_path, "train.py").write_text(TRAIN)
    job = await lab.spawn([*PRIVATE, *the_manuals_line()], cwd=tmp_path)
    await job.says("CPUs .*\n", 2)
    job.signal(signal.SIGUSR1)
    assert await job.exit_code() == 128 + signal.SIGUSR1, job
    assert job.out.splitlines() == [f"CPUs {cpus}", f"CPUs {cpus}", "saved", "saved"]


async def test_mpirun_needs_no_option(mpirun):
    job = await mpirun("echo $OMPI_COMM_WORLD_RANK $RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT")
    assert await job.exit_code() == 0, job
    assert sorted(job.out.splitlines()) == [f"{r} {r}/3 127.0.0.1:29500" for r in range(3)]


async def test_a_killed_child_ends_the_job_and_leaves_nothing(mpirun):
    job = await mpirun("echo up $$; exec sleep 600")
    children = [await job.child(n) for n in (1, 2, 3)]
    os.kill(children[0], signal.SIGKILL)
    assert await job.exit_code() == 137, job
    assert f"pid {children[0]}) was killed by SIGKILL" in job.last_words()
    await eventually(lambda: not any(map(alive, children)))
