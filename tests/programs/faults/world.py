"""One seed's story: start the ranks, inflict faults, stop doing so, and demand progress."""

import contextlib
import itertools
import random

import trio

from tests.programs.faults.history import NEVER, Cut, History, Process, require
from tests.programs.faults.invariants import check_history
from tests.programs.faults.ranks import run_rank
from trio_replica.testing import NodeCrashed, open_simulation

# Most races need only three ranks, and a seed's cost grows with its size.
SIZES = range(2, 17)
SIZE_WEIGHTS = [max(size, 3) ** -3 for size in SIZES]
LATENCIES = [(0, 0), (0.001, 0.001), (0.0001, 0.001), (0.001, 0.03), (0.001, 0.03)]
FAULTS = ("crash", "crash", "power_cut", "partition", "partition", "duplicate", "stranger", "noise")
WRONG_SETTINGS = [
    {"name": "other"},
    {"config": {"model": "b"}},
    {"secret": "guess"},
    {"nnodes": 17},
]
NOISE = [
    b"",
    b"GET /health HTTP/1.1\r\nHost: node0\r\n\r\n",
    b'{"type":',
    b'{"type":"hello","rank":1}\n',
    b"\x16\x03\x01\x02\x00\xff\n",
]


class World:
    CALM_TIMEOUT = 60  # for assembly, once the faults have stopped
    RECOVERY_TIME = 20

    def __init__(self, seed):
        self.seed = seed
        self.rng = rng = random.Random(f"faults {seed}")
        self.latency = rng.choice(LATENCIES)
        self.history = History(rng.choices(SIZES, SIZE_WEIGHTS)[0], self.latency[1])
        self.silence_timeouts = rng.choice([(1,), (2,), (1, 2)])
        self.settings = {"name": "job", "config": {"model": "a"}, "secret": rng.choice((None, "s"))}
        self.calm = trio.Event()
        self._final = {}
        self._recovered = trio.Event()
        self._next_event = trio.Event()
        self._on_host = {}
        self._spare_names = (f"spare{number}" for number in itertools.count())

    async def run(self):
        history = self.history
        async with open_simulation(history.nnodes, latency=self.latency, seed=self.seed) as sim:
            self.sim = sim
            async with trio.open_nursery() as self._chaos:
                spread = self.rng.choice((0, 3 * history.latency, 0.1))
                for rank in range(history.nnodes):
                    self._later(self.rng.uniform(0, spread), self._restart, rank)
                for _ in range(self.rng.choice((1, 1, 2, 2, 3, 5))):
                    await self._choose_moment()
                    getattr(self, f"_{self.rng.choice(FAULTS)}")()
                # Sometimes long enough for every timeout to run out, and sometimes not.
                timeouts = self.rng.choice((0, 0.1, 0.5, 1.2, 1.2, 2.5))
                await trio.sleep(timeouts * max(self.silence_timeouts))
                self._chaos.cancel_scope.cancel()
            await self._recover()
            history.end = trio.current_time()
            check_history(history)

    def something_happened(self):
        self._next_event.set()

    def is_final(self, id):
        """Whether this assembly began after the faults stopped. Its first rank in decides."""
        return self._final.setdefault(id, self.calm.is_set())

    def finished(self, members):
        done = sum(member.finished_at < NEVER for member in members)
        if done == self.history.nnodes and self.is_final(members[0].id):
            self._recovered.set()

    async def _choose_moment(self):
        """At random, or a few hops after some event, when messages are in flight."""
        if self.rng.random() < 0.4:
            await trio.sleep(self.rng.uniform(0, 0.8))
            return
        with trio.move_on_after(0.5):
            for _ in range(self.rng.randint(1, 3 * self.history.nnodes)):
                self._next_event = trio.Event()
                await self._next_event.wait()
        await trio.sleep(self.rng.choice((0, self.rng.uniform(0, 3 * self.history.latency))))

    async def _recover(self):
        self._heal()
        for host, process in self._on_host.items():
            if host.startswith("spare"):
                self._kill(process, power=False)
        for rank in range(self.history.nnodes):
            self._restart(rank)
        self.calm.set()
        with trio.move_on_after(self.RECOVERY_TIME):
            await self._recovered.wait()
        await self._check_nodes()
        detail = f"not within {self.RECOVERY_TIME} s"
        require(self._recovered.is_set(), "once faults stop, the replica forms again", detail)

    async def _check_nodes(self):
        """Ranks run for ever, so one that has ended was killed or has met a bug."""
        for process in self.history.processes.values():
            if not process.node.running:
                try:
                    await process.node.wait()
                except NodeCrashed as crashed:
                    if crashed.__cause__ is not None:
                        raise crashed.__cause__ from None

    def _later(self, seconds, action, *args):
        async def act():
            await trio.sleep(seconds)
            action(*args)

        self._chaos.start_soon(act)

    def _start(self, rank, host, wrong=None):
        process = self._on_host[host] = Process(stranger=wrong is not None)
        settings = self.settings | (wrong or {})
        process.node = self.sim.start(rank, run_rank, self, process, settings, host=host)
        self.history.processes[process.node.pid] = process

    def _restart(self, rank):
        process = self._on_host.get(f"node{rank}")
        if process is None or not process.node.running:
            self._start(rank, f"node{rank}")

    def _kill(self, process, *, power):
        if process.node.running:
            process.killed_at, process.lost_power = trio.current_time(), power
            process.node.power_off() if power else process.node.crash()

    def _any_rank(self):
        return 0 if self.rng.random() < 0.2 else self.rng.randrange(self.history.nnodes)

    def _crash(self, power=False):
        rank = self._any_rank()
        if process := self._on_host.get(f"node{rank}"):
            self._kill(process, power=power)
            self._later(self.rng.choice((0, 0.02, 0.4, 1.5, 10, 10)), self._restart, rank)

    def _power_cut(self):
        self._crash(power=True)

    def _partition(self):
        hosts = list(dict.fromkeys([*(f"node{n}" for n in range(self.sim.nnodes)), *self._on_host]))
        self.rng.shuffle(hosts)
        size = self.rng.choice((1, len(hosts) - 1, self.rng.randrange(1, len(hosts))))
        side_a, side_b, one_way = hosts[:size], hosts[size:], self.rng.random() < 0.4
        paths = set(itertools.product(side_a, side_b))
        if not one_way:
            paths.update(itertools.product(side_b, side_a))
        self.history.cuts.append(Cut(paths, trio.current_time()))
        self.sim.partition(side_a, side_b, one_way=one_way)
        self._later(self.rng.choice((0.05, 0.7, 1, 2, 10, 10)), self._heal)

    def _heal(self):
        for cut in self.history.cuts:
            cut.end = min(cut.end, trio.current_time())
        self.sim.heal()

    def _duplicate(self, wrong=None):
        self._start(self.rng.randrange(1, self.history.nnodes), next(self._spare_names), wrong)

    def _stranger(self):
        self._duplicate(self.rng.choice(WRONG_SETTINGS))

    def _noise(self):
        async def babble(data, linger):
            with contextlib.suppress(OSError, trio.BrokenResourceError):
                async with await self.sim.connect() as stream:
                    await stream.send_all(data)
                    await trio.sleep(linger)

        self._chaos.start_soon(babble, self.rng.choice(NOISE), self.rng.choice((0, 10)))
