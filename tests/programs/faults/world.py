"""One seed's story: run the ranks under `sim.chaos`, and then demand progress.

There are three kinds of story:

- "brisk": things break, under short timeouts, so that many races fit in little time.
- "slow": things also stall, links are slow and values are large. The timeouts are longer, so that
  a stall can outlast a goodbye and still be harmless.
- "slow assembly": nothing breaks, but something is slow for ever. The replica must form regardless.

Of the seeds with fixed ranks, half are brisk, four in ten slow, and the rest slow assemblies.

In about one in five of those runs, the ranks also use channels, from tasks beside their bodies.
They send to one rank, several or themselves, ask and reply, and call `members()`. Some values are
large, some calls are cancelled, and some ranks do not read. A burst of messages is timed to begin
with a fault, or just before an `allow_silence` or the end. `--channels` runs only these seeds.

The simulation stands in for the kernel and the name server, and for as little of the library as it
can. A dial goes through trio's own `open_tcp_stream`, so it is cancelled as a real one is. And as
in trio, a task that a socket has woken is not told if that socket is closed before it runs.
"""

import contextlib
import random

import trio

from tests.programs.faults.chatter import Plan
from tests.programs.faults.history import NEVER, History
from tests.programs.faults.intruders import Intruders
from tests.programs.faults.invariants import check_history
from tests.programs.faults.ranks import run_rank
from tests.programs.faults.reach import tally
from tests.programs.faults.slowness import Slowness
from tests.programs.promises import require
from trio_replica._net.seam import simulated_network
from trio_replica.testing import NodeCrashed, open_simulation

# Most races need only three ranks, and a seed's cost grows with its size.
SIZES = range(2, 17)
SIZE_WEIGHTS = [max(size, 3) ** -3 for size in SIZES]
LATENCIES = [(0, 0), (0.001, 0.001), (0.0001, 0.001), (0.001, 0.03), (0.001, 0.03)]
BREAKAGES = ["crash", "power_off", "partition"]
# Chaos takes some of the kinds that it is offered. Stalls matter most, and break the least.
FAULTS = {
    "brisk": [BREAKAGES],
    "slow": [[], ["freeze"], ["freeze", "slow"], *[["freeze", "slow", "dns", *BREAKAGES]] * 3],
}
KINDS = {"brisk": 5, "slow": 4, "slow assembly": 1}
CHATTY_SHARE = 0.2  # Messages cost time, so the ranks use channels in only some of the seeds.
SILENCE_TIMEOUTS = {
    "brisk": [(1,), (2,), (1, 2)],
    "slow": [(3,), (4,), (3, 5)],
    "slow assembly": [(3,), (10,), (10,), (30,)],
}


@contextlib.asynccontextmanager
async def bare_nursery():
    """For tasks that end with the block."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:  # Failures are counted by invariant, so it must come bare.
        raise group.exceptions[0] from None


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

    async def run_rank(self, wrong_settings=None):
        process = self.history.processes[simulated_network.get().pid]
        if self.kind == "slow assembly":
            if process.node.rank == 0:
                self._nursery.start_soon(self.slowness.hinder_assembly, process)
            else:
                await trio.sleep(self.rng.uniform(0.001, 2))  # so that they find it hindered
        await run_rank(self, process, self.settings | (wrong_settings or {}))

    def tally(self):
        return tally(self.history)

    async def _chaos(self, faults, seconds):
        await self.sim.chaos(
            self.run_rank,
            faults=faults,
            seconds=seconds,
            timescale=min(self.silence_timeouts),
            recovery=None,
            leave_within=None,
            on_step=self._after_step,
        )

    def _after_step(self, step):
        self.history.record(step)
        if step.kind != "start":
            for plan in filter(None, self._plans.values()):
                plan.cue("fault")
        self._nursery.start_soon(self._intruders.maybe_come)

    async def _inflict_faults(self):
        rng = self.rng
        self._intruders = Intruders(self, rng.choice((0, 0, 1) if self.slow else (0, 1, 1, 2)))
        async with bare_nursery() as self._nursery:
            if self.slow and rng.random() < 0.5:
                self.slowness.hinder_large_values()
            # Sometimes long enough for every timeout to run out, and sometimes not.
            timeouts = rng.choice((0.7, 1.5, 1.5, 3) if self.slow else (0.3, 1, 2, 2, 3, 4))
            await self._chaos(rng.choice(FAULTS[self.kind]), timeouts * max(self.silence_timeouts))
            self._intruders.leave()
            self.calm.set()

    async def _assemble_slowly(self):
        self.calm.set()
        self._intruders = Intruders(self, 0)
        async with bare_nursery() as self._nursery:
            # Chaos only starts the ranks. It is cancelled before it would heal anything.
            self._nursery.start_soon(self._chaos, [], 2 * self.SLOW_ASSEMBLY_TIME)
            with trio.move_on_after(self.SLOW_ASSEMBLY_TIME):
                await self._recovered.wait()
        await self._check_nodes()
        invariant = "slowness only ever slows an assembly"
        for stay in self.history.stays:
            require(stay.error is None, invariant, f"{stay} raised {stay.error!r}")
        detail = f"no replica had finished after {self.SLOW_ASSEMBLY_TIME} s"
        require(self._recovered.is_set(), invariant, detail)

    def stall_soon(self, process):
        async def stall():
            await trio.sleep(self.rng.uniform(0, 2 * self.history.latency))
            if not self.calm.is_set():
                self.slowness.stall(process)

        if not self.calm.is_set():
            self._nursery.start_soon(stall)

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

    async def _recover(self):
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
