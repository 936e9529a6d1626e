"""Every node pays for the launcher's start, so it loads only what its command line needs."""

import re

import pytest


@pytest.mark.slow
async def test_a_plain_job_imports_no_library_that_only_a_flag_needs(lab):
    node = await lab.run("true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert await node.exit_code() == 0
    modules = set(re.findall(r"import time:.*\| +(\S+)", node.err))
    assert {"argparse", "trio"} <= modules
    assert not modules & {
        *("asyncio", "h11", "json", "prometheus_client"),
        *("psutil", "rich", "torch", "yaml"),
    }
    ours = {name.removeprefix("trio_replica_commands.launcher.") for name in modules}
    assert "node" in ours
    assert not ours & {
        *("health", "readiness.checks", "readiness.probe", "blame.report"),
        *("restarts.before_attempt", "warm.standbys"),
    }
