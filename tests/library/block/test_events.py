"""What `on_event` and the log are told, and when."""

import dataclasses
import logging

import pytest
import trio

from tests.library.helpers.story import (
    ASSEMBLED,
    HOP,
    Rank,
    at,
    finish,
    idle,
    raising,
    results,
    seeded,
    shielded_sleep,
    simulate,
    start,
)
from trio_replica import (
    Assembled,
    AssemblyTimeout,
    Dropped,
    Ended,
    Joined,
    JoinRefused,
    LeaderUnreachable,
    Listening,
    Refused,
    Waiting,
)

pytestmark = seeded


def raise_on(kind, error):
    def on_event(event):
        if isinstance(event, kind):
            raise error

    return on_event


@pytest.fixture
def log(caplog):
    """The records of one rank, by its number."""
    caplog.set_level(logging.INFO, "trio_replica")
    return lambda rank: [r for r in caplog.records if getattr(r, "rank", None) == rank]


async def test_the_events_of_an_ordinary_run(autojump_clock):
    async with simulate(2) as sim:
        leader, worker = ranks = start(sim, at(5, finish), attempt=3)
        await results(ranks)
    common = [
        Joined(1, "node1", worker.node.pid),
        Assembled(leader.replica.id, 3),
        Ended(leader.replica.ending),
    ]
    assert leader.events == [Listening("", 29600), *common]
    assert worker.events == common
    assert leader.event_times == [0, ASSEMBLED, ASSEMBLED, 5 + HOP]
    for value in *leader.events, leader.replica.ending:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)


@pytest.mark.parametrize("victim", [0, 1])
async def test_the_end_is_announced_once_and_before_the_body_unwinds(autojump_clock, victim):
    async with simulate(2) as sim:
        ranks = start(sim, lambda replica: shielded_sleep(30))
        await trio.sleep(1)
        ranks.pop(victim).node.crash()
        await ranks[0].loses(victim, "disconnected")
    assert ranks[0].times_of(Ended) == [1 + HOP]
    assert not ranks[0].saw(Dropped)


async def test_a_failed_assembly_is_neither_assembled_nor_ended(autojump_clock):
    async with simulate(5) as sim:
        leader, worker = Rank(sim, 0, timeout=12), Rank(sim, 2)
        await leader.raises(AssemblyTimeout)
        await worker.raises(AssemblyTimeout)
    for rank, delay in (leader, 0), (worker, HOP):
        assert rank.saw(Waiting) == [Waiting(1, 5, (1, 3, 4))] * 3
        assert rank.times_of(Waiting) == [1 + delay, 6 + delay, 11 + delay]
        assert not rank.saw(Assembled | Ended)


@pytest.mark.parametrize(
    ("rank", "kind"),
    [(0, kind) for kind in (Listening, Joined, Dropped, Refused, Waiting)]
    + [(1, Joined), (1, Waiting)],
)
async def test_a_callbacks_exception_before_assembly_comes_out_bare(autojump_clock, rank, kind):
    error = trio.TooSlowError("from the callback")
    async with simulate(4) as sim:
        subject = Rank(sim, rank, on_event=raise_on(kind, error))
        Rank(sim, 1 - rank)
        Rank(sim, 2, name="stranger")
        Rank(sim, 3).scope.deadline = 0.5
        assert await subject.raises(trio.TooSlowError) is error
    assert subject.entered_at is None
    assert subject.left_at < 2


async def test_nobody_enters_if_the_callback_raises_for_the_last_worker(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, on_event=raise_on(Joined, OSError()))
        worker = Rank(sim, 1, timeout=1)
        await leader.raises(OSError)
        await worker.raises(LeaderUnreachable)
    assert (leader.entered_at, worker.entered_at) == (None, None)


@pytest.mark.parametrize("culprit", [0, 1])
async def test_a_callbacks_exception_at_assembly_is_reported_to_the_rest(autojump_clock, culprit):
    error = OSError("from the callback")
    async with simulate(2) as sim:
        other = Rank(sim, 1 - culprit)
        assert (
            await Rank(sim, culprit, on_event=raise_on(Assembled, error)).raises(OSError) is error
        )
        assert (await other.loses(culprit, "raised")).detail == "OSError: from the callback"


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("body", [finish, raising(KeyError())], ids=["finish", "loss"])
async def test_a_callbacks_exception_at_the_end_wins(autojump_clock, culprit, body):
    error = OSError("from the callback")
    async with simulate(2) as sim:
        Rank(sim, 1 - culprit, body)
        subject = Rank(sim, culprit, finish, on_event=raise_on(Ended, error))
        assert await subject.raises(OSError) is error


async def test_the_log_tells_the_story_with_its_facts_in_extra(autojump_clock, log):
    async with simulate(3) as sim:
        ranks = [Rank(sim, rank, finish) for rank in (0, 1)]
        await trio.sleep(7)
        await results([*ranks, Rank(sim, 2, finish)])
    waits = ["missing rank 2"] * 2
    stories = {
        0: ["waiting for workers", "a worker joined", *waits, "a worker joined"],
        1: ["joining the leader", "joined", *waits],
    }
    for rank, story in stories.items():
        records = [record for record in log(rank) if record.levelno == logging.INFO]
        story += ["every worker joined", "finished"]
        for record, words in zip(records, story, strict=True):
            assert words in record.getMessage()
            assert (record.name, record.nnodes) == ("trio_replica", 3)
        facts = {record.event: record for record in records}
        assert facts["waiting"].missing == (2,)
        assert facts["assembled"].replica_id == ranks[0].replica.id


async def test_a_worker_without_a_leader_logs_why_every_few_seconds(autojump_clock, log):
    async with simulate(2) as sim:
        await Rank(sim, 1, timeout=14).raises(LeaderUnreachable)
    reminders = [record.getMessage() for record in log(1) if record.event == "waiting"]
    assert len(reminders) == 3
    assert all("node0:29600" in line and "Connection refused" in line for line in reminders)


async def test_the_leader_warns_of_a_refusal(autojump_clock, log):
    async with simulate(2) as sim:
        Rank(sim, 0)
        await Rank(sim, 1, nnodes=3).raises(JoinRefused)
    [record] = [record for record in log(0) if record.event == "refused"]
    assert (record.levelno, record.reason, record.peer_host) == (logging.WARNING, "nnodes", "node1")


async def test_a_peers_words_cannot_forge_a_log_line(autojump_clock, log):
    async with simulate(2) as sim:
        leader, _ = start(sim, idle, raising(OSError("100%s\nERROR forged")))
        await leader.loses(1, "raised")
    assert log(0)[-1].getMessage().endswith("OSError: 100%s\\nERROR forged")
