"""A simulated node that calls `run_replica`, and a record of what happened to it."""

import trio

from tests.library.helpers.story import Recorded
from trio_replica import Restarting, run_replica


class Runner(Recorded):
    def __init__(self, sim, rank, body, /, **settings):
        self.stop = trio.Event()
        self.attempts = []
        self.events = []
        self.replica = self.result = self.error = self.left_at = None
        self.node = sim.start(rank, self._run, body, settings)

    async def _run(self, body, settings):
        async def recorded(replica):
            self.replica = replica
            self.attempts.append(replica.attempt)
            return await body(replica)

        settings = {"stop": self.stop, "on_event": self.events.append, **settings}
        try:
            self.result = await run_replica(recorded, **settings)
        except BaseException as error:
            self.error = error
        self.left_at = trio.current_time()

    @property
    def restarts(self):
        return [event for event in self.events if isinstance(event, Restarting)]


def start(sim, *bodies, **settings):
    """Start rank N with the Nth body. The last body serves for the remaining ranks."""
    return [
        Runner(sim, rank, bodies[min(rank, len(bodies) - 1)], **settings)
        for rank in range(sim.nnodes)
    ]


def failing(times=None, *, after=0):
    """A body that raises in its first `times` attempts, and otherwise returns the attempt."""

    async def body(replica):
        await trio.sleep(after)
        if times is None or replica.attempt < times:
            raise MemoryError(f"attempt {replica.attempt}")
        return replica.attempt

    return body


async def report_attempt(replica):
    return replica.attempt


def cleaning_up_for(seconds):
    """A body that serves until it is asked to stop, and is slow to unwind."""

    async def body(replica):
        try:
            return await replica.stop_requested()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds)

    return body


serve = cleaning_up_for(0)
