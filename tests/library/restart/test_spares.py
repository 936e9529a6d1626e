"""Automatic ranks and spares, as `run_replica` carries them from one attempt to the next."""

import pytest
import trio

from tests.library.restart.story import Runner, cleaning_up_for, failing, serve
from trio_replica import (
    AssemblyTimeout,
    JoinRefused,
    LeaderUnreachable,
    Listening,
    NotNeeded,
    RankLost,
    StandingBy,
    query_status,
)
from trio_replica.testing import open_simulation

SEEDS = range(5)


class Auto(Runner):
    """A node with no rank, on the host of that name."""

    def __init__(self, sim, host, body=serve, /, **settings):
        self.stop = trio.Event()
        self.attempts, self.events, self.ranks = [], [], []
        self.replica = self.result = self.error = self.left_at = None

        async def noting_rank(replica):
            self.ranks.append(replica.rank)
            return await body(replica)

        settings = {"rank": "auto", **settings}
        self.node = sim.start(0, self._run, noting_rank, settings, host=host)


async def start(sim, *bodies, **settings):
    """Fill the replica from node0 up, with the Nth body on nodeN, and wait until it runs."""
    bodies = bodies or (serve,)
    nodes = [
        Auto(sim, f"node{n}", bodies[min(n, len(bodies) - 1)], **settings)
        for n in range(sim.nnodes)
    ]
    await trio.sleep(1)
    assert [node.ranks for node in nodes] == [[n] for n in range(sim.nnodes)]
    return nodes


async def add_spare(sim, host="a-spare", body=serve, **settings):
    spare = Auto(sim, host, body, **settings)
    await trio.sleep(1)
    assert isinstance(spare.events[-1], StandingBy)
    return spare


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", ["crash", "power_off"])
async def test_a_spare_takes_the_lost_rank_and_survivors_keep_theirs(autojump_clock, seed, fault):
    async with open_simulation(4, seed=seed) as sim:
        nodes = await start(sim, serve, cleaning_up_for(20))
        spare = await add_spare(sim)
        getattr(nodes[2].node, fault)()
        await trio.sleep(35)
        assert [nodes[n].ranks for n in (0, 1, 3)] == [[0, 0], [1, 1], [3, 3]]
        assert (spare.ranks, spare.attempts) == ([2], [1])


async def test_a_seat_waits_for_a_rank_that_raised(autojump_clock):
    async def raise_once_and_clean_up_slowly(replica):
        if replica.attempt:
            return await serve(replica)
        await trio.sleep(5)
        replica.fail("out of memory")
        with trio.CancelScope(shield=True):
            await trio.sleep(40)

    async with open_simulation(3) as sim:
        nodes = await start(sim, serve, raise_once_and_clean_up_slowly, serve)
        spare = await add_spare(sim, timeout=3)  # It has no deadline while a leader holds it.
        await trio.sleep(3000)
        assert nodes[1].ranks == [1, 1]
        assert (spare.ranks, spare.error) == ([], None)


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [({}, 60), ({"seat_timeout": 0.5}, 0.5), ({"timeout": 30}, 15), ({"seat_timeout": 100}, 100)],
)
async def test_a_seat_goes_to_a_spare_once_its_holder_is_overdue(autojump_clock, settings, seconds):
    async with open_simulation(3) as sim:
        nodes = await start(sim, **settings)
        spares = [await add_spare(sim, host) for host in ("x", "y")]
        nodes[1].node.crash()
        nodes[2].node.power_off()  # The verdict names only the first.
        await trio.sleep(seconds)
        assert [spare.ranks for spare in spares] == [[], []]
        await trio.sleep(2)
        assert [spare.ranks for spare in spares] == [[1], [2]]


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_node_that_returns_too_late_is_a_spare_and_its_old_rank_is_gone(
    autojump_clock, seed
):
    async with open_simulation(3, seed=seed) as sim:
        nodes = await start(sim)
        spare = await add_spare(sim, "z", cleaning_up_for(20))
        nodes[1].node.freeze(30)
        await trio.sleep(40)
        assert spare.ranks == [1] and isinstance(nodes[1].events[-1], StandingBy)
        nodes[2].node.crash()
        await trio.sleep(25)
        assert (spare.ranks, nodes[1].ranks) == ([1, 1], [1, 2])


async def test_a_spare_that_prefers_a_survivors_rank_does_not_get_it(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = await start(sim, serve, cleaning_up_for(20), serve)
        spares = [await add_spare(sim, host, preferred_rank=1) for host in "xy"]
        nodes[2].node.crash()
        await trio.sleep(25)
        assert [nodes[1].ranks, spares[0].ranks, spares[1].ranks] == [[1, 1], [2], []]


async def test_replacements_that_prefer_the_lost_ranks_need_not_wait(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = await start(sim)
        nodes[1].node.crash()
        nodes[2].node.crash()
        await trio.sleep(1)
        new = [Auto(sim, "x", preferred_rank=2), Auto(sim, "y", preferred_rank=1)]
        await trio.sleep(1)
        assert [node.ranks for node in new] == [[2], [1]]


async def test_a_late_fixed_rank_is_a_spare_and_wins_its_seat_at_the_next_assembly(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = await start(sim)
        owner = await add_spare(sim, rank=1)
        nodes[2].node.crash()
        await trio.sleep(2)
        assert (owner.ranks, nodes[1].ranks) == ([1], [1, 2])


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_new_leader_learns_the_seating_from_the_others(autojump_clock, seed):
    async with open_simulation(3, seed=seed) as sim:
        nodes = await start(sim, serve, cleaning_up_for(20), serve)
        spare = await add_spare(sim)
        nodes[0].node.crash()
        await trio.sleep(1)
        leader = Auto(sim, "node0")
        await trio.sleep(25)
        assert [leader.ranks, nodes[1].ranks, nodes[2].ranks] == [[0], [1, 1], [2, 2]]
        assert spare.ranks == []


async def test_a_late_leader_frees_a_seat_before_the_survivors_give_up(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = await start(sim)
        spare = await add_spare(sim)
        nodes[0].node.crash()
        nodes[2].node.crash()
        await trio.sleep(280)
        Auto(sim, "node0")
        await trio.sleep(25)
        assert (nodes[1].ranks, spare.ranks) == ([1, 1], [2])


async def test_a_spare_waits_for_the_next_leader_as_long_as_the_ranks_do(autojump_clock):
    async with open_simulation(2) as sim:
        times = {"timeout": 30, "restart_timeout": 600}
        leader, worker = await start(sim, **times)
        spare = await add_spare(sim, **times)
        leader.node.crash()
        for node in worker, spare:
            await node.raises(LeaderUnreachable)
        assert spare.left_at == pytest.approx(worker.left_at, abs=1)


async def test_a_stop_that_crosses_a_crash_gives_spares_the_failure_too(autojump_clock):
    async with open_simulation(4) as sim:
        nodes = await start(sim, serve, cleaning_up_for(5), preempted_after(1000), serve)
        spare = await add_spare(sim)
        await trio.sleep(2)
        nodes[3].node.crash()
        await trio.sleep(1)
        nodes[1].stop.set()
        await trio.sleep(6)  # Nobody waits for rank 2, which gave notice.
        assert [node.error.rank for node in (*nodes[:3], spare)] == [3] * 4


async def test_no_worker_or_spare_binds_even_if_the_name_moves_to_its_host(autojump_clock):
    async with open_simulation(2) as sim:
        sim.dns("head", "node0")
        nodes = await start(sim, addr="head", timeout=20)
        spare = await add_spare(sim, addr="head", timeout=20)
        nodes[0].node.crash()
        for host in "node1", "a-spare":
            sim.dns("head", host)
            await trio.sleep(5)
        await trio.sleep(15)
        for node in nodes[1], spare:
            assert isinstance(node.error, LeaderUnreachable)
            assert not any(isinstance(event, Listening) for event in node.events)


@pytest.mark.parametrize("how", ["finish", "shutdown"])
async def test_a_spare_is_not_needed_after_a_good_ending(autojump_clock, how):
    async def work(replica):
        await trio.sleep(1000)
        if how == "shutdown":
            replica.shutdown("scaled down")

    async with open_simulation(2) as sim:
        nodes = await start(sim, work)
        spare = await add_spare(sim)
        await trio.sleep(1000)
        assert isinstance(spare.error, NotNeeded)
        assert ("scaled down" if how == "shutdown" else "finished") in str(spare.error)
        assert [node.error for node in nodes] == [None, None]


@pytest.mark.parametrize("seed", SEEDS)
async def test_spares_raise_the_last_failure_as_soon_as_the_leader_gives_up(autojump_clock, seed):
    async with open_simulation(2, seed=seed) as sim:
        nodes = await start(sim, cleaning_up_for(3), failing(after=10), max_restarts=1)
        spares = [await add_spare(sim, host, max_restarts=1) for host in "xy"]
        await trio.sleep(40)
        for spare in spares:
            assert isinstance(spare.error, RankLost) and str(spare.error) == str(nodes[0].error)
            assert "attempt 1" in str(spare.error)
            assert spare.left_at == pytest.approx(nodes[0].left_at, abs=0.5)


async def test_a_leader_that_gives_up_tells_only_its_spares_and_quietly(autojump_clock, caplog):
    async with open_simulation(2) as sim:
        nodes = await start(sim, cleaning_up_for(3), max_restarts=0)
        spares = [await add_spare(sim, host, max_restarts=0) for host in "xy"]
        spares[1].node.freeze(4)  # So that the newcomer is there before it.
        nodes[1].node.crash()
        newcomer = Auto(sim, "y2", max_restarts=0, timeout=30)
        await trio.sleep(2.9)
        caplog.clear()
        await trio.sleep(3)
        assert [type(spare.error) for spare in spares] == [RankLost, RankLost]
        assert not [record for record in caplog.records if record.rank == 0]
        # It may belong to the next run of the job, and it must not take this one for a success.
        await newcomer.raises(LeaderUnreachable)


async def test_a_spare_that_missed_the_verdict_does_not_take_the_job_for_a_success(autojump_clock):
    async with open_simulation(2) as sim:
        nodes = await start(sim, cleaning_up_for(20), max_restarts=0)
        spare = await add_spare(sim, max_restarts=0)
        sim.partition(["a-spare"], ["node0"])
        nodes[1].node.crash()
        await trio.sleep(12)  # Both ends give the connection up.
        sim.heal()
        assert "will not re-form" in str(await spare.raises(JoinRefused))


async def test_a_dead_spare_does_not_keep_a_leader_that_gives_up(autojump_clock):
    async with open_simulation(2) as sim:
        nodes = await start(sim, max_restarts=0)
        spare = await add_spare(sim, max_restarts=0)
        spare.node.power_off()
        nodes[1].node.crash()
        await trio.sleep(3.5)
        assert isinstance(nodes[0].error, RankLost)


async def test_too_few_spares_share_the_timeout_of_the_assembly(autojump_clock):
    async with open_simulation(4) as sim:
        nodes = await start(sim, timeout=30)
        spare = await add_spare(sim)
        nodes[1].node.crash()
        nodes[2].node.crash()
        await trio.sleep(32)
        for node in nodes[0], nodes[3], spare:
            assert isinstance(node.error, AssemblyTimeout)
            assert "only 2 of 3 workers" in str(node.error)


async def test_a_stalled_leader_does_not_wait_for_a_spare_that_it_has_no_use_for(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = await start(sim, serve, failing(1, after=5), cleaning_up_for(5))
        spare = await add_spare(sim)
        await trio.sleep_until(6)  # The leader holds the spare again, and waits for rank 2.
        nodes[0].node.freeze(8)
        await trio.sleep(7)
        spare.node.freeze()
        await trio.sleep(2)
        assert nodes[0].ranks == [0, 0]


async def test_losing_a_spare_ends_nothing(autojump_clock):
    async with open_simulation(2) as sim:
        nodes = await start(sim)
        spares = [await add_spare(sim, host) for host in "xyz"]
        status = await query_status("node0")
        assert [(s.host, s.state) for s in status.spares] == [(host, "spare") for host in "xyz"]
        spares[0].node.crash()
        spares[1].node.power_off()
        spares[2].stop.set()
        await trio.sleep(20)
        assert (await query_status("node0")).spares == ()
        assert [node.replica.ending for node in nodes] == [None, None]


# Giving notice


def preempted_after(seconds):
    async def body(replica):
        await trio.sleep(2)
        replica.give_notice()
        await trio.sleep(seconds)
        replica.fail("preempted")

    return body


async def test_notice_frees_every_such_seat_and_costs_no_restart(autojump_clock):
    async with open_simulation(4) as sim:
        # Rank 3 fails first, as a victim of those that are leaving may.
        bodies = serve, preempted_after(9), preempted_after(9), failing(1, after=6)
        nodes = await start(sim, *bodies, max_restarts=0)
        spares = [await add_spare(sim, host, max_restarts=0) for host in "xy"]
        await trio.sleep(5)
        assert [spare.ranks for spare in spares] == [[1], [2]]
        assert nodes[3].ranks == [3, 3]
        for node in nodes[1:3]:
            assert (node.error.rank, node.error.leaving, node.restarts) == (3, (1, 2), [])


async def test_a_free_restart_leaves_the_budget_as_it_was_on_every_rank(autojump_clock):
    async with open_simulation(2) as sim:
        leader, _ = await start(sim, serve, preempted_after(1), max_restarts=2)
        spare = await add_spare(sim, "x", failing(after=1), max_restarts=2)
        await trio.sleep(20)
        assert [event.restart for event in leader.restarts] == [0, 1, 2]
        assert spare.attempts == [1, 2, 3]
        assert leader.left_at == pytest.approx(spare.left_at, abs=0.1)


async def test_a_leader_that_gave_notice_is_replaced(autojump_clock):
    async with open_simulation(2) as sim:
        old, worker = await start(sim, preempted_after(1), serve, max_restarts=0)
        spare = await add_spare(sim, max_restarts=0)
        await trio.sleep(30)
        assert old.error.leaving == (0,)
        new = Auto(sim, "node0", max_restarts=0)
        await trio.sleep(2)
        assert (new.ranks, worker.ranks, spare.ranks, spare.error) == ([0], [1, 1], [], None)


# Coming back after giving notice


class Yielding(Auto):
    """A node that can give up its seat, and then calls `run_replica` again to be a spare."""

    def __init__(self, sim, host, *, again=None, away=0, **settings):
        self._again, self._away = again or {}, away
        super().__init__(sim, host, **settings)

    def give_up_seat(self):
        self.replica.give_notice()
        self.replica.fail("this host keeps failing")

    async def _run(self, body, settings):
        await super()._run(body, settings)
        assert isinstance(self.error, RankLost)
        self.error = None
        await trio.sleep(self._away)
        again = {"rank": "auto", "previous": self.replica, **self._again}
        await super()._run(body, settings | again)


async def start_yielding(sim, *, rank="auto", again=None, away=0, **settings):
    """Fill a replica of three, in which node1 is `Yielding`."""
    nodes = [
        Auto(sim, "node0", **settings),
        Yielding(sim, "node1", rank=rank, again=again, away=away, **settings),
        Auto(sim, "node2", **settings),
    ]
    await trio.sleep(1)
    assert [node.ranks for node in nodes] == [[0], [1], [2]]
    return nodes


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", ["auto", 1])
@pytest.mark.parametrize("again", [{}, {"preferred_rank": 1}], ids=["no wish", "a wish"])
async def test_a_slow_spare_beats_the_rank_that_gave_notice(autojump_clock, seed, rank, again):
    async with open_simulation(3, seed=seed) as sim:
        leader, yielding, other = await start_yielding(sim, rank=rank, again=again)
        spare = await add_spare(sim, "z")
        spare.node.freeze(5)
        yielding.give_up_seat()
        await trio.sleep(7)
        assert [node.ranks for node in (leader, yielding, other)] == [[0, 0], [1], [2, 2]]
        assert spare.ranks == [1] and isinstance(yielding.events[-1], StandingBy)
        for node in leader, other, spare:
            assert (node.replica.attempt, node.replica.restarts) == (1, 0)


@pytest.mark.parametrize("lost", ["node0", "node2"])
async def test_it_stays_last_in_later_assemblies_and_under_a_new_leader(autojump_clock, lost):
    async with open_simulation(3) as sim:
        leader, yielding, other = await start_yielding(sim)
        spares = [await add_spare(sim, host) for host in "yz"]
        yielding.give_up_seat()
        await trio.sleep(1000)  # Long past the deadline with which it came back.
        first, second = spares if spares[0].ranks else reversed(spares)
        if lost == "node0":
            leader.node.crash()
            Auto(sim, "node0")
            await trio.sleep(5)
        second.node.freeze(5)
        other.node.crash()
        await trio.sleep(7)
        assert (set(first.ranks), second.ranks, yielding.ranks) == ({1}, [2], [1])

        second.node.crash()
        await trio.sleep(59)
        assert yielding.ranks == [1]
        await trio.sleep(3)
        assert yielding.ranks == [1, 2]


async def test_alone_it_is_seated_after_seat_timeout_and_is_ordinary_again(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = await start_yielding(sim, seat_timeout=20)
        nodes[2].replica.fail("to spend a restart")
        await trio.sleep(2)
        nodes[1].give_up_seat()
        await trio.sleep(20)
        assert nodes[1].ranks == [1, 1]
        await trio.sleep(1)
        assert [(node.replica.attempt, node.replica.restarts) for node in nodes] == [(2, 1)] * 3

        spare = await add_spare(sim)
        nodes[1].replica.fail("without notice")
        await trio.sleep(2)
        assert (nodes[1].ranks, spare.ranks) == ([1, 1, 1, 1], [])


@pytest.mark.parametrize("impatient", range(3), ids=["the leader", "itself", "a survivor"])
async def test_it_is_seated_before_anybody_gives_up(autojump_clock, impatient):
    async with open_simulation(3) as sim:
        times = [{"timeout": 30 if n == impatient else 900, "seat_timeout": 600} for n in range(3)]
        nodes = [
            Auto(sim, "node0", **times[0]),
            Yielding(sim, "node1", away=10, **times[1]),
            Auto(sim, "node2", **times[2]),
        ]
        await trio.sleep(1)
        nodes[1].give_up_seat()
        await trio.sleep(20)
        assert nodes[1].ranks == [1]
        await trio.sleep(20)
        assert [node.ranks for node in nodes] == [[0, 0], [1, 1], [2, 2]]


async def test_the_latest_to_give_notice_goes_behind_an_earlier_one(autojump_clock):
    async with open_simulation(3) as sim:
        _, earlier, _ = await start_yielding(sim)
        later = Yielding(sim, "a-spare")
        await trio.sleep(1)
        earlier.give_up_seat()
        await trio.sleep(2)
        later.give_up_seat()
        await trio.sleep(62)
        assert (earlier.ranks, later.ranks) == ([1, 1], [1])


async def test_coming_back_frees_a_seat_whose_notice_missed_the_verdict(autojump_clock):
    async with open_simulation(3) as sim:
        leader, yielding, _ = await start_yielding(sim)
        spare = await add_spare(sim, "z")
        yielding.replica.fail("this host keeps failing")
        yielding.replica.give_notice()
        await trio.sleep(2)
        assert leader.restarts[0].error.leaving == ()
        assert (spare.ranks, yielding.ranks) == ([1], [1])


async def test_with_a_fixed_rank_it_gets_its_seat_back_at_once(autojump_clock):
    async with open_simulation(3) as sim:
        _, yielding, _ = await start_yielding(sim, again={"rank": 1})
        yielding.give_up_seat()
        await trio.sleep(2)
        assert yielding.ranks == [1, 1]


async def test_a_leader_that_gave_notice_does_not_lead_again(autojump_clock):
    async with open_simulation(2) as sim:
        old = Yielding(sim, "node0", again={"preferred_rank": 0})
        worker = Auto(sim, "node1")
        await trio.sleep(1)
        old.give_up_seat()
        await trio.sleep(302)
        assert [type(node.error) for node in (old, worker)] == [LeaderUnreachable] * 2


async def test_the_last_spare_is_not_needed_when_the_job_finishes(autojump_clock):
    async with open_simulation(3) as sim:
        leader, yielding, _ = await start_yielding(sim)
        await add_spare(sim, "z")
        yielding.give_up_seat()
        await trio.sleep(1000)
        leader.stop.set()
        await trio.sleep(1)
        assert isinstance(yielding.error, NotNeeded) and leader.error is None


async def test_a_timeout_says_why_a_process_that_came_had_no_seat(autojump_clock):
    async with open_simulation(3) as sim:
        leader, yielding, other = await start_yielding(sim, timeout=100)
        yielding.give_up_seat()
        other.node.crash()
        await trio.sleep(1)
        early = await Auto(sim, "x", preferred_rank=2, timeout=5).raises(AssemblyTimeout)
        assert early.missing == (1,) and "last in line" in str(early)
        yielding.stop.set()
        late = await leader.raises(AssemblyTimeout)
        assert "last in line" not in str(late)
