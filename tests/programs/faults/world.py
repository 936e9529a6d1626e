"""One seed's story: start the ranks, inflict faults, stop doing so, and demand progress.

There are three kinds of story:

- "brisk": things break, under short timeouts, so that many races fit in little time.
- "slow": things also stall, links are slow and values are large. The timeouts are longer, so that
  a stall can outlast a goodbye and still be harmless.
- "slow assembly": nothing breaks, but something is slow for ever. The replica must form regardless.
"""

import contextlib
import itertools
import random

import trio

from tests.programs.faults.chatter import Plan
from tests.programs.faults.history import NEVER, Cut, History, Process, require
from tests.programs.faults.invariants import check_history
from tests.programs.faults.ranks import run_rank
from tests.programs.faults.slowness import Slowness
from trio_replica.testing import NodeCrashed, open_simulation

# Most races need only three ranks, and a seed's cost grows with its size.
SIZES = range(2, 17)
SIZE_WEIGHTS = [max(size, 3) ** -3 for size in SIZES]
LATENCIES = [(0, 0), (0.001, 0.001), (0.0001, 0.001), (0.001, 0.03), (0.001, 0.03)]
FAULTS = ("crash", "crash", "power_cut", "partition", "partition", "duplicate", "stranger", "noise")
SLOW_FAULTS = (*["stall"] * 8, "slow_link", "slow_link", "slow_lookups", *FAULTS)
KINDS = {"brisk": 5, "slow": 4, "slow assembly": 1}
CHATTY_SHARE = 0.2  # Messages cost time, so the ranks use channels in only some of the seeds.
SILENCE_TIMEOUTS = {
    "brisk": [(1,), (2,), (1, 2)],
    "slow": [(3,), (4,), (3, 5)],
    "slow assembly": [(3,), (10,), (10,), (30,)],
}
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
    RECOVERY_TIME = 20
    SLOW_ASSEMBLY_TIME = 250

    def __init__(self, seed):
        self.seed = seed
        self.rng = rng = random.Random(f"faults {seed}")
        self.latency = rng.choice(LATENCIES)
        self.history = History(rng.choices(SIZES, SIZE_WEIGHTS)[0], self.latency[1])
        [self.kind] = rng.choices(list(KINDS), KINDS.values())
        self.slow = self.kind == "slow"
        self.silence_timeouts = rng.choice(SILENCE_TIMEOUTS[self.kind])
        # For assembly: while there are faults, and once they have stopped.
        self.timeouts = (3, 20, 20, 20) if self.slow else (1, 3, 20, 20)
        self.calm_timeout = 300 if self.kind == "slow assembly" else 60
        self.settings = {"name": "job", "config": {"model": "a"}, "secret": rng.choice((None, "s"))}
        self.chatty = self.kind != "slow assembly" and random.Random(seed).random() < CHATTY_SHARE
        self._plans = {}  # for the channels, by assembly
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
            self.slowness = Slowness(sim, history, self.rng, self.silence_timeouts)
            if self.kind == "slow assembly":
                await self._assemble_slowly()
            else:
                await self._inflict_faults()
                await self._recover()
            history.end = trio.current_time()
            check_history(history)

    async def _inflict_faults(self):
        history, rng = self.history, self.rng
        async with trio.open_nursery() as self._chaos:
            if self.slow and rng.random() < 0.5:
                self._slow_link()
            spread = rng.choice((0, 3 * history.latency, 0.1))
            for rank in range(history.nnodes):
                self._later(rng.uniform(0, spread), self._restart, rank)
            for _ in range(rng.choice((0, 1, 1, 2, 3, 5) if self.slow else (1, 1, 2, 2, 3, 5))):
                await self._choose_moment()
                if sum(plan.cue("fault") for plan in self._plans.values() if plan):
                    await trio.sleep(rng.uniform(0, 4 * history.latency))
                getattr(self, f"_{rng.choice(SLOW_FAULTS if self.slow else FAULTS)}")()
            # Sometimes long enough for every timeout to run out, and sometimes not.
            timeouts = rng.choice(
                (0.5, 1.2, 1.2, 2.5) if self.slow else (0, 0.1, 0.5, 1.2, 1.2, 2.5)
            )
            await trio.sleep(timeouts * max(self.silence_timeouts))
            self._chaos.cancel_scope.cancel()

    async def _assemble_slowly(self):
        self.calm.set()
        async with trio.open_nursery() as self._chaos:
            self._restart(0)
            self._chaos.start_soon(self.slowness.hinder_assembly, self._on_host["node0"])
            for rank in range(1, self.history.nnodes):
                self._later(self.rng.uniform(0.001, 2), self._restart, rank)
            with trio.move_on_after(self.SLOW_ASSEMBLY_TIME):
                await self._recovered.wait()
            self._chaos.cancel_scope.cancel()
        await self._check_nodes()
        invariant = "slowness only ever slows an assembly"
        for stay in self.history.stays:
            require(stay.error is None, invariant, f"{stay} raised {stay.error!r}")
        detail = f"no replica had finished after {self.SLOW_ASSEMBLY_TIME} s"
        require(self._recovered.is_set(), invariant, detail)

    def stall_soon(self, process):
        if not self.calm.is_set():
            seconds = self.rng.uniform(0, 2 * self.history.latency)
            self._later(seconds, self.slowness.stall, process)

    def something_happened(self):
        self._next_event.set()

    def is_final(self, id):
        """Whether this assembly began after the faults stopped. Its first rank in decides."""
        return self._final.setdefault(id, self.calm.is_set())

    def plan_for(self, id):
        """What this assembly does on channels. The last has no faults, so mostly nothing."""
        if self.chatty and id not in self._plans:
            history, self._plans[id] = self.history, None
            if not self.is_final(id) or random.Random(id).random() < 0.15:
                members = history.assemblies[id]
                self._plans[id] = Plan(id, history.nnodes, members, large_values=self.slow)
        return self._plans.get(id)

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
        self.slowness.end()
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
        for stay in self.history.stays if not self._recovered.is_set() else ():
            blocked = stay.settling and stay.unwound_at == NEVER and stay.process.node.running
            require(not blocked, "nobody stays blocked by ranks that read", f"{stay} did")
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
            process.end_stall(process.killed_at)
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
        self.history.cuts.append(Cut(trio.current_time(), NEVER, paths))
        self.sim.partition(side_a, side_b, one_way=one_way)
        self._later(self.rng.choice((0.05, 0.7, 1, 2, 10, 10)), self._heal)

    def _heal(self):
        for span in *self.history.cuts, *self.history.slowdowns:
            span.end = min(span.end, trio.current_time())
        self.sim.heal()

    def _stall(self):
        if process := self._on_host.get(f"node{self._any_rank()}"):
            self.slowness.stall(process)

    def _slow_link(self):
        # Mostly a large value takes longer than a goodbye, and less than a silence timeout.
        rate = self.rng.choice((150_000, 200_000, 500_000, 800_000))
        latency = self.rng.choice((0.05, 0.1, 0.25))
        rate, latency = self.rng.choice([*[(rate, None)] * 3, (None, latency), (rate, latency)])
        self.slowness.slow_link(latency=latency, rate_each=rate)

    def _slow_lookups(self):
        self.slowness.slow_lookups()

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
