import logging
import os
import shlex

import pytest

from tests.commands import invoking
from tests.commands.launcher.harness import clean_environ, open_lab
from trio_replica_commands.launcher import run


@pytest.fixture
async def lab():
    async with open_lab() as lab:
        yield lab


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """Return the job, or the text of the usage error."""
    jobs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "configure_logging", lambda *args: logging.NullHandler())
    monkeypatch.setattr(run, "_launch", lambda job, log_format: jobs.append(job))
    for name in set(os.environ) - set(clean_environ()):
        monkeypatch.delenv(name)

    def invoke(line, env=None):
        arguments = ["run", *shlex.split(line)]
        result = invoking.invoke(*arguments, env=env)
        assert result.exit_code == (0 if jobs else 2)
        return jobs.pop() if jobs else result.stderr

    return invoke
