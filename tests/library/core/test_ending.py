"""Rule 5: leaving, `finish`, `shutdown` and `request_stop`. No work is cut short in silence."""

import pytest
import trio

from tests.library.helpers.story import (
    HOP,
    Rank,
    at,
    finish,
    idle,
    leave,
    raising,
    results,
    seeded,
    shielded_sleep,
    simulate,
    start,
)
from trio_replica import Ending, EndingKind

pytestmark = seeded


def one_rank(number, body, others=idle):
    return lambda replica: (body if replica.rank == number else others)(replica)


async def shut_down(replica):
    replica.shutdown("upgrade")
    await trio.sleep_forever()


@pytest.mark.parametrize("leaver", [0, 1])
async def test_leaving_early_fails_those_who_still_work(autojump_clock, leaver):
    async with simulate(3) as sim:
        ranks = start(sim, one_rank(leaver, at(1, leave)))
        await ranks.pop(leaver).returns()
        for rank in ranks:
            message = str(await rank.loses(leaver, "left"))
            assert "finish()" in message
            assert "shutdown()" in message


@pytest.mark.parametrize("body", [leave, at(1, leave), lambda replica: replica.barrier()])
async def test_bodies_that_all_run_to_their_end_raise_nothing(autojump_clock, body):
    async with simulate(4) as sim:
        ranks = start(sim, body)
        await results(ranks)
    assert all(rank.ran_to_its_end for rank in ranks)


async def test_a_body_that_outlasts_the_leaver_uncancelled_raises_nothing(autojump_clock):
    async with simulate(2) as sim:
        _, worker = ranks = start(sim, leave, lambda replica: shielded_sleep(30))
        await results(ranks)
    assert worker.ran_to_its_end
    assert (worker.replica.ending.kind, worker.replica.ending.rank) == ("left", 0)


async def test_a_body_that_runs_to_its_end_still_raises_for_a_crash(autojump_clock):
    async with simulate(2) as sim:
        leader, _ = start(sim, lambda replica: shielded_sleep(30), raising(OSError()))
        await leader.loses(1, "raised")
    assert leader.ran_to_its_end


async def test_a_leader_that_finishes_ten_minutes_early_waits(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim, finish, at(600, finish), finish, silence_timeout=60)
        await results(ranks)
    assert [rank.unwound_at for rank in ranks] == [600 + HOP, 600 + 2 * HOP, 600 + 2 * HOP]
    assert {rank.replica.ending.kind for rank in ranks} == {EndingKind.FINISHED}
    assert len({rank.replica.ending for rank in ranks}) == 1


@pytest.mark.parametrize("last", [0, 2])
async def test_the_last_rank_may_just_leave(autojump_clock, last):
    async with simulate(3) as sim:
        ranks = start(sim, one_rank(last, at(5, leave), finish))
        await results(ranks)
    assert all(rank.ran_to_its_end and rank.replica.ending.kind == "finished" for rank in ranks)


async def test_finish_fails_if_a_leaver_cut_another_rank_short(autojump_clock):
    async with simulate(3) as sim:
        finisher, leaver, busy = start(sim, finish, at(1, leave), at(5, finish))
        await leaver.returns()
        await finisher.loses(1, "left")
        await busy.loses(1, "left")


async def test_finish_fails_if_a_rank_dies_first(autojump_clock):
    async with simulate(3) as sim:
        *finishers, victim = start(sim, finish, finish, idle)
        await trio.sleep(1)
        victim.node.crash()
        for rank in finishers:
            await rank.loses(2, "disconnected")


@pytest.mark.parametrize("survivor", [0, 1])
async def test_nothing_cancels_the_block_after_finish(autojump_clock, survivor):
    async def save_results(replica):
        await replica.finish()
        await trio.sleep_until(100)
        with pytest.raises(trio.ClosedResourceError):
            await replica.barrier()
        return "saved"

    async with simulate(2) as sim:
        ranks = start(sim, save_results)
        await trio.sleep(1)
        ranks[1 - survivor].node.crash()
        assert await ranks[survivor].returns() == "saved"


@pytest.mark.parametrize("caller", [0, 1])
async def test_shutdown_cuts_every_block_short_with_no_exception(autojump_clock, caller):
    async with simulate(3) as sim:
        ranks = start(sim, one_rank(caller, at(1, shut_down)))
        await results(ranks)
    assert [rank.unwound_at - 1 for rank in ranks] == [[0, HOP, HOP], [HOP, 0, 2 * HOP]][caller]
    assert {rank.replica.ending for rank in ranks} == {Ending("shutdown", caller, "upgrade")}


async def test_shutdown_cuts_short_a_rank_that_waits_in_finish(autojump_clock):
    async with simulate(2) as sim:
        leader, _ = ranks = start(sim, finish, at(1, shut_down))
        await results(ranks)
    assert not leader.ran_to_its_end


async def test_an_instant_shutdown_reaches_workers_that_have_yet_to_enter(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim, shut_down, idle)
        await results(ranks)
    assert {rank.replica.ending.kind for rank in ranks} == {"shutdown"}


async def test_shutdown_hides_no_loss_that_the_leader_heard_first(autojump_clock):
    async with simulate(3) as sim:
        leader, caller, _ = start(sim, idle, at(1 + HOP / 2, shut_down), at(1, raising(OSError())))
        await leader.loses(2, "raised")
        await caller.loses(2, "raised")


async def test_shutdown_raises_when_the_leader_cannot_be_heard(autojump_clock):
    async with simulate(2) as sim:
        _, worker = start(sim, idle, at(2, shut_down))
        await trio.sleep(1)
        sim.partition([0], [1])
        await worker.loses(0, "silent")
    assert worker.left_at < 3


async def test_every_waiter_gets_the_first_reason_to_stop_and_nothing_is_cancelled(autojump_clock):
    async def body(replica):
        heard = []

        async def wait():
            heard.append((await replica.stop_requested(), trio.current_time() - 1))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            nursery.start_soon(wait)
            await trio.sleep_until({0: 5, 1: 1 + HOP / 2, 2: 1}[replica.rank])
            replica.request_stop(f"from {replica.rank}")
        await trio.sleep_until(30)
        assert replica.ending is None
        assert await replica.stop_requested() == "from 2"
        await replica.finish()
        return heard

    async with simulate(3) as sim:
        heard = await results(start(sim, body))
    assert heard == [[("from 2", hops * HOP)] * 2 for hops in (1, 2, 2)]


async def test_the_leader_drains_while_the_workers_still_run(autojump_clock):
    async def drain(replica):
        assert await replica.stop_requested() == ""
        await trio.sleep(20)
        replica.shutdown()

    async def ask(replica):
        replica.request_stop()
        await trio.sleep_forever()

    async with simulate(2) as sim:
        _, worker = ranks = start(sim, drain, at(1, ask))
        await results(ranks)
    assert worker.unwound_at == 21 + 2 * HOP


async def test_a_loss_cancels_those_who_wait_for_a_stop(autojump_clock):
    async with simulate(2) as sim:
        leader, _ = start(sim, lambda replica: replica.stop_requested(), raising(OSError()))
        await leader.loses(1, "raised")
    assert not leader.ran_to_its_end


@pytest.mark.parametrize("body", [finish, leave, shut_down])
async def test_a_handle_kept_past_its_block_neither_hangs_nor_rewrites_history(
    autojump_clock, body
):
    async with simulate(2) as sim:
        ranks = start(sim, body)
        await results(ranks)
        for replica in (rank.replica for rank in ranks):
            ending = replica.ending
            for method in replica.barrier, replica.broadcast, replica.stop_requested:
                with pytest.raises(trio.ClosedResourceError):
                    await method()
            replica.fail("too late")
            replica.shutdown("too late")
            replica.request_stop("too late")
            assert replica.ending == ending


@pytest.mark.parametrize("way_out", [leave, shut_down, raising(OSError()), idle])
@pytest.mark.parametrize("leaver", [0, 1])
async def test_teardown_waits_under_a_second_in_all_for_deaf_peers(autojump_clock, leaver, way_out):
    async with simulate(4) as sim:
        ranks = start(sim, one_rank(leaver, at(2, way_out)))
        if way_out is idle:
            ranks[leaver].scope.deadline = 2
        await trio.sleep(1)
        sim.partition([0], [1, 2, 3])
        await ranks[leaver].node.wait()
    assert ranks[leaver].unwound_at == 2
    assert ranks[leaver].left_at < 3


async def test_a_failure_is_raised_even_if_nobody_can_be_told(autojump_clock):
    async def fail(replica):
        replica.fail("ECC error")

    async with simulate(2) as sim:
        Rank(sim, 0)
        worker = Rank(sim, 1, at(2, fail))
        await trio.sleep(1)
        sim.partition([0], [1])
        assert (await worker.loses(1, "raised")).detail == "ECC error"


@pytest.mark.parametrize("waits_first", [True, False])
async def test_a_stop_that_crosses_the_last_finish_keeps_its_reason(autojump_clock, waits_first):
    async def body(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.finish)
            await trio.sleep_until(1 + HOP / 2)  # The verdict is on its way.
            replica.request_stop("SIGTERM")
            replica.request_stop("second")
            await trio.sleep(0 if waits_first else 1)
            return await replica.stop_requested()

    async with simulate(2) as sim:
        ranks = start(sim, at(1, finish), body)
        assert await results(ranks) == [None, "SIGTERM"]
    assert ranks[1].replica.ending.kind == "finished"
