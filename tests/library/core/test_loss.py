"""Rule 3: after assembly, one loss ends all, and all report the same first cause."""

import socket

import pytest
import trio

from tests.library.helpers.story import (
    HOP,
    Rank,
    Wire,
    at,
    idle,
    raising,
    seeded,
    shielded_sleep,
    simulate,
    start,
)
from trio_replica import Ending, LossReason, RankLost

pytestmark = seeded


async def slow_cleanup(replica):
    try:
        await trio.sleep_forever()
    finally:
        await shielded_sleep(60)


async def test_a_dead_worker_cancels_the_leader_in_one_hop_and_the_rest_in_two(autojump_clock):
    async with simulate(4) as sim:
        ranks = start(sim)
        await trio.sleep(1)
        assert [rank.replica.ending for rank in ranks] == [None] * 4
        victim = ranks.pop(2).node
        victim.crash()
        for rank in ranks:
            lost = await rank.loses(2, "disconnected")
            assert lost.reason is LossReason.DISCONNECTED
            assert (lost.host, lost.pid, lost.data) == ("node2", victim.pid, None)
            assert str(lost).startswith(f"rank 2 (node2, pid {victim.pid}) disconnected")
            assert rank.replica.ending == Ending("disconnected", 2, lost.detail)
    assert [rank.unwound_at for rank in ranks] == [1 + HOP, 1 + 2 * HOP, 1 + 2 * HOP]


async def test_a_dead_leader_cancels_the_workers_in_one_hop(autojump_clock):
    async with simulate(3) as sim:
        leader, *workers = start(sim)
        await trio.sleep(1)
        leader.node.crash()
        for worker in workers:
            lost = await worker.loses(0, "disconnected")
            assert f"rank 0 (node0, pid {leader.node.pid})" in str(lost)
            assert worker.left_at == 1 + HOP


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("kind", [MemoryError, socket.gaierror])  # Whatever its name looks like.
async def test_an_exception_is_reported_everywhere_else(autojump_clock, culprit, kind):
    error, detail = kind("out of VRAM"), f"{kind.__name__}: out of VRAM"
    async with simulate(3) as sim:
        ranks = [Rank(sim, n, at(1, raising(error)) if n == culprit else idle) for n in range(3)]
        failed = ranks.pop(culprit)
        assert await failed.raises(kind) is error
        for rank in ranks:
            lost = await rank.loses(culprit, "raised")
            assert str(lost) == f"{failed.node} raised {detail}"
    for rank in failed, *ranks:
        assert rank.replica.ending == Ending("raised", culprit, detail)


@pytest.mark.parametrize("culprit", [0, 2])
async def test_a_cancelled_rank_says_so_and_stays_cancelled(autojump_clock, culprit):
    async with simulate(3) as sim:
        ranks = start(sim)
        cancelled = ranks.pop(culprit)
        cancelled.scope.deadline = 1
        await cancelled.returns()
        assert cancelled.scope.cancelled_caught
        for rank in ranks:
            assert "shutdown()" in str(await rank.loses(culprit, "cancelled"))


async def test_the_leader_tells_the_rest_before_its_own_body_unwinds(autojump_clock):
    async with simulate(3) as sim:
        leader, victim, witness = start(sim, slow_cleanup, idle)
        await trio.sleep(1)
        victim.node.crash()
        await witness.loses(1, "disconnected")
        await leader.loses(1, "disconnected")
    assert (witness.left_at, leader.left_at) == (1 + 2 * HOP, 61 + HOP)


async def test_a_slow_worker_does_not_hold_up_the_leader(autojump_clock):
    async with simulate(3) as sim:
        leader, victim, slow = start(sim, idle, idle, slow_cleanup)
        await trio.sleep(1)
        victim.node.crash()
        await leader.loses(1, "disconnected")
        await slow.loses(1, "disconnected")
    assert leader.left_at == 1 + 3 * HOP


async def test_a_cancelled_rank_keeps_beating_through_a_long_cleanup(autojump_clock):
    async with simulate(2) as sim:
        leader, worker = start(sim, idle, slow_cleanup)
        worker.scope.deadline = 1
        await leader.loses(1, "cancelled")
    assert leader.unwound_at == 61 + HOP


async def test_simultaneous_crashes_get_one_verdict(autojump_clock):
    async with simulate(6) as sim:
        ranks = start(sim)
        await sim.assembled()
        for rank in ranks[3:]:
            rank.node.crash()
        await ranks[0].node.wait()
        first = ranks[0].replica.ending.rank
        assert first >= 3
        for rank in ranks[:3]:
            await rank.loses(first, "disconnected")


async def test_a_later_failure_keeps_its_exception_but_learns_the_first_cause(autojump_clock):
    first, second = OSError("disk"), RuntimeError("peer gone")
    async with simulate(3) as sim:
        ranks = start(sim, idle, at(1 + HOP / 2, raising(second)), at(1, raising(first)))
        await ranks[0].loses(2, "raised")
        assert await ranks[1].raises(RuntimeError) is second
        assert await ranks[2].raises(OSError) is first
    assert {rank.replica.ending for rank in ranks} == {Ending("raised", 2, "OSError: disk")}


async def test_an_exception_is_heard_only_when_it_reaches_the_block(autojump_clock):
    async def fail_slowly(replica):
        try:
            raise OSError("disk")
        finally:
            await trio.sleep_until(60)

    async with simulate(2) as sim:
        leader, _ = start(sim, idle, fail_slowly)
        await leader.loses(1, "raised")
    assert leader.unwound_at == 60 + HOP


@pytest.mark.parametrize("culprit", [0, 1])
async def test_fail_reports_ahead_of_a_slow_cleanup(autojump_clock, culprit):
    async def body(replica):
        if replica.rank == culprit:
            replica.fail("ECC error", data={"gpu": (3, 4)})
            await shielded_sleep(60)
        await trio.sleep_forever()

    async with simulate(3) as sim:
        ranks = start(sim, at(1, body))
        for rank in ranks:
            lost = await rank.loses(culprit, "raised")
            assert (lost.detail, lost.data) == ("ECC error", {"gpu": [3, 4]})
    assert ranks[2].left_at == 1 + (1 + culprit) * HOP


@pytest.mark.parametrize("culprit", [0, 1])
async def test_fail_raises_though_the_body_ends_and_the_others_finish(autojump_clock, culprit):
    async def body(replica):
        if replica.rank == culprit:
            await trio.sleep(1)
            replica.fail("first")
            replica.fail("second")
            replica.shutdown()
        else:
            await replica.finish()

    async with simulate(2) as sim:
        for rank in start(sim, body):
            assert (await rank.loses(culprit, "raised")).detail == "first"


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"detail": OSError()}, TypeError),
        ({"detail": "x", "data": b"bytes"}, TypeError),
        ({"detail": "x", "data": float("nan")}, ValueError),
        ({"detail": "x", "data": "x" * 70_000}, ValueError),
    ],
)
async def test_a_bad_report_raises_in_its_caller_and_ends_nothing(autojump_clock, arguments, kind):
    async def body(replica):
        with pytest.raises(kind):
            replica.fail(**arguments)
        await replica.finish()

    async with simulate(2) as sim:
        for rank in start(sim, body):
            await rank.returns()
            assert rank.replica.ending.kind == "finished"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "start_of_detail"),
    [
        (ValueError("x" * 2_000_000), "ValueError: xxx"),
        (ValueError("\N{ROCKET}" * 5000), "ValueError: \N{ROCKET}"),
        (ValueError("bad name \udcff"), "ValueError: bad name"),
        (ValueError("{0} %s\n\x1b[2J"), "ValueError: {0} %s\n\x1b[2J"),
        (Unprintable(), "Unprintable"),
        (ExceptionGroup("tasks", [KeyError("k"), OSError()]), "KeyError: 'k'"),
    ],
    ids=["huge", "wide", "surrogate", "control", "unprintable", "group"],
)
async def test_any_exception_can_be_reported(autojump_clock, error, start_of_detail):
    async with simulate(3) as sim:
        _, culprit, witness = start(sim, idle, raising(error), idle)
        lost = await witness.loses(1, "raised")
        assert await culprit.raises(type(error)) is error
    assert lost.detail.startswith(start_of_detail)
    assert len(lost.detail) <= 4096
    assert str(lost).isprintable()


@pytest.mark.parametrize(
    ("kind", "detail", "message"),
    [
        ("raised", "the engine exited", "rank 1 (byhand, pid 7) failed: the engine exited"),
        ("raised", "CUDA: no device", "rank 1 (byhand, pid 7) failed: CUDA: no device"),
        ("raised", "", "rank 1 (byhand, pid 7) failed, without saying why. See its log."),
        ("left", "", "rank 1 (byhand, pid 7) left. Call finish() "),
        ("left", "I am done.", "rank 1 (byhand, pid 7) left: I am done. Call finish() "),
        ("cancelled", " ", "rank 1 (byhand, pid 7) was cancelled. To end "),
        ("silent", "", "went silent: the worker in seat 1 said so, without saying why. It is "),
        ("melted", "", "broke the protocol: it left for the unknown reason 'melted'. Check "),
    ],
)
async def test_any_cause_reads_as_whole_sentences(autojump_clock, kind, detail, message):
    async with simulate(2) as sim:
        leader = Rank(sim, 0)
        worker = await Wire.join(sim, 1)
        await worker.expect("assembled")
        await worker.send("leave", kind=kind, detail=detail)
        assert message in str(await leader.raises(RankLost))


async def test_a_failure_that_reads_like_an_exception_is_told_as_a_failure(autojump_clock):
    async def fail(replica):
        replica.fail("Preempted: the machine is going away")

    async with simulate(3) as sim:
        ranks = start(sim, idle, fail, idle)
        for rank in ranks:
            lost = await rank.raises(RankLost)
            assert str(lost) == f"{ranks[1].node} failed: Preempted: the machine is going away"
