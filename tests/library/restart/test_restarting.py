"""What restarts and what does not, and the budget that all ranks share."""

import asyncio
import logging
import math
import weakref

import pytest
import trio

from tests.library.helpers.story import (
    HOP,
    at,
    idle,
    raising,
    results,
    seeded,
    shielded_sleep,
    simulate,
)
from tests.library.restart.story import (
    Runner,
    cleaning_up_for,
    failing,
    report_attempt,
    serve,
    start,
)
from trio_replica import (
    Assembled,
    AssemblyTimeout,
    ChildStuck,
    JoinRefused,
    LeaderUnreachable,
    Listening,
    RankLost,
    Restarting,
    run_replica,
)

pytestmark = seeded


async def test_each_rank_gets_its_result_once_all_are_done(autojump_clock):
    async with simulate(3) as sim:
        ranks = start(sim, report_attempt, at(60, report_attempt), report_attempt)
        assert await results(ranks) == [0, 0, 0]
    assert all(rank.left_at >= 60 and rank.replica.ending.kind == "finished" for rank in ranks)


def test_under_asyncio_the_error_names_the_adapter():
    with pytest.raises(RuntimeError, match=r"trio_replica\.aio\.open_replica"):
        asyncio.run(run_replica(idle))


async def test_a_single_node_restarts_too(autojump_clock):
    assert await run_replica(failing(2)) == 2


@pytest.mark.parametrize("culprit", [0, 2])
async def test_an_exception_on_any_rank_restarts_them_all(autojump_clock, culprit):
    async with simulate(3) as sim:
        ranks = start(sim, *(failing(2) if n == culprit else report_attempt for n in range(3)))
        assert await results(ranks) == [2, 2, 2]
    for number, rank in enumerate(ranks):
        told = [(e.attempt, e.restart, e.max_restarts, type(e.error)) for e in rank.restarts]
        kind = MemoryError if number == culprit else RankLost
        assert told == [(1, 1, 3, kind), (2, 2, 3, kind)]


async def test_the_pauses_double_and_then_the_last_error_comes_out(autojump_clock):
    async with simulate(2) as sim:
        leader, worker = start(sim, failing(), idle, max_restarts=8)
        error, lost = await leader.raises(MemoryError), await worker.raises(RankLost)
    assert (str(error), error.__context__) == ("attempt 8", None)
    assert lost.detail == "MemoryError: attempt 8"
    pauses = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert [event.delay for event in worker.restarts] == pauses
    assert sum(pauses) < worker.left_at < sum(pauses) + 2


@pytest.mark.parametrize(("cleanup", "left"), [(0.03, 0.07), (5, 0)])
async def test_time_spent_unwinding_counts_towards_the_pause(autojump_clock, cleanup, left):
    async with simulate(2) as sim:
        _, worker = start(sim, failing(after=1), cleaning_up_for(cleanup), max_restarts=1)
        await worker.raises(RankLost)
    assert [event.delay for event in worker.restarts] == [pytest.approx(left)]


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("fault", ["crash", "power_off"])
async def test_a_replaced_node_learns_the_budget_and_when_it_was_restored(
    autojump_clock, victim, fault
):
    async def body(replica):
        if replica.attempt == 2:
            reached.set()
            await trio.sleep_forever()
        await (failing(after=100 if replica.attempt == 1 else 0) if replica.rank == 1 else idle)(
            replica
        )

    reached, settings = trio.Event(), {"max_restarts": 3, "stable_after": 100}
    async with simulate(3) as sim:
        ranks = start(sim, body, **settings)
        await reached.wait()
        await trio.sleep(1)
        getattr(ranks[victim].node, fault)()
        await trio.sleep(HOP)
        ranks[victim] = Runner(sim, victim, body, **settings)
        assert str(await ranks[1].raises(MemoryError)) == "attempt 4"
        for number in 0, 2:
            assert (await ranks[number].raises(RankLost)).detail == "MemoryError: attempt 4"
    assert [event.restart for event in ranks[1].restarts] == [1, 1, 2, 3]
    assert [event.restart for event in ranks[victim].restarts] == [3]


async def test_a_slow_cleanup_does_not_make_an_attempt_stable(autojump_clock):
    async with simulate(2) as sim:
        ranks = start(sim, failing(after=9), cleaning_up_for(5), max_restarts=1, stable_after=10)
        await ranks[0].raises(MemoryError)
        await ranks[1].raises(RankLost)
    assert ranks[1].attempts == [0, 1]


async def test_a_function_can_say_what_is_stable(autojump_clock):
    answers = iter([False, True, True, False])
    with pytest.raises(MemoryError, match="attempt 3"):
        await run_replica(failing(), max_restarts=1, stable_after=lambda: next(answers))


async def test_the_budget_counts_from_the_first_attempt_given(autojump_clock):
    with pytest.raises(MemoryError, match="attempt 8"):
        await run_replica(failing(), attempt=7, max_restarts=1)


@pytest.mark.parametrize(
    ("different", "named"),
    [({"max_restarts": 4}, "max_restarts' is 3 .* but 4"), ({"config": {"model": "b"}}, "'model'")],
)
async def test_other_settings_are_refused(autojump_clock, different, named):
    async with simulate(2) as sim:
        config = {"model": "a"}
        Runner(sim, 0, idle, config=config)
        with pytest.raises(JoinRefused, match=named):
            await Runner(sim, 1, idle, **{"config": config, **different}).returns()
    assert config == {"model": "a"}


@pytest.mark.parametrize(("settings", "waited"), [({}, 20), ({"restart_timeout": 50}, 50)])
async def test_failing_to_assemble_is_final(autojump_clock, settings, waited):
    async with simulate(2) as sim:
        leader, worker = start(sim, idle, timeout=20, **settings)
        await trio.sleep(1)
        worker.node.crash()
        assert (await leader.raises(AssemblyTimeout)).missing == (1,)
    assert len(leader.restarts) == 1
    assert leader.left_at == pytest.approx(1 + waited, abs=0.2)


async def test_an_assembly_error_that_the_body_raises_is_an_exception_like_any(autojump_clock):
    events = []
    with pytest.raises(LeaderUnreachable):
        await run_replica(raising(LeaderUnreachable("another's")), on_event=events.append)
    assert sum(isinstance(event, Restarting) for event in events) == 3


STUCK = ChildStuck("stuck", pids=(7,))


@pytest.mark.parametrize(
    "error",
    [STUCK, ExceptionGroup("", [OSError(), ExceptionGroup("", [STUCK])]), SystemExit(3)],
    ids=["stuck", "stuck in a group", "exit"],
)
async def test_a_rank_with_a_final_error_leaves_and_may_be_replaced(autojump_clock, error):
    async with simulate(2) as sim:
        leader, worker = start(sim, report_attempt, raising(error))
        assert await worker.raises(type(error)) is error
        assert worker.attempts == [0]
        assert await results([leader, Runner(sim, 1, report_attempt)]) == [1, 1]


async def test_a_cancellation_comes_straight_out(autojump_clock):
    with trio.move_on_after(5) as scope:
        await run_replica(idle)
    assert scope.cancelled_caught
    assert trio.current_time() == 5


async def test_an_error_in_a_cancelled_body_is_not_lost_to_a_restart(autojump_clock):
    async def body(replica):
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("in the cleanup")

    with pytest.raises(OSError, match="in the cleanup"), trio.move_on_after(5):
        await run_replica(body)


async def test_nothing_restarts_after_the_replica_has_finished(autojump_clock):
    async def finish_and_raise(replica):
        await replica.finish()
        raise OSError("too late")

    async with simulate(2) as sim:
        leader, worker = start(sim, report_attempt, finish_and_raise)
        assert await leader.returns() == 0
        await worker.raises(OSError)
    assert not worker.restarts


async def test_a_failure_that_crosses_a_shutdown_does_not_restart(autojump_clock):
    async def shut_down(replica):
        replica.shutdown()
        await trio.sleep_forever()

    async with simulate(4) as sim:
        ranks = start(sim, at(1, shut_down), at(1, raising(OSError())), report_attempt, idle)
        await ranks.pop(1).raises(OSError)
        assert await results(ranks) == [None, 0, None]  # Only rank 2's body was not cut short.


async def test_a_result_of_a_failed_attempt_is_never_returned(autojump_clock):
    async def leader(replica):
        if replica.attempt == 0:
            await failing(after=1)(replica)
        replica.shutdown()

    async def worker(replica):
        return "stale" if replica.attempt == 0 else await idle(replica)

    async with simulate(2) as sim:
        assert await results(start(sim, leader, worker)) == [None, None]


async def test_an_exception_from_on_event_counts_as_the_bodys(autojump_clock):
    def on_event(event):
        if isinstance(event, Assembled) and event.attempt == 0:
            raise OSError("in the callback")

    async with simulate(2) as sim:
        ranks = [Runner(sim, 0, report_attempt), Runner(sim, 1, report_attempt, on_event=on_event)]
        assert await results(ranks) == [1, 1]


@pytest.mark.parametrize("settings", [{"addr": "node0:0"}, {"bind": ":0"}])
async def test_the_leader_keeps_the_port_that_it_picked(autojump_clock, settings):
    async with simulate(2) as sim:
        leader = Runner(sim, 0, failing(1), **settings)
        await trio.sleep(1)
        [port] = [event.port for event in leader.events if isinstance(event, Listening)]
        worker = Runner(sim, 1, report_attempt, addr=f"node0:{port}")
        assert await results([leader, worker]) == [1, 1]


async def test_no_body_starts_until_every_old_one_has_unwound(autojump_clock):
    async def slow(replica):
        await shielded_sleep(0 if replica.attempt else 40)

    async def when(replica):
        await failing(1)(replica)
        return trio.current_time()

    async with simulate(2) as sim:
        assert (await results(start(sim, when, slow)))[0] > 40


async def test_a_failed_body_is_freed_before_the_next_one_runs(autojump_clock):
    class Model:
        pass

    async def body(replica):
        if models:
            return models[0]()
        model = Model()
        models.append(weakref.ref(model))
        raise MemoryError

    models = []
    logging.disable()  # pytest keeps every record, and so its traceback.
    try:
        assert await run_replica(body) is None
    finally:
        logging.disable(logging.NOTSET)


async def test_the_log_has_each_restart_and_the_traceback_that_nobody_else_sees(
    autojump_clock, caplog
):
    async def body(replica):
        if replica.attempt == 0:
            raise OSError("one\n\x1b[2Jtwo")

    async with simulate(2) as sim:
        await results(start(sim, body, report_attempt))
    ours, theirs = (r for r in caplog.records if getattr(r, "event", None) == "restarting")
    if ours.rank:
        ours, theirs = theirs, ours
    assert ours.getMessage() == "restart 1 of 3 in 0.1 s: OSError: one\\n\\x1b[2Jtwo"
    assert (ours.name, ours.levelname, ours.exc_info[0]) == ("trio_replica", "WARNING", OSError)
    assert "rank 0" in theirs.getMessage()
    assert (theirs.attempt, theirs.exc_info) == (1, None)


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"body": None}, TypeError, "body"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"max_restarts": math.inf}, TypeError, "max_restarts"),
        ({"stable_after": math.nan}, ValueError, "stable_after"),
        ({"stable_after": idle}, TypeError, "stable_after"),
        ({"stop": True}, TypeError, "stop"),
        ({"restart_timeout": 0}, ValueError, "restart_timeout"),
        ({"restart_timeout": "1"}, TypeError, "restart_timeout"),
        ({"on_event": idle}, TypeError, "on_event"),
        ({"config": [1]}, TypeError, "config must be a mapping"),
        ({"config": {"a": object()}}, TypeError, "in config"),
        ({"config": {"trio_replica.max_restarts": 1}}, ValueError, "choose another"),
        ({"silence_timeout": 0}, ValueError, "silence_timeout"),
        ({"max_restart": 1}, TypeError, "no option 'max_restart'"),
    ],
)
async def test_bad_arguments_fail_at_once(autojump_clock, arguments, kind, named, stopped):
    stop = trio.Event()
    if stopped:
        stop.set()
    with pytest.raises(kind, match=named):
        await run_replica(**{"body": serve, "stop": stop, **arguments})
    assert trio.current_time() == 0
