"""The engine under `trio-replica run --serve --probe`, a launcher on each node."""

import signal

import pytest

from tests.commands.engine.processes import MODEL, TRIO_REPLICA, fetch, wait_until

pytestmark = pytest.mark.slow


def test_sigterm_to_a_workers_launcher_in_mid_stream_loses_no_request(cluster):
    health_port = cluster.reserve_port()
    launchers = [
        cluster.start(
            *("run", "--addr", f"127.0.0.1:{cluster.rendezvous_port}", "--nnodes", 3),
            *("--rank", rank, "--serve", "--probe", f"http://127.0.0.1:{cluster.port}/health"),
            *(["--health-addr", f"127.0.0.1:{health_port}"] if rank == 0 else []),
            *("--probe-interval", 0.1, "--worker-args=--headless", "--"),
            *(*TRIO_REPLICA, "engine", "serve", MODEL, "--nnodes", "{nnodes}"),
            *("--node-rank", "{node_rank}", "--master-addr", "{master_addr}"),
            *("--master-port", "{master_port}", "--host", "127.0.0.1", "--port", cluster.port),
            *("--shutdown-timeout", 60, "--max-num-seqs", 4, "--sim-token-time", 0.001),
        )
        for rank in range(3)
    ]
    wait_until(lambda: fetch(health_port, "/readyz")[0] == 200, cluster.logs)
    expected = cluster.complete(max_tokens=30).choices[0].text

    # These hold every slot, so that the others are surely unfinished when the signal lands.
    blockers = [cluster.endless_stream() for _ in range(4)]
    streams = [cluster.complete(max_tokens=30, stream=True) for _ in range(12)]
    launchers[2].send_signal(signal.SIGTERM)
    cluster.wait_for_drain()
    assert fetch(health_port, "/readyz")[0] == 503
    for blocker in blockers:
        assert all(next(blocker).choices[0].finish_reason is None for _ in range(50))
        blocker.close()

    for stream in streams:
        assert "".join(chunk.choices[0].text for chunk in stream) == expected
    assert [launcher.wait() for launcher in launchers] == [0, 0, 0], cluster.logs()
