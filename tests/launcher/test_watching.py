"""Probes, health endpoints and the status command."""

import json
import math
import signal
import socket
from contextlib import suppress
from functools import partial

import pytest
import trio
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.launcher.harness import IDLE, eventually, exit_codes, shell
from trio_replica import open_replica
from trio_replica._launcher import probe
from trio_replica._launcher.job import ProbeSettings
from trio_replica._util import http as http_server

pytestmark = pytest.mark.slow

HEALTH = "--health-addr=127.0.0.1:0"


class Engine:
    """The HTTP side of an engine, which the test controls."""

    status = 503

    async def start(self, nursery):
        self.asked = trio.Event()
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/health"
        await nursery.start(http_server.serve, listeners, self.answer)
        return self

    async def answer(self, exchange):
        self.path = exchange.path
        self.asked.set()
        await exchange.respond(self.status)


async def is_ready(node):
    return (await node.get("/readyz"))[0] == 200


async def metrics(node):
    families = text_string_to_metric_families((await node.get("/metrics"))[1])
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


async def test_health_follows_assembly_readiness_and_a_hang(lab, nursery):
    engine = await Engine().start(nursery)
    options = ["--serve", HEALTH, f"--probe={engine.url}/{{node_rank}}", "--probe-interval=0.02"]
    leader = await lab.node(0, 2, *options, *IDLE)
    assert await leader.get("/livez") == (200, "ok\n")
    assert await leader.get("/readyz") == (503, "assembling\n")
    assert (await leader.get("/other"))[0] == 404
    assert (await leader.status())["missing"] == [1]
    assert (await metrics(leader))["trio_replica_nodes_missing",] == 1

    worker = await lab.node(1, 2, *options, *IDLE)
    child = await worker.child()
    await engine.asked.wait()
    assert [await node.get("/readyz") for node in (leader, worker)] == [(503, "starting\n")] * 2

    engine.status = 204
    for node in leader, worker:
        await eventually(partial(is_ready, node))
    assert engine.path == "/health/0"
    status, measured = await worker.status(), await metrics(worker)
    assert status["children"] == [{"rank": 1, "pid": child, "returncode": None}]
    assert (status["state"], status["ready"], status["rank"]) == ("running", True, 1)
    assert measured["trio_replica_ready",] == measured["trio_replica_state", "running"] == 1

    engine.status = 500
    assert await exit_codes([leader, worker]) == [1, 1]
    assert "failed in a row; the last: status 500" in worker.last_words()


async def test_workers_probe_when_asked_to(lab):
    url = f"http://127.0.0.1:{lab.reserve_port()}/"
    options = [f"--probe={url}", "--probe-on=all", "--startup-timeout=0.1"]
    nodes = [await lab.node(0, 2, *IDLE), await lab.node(1, 2, *options, *IDLE)]
    assert await exit_codes(nodes) == [1, 1]
    assert f"{url} was not ready within --startup-timeout 0.1" in nodes[0].last_words()


async def test_probes_stop_for_a_drain(lab, nursery):
    engine = await Engine().start(nursery)
    engine.status = 200
    options = [f"--probe={engine.url}", "--probe-interval=0.01", "--probe-failures=1"]
    node = await lab.run("--serve", *options, *shell("trap 'echo slowly; sleep 0.5; exit 0' TERM"))
    await node.says("every node is ready")
    await node.child()
    node.signal(signal.SIGTERM)
    await node.says("slowly")
    engine.status = 503
    assert await node.exit_code() == 0


async def test_a_server_that_was_never_ready_can_be_drained(lab):
    url = f"http://127.0.0.1:{lab.reserve_port()}/"
    node = await lab.run("--local", "--nnodes=2", "--serve", f"--probe={url}", *IDLE)
    await node.child(2)
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 0


async def test_a_health_port_in_use_is_an_error_before_anything_starts(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        addr = f"127.0.0.1:{taken.getsockname()[1]}"
        node = await lab.run(f"--health-addr={addr}", "echo", "ran")
        assert await node.exit_code() == 1
    assert f"cannot listen on --health-addr {addr}: Address already in use" in node.err
    assert node.out == ""


async def watch(monkeypatch, answers, startup_timeout=math.inf):
    async def check(url, timeout):
        return answers(trio.current_time())

    monkeypatch.setattr(probe, "check", check)
    settings = ProbeSettings(
        url="", on_workers=False, interval=5, timeout=5, failures=3, startup_timeout=startup_timeout
    )
    health = []
    return await probe.watch(settings, "URL", health.append), health


async def test_startup_has_no_limit_and_only_failures_in_a_row_count(autojump_clock, monkeypatch):
    later = iter([None, "a", "b", None, "c", "d", "e"])
    problem, health = await watch(monkeypatch, lambda now: "loading" if now < 900 else next(later))
    assert problem == "3 probes of URL failed in a row; the last: e"
    assert health == [True, False, False, True, False, False]
    assert 930 <= trio.current_time() <= 931


async def test_the_startup_timeout_names_the_last_problem(autojump_clock, monkeypatch):
    problem, health = await watch(monkeypatch, lambda now: "status 503", startup_timeout=60)
    assert problem == "URL was not ready within --startup-timeout 60: status 503"
    assert (health, trio.current_time()) == ([], 60)


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\n", None),
        (b"HTTP/1.1 302 Found\r\n\r\n", "status 302"),
        (b"SSH-2.0\r\n\r\n", "bad HTTP"),
        (b"HTTP/1.1 200 OK\r\nendless: " + b"x" * 200_000, "bad HTTP"),
        (b"", "the connection closed without an answer"),
        (None, "no answer within 0.05 s"),
    ],
    ids=["hints", "redirect", "not HTTP", "endless", "closed", "hung"],
)
async def test_one_check(nursery, answer, problem):
    async def reply(stream):
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
            if answer is None:
                await trio.sleep_forever()
            await stream.send_all(answer)

    (listener,) = await nursery.start(partial(trio.serve_tcp, reply, 0, host="127.0.0.1"))
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    found = await probe.check(url, 0.05 if answer is None else 60)
    assert (found and found.partition(":")[0]) == problem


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
