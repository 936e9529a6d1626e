"""Rules 1 and 2: nobody enters until everybody is seated, and until then a loss is forgiven."""

import math

import pytest
import trio

from tests.library.helpers.story import (
    ASSEMBLED,
    HOP,
    Rank,
    Wire,
    at,
    finish,
    results,
    seeded,
    simulate,
)
from trio_replica import (
    AssemblyTimeout,
    Dropped,
    JoinRefused,
    LeaderUnreachable,
    RankLost,
    Refused,
    Rendezvous,
)

pytestmark = seeded


async def test_nobody_enters_until_the_last_worker_is_seated(autojump_clock):
    async with simulate(4) as sim:
        ranks = [Rank(sim, rank, finish) for rank in (0, 1, 2)]
        await trio.sleep(100)
        ranks.append(Rank(sim, 3, finish))
        await results(ranks)
    assert [rank.entered_at - 100 for rank in ranks] == [ASSEMBLED] + [ASSEMBLED + HOP] * 3


async def test_each_rank_knows_its_place_and_shares_the_id_and_highest_attempt(autojump_clock):
    async with simulate(3) as sim:
        ranks = [
            Rank(sim, rank, finish, name="job", attempt=attempt, timeout=60)
            for rank, attempt in enumerate([2, 5, 0])
        ]
        await results(ranks)
    for number, replica in enumerate(rank.replica for rank in ranks):
        assert (replica.rank, replica.nnodes, replica.is_leader) == (number, 3, number == 0)
        assert replica.rendezvous == Rendezvous("node0:29600", number, 3, 60)
        assert (replica.name, replica.attempt, replica.leader_host) == ("job", 5, "10.0.0.1")
        assert replica.id == ranks[0].replica.id != ""
        assert f"rank {number} of 3" in repr(replica)


async def test_a_connection_or_half_a_handshake_takes_no_seat(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, timeout=3)
        await sim.connect()
        halfway = await sim.connect()
        await halfway.send_all(b'{"type":"join","version":1,"rank":1,"nnodes":2,')
        assert (await leader.raises(AssemblyTimeout)).missing == (1,)
    assert leader.entered_at is None


async def test_all_who_came_name_the_rank_that_did_not(autojump_clock):
    async with simulate(4) as sim:
        leader = Rank(sim, 0, timeout=30)
        workers = [Rank(sim, rank, timeout=60) for rank in (1, 3)]
        for rank in leader, *workers:
            error = await rank.raises(AssemblyTimeout)
            assert error.missing == (2,)
            assert "only 2 of 3 workers joined before the deadline" in str(error)
            assert "missing rank 2." in str(error)
    assert [worker.left_at for worker in workers] == [30 + HOP] * 2
    assert leader.left_at == 30 + 2 * HOP


@pytest.mark.parametrize("timeouts", [(30, 30, 30), (30, 10, 20), (20, 30, 10), (30, 29.99, 30)])
async def test_the_absent_rank_is_named_whoever_gives_up_first(autojump_clock, timeouts):
    async with simulate(4) as sim:
        ranks = [Rank(sim, rank, timeout=t) for rank, t in zip((0, 1, 3), timeouts, strict=True)]
        for rank in ranks:
            assert (await rank.raises(AssemblyTimeout)).missing == (2,)


async def test_missing_ranks_are_written_as_ranges(autojump_clock):
    async with simulate(12) as sim:
        for rank in [Rank(sim, rank, timeout=5) for rank in (0, 4, 6)]:
            error = await rank.raises(AssemblyTimeout)
            assert error.missing == (1, 2, 3, 5, 7, 8, 9, 10, 11)
            assert "only 2 of 11 workers" in str(error)
            assert "ranks 1-3, 5, 7-11" in str(error)


async def test_the_timeout_tells_of_refusals_on_joined_workers_too(autojump_clock):
    async with simulate(3) as sim:
        ranks = [Rank(sim, rank, timeout=5, config={"dtype": "bf16"}) for rank in (0, 1)]
        Rank(sim, 2, config={"dtype": "fp8"})
        for rank in ranks:
            message = str(await rank.raises(AssemblyTimeout))
            assert all(word in message for word in ("refused node2", "dtype", "bf16", "fp8"))


@pytest.mark.parametrize("settings", [{}, {"timeout": 0}, {"timeout": -1}])
async def test_the_default_deadline_is_five_minutes(autojump_clock, settings):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, **settings)
        await leader.raises(AssemblyTimeout)
    assert leader.left_at == 300


async def test_only_infinity_waits_for_ever(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, finish, timeout=math.inf)
        await trio.sleep(1000)
        await results([leader, Rank(sim, 1, finish)])
    assert leader.entered_at == 1000 + ASSEMBLED


@pytest.mark.parametrize("hasty", [0, 1])
@pytest.mark.parametrize("hops", [2, 3, 3.5, 4, 5])
async def test_a_deadline_near_assembly_either_fires_or_is_lifted(autojump_clock, hasty, hops):
    async with simulate(2) as sim:
        timeouts = {hasty: hops * HOP, 1 - hasty: 2}
        ranks = [Rank(sim, rank, at(5, finish), timeout=timeouts[rank]) for rank in (0, 1)]
        for rank in ranks:
            await rank.node.wait()
    if ranks[hasty].entered_at is not None:
        assert [(rank.error, rank.ran_to_its_end) for rank in ranks] == [(None, True)] * 2
    else:
        assert hops * HOP <= ASSEMBLED + hasty * HOP
        assert isinstance(ranks[hasty].error, AssemblyTimeout)
        other = ranks[1 - hasty]
        assert isinstance(other.error, RankLost if other.entered_at else AssemblyTimeout)


@pytest.mark.parametrize(
    ("fault", "reason"), [("crash", "disconnected"), ("power_off", "silent"), ("cancel", "left")]
)
async def test_a_dropped_worker_frees_its_seat_and_may_return(autojump_clock, fault, reason):
    async with simulate(3) as sim:
        leader, first = Rank(sim, 0, finish), Rank(sim, 1)
        await trio.sleep(1)
        first.scope.cancel() if fault == "cancel" else getattr(first.node, fault)()
        await trio.sleep_until(20)
        other = Rank(sim, 2, finish)
        await trio.sleep_until(30)
        await results([leader, other, Rank(sim, 1, finish)])
    [dropped] = leader.saw(Dropped)
    assert (dropped.rank, dropped.pid, dropped.reason) == (1, first.node.pid, reason)
    assert leader.entered_at == 30 + ASSEMBLED


async def test_a_dropped_worker_that_stays_away_is_missing(autojump_clock):
    async with simulate(3) as sim:
        leader, worker = Rank(sim, 0, timeout=5), Rank(sim, 1)
        await trio.sleep(1)
        worker.node.crash()
        error = await leader.raises(AssemblyTimeout)
    assert error.missing == (1, 2)
    assert f"dropped the worker in seat 1 (node1, pid {worker.node.pid})" in str(error)


@pytest.mark.parametrize("fault", ["crash", "power_off", "cancel"])
async def test_workers_dial_again_when_the_leader_restarts(autojump_clock, fault):
    async with simulate(3) as sim:
        first, worker = Rank(sim, 0), Rank(sim, 1, finish)
        await trio.sleep(1)
        first.scope.cancel() if fault == "cancel" else getattr(first.node, fault)()
        await trio.sleep(1)
        await results([Rank(sim, 0, finish), worker, Rank(sim, 2, finish)])
    assert [dropped.rank for dropped in worker.saw(Dropped)] == [0]


async def test_a_worker_whose_leader_never_returns_says_what_became_of_it(autojump_clock):
    async with simulate(3) as sim:
        leader, worker = Rank(sim, 0), Rank(sim, 1, timeout=5)
        await trio.sleep(1)
        leader.node.crash()
        assert "Connection refused" in str(await worker.raises(LeaderUnreachable))
    assert worker.left_at == 5


@pytest.mark.parametrize("assembled", [False, True])
async def test_a_second_claimant_is_refused_after_one_ping(autojump_clock, assembled):
    async with simulate(3) as sim:
        ranks = [Rank(sim, rank, at(5, finish)) for rank in range(2 + assembled)]
        await trio.sleep(1)
        claimant = Rank(sim, 1, host="spare")
        error = await claimant.raises(JoinRefused)
        await results(ranks if assembled else [*ranks, Rank(sim, 2, finish)])
    assert error.reason == "duplicate"
    assert f"spare, pid {claimant.node.pid}" in str(error)
    assert f"node1, pid {ranks[1].node.pid}" in str(error)
    assert claimant.left_at == 1 + ASSEMBLED + 3 * HOP
    assert [event.reason for event in ranks[0].saw(Refused)] == ["duplicate"]


async def test_of_two_simultaneous_claimants_exactly_one_is_seated(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, at(1, finish))
        twins = [Rank(sim, 1, finish), Rank(sim, 1, finish, host="spare")]
        await leader.returns()
        for twin in twins:
            await twin.node.wait()
    assert {type(twin.error) for twin in twins} == {type(None), JoinRefused}


async def test_a_claimant_takes_the_seat_of_a_holder_that_has_vanished(autojump_clock):
    async with simulate(3) as sim:
        leader, holder = Rank(sim, 0, finish), Rank(sim, 1)
        await trio.sleep(0.5)
        holder.node.power_off()
        claimant = Rank(sim, 1, finish, host="spare")
        await trio.sleep_until(20)
        await results([leader, claimant, Rank(sim, 2, finish)])
    assert leader.times_of(Dropped) == [ASSEMBLED + 10]
    assert not leader.saw(Refused)


async def test_a_beat_is_no_answer_to_the_ping(autojump_clock):
    async with simulate(3) as sim:
        leader = Rank(sim, 0)
        holder = await Wire.join(sim, 1)
        await holder.expect("seated")
        await trio.sleep_until(1)
        Rank(sim, 1)
        await holder.expect("ping")
        await trio.sleep(5)
        await holder.send("beat")
        await trio.sleep_until(20)
    assert leader.times_of(Dropped) == [1 + ASSEMBLED + 10]
    assert not leader.saw(Refused)
