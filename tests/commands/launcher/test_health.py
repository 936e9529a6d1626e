"""Health endpoints and the status command."""

import json
import socket
from functools import partial

import pytest
import trio
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.commands.launcher.harness import IDLE, eventually, exit_codes
from tests.commands.launcher.readiness.engines import Engine
from trio_replica import open_replica

pytestmark = pytest.mark.slow

HEALTH = "--health-addr=127.0.0.1:0"


async def is_ready(node):
    return (await node.get("/readyz"))[0] == 200


async def metrics(node):
    families = text_string_to_metric_families((await node.get("/metrics"))[1])
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


async def test_health_follows_assembly_readiness_and_a_hang(lab, nursery):
    engine = await Engine().start(nursery)
    options = ["--serve", HEALTH, f"--probe={engine.url}/{{node_rank}}", "--probe-interval=0.02"]
    options.append("--probe-any-server")
    leader = await lab.node(0, 2, *options, *IDLE)
    assert await leader.get("/livez") == (200, "ok\n")
    assert await leader.get("/readyz") == (503, "assembling\n")
    assert (await leader.get("/other"))[0] == 404
    status = await leader.status()
    assert (status["missing"], status["not_ready"]) == ([1], "waiting for node 1 to join")
    assert (await metrics(leader))["trio_replica_nodes_missing",] == 1

    worker = await lab.node(1, 2, *options, *IDLE)
    child = await worker.child()
    await leader.child()
    assert [await node.get("/readyz") for node in (leader, worker)] == [(503, "starting\n")] * 2

    engine.status = 204
    for node in leader, worker:
        await eventually(partial(is_ready, node))
    assert engine.path == "/health/0"
    status, measured = await worker.status(), await metrics(worker)
    assert status["children"] == [{"rank": 1, "pid": child, "returncode": None}]
    assert (status["state"], status["ready"], status["rank"]) == ("running", True, 1)
    assert status["not_ready"] is None
    assert measured["trio_replica_ready",] == measured["trio_replica_state", "running"] == 1

    engine.status = 500
    assert await exit_codes([leader, worker]) == [1, 1]
    assert "failed in a row; the last: status 500" in worker.last_words()


async def test_metrics_are_in_the_format_that_every_scraper_reads(lab):
    node = await lab.node(0, 2, HEALTH, *IDLE)
    port = await node.says(r"health endpoints are at http://127.0.0.1:(\d+)")
    async with await trio.open_tcp_stream("127.0.0.1", int(port)) as stream:
        await stream.send_all(b"GET /metrics HTTP/1.0\r\nAccept: text/plain;version=0.0.4\r\n\r\n")
        response = b"".join([data async for data in stream])
    assert b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n" in response


async def test_a_health_port_in_use_is_an_error_before_anything_starts(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        addr = f"127.0.0.1:{taken.getsockname()[1]}"
        node = await lab.run(f"--health-addr={addr}", "echo", "ran")
        assert await node.exit_code() == 1
    assert f"cannot listen on --health-addr {addr}: Address already in use" in node.err
    assert node.out == ""


async def test_status_shows_assembly_over_tls_and_only_to_those_who_belong(lab, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "node.pem"
    )
    (tmp_path / "secret").write_text("open sesame\r\n")
    trust = ["--tls-ca", tmp_path / "ca.pem"]
    tls = [*trust, "--tls-cert", tmp_path / "node.pem"]
    secret = ["--secret-file", tmp_path / "secret"]
    leader = await lab.node(0, 4, "--name=[red]\x1b[2J", *tls, *secret, *IDLE)
    from_variable = {"TRIO_REPLICA_SECRET": "open sesame"}
    worker = await lab.node(1, 4, "--name=[red]\x1b[2J", *tls, *IDLE, env=from_variable)
    await leader.says("a worker joined")

    table = await lab.cli("status", lab.addr, *tls, *secret)
    no_secret = await lab.cli("status", lab.addr, *tls)
    no_certificate = await lab.cli("status", lab.addr, *trust, *secret)
    assert await exit_codes([table, no_secret, no_certificate]) == [0, 1, 1]
    summary, _, *rows = table.out.splitlines()
    assert summary == "replica [red]\\x1b[2J: assembling, 2 of 4 nodes, attempt 0"
    assert [row.split()[:4] for row in rows] == [
        ["0", socket.gethostname(), str(leader.pid), "waiting"],
        ["1", socket.gethostname(), str(worker.pid), "waiting"],
        ["2-3", "missing"],
    ]
    assert "secret" in no_secret.err
    assert no_secret.out == no_certificate.out == ""


async def test_a_local_replica_gives_up_when_its_own_workers_are_refused(lab, tmp_path):
    pem = tmp_path / "node.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    node = await lab.run("--local", "--nnodes=3", "--timeout=inf", "--tls-cert", pem, "true")
    assert await node.exit_code() == 1
    assert "certificate" in node.err.splitlines()[-1]


async def test_status_as_json(lab):
    async def worker():
        async with open_replica(lab.addr, rank=1, nnodes=2) as replica:
            await replica.finish()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(worker)
        async with open_replica(lab.addr, rank=0, nnodes=2) as replica:
            asked = await lab.cli("status", lab.addr, "--json")
            assert await asked.exit_code() == 0
            await replica.finish()
    status = json.loads(asked.out)
    assert (status["state"], status["id"], status["missing"]) == ("running", replica.id, [])
    assert [set(rank) for rank in status["ranks"]] == [
        {"rank", "host", "pid", "state", "last_word"}
    ] * 2


async def test_status_with_no_leader(lab):
    asked = await lab.cli("status", lab.addr)
    assert await asked.exit_code() == 1
    assert f"could not reach the leader at {lab.addr}" in asked.err
    assert "Give `status` the job's own flags" in asked.err


@pytest.mark.parametrize(
    "flags",
    [
        "--rdzv-backend c10d --rdzv-endpoint localhost:{port} --nnodes 2 --rdzv-id job7",
        "--master_addr=localhost --master_port={port} --nnodes=2 --node_rank=0",
        "--master-port {port} --nnodes 2 --node-rank 0 --nproc 2",
    ],
)
async def test_status_takes_the_jobs_own_flags(lab, flags):
    port = int(lab.addr.rpartition(":")[2])
    store = port - 100
    words = flags.format(port=store).split()
    leader = await lab.run(*words, "--bind", lab.addr, "train.py")
    await leader.says("waiting for workers")

    status = await lab.cli("status", *words)
    assert await status.exit_code() == 0
    assert "assembling, 1 of 2 nodes" in status.out
