"""The tree goes with the process that opened it, however that process ends."""

import os
import signal
import sys
from pathlib import Path
from subprocess import DEVNULL

import pytest

from tests.commands.launcher.harness import alive, eventually, parent, python
from tests.library.process.programs import SCATTERED, kill, plain_process, read_line

OWNER = [sys.executable, str(Path(__file__).with_name("owner.py"))]


async def read_start(owner, count):
    """The pid that the owner forked, or -1, and the first lines of its child."""
    lines = [await read_line(owner.stdout) for _ in range(count + 1)]
    [forked] = [line for line in lines if line.startswith("forked")]
    return int(forked.split()[1]), [int(line) for line in lines if line != forked]


@pytest.mark.parametrize(
    "how",
    [
        "forks",
        *(
            pytest.param(how, marks=pytest.mark.slow)
            for how in ("plain", "group", "closed-streams", "not-linux", "not-linux forks")
        ),
    ],
)
async def test_sigkill_of_the_owner_leaves_no_process(how, prompt_init):
    async with plain_process([*OWNER, how, *SCATTERED], start_new_session=True) as owner:
        forked, pids = await read_start(owner, 4)
        [child] = [pid for pid in pids if os.getsid(pid) == parent(pid) and os.getpgid(pid) == pid]
        group = [pid for pid in pids if os.getpgid(pid) == child]
        doomed = [parent(child), *(group if "not-linux" in how else pids)]
        try:
            (os.killpg if how == "group" else os.kill)(owner.pid, signal.SIGKILL)
            await eventually(lambda: not any(map(alive, doomed)))
            assert alive(forked) == ("forks" in how)
        finally:
            for pid in filter(alive, [forked, *pids]):
                kill(pid)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forks", "ignores-sigchld"])
async def test_ctrl_c_asks_the_child_and_a_second_one_kills_it(how):
    stubborn = python("""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
print(os.getpid())
while True:
    print(signal.sigwait([signal.SIGTERM, signal.SIGINT]).name)
""")
    options = {"start_new_session": True, "stderr": DEVNULL}
    async with plain_process([*OWNER, how, *stubborn], **options) as owner:
        forked, [child] = await read_start(owner, 1)
        try:
            owner.send_signal(signal.SIGINT)
            assert await read_line(owner.stdout) == "SIGTERM"
            assert alive(owner.pid)
            owner.send_signal(signal.SIGINT)
            assert await owner.wait() == -signal.SIGINT
            assert not alive(child)
        finally:
            if alive(forked):
                kill(forked)
