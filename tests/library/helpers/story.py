"""Words for telling a story on the simulated cluster, with a latency that makes times exact."""

import json
import math

import pytest
import trio

from trio_replica import RankLost, open_replica
from trio_replica.testing import open_simulation

# One way across the network. A power of two, so that sums of it are exact.
HOP = 1 / 64
# When all start together: two hops to connect and one to claim a seat. Workers hear a hop later.
ASSEMBLED = 3 * HOP

# The same order of tasks on every run. Try another with `pytest --replica-seed N`.
seeded = pytest.mark.replica_seeds(1)


def simulate(nnodes):
    return open_simulation(nnodes, latency=HOP)


async def idle(replica):
    await trio.sleep_forever()


async def finish(replica):
    await replica.finish()


async def leave(replica):
    pass


def at(when, body):
    async def later(replica):
        await trio.sleep_until(when)
        return await body(replica)

    return later


def raising(error):
    async def body(replica):
        raise error

    return body


async def shielded_sleep(seconds):
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)


class Recorded:
    """A `node` whose function keeps its `result` or its `error`."""

    async def returns(self):
        await self.node.wait()
        if self.error is not None:
            raise self.error
        return self.result

    async def raises(self, kind):
        await self.node.wait()
        assert type(self.error) is kind, repr(self.error)
        return self.error


class Rank(Recorded):
    """A node that runs `body` in one block, and a record of what happened to it and when."""

    def __init__(self, sim, rank, body=idle, /, *, host=None, **settings):
        self.events = []
        self.event_times = []
        self.scope = trio.CancelScope()
        self.replica = self.result = self.error = None
        self.entered_at = self.unwound_at = self.left_at = None
        self.ran_to_its_end = False
        self.node = sim.start(rank, self._run, body, settings, host=host)

    async def _run(self, body, settings):
        try:
            with self.scope:
                async with open_replica(**{"on_event": self._record, **settings}) as self.replica:
                    self.entered_at = trio.current_time()
                    try:
                        self.result = await body(self.replica)
                        self.ran_to_its_end = True
                    finally:
                        self.unwound_at = trio.current_time()
        except BaseException as error:
            self.error = error
        self.left_at = trio.current_time()

    def _record(self, event):
        if self.node.running:
            self.events.append(event)
            self.event_times.append(trio.current_time())

    def saw(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def times_of(self, kind):
        timed = zip(self.event_times, self.events, strict=True)
        return [when for when, event in timed if isinstance(event, kind)]

    async def loses(self, rank, reason):
        lost = await self.raises(RankLost)
        assert (lost.rank, lost.reason) == (rank, reason), lost
        return lost


def start(sim, *bodies, **settings):
    """Start rank N with the Nth body. The last body serves for the remaining ranks."""
    bodies = bodies or (idle,)
    return [
        Rank(sim, rank, bodies[min(rank, len(bodies) - 1)], **settings)
        for rank in range(sim.nnodes)
    ]


async def results(ranks):
    return [await rank.returns() for rank in ranks]


def sent(sim, host, peer=None, *, since=0, until=math.inf):
    """The lines that `host` has sent, as trace entries."""
    return [
        entry
        for entry in sim.trace
        if (entry.kind, entry.host) == ("send", host)
        and peer in (None, entry.peer)
        and since <= entry.time < until
    ]


class Wire:
    """A peer written from the description of the protocol alone. It never beats unless told to."""

    def __init__(self, stream):
        self.stream = stream
        self._unread = b""

    @classmethod
    async def join(cls, sim, rank, **fields):
        wire = cls(await sim.connect())
        claim = {"version": 1, "rank": rank, "nnodes": sim.nnodes, "host": "byhand", "pid": 7}
        await wire.send("join", **{**claim, "silence_timeout": 10, **fields})
        return wire

    async def send(self, type, **fields):
        await self.stream.send_all(json.dumps({"type": type, **fields}).encode() + b"\n")

    async def expect(self, type):
        """Skip to the next message of this type."""
        while True:
            while b"\n" not in self._unread:
                data = await self.stream.receive_some()
                assert data, f"the connection ended before any {type!r}"
                self._unread += data
            line, self._unread = self._unread.split(b"\n", 1)
            if (message := json.loads(line))["type"] == type:
                return message
