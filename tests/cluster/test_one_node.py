"""One line for a job of one node, run on two hosts."""

import sys

import pytest

from tests.commands.launcher.harness import exit_codes

pytestmark = pytest.mark.cluster

C10D = ["--nnodes=1", "--rdzv-backend=c10d"]
TRAIN = ["sh", "-c", "echo training as $RANK"]


async def assert_only_the_first_trains(nodes, why):
    assert await exit_codes(nodes) == [0, 2]
    assert [node.out for node in nodes] == ["training as 0\n", ""]
    assert why in nodes[1].err and "--standalone" in nodes[1].err


@pytest.mark.parametrize("ipv6", [False, True])
@pytest.mark.parametrize("form", ["name", "address", "alias that is loopback at home"])
async def test_only_the_endpoints_host_trains(network, lab, form, ipv6):
    first, second = hosts = network.add_hosts(2, ipv6=ipv6)
    host = {"name": first.name, "address": first.ip}.get(form, "head")
    if host == "head":
        first.set_names({"head": "::1" if ipv6 else "127.0.1.1"})
        second.set_names({"head": first.ip})
    endpoint = f"[{host}]:29400" if ":" in host else f"{host}:29400"
    line = [*C10D, "--rdzv-endpoint", endpoint, *TRAIN]
    nodes = [await lab.spawn(each.launcher(*line)) for each in hosts]
    await assert_only_the_first_trains(nodes, f"{host} is another host")


async def test_among_slurms_tasks_the_endpoint_decides(network, lab):
    hosts = network.add_hosts(2)
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "node[0-1]"}
    line = [*C10D, "--rdzv-endpoint=node1", *TRAIN]
    nodes = [
        await lab.spawn(hosts[task].launcher(*line), env=step | {"SLURM_PROCID": str(task)})
        for task in (1, 0)
    ]
    await assert_only_the_first_trains(nodes, "node1 is another host")


async def test_with_no_name_server_a_host_still_knows_its_own_name(network, lab):
    hosts = network.add_hosts(2)
    for host in hosts:
        host.set_names({})
    nodes = [await lab.spawn(h.launcher(*C10D, "--rdzv-endpoint=node0", *TRAIN)) for h in hosts]
    await assert_only_the_first_trains(nodes, "cannot look up node0")


async def test_a_slow_name_server_is_waited_for(network, lab):
    hosts = network.add_hosts(2)
    for host in hosts:
        host.set_names({"head": hosts[0].ip})
        host.ask_a_dead_name_server_first()
    nodes = [await lab.spawn(h.launcher(*C10D, "--rdzv-endpoint=head", *TRAIN)) for h in hosts]
    await assert_only_the_first_trains(nodes, "head is another host")


async def test_a_launcher_within_a_child_does_not_take_the_outer_address_for_its_own(network, lab):
    inner = [sys.executable, "-m", "trio_replica", "run", "--nnodes=1", *TRAIN]
    line = ["--nnodes=2", "--rank=auto", "--addr=node0", *inner]
    nodes = [await lab.spawn(host.launcher(*line)) for host in network.add_hosts(2)]
    assert await exit_codes(nodes) == [0, 0]
    assert [node.out for node in nodes] == ["training as 0\n"] * 2
