"""Those who come to the leader's port uninvited: second claimants, strangers and mere noise."""

import contextlib
import itertools

import trio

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


class Intruders:
    def __init__(self, world, count):
        self.world = world
        self.rng = world.rng
        self._to_come = self.rng.choices((self._claimant, self._stranger, self._noise), k=count)
        self._hosts = (f"spare{number}" for number in itertools.count())
        self._processes = []

    async def maybe_come(self):
        """Called after each step of chaos, so that they meet assemblies and faults."""
        if self._to_come and self.rng.random() < 0.3:
            intrude = self._to_come.pop()
            longest = self.rng.choice((0, 3 * self.world.history.latency, 0.8))
            await trio.sleep(self.rng.uniform(0, longest))
            if not self.world.calm.is_set():
                await intrude()

    def leave(self):
        for process in self._processes:
            if process.node.running:
                process.node.crash()
                process.die(trio.current_time(), lost_power=False)

    async def _claimant(self, wrong=None):
        world = self.world
        rank = self.rng.randrange(1, world.history.nnodes)
        node = world.sim.start(rank, world.run_rank, wrong, host=next(self._hosts))
        self._processes.append(world.history.add(node, stranger=wrong is not None))

    async def _stranger(self):
        await self._claimant(self.rng.choice(WRONG_SETTINGS))

    async def _noise(self):
        data, linger = self.rng.choice(NOISE), self.rng.choice((0, 10))
        with contextlib.suppress(OSError, trio.BrokenResourceError):
            async with await self.world.sim.connect() as stream:
                await stream.send_all(data)
                await trio.sleep(linger)
