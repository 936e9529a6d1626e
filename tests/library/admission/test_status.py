"""`query_status` looks at a replica without joining it."""

import functools

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import (
    ASSEMBLED,
    HOP,
    Rank,
    at,
    finish,
    idle,
    results,
    seeded,
    shielded_sleep,
    simulate,
    start,
)
from trio_replica import LeaderUnreachable, RankStatus, Status, query_status

pytestmark = seeded


async def ask(sim, **options):
    query = functools.partial(query_status, "node0", **options)
    return await sim.start(0, query, host="laptop").wait()


async def test_during_assembly_it_shows_who_is_missing(autojump_clock):
    async with simulate(4) as sim:
        leader, worker = [Rank(sim, rank, name="job") for rank in (0, 2)]
        await trio.sleep(0.5)
        status = await ask(sim)
    ranks = (
        RankStatus(0, "node0", leader.node.pid, "waiting", 0),
        RankStatus(2, "node2", worker.node.pid, "waiting", 0.5),
    )
    assert status == Status("job", 4, "assembling", None, 0, ranks, (1, 3))


async def test_it_shows_what_each_rank_is_waiting_for(autojump_clock):
    async def quiet(replica):
        async with replica.allow_silence(60):
            await trio.sleep_forever()

    async with simulate(4) as sim:
        ranks = start(sim, idle, lambda replica: replica.barrier(), quiet, finish, attempt=2)
        await trio.sleep(1)
        status = await ask(sim)
    assert (status.state, status.id, status.attempt) == ("running", ranks[0].replica.id, 2)
    assert [rank.state for rank in status.ranks] == ["running", "in barrier", "excused", "finished"]
    assert status.missing == ()


async def test_it_shows_who_ended_the_replica_while_the_leader_unwinds(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim, lambda replica: shielded_sleep(5), idle)
        await trio.sleep(1)
        ranks[2].node.crash()
        status = await ask(sim)
    assert status.state == "ended"
    assert [rank.state for rank in status.ranks] == ["ended", "ended", "disconnected"]


async def test_asking_changes_nothing(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, at(10, finish))
        await ask(sim)
        await trio.sleep_until(0.5)
        worker = Rank(sim, 1, finish)
        await ask(sim)
        await results([leader, worker])
    assert leader.entered_at == 0.5 + ASSEMBLED
    assert len(leader.events) == len(worker.events) + 1  # Only `Listening`.


async def test_it_dials_once_and_names_the_cause(autojump_clock):
    async with simulate(2) as sim:
        with pytest.raises(LeaderUnreachable, match=r"node0:29600: .*Connection refused.* it\.$"):
            await ask(sim)
    assert trio.current_time() == 2 * HOP


async def test_it_gives_up_at_its_timeout(autojump_clock):
    async with simulate(2) as sim:
        sim.partition([0], ["laptop"])
        with pytest.raises(LeaderUnreachable, match="no answer within 2 s"):
            await ask(sim, timeout=2)
    assert trio.current_time() == 2
