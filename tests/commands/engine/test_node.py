"""How real engine processes start, stop and fail."""

import http.client
import json
import signal
import socket
import sysconfig
from contextlib import closing
from pathlib import Path

import openai
import pytest
import trustme

from tests.commands.engine.processes import MODEL, Process, fetch

pytestmark = pytest.mark.slow


def test_the_port_opens_only_when_every_rank_has_joined_and_loaded(cluster):
    leader = cluster.vllm(0, 2, "-ep", "--enforce-eager", "--hf-token=hush", "-ep")
    stranger = cluster.vllm(1, 2, model="other/model")
    assert stranger.wait() == 1
    assert "demo/model" in stranger.log and "other/model" in stranger.log
    assert cluster.health() is None

    worker = cluster.vllm(1, 2, TRIO_REPLICA_SIM_LOAD_TIME="inf@1")
    leader.wait_for_log("rank 0 has loaded")
    assert cluster.health() is None
    leader.send_signal(signal.SIGTERM)
    assert [leader.wait(), worker.wait()] == [-signal.SIGINT, 0]
    assert "serves the API" not in leader.log
    assert leader.log.count("ignoring") == 1
    assert "ignoring -ep --enforce-eager --hf-token\n" in leader.log


def test_a_lost_shard_breaks_streams_closes_the_port_and_is_named_by_all(cluster):
    leader, bystander, victim = cluster.replica(3)
    stream = cluster.endless_stream()
    with socket.create_connection(("127.0.0.1", cluster.port)) as whole:
        body = b'{"prompt": "x", "max_tokens": 32000}'
        whole.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 36\r\n\r\n" + body)
        cluster.wait_for_metric("vllm:num_requests_running", 2)
        victim.kill()
        assert whole.recv(4096).startswith(b"HTTP/1.1 500")
    with pytest.raises(openai.APIError, match="rank 2"):
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    for survivor in leader, bystander:
        assert survivor.wait() == 0  # vLLM hides the failure
        assert "rank 2" in survivor.log.splitlines()[-1]
    assert cluster.health() is None


def test_a_lost_leader_breaks_streams_and_ends_the_workers(cluster):
    leader, worker = cluster.replica(2)
    stream = cluster.endless_stream()
    leader.kill()
    with pytest.raises(openai.APIConnectionError):
        list(stream)
    assert worker.wait() == 0
    assert "rank 0" in worker.log.splitlines()[-1]


def test_vllm_drains_when_given_time_and_its_health_does_not_show_it(cluster):
    ranks = cluster.replica(2, "--max-num-seqs", 1, "--shutdown-timeout", 60)
    blocker = cluster.endless_stream()
    queued = cluster.complete(stream=True, max_tokens=20)
    ranks[0].send_signal(signal.SIGTERM)
    cluster.wait_for_drain()
    ranks[0].send_signal(signal.SIGINT)  # a further signal changes nothing
    assert cluster.health() == 200
    with pytest.raises(openai.InternalServerError, match="shutting down") as caught:
        cluster.complete()
    assert caught.value.status_code == 500
    blocker.close()
    assert [chunk.choices[0].finish_reason for chunk in queued] == [None] * 19 + ["length"]
    assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize(("flags", "seconds"), [([], "0"), (["--shutdown-timeout", 0.1], "0.1")])
def test_vllm_aborts_what_outlasts_its_timeout_and_still_exits_with_0(cluster, flags, seconds):
    (engine,) = cluster.replica(1, *flags)
    body = b'{"prompt": "x", "max_tokens": 32000, "stream": true}'
    with closing(http.client.HTTPConnection("127.0.0.1", cluster.port)) as client:
        client.request("POST", "/v1/completions", body)
        response = client.getresponse()
        engine.send_signal(signal.SIGTERM)
        *_, last, done = response.read().removesuffix(b"\n\n").split(b"\n\n")
    error = json.loads(last.removeprefix(b"data: "))["error"]
    assert (error["code"], error["type"], done) == (500, "InternalServerError", b"data: [DONE]")
    assert f"outlasted --shutdown-timeout ({seconds} s)" in error["message"]
    assert engine.wait() == 0


def test_sigterm_on_a_worker_is_a_loss(cluster):
    leader, worker = cluster.replica(2)
    worker.send_signal(signal.SIGTERM)
    assert [leader.wait(), worker.wait()] == [0, 0]
    assert "SIGTERM on a worker" in leader.log


def test_a_taken_http_port_ends_every_rank(cluster):
    with socket.create_server(("127.0.0.1", cluster.port)):
        ranks = [cluster.vllm(0, 2), cluster.vllm(1, 2)]
        assert ranks[0].wait() == 1
        for rank in ranks:
            rank.wait()
            assert f"cannot serve the API on 127.0.0.1:{cluster.port}" in rank.log


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--sim-kill-after-drain"], -9)])
def test_sglang_takes_requests_while_it_drains_and_its_worker_waits(cluster, flags, code):
    port = cluster.reserve_port()
    leader, worker = cluster.sglang(0, 2, cluster.port, *flags), cluster.sglang(1, 2, port, *flags)
    cluster.wait_for_health(200, port)
    leader.wait_for_log("serves the API")
    blocker = cluster.endless_stream()
    worker.send_signal(signal.SIGTERM)
    worker.wait_for_log("ignoring SIGTERM")
    leader.send_signal(signal.SIGTERM)
    leader.wait_for_log("is draining")
    assert [cluster.health(), cluster.health(port)] == [503, 200]
    late = cluster.complete(stream=True, max_tokens=50)
    blocker.close()
    assert [chunk.choices[0].finish_reason for chunk in late][-1] == "length"
    assert [leader.wait(), worker.wait()] == [code, 0]


def test_a_second_sigint_cuts_sglangs_drain_short(cluster):
    engine = cluster.sglang(0, 1, cluster.port)
    engine.wait_for_log("serves the API")
    stream = cluster.endless_stream()
    engine.send_signal(signal.SIGINT)
    engine.wait_for_log("is draining")
    engine.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIConnectionError):
        list(stream)
    assert engine.wait() == 0


def test_sglang_does_not_drain_after_a_health_check_that_timed_out(cluster):
    flags = "--sim-token-time", "inf"
    engine = cluster.sglang(0, 1, cluster.port, *flags, SGLANG_HEALTH_CHECK_TIMEOUT="0.1")
    engine.wait_for_log("serves the API")
    with cluster.complete(stream=True):
        assert cluster.health() == fetch(cluster.port, "/ready")[0] == 503
        engine.send_signal(signal.SIGTERM)
        assert engine.wait() == 0
    assert "aborted 1 unfinished sequences: the last health check timed out" in engine.log


def test_sglang_kills_itself_after_a_loss_and_its_worker_serves_only_health(cluster):
    port = cluster.reserve_port()
    worker = cluster.sglang(1, 2, port)
    cluster.wait_for_health(503, port)
    leader = cluster.sglang(0, 2, cluster.port)
    cluster.wait_for_health(200, port)
    assert fetch(port, "/health_generate")[0] == 200
    assert fetch(port, "/v1/models")[0] == fetch(port, "/metrics")[0] == 404

    leader.wait_for_log("serves the API")
    status, body = fetch(cluster.port, "/metrics")
    assert status == 404 and b"--enable-metrics" in body
    stream = cluster.endless_stream()
    worker.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIConnectionError):
        list(stream)
    assert [leader.wait(), worker.wait()] == [-signal.SIGKILL, -signal.SIGINT]
    assert "rank 1" in leader.log.splitlines()[-1]


def test_a_scheduler_places_the_ranks_and_the_text_does_not_depend_on_their_number(cluster):
    command = "engine", "demo/model", "--host", "127.0.0.1", "--port", cluster.port
    texts = []
    for nnodes in 1, 2:
        variables = {
            "LWS_GROUP_SIZE": "2",
            "LWS_LEADER_ADDRESS": "127.0.0.1",
            "TRIO_REPLICA_ADDR": f"127.0.0.1:{cluster.rendezvous_port}",
        }
        ranks = [
            cluster.start(
                *command, **(variables | {"LWS_WORKER_INDEX": str(rank)}) if nnodes > 1 else {}
            )
            for rank in range(nnodes)
        ]
        cluster.wait_for_health(200)
        texts.append(cluster.complete(max_tokens=4).choices[0].text)
        ranks[0].send_signal(signal.SIGTERM)
        assert [rank.wait() for rank in ranks] == [0] * nnodes
    assert texts[0] == texts[1]


def test_a_link_named_vllm_takes_vllms_own_line(cluster):
    link = cluster.directory / "vllm"
    link.symlink_to(Path(sysconfig.get_path("scripts"), "trio-replica"))
    line = [link, "serve", MODEL, "--host", "127.0.0.1", "--port", str(cluster.port)]
    engine = Process(line, cluster.directory / "vllm.log", {})
    cluster.callback(engine.kill)
    engine.wait_for_log("serves the API")
    assert cluster.complete(max_tokens=1).usage.completion_tokens == 1


def test_ranks_can_require_tls_and_a_secret(cluster):
    authority, files = trustme.CA(), cluster.directory
    authority.cert_pem.write_to_path(files / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files / "cert")
    (files / "secret").write_text("hush")
    cluster.vllm(0, 2, "--tls-cert", files / "cert", "--secret-file", files / "secret")
    cluster.vllm(1, 2, "--tls-ca", files / "ca", TRIO_REPLICA_SECRET="hush")
    cluster.wait_for_health(200)
    assert cluster.chat().choices[0].finish_reason == "stop"
