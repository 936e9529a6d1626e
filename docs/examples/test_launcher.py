"""The launcher on a simulated cluster. Needs pytest-trio, with `trio_mode = true`."""

import contextlib

import pytest
import trio
from launcher import Launcher

from trio_replica import AssemblyTimeout, RankLost
from trio_replica.testing import open_simulation

NNODES = 3


class FakeEngine:
    def __init__(self, replica, load_time, drain_time):
        self.attempt = replica.attempt
        self.stopped_at = None
        self.drained = False
        self.died = trio.Event()
        self._load_time = load_time
        self._drain_time = drain_time

    async def loaded(self):
        await trio.sleep(self._load_time)

    async def exited(self):
        await self.died.wait()
        return 137

    async def drain(self):
        await trio.sleep(self._drain_time)
        self.drained = True


class Machine:
    """A launcher on a simulated node, and every engine that it has started."""

    def __init__(self, sim, rank, *, load_time=1, drain_time=20, **options):
        self.engines = []
        self._times = load_time, drain_time
        self.launcher = Launcher(self._start_engine, **options)
        self.node = sim.start(rank, self.launcher.run)

    @contextlib.asynccontextmanager
    async def _start_engine(self, replica):
        engine = FakeEngine(replica, *self._times)
        self.engines.append(engine)
        try:
            yield engine
        finally:
            engine.stopped_at = trio.current_time()

    @property
    def attempts(self):
        return [engine.attempt for engine in self.engines]


@contextlib.asynccontextmanager
async def serving(**options):
    async with open_simulation(NNODES) as sim:
        machines = [Machine(sim, rank, **options) for rank in range(NNODES)]
        await sim.assembled()
        await trio.sleep(5)
        yield sim, machines


async def test_a_ten_minute_load_is_no_timeout(autojump_clock, capsys):
    async with open_simulation(NNODES) as sim:
        machines = [Machine(sim, 0), Machine(sim, 1), Machine(sim, 2, load_time=600)]
        await trio.sleep(599)
        assert capsys.readouterr().out == ""
        await trio.sleep(2)
        assert capsys.readouterr().out == "all 3 ranks are serving\n"
        assert [machine.attempts for machine in machines] == [[0], [0], [0]]


async def test_a_missing_rank_is_named_and_no_engine_starts(autojump_clock):
    async with open_simulation(NNODES) as sim:
        for machine in [Machine(sim, 0), Machine(sim, 1)]:
            with pytest.raises(AssemblyTimeout) as caught:
                await machine.node.wait()
            assert caught.value.missing == (2,)
            assert machine.engines == []
        assert trio.current_time() == pytest.approx(300, abs=1)


@pytest.mark.replica_seeds(5)
async def test_an_engine_crash_restarts_all_until_the_limit(autojump_clock):
    async with serving(max_restarts=1) as (_, machines):
        machines[2].engines[0].died.set()
        await trio.sleep(5)
        assert [machine.attempts for machine in machines] == [[0, 1]] * NNODES

        machines[1].engines[1].died.set()
        for machine in machines:
            with pytest.raises(RankLost, match=r"rank 1 .*exited with code 137"):
                await machine.node.wait()


@pytest.mark.replica_seeds(5)
async def test_a_crashed_node_rejoins(autojump_clock):
    async with serving() as (sim, machines):
        machines[2].node.crash()
        machines[2] = Machine(sim, 2)
        await sim.assembled()
        assert [machine.attempts for machine in machines] == [[0, 1], [0, 1], [1]]


async def test_a_partition_stops_the_engines_until_it_heals(autojump_clock):
    async with serving() as (sim, machines):
        sim.partition([0, 1], [2])
        await trio.sleep(11)
        assert all(machine.engines[-1].stopped_at for machine in machines)

        sim.heal()
        await sim.assembled()
        assert [machine.attempts for machine in machines] == [[0, 1]] * NNODES


async def test_a_replaced_leader_catches_up(autojump_clock):
    async with serving() as (sim, machines):
        machines[0].node.power_off()
        await trio.sleep(60)
        machines[0] = Machine(sim, 0)
        await sim.assembled()
        assert [machine.attempts for machine in machines] == [[1], [0, 1], [0, 1]]


async def test_workers_run_until_the_leader_has_drained(autojump_clock):
    async with serving() as (_, machines):
        asked_at = trio.current_time()
        machines[2].launcher.stop()
        for machine in machines:
            await machine.node.wait()
            [engine] = machine.engines
            assert engine.stopped_at - asked_at == pytest.approx(20, abs=0.1)
        assert machines[0].engines[0].drained


async def test_a_stop_before_assembly_ends_the_wait(autojump_clock):
    async with open_simulation(NNODES) as sim:
        leader = Machine(sim, 0)
        await trio.sleep(30)
        leader.launcher.stop()
        await leader.node.wait()
        assert trio.current_time() == pytest.approx(30, abs=1)
