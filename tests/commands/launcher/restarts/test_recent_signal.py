"""How the nodes learn of a signal. `test_signals.py` has what follows, with real processes."""

import logging
import math
import signal

import pytest
import trio

from trio_replica import open_replica
from trio_replica.testing import open_simulation
from trio_replica_commands.launcher.restarts.recent_signal import RecentSignal


async def run_nodes(nnodes, signalled, grace):
    """Return what each node counts as recent, 10 s and 40 s after the signal."""

    async def node():
        async with open_replica() as replica, trio.open_nursery() as nursery:
            recent, seen = RecentSignal(replica), []
            nursery.start_soon(recent.tell_the_others)
            nursery.start_soon(recent.hear_from_the_others)
            if replica.rank in signalled:
                recent.note(signal.SIGUSR1, grace)
            for seconds in 10, 30:
                await trio.sleep(seconds)
                seen.append(recent.describe())
            await replica.finish()
            nursery.cancel_scope.cancel()
        return seen

    async with open_simulation(nnodes) as sim:
        return [await each.wait() for each in [sim.start(rank, node) for rank in range(nnodes)]]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("grace", [30, math.inf])
async def test_every_node_knows_of_it_for_the_grace(autojump_clock, rank, grace):
    text = f"node {rank} got SIGUSR1"
    assert await run_nodes(3, [rank], grace) == [[text, text if grace > 40 else None]] * 3


async def test_a_signal_to_many_nodes_is_passed_round_once(autojump_clock, caplog):
    caplog.set_level(logging.INFO)
    assert all(soon for soon, _ in await run_nodes(16, range(2, 16), 30))
    assert caplog.text.count("and passed it on") == 2  # By the two nodes that did not get it.
