"""Scripts that rely on the launcher to host PyTorch's store, as torchrun does."""

import os
import signal

import pytest

from tests.commands.launcher.harness import alive, exit_codes
from tests.commands.launcher.test_store import store_process

pytestmark = pytest.mark.cluster

DIAL = """
import datetime, os, signal, socket, sys, time
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
socket.create_connection((host, port)).close()  # One try, before PyTorch has been imported.
import torch.distributed as dist
store = dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=60))
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


async def start(lab, tmp_path, body, *options):
    script = tmp_path / "job.py"
    script.write_text(DIAL + body)
    flags = ["--nnodes=2", "--master-addr=localhost", f"--master-port={lab.reserve_port()}"]
    flags += [f"--addr={lab.addr}", *options, script]
    return [await lab.run(f"--node-rank={rank}", *flags) for rank in range(2)]


async def test_the_store_is_empty_in_each_attempt_and_outlasts_rank_0(lab, tmp_path):
    body = """
say("rank", rank, "came as number", store.add(f"arrivals of {rank}", 1))
if attempt == 0:
    store.set(f"here {rank}", "")
    store.wait(["here 0", "here 1"])
    sys.exit(3) if rank else time.sleep(600)
if rank == 0:
    store.set("pid", str(os.getpid()))
else:
    pid = int(store.get("pid"))
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.05)
    time.sleep(0.5)
    say("afterwards", store.add("late", 5))
"""
    nodes = await start(lab, tmp_path, body, "--max-restarts=1")
    assert await exit_codes(nodes) == [0, 0]
    assert nodes[0].out == "rank 0 came as number 1\n" * 2
    assert nodes[1].out == "rank 1 came as number 1\n" * 2 + "afterwards 5\n"


async def test_the_store_serves_a_save_after_the_leaders_children_have_gone(lab, tmp_path):
    body = """
def save(*_):
    time.sleep(3)
    say("saved", store.add("shards", 1))
    sys.exit()
if rank:
    signal.signal(signal.SIGTERM, save)
say("up", os.getpid())
time.sleep(600)
"""
    nodes = await start(lab, tmp_path, body, "--grace=300")
    for node in nodes:
        await node.child()
    store = store_process(nodes[0])
    os.kill(store, signal.SIGTERM)  # as when a scheduler signals every process
    nodes[0].signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [143, 143]
    assert "saved 1\n" in nodes[1].out
    assert "keeping PyTorch's store until" in nodes[0].err
    assert not alive(store)


async def test_ctrl_c_ends_the_wait_for_other_nodes_children(lab, tmp_path):
    body = """
if rank:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
say("up", os.getpid())
time.sleep(600)
"""
    nodes = await start(lab, tmp_path, body, "--grace=300")
    for node in nodes:
        await node.child()
    nodes[0].signal(signal.SIGTERM)
    await nodes[0].says("keeping PyTorch's store until")
    nodes[0].signal(signal.SIGINT)
    assert await nodes[0].exit_code() == 143


async def test_a_store_that_dies_is_named_and_replaced(lab, tmp_path):
    body = 'say("up", os.getpid())\ntime.sleep(0 if attempt else 600)'
    nodes = await start(lab, tmp_path, body, "--max-restarts=1")
    for node in nodes:
        await node.child()
    os.kill(store_process(nodes[0]), signal.SIGKILL)
    await nodes[1].says("hosts PyTorch's store has failed: it was killed by SIGKILL")
    assert await exit_codes(nodes) == [0, 0]


async def test_a_frozen_store_does_not_hold_up_a_restart(lab, tmp_path):
    body = 'say("up", os.getpid())\ntime.sleep(0 if attempt else 600)'
    nodes = await start(lab, tmp_path, body, "--max-restarts=1")
    children = [await node.child() for node in nodes]
    frozen = store_process(nodes[0])
    os.kill(frozen, signal.SIGSTOP)
    os.kill(children[1], signal.SIGKILL)
    assert await exit_codes(nodes) == [0, 0]
    assert not alive(frozen)
