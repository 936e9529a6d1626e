"""What the launcher does and says where a name means loopback."""

import socket
from types import SimpleNamespace

import pytest
import trio

from trio_replica import Joined, Listening
from trio_replica_commands.launcher import network
from trio_replica_commands.launcher.network import interface_variables, interface_with
from trio_replica_commands.launcher.status import NodeStatus
from trio_replica_commands.launcher.supervisor import explain_a_slow_assembly

BOTH = {"GLOO_SOCKET_IFNAME": "to-192.0.2.2", "TP_SOCKET_IFNAME": "to-192.0.2.2"}


class Names(trio.abc.HostnameResolver):
    """A name server that never answers for a name that it does not know."""

    def __init__(self, addresses):
        self._addresses = addresses

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        if (address := self._addresses.get(host.decode())) is None:
            await trio.sleep_forever()
        return [(socket.AF_INET, type, proto, "", (address, port))]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


@pytest.fixture
def worker(monkeypatch):
    """Node 1 of a replica on two hosts, with the addresses 192.0.2.2 and 198.51.100.2."""
    for variable in BOTH:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    monkeypatch.setattr(network, "can_listen_at", lambda address: address != "203.0.113.2")
    monkeypatch.setattr(network, "interface_with", lambda address: f"to-{address}")
    return SimpleNamespace(
        rank=1, nnodes=2, attempt=0, address="192.0.2.2", leader_host="192.0.2.1"
    )


@pytest.mark.parametrize(
    ("own_name", "expected"),
    [("127.0.1.1", BOTH), (None, BOTH), ("203.0.113.2", BOTH), ("198.51.100.2", {})],
    ids=["loopback", "no answer", "not ours", "another network"],
)
async def test_the_default_is_replaced_only_if_wrong(worker, autojump_clock, own_name, expected):
    trio.socket.set_custom_hostname_resolver(Names({"node1": own_name}))
    assert await interface_variables(worker) == expected


async def test_what_the_user_chose_is_kept(worker, monkeypatch):
    trio.socket.set_custom_hostname_resolver(Names({"node1": "127.0.1.1"}))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    variables = await interface_variables(worker, local_addr="198.51.100.2")
    assert variables == {"TP_SOCKET_IFNAME": "to-198.51.100.2"}


async def test_a_choice_of_loopback_across_hosts_is_named(worker, monkeypatch, caplog):
    trio.socket.set_custom_hostname_resolver(Names({"node1": "192.0.2.2"}))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "^lo")
    assert await interface_variables(worker) == {}
    [record] = caplog.records
    assert record.message.startswith("NCCL_SOCKET_IFNAME names loopback, but")


async def test_nodes_on_one_host_stay_on_loopback(worker):
    async def members():
        return [SimpleNamespace(address=worker.address)] * 2

    trio.socket.set_custom_hostname_resolver(Names({"node1": "127.0.1.1"}))
    worker.leader_host, worker.members = worker.address, members
    assert await interface_variables(worker) == {}


def test_an_interface_is_found_by_its_address():
    assert interface_with("127.0.0.1") in ("lo", "lo0")
    assert interface_with("203.0.113.5") is None


@pytest.mark.parametrize(
    ("rank", "host", "event", "hint"),
    [
        (1, "localhost", None, "localhost means this host itself"),
        (1, "twin", None, "twin resolves to 127.0.0.1 here"),
        (0, "localhost", Listening("127.0.0.1", 29600), "listening only on 127.0.0.1:29600"),
        (1, "node0", None, None),
        (1, "unknown", None, None),
        (1, "localhost", Joined(1, "node1", 7), None),
        (0, "twin", Listening("", 29600), None),
    ],
)
async def test_a_node_that_waits_at_loopback_says_so(
    autojump_clock, caplog, rank, host, event, hint
):
    trio.socket.set_custom_hostname_resolver(Names({"twin": "127.0.0.1", "node0": "192.0.2.1"}))
    status = NodeStatus(rank, 3)
    if event:
        status.observe(event)
    await explain_a_slow_assembly(status, host)
    assert [hint in record.message for record in caplog.records] == ([True] if hint else [])
