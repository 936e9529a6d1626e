"""Cables, partitions, loss and delay, with the real kernel's TCP. `-s` shows the timings."""

import time

import pytest

pytestmark = pytest.mark.cluster

SILENCE = 3
ALMOST_A_MIB = 2**20 - 10


def assemble(hosts, **options):
    ranks = [host.rank(rank, len(hosts), **options) for rank, host in enumerate(hosts)]
    for rank in ranks:
        rank.expect("entered")
    return ranks


def everybody(ranks, *command, expect):
    for rank in ranks:
        rank.tell(*command)
    return [rank.expect(expect) for rank in ranks]


def assert_lost(witness, rank, since):
    lost = witness.expect("RankLost")
    assert (lost["rank"], lost["reason"]) == (rank, "silent"), lost
    print(f"rank {rank} was lost after {lost['time'] - since:.1f} s: {lost['detail']}")
    # Left to itself, the kernel would take a quarter of an hour.
    assert 0 < lost["time"] - since < 4 * SILENCE


@pytest.mark.parametrize("victim", [0, 2])
def test_a_pulled_cable_ends_every_rank(network, victim):
    hosts = network.add_hosts(3)
    ranks = assemble(hosts, silence_timeout=SILENCE)
    network.unplug(hosts[victim])
    pulled = time.monotonic()
    for rank in {0, 1, 2} - {victim}:
        assert_lost(ranks[rank], victim, pulled)
    assert ranks[victim].expect("RankLost")["reason"] == "silent"


def test_a_cable_that_is_put_back_in_time_is_forgiven(network):
    hosts = network.add_hosts(2)
    ranks = assemble(hosts)
    network.unplug(hosts[1])
    everybody(ranks, "broadcast", 100, 0, expect="broadcasting")
    time.sleep(2)
    network.plug_in(hosts[1])
    assert all(rank.expect("broadcast")["intact"] for rank in ranks)
    everybody(ranks, "finish", expect="finished")


@pytest.mark.parametrize(("deaf", "unheard"), [(0, 2), (2, 0)])
def test_a_one_way_partition_ends_every_rank(network, deaf, unheard):
    hosts = network.add_hosts(3)
    ranks = assemble(hosts, silence_timeout=SILENCE)
    hosts[deaf].drop_incoming(f"ip saddr {hosts[unheard].ip}")
    cut = time.monotonic()
    leader, bystander, cut_off = (rank.expect("RankLost") for rank in ranks)
    print(f"all had ended after {max(leader['time'], cut_off['time']) - cut:.1f} s")
    # TCP stalls both ways once its acknowledgements stop, so either end may be the first to tell.
    assert leader["rank"] in (0, 2) and leader["reason"] == "silent"
    assert bystander["message"] == leader["message"]
    assert cut_off["rank"] in (0, 2) and cut_off["time"] - cut < 4 * SILENCE


def test_ten_percent_loss_loses_no_rank_and_no_byte(network):
    hosts = network.add_hosts(3)
    for host in hosts:
        host.drop_incoming("numgen random mod 10 0")
    ranks = assemble(hosts, secret="shared")
    began = time.monotonic()
    everybody(ranks, "gather", 30, expect="gathered")
    results = everybody(ranks, "broadcast", ALMOST_A_MIB, 1, expect="broadcast")
    assert all(result["intact"] for result in results)
    time.sleep(12)  # Only heartbeats, for longer than the default silence timeout.
    everybody(ranks, "gather", 1, expect="gathered")
    dropped = sum(host.dropped_packets() for host in hosts)
    print(f"{dropped} packets were dropped in {time.monotonic() - began:.1f} s")
    assert dropped > 0


def test_a_slow_link_loses_no_rank_and_still_reports_a_death(network):
    hosts = network.add_hosts(3)
    network.delay(hosts[0], 100, jitter=30)
    ranks = assemble(hosts, secret="shared", silence_timeout=SILENCE)
    began = time.monotonic()
    everybody(ranks, "gather", 10, expect="gathered")
    each = (time.monotonic() - began) / 10
    assert each > 0.1, "the link is not slow"
    results = everybody(ranks, "broadcast", ALMOST_A_MIB, 1, expect="broadcast")
    assert all(result["intact"] for result in results)
    time.sleep(SILENCE + 1)
    killed = time.monotonic()
    ranks[2].kill()
    losses = [rank.expect("RankLost") for rank in ranks[:2]]
    assert {(lost["rank"], lost["reason"]) for lost in losses} == {(2, "disconnected")}
    print(f"a collective took {each:.2f} s, and news of a death {losses[1]['time'] - killed:.2f} s")


@pytest.mark.parametrize(("excused", "witness"), [(1, 0), (0, 1)])
def test_an_excused_host_may_be_sent_a_mib_but_may_not_vanish(network, excused, witness):
    hosts = network.add_hosts(2)
    ranks = assemble(hosts, silence_timeout=SILENCE)
    sleeper, sender = ranks[excused], ranks[witness]

    def block_and_be_sent_a_mib():
        everybody([sleeper], "broadcast", ALMOST_A_MIB, witness, expect="broadcasting")
        everybody([sleeper], "block", 3600, expect="blocked")
        everybody([sender], "broadcast", ALMOST_A_MIB, witness, expect="broadcasting")

    block_and_be_sent_a_mib()
    time.sleep(2 * SILENCE + 1)
    sleeper.tell("wake")
    assert all(rank.expect("broadcast")["intact"] for rank in ranks)

    block_and_be_sent_a_mib()
    network.unplug(hosts[excused])
    assert_lost(sender, excused, time.monotonic())


def test_a_host_that_vanishes_long_into_its_excuse_is_noticed(network):
    hosts = network.add_hosts(3)
    ranks = assemble(hosts, silence_timeout=SILENCE)
    everybody([ranks[2]], "block", 3600, expect="blocked")
    time.sleep(2 * SILENCE)  # By now nothing is sent to it but keepalive probes.
    hosts[2].drop_incoming("")
    vanished = time.monotonic()
    for witness in ranks[:2]:
        assert_lost(witness, 2, vanished)


def test_a_host_is_watched_even_if_its_excuse_crossed_a_mib_on_the_wire(network):
    hosts = network.add_hosts(2)
    network.delay(hosts[0], 100, jitter=0)
    leader, worker = assemble(hosts, silence_timeout=SILENCE)
    leader.tell("block", 3600)
    worker.tell("broadcast", ALMOST_A_MIB, 1)
    leader.expect("blocked")
    time.sleep(2 * SILENCE)
    network.unplug(hosts[0])
    vanished = time.monotonic()
    assert_lost(worker, 0, vanished)


@pytest.mark.parametrize("same_ip", [False, True])
def test_a_worker_whose_host_vanished_before_assembly_is_replaced(network, same_ip):
    hosts = network.add_hosts(3)
    # A machine that returns at the old address resets the old connection, so nobody need wait.
    options = {"silence_timeout": 3600 if same_ip else SILENCE}
    leader, doomed = (hosts[rank].rank(rank, 3, **options) for rank in (0, 1))
    doomed.expect("Joined")
    network.unplug(hosts[1])
    doomed.kill()
    spare = network.add_host("spare", ip=hosts[1].ip if same_ip else None).rank(1, 3, **options)
    assert leader.expect("Dropped")["host"] == "node1"
    assert leader.expect("Joined")["host"] == "spare"
    everybody([leader, spare, hosts[2].rank(2, 3, **options)], "finish", expect="finished")
