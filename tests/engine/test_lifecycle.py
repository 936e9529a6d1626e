"""How real engine processes start, stop and fail."""

import signal
import socket

import openai
import pytest
import trustme

from tests.engine.processes import fetch

pytestmark = pytest.mark.slow


def test_the_port_opens_only_when_every_rank_has_joined_and_loaded(cluster):
    leader = cluster.vllm(0, 2, "-tp", 2, "--enforce-eager", "--hf-token=hush", "-tp", 2)
    stranger = cluster.vllm(1, 2, model="other/model")
    assert stranger.wait() == 1
    assert "demo/model" in stranger.log and "other/model" in stranger.log
    assert cluster.health() is None

    worker = cluster.vllm(1, 2, TRIO_REPLICA_SIM_LOAD_TIME="inf@1")
    leader.wait_for_log("rank 0 has loaded")
    assert cluster.health() is None
    leader.send_signal(signal.SIGTERM)
    assert [leader.wait(), worker.wait()] == [0, 0]
    assert "serves the API" not in leader.log
    assert leader.log.count("ignoring") == 1
    assert "ignoring -tp --enforce-eager --hf-token\n" in leader.log


def test_a_lost_shard_breaks_streams_closes_the_port_and_is_named_by_all(cluster):
    leader, bystander, victim = cluster.replica(3)
    stream = cluster.endless_stream()
    with socket.create_connection(("127.0.0.1", cluster.port)) as whole:
        body = b'{"prompt": "x", "max_tokens": 32000}'
        whole.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 36\r\n\r\n" + body)
        cluster.wait_for_metric("vllm:num_requests_running", 2)
        victim.kill()
        assert whole.recv(4096).startswith(b"HTTP/1.1 503")
    with pytest.raises(openai.APIError, match="rank 2"):
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    for survivor in leader, bystander:
        assert survivor.wait() == 1
        assert "rank 2" in survivor.log.splitlines()[-1]
    assert cluster.health() is None


def test_a_lost_leader_breaks_streams_and_ends_the_workers(cluster):
    leader, worker = cluster.replica(2)
    stream = cluster.endless_stream()
    leader.kill()
    with pytest.raises(openai.APIConnectionError):
        list(stream)
    assert worker.wait() == 1
    assert "rank 0" in worker.log.splitlines()[-1]


def test_sigterm_on_the_leader_drains_and_ends_every_rank_with_0(cluster):
    ranks = cluster.replica(2, "--max-num-seqs", 1)
    blocker = cluster.endless_stream()
    queued = cluster.complete(stream=True, max_tokens=20)
    ranks[0].send_signal(signal.SIGTERM)
    cluster.wait_for_health(503)
    ranks[0].send_signal(signal.SIGTERM)  # supervisors repeat themselves
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        cluster.complete()
    blocker.close()
    assert [chunk.choices[0].finish_reason for chunk in queued] == [None] * 19 + ["length"]
    assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize(
    ("flags", "message", "code"),
    [([], "SIGINT cut the drain short", 130), (["--shutdown-timeout", 0], "outlasted", 1)],
)
def test_a_drain_that_is_cut_short_is_a_failure(cluster, flags, message, code):
    (engine,) = cluster.replica(1, *flags)
    stream = cluster.endless_stream()
    engine.send_signal(signal.SIGINT)
    if not flags:
        cluster.wait_for_health(503)
        engine.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match=message):
        list(stream)
    assert engine.wait() == code


def test_sigterm_on_a_worker_is_a_loss(cluster):
    leader, worker = cluster.replica(2)
    worker.send_signal(signal.SIGTERM)
    assert [leader.wait(), worker.wait()] == [1, 143]
    assert "SIGTERM on a worker" in leader.log


def test_a_taken_http_port_fails_every_rank(cluster):
    with socket.create_server(("127.0.0.1", cluster.port)):
        for rank in [cluster.vllm(0, 2), cluster.vllm(1, 2)]:
            assert rank.wait() == 1
            assert f"cannot serve the API on 127.0.0.1:{cluster.port}" in rank.log


def test_an_sglang_worker_answers_health_truthfully_and_nothing_else(cluster):
    port = cluster.reserve_port()
    worker = cluster.sglang(1, 2, port, "--sim-hang-on-loss")
    cluster.wait_for_health(503, port)
    leader = cluster.sglang(0, 2, cluster.port)
    cluster.wait_for_health(200, port)
    cluster.wait_for_health(200)
    assert fetch(port, "/health_generate")[0] == fetch(cluster.port, "/health_generate")[0] == 200
    assert fetch(port, "/v1/models")[0] == fetch(port, "/metrics")[0] == 404

    cluster.endless_stream()
    leader.send_signal(signal.SIGTERM)
    cluster.wait_for_health(503, port)

    leader.kill()
    worker.wait_for_log("simulated hang-on-loss")
    status, body = fetch(port, "/health")
    assert status == 503 and b"rank 0" in body
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 1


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


def test_ranks_can_require_tls_and_a_secret(cluster):
    authority, files = trustme.CA(), cluster.directory
    authority.cert_pem.write_to_path(files / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files / "cert")
    (files / "secret").write_text("hush")
    cluster.vllm(0, 2, "--tls-cert", files / "cert", "--secret-file", files / "secret")
    cluster.vllm(1, 2, "--tls-ca", files / "ca", TRIO_REPLICA_SECRET="hush")
    cluster.wait_for_health(200)
    assert cluster.chat().choices[0].finish_reason == "stop"
