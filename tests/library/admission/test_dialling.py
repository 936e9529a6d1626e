"""One deadline covers the lookup, the dial and the handshake, and names the last real cause."""

import itertools
import socket

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import ASSEMBLED, HOP, Rank, finish, results, seeded, simulate
from trio_replica import LeaderUnreachable, open_replica, query_status
from trio_replica._net.seam import simulated_network

pytestmark = seeded


async def test_pauses_start_short_and_never_exceed_a_quarter_second(autojump_clock):
    async with simulate(2) as sim:
        worker = Rank(sim, 1, timeout=10)
        message = str(await worker.raises(LeaderUnreachable))
        dials = [entry.time for entry in sim.trace if entry.kind == "refuse"]
    pauses = [round(b - a - 2 * HOP, 6) for a, b in itertools.pairwise(dials)]
    assert 0 < pauses[0] <= 0.01
    assert max(pauses) == pauses[-1] == 0.25
    assert worker.left_at == 10
    assert "could not reach the leader at node0:29600: " in message
    assert "Connection refused" in message


async def test_a_late_leader_is_found_within_one_pause(autojump_clock):
    async with simulate(2) as sim:
        worker = Rank(sim, 1, finish)
        await trio.sleep(20)
        await results([Rank(sim, 0, finish), worker])
    assert 20 < worker.entered_at <= 20 + 0.25 + ASSEMBLED + HOP


@pytest.mark.parametrize(("fault", "timeout"), [("partition", 12), ("power_off", 120)])
async def test_a_host_that_never_answers_is_named_as_such(autojump_clock, fault, timeout):
    """From the fourth dial on, each cancels an earlier one in the middle of connecting."""
    async with simulate(2) as sim:
        if fault == "partition":
            sim.partition([0], [1])
        else:
            Rank(sim, 0).node.power_off()
        worker = Rank(sim, 1, timeout=timeout)
        assert "no answer" in str(await worker.raises(LeaderUnreachable))
    assert worker.left_at == timeout


async def test_an_attempt_that_hangs_is_abandoned_after_five_seconds(autojump_clock):
    async with simulate(2) as sim:
        sim.partition([0], [1])
        ranks = [Rank(sim, rank, finish) for rank in (0, 1)]
        await trio.sleep(4.5)
        sim.heal()
        await results(ranks)
    assert ranks[0].entered_at == pytest.approx(5 + ASSEMBLED, abs=0.01)


async def test_the_last_cause_replaces_earlier_ones(autojump_clock):
    async with simulate(2) as sim:
        worker = Rank(sim, 1, timeout=20)
        await trio.sleep(2)
        sim.partition([0], [1])
        assert "refused" not in str(await worker.raises(LeaderUnreachable))


async def test_a_name_that_never_resolves_points_to_kubernetes_readiness(autojump_clock):
    async with simulate(2) as sim:
        worker = Rank(sim, 1, addr="llm-0.llm.default", timeout=2)
        message = str(await worker.raises(LeaderUnreachable))
    assert "not known" in message
    assert "publishNotReadyAddresses" in message


@pytest.mark.parametrize("timeout", [3, 7])
async def test_a_leader_that_accepts_and_never_replies(autojump_clock, timeout):
    async def accept_and_say_nothing():
        simulated_network.get().listen("", 29600, 8)
        await trio.sleep_forever()

    async with simulate(2) as sim:
        sim.start(0, accept_and_say_nothing)
        worker = Rank(sim, 1, timeout=timeout)
        assert "accepted the connection" in str(await worker.raises(LeaderUnreachable))
    assert worker.left_at == timeout


async def test_a_seated_worker_gives_up_though_the_leader_has_gone_quiet(autojump_clock):
    async with simulate(3) as sim:
        leader, worker = Rank(sim, 0), Rank(sim, 1, timeout=5)
        await trio.sleep(2)
        leader.node.power_off()
        await worker.raises(LeaderUnreachable)
    assert 5 <= worker.left_at < 6


async def test_a_lookup_that_hangs_is_covered_by_the_deadline(autojump_clock):
    class Stuck:
        async def getaddrinfo(self, *args, **kwargs):
            await trio.sleep_forever()

    trio.socket.set_custom_hostname_resolver(Stuck())
    with pytest.raises(LeaderUnreachable, match="looking up"):
        async with open_replica("leader.invalid", rank=1, nnodes=2, timeout=42):
            pass
    assert trio.current_time() == 42


async def test_a_name_is_resolved_afresh_for_each_attempt(port):
    answers = iter([None, None, "127.0.0.2"])

    class Changeable:
        async def getaddrinfo(self, host, port, *args, **kwargs):
            if (ip := next(answers, "127.0.0.1")) is None:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port))]

    async def join(rank, addr):
        async with open_replica(addr, rank=rank, nnodes=2, timeout=30) as replica:
            assert await replica.all_gather(replica.leader_host) == ["127.0.0.1"] * 2

    trio.socket.set_custom_hostname_resolver(Changeable())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(join, 0, f"127.0.0.1:{port}")
        nursery.start_soon(join, 1, f"leader.invalid:{port}")
    assert list(answers) == []


@pytest.mark.parametrize("rank", [1, "auto"])
async def test_a_leader_that_comes_back_at_another_address_is_joined(autojump_clock, rank):
    async with simulate(2) as sim:
        Rank(sim, 0).node.power_off()
        worker = Rank(sim, 1, finish, rank=rank)
        await trio.sleep(60)
        sim.dns("node0", "reborn")
        await results([Rank(sim, 0, finish, host="reborn"), worker])
    assert 60 < worker.entered_at < 70


@pytest.mark.parametrize("when", [0.1, 7, 30])
async def test_a_worker_that_is_cancelled_while_connecting_raises_nothing(autojump_clock, when):
    async with simulate(2) as sim:
        sim.partition([0], [1])
        worker = Rank(sim, 1)
        worker.scope.deadline = when
        await worker.returns()
    assert worker.scope.cancelled_caught and worker.left_at == when


async def test_an_observer_whose_packets_vanish_is_told_so(autojump_clock):
    async with simulate(2) as sim:
        Rank(sim, 0).node.power_off()
        with pytest.raises(LeaderUnreachable, match="no answer within 5 s"):
            await query_status("node0")
