"""Finding and joining a leader on another host."""

import sys
import time

import pytest

pytestmark = pytest.mark.cluster


def finish(ranks):
    for rank in ranks:
        rank.tell("finish")
    for rank in ranks:
        rank.expect("finished")


@pytest.mark.parametrize("addr", ["node0", "[2001:db8::1]:29600"])
def test_ipv6_only(network, addr):
    hosts = network.add_hosts(3, ipv6=True)
    ranks = [host.rank(rank, 3, addr) for rank, host in enumerate(hosts)]
    assert {rank.expect("entered")["leader_host"] for rank in ranks} == {hosts[0].ip}
    finish(ranks)


MEET_AT_MASTER_ADDR = """
import json, os, socket, time
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    socket.create_server(master).accept()
else:
    while socket.socket().connect_ex(master):
        time.sleep(0.05)
print(json.dumps({"what": "met", "at": master[0]}))
"""


def test_a_leader_whose_name_is_loopback_at_home_is_reached_by_workers_and_children(network):
    hosts = network.add_hosts(2)
    hosts[0].set_names({"node0": "127.0.1.1"})
    run = ["-m", "trio_replica", "run", "--addr", "node0", "--nnodes", 2, "--rank"]
    child = ["--", sys.executable, "-c", MEET_AT_MASTER_ADDR]
    launchers = [host.python(*run, rank, *child) for rank, host in enumerate(hosts)]
    assert [launcher.expect("met")["at"] for launcher in launchers] == [hosts[0].ip] * 2
    assert [launcher.wait() for launcher in launchers] == [0, 0]


CROWD = """
import json, resource, sys, trio
from trio_replica import open_replica

first, last, nnodes = map(int, sys.argv[1:])
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (hard if first else 1024, hard))

async def take_part(rank):
    async with open_replica("192.0.2.1", rank=rank, nnodes=nnodes, secret="shared") as replica:
        assert await replica.broadcast(rank) == 0
        await replica.finish()

async def main():
    async with trio.open_nursery() as nursery:
        for rank in range(first, last + 1):
            nursery.start_soon(take_part, rank)

print(json.dumps({"what": "ready"}), flush=True)
input()
trio.run(main)
print(json.dumps({"what": "finished"}))
"""


def test_thousands_that_dial_at_once_all_join(network):
    shares = [(0, 0), (1, 1000), (1001, 2000), (2001, 3000)]
    crowds = [
        host.python("-c", CROWD, first, last, 3001)
        for host, (first, last) in zip(network.add_hosts(4), shares, strict=True)
    ]
    for crowd in crowds:
        crowd.expect("ready")
    began = time.monotonic()
    finish(crowds)
    print(f"3,000 workers joined and finished in {time.monotonic() - began:.1f} s")


CLUSTER_NAME = "leader-0.llm.default.svc.cluster.local"


def test_a_cluster_name_that_never_resolves_points_to_the_service(network):
    worker = network.add_host("node1").rank(1, 2, CLUSTER_NAME, timeout=2)
    message = worker.expect("LeaderUnreachable")["message"]
    assert f"looking up {CLUSTER_NAME}" in message
    assert "publishNotReadyAddresses" in message


def test_a_name_that_resolves_late_and_wrongly_at_first_is_followed(network):
    hosts = network.add_hosts(3)
    ranks = [hosts[rank].rank(rank, 2, CLUSTER_NAME) for rank in (0, 1)]
    ranks[1].expect("Waiting")
    hosts[1].set_names({CLUSTER_NAME: hosts[2].ip})
    ranks[1].expect("Waiting")
    hosts[1].set_names({CLUSTER_NAME: hosts[0].ip})
    finish(ranks)


@pytest.mark.parametrize("guess", [None, "a guess"])
def test_a_stranger_can_neither_join_nor_pose_as_the_leader(network, guess):
    hosts, stranger = network.add_hosts(2), network.add_host("stranger")
    leader, poser = (
        hosts[0].rank(0, 2, secret="shared"),
        stranger.rank(0, 2, "stranger", secret=guess),
    )
    intruder, misled = (
        stranger.rank(1, 2, secret=guess),
        hosts[1].rank(1, 2, "stranger", secret="shared"),
    )
    for dialler in intruder, misled:
        assert dialler.expect("JoinRefused")["reason"] == "secret"
    assert leader.expect("Refused")["host"] == stranger.ip
    poser.expect("Refused")
    finish([leader, hosts[1].rank(1, 2, secret="shared")])
    assert [seen["host"] for seen in leader.seen if seen["what"] == "Joined"] == ["node1"]
