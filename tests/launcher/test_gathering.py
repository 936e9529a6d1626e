"""The leader waits for every node's report, and says whose are missing."""

import logging

import trio

from tests.core.story import results, simulate, start
from trio_replica_commands.launcher.gathering import gather_reports


def draining_at(when):
    async def body(replica):
        reached = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gather_reports, replica, "draining", reached)
            await trio.sleep_until(when)
            reached.set()
        returned_at = trio.current_time()
        await replica.finish()
        return round(returned_at)

    return body


async def test_only_the_leader_waits_for_the_slowest(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trio_replica.run")
    async with simulate(4) as sim:
        ranks = start(sim, draining_at(70), draining_at(1), draining_at(130), draining_at(130))
        assert await results(ranks) == [130, 1, 130, 130]
    assert [r.getMessage() for r in caplog.records if r.name == "trio_replica.run"] == [
        "waiting for nodes 0, 2-3 to be draining",
        "waiting for nodes 2-3 to be draining",
    ]
