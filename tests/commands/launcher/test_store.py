"""Which lines get a store from the launcher, and what happens if it cannot be had.

`tests/cluster/test_store.py` has the store itself, since that needs PyTorch.
"""

import contextlib
import os
import signal
import socket
import sys

import psutil
import pytest

from tests.commands.launcher.harness import alive, eventually, exit_codes
from trio_replica_commands.launcher.store import Store

SAY = "import os; print('agent', os.environ['TORCHELASTIC_USE_AGENT_STORE'], flush=True)\n"
ADDRESS = "import socket; address = '127.0.0.1', int(os.environ['MASTER_PORT'])\n"
LISTEN = SAY + ADDRESS + "socket.create_server(address)\n"
DIAL = SAY + ADDRESS + "socket.create_connection(address).recv(1)\n"
IDLE = "import time; print('up', flush=True); time.sleep(600)"
NEVER_IMPORTED = "import time; time.sleep(600)"


def store_processes(launcher):
    pids = []
    for process in psutil.Process(launcher.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).endswith("hook/store.py"):
                pids.append(process.pid)
    return pids


def store_process(launcher):
    [store] = store_processes(launcher)
    return store


def with_pytorch(folder, *, version="2.13.0+cpu", on_import=NEVER_IMPORTED):
    """The variables under which Python finds this in place of any real PyTorch."""
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text(on_import)
    (folder / "torch" / "version.py").write_text(f"__version__ = {version!r}")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    "line, env",
    [
        ("--nproc-per-node 1 train.py", {}),
        ("--standalone -m train", {}),
        ("--nnodes 1 train.py", {}),
        ("--rdzv-id 0 train.py", {}),
        ("--master_port 29501 --run-path train", {}),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1 train.py", {}),
        (f"--nproc 2 --no-python {sys.executable} train.py", {}),
        ("--addr 127.0.0.1 --nnodes 2 --rank 0 --nproc-per-node 2 train.py", {}),
        ("train.py", {"PET_NPROC_PER_NODE": "2"}),
    ],
)
def test_a_line_for_torchrun_gets_a_store(invoke, line, env):
    assert invoke(line, env).store_python == sys.executable


@pytest.mark.parametrize(
    "line, env",
    [
        ("train.py", {}),
        ("train.py", {"MASTER_PORT": "29501", "PET_STANDALONE": "0"}),
        ("--addr 127.0.0.1 --nnodes 2 --rank 0 train.py", {}),
        ("--local --nnodes 2 train.py", {}),
        ("--nproc-per-node 2 --no-python sh train.sh", {}),
        ("--nproc-per-node 2 --serve server.py", {}),
        ("--nproc-per-node 2 train.py --port {master_port}", {}),
        ("--nproc-per-node 2 --worker-args=--at={master_endpoint} train.py", {}),
        ("--nproc-per-node 2 train.py", {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}),
    ],
)
def test_any_other_line_keeps_its_port(invoke, line, env):
    assert invoke(line, env).store_python is None


def test_the_store_runs_under_the_childrens_python(invoke):
    job = invoke("--standalone train.py", {"PYTHON_EXEC": "/opt/wrapper"})
    assert job.store_python == "/opt/wrapper"


async def test_a_python_without_pytorch_keeps_its_port(lab, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    python.chmod(0o755)
    (tmp_path / "job.py").write_text(LISTEN)
    node = await lab.run("--standalone", tmp_path / "job.py", env={"PYTHON_EXEC": str(python)})
    assert await node.exit_code() == 0
    assert node.out == "agent False\n"
    assert "PyTorch" not in node.err


async def test_a_pytorch_that_cannot_take_a_socket_keeps_its_port(lab, tmp_path):
    env = with_pytorch(tmp_path, version="2.0.1+cu117")
    node = await lab.run("--standalone", sys.executable, "-c", LISTEN, env=env)
    assert await node.exit_code() == 0
    assert node.out == "agent False\n"


async def test_the_port_accepts_on_every_node_before_the_import_has_ended(lab, tmp_path):
    dial = SAY + ADDRESS + "socket.create_connection(address)\n"
    options = ["--nproc-per-node=1", f"--master-port={lab.reserve_port()}", "--max-restarts=1"]
    crash_once = "raise SystemExit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    command = [sys.executable, "-c", dial + crash_once]
    nodes = await lab.nodes(2, *options, *command, env=with_pytorch(tmp_path))
    assert await exit_codes(nodes) == [0, 0]
    assert all(node.out.endswith("agent True\n") for node in nodes)


async def test_a_check_before_the_attempt_has_the_port_to_itself(lab, tmp_path):
    (tmp_path / "check.py").write_text(LISTEN)
    check = f"--before-attempt={sys.executable} {tmp_path / 'check.py'}"
    command = [sys.executable, "-c", SAY]
    node = await lab.run("--standalone", check, *command, env=with_pytorch(tmp_path))
    assert await node.exit_code() == 0
    assert "agent False" in node.out + node.err
    assert node.out.endswith("agent True\n")


async def test_no_child_dials_another_jobs_store(lab, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        command = [f"--master-port={port}", sys.executable, "-c", SAY]
        nodes = await lab.nodes(2, *command, env=with_pytorch(tmp_path))
        assert await exit_codes(nodes) == [1, 1]
    for node in nodes:
        assert f"store on port {port}: Address already in use; give another port" in node.err
        assert node.out == ""


async def test_a_broken_pytorch_fails_only_a_script_that_dials(lab, tmp_path):
    env = with_pytorch(tmp_path, on_import="import time; time.sleep(1); raise OSError('no\\nlib')")
    wait = f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.02)"
    indifferent = await lab.run("--standalone", sys.executable, "-c", wait, env=env)
    dialling = await lab.run("--standalone", sys.executable, "-c", DIAL, env=env)
    await indifferent.says("cannot host PyTorch's store: OSError: no lib")
    (tmp_path / "go").touch()
    assert await exit_codes([indifferent, dialling]) == [0, 1]
    assert "store has failed: OSError: no lib" in dialling.last_words()


async def test_the_store_goes_with_a_launcher_that_is_killed(lab, tmp_path):
    node = await lab.run("--standalone", sys.executable, "-c", IDLE, env=with_pytorch(tmp_path))
    await node.says("up\n")
    store = store_process(node)
    await node.kill()
    await eventually(lambda: not alive(store))


async def test_a_launcher_that_gives_up_the_lead_ends_its_process(lab, tmp_path):
    port = lab.reserve_port()
    line = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    line += [f"--addr={lab.addr}", sys.executable, "-c", IDLE]
    env = with_pytorch(tmp_path)
    first = await lab.run("--node-rank=1", *line, env=env)
    await eventually(lambda: store_processes(first))
    second = await lab.run("--node-rank=0", *line, env=env)
    await first.says("up\n")
    assert (len(store_processes(first)), len(store_processes(second))) == (0, 1)


async def test_a_process_that_dies_during_a_check_is_replaced_in_time(lab, tmp_path):
    wait = f"echo checking; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    check = f"--before-attempt=sh -c '{wait}'"
    line = ["--standalone", check, sys.executable, "-c", IDLE]
    node = await lab.run(*line, env=with_pytorch(tmp_path))
    await node.says("checking\n")
    dead = store_process(node)
    os.kill(dead, signal.SIGKILL)
    await node.says("cannot host PyTorch's store: it was killed by SIGKILL")
    (tmp_path / "go").touch()
    await node.says("up\n")
    await eventually(lambda: store_processes(node))


async def test_a_process_whose_import_hangs_is_replaced(invoke, tmp_path, nursery, mock_clock):
    mock_clock.rate = 1
    job = invoke("--standalone train.py", with_pytorch(tmp_path))
    store, us = Store(job.store_python, job.command), psutil.Process()
    await nursery.start(store.run)

    async def next_attempt():
        assert await store.prepare(leads=True)
        store.open(0, pytest.fail)
        return store_process(us)

    first = await next_attempt()
    assert await next_attempt() == first  # It may only be slow.
    mock_clock.jump(61)
    assert await next_attempt() != first


async def test_the_leader_keeps_its_store_when_a_spare_arrives(lab, tmp_path):
    line = ["--nproc-per-node=1", "--max-restarts=1", sys.executable, "-c", IDLE]
    env = with_pytorch(tmp_path)
    leader = await lab.node(0, 2, *line, env=env)
    await leader.says("waiting for workers")  # Otherwise an automatic node might take the port.
    await lab.node("auto", 2, *line, env=env)
    await leader.says("up\n")
    store = store_process(leader)
    spare = await lab.node("auto", 2, *line, env=env)
    await spare.says("standing by")
    spare.signal(signal.SIGTERM)
    assert await spare.exit_code() == 0
    assert store_processes(leader) == [store]
