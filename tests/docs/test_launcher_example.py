"""docs/examples/launcher.py: its length, its races over many seeds, and real processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import test_launcher
import trio

from tests.commands.launcher.harness import clean_environ
from tests.docs.pages import ROOT
from trio_replica import testing

LAUNCHER = ROOT / "docs/examples/launcher.py"

# It starts a helper in a session of its own, after the shell commands in its argument.
ENGINE = """
import os, signal, subprocess, sys
helper = subprocess.Popen(["sh", "-c", sys.argv[1] + "exec sleep 600"], start_new_session=True)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
print(f"pids {os.getpid()} {helper.pid}\\nready", flush=True)
while signal.sigwait({signal.SIGHUP, signal.SIGTERM}) == signal.SIGHUP:
    print("reloaded", flush=True)
"""


def test_it_is_under_80_lines():
    assert len(LAUNCHER.read_text().splitlines()) < 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("race", "seeds"),
    [
        (test_launcher.test_a_stop_that_crosses_a_crash_stops_every_rank, 80),
        (test_launcher.test_a_workers_engine_that_dies_in_the_drain_fails_it, 25),
        (lambda clock, _: test_launcher.test_repeated_crashes_back_off_until_the_limit(clock), 10),
    ],
    ids=["stop and crash", "death in the drain", "back-off"],
)
def test_its_races_over_many_seeds(race, seeds):
    for seed in range(seeds):
        testing.run(race, None, seed, seed=seed)


class Job:
    """Two real launchers. The leader's output tells what every engine does."""

    def __init__(self, launchers):
        self.launchers = launchers
        self._unread = b""

    async def lines(self, count):
        while self._unread.count(b"\n") < count:
            data = await self.launchers[0].stdout.receive_some()
            assert data, f"the leader's output ended after {self._unread}"
            self._unread += data
        *lines, self._unread = self._unread.split(b"\n", count)
        return sorted(line.decode() for line in lines)

    async def serving(self):
        """The pids of each rank's engine and helper."""
        lines = await self.lines(4)
        assert lines[1::2] == ["rank 0: 'ready'", "rank 1: 'ready'"]
        return [[int(word) for word in line.rstrip("'").split()[-2:]] for line in lines[::2]]


@contextlib.asynccontextmanager
async def real_job(helper_prelude=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        addr = f"127.0.0.1:{free.getsockname()[1]}"
    environ = clean_environ() | {"TRIO_REPLICA_ADDR": addr, "TRIO_REPLICA_NNODES": "2"}
    start = partial(
        trio.run_process,
        [sys.executable, LAUNCHER, sys.executable, "-c", ENGINE, helper_prelude],
        stdout=subprocess.PIPE,
        check=False,
        deliver_cancel=kill,
    )
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            ranks = [environ | {"TRIO_REPLICA_RANK": rank} for rank in "01"]
            launchers = [await nursery.start(partial(start, env=env)) for env in ranks]
            yield Job(launchers)
            nursery.cancel_scope.cancel()


async def kill(process):
    process.kill()


def exists(pid):
    return Path(f"/proc/{pid}").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")
async def test_the_whole_story_with_real_processes():
    async with real_job() as job:
        leader, worker = job.launchers
        first = await job.serving()

        leader.send_signal(signal.SIGHUP)
        answers = {0: first[0][0], 1: first[1][0]}
        reloaded = ["rank 0: 'reloaded'", "rank 1: 'reloaded'", f"reloading: {answers}"]
        assert await job.lines(3) == reloaded

        os.kill(first[1][0], signal.SIGKILL)
        second = await job.serving()
        assert not any(exists(pid) for pids in first for pid in pids)
        assert all(exists(pid) for pids in second for pid in pids)

        worker.terminate()
        assert [await leader.wait(), await worker.wait()] == [0, 0]
        assert not any(exists(pid) for pids in second for pid in pids)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")
async def test_kill_9_leaves_no_process():
    async with real_job("trap '' TERM; ") as job:
        pids = [pid for pair in await job.serving() for pid in pair]
        assert all(map(exists, pids))
        for launcher in job.launchers:
            launcher.kill()
        while any(map(exists, pids)):  # noqa: ASYNC110
            await trio.sleep(0.02)
