"""The program that each simulated rank runs: re-form for ever, with a body that the seed picks."""

import contextlib
import random
from functools import partial

import trio

from tests.programs import promises
from tests.programs.faults.chatter import Chatter
from tests.programs.faults.history import NEVER, Excuse, Stay
from tests.programs.promises import Call, require
from trio_replica import Ended, JoinRefused, ReplicaError, open_replica

STEPS = ("work", "work", "barrier", "all_gather", "broadcast", "allow_silence", "stop")
LAST_STEPS = ("serve", "serve", "serve", "finish", "leave", "finish_but_one")
MISSTEPS = ("raise", "fail", "shutdown", "leave", "give_up", "cancel_collective", "mismatch")
# A slow story adds these, and more of the mistakes that race with them.
SLOW_STEPS = ("large_broadcast", "large_broadcast", "block")
SLOW_MISSTEPS = (*MISSTEPS, "fail", "fail", "shutdown", "shutdown", "shutdown")
# Large enough for the leader to hold it back from a rank that is inside allow_silence().
BULK = 40_000
# The first fits in the buffers of two kernels, and the second does not.
LARGE = (300_000, 300_000, 1_000_000)


class PlannedError(Exception):
    pass


async def run_rank(world, process, settings):
    rng = random.Random(f"{world.seed} {process.node.pid}")
    attempt = 0
    while True:
        stay = Stay(
            process,
            rank=process.node.rank,
            silence_timeout=rng.choice(world.silence_timeouts),
            timeout=world.calm_timeout if world.calm.is_set() else rng.choice(world.timeouts),
            own_attempt=attempt,
            opened_at=trio.current_time(),
        )
        world.history.stays.append(stay)
        await _stay(world, stay, rng, settings)
        if stay.id is not None:
            attempt = stay.attempt + 1
        if isinstance(stay.error, JoinRefused):
            await trio.sleep(2)  # it would be refused again at once
        elif rng.random() < 0.3:
            await trio.sleep(rng.choice((0.01, 0.1)))


async def _stay(world, stay, rng, settings):
    def on_event(event):
        if stay.process.node.running:
            stay.events.append((trio.current_time(), event))
            if isinstance(event, Ended):
                stay.ending, stay.ended_at = event.ending, trio.current_time()

    try:
        with trio.CancelScope() as caller:
            async with open_replica(
                timeout=stay.timeout,
                silence_timeout=stay.silence_timeout,
                attempt=stay.own_attempt,
                on_event=on_event,
                **settings,
            ) as replica:
                await Body(world, stay, replica, rng, caller).run()
    except (ReplicaError, PlannedError) as error:
        stay.error = error
    if stay.process.node.running:
        stay.left_at = trio.current_time()
        files = stay.process.node._process.open_files
        require(not files, "nothing leaks", f"{stay} left {len(files)} sockets open")
        tasks = trio.lowlevel.current_task().child_nurseries
        require(not tasks, "nothing leaks", f"{stay} left a nursery open")


class Body:
    """All ranks of an assembly follow one script, from which any of them may stray."""

    def __init__(self, world, stay, replica, rng, caller):
        self.world = world
        self.stay = stay
        self.replica = replica
        self.rng = rng
        self.caller = caller
        self.chatter = None
        self.script = random.Random(replica.id)

    async def run(self):
        stay, replica = self.stay, self.replica
        if not stay.process.node.running:
            return
        stay.id, stay.attempt, stay.entered_at = replica.id, replica.attempt, trio.current_time()
        self.members = self.world.history.assemblies.setdefault(replica.id, [])
        self.members.append(stay)
        try:
            async with self._beside_chatter():
                await self._follow_script()
            stay.own_cause = "left"
        except trio.Cancelled:
            stay.cancelled_at = trio.current_time()
            if self.rng.random() < 0.1:
                with trio.CancelScope(shield=True):  # a slow cleanup
                    await trio.sleep(self.rng.uniform(0, 1.5))
            raise
        except Exception as error:
            stay.raised, stay.own_cause = error, "raised"
            raise
        finally:
            stay.unwound_at = trio.current_time()

    def _beside_chatter(self):
        world, replica = self.world, self.replica
        if (plan := world.plan_for(replica.id)) is None:
            return contextlib.nullcontext()
        self.chatter = Chatter(world, self.stay, replica, plan)
        return self.chatter.running()

    async def _cue(self, moment):
        if self.chatter:
            await self.chatter.cue(moment)

    async def _follow_script(self):
        script, nnodes = self.script, self.replica.nnodes
        steps = [*script.choices(STEPS, k=script.randrange(4)), script.choice(LAST_STEPS)]
        # Often two ranks stray at the same step, so that their causes race.
        strays = script.sample(range(nnodes), script.choice((0, 0, 0, 1, 2)))
        stray_at = script.randrange(len(steps))
        if self.world.slow and script.random() < 0.7:
            # Mostly a rank strays just as a large value is on its way, or as another blocks.
            stray_at = script.randrange(len(steps))
            steps.insert(stray_at, script.choice(SLOW_STEPS))
            strays = script.sample(range(nnodes), script.choice((0, 1, 1, 1, 2)))
            if steps[stray_at] == "large_broadcast":
                # The leader has the value first, so it can stray long before the others have it.
                stray_at, strays = stray_at + 1, script.choice((strays, [0]))
        if len(self.world.history.assemblies) > 1 and script.random() < 0.8:
            steps[-1], strays = "serve", []  # or re-forming would use up the seed's time
        if self.chatter and steps[-1] != "serve" and script.random() < 0.5:
            steps[-1] = "last_one_leaves"
        if self.chatter and script.random() < 0.3:
            steps.insert(0, "send_and_meet")
            stray_at += 1
        if self.world.is_final(self.replica.id):
            steps, strays = ["all_gather", "finish"], []
        for index, step in enumerate(steps):
            self.chosen, self.size = script.randrange(nnodes), BULK * (script.random() < 0.1)
            if step in SLOW_STEPS or step == "allow_silence":
                await self._cue("step")
            if index == stray_at and self.replica.rank in strays:
                await self._cue("end")
                longest = 0.5 if step == "block" else 3 * self.world.history.latency
                await trio.sleep(self.rng.uniform(0, longest))
                misstep = self.rng.choice(SLOW_MISSTEPS if self.world.slow else MISSTEPS)
                return await getattr(self, f"_{misstep}")()
            await getattr(self, f"_{step}")()

    def _note(self, call):
        self.stay.calls[call] = trio.current_time()

    async def _collective(self, op, call, root=0):
        """Each value names its assembly, turn and rank, so that a misplaced one shows."""
        stay, replica = self.stay, self.replica
        turn = len(stay.collectives) + 1
        self._note(turn)
        padding = "x" * self.size if replica.rank == self.chosen else ""
        if padding:
            stay.sizes[turn] = self.size
        value = [replica.id, turn, replica.rank, padding]
        stay.collectives += (Call(op, root, value),)
        result = await call(value)
        stay.answered[turn] = trio.current_time()
        promises.check_result(replica.nnodes, self.members, stay, turn - 1, result)

    async def _work(self):
        await trio.sleep(self.rng.uniform(0, 0.3))

    async def _barrier(self):
        await self._collective("barrier", lambda _: self.replica.barrier())

    async def _send_and_meet(self):
        await self.chatter.send_parcel()
        await self._barrier()

    async def _all_gather(self):
        await self._collective("all_gather", self.replica.all_gather)

    async def _broadcast(self):
        root = self.chosen
        await self._collective("broadcast", partial(self.replica.broadcast, root=root), root)

    async def _large_broadcast(self):
        self.size = self.script.choice(LARGE)
        if self.replica.rank == self.script.randrange(int(1.5 * self.replica.nnodes)):
            # Usually after its call has gone out, so that the result finds it stalled.
            self.world.stall_soon(self.stay.process)
        await self._broadcast()

    @contextlib.asynccontextmanager
    async def _excused(self, seconds):
        now = trio.current_time()
        self.stay.excuses.append(excuse := Excuse(NEVER, NEVER, now, now + seconds))
        try:
            async with self.replica.allow_silence(seconds):
                excuse.start = trio.current_time()
                yield
        finally:
            excuse.end = trio.current_time()

    async def _allow_silence(self):
        if self.replica.rank == self.chosen:
            async with self._excused(3):
                await trio.sleep(self.rng.uniform(0, 2))
                await self._all_gather()
        else:
            await self._all_gather()

    async def _block(self):
        """What allow_silence() is for: one rank blocks its loop, now and then for too long."""
        if self.replica.rank == self.script.choice((0, self.chosen)):
            timeout = max(self.world.silence_timeouts)
            async with self._excused(1.5 * timeout):
                if not self.world.calm.is_set():
                    seconds = timeout * self.rng.choice((0.3, 0.3, 1.2, 1.2, 3))
                    self.world.slowness.stall(self.stay.process, seconds)
                await trio.lowlevel.checkpoint()
        await self._all_gather()

    async def _stop(self):
        if self.replica.rank == self.chosen or self.rng.random() < 0.3:
            self.stay.own_stop_reason = f"{self.replica.id} {self.replica.rank}"
            self.replica.request_stop(self.stay.own_stop_reason)
        self.stay.stop_reason = await self.replica.stop_requested()

    async def _serve(self):
        await self.world.calm.wait()
        await self._finish()

    async def _finish(self):
        await self._cue("end")
        if self.chatter and self.rng.random() < 0.5:
            await self.chatter.settle()
        await self._finish_now()

    async def _finish_now(self):
        self._note("finish")
        self.stay.collectives += (Call("finish"),)
        await self.replica.finish()
        self.stay.finished_at = trio.current_time()
        promises.check_finished(self.replica.nnodes, self.members, self.stay)
        if self.chatter:
            await self.chatter.read_the_rest()
        await trio.sleep(self.rng.choice((0, 0.1)))
        self.world.finished(self.members)

    async def _finish_but_one(self):
        await (self._leave() if self.replica.rank == self.chosen else self._finish())

    async def _last_one_leaves(self):
        """Its leaving finishes the replica, with messages on their way in every direction."""
        if self.replica.rank != self.chatter.plan.parcel.sender:
            return await self._finish_now()
        await trio.sleep(0.1 + 3 * self.world.history.worst_latency)
        await self._cue("end")
        await self.chatter.send_parcel()

    async def _leave(self):
        await self._cue("end")
        await trio.sleep(self.rng.choice((0, 0.05)))

    async def _raise(self):
        raise PlannedError(self.replica.id)

    async def _fail(self):
        self._note("fail")
        self.stay.own_cause = "raised"
        self.replica.fail(self.replica.id, data=self.replica.id)
        await trio.sleep_forever()

    async def _shutdown(self):
        self._note("shutdown")
        self.stay.own_cause = "shutdown"
        self.replica.shutdown(self.replica.id)
        await trio.sleep_forever()

    async def _give_up(self):
        self.stay.gave_up, self.stay.own_cause = True, "cancelled"
        self.caller.cancel()
        await trio.sleep_forever()

    async def _cancel_collective(self):
        self._note("stray")
        with trio.move_on_after(self.rng.uniform(0, 2 * self.world.history.latency)) as scope:
            await self._all_gather()
        if scope.cancelled_caught:  # Calling another collective now ends the replica.
            self.stay.own_cause = "cancelled"
        await self._mismatch()

    async def _mismatch(self):
        self._note("stray")
        with trio.move_on_after(0.5):  # the others may call nothing, and wait for this rank
            await self._all_gather()
