"""One seed's story of seats: ranks are given at assembly, and there are spares.

Chaos runs a process on each machine, and breaks things. The story adds more processes on the
leader's host, which race for the port, and latecomers, which race with a verdict or the job's end.
A job that ends is started again. When the faults stop, one more must run to its end, and then every
process that is left over must end too.
"""

import collections
import itertools
import random

import trio

from tests.programs.faults.history import NEVER, Span
from tests.programs.faults.seats.invariants import check_seats
from tests.programs.faults.seats.program import Program
from tests.programs.faults.seats.reach import tally
from tests.programs.faults.seats.records import SeatingHistory
from tests.programs.faults.world import BREAKAGES, LATENCIES, bare_nursery
from tests.programs.promises import require
from trio_replica import StandingBy
from trio_replica._net.seam import simulated_network
from trio_replica.testing import ChaosStep, NodeCrashed, open_simulation

SIZES = (2, 2, 2, 3, 3, 3, 4, 5)
FAULTS = [
    [],
    BREAKAGES,
    BREAKAGES,
    ["freeze", "crash"],
    ["crash"],
    ["freeze", "slow", "dns", *BREAKAGES],
]


class SeatingStory:
    RECOVERY_TIME = 30
    chatty = False

    def __init__(self, seed):
        self.seed = seed
        self.rng = rng = random.Random(f"seats {seed}")
        self.latency = rng.choice(LATENCIES)
        nnodes = rng.choice(SIZES)
        self.history = SeatingHistory(
            nnodes,
            self.latency[1],
            silence_timeout=rng.choice((1, 2)),
            seat_timeout=rng.choice((None, None, 0.7, 1.5)),
        )
        self.timeouts = rng.choice([(3,), (5,), (2, 5)])
        self.max_restarts = rng.choice((None, None, None, 100, 100, 1))  # `None` is its own loop.
        self.spares = rng.choice((0, 1, 1, 2, 2))
        self.neighbours = rng.choice((0, 0, 1, 2))  # further processes on the leader's host
        self.faults = rng.choice(FAULTS)
        self._latecomers = rng.choice((0, 1, 3))
        self._frozen_neighbours = []
        self._claims = self._draw_claims(rng.choice(("none", "none", "wishes", "mixed", "mixed")))
        # The wishes of processes that start on the leader's host at the very beginning. Without
        # latency, one is then being accepted as another makes the leader give way.
        is_crowded = self.neighbours and self.latency == (0, 0)
        self._crowd = (0, 1, None, None) if is_crowded else ()
        self._slots = {}  # the latest node in each place that a scheduler keeps filled
        self._hosts = (f"late{number}" for number in itertools.count())
        self._final = {}
        self._good_ends = collections.Counter()  # by assembly
        self._recovered = trio.Event()
        self.calm = trio.Event()

    def _draw_claims(self, style):
        """The fixed rank and the wish of each machine's processes. Wishes may clash."""
        rng, nnodes, claims = self.rng, self.history.nnodes, {}
        for n in range(nnodes + self.spares) if style != "none" else ():
            # A fixed leader has no neighbours, since one of them might bind first.
            may_be_fixed = style == "mixed" and n < nnodes and (n or not self.neighbours)
            wish = rng.choice((n, n, None, rng.randrange(nnodes)))
            claims[f"node{n}"] = (n, None) if may_be_fixed and rng.random() < 0.4 else (None, wish)
        return claims

    def tally(self):
        return tally(self.history)

    async def run(self):
        history, rng = self.history, self.rng
        async with open_simulation(history.nnodes, latency=self.latency, seed=self.seed) as sim:
            self.sim = sim
            async with bare_nursery() as self._nursery:
                for slot in range(self.neighbours):
                    self._nursery.start_soon(self._keep_running, slot, "node0")
                for wish in self._crowd:
                    self._nursery.start_soon(self._start_with_the_first, wish)
                result = await sim.chaos(
                    self._run_under_chaos,
                    faults=self.faults,
                    seconds=rng.choice((1, 2, 3, 5)),
                    spares=self.spares,
                    timescale=history.silence_timeout,
                    recovery=None,
                    leave_within=None,
                    on_step=self._after_step,
                )
                self.calm.set()
                self._thaw_the_neighbours()
                for node in result.nodes:
                    self._slots[node.host] = node
                    self._nursery.start_soon(self._keep_running, node.host, node.host)
                with trio.move_on_after(self.RECOVERY_TIME):
                    await self._recovered.wait()
            # Nobody is replaced from here on. The invariants say how soon all must have ended.
            with trio.move_on_after(3 * max(self.timeouts)):
                for process in history.processes.values():
                    await process.node._done.wait()
            history.end = trio.current_time()
            await self._check_nodes()
            check_seats(history, gives_up_aloud=self.max_restarts is not None)
            detail = f"not within {self.RECOVERY_TIME} s"
            require(self._recovered.is_set(), "once faults stop, the replica forms again", detail)

    # Processes

    async def _run_under_chaos(self):
        process = await self._run_process()
        if not self.calm.is_set():  # Chaos would take a process that returns to be done for good.
            process.node.crash()

    async def _run_process(self, claim=None):
        process = self.history.processes[simulated_network.get().pid]
        claim = claim or self._claims.get(process.node.host, (None, None))
        program = Program(self, process, *claim)
        await program.run()
        self._note_a_good_end(program.visit)
        return process

    def _start(self, host, claim=None):
        node = self.sim.start("auto", self._run_process, claim, host=host)
        self.history.add(node)
        return node

    async def _start_with_the_first(self, wish):
        for _ in range(self.rng.randrange(12)):
            await trio.lowlevel.checkpoint()
        self._slots[object()] = self._start("node0", (None, wish))

    async def _keep_running(self, slot, host):
        """Be the scheduler, where chaos is not, or is no longer."""
        rng = self.rng
        while True:
            if slot in self._slots:
                await self._slots[slot]._done.wait()
            await trio.sleep(rng.choice((0.05, 0.3, 1)) * rng.random() + 0.001)
            claim = None if slot == host else (None, rng.choice((None, None, 0, 1)))
            self._slots[slot] = self._start(host, claim)

    def cue_a_latecomer(self):
        async def come():
            await trio.sleep(self.rng.choice((0, 0, 0.1)) * self.rng.random())
            self._start(next(self._hosts))

        if (
            self._latecomers
            and self.rng.random() < 0.2
            and not self._nursery.cancel_scope.cancel_called
        ):
            self._latecomers -= 1
            self._nursery.start_soon(come)

    # Faults

    def _after_step(self, step):
        self.history.record(step)
        if step.kind == "power_off" and step.host == "node0":
            for process in self.history.processes.values():
                if (
                    process.node.host == "node0"
                    and process.killed_at == NEVER
                    and process.node._fate
                ):
                    process.die(step.time, lost_power=True)
        for process in [self.history.processes[node.pid] for node in self._slots.values()]:
            if step.kind == "freeze" and self.rng.random() < 0.2:
                self.stall(process, step.seconds)
                self._frozen_neighbours.append(process)
            elif step.kind == "crash" and self.rng.random() < 0.2 and process.node.running:
                process.node.crash()
                process.die(step.time, lost_power=False)

    def _thaw_the_neighbours(self):
        """Chaos ends its own freezes when the faults stop, but does not know of our copies."""
        for process in self._frozen_neighbours:
            if process.node._frozen:
                process.node.thaw()
                process.end_stall(trio.current_time())

    def cue_a_lost_word(self, leader, worker_host):
        """Now and then a leader dies when only some have heard that it has assembled.

        That takes two faults within one latency of a later assembly, which chaos seldom draws.
        """

        def did(kind, **details):
            self._after_step(ChaosStep(time=trio.current_time(), kind=kind, **details))

        async def die():
            await trio.sleep(self.history.latency + 0.001)
            if leader.node.running:
                leader.node.power_off()
                did("power_off", node=leader.node, host="node0")
            self.sim.heal()
            did("heal")

        may = "partition" not in self.faults and worker_host != "node0" and not self.calm.is_set()
        if may and self._final and self.rng.random() < 0.1:
            self.sim.partition(["node0"], [worker_host], one_way=True)
            did("partition", sides=(("node0",), (worker_host,)), one_way=True)
            self._nursery.start_soon(die)

    def cue_a_frozen_spare(self, leader, pid):
        """A spare freezes as it comes back, and a stall makes the leader ask who is still there."""
        visits, seconds = self.history.visits, self.history.silence_timeout
        was_a_spare = any(visit.pid == pid and visit.own(StandingBy) for visit in visits)
        may = was_a_spare and "freeze" in self.faults and not self.calm.is_set()
        if may and self.rng.random() < 0.3:
            self.stall(self.history.processes[pid], 3 * seconds)
            self.stall(leader, self.rng.uniform(0.6, 0.95) * seconds)

    def freeze_a_spare_of(self, leader):
        pids = [event.pid for _, event in leader.events if isinstance(event, StandingBy)]
        if pids and self.rng.random() < 0.5:
            self.stall(self.history.processes[self.rng.choice(pids)], self.rng.uniform(0.1, 3))

    def stall(self, process, seconds, *, announced=False):
        now = trio.current_time()
        if process.node.running and not process.node._frozen:
            (process.silences if announced else process.stalls).append(Span(now, now + seconds))
            process.node.freeze(seconds)

    # The end

    def is_final(self, id):
        """Whether this assembly began after the faults stopped. Its first rank in decides."""
        return self._final.setdefault(id, self.calm.is_set())

    def _note_a_good_end(self, visit):
        if visit.id and visit.error is None and visit.left_at < NEVER and self.calm.is_set():
            self._good_ends[visit.id] += 1
            if self._good_ends[visit.id] == self.history.nnodes:
                self._recovered.set()

    async def _check_nodes(self):
        for process in self.history.processes.values():
            if not process.node.running:
                try:
                    await process.node.wait()
                except NodeCrashed as crashed:
                    if crashed.__cause__ is not None:
                        raise crashed.__cause__ from None
