"""Addresses and channels between hosts, with the real kernel's buffers. `-s` shows the timings."""

import time

import pytest

from tests.cluster.namespaces import entered

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("ipv6", [False, True])
def test_every_rank_has_an_address_that_the_others_can_reach(network, ipv6):
    first, second = network.add_hosts(2, ipv6=ipv6)
    first.set_names({"node0": "::1" if ipv6 else "127.0.1.1"})  # As Debian has it.
    ranks = entered([first.rank(0, 3), first.rank(1, 3), second.rank(2, 3)])
    expected = [first.ip, first.ip, second.ip]
    for rank, address in zip(ranks, expected, strict=True):
        rank.tell("members")
        told = rank.expect("members")
        assert (told["own"], told["listed"]) == (address, expected)


@pytest.mark.parametrize("size", [1, 5000, 1_000_000])
def test_a_flood_does_not_make_a_blocked_rank_look_dead_nor_hide_its_death(network, size):
    hosts = network.add_hosts(2)
    leader, blocked = entered([host.rank(n, 2, silence_timeout=2) for n, host in enumerate(hosts)])
    blocked.tell("block", 600)
    blocked.expect("blocked")
    leader.tell("flood", size)
    time.sleep(5)
    unplugged = time.monotonic()
    network.unplug(hosts[1])
    lost = leader.expect("RankLost")
    assert (lost["rank"], lost["reason"]) == (1, "silent")
    assert lost["time"] > unplugged


@pytest.mark.parametrize("stalls", [False, True])
def test_the_verdict_gets_through_a_flood_on_a_thin_link(network, stalls):
    hosts = network.add_hosts(3)
    hosts[0].limit_sending("2mbit")
    ranks = leader, culprit, flooded = entered([host.rank(n, 3) for n, host in enumerate(hosts)])
    flooded.tell("drain")
    leader.tell("flood", 1_000_000)
    time.sleep(0.5)
    if stalls:
        flooded.tell("stall", 3)
        flooded.expect("stalled")
        time.sleep(0.5)
    began = time.monotonic()
    culprit.tell("fail", "out of memory")
    losses = [rank.expect("RankLost") for rank in ranks]
    assert [(lost["rank"], lost["reason"]) for lost in losses] == [(1, "raised")] * 3
    print(f"the flooded rank knew after {losses[2]['time'] - began:.2f} s")
