"""From one attempt's verdict to the next assembly: losing the leader, and what observers see."""

from functools import partial

import pytest
import trio

from tests.library.restart import story
from tests.library.restart.story import cleaning_up_for, failing, serve
from tests.library.restart.test_spares import add_spare, preempted_after, start
from trio_replica import LeaderUnreachable, RankLost, open_replica, query_status
from trio_replica.testing import open_simulation

# Losing the leader


async def assert_the_leader_did_not_come_back(*nodes):
    for node in nodes:
        error = await node.raises(LeaderUnreachable)
        assert error.hint == "The leader did not come back to re-form the replica."
        assert error.hint in str(error) and "without a rank" not in str(error)


@pytest.mark.parametrize("fault", ["crash", "power_off", "freeze"])
@pytest.mark.parametrize("when", [7, 20], ids=["unwinding", "assembling"])
async def test_a_leader_that_is_lost_in_a_restart_is_what_everybody_reports(
    autojump_clock, fault, when
):
    async with open_simulation(3) as sim:
        bodies = cleaning_up_for(10), failing(after=5), cleaning_up_for(30)
        leader, *workers = await start(sim, *bodies)
        spare = await add_spare(sim)
        await trio.sleep_until(when)
        getattr(leader.node, fault)()
        await assert_the_leader_did_not_come_back(spare, *workers)


async def test_so_is_a_leader_that_never_leaves_its_block(autojump_clock):
    async with open_simulation(2) as sim:
        _, worker = await start(sim, cleaning_up_for(1000), failing(after=5))
        await assert_the_leader_did_not_come_back(await add_spare(sim), worker)


@pytest.mark.parametrize("max_restarts", [0, 3])
async def test_so_is_a_leader_that_gave_notice_and_is_not_replaced(autojump_clock, max_restarts):
    async with open_simulation(2) as sim:
        _, worker = await start(sim, preempted_after(5), serve, max_restarts=max_restarts)
        spare = await add_spare(sim, max_restarts=max_restarts)
        await assert_the_leader_did_not_come_back(spare, worker)


@pytest.mark.parametrize("why", ["final", "stop", "no restarts"])
async def test_a_failure_that_is_known_to_be_the_last_stands_without_the_leader(
    autojump_clock, why
):
    async def fail_for_good(replica):
        await trio.sleep(5)
        if why == "stop":
            replica.request_stop()
        replica.fail("bad weights", final=why == "final")

    budget = {"max_restarts": 0 if why == "no restarts" else 3}
    async with open_simulation(2) as sim:
        leader, worker = await start(sim, cleaning_up_for(10), fail_for_good, **budget)
        spare = await add_spare(sim, **budget)
        await trio.sleep_until(7)
        leader.node.crash()
        lost = await spare.raises(RankLost)
        assert (str(lost), lost.final) == (str(worker.error), worker.error.final)


@pytest.mark.parametrize(("re_forms", "expected"), [(False, RankLost), (True, LeaderUnreachable)])
async def test_in_a_plain_block_a_failure_stands_until_a_leader_tries_again(
    autojump_clock, re_forms, expected
):
    async def block(**options):
        async with open_replica(**options):
            await trio.sleep_forever()

    async def lead():
        with pytest.raises(RankLost):
            await block()
        if re_forms:
            with trio.move_on_after(5):  # The free seat is kept for its holder meanwhile.
                await block(attempt=1)

    async def work():
        with pytest.raises(RankLost):
            async with open_replica(rank="auto") as replica:
                await trio.sleep(5)
                replica.fail("out of memory")

    async def stand_by():
        await trio.sleep(1)
        with pytest.raises(expected):
            await block(rank="auto")

    async with open_simulation(3) as sim:
        nodes = [sim.start(0, lead), sim.start(1, work), sim.start(2, work)]
        nodes.append(sim.start(0, stand_by, host="a-spare"))
        for node in nodes:
            await node.wait()


# What an observer sees


async def ask(sim):
    return await sim.start(0, partial(query_status, "node0"), host="laptop").wait()


async def test_status_tells_of_the_restart_the_lost_rank_and_its_last_word(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = story.start(sim, cleaning_up_for(30))
        await trio.sleep(6)
        nodes[2].node.power_off()  # Its last beat was at 5 s, so the verdict comes at 15 s.
        await trio.sleep_until(25)
        status = await ask(sim)
        assert (status.state, status.attempt) == ("restarting", 0)
        assert [rank.state for rank in status.ranks] == ["stopping", "stopping", "silent"]
        leader, survivor, lost = [round(rank.last_word, 1) for rank in status.ranks]
        assert (leader, lost) == (0, 20)
        assert survivor in (10, 12.5)  # Its beat at 15 s races the verdict.
        await trio.sleep_until(50)
        status = await ask(sim)
        assert (status.state, status.attempt, status.missing) == ("assembling", 1, (2,))


def give_notice_and_fail(replica):
    replica.give_notice()
    replica.fail("preempted")


def stop_and_fail(replica):
    replica.request_stop()
    replica.fail("crashed in the drain")


def fail(replica):
    replica.fail("out of memory")


SPENT = {"max_restarts": 1, "attempt": 1, "restarts": 1}


@pytest.mark.parametrize(
    ("end", "settings", "state"),
    [
        (fail, {}, "restarting"),
        (fail, {"max_restarts": 0}, "ended"),
        (fail, {"max_restarts": 0, "stable_after": lambda: True}, "ended"),
        (fail, SPENT, "ended"),
        (fail, SPENT | {"stable_after": 3}, "restarting"),
        (fail, SPENT | {"stable_after": 7}, "ended"),  # The unwinding does not count.
        (fail, {"stable_after": lambda: False}, "restarting"),
        (give_notice_and_fail, {"max_restarts": 0}, "restarting"),
        (stop_and_fail, {}, "ended"),
        (lambda replica: replica.fail("bad weights", final=True), {}, "ended"),
        (lambda replica: replica.shutdown(), {}, "ended"),
    ],
)
async def test_status_says_restarting_exactly_if_a_restart_follows(
    autojump_clock, end, settings, state
):
    async def end_it(replica):
        await trio.sleep(5)
        end(replica)

    async with open_simulation(2) as sim:
        leader, _ = story.start(sim, cleaning_up_for(10), end_it, **settings)
        await trio.sleep(10)
        assert (await ask(sim)).state == state
        await trio.sleep(6)
        assert bool(leader.restarts) == (state == "restarting")


async def test_status_knows_of_a_stop_that_came_after_the_verdict(autojump_clock):
    async with open_simulation(2) as sim:
        leader, _ = story.start(sim, cleaning_up_for(10), failing(after=5))
        await trio.sleep(6)
        assert (await ask(sim)).state == "restarting"
        leader.stop.set()
        assert (await ask(sim)).state == "ended"


async def test_status_promises_nothing_that_only_the_programs_function_knows(autojump_clock):
    calls = []
    async with open_simulation(2) as sim:
        settings = SPENT | {"stable_after": lambda: calls.append("called")}
        story.Runner(sim, 0, cleaning_up_for(10), **settings)
        story.Runner(sim, 1, failing(after=5), **SPENT)
        await trio.sleep(6)
        status = await ask(sim)
        assert (status.state, calls) == ("stopping", [])
        assert [rank.state for rank in status.ranks] == ["stopping", "raised"]
