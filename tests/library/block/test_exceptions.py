"""Rule 6: exceptions come out bare, and the body's own comes out as the same object."""

import traceback

import pytest
import trio

from tests.library.helpers.story import Rank, at, finish, idle, raising, seeded, simulate, start
from trio_replica import AssemblyTimeout, LossReason, RankLost, open_replica

pytestmark = seeded

MAKERS = {
    "plain": lambda: ValueError("mine"),
    "exit": lambda: SystemExit(3),
    "interrupt": KeyboardInterrupt,
    "too_slow": trio.TooSlowError,
    "group_of_one": lambda: ExceptionGroup("mine", [ValueError()]),
    "base_group": lambda: BaseExceptionGroup("mine", [SystemExit(3), trio.TooSlowError()]),
    "stop_iteration": StopAsyncIteration,
    "generator_exit": GeneratorExit,
    "another_replicas": lambda: RankLost("theirs", rank=9, reason=LossReason.SILENT),
    "another_timeout": lambda: AssemblyTimeout("theirs", missing=(9,)),
}
any_error = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def printed(error):
    return "".join(traceback.format_exception(error))


@any_error
@pytest.mark.parametrize(("nnodes", "culprit"), [(1, 0), (2, 0), (2, 1)])
async def test_the_bodys_exception_comes_out_untouched(autojump_clock, nnodes, culprit, make):
    error, context = make(), KeyError("earlier")

    async def failing_body(replica):
        try:
            raise context
        except KeyError:
            raise error  # noqa: B904

    async with simulate(nnodes) as sim:
        ranks = [Rank(sim, n, failing_body if n == culprit else idle) for n in range(nnodes)]
        assert await ranks.pop(culprit).raises(type(error)) is error
        for rank in ranks:
            await rank.loses(culprit, "raised")
    assert (error.__context__, error.__cause__, error.__suppress_context__) == (
        context,
        None,
        False,
    )
    assert "failing_body" in printed(error)


@any_error
@pytest.mark.parametrize("cause", ["loss", "shutdown", "cancellation"])
async def test_an_exception_from_cleanup_wins(autojump_clock, cause, make):
    error = make()

    async def body(replica):
        try:
            await trio.sleep_forever()
        finally:
            raise error

    async with simulate(2) as sim:
        leader, worker = start(sim, idle, body)
        await trio.sleep(1)
        causes = {
            "loss": leader.node.crash,
            "shutdown": leader.replica.shutdown,
            "cancellation": worker.scope.cancel,
        }
        causes[cause]()
        raised = await worker.raises(type(error))
    if cause == "cancellation" and isinstance(error, BaseExceptionGroup):
        assert raised.exceptions == error.exceptions  # The caller's own scope has copied it.
    else:
        assert raised is error


async def test_an_exception_after_finish_comes_out_and_troubles_nobody(autojump_clock):
    async def body(replica):
        await replica.finish()
        raise OSError

    async with simulate(2) as sim:
        leader, worker = start(sim, finish, body)
        await worker.raises(OSError)
        await leader.returns()


async def test_a_loss_comes_out_bare_through_the_bodys_own_nursery(autojump_clock):
    async def body(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            nursery.start_soon(replica.barrier)

    async with simulate(2) as sim:
        leader, _ = start(sim, body, at(1, raising(OSError())))
        await leader.loses(1, "raised")


async def test_a_task_that_fails_in_cleanup_comes_out_without_the_cancellations(autojump_clock):
    error = KeyError()

    async def fail_in_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            raise error

    async def body(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            nursery.start_soon(fail_in_cleanup)

    async with simulate(2) as sim:
        leader, _ = start(sim, body, at(1, raising(OSError())))
        assert (await leader.raises(ExceptionGroup)).exceptions == (error,)


async def test_the_traceback_of_a_loss_is_not_buried_under_a_cancellation(autojump_clock):
    async with simulate(2) as sim:
        leader, _ = start(sim, idle, raising(OSError()))
        assert "During handling" not in printed(await leader.loses(1, "raised"))


@pytest.mark.parametrize("rank", [0, 1])
async def test_the_traceback_of_a_timeout_tells_one_story(autojump_clock, rank):
    async with simulate(2) as sim:
        lonely = Rank(sim, rank, timeout=1)
        await lonely.node.wait()
    assert isinstance(lonely.error, AssemblyTimeout)
    assert "During handling" not in printed(lonely.error)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("timeout", [5, 60])
async def test_the_callers_own_deadline_is_not_converted(autojump_clock, rank, timeout):
    async def impatient():
        with trio.fail_after(5):
            async with open_replica(timeout=timeout):
                pass

    async with simulate(2) as sim:
        with pytest.raises(trio.TooSlowError) as caught:
            await sim.start(rank, impatient).wait()
    assert caught.type is trio.TooSlowError


async def test_a_block_inside_a_block_lets_the_outer_loss_through(autojump_clock):
    async def body(outer):
        async with open_replica(nnodes=1):
            await trio.sleep_forever()

    async with simulate(2) as sim:
        leader, _ = start(sim, body, at(1, raising(OSError())))
        await leader.loses(1, "raised")
