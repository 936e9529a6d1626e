import collections
import contextlib
import dataclasses
import itertools
import signal
import sys
import time
from functools import partial

import pytest
import trio

from trio_replica import RankLost, Restarting, open_child, open_replica, run_replica, testing
from trio_replica.testing import open_simulation
from trio_replica.testing._chaos import shrink
from trio_replica.testing._chaos.plan import KINDS, USUAL_KINDS, Dice, Fault

BRIEF = {"seconds": 60, "recovery": 60, "leave_within": None}


async def idle(_=None):
    await trio.sleep_forever()


async def assembles_alone():
    async with open_replica("", rank=0, nnodes=1):
        await trio.sleep_forever()


async def serve(replica):
    async with open_child(["engine"]) as engine, trio.open_nursery() as nursery:

        async def watch():
            replica.fail(f"the engine exited with {await engine.wait()}")

        nursery.start_soon(watch)
        await replica.stop_requested()
        nursery.cancel_scope.cancel()


async def launcher():
    stop = trio.Event()
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:

            async def on_sigterm():
                async for _ in signals:
                    stop.set()

            nursery.start_soon(on_sigterm)
            await run_replica(serve, stop=stop, timeout=30)
            nursery.cancel_scope.cancel()


def run_chaos(seed, async_fn=launcher, nnodes=3, **options):
    async def story():
        async with open_simulation(nnodes) as sim:
            sim.program("engine", idle)
            result = await sim.chaos(async_fn, **BRIEF | options)
            return result, sim.trace

    return testing.run(story, seed=seed)


def draw_plan(seed, kinds, seconds, *, spares=0, outlast=None):
    return Dice(seed, 3, spares, 10, 0.001).plan(kinds, seconds, outlast)


def seed_with(kind):
    """A seed whose only fault is of this kind, and finds the replica at rest."""
    for seed in itertools.count():
        first, *others = draw_plan(seed, [kind], 60).faults
        if first.at > 5 and not others:
            return seed


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_lands_and_the_replica_is_whole_afterwards(autojump_clock, kind):
    async with open_simulation(3, seed=seed_with(kind)) as sim:
        sim.program("engine", idle)
        told = []
        result = await sim.chaos(launcher, faults=[kind], on_step=told.append, **BRIEF)
        assert {fault.kind for fault in result.faults} == {kind}
        assert tuple(told) == result.steps
        word = {"power_off": "power off", "kill_child": "SIGKILL", "sigterm": "SIGTERM"}
        first = [entry for entry in sim.trace if entry.time == round(result.faults[0].time, 9)]
        assert word.get(kind, kind) in str(first[0])

        healed = len(sim.trace)
        await trio.sleep(30)
        assert [node.rank for node in result.nodes if node.running] == [0, 1, 2]
        assert [len(node.children) for node in result.nodes] == [1, 1, 1]
        assert "Ended" not in str(sim.trace[healed:])


@pytest.mark.parametrize("kind", ["freeze", "partition", "dns", "power_off"])
async def test_a_fault_that_outlasts_the_chaos_is_healed(autojump_clock, kind):
    async with open_simulation(2, seed=1) as sim:
        options = {"seconds": 1, "timescale": 1e5, "recovery": None, "leave_within": None}
        result = await sim.chaos(assembles_alone, faults=[kind], **options)
        assert result.faults and trio.current_time() == pytest.approx(1)
        assert all(node.running and not node._frozen for node in result.nodes)
        assert not sim._cluster._cuts
        with pytest.raises(ConnectionRefusedError):  # So the name is known, and the host is up.
            await sim.connect(host="node1")


def test_the_seeds_differ_in_their_kinds_and_aim_their_faults():
    plans = [draw_plan(seed, USUAL_KINDS, 600) for seed in range(100)]
    assert len({frozenset(fault.kind for fault in plan.faults) for plan in plans}) > 30
    faults = [fault for plan in plans for fault in plan.faults]
    cues = collections.Counter(fault.cue.__name__ for fault in faults if fault.cue)
    assert all(cues[name] > 20 for name in ("Joined", "Assembled", "Ended", "Restarting"))
    crossing = [
        (one.at, one.cue) == (other.at, other.cue) and abs(one.delay - other.delay) < 0.001
        for plan in plans
        for one, other in itertools.combinations(plan.faults, 2)
    ]
    assert sum(crossing) > 100


def test_a_fault_follows_its_cue():
    run_chaos(0)
    fault = dataclasses.replace(shrink.latest.plan.faults[0], kind="crash", rank=1, seconds=1)
    first = dataclasses.replace(fault, at=20, cue=None, delay=0)
    second = dataclasses.replace(first, rank=2, cue=Restarting, delay=0.05)
    with shrink.substituting(0, dataclasses.replace(shrink.latest.plan, faults=(first, second))):
        result, trace = run_chaos(0)
    backing_off = next(entry.time for entry in trace if entry.text.startswith("Restarting"))
    assert [fault.time for fault in result.faults] == pytest.approx([20, backing_off + 0.05])


@pytest.mark.parametrize("seed", range(4))
def test_the_lines_of_a_run_give_the_very_same_trace(seed):
    _, trace = run_chaos(seed, faults=KINDS)
    with shrink.substituting(0, shrink.latest.script):
        assert run_chaos(seed, faults=KINDS)[1] == trace
    assert run_chaos(seed, faults=set(KINDS))[1] == trace


def test_no_sigterm_unless_it_is_named():
    async def story():
        async with open_simulation(2) as sim:
            return (await sim.chaos(assembles_alone, recovery=None)).faults

    kinds = {fault.kind for seed in range(20) for fault in testing.run(story, seed=seed)}
    assert kinds == set(USUAL_KINDS) - {"kill_child"}  # These nodes have no children.


def test_one_plan_in_eight_at_least_ends_with_a_childs_death():
    """Only then does a launcher that ignores its child stay broken until the test looks."""
    plans = [Dice(seed, 3, 0, 10, 0.001).plan(USUAL_KINDS, 600, 300) for seed in range(400)]
    lasts = [max(plan.faults, key=lambda fault: fault.at + fault.delay) for plan in plans]
    assert sum(last.kind == "kill_child" and last.cue is None for last in lasts) >= 50


def test_one_node_is_enough():
    assert any(run_chaos(seed, nnodes=1)[0].faults for seed in range(3))


# Replacing


@pytest.mark.parametrize("exits", [False, True])
def test_a_node_that_ends_with_a_loss_is_replaced(exits):
    async def once():
        try:
            async with open_replica():
                await trio.sleep_forever()
        except RankLost:
            if exits:
                sys.exit(1)
            raise

    result, _ = run_chaos(seed_with("crash"), once, faults=["crash"])
    starts = collections.Counter(step.rank for step in result.steps if step.kind == "start")
    assert min(starts.values()) > 1


def test_a_job_that_has_finished_is_not_run_again():
    async def job():
        async with open_replica() as replica:
            await replica.finish()

    result, _ = run_chaos(0, job, faults=[])
    assert [step.kind for step in result.steps] == ["start", "start", "start", "heal"]


def starts_of(result):
    return collections.Counter(step.host for step in result.steps if step.kind == "start")


@pytest.mark.parametrize("code", [1, 0, None])
def test_a_node_that_returns_before_the_job_has_finished_is_started_again(code):
    async def once():
        try:
            await run_replica(idle, max_restarts=0)
        except RankLost:
            return code

    result, _ = run_chaos(seed_with("crash"), once, faults=["crash"])
    assert set(starts_of(result).values()) == {2} and "2 assemblies" in str(result)


def test_a_job_that_was_evicted_runs_again_and_then_finishes_for_good():
    async def work(replica):
        with trio.open_signal_receiver(signal.SIGTERM) as signals, trio.move_on_after(100):
            await anext(signals)
            replica.shutdown("evicted")

    options = {"faults": ["sigterm"], "recovery": 600}
    result, trace = run_chaos(seed_with("sigterm"), partial(run_replica, work), **options)
    assert "kind=shutdown" in str(trace) and set(starts_of(result).values()) == {2}

    async def story():
        async with open_simulation(3) as sim:
            result = await sim.chaos(run_replica, work, seconds=600, faults=["sigterm"])
            return result.faults, [entry.text for entry in sim.trace if entry.host == "node0"]

    for seed in range(10):
        assert sum("kind=finished" in text for text in testing.run(story, seed=seed)[1]) <= 1


def test_a_job_that_finishes_in_spite_of_sigterm_may_decline_to_run_again():
    async def job():
        with trio.open_signal_receiver(signal.SIGTERM):
            if not done:
                await run_replica(work)
                done.append(True)

    async def work(replica):
        await trio.sleep(58)

    done = []
    result, _ = run_chaos(seed_with("sigterm"), job, faults=["sigterm"])
    assert "(1 sigterm), 1 assembly" in str(result)


def test_an_exit_code_may_answer_a_fault():
    async def main():
        with contextlib.suppress(RankLost):
            await run_replica(idle, max_restarts=0)
        sys.exit(1)

    assert "2 assemblies" in str(run_chaos(seed_with("crash"), main, faults=["crash"])[0])


def test_no_fault_is_counted_once_the_job_is_over():
    async def work(replica):
        pass

    result, _ = run_chaos(seed_with("partition"), partial(run_replica, work), faults=["partition"])
    assert str(result).startswith("0 faults, 1 assembly")


class EngineDied(Exception):
    pass


async def raises_when_its_engine_dies(grouped):
    async def serve(replica):
        async with open_child(["engine"]) as engine:
            await engine.wait()
        raise ExceptionGroup("", [EngineDied()]) if grouped else EngineDied()

    await run_replica(serve, max_restarts=0)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("tolerate", [EngineDied, (EngineDied,), [KeyError, EngineDied]])
def test_a_tolerated_exception_starts_the_node_again(grouped, tolerate):
    launcher, seed = partial(raises_when_its_engine_dies, grouped), seed_with("kill_child")
    with pytest.raises(ExceptionGroup if grouped else EngineDied):
        run_chaos(seed, launcher, faults=["kill_child"], tolerate=KeyError)

    result, trace = run_chaos(seed, launcher, faults=["kill_child"], tolerate=tolerate)
    assert set(starts_of(result).values()) == {2} and "2 assemblies" in str(result)
    with shrink.substituting(0, shrink.latest.script):  # Its lines tolerate that too.
        assert run_chaos(seed, launcher)[1] == trace


# Checking


async def returns_at_once():
    pass


@pytest.mark.parametrize("async_fn", [idle, returns_at_once])
@pytest.mark.parametrize("recovery", [60, None])
def test_a_launcher_that_opens_no_replica_fails(async_fn, recovery):
    with pytest.raises(AssertionError, match="no replica assembled"):
        run_chaos(0, async_fn, recovery=recovery)
    assert shrink.latest is None


@pytest.mark.parametrize("recovery", [60, None])
def test_a_replica_that_cannot_assemble_fails(recovery):
    async def one_too_many():
        await run_replica(idle, nnodes=4, timeout=30)

    with pytest.raises(AssertionError, match="the replica has not formed"):
        run_chaos(0, one_too_many, faults=[], recovery=recovery)


@pytest.mark.parametrize("max_restarts", [0, 1000])
def test_a_replica_that_forms_but_never_lasts_fails(max_restarts):
    async def broken(replica):
        replica.fail("the engine does not start")

    async def main():
        with contextlib.suppress(RankLost):
            await run_replica(broken, max_restarts=max_restarts)
        return 1

    with pytest.raises(AssertionError, match="does not last"):
        run_chaos(0, main, faults=[])
    with shrink.substituting(0, shrink.latest.script), pytest.raises(AssertionError, match="last"):
        run_chaos(0, main)


def test_a_job_of_many_short_replicas_has_recovered():
    async def main():
        while True:
            async with open_replica() as replica:
                await trio.sleep(5)
                await replica.finish()

    assert run_chaos(0, main, faults=[])[1][-1].time < 75


def test_with_no_recovery_chaos_still_waits_for_the_first_assembly():
    async def late():
        await trio.sleep(100)
        await run_replica(idle)

    result, trace = run_chaos(0, late, faults=[], recovery=None)
    assert "1 assembly" in str(result) and 100 < trace[-1].time < 105


def test_the_result_says_what_was_exercised():
    run_chaos(0, spares=1)
    crash = Fault("crash", 1, at=20, seconds=5, by_seat=True)
    with shrink.substituting(0, dataclasses.replace(shrink.latest.plan, faults=(crash,))):
        result, _ = run_chaos(0, spares=1)
    assert str(result) == (
        "1 fault (1 crash), 2 assemblies, 2 restarts in place, 1 node started again, "
        "1 change of seat"
    )


def slow_to_leave(seconds):
    async def body(replica):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds if replica.rank == 1 and replica.attempt == 0 else 0)

    return partial(run_replica, body, seat_timeout=5, timeout=600)


def run_plan(faults, async_fn, **options):
    run_chaos(0, spares=options.get("spares", 0))
    with shrink.substituting(0, dataclasses.replace(shrink.latest.plan, faults=faults)):
        return run_chaos(0, async_fn, **options)


@pytest.mark.parametrize("spares", [0, 2])  # With spares, the replica is whole long before.
def test_a_block_that_is_not_left_in_time_is_found(spares):
    faults = (Fault("crash", 2, at=20, seconds=1, by_seat=True),)
    options = {"spares": spares, "recovery": 600}
    run_plan(faults, slow_to_leave(99), leave_within=100, **options)
    run_plan(faults, slow_to_leave(101), leave_within=None, **options)
    with pytest.raises(AssertionError, match="still in its block long after the replica ended"):
        run_plan(faults, slow_to_leave(101), leave_within=100, **options)
    with shrink.substituting(0, shrink.latest.script), pytest.raises(AssertionError, match="still"):
        run_chaos(0, slow_to_leave(101))


def test_time_spent_frozen_is_not_time_to_leave():
    faults = Fault("crash", 2, at=20, seconds=1), Fault("freeze", 1, at=21, seconds=35)
    run_plan(faults, slow_to_leave(5), leave_within=10)


def test_some_seeds_hold_a_fault_for_longer_than_any_cleanup_may_take():
    def lengths(**options):
        async def story():
            async with open_simulation(2, **options) as sim:
                await sim.chaos(assembles_alone, faults=["partition"], seconds=60, recovery=None)
            cut = [entry.time for entry in sim.trace if entry.kind in ("partition", "heal")]
            return cut[-1] - cut[0] if len(cut) > 1 else 0

        return [testing.run(story, seed=seed) for seed in range(15)]

    assert min(lengths()) < 60 and max(lengths()) > 320
    assert max(lengths(max_time=200)) < 60


def test_some_seeds_bring_a_node_back_under_another_rank():
    async def remembering():
        async def body(replica):
            ranks.add(replica.rank)
            moved.append(len(ranks) > 1)
            await trio.sleep_forever()

        ranks = set()
        await run_replica(body)

    seeds = 0
    for seed in range(20):
        moved = []
        run_chaos(seed, remembering, spares=1, seconds=100)
        seeds += any(moved)
    assert seeds >= 3


@pytest.mark.parametrize("error", [KeyError("bug"), SystemExit(3)])
async def test_an_exception_comes_out_at_once(autojump_clock, error):
    async def buggy():
        await trio.sleep(5)
        raise error

    with pytest.raises(type(error)):
        async with open_simulation(1) as sim:
            await sim.chaos(buggy, faults=[])
    assert trio.current_time() < 7


def test_a_node_that_ignores_sigterm_is_found():
    async def deaf():
        with trio.open_signal_receiver(signal.SIGTERM):
            await run_replica(idle)

    with pytest.raises(AssertionError, match=r"rank \d still runs long after SIGTERM"):
        run_chaos(seed_with("sigterm"), deaf, faults=["sigterm"])


def test_a_launcher_that_never_comes_back_is_found():
    async def stuck():
        try:
            async with open_replica():
                await trio.sleep_forever()
        except RankLost:
            await trio.sleep_forever()

    with pytest.raises(AssertionError, match="the replica has not formed"):
        run_chaos(seed_with("crash"), stuck, faults=["crash"])
    run_chaos(seed_with("crash"), stuck, faults=["crash"], recovery=None)


def test_an_assembly_that_straddles_the_healing_is_no_finding():
    async def story(seconds):
        async with open_simulation(2, latency=1) as sim:
            await sim.chaos(run_replica, idle, faults=[], seconds=seconds, timescale=0.01)
            return [entry.time for entry in sim.trace if entry.text.startswith("Assembled")]

    leader, worker = testing.run(story, 20, seed=0)
    assert len(testing.run(story, (leader + worker) / 2, seed=0)) == 2


@pytest.mark.parametrize("kind", ["freeze", "partition", "power_off"])
def test_a_fault_that_is_long_over_explains_no_silence(kind):
    async def blocks_late(replica):
        if replica.rank == 1 and trio.current_time() > 100:
            time.sleep(20)  # noqa: ASYNC251
        await trio.sleep_forever()

    main = partial(run_replica, blocks_late)
    faults = Fault(kind, 2, at=10, seconds=20, side=(2,)), Fault("crash", 2, at=120, seconds=1)
    with pytest.raises(AssertionError, match="rank 1 went silent with no fault"):
        run_plan(faults, main, seconds=200)
    with shrink.substituting(0, shrink.latest.script), pytest.raises(AssertionError, match="sil"):
        run_chaos(0, main)


async def test_a_straggler_may_end_as_expected_after_chaos_has_returned(autojump_clock):
    async def main():
        async with open_replica():
            await trio.sleep(70)
            raise EngineDied

    async with open_simulation(1) as sim:
        result = await sim.chaos(main, faults=[], seconds=10, tolerate=EngineDied)
        assert result.nodes[0].running
        await trio.sleep(100)
        assert not result.nodes[0].running


async def test_silence_that_the_test_itself_causes_is_no_finding(autojump_clock):
    def on_step(step):
        if step.kind == "start":
            nodes.append(step.node)

    async def freeze_one():
        await trio.sleep(10)
        nodes[0].freeze(20)

    nodes = []
    async with open_simulation(2) as sim, trio.open_nursery() as nursery:
        nursery.start_soon(freeze_one)
        await sim.chaos(run_replica, idle, faults=[], on_step=on_step, **BRIEF)
        assert "kind=silent" in str(sim.trace)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"spares": 1}, ValueError, "spares need a replica of two nodes or more"),
        ({"spares": -1}, ValueError, "spares must be a whole number"),
        ({"faults": "crash"}, TypeError, r"such as \['crash'\]"),
        ({"faults": ["fire"]}, ValueError, "no fault 'fire': choose among crash, power_off"),
        ({"faults": ["partition"]}, ValueError, "partition needs two nodes"),
        ({"seconds": 0}, ValueError, "seconds must be more than 0"),
        ({"seconds": float("inf")}, ValueError, "seconds must be a finite number"),
        ({"timescale": "1"}, TypeError, "timescale must be"),
        ({"recovery": -1}, ValueError, "recovery must be"),
        ({"leave_within": 0}, ValueError, "leave_within must be"),
        ({"tolerate": [OSError()]}, TypeError, "tolerate takes exception types"),
        ({"tolerate": "OSError"}, TypeError, "tolerate takes exception types"),
        ({"on_step": 1}, TypeError, "on_step must be a function"),
    ],
)
async def test_bad_arguments_are_explained(autojump_clock, options, error, text):
    async with open_simulation(1) as sim:
        with pytest.raises(error, match=text):
            await sim.chaos(idle, **options)
        assert not sim.trace
