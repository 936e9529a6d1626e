"""The launcher under Open MPI's mpirun."""

import os
import signal
import sys

import pytest

from tests.launcher.harness import alive, eventually

pytestmark = pytest.mark.cluster


@pytest.fixture
def mpirun(lab):
    async def launch(script):
        # With no address to go by, the leader takes the usual port, so give it its own loopback.
        private = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3, sys.executable]
        return await lab.spawn(
            [*private, *command, "-m", "trio_replica", "run", "sh", "-c", script]
        )

    return launch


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
