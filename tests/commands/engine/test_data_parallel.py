"""A data-parallel head and its headless workers, in real processes."""

import signal

import pytest

from tests.commands.engine.processes import MODEL

pytestmark = pytest.mark.slow


def start(cluster, *flags):
    return cluster.start(
        *("engine", "serve", MODEL, "-dp", 4, "-dpp", cluster.rendezvous_port),
        *("--host", "127.0.0.1", "--port", cluster.port, "--sim-token-time", 0.001, *flags),
    )


def test_the_head_is_not_ready_until_every_engine_has_joined(cluster):
    head = start(cluster, "-dpl", 1)
    last = start(cluster, "--headless", "-dpr", 3, "-dpl", 1)
    head.wait_for_log("joined: rank 3")
    overlapping = start(cluster, "--headless", "-dpr", 2, "-dpl", 2)
    assert overlapping.wait() == 1
    assert "claims seat 3" in overlapping.log.splitlines()[-1]
    assert cluster.health() is None

    middle = start(cluster, "--headless", "-dpr", 1, "-dpl", 2)
    cluster.wait_for_health(200)
    assert cluster.complete().usage.completion_tokens == 16
    head.send_signal(signal.SIGTERM)
    assert [process.wait() for process in (head, middle, last)] == [0, 0, 0]
    assert "error" not in head.log + middle.log + last.log


def test_a_head_with_no_engine_serves_and_fails_with_its_workers(cluster):
    head = start(cluster, "-dpl", 0)
    workers = [start(cluster, "--headless", "-dpr", first, "-dpl", 2) for first in (0, 2)]
    cluster.wait_for_health(200)
    assert cluster.complete().usage.completion_tokens == 16
    workers[1].send_signal(signal.SIGTERM)
    assert [process.wait() for process in (head, *workers)] == [1, 0, 0]
    assert "SIGTERM on a worker" in head.log.splitlines()[-1]
