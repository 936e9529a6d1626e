"""Nodes with no rank, and spares."""

import json
import os
import signal
import socket

import pytest
import trustme

from tests.commands.launcher.harness import eventually, exit_codes, shell

# SIGUSR1 finishes its work.
WORKS = shell("trap 'exit 0' USR1; echo RANK $RANK of attempt $TORCHELASTIC_RESTART_COUNT")
HEALTH = "--health-addr=127.0.0.1:0"


async def two_nodes_and_a_spare(lab, *args):
    """All have the same line. They start one after another, so that we know which is which."""
    nodes = []
    for words in "waiting for workers", r"up \d+\n", "standing by as a spare":
        nodes.append(await lab.node("auto", 2, *args))
        await nodes[-1].says(words)
    return nodes


@pytest.mark.slow
async def test_a_spare_shows_as_one_and_takes_a_lost_nodes_rank(lab):
    leader, worker, spare = await two_nodes_and_a_spare(lab, "--max-restarts=1", HEALTH, *WORKS)
    status = await spare.status()
    assert (status["state"], status["rank"], status["children"]) == ("spare", None, [])
    assert await spare.get("/livez") == (200, "ok\n")
    assert await spare.get("/readyz") == (503, "spare\n")
    _, metrics = await spare.get("/metrics")
    assert 'trio_replica_state{state="spare"} 1' in metrics
    assert "\ntrio_replica_rank " not in metrics
    assert (await leader.status())["spares"] == [{"host": socket.gethostname(), "pid": spare.pid}]
    assert "\ntrio_replica_spares 1" in (await leader.get("/metrics"))[1]

    table, as_json = [await lab.cli("status", lab.addr, *flags) for flags in ([], ["--json"])]
    assert await exit_codes([table, as_json]) == [0, 0]
    assert "2 of 2 nodes, attempt 0, 1 spare" in table.out
    row = table.out.splitlines()[-1].split()
    assert row[:4] == ["-", socket.gethostname(), str(spare.pid), "spare"]
    assert [each["pid"] for each in json.loads(as_json.out)["spares"]] == [spare.pid]
    assert spare.out == ""

    await worker.kill()
    await spare.says("RANK 1 of attempt 1")
    children = [await leader.child(2), await spare.child()]
    assert (await spare.status())["rank"] == 1
    assert (await leader.status())["spares"] == []
    for child in children:
        os.kill(child, signal.SIGUSR1)
    assert await exit_codes([leader, spare]) == [0, 0]
    assert "never be used" not in leader.err + spare.err


@pytest.mark.slow
async def test_a_spare_that_is_stopped_or_not_needed_exits_with_0(lab):
    leader, worker, stopped = await two_nodes_and_a_spare(lab, HEALTH, *WORKS)
    for node in leader, stopped:
        await node.says("warning: a spare will never be used")
    stopped.signal(signal.SIGUSR1)  # This asks children to save, and it has none.
    stopped.signal(signal.SIGTERM)
    assert await stopped.exit_code() == 0
    assert stopped.err.endswith("got SIGTERM; this spare is leaving\n")

    async def it_is_forgotten():
        return (await leader.status())["spares"] == []

    await eventually(it_is_forgotten)
    spare = await lab.node("auto", 2, *WORKS)
    await spare.says("standing by")
    for node in leader, worker:
        os.kill(await node.child(), signal.SIGUSR1)
    assert await exit_codes([leader, worker, spare]) == [0, 0, 0]
    assert spare.err.endswith("this spare was not needed\n")


@pytest.mark.slow
async def test_a_slow_survivor_keeps_its_seat_and_the_spare_ends_with_the_job(lab):
    # Node 1's child outlasts its grace. Meanwhile the spare is already dialling for a seat.
    command = shell("trap 'exit 7' USR1; [ $RANK$TORCHELASTIC_RESTART_COUNT = 10 ] && trap '' TERM")
    nodes = await two_nodes_and_a_spare(lab, "--max-restarts=1", "--grace=0.5", *command)
    leader, worker, spare = nodes
    os.kill(await leader.child(), signal.SIGUSR1)
    await worker.child(2)
    await spare.says("standing by as a spare", 2)
    os.kill(await leader.child(2), signal.SIGUSR1)
    assert await exit_codes(nodes) == [7, 7, 7]
    assert leader.last_words().startswith(spare.last_words())  # Then it shows the attempts.
    assert spare.out == ""


@pytest.mark.slow
async def test_one_certificate_serves_whichever_role_a_node_gets(lab, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    line = ["--tls-ca=ca.pem", "--tls-cert=cert.pem", "--tls-key=key.pem", "echo", "{node_rank}"]
    nodes = [await lab.node("auto", 2, *line, cwd=tmp_path) for _ in range(2)]
    assert await exit_codes(nodes) == [0, 0]
    assert sorted(node.out for node in nodes) == ["0\n", "1\n"]


@pytest.mark.slow
@pytest.mark.parametrize("leader_rank", ["auto", 0])
async def test_another_command_with_no_name_is_another_job(lab, leader_rank):
    leader = await lab.node(leader_rank, 2, "echo", "a.py")
    await leader.says("waiting for workers")
    other = await lab.node("auto", 2, "echo", "b.py")
    assert await other.exit_code() == 1
    assert "runs another command" in other.err and "the same --name" in other.err
    worker = await lab.node("auto", 2, "echo", "a.py")
    assert await exit_codes([leader, worker]) == [0, 0]
    assert (leader.out, worker.out, other.out) == ("a.py\n", "a.py\n", "")


@pytest.mark.slow
async def test_another_job_does_not_become_a_spare(lab):
    await two_nodes_and_a_spare(lab, *WORKS)
    other = await lab.node("auto", 2, "true")
    assert await other.exit_code() == 1
    assert "runs another command" in other.err


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(["auto"] * 2, ["--name=job"]), ([0, 1], [])])
async def test_with_a_name_or_fixed_ranks_commands_may_differ(lab, ranks, flags):
    nodes = [await lab.node(rank, 2, *flags, "echo", n) for n, rank in enumerate(ranks)]
    assert await exit_codes(nodes) == [0, 0]


@pytest.mark.slow
async def test_commands_are_compared_as_typed_whichever_python_runs_them(lab):
    pythons = "true", "/bin/true"
    nodes = [await lab.node("auto", 2, "a.py", env={"PYTHON_EXEC": each}) for each in pythons]
    assert await exit_codes(nodes) == [0, 0]
