import os
from contextlib import suppress

import pytest
import trio

from tests.commands.launcher.harness import eventually
from trio_replica._process import guardian, procfs


def descriptors():
    return set(os.listdir("/proc/self/fd"))


def processes():
    return {process.pid for process in procfs.descendants(os.getpid())}


@pytest.fixture
def nothing_leaks():
    before = descriptors(), processes()
    yield
    assert descriptors() <= before[0]
    assert processes() <= before[1]


@pytest.fixture
async def prompt_init(nursery):
    """Reap orphans at once, as launchd does. A container's init may take seconds, or for ever."""

    async def reap():
        while True:
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:  # noqa: ASYNC222 - it does not block
                    pass
            await trio.sleep(0.01)

    before = processes()
    guardian.adopt_orphans()
    nursery.start_soon(reap)
    yield
    guardian.adopt_orphans(False)
    await eventually(lambda: processes() <= before)
