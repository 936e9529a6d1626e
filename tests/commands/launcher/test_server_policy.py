"""The leader waits for every node's report, and says whose are missing."""

import logging

import trio

from tests.library.helpers.story import results, simulate, start
from trio_replica_commands.launcher.server_policy import tell_the_leader_of_the_drain


def draining_at(when):
    async def body(replica):
        await trio.sleep_until(when)
        await tell_the_leader_of_the_drain(replica)
        returned_at = trio.current_time()
        await replica.finish()
        return round(returned_at)

    return body


async def test_only_the_leader_waits_for_the_slowest(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trio_replica.run")
    async with simulate(4) as sim:
        ranks = start(sim, draining_at(0), draining_at(70), draining_at(130), draining_at(130))
        assert await results(ranks) == [130, 70, 130, 130]
    assert [r.getMessage() for r in caplog.records if r.name == "trio_replica.run"] == [
        "waiting for nodes 1-3 to be draining",
        "waiting for nodes 2-3 to be draining",
    ]
