"""The launcher, unchanged, on a simulated cluster. Needs pytest-trio, with `trio_mode = true`."""

import contextlib
import random
from signal import SIGHUP, SIGTERM

import launcher
import pytest
import trio

from trio_replica import AssemblyTimeout, RankLost
from trio_replica.testing import open_simulation

NNODES = 3
FAULTS = ["crash", "power_off", "freeze", "partition", "slow", "dns", "kill_child", "sigterm"]


class Cluster:
    """A launcher on every node, a stand-in for the engine, and a record of what the engines did."""

    def __init__(self, sim, *, ranks=range(NNODES), load_seconds=(1, 1, 1), drain_seconds=20):
        self.sim = sim
        self.starts = [[] for _ in range(NNODES)]  # when each rank's engines started
        self.reloads = []
        self.load_seconds = load_seconds
        self.drain_seconds = drain_seconds
        sim.program("engine", self.engine)
        self.nodes = [self.start(rank) for rank in ranks]

    def start(self, rank):
        return self.sim.start(rank, launcher.main, "engine", "--model", "llama")

    async def engine(self, process):
        rank = int(process.env["NODE_RANK"])
        self.starts[rank].append(trio.current_time())
        await process.stdout.send_all(b"load")
        await trio.sleep(self.load_seconds[rank])
        with trio.open_signal_receiver(SIGHUP, SIGTERM) as signals:
            await process.stdout.send_all(b"ed 100%\nready\n")
            while await anext(signals) == SIGHUP:
                self.reloads.append(rank)
            await trio.sleep(self.drain_seconds if rank == 0 else 0.5)
        return 0

    @property
    def engines(self):
        return [child for node in self.nodes for child in node.children]

    @property
    def attempts(self):
        return [len(times) for times in self.starts]

    async def failures(self):
        """Wait for every launcher, and return each one's `RankLost`, or else `None`."""
        found = [None] * len(self.nodes)
        for rank, node in enumerate(self.nodes):
            try:
                await node.wait()
            except* RankLost as group:  # The launcher's nursery puts it in a group.
                [found[rank]] = group.exceptions
        return found


@contextlib.asynccontextmanager
async def serving(**options):
    async with open_simulation(NNODES) as sim:
        cluster = Cluster(sim, **options)
        await trio.sleep(5)
        yield cluster


# Starting


async def test_the_leader_shows_progress_and_a_long_load_is_no_timeout(autojump_clock, capsys):
    async with serving(load_seconds=(1, 2, 600)) as cluster:
        assert capsys.readouterr().out.splitlines() == [
            "rank 0: 'loaded 100%'",
            "rank 0: 'ready'",
            "rank 1: 'loaded 100%'",
            "rank 1: 'ready'",
        ]
        await trio.sleep(600)
        assert capsys.readouterr().out == "rank 2: 'loaded 100%'\nrank 2: 'ready'\n"
        assert cluster.attempts == [1, 1, 1]
        assert cluster.engines[2].argv == ["engine", "--model", "llama"]


async def test_a_missing_rank_is_named_and_no_engine_starts(autojump_clock):
    async with serving(ranks=[0, 1]) as cluster:
        for node in cluster.nodes:
            with pytest.RaisesGroup(AssemblyTimeout) as caught:
                await node.wait()
            assert caught.value.exceptions[0].missing == (2,)
        assert cluster.attempts == [0, 0, 0]


# Reloading


async def test_every_rank_answers_a_reload_once_its_engine_is_ready(autojump_clock, capsys):
    async with serving(load_seconds=(1, 1, 30)) as cluster:
        cluster.nodes[0].send_signal(SIGHUP)
        await trio.sleep(10)
        assert sorted(cluster.reloads) == [0, 1]
        assert "reloading" not in capsys.readouterr().out

        await trio.sleep(20)
        assert sorted(cluster.reloads) == [0, 1, 2]
        answers = {rank: engine.pid for rank, engine in enumerate(cluster.engines)}
        assert f"reloading: {answers}\n" in capsys.readouterr().out


# Restarting


@pytest.mark.replica_seeds(3)
async def test_repeated_crashes_back_off_until_the_limit(autojump_clock):
    async with serving(drain_seconds=0) as cluster:
        pauses = []
        for _ in range(3):
            crashed_at = trio.current_time()
            for engine in cluster.engines:  # All at once, so that no cleanup adds to the pause.
                engine.kill()
            await trio.sleep(5)
            pauses.append(cluster.starts[0][-1] - crashed_at)
        assert 0.1 < pauses[0] < 0.2 < pauses[1] < 0.4 < pauses[2]

        cluster.engines[1].kill()
        for failure in await cluster.failures():
            assert failure.rank == 1 and "the engine exited with code -9" in str(failure)
        assert cluster.attempts == [4, 4, 4]


@pytest.mark.parametrize("fault", ["crash", "power_off"])
@pytest.mark.parametrize("rank", [0, 2])
async def test_a_replaced_node_rejoins(autojump_clock, rank, fault):
    async with serving() as cluster:
        getattr(cluster.nodes[rank], fault)()
        await trio.sleep(60)
        assert cluster.engines == []

        cluster.nodes[rank] = cluster.start(rank)
        await trio.sleep(10)
        assert len(cluster.engines) == NNODES and cluster.attempts == [2, 2, 2]


async def test_a_partition_stops_the_engines_until_it_heals(autojump_clock):
    async with serving() as cluster:
        cluster.sim.partition([0, 1], [2])
        await trio.sleep(25)
        assert cluster.engines == []

        cluster.sim.heal()
        await trio.sleep(25)
        assert len(cluster.engines) == NNODES and cluster.attempts == [2, 2, 2]


# Stopping


@pytest.mark.parametrize("asked", [[0], [2], [0, 1, 2]])
async def test_workers_run_until_the_leader_has_drained(autojump_clock, asked):
    async with serving() as cluster:
        engines = cluster.engines
        for rank in asked:
            cluster.nodes[rank].send_signal(SIGTERM)
        await trio.sleep(19)
        assert cluster.engines == engines
        assert await cluster.failures() == [None, None, None]
        assert [engine.returncode for engine in engines] == [0, 0, 0]


async def test_a_drain_that_takes_too_long_fails(autojump_clock):
    async with serving(drain_seconds=1000) as cluster:
        cluster.nodes[0].send_signal(SIGTERM)
        assert [failure.rank for failure in await cluster.failures()] == [0, 0, 0]
        assert trio.current_time() == pytest.approx(5 + 60, abs=1)


@pytest.mark.parametrize("ranks", [[0], [0, 1, 2]], ids=["assembling", "loading"])
async def test_an_early_stop_is_prompt_and_no_failure(autojump_clock, ranks):
    async with serving(ranks=ranks, load_seconds=(600, 600, 600)) as cluster:
        cluster.nodes[0].send_signal(SIGTERM)
        assert await cluster.failures() == [None] * len(ranks)
        assert trio.current_time() < 6


@pytest.mark.replica_seeds(3)
async def test_a_workers_engine_that_dies_in_the_drain_fails_it(autojump_clock, replica_seed):
    chance = random.Random(replica_seed)
    async with serving() as cluster:
        cluster.nodes[chance.randrange(NNODES)].send_signal(SIGTERM)
        await trio.sleep(chance.uniform(0.01, 19))
        cluster.engines[2].kill()
        assert [failure.rank for failure in await cluster.failures()] == [2, 2, 2]
        assert cluster.attempts == [1, 1, 1]


@pytest.mark.replica_seeds(5)
async def test_a_stop_that_crosses_a_crash_stops_every_rank(autojump_clock, replica_seed):
    chance = random.Random(replica_seed)
    async with serving() as cluster:
        asked, crashed = chance.randrange(NNODES), chance.randrange(NNODES)
        events = [lambda: cluster.nodes[asked].send_signal(SIGTERM), cluster.engines[crashed].kill]
        if asked != crashed:  # The crashed rank itself is between attempts at once: see below.
            chance.shuffle(events)
        for event in events:
            event()
            await trio.sleep(chance.choice([0, chance.uniform(0, 0.002)]))
        await cluster.failures()
        assert trio.current_time() < 60  # Nobody waited 300 s for a rank that had left.
        assert cluster.attempts == [1, 1, 1]


async def test_a_stop_between_attempts_leaves_room_for_a_replacement(autojump_clock):
    async with serving() as cluster:
        cluster.engines[1].kill()
        await trio.sleep(1)
        cluster.nodes[1].send_signal(SIGTERM)
        await cluster.nodes[1].wait()
        cluster.start(1)
        await cluster.sim.assembled()


# Anything else


@pytest.mark.replica_seeds(2)  # For more, pass --replica-seeds 200.
@pytest.mark.parametrize("spares", [0, 1])
async def test_chaos(autojump_clock, spares):
    async with open_simulation(NNODES) as sim:
        cluster, engines = Cluster(sim, ranks=[], drain_seconds=5), []

        async def engine(process):
            engines.append(process)
            return await cluster.engine(process)

        def one_engine_on_each_host():
            hosts = [process.host for process in engines if process.running]
            assert len(hosts) == len(set(hosts))

        sim.program("engine", engine)
        sim.always(one_engine_on_each_host)
        result = await sim.chaos(launcher.main, "engine", faults=FAULTS, spares=spares)

        await trio.sleep(30)  # An engine that was cut off takes a while to go.
        running = [(node, child) for node in result.nodes for child in node.children]
        ranks = sorted(int(child.env["NODE_RANK"]) for _, child in running)
        assert ranks == list(range(NNODES)), f"the engines that run have the ranks {ranks}"
        for node, child in running:
            assert child.env["NODE_RANK"] == str(node.rank), f"{node.host} runs the wrong engine"
