"""Every node learns whether all are ready, and if not, why."""

import logging

import trio

from tests.library.helpers.story import results, simulate, start
from trio_replica_commands.launcher.readiness.tally import Reason, Tally


def node(*problems, look_at=(), logs=False):
    """`problems` are pairs of a time and this node's problem from then on."""

    async def body(replica):
        tally, seen = Tally(replica), []

        async def have_problems():
            for when, problem in problems:
                await trio.sleep_until(when)
                tally.set_own_problem(problem and Reason.in_our_words(problem))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(tally.exchange_news)
            nursery.start_soon(have_problems)
            if logs:
                nursery.start_soon(tally.log_reasons, lambda: True, True)
            for when in look_at:
                await trio.sleep_until(when)
                reason = tally.why_not_ready()
                assert reason is None or reason.public == reason.full
                seen.append(reason and reason.full)
                assert tally.is_ready == (seen[-1] is None)
            await replica.finish()
            nursery.cancel_scope.cancel()
        return seen

    return body


async def test_a_problem_on_any_node_shows_on_all(autojump_clock):
    times = 5, 10.1, 20.1, 30.1
    async with simulate(3) as sim:
        ranks = start(
            sim,
            node((1, None), look_at=times),
            node((1, None), look_at=times),
            node((1, "loading\x1b"), (10, None), (20, "stuck"), (30, None), look_at=times),
        )
        seen = await results(ranks)
    assert seen[0] == seen[1] == ["on node 2, loading\\x1b", None, "on node 2, stuck", None]


async def test_many_problems_make_a_short_reason(autojump_clock):
    async with simulate(9) as sim:
        ranks = start(sim, node((1, None), look_at=[5]), *[node((1, "x" * 9999))] * 8)
        (reason,), *_ = await results(ranks)
    assert reason.endswith("...; also not ready: nodes 4-8") and len(reason) < 2500


async def test_the_log_has_each_new_reason_and_a_reminder_each_minute(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trio_replica.run")
    flicker = [(100 + step / 10, f"{step}%") for step in range(90)]
    async with simulate(1) as sim:
        await results(start(sim, node((1, "a"), *flicker, (109, None), look_at=[400], logs=True)))
    lines = [r.getMessage() for r in caplog.records if r.name == "trio_replica.run"]
    assert lines[:2] == ["not ready: on node 0, a"] * 2
    assert [line[-1] for line in lines[2:]] == ["%", "%"]
