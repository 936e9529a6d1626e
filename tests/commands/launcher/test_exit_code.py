"""Exit code 0 needs a fact. Whatever goes wrong inside the launcher cannot lead there."""

import sys

import pytest

from tests.commands.launcher.harness import exit_codes
from trio_replica import open_replica
from trio_replica._restart.arguments import MAX_RESTARTS_KEY
from trio_replica_commands.launcher.job import VERSION_CONFIG

pytestmark = pytest.mark.slow

# The launcher, with one of its functions replaced by a bug.
BROKEN = """
import pkgutil, sys, trio
from trio_replica_commands import run_command

def stray_cancellation():
    async def catch_one():
        with trio.CancelScope(deadline=0):
            try:
                await trio.sleep_forever()
            except trio.Cancelled as error:
                return error
    return BaseExceptionGroup("", [trio.run(catch_one)])

errors = {"cancel": stray_cancellation(), "crash": KeyError("oops"), "exit": SystemExit(0)}
errors["value"] = ValueError("oops")
async def bug(*args, **kwargs):
    if error := errors.get(kind):
        raise error

_, owner, name, kind, *line = sys.argv
setattr(pkgutil.resolve_name(f"trio_replica_commands.launcher.{owner}"), name, bug)
run_command(["run", *line])
"""


async def broken(lab, place, kind, *line, **options):
    owner, _, name = place.rpartition(".")
    return await lab.spawn([sys.executable, "-c", BROKEN, owner, name, kind, *line], **options)


@pytest.mark.parametrize("kind", ["cancel", "crash", "exit", "return"])
@pytest.mark.parametrize(
    ("place", "flags"),
    [
        ("node.run_replica", []),
        ("node.run_replica", ["--warm", "--max-restarts=1"]),
        ("node.run_attempt", ["--serve"]),
        ("node.run_attempt", ["--local", "--nnodes=2"]),
        ("supervisor.run_node", []),
    ],
)
async def test_a_bug_of_ours_exits_with_1_and_is_called_ours(lab, tmp_path, place, flags, kind):
    (tmp_path / "train.py").write_text("print('it ran')")
    job = await broken(lab, place, kind, *flags, "train.py", cwd=tmp_path)
    assert await job.exit_code(may_crash=True) == 1
    if (place, kind) != ("node.run_replica", "return"):  # That is how it tells of a stop.
        assert "trio-replica itself has failed, and not your command" in job.err
    assert job.out == ""


async def test_an_attempt_that_just_returns_lets_no_node_succeed(lab):
    line = ["--addr", lab.addr, "--nnodes=2"]
    nodes = [
        await lab.run(*line, "--rank=0", "true"),
        await broken(lab, "node.run_attempt", "return", *line, "--rank=1", "true"),
    ]
    assert [await node.exit_code(may_crash=True) for node in nodes] == [1, 1]


async def test_a_job_that_a_peer_shuts_down_has_not_succeeded(lab):
    node = await lab.node(0, 2, "sleep", "600")
    config = {"--serve": False, "--max-restarts": 0, MAX_RESTARTS_KEY: 0, **VERSION_CONFIG}
    async with open_replica(lab.addr, rank=1, nnodes=2, config=config) as replica:
        replica.shutdown()
    assert await exit_codes([node]) == [1]


async def test_a_value_error_within_an_attempt_is_ours_too(lab):
    job = await broken(lab, "node.run_attempt", "value", "true")
    assert await job.exit_code(may_crash=True) == 1
    assert "trio-replica itself has failed" in job.err
