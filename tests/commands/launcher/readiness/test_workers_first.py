"""--worker-command, --worker-port, and the placeholders for addresses."""

import shlex
import signal
import socket
from contextlib import suppress

import pytest

from tests.commands.launcher.harness import IDLE, alive, exit_codes, python
from tests.commands.launcher.readiness.engines import once_there_is, server
from tests.commands.launcher.readiness.test_probe import HEALTH, why_not_ready

pytestmark = pytest.mark.slow

# It fails unless every worker is listening by the time that it starts.
DIAL = """
import socket, sys
for endpoint in sys.argv[1].split(","):
    socket.create_connection(endpoint.split(":")).close()
print("reached", sys.argv[1])
"""


def workers(command, port):
    return [f"--worker-command={shlex.join(command)}", f"--worker-port={port}"]


@pytest.fixture
def prefix(lab):
    """The first digits of ten reserved ports."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as anywhere:
            first = anywhere.getsockname()[1] // 10
        with suppress(OSError):
            for port in range(first * 10, first * 10 + 10):
                with socket.socket() as trial:  # This fails if another test has reserved it.
                    trial.bind(("127.0.0.1", port))
                lab.reserve_port(port)
            return first


async def test_the_leader_starts_once_every_worker_accepts(lab, prefix, tmp_path):
    port = f"{prefix}{{node_rank}}"
    worker = server(port, "{node_addr}", once_there_is(tmp_path / "{node_rank}"))
    nodes = await lab.nodes(3, HEALTH, *workers(worker, port), *python(DIAL), "{worker_endpoints}")
    pids = [await node.child() for node in nodes[1:]]
    (tmp_path / "1").touch()
    for node in nodes[:2]:
        await why_not_ready(node, "its child waits for the --worker-port of node 2; on node 2, --w")
    assert (await nodes[0].status())["children"] == []

    (tmp_path / "2").touch()
    assert await exit_codes(nodes) == [0, 0, 0]  # The workers are stopped when the leader is done.
    assert nodes[0].out == f"reached 127.0.0.1:{prefix}1,127.0.0.1:{prefix}2\n"
    assert not any(map(alive, pids))


async def test_each_child_may_have_a_port(lab, prefix):
    port = f"{prefix}${{local_rank}}"
    options = ["--local", "--nnodes=2", "--nproc-per-node=2", *workers(server(port), port)]
    node = await lab.run(*options, *python(DIAL), "{worker_endpoints}")
    assert await node.exit_code() == 0
    assert f"[0] reached 127.0.0.1:{prefix}0,127.0.0.1:{prefix}1\n" in node.out


@pytest.mark.parametrize(("nnodes", "all_of_them"), [(1, "127.0.0.1"), (2, "127.0.0.1,127.0.0.1")])
async def test_addresses_need_no_port(lab, nnodes, all_of_them):
    node = await lab.run("--local", f"--nnodes={nnodes}", "echo", "{node_addr} in {node_addrs}")
    assert await node.exit_code() == 0
    assert node.out.count(f"127.0.0.1 in {all_of_them}\n") == nnodes


async def test_a_worker_script_runs_under_python_with_the_workers_arguments(lab, tmp_path):
    (tmp_path / "my worker.py").write_text("import sys; sys.exit(f'got {sys.argv[1:]}')")
    options = ["--worker-command='my worker.py' {node_rank}", "--worker-args=-x"]
    node = await lab.run("--local", "--nnodes=2", *options, *IDLE, cwd=tmp_path)
    assert await node.exit_code() == 1
    assert "my worker.py (RANK 1" in node.last_words()
    assert "got ['1', '-x']" in node.last_words()


@pytest.mark.parametrize(
    ("worker", "code", "cause"),
    [
        (["true"], 1, "exited with code 0 before its --worker-port had accepted"),
        (["no-such-program"], 127, "no-such-program could not be started"),
        (["sh", "-c", "echo Connection reset by peer >&2; exit 3"], 3, "exited with code 3"),
    ],
)
async def test_a_worker_that_ends_first_fails_all(lab, worker, code, cause):
    node = await lab.run("--local", "--nnodes=2", *workers(worker, lab.reserve_port()), "echo", "a")
    assert await node.exit_code() == code
    assert cause in node.last_words() and node.out == ""
    assert "suspect" not in node.last_words()


async def test_a_worker_that_hangs_before_it_listens_is_a_hang(lab):
    options = ["--local", "--nnodes=2", "--hang-timeout=0.5", *workers(IDLE, lab.reserve_port())]
    node = await lab.run(*options, "echo", "ran")
    assert await node.exit_code() == 1
    assert "the job hangs" in node.last_words() and "RANK 0: not started" in node.last_words()
    assert "ran" not in node.out


async def test_a_port_that_never_opens_is_named(lab):
    port = lab.reserve_port()
    nodes = await lab.nodes(2, *workers(IDLE, port), "--startup-timeout=0.3", "echo", "ran")
    assert await exit_codes(nodes) == [1, 1]
    cause = f"--worker-port at 127.0.0.1:{port} was not ready within --startup-timeout 0.3: nothing"
    assert cause in nodes[0].last_words() and nodes[0].out == ""


async def test_a_server_left_on_a_workers_port_does_not_start_the_leader(lab):
    port = lab.reserve_port()
    leftover = await lab.spawn(server(port))
    await leftover.says("listening")
    node = await lab.run("--local", "--nnodes=2", HEALTH, *workers(IDLE, port), "echo", "ran")
    await why_not_ready(node, f"(pid {leftover.pid}), which was there before our child started")
    assert "ran" not in node.out


async def test_workers_on_one_host_cannot_share_a_port(lab):
    node = await lab.run("--local", "--nnodes=3", *workers(IDLE, lab.reserve_port()), "true")
    assert await node.exit_code() == 1
    assert "would both listen at 127.0.0.1:" in node.err and "up" not in node.out


@pytest.mark.parametrize("signalled", [0, 1])
async def test_a_drain_while_the_leader_waits_starts_nothing_more(lab, signalled):
    nodes = await lab.nodes(2, "--serve", *workers(IDLE, lab.reserve_port()), "echo", "ran")
    await nodes[1].child()
    nodes[signalled].signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [0, 0]
    assert nodes[0].out == ""


@pytest.mark.parametrize(("mode", "code"), [(["--serve"], 0), ([], 143)])
async def test_a_worker_that_is_preempted_while_the_leader_waits_is_replaced(lab, mode, code):
    options = [*mode, "--replace-preempted", *workers(IDLE, lab.reserve_port()), "echo", "ran"]
    leader, worker = await lab.nodes(2, *options)
    await worker.child()
    worker.signal(signal.SIGTERM)
    assert await worker.exit_code() == code
    await leader.says("re-forming to replace the preempted node 1")
    assert leader.out == ""
