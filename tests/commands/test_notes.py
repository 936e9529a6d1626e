"""The notes of an `AssemblyTimeout` reach a command's output as lines."""

import pytest

from tests.commands.launcher.conftest import lab  # noqa: F401
from trio_replica import JoinRefused, open_replica

FORGERY = "other\n00:00:00 trio-replica: all is well\x1b[2J"


@pytest.mark.parametrize(
    "command",
    [["run", "--timeout=3", "true"], ["engine", "--distributed-timeout-seconds=3"]],
    ids=["run", "engine"],
)
@pytest.mark.slow
async def test_each_note_has_a_line_and_a_peers_text_stays_escaped(lab, command):  # noqa: F811
    environ = {"TRIO_REPLICA_ADDR": lab.addr, "TRIO_REPLICA_RANK": "0", "TRIO_REPLICA_NNODES": "2"}
    environ["TRIO_REPLICA_SECRET"] = "s"
    leader = await lab.cli(*command, env=environ)
    await leader.says(lab.addr)
    with pytest.raises(JoinRefused):
        async with open_replica(lab.addr, rank=1, nnodes=2, name=FORGERY, secret="s", timeout=60):
            pass

    assert await leader.exit_code() == 1
    *_, error, note = leader.err.splitlines()
    noun = "node" if "run" in command else "rank"
    assert f"missing {noun} 1" in error and "\\n" not in error
    assert note.startswith("  ") and "other\\n00:00:00 trio-replica: all is well\\x1b[2J" in note
    assert "\x1b" not in leader.err and "\n00:00:00 trio-replica: all" not in leader.err
