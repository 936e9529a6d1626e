"""Slowness that is part of a story: a network that is slow from the start, or a body that blocks.

The slowness that comes and goes at random is chaos's.
"""

import trio

from tests.programs.faults.history import NEVER, Slowdown, Span

# The first two are longer than a fixed five-second limit on a dial would allow.
LOOKUP_SECONDS = (5.05, 12, 0.5)


class Slowness:
    def __init__(self, sim, history, rng, silence_timeouts):
        self.sim = sim
        self.history = history
        self.rng = rng
        self.timeout = min(silence_timeouts)

    def stall(self, process, seconds=None):
        """Freeze a process: briefly, for longer than a goodbye, or for longer than the timeout."""
        now = trio.current_time()
        if process.node.running and not any(stall.end > now for stall in process.stalls):
            if seconds is None:
                ranges = (0, 0.2), (0.25, 0.6), (0.25, 0.6), (0.25, 0.6), (0.6, 1.1), (1.1, 2.2)
                seconds = self.timeout * self.rng.uniform(*self.rng.choice(ranges))
            process.stalls.append(Span(now, now + seconds))
            process.node.freeze(seconds)

    def _slow_link(self, *, latency=None, rate_each=None):
        """Put all the workers, or some, at the far end of one link from the leader.

        The link has `rate_each` bytes per second for each of them.
        """
        hosts = [f"node{rank}" for rank in range(1, self.history.nnodes)]
        if self.rng.random() < 0.4:
            hosts = self.rng.sample(hosts, self.rng.randint(1, len(hosts)))
        rate = rate_each and rate_each * len(hosts)
        self.history.slowdowns.append(Slowdown(trio.current_time(), NEVER, hosts, latency, rate))
        self.sim.slow([0], hosts, latency=latency, bytes_per_second=rate)

    def hinder_large_values(self):
        # Mostly a large value takes longer than a goodbye, and less than a silence timeout.
        rate = self.rng.choice((150_000, 200_000, 500_000, 800_000))
        latency = self.rng.choice((0.05, 0.1, 0.25))
        rate, latency = self.rng.choice([*[(rate, None)] * 3, (None, latency), (rate, latency)])
        self._slow_link(latency=latency, rate_each=rate)

    async def hinder_assembly(self, leader):
        """Be slow in one way or two, for ever, but never so slow that a replica could not last."""
        rng = self.rng
        ways = rng.sample(("lookups", "far", "thin", "busy", "stuck"), rng.choice((1, 1, 2)))
        # A peer may be quiet for two thirds of the timeout. The ways share most of that.
        slack = 0.6 * self.timeout / len(ways)
        if "lookups" in ways:
            self.sim.dns("node0", 0, delay=rng.choice(LOOKUP_SECONDS))
        if "far" in ways:
            self._slow_link(latency=rng.uniform(0.1, 0.5) * slack)
        if "thin" in ways:
            self._slow_link(rate_each=rng.choice((3000, 10_000)))
        await trio.sleep(rng.uniform(0, 1))
        if "stuck" in ways and not self.history.assemblies:
            # So long that the workers give up on it. That is harmless only before assembly.
            seconds = self.timeout * rng.uniform(0.9, 2.5)
            self.stall(leader, seconds)
            await trio.sleep(seconds + 0.001)
        pause = rng.choice((0.001, 0.05, 0.5))  # between one blocking call and the next
        while "busy" in ways:
            seconds = slack * rng.uniform(0.7, 1)
            self.stall(leader, seconds)
            await trio.sleep(seconds + pause)
