"""Faults on request, in real processes."""

import json
import signal

import openai
import pytest

from tests.commands.engine.processes import fetch

pytestmark = pytest.mark.slow


def test_a_rank_that_never_joins_is_named_at_the_deadline(cluster):
    absent = cluster.vllm(1, 2, "--sim-never-join")
    absent.wait_for_log("simulated never-join")
    leader = cluster.vllm(0, 2, "--distributed-timeout-seconds", 0.2)
    assert leader.wait() == 1
    assert "only 0 of 1 workers joined" in leader.log
    assert absent.poll() is None
    absent.send_signal(signal.SIGTERM)
    assert absent.wait() == 0


def test_a_crash_after_requests_fires_only_once_across_rebuilds(cluster):
    faults = {
        "TRIO_REPLICA_SIM_CRASH_AFTER_REQUESTS": "2@1",
        "TRIO_REPLICA_SIM_CRASH_CODE": "9",
        "TRIO_REPLICA_SIM_ONCE": str(cluster.directory / "fired"),
    }
    leader, worker = cluster.replica(2, **faults)
    assert cluster.complete().choices == cluster.complete().choices
    assert [leader.wait(), worker.wait()] == [0, 9]
    assert "rank 1" in leader.log.splitlines()[-1]

    leader, worker = cluster.replica(2, **faults)
    for _ in range(3):
        cluster.complete()
    assert "has fired before" in worker.log


def test_a_crash_on_time_can_strike_while_loading(cluster):
    flags = "--sim-load-time", "inf", "--sim-crash-after", "0.1@0", "--sim-crash-code", 0
    leader, worker = (cluster.vllm(rank, 2, *flags) for rank in range(2))
    assert [leader.wait(), worker.wait()] == [0, 1]
    assert "rank 0" in worker.log.splitlines()[-1]


def test_a_frozen_shard_stalls_generation_while_health_says_200(cluster):
    _, worker = cluster.replica(2, "--sim-freeze-after-requests=1@1", "--sim-silence-timeout=3600")
    cluster.complete()
    worker.wait_for_log("simulated freeze")
    worker.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APITimeoutError):
        cluster.complete(timeout=0.3)
    assert cluster.metric("vllm:generation_tokens_total") == 16
    assert cluster.health() == 200
    status, body = fetch(cluster.port, "/health_generate?timeout_s=0.05")
    assert (status, json.loads(body)["reason"]) == (503, "probe_timeout")
    assert worker.poll() is None


def test_a_frozen_shard_is_lost_by_silence_and_a_leader_can_hang_on_it(cluster):
    leader = cluster.vllm(0, 2, "--sim-silence-timeout", 1, "--sim-hang-on-loss")
    cluster.vllm(1, 2, "--sim-freeze-after-requests", 1)
    cluster.wait_for_health(200)
    cluster.complete()
    leader.wait_for_log("simulated hang-on-loss")
    assert "rank 1" in leader.log.splitlines()[-2]
    assert cluster.health() == 200
    leader.send_signal(signal.SIGTERM)
    assert leader.wait() == 0
