"""A stalled rank, a thin link and a slow resolver, with the real kernel. `-s` shows the timings."""

import time

import pytest

from tests.cluster.namespaces import entered

pytestmark = pytest.mark.cluster


def test_a_stalled_worker_gets_the_verdict_behind_a_large_result(network):
    hosts = network.add_hosts(3)
    leader, culprit, stalled = entered([host.rank(n, 3) for n, host in enumerate(hosts)])
    for worker in culprit, stalled:
        worker.tell("broadcast", 300_000, 0)
        worker.expect("broadcasting")
    stalled.tell("stall", 4)
    stalled.expect("stalled")
    leader.tell("broadcast", 300_000, 0)
    culprit.expect("broadcast")
    culprit.tell("fail", "out of memory")
    losses = [rank.expect("RankLost") for rank in (leader, culprit, stalled)]
    assert [(lost["rank"], lost["reason"]) for lost in losses] == [(1, "raised")] * 3
    print(f"the stalled worker cost the leader {losses[0]['time'] - losses[1]['time']:.2f} s")


def test_workers_behind_one_thin_link_all_hear_of_the_shutdown(network):
    first, others = network.add_hosts(2)
    first.limit_sending("100mbit")
    ranks = entered([(others if n else first).rank(n, 33) for n in range(33)])
    for rank in ranks:
        rank.tell("broadcast", 1_000_000, 0)
    began = ranks[0].expect("broadcast")["time"]
    ranks[0].tell("shutdown")
    ends = [rank.expect("finished")["time"] for rank in ranks]
    print(f"the leader's goodbye took {ends[0] - began:.1f} s")


def test_so_does_one_whose_packets_are_lost_while_anothers_get_through(network):
    hosts = network.add_hosts(3)
    hosts[0].limit_sending("2mbit")
    leader, _, unlucky = ranks = entered([host.rank(n, 3) for n, host in enumerate(hosts)])
    hosts[2].drop_incoming("meta length > 1000")  # As a full queue does.
    for rank in ranks:
        rank.tell("broadcast", 700_000, 0)
    leader.expect("broadcast")
    leader.tell("shutdown")
    time.sleep(1.1)
    unlucky.tell("members")  # Like a beat, this would reset a connection that the leader closed.
    assert hosts[2].dropped_packets()
    hosts[2].run("nft", "flush", "ruleset")
    for rank in ranks:
        assert rank.expect("Ended")["ending"]["kind"] == "shutdown"
        rank.expect("finished")


def test_a_shutdown_waits_for_a_leader_that_announced_its_silence(network):
    leader, worker = entered([host.rank(n, 2) for n, host in enumerate(network.add_hosts(2))])
    leader.tell("block", 60)
    leader.expect("blocked")
    worker.tell("shutdown")
    time.sleep(2)
    leader.tell("wake")
    for rank in leader, worker:
        assert rank.expect("Ended")["ending"]["kind"] == "shutdown"
        rank.expect("finished")


def test_a_worker_joins_although_each_lookup_takes_over_five_seconds(network):
    hosts = network.add_hosts(2)
    hosts[1].ask_a_dead_name_server_first()
    began = time.monotonic()
    entered([host.rank(n, 2, timeout=30) for n, host in enumerate(hosts)])
    assert time.monotonic() - began > 5  # Or the lookup was not slow, and this shows nothing.
