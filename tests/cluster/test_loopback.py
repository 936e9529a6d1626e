"""Jobs on several hosts, where a name or an address means loopback or is not the leader's own."""

import json
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster


def launch(host, *arguments):
    return host.python("-m", "trio_replica", "run", "--timeout=40", *arguments)


def report(*variables):
    """A command that reports these variables as `Process.expect` reads them."""
    values = f"{{name: os.environ.get(name) for name in {variables!r}}}"
    code = f"import json, os; print(json.dumps({{'what': 'environ'}} | {values}))"
    return [sys.executable, "-IS", "-c", code]


def name_as_debian_does(hosts):
    for host in hosts:
        host.set_names({other.name: other.ip for other in hosts} | {host.name: "127.0.1.1"})


def test_gloo_trains_on_hosts_whose_own_names_mean_loopback(network, tmp_path):
    hosts = network.add_hosts(2)
    name_as_debian_does(hosts)
    flags = ["--nnodes=2", "--rdzv_backend=c10d", "--rdzv_endpoint=node0"]
    script = Path(__file__).with_name("gloo_training.py")
    nodes = [launch(host, *flags, script, tmp_path) for host in hosts]
    assert [node.wait() for node in nodes] == [0, 0]
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    assert first["weights"] == second["weights"] == pytest.approx([0, 1, 2, 3], abs=0.3)
    assert first["environ"]["MASTER_ADDR"] == second["environ"]["MASTER_ADDR"] == hosts[0].ip


@pytest.mark.parametrize("ipv6", [False, True])
def test_an_interface_is_named_only_where_the_default_is_wrong(network, ipv6):
    leader, unnamed, sound = network.add_hosts(3, ipv6=ipv6)
    leader.set_names({"node0": "::1" if ipv6 else "127.0.1.1"})
    unnamed.set_names({"node0": leader.ip})
    command = report("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    # Node 1 shares the leader's host, and so meets it over loopback.
    nodes = [
        launch(host, "--addr=node0", "--nnodes=4", f"--rank={rank}", *command)
        for rank, host in enumerate([leader, leader, unnamed, sound])
    ]
    seen = [node.expect("environ") for node in nodes]
    assert [each["GLOO_SOCKET_IFNAME"] for each in seen] == ["eth0", "eth0", "eth0", None]
    assert {each["NCCL_SOCKET_IFNAME"] for each in seen} == {None}


def test_the_leader_may_be_told_localhost(network):
    leader, worker = network.add_hosts(2)
    command = ["--nnodes=2", *report("MASTER_ADDR")]
    nodes = [
        launch(leader, "--node_rank=0", "--master_addr=localhost", *command),
        launch(worker, "--node_rank=1", f"--master_addr={leader.ip}", *command),
    ]
    assert [node.expect("environ")["MASTER_ADDR"] for node in nodes] == [leader.ip] * 2


def test_the_leaders_address_may_be_a_floating_one(network):
    leader, worker = network.add_hosts(2)
    floating = "198.51.100.1"
    worker.ip_commands(f"route add {floating} via {leader.ip}")
    chain = f"type nat hook prerouting priority -100; ip daddr {floating} dnat to {leader.ip};"
    leader.run("nft", "-f", "-", input=f"table ip cloud {{\nchain floating {{ {chain} }}\n}}\n")
    command = ["--nnodes=2", f"--master_addr={floating}", *report("MASTER_ADDR")]
    nodes = [launch(host, f"--node_rank={n}", *command) for n, host in enumerate([leader, worker])]
    assert [node.expect("environ")["MASTER_ADDR"] for node in nodes] == [leader.ip, floating]
