"""What each process runs: `run_replica`, or a loop of its own that passes `previous`."""

import random

import trio

from tests.programs.faults.history import NEVER, Span
from tests.programs.faults.ranks import PlannedError
from tests.programs.faults.seats.records import Visit
from tests.programs.promises import require
from trio_replica import (
    Arrived,
    Assembled,
    Ended,
    Joined,
    Listening,
    RankLost,
    ReplicaError,
    Restarting,
    open_replica,
    run_replica,
)

STEPS = ("work", "work", "roll_call", "greet", "silence")
LAST_STEPS = ("serve", "serve", "raise", "raise", "raise", "preempt", "preempt", "end")
LONGEST_SILENCE = 3  # in silence timeouts


class Program:
    def __init__(self, story, process, fixed_rank, wish):
        self.story = story
        self.process = process
        self.rng = random.Random(f"{story.seed} {process.node.pid}")
        self.fixed_rank, self.wish = fixed_rank, wish
        self.timeout = self.rng.choice(story.timeouts)
        self.options = {
            "rank": "auto" if fixed_rank is None else fixed_rank,
            "preferred_rank": wish,
            "timeout": self.timeout,
            "silence_timeout": story.history.silence_timeout,
            "seat_timeout": story.history.seat_timeout,
            "on_event": self._on_event,
        }

    async def run(self):
        self._begin_visit(0)
        try:
            if self.story.max_restarts is None:
                await self._loop()
            else:
                await run_replica(self._body, max_restarts=self.story.max_restarts, **self.options)
        except (ReplicaError, PlannedError) as error:
            self._end_visit(error)
        else:
            self._end_visit(None)
        self.visit.was_the_last = True
        files = self.process.node._process.open_files
        require(not files, "nothing leaks", f"{self.visit} left {len(files)} sockets open")

    async def _loop(self):
        previous, attempt = None, 0
        while True:
            try:
                async with open_replica(previous=previous, attempt=attempt, **self.options) as new:
                    previous, attempt = new, new.attempt + 1
                    await self._body(new)
                return
            except (RankLost, PlannedError) as error:
                if self.visit.id is None or "notice" in self.visit.calls:
                    raise
                self._end_visit(error)
            self._begin_visit(pause := self.rng.choice((0, 0, 0.01, 0.3)))
            await trio.sleep(pause)

    def _begin_visit(self, pause):
        opens_at = trio.current_time() + pause
        self.visit = Visit(self.process, self.fixed_rank, self.wish, self.timeout, opens_at)
        self.story.history.visits.append(self.visit)

    def _end_visit(self, error):
        if self.process.node.running:
            self.visit.error, self.visit.left_at = error, trio.current_time()

    def _on_event(self, event):
        visit, now = self.visit, trio.current_time()
        if not self.process.node.running:
            return
        visit.events.append((now, event))
        match event:
            case Assembled():
                visit.id, visit.attempt, visit.entered_at = event.id, event.attempt, now
                visit.rank = self._rank_by_its_events()
            case Joined() if event.pid != visit.pid:
                self.story.cue_a_lost_word(self.process, event.host)
            case Arrived() if event.pid != visit.pid:
                self.story.cue_a_frozen_spare(self.process, event.pid)
            case Ended():
                visit.ending, visit.ended_at = event.ending, now
                self.story.cue_a_latecomer()
            case Restarting():
                self._end_visit(event.error)
                self._begin_visit(event.delay)

    def _rank_by_its_events(self):
        """`run_replica` may be cut short before the body could ask the replica."""
        for _, event in reversed(self.visit.events):
            if isinstance(event, Listening):
                return 0
            if isinstance(event, Joined) and event.pid == self.visit.pid:
                return event.rank
        return None

    # The body. All ranks of an assembly follow one script.

    async def _body(self, replica):
        visit, script = self.visit, random.Random(replica.id)
        if self.process.node.running:
            detail = f"{visit} was told {visit.rank}, and has {replica.rank}"
            require(replica.rank == visit.rank, "a process has the rank it was given", detail)
        steps = [*script.choices(STEPS, k=script.randrange(3)), script.choice(LAST_STEPS)]
        try:
            for step in ["roll_call", "serve"] if self.story.is_final(replica.id) else steps:
                chosen = script.sample(range(replica.nnodes), script.choice((1, 1, 2)))
                await getattr(self, f"_{step}")(replica, script, replica.rank in chosen)
        finally:
            if replica.ending is not None or visit.calls.keys() & {"raise"}:
                await self._clean_up(replica)
            visit.unwound_at = trio.current_time()

    async def _clean_up(self, replica):
        """Survivors are often slow to come back, and some are overdue."""
        if "finish" not in self.visit.calls and not self.story.calm.is_set():
            with trio.CancelScope(shield=True):
                await trio.sleep(self.rng.choice((0, 0, 0.3, 1, 3)) * self.rng.random())

    def _note(self, verb):
        self.visit.calls[verb] = trio.current_time()

    async def _work(self, replica, script, is_chosen):
        await trio.sleep(self.rng.uniform(0, 0.5))

    async def _roll_call(self, replica, script, is_chosen):
        pids = await replica.all_gather(self.visit.pid)
        listed = [member.pid for member in await replica.members()]
        right = pids == listed and pids[replica.rank] == self.visit.pid
        require(right, "a process has the rank it was given", f"{self.visit}: {pids}, {listed}")

    async def _greet(self, replica, script, is_chosen):
        """Channels and collectives must use the rank that was given, and leave spares out."""
        channel, rank, root = (
            replica.channel("hello"),
            replica.rank,
            script.randrange(replica.nnodes),
        )
        await channel.send(rank)
        await channel.send("last", to=rank)
        said = await replica.broadcast(rank, root=root)
        heard = [await channel.receive() for _ in range(replica.nnodes)]
        heard = {message.sender: message.value for message in heard}
        right = said == root and heard == {n: n for n in range(replica.nnodes)} | {rank: "last"}
        require(right, "a process has the rank it was given", f"{self.visit}: {said}, {heard}")
        await replica.barrier()

    async def _silence(self, replica, script, is_chosen):
        """The leader blocks its loop. Spares must put up with that, and must not hold it up."""
        seconds = self.story.history.silence_timeout * LONGEST_SILENCE
        if replica.is_leader and not self.story.calm.is_set():
            self.story.freeze_a_spare_of(self.visit)
            self.visit.excuses.append(asking := Span(trio.current_time(), NEVER))
            async with replica.allow_silence(seconds):
                asking.end = trio.current_time()
                self.story.stall(self.process, self.rng.uniform(0, 0.5) * seconds, announced=True)
                await trio.lowlevel.checkpoint()
        await replica.barrier()

    async def _serve(self, replica, script, is_chosen):
        await self.story.calm.wait()
        await self._end(replica, script, is_chosen)

    async def _raise(self, replica, script, is_chosen):
        await trio.sleep(script.uniform(0, 1))
        if is_chosen:
            self._note("raise")
            raise PlannedError
        await trio.sleep_forever()

    async def _preempt(self, replica, script, is_chosen):
        """Some ranks give notice. Then they fail, or another does first."""
        if is_chosen:
            self._note("notice")
            replica.give_notice()
        await trio.sleep(script.choice((0, 0.1, 0.5)))
        if is_chosen or self.rng.random() < 0.2:
            self._note("fail")
            replica.fail("preempted")
        await trio.sleep_forever()

    async def _end(self, replica, script, is_chosen):
        self.story.cue_a_latecomer()
        await trio.sleep(self.rng.uniform(0, 6 * self.story.history.latency))
        if script.random() < 0.3:
            await replica.barrier()
            if is_chosen:
                self._note("shutdown")
                replica.shutdown()
            await trio.sleep_forever()
        self._note("finish")
        await replica.finish()
