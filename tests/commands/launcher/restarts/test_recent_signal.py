"""How the nodes learn of a signal. `test_signals.py` has what follows, with real processes."""

import logging
import math
import signal
from unittest import mock

import pytest
import trio

from trio_replica import open_replica
from trio_replica.testing import open_simulation
from trio_replica_commands.launcher.attempt import Attempt, Judgement
from trio_replica_commands.launcher.job_policy import JobPolicy
from trio_replica_commands.launcher.restarts.recent_signal import RecentSignal


async def run_nodes(nnodes, signalled, grace, pauses=(10, 30), again_after=None):
    """Return what each node counts as recent after each of the `pauses` that follow a signal."""

    async def node():
        async with open_replica() as replica, trio.open_nursery() as nursery:
            recent, seen = RecentSignal(replica), []
            nursery.start_soon(recent.tell_the_others)
            nursery.start_soon(recent.hear_from_the_others)
            if replica.rank in signalled:
                recent.note(signal.SIGUSR1, grace)
            if again_after:
                await trio.sleep(again_after)
                if replica.rank in signalled:
                    recent.note(signal.SIGUSR1, grace)
            for seconds in pauses:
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


async def test_a_second_signal_soon_after_has_all_of_its_grace(autojump_clock):
    seen = await run_nodes(2, [1], 30, pauses=(29.9, 0.2), again_after=0.9)
    assert seen[1] == ["node 1 got SIGUSR1", None]


async def test_a_second_signal_is_passed_round_under_a_short_grace(autojump_clock):
    seen = await run_nodes(3, [1], 0.5, pauses=(0.4, 0.2), again_after=0.9)
    assert seen == [["node 1 got SIGUSR1", None]] * 3


async def test_a_signal_that_has_expired_is_no_news(autojump_clock, caplog):
    caplog.set_level(logging.INFO)
    assert await run_nodes(2, [1], 0) == [[None, None]] * 2
    assert "passed it on" not in caplog.text


async def exit_with_0_after_a_signal(*, reaches_a_child):
    """Return the judgement, and whether restarts are ruled out. No node answers about saves."""
    children = mock.Mock(**{"forward.return_value": reaches_a_child})
    job = mock.Mock(**{"stopping.grace": 30, "is_a_preemption_warning.return_value": False})
    job.stopping.ends_the_job.return_value = False
    restarts = mock.Mock(replace_preempted=True)

    async def node():
        async with open_replica() as replica:
            attempt = Attempt(replica, children, mock.Mock(), mock.Mock(), restarts, mock.Mock())
            policy = JobPolicy(attempt, job)
            policy.on_signal(signal.SIGHUP)
            await trio.sleep(1)
            judgement = await policy.judge(mock.Mock(exit_code=0))
            attempt.rule_out_restarts_if_signalled()
        return judgement, attempt.requested_stop

    async with open_simulation(1) as sim:
        return await sim.start(0, node).wait()


async def test_an_exit_is_final_though_the_wait_for_saves_outlasts_the_signal(autojump_clock):
    assert await exit_with_0_after_a_signal(reaches_a_child=True) == (Judgement(129), True)


async def test_a_signal_that_reached_no_child_does_not_count(autojump_clock):
    assert await exit_with_0_after_a_signal(reaches_a_child=False) == (Judgement(0), False)
