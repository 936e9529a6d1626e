"""One c10d line on every host: who leads, and a spare that takes a lost host's place."""

import pytest

from tests.cluster.training import TRAINING, weights_of
from tests.commands.launcher.harness import alive, eventually, exit_codes

pytestmark = pytest.mark.cluster

SAYS_RANK = ["--no-python", "sh", "-c", "echo RANK $RANK"]
C10D = ["--rdzv-backend=c10d", "--rdzv-id=job"]

# As a Service does, this passes each connection on to node0.
FORWARDER = """
import contextlib, trio
async def copy(source, sink):
    async for data in source:
        await sink.send_all(data)
    await sink.send_eof()
async def forward(near):
    with contextlib.suppress(Exception):
        async with await trio.open_tcp_stream("node0", 29500) as far, trio.open_nursery() as both:
            both.start_soon(copy, near, far)
            both.start_soon(copy, far, near)
trio.run(trio.serve_tcp, forward, 29500)
"""


async def train_up_to_the_gate(lab, hosts, folder):
    """Return the launchers in order of rank, with the spare last, and each one's host."""
    folder.mkdir()
    line = ["--nnodes=4", *C10D, "--rdzv-endpoint=node2:29400", "--max-restarts=1"]
    line += ["--silence-timeout=5", TRAINING, folder]
    host_of = {await lab.spawn(host.launcher(*line)): host for host in hosts}
    places = {node: await node.says(r"as RANK (\d)|standing by as a spare") for node in host_of}
    assert sorted(places.values()) == ["", "0", "1", "2", "3"]
    nodes = sorted(places, key=lambda node: places[node] or "spare")
    assert host_of[nodes[0]].name == "node2"
    for node in nodes[:4]:
        await node.says("at the gate")
    return nodes, host_of


async def test_a_spare_takes_the_rank_of_a_host_that_is_cut_off(network, lab, tmp_path):
    hosts = network.add_hosts(5)
    nodes, _ = await train_up_to_the_gate(lab, hosts, tmp_path / "undisturbed")
    (tmp_path / "undisturbed" / "gate").touch()
    assert await exit_codes(nodes) == [0] * 5
    undisturbed = await weights_of(nodes[:4])
    assert undisturbed[0] == pytest.approx([0, 1, 2, 3], abs=0.1)

    nodes, host_of = await train_up_to_the_gate(lab, hosts, tmp_path / "disturbed")
    lost, spare = nodes[1], nodes.pop()
    network.unplug(host_of[lost])
    (tmp_path / "disturbed" / "gate").touch()  # Every RANK now hangs in its next all_reduce.
    nodes[1] = spare
    assert await exit_codes(nodes) == [0] * 4
    for rank, node in enumerate(nodes):
        assert f"RANK {rank} begins at step 10 " in node.out
    assert await weights_of(nodes) == undisturbed
    assert f"first failure: node 1 ({host_of[lost].name}, " in nodes[0].err
    assert "went silent" in nodes[0].err

    # On its own side of the cut, that node has stopped its child and is looking for the leader.
    await lost.says("restart 1 of 1")
    child = int(await lost.says(r"as pid (\d+)"))
    await eventually(lambda: not alive(child))


async def test_a_host_that_fails_in_every_attempt_gives_its_seat_to_the_spare(
    network, lab, tmp_path
):
    hosts = network.add_hosts(4)

    async def train(folder, bad_host):
        folder.mkdir()
        (folder / "gate").touch()
        line = ["--nnodes=3", *C10D, "--rdzv-endpoint=node0:29400", "--max-restarts=1"]
        nodes = []
        for host in hosts:
            if host is hosts[-1]:  # It comes last, so that it is the spare.
                await nodes[0].says("started .* as RANK 0")
            env = {"HAS_A_BAD_GPU": "1"} if host is bad_host else {}
            nodes.append(await lab.spawn(host.launcher(*line, TRAINING, folder), env=env))
        assert await exit_codes(nodes) == [0] * 4
        return nodes

    undisturbed = await weights_of((await train(tmp_path / "undisturbed", None))[:3])
    assert undisturbed[0] == pytest.approx([0, 1, 2, 3], abs=0.1)
    leader, bad, worker, spare = await train(tmp_path / "disturbed", hosts[1])
    assert "RANK 1 begins at step 10 " in spare.out
    assert await weights_of([leader, spare, worker]) == undisturbed
    assert "this spare was not needed" in bad.err
    for node in leader, worker, spare:
        *_, first, second, third, last = node.err.splitlines()
        for row in first, second:
            assert " node1 " in row and "RANK 1 failed: RuntimeError: CUDA error" in row
        assert third.endswith("succeeded")
        assert last == "  node1 was the cause of 2 attempts, and gave its seat to a spare"


async def test_with_rank_0_on_every_node_the_endpoints_host_leads(network, lab):
    line = ["--nnodes=3", *C10D, "--rdzv-endpoint=node1:29400", "--node-rank=0", *SAYS_RANK]
    first, endpoint, last = network.add_hosts(3)
    early = [await lab.spawn(host.launcher(*line)) for host in (first, last)]
    for node in early:
        await node.says("waiting for workers")
    nodes = [await lab.spawn(endpoint.launcher(*line)), *early]
    assert await exit_codes(nodes) == [0, 0, 0]
    assert [node.out for node in nodes] == ["RANK 0\n", "RANK 1\n", "RANK 2\n"]


async def test_rank_0_leads_behind_a_forwarded_name(network, lab):
    hosts = network.add_hosts(2)
    network.add_host("service").python("-c", FORWARDER)
    line = ["--nnodes=2", *C10D, "--rdzv-endpoint=service:29400"]
    nodes = [
        await lab.spawn(host.launcher(*line, f"--node-rank={rank}", *SAYS_RANK))
        for rank, host in enumerate(hosts)
    ]
    assert await exit_codes(nodes) == [0, 0]
    assert [node.out for node in nodes] == ["RANK 0\n", "RANK 1\n"]
