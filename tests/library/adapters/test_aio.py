"""The block under asyncio: how it begins, and every way in which it ends."""

import asyncio
import contextlib
import threading
import time

import pytest
import trio

from tests.library.adapters import peers
from tests.library.adapters.peers import in_asyncio, library_threads, settings, until
from tests.library.helpers.loopback import PATIENCE, assert_port_is_free
from trio_replica import (
    Assembled,
    AssemblyTimeout,
    BindError,
    CollectiveMismatch,
    Ended,
    Joined,
    Listening,
    RankLost,
    aio,
)
from trio_replica.aio import open_replica


def forever():
    return asyncio.Event().wait()


async def in_gather(call):
    [result] = await asyncio.gather(call)
    return result


async def in_a_group(call):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(call)
    return task.result()


async def in_wait_for(call):
    return await asyncio.wait_for(call, 600)


def nested(call, through, depth):
    for _ in range(depth):
        call = through(call)
    return call


async def cancel_until_done(task):
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0)


@in_asyncio
async def test_members_and_collectives(port, peer):
    async def other(replica):
        await replica.barrier()
        got = await replica.broadcast(), await replica.all_gather("b")
        with pytest.raises(CollectiveMismatch):
            await replica.barrier()
        replica.request_stop("maintenance")
        await replica.finish()
        return replica.id, got

    worker = peer(other, name="job")
    async with open_replica(**settings(port, name="job", attempt=2)) as replica:
        assert (replica.rank, replica.nnodes, replica.is_leader) == (0, 2, True)
        assert (replica.name, replica.attempt, replica.rendezvous.port) == ("job", 2, port)
        assert replica.address == replica.leader_host == "127.0.0.1"
        assert [member.rank for member in await replica.members()] == [0, 1]
        await replica.barrier()
        assert await replica.broadcast({"a": (1,)}) == {"a": [1]}
        assert await replica.all_gather("a") == ["a", "b"]
        with pytest.raises(CollectiveMismatch):
            await replica.broadcast()
        assert await replica.stop_requested() == "maintenance"
        assert replica.ending is None
        await replica.finish()
        await asyncio.sleep(0.01)  # Nothing cancels the rest of the block.
    assert library_threads() == []
    assert replica.ending.kind == "finished"
    assert worker.outcome() == (replica.id, ({"a": [1]}, ["a", "b"]))
    assert await replica.stop_requested() == "maintenance"
    with pytest.raises(trio.ClosedResourceError):
        await replica.barrier()


@in_asyncio
async def test_bad_arguments_raise_in_the_caller():
    with pytest.raises(ValueError, match="silence_timeout"):
        async with open_replica(silence_timeout=-1):
            pass
    with pytest.raises(TypeError, match="on_event must be a plain function"):
        open_replica(on_event=peers.idle)
    endless = []
    endless += [endless, endless]
    async with (block := open_replica()) as replica:
        with pytest.raises(TypeError, match="must be a string"):
            replica.shutdown(3)
        with pytest.raises(ValueError, match="contains itself"):
            await replica.broadcast(endless)
        with pytest.raises(ValueError, match="seconds must be more than 0"):
            async with replica.allow_silence(0):
                pass
    with pytest.raises(RuntimeError, match="only once"):
        await block.__aenter__()


@in_asyncio
async def test_a_failed_assembly_raises_bare(port):
    with pytest.raises(AssemblyTimeout):
        async with open_replica(**settings(port, timeout=0.01)):
            pytest.fail("entered")
    assert library_threads() == []
    assert_port_is_free(port)


@in_asyncio
async def test_an_error_keeps_its_cause(port, peer):
    listening = threading.Event()
    peer(rank=0, on_event=lambda _: listening.set())
    until(listening.is_set)
    with pytest.raises(BindError) as caught:
        async with open_replica(**settings(port)):
            pass
    assert isinstance(caught.value.__cause__, OSError)


# A loss


@pytest.mark.parametrize("wait", ["elsewhere", "in a call", "in a group", "in gather", "wait_for"])
@pytest.mark.parametrize("ending", ["loss", "shutdown"])
@in_asyncio
async def test_the_end_cancels_the_body(port, peer, wait, ending):
    peer(peers.fail_on_request if ending == "loss" else peers.shut_down_on_request)
    expected = pytest.raises(RankLost, match="engine") if ending == "loss" else None
    with expected or contextlib.nullcontext():
        async with open_replica(**settings(port)) as replica:
            replica.request_stop()
            with contextlib.suppress(Exception):
                if wait == "elsewhere":
                    await forever()
                elif wait == "in a call":
                    await replica.barrier()
                elif wait == "in gather":
                    await asyncio.gather(replica.barrier(), replica.channel("a").receive())
                elif wait == "wait_for":
                    await asyncio.wait_for(replica.barrier(), 600)
                else:
                    async with asyncio.TaskGroup() as group:
                        group.create_task(replica.barrier())
                        group.create_task(replica.channel("a").receive())
            pytest.fail("the body went on")
    assert asyncio.current_task().cancelling() == 0
    assert library_threads() == []
    await asyncio.sleep(0.001)  # No stray cancellation follows.


@in_asyncio
async def test_other_tasks_that_are_in_a_call_get_the_loss(port, peer):
    peer(peers.fail_on_request)
    with pytest.raises(RankLost) as caught:
        async with open_replica(**settings(port)) as replica:
            channel = replica.channel("requests")
            calls = [channel.ask(n) for n in range(30)] + [channel.receive(), channel.receive()]
            handlers = [asyncio.create_task(call) for call in [*calls, replica.barrier()]]
            await replica.members()
            replica.request_stop()
            await forever()
    errors = [caught.value, *await asyncio.gather(*handlers, return_exceptions=True)]
    assert {(type(e), e.rank, e.data["code"]) for e in errors} == {(RankLost, 1, 7)}
    assert len({id(error) for error in errors}) == len(errors)  # Each has its own traceback.


@pytest.mark.parametrize("ending", ["loss", "shutdown"])
@in_asyncio
async def test_a_body_that_catches_the_cancellation_does_not_hang(port, peer, ending):
    peer(peers.fail_on_request if ending == "loss" else peers.shut_down_on_request)
    error = RankLost if ending == "loss" else trio.ClosedResourceError
    with pytest.raises(RankLost) if ending == "loss" else contextlib.nullcontext():
        async with open_replica(**settings(port)) as replica:
            replica.request_stop()
            with pytest.raises(asyncio.CancelledError):
                await forever()
            for call in replica.barrier, replica.stop_requested, replica.channel("a").receive:
                with pytest.raises(error):
                    await call()
            async with asyncio.TaskGroup() as group:  # Even so, the block raises nothing wrapped.
                group.create_task(replica.finish())


@in_asyncio
async def test_own_fail_and_shutdown_cancel_at_the_next_await():
    async with open_replica() as replica:
        replica.shutdown("done")
        assert replica.ending.detail == "done"
        await asyncio.sleep(0)
        pytest.fail("the body went on")
    with pytest.raises(RankLost, match="broken"):
        async with open_replica() as replica:
            replica.fail("broken")
    await asyncio.sleep(0.001)


@in_asyncio
async def test_another_thread_may_shut_down():
    async with open_replica() as replica:
        (thread := threading.Thread(target=replica.shutdown)).start()
        await forever()
    thread.join()


@pytest.mark.parametrize("through", [in_gather, in_a_group, in_wait_for])
@pytest.mark.parametrize("depth", [0, 1, 6, 100])
@in_asyncio
async def test_a_result_that_came_before_the_verdict_is_returned(port, peer, through, depth):
    async def other(replica):
        await replica.stop_requested()
        await replica.broadcast("last words", root=1)

    async def hold_the_loop_until_both_are_in():
        for _ in range(5):  # Until the call has been made.
            await asyncio.sleep(0)
        replica.request_stop()
        worker.outcome()
        for _ in range(50):  # Each of these waits for a turn of trio's scheduler.
            replica.request_stop()

    async def call():
        holders.append(asyncio.create_task(hold_the_loop_until_both_are_in()))
        return await replica.broadcast(root=1)

    worker, holders = peer(other), []
    async with open_replica(**settings(port)) as replica:
        assert await nested(call(), through, depth) == "last words"
    assert replica.ending.kind == "left"  # That is harmless, since the body was not cut short.
    await holders[0]


@in_asyncio
async def test_two_ranks_leave_after_a_barrier_however_deep_it_is_called(port):
    async def be(rank, depth):
        async with open_replica(**settings(port, rank)) as replica:
            await nested(replica.barrier(), in_gather, depth)

    for depths in [(0, 6), (6, 0)] * 10:
        await asyncio.gather(*map(be, [0, 1], depths))


@pytest.mark.slow
@in_asyncio
async def test_blocking_the_loop_does_not_use_up_the_time_to_leave(port, peer):
    async def save_results():
        await replica.barrier()
        until(lambda: replica.ending)
        await asyncio.sleep(0.01)  # The loop hears that the other rank has left.
        time.sleep(1.5)  # noqa: ASYNC251
        await asyncio.sleep(0.05)

    peer(lambda replica: replica.barrier())
    async with open_replica(**settings(port)) as replica:
        await nested(save_results(), in_gather, 6)


@pytest.mark.parametrize("through", [in_gather, in_a_group, in_wait_for])
@in_asyncio
async def test_a_call_that_left_cuts_short_cancels_the_body_at_any_depth(
    port, peer, monkeypatch, through
):
    monkeypatch.setattr(aio, "LEAVING_TOGETHER_SECONDS", 100 * PATIENCE)
    peer(peers.leave)
    with pytest.raises(RankLost, match="left"):
        async with open_replica(**settings(port)) as replica:
            with contextlib.suppress(Exception):
                await nested(replica.barrier(), through, 20)
            pytest.fail("the body went on")


@in_asyncio
async def test_left_is_a_loss_to_a_body_that_it_cut_short(port, peer, monkeypatch):
    monkeypatch.setattr(aio, "LEAVING_TOGETHER_SECONDS", 0.01)
    peer(peers.leave)
    with pytest.raises(RankLost, match="left"):
        async with open_replica(**settings(port)):
            with contextlib.suppress(asyncio.CancelledError):
                await forever()


# The body's own exception


@pytest.mark.parametrize(
    ("error", "detail"),
    [
        (ValueError("bad shard"), "ValueError: bad shard"),
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (ExceptionGroup("", [KeyError(1), KeyError(2)]), "KeyError: 1 (and 1 more)"),
        (trio.ClosedResourceError("mine"), "ClosedResourceError: mine"),
    ],
)
@in_asyncio
async def test_the_bodys_exception_comes_out_and_is_reported(port, peer, error, detail):
    worker = peer()
    with pytest.raises(type(error)) as caught:
        async with open_replica(**settings(port)):
            raise error
    assert caught.value is error and error.__context__ is None
    assert (worker.outcome().reason, worker.outcome().detail) == ("raised", detail)


@in_asyncio
async def test_the_bodys_exception_beats_a_loss(port, peer, monkeypatch):
    monkeypatch.setattr(aio, "LEAVING_TOGETHER_SECONDS", 0.01)
    peer(peers.leave)
    with pytest.raises(ZeroDivisionError):
        async with open_replica(**settings(port)):
            try:
                await forever()
            finally:
                raise ZeroDivisionError
    assert asyncio.current_task().cancelling() == 0


# A cancellation from outside


@in_asyncio
async def test_a_timeout_around_the_block_stays_one(port, peer):
    worker = peer()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit, open_replica(**settings(port)):
            limit.reschedule(0)
            await forever()
    assert worker.outcome().reason == "cancelled"


async def survive_a_failed_task_group():
    """Before Python 3.13, this leaves `Task.cancelling()` at 1 for ever."""

    async def child():
        raise ValueError

    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(child())


@pytest.mark.parametrize("wait", ["sleep", "call", "gather", "wait_for"])
@pytest.mark.parametrize("ending", ["fail", "shutdown"])
@in_asyncio
async def test_an_earlier_task_group_is_not_taken_for_a_cancellation(ending, wait):
    with pytest.raises(RankLost) if ending == "fail" else contextlib.nullcontext():
        async with open_replica() as replica:
            await survive_a_failed_task_group()
            getattr(replica, ending)("on purpose")
            await {
                "sleep": forever,
                "call": replica.channel("a").receive,
                "gather": lambda: asyncio.gather(forever(), forever()),
                "wait_for": lambda: asyncio.wait_for(forever(), 600),
            }[wait]()
            pytest.fail("the body went on")


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("wait", ["sleep", "spin", "call"])
@in_asyncio
async def test_a_cancellation_just_before_a_loss_stays_one(wait, stale):
    async def main():
        async with open_replica() as replica:
            if stale:
                await survive_a_failed_task_group()
            asyncio.get_running_loop().call_soon(task.cancel)
            replica.fail("broken")  # Its cancellation comes next in the same turn.
            try:
                for _ in range(1000 * (wait == "spin")):
                    await asyncio.sleep(0)
                await (replica.channel("a").receive() if wait == "call" else forever())
            finally:
                await asyncio.sleep(0.02)  # The loss's cancellation may land here.

    await asyncio.wait([task := asyncio.create_task(main())])
    assert task.cancelled()


@pytest.mark.parametrize("first", ["the loss", "the cancellation"])
@in_asyncio
async def test_a_cancellation_that_crosses_a_loss_stays_one(port, peer, first):
    peer(peers.fail_on_request)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit, open_replica(**settings(port)) as replica:
            events = [replica.request_stop, lambda: limit.reschedule(0)]
            if first == "the cancellation":
                events.reverse()
            events[0]()
            try:
                await forever()
            finally:
                events[1]()
                await forever()
    assert replica.ending.detail == "the engine crashed"
    assert asyncio.current_task().cancelling() == 0


@in_asyncio
async def test_a_cancellation_in_the_same_turn_as_a_loss_stays_one():
    async def main():
        async with open_replica() as replica:
            replica.fail("broken")
            asyncio.get_running_loop().call_soon(task.cancel)
            await forever()

    await asyncio.wait([task := asyncio.create_task(main())])
    assert task.cancelled()


@in_asyncio
async def test_the_outer_blocks_loss_passes_through_an_inner_block():
    with pytest.raises(RankLost, match="outer"):
        async with open_replica() as outer, open_replica() as inner:
            outer.fail("outer")
            await forever()
    assert inner.ending.kind == "cancelled"


@pytest.mark.parametrize("turns", [1, 2, "until it listens"])
@in_asyncio
async def test_repeated_cancellation_during_assembly(port, turns):
    listening = asyncio.Event()

    async def main():
        async with open_replica(**settings(port, on_event=lambda _: listening.set())):
            pytest.fail("entered")

    task = asyncio.create_task(main())
    if isinstance(turns, str):
        await listening.wait()
    else:
        for _ in range(turns):
            await asyncio.sleep(0)
    await cancel_until_done(task)
    assert task.cancelled() and library_threads() == []
    assert_port_is_free(port)


@in_asyncio
async def test_cancellation_as_assembly_completes(port, peer):
    def on_event(event):
        if isinstance(event, Assembled):
            task.cancel()

    async def main():
        async with open_replica(**settings(port, on_event=on_event)):
            await forever()

    worker = peer()
    await asyncio.wait([task := asyncio.create_task(main())])
    assert task.cancelled()
    assert worker.outcome().reason == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, KeyError()])
@in_asyncio
async def test_repeated_cancellation_during_teardown(port, peer, error):
    leader, leaving = peer(rank=0), asyncio.Event()

    async def main():
        async with open_replica(**settings(port, rank=1)):
            leader.freeze()  # So the goodbye takes its time, and the loop must run meanwhile.
            leaving.set()
            if error:
                raise error

    task = asyncio.create_task(main())
    await leaving.wait()
    assert library_threads()
    await cancel_until_done(task)
    assert library_threads() == []
    assert task.exception() is error if error else task.cancelled()


# Events and heartbeats


@in_asyncio
async def test_events_come_on_the_loop_in_order(port, peer):
    peer(peers.finish)
    seen = []

    def on_event(event):
        seen.append((type(event), asyncio.get_running_loop()))

    async with open_replica(**settings(port, on_event=on_event)) as replica:
        assert seen[-1][0] is Assembled
        await replica.finish()
    kinds = [kind for kind, _ in seen if kind in (Listening, Joined, Assembled, Ended)]
    assert kinds == [Listening, Joined, Assembled, Ended]
    assert {loop for _, loop in seen} == {asyncio.get_running_loop()}


@pytest.mark.parametrize("when", [Listening, Assembled, Ended])
@in_asyncio
async def test_an_exception_in_on_event_counts_as_the_bodys(port, peer, when):
    def on_event(event):
        if isinstance(event, when):
            raise KeyError("oops")

    worker = None if when is Listening else peer(peers.finish)
    with pytest.raises(KeyError):
        async with open_replica(**settings(port, on_event=on_event)) as replica:
            await (replica.finish() if when is Ended else forever())
    if when is Assembled:
        assert worker.outcome().detail == "KeyError: 'oops'"


@pytest.mark.slow
@in_asyncio
async def test_heartbeats_go_on_while_the_loop_is_blocked(port, peer):
    worker = peer(peers.finish, silence_timeout=1)
    async with open_replica(**settings(port)) as replica:
        time.sleep(2.5)  # noqa: ASYNC251
        await replica.finish()
    assert worker.outcome() is None
