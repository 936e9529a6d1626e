import collections
import dataclasses
import itertools
import signal
import sys

import pytest
import trio

from trio_replica import RankLost, Restarting, open_child, open_replica, run_replica, testing
from trio_replica.testing import open_simulation
from trio_replica.testing._chaos import journal
from trio_replica.testing._chaos.plan import KINDS, USUAL_KINDS, draw_plan

BRIEF = {"seconds": 60, "recovery": 60}


async def idle(_=None):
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


def seed_with(kind):
    """A seed whose only fault is of this kind, and finds the replica at rest."""
    for seed in itertools.count():
        first, *others = draw_plan(seed, 3, [kind], 60, 10, 0.001).faults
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
        result = await sim.chaos(idle, faults=[kind], seconds=1, timescale=1e5, recovery=None)
        assert result.faults and trio.current_time() == pytest.approx(1)
        assert all(node.running and not node._frozen for node in result.nodes)
        assert not sim._cluster._cuts
        with pytest.raises(ConnectionRefusedError):  # So the name is known, and the host is up.
            await sim.connect(host="node1")


def test_the_seeds_differ_in_their_kinds_and_aim_their_faults():
    plans = [draw_plan(seed, 3, USUAL_KINDS, 600, 10, 0.001) for seed in range(100)]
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
    fault = dataclasses.replace(journal.latest.plan.faults[0], kind="crash", rank=1, seconds=1)
    first = dataclasses.replace(fault, at=20, cue=None, delay=0)
    second = dataclasses.replace(first, rank=2, cue=Restarting, delay=0.05)
    with journal.substituting(0, dataclasses.replace(journal.latest.plan, faults=(first, second))):
        result, trace = run_chaos(0)
    backing_off = next(entry.time for entry in trace if entry.text.startswith("Restarting"))
    assert [fault.time for fault in result.faults] == pytest.approx([20, backing_off + 0.05])


@pytest.mark.parametrize("seed", range(4))
def test_the_lines_of_a_run_give_the_very_same_trace(seed):
    _, trace = run_chaos(seed, faults=KINDS)
    with journal.substituting(0, journal.latest.story):
        assert run_chaos(seed, faults=KINDS)[1] == trace
    assert run_chaos(seed, faults=set(KINDS))[1] == trace


def test_no_sigterm_unless_it_is_named():
    async def story():
        async with open_simulation(2) as sim:
            return (await sim.chaos(idle)).faults

    kinds = {fault.kind for seed in range(20) for fault in testing.run(story, seed=seed)}
    assert kinds == set(USUAL_KINDS) - {"kill_child"}  # These nodes have no children.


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


# Checking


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
        ({"on_step": 1}, TypeError, "on_step must be a function"),
    ],
)
async def test_bad_arguments_are_explained(autojump_clock, options, error, text):
    async with open_simulation(1) as sim:
        with pytest.raises(error, match=text):
            await sim.chaos(idle, **options)
        assert not sim.trace
