"""`rank="auto"` within one block: who leads, who gets which rank, and what a spare does."""

import gc
import random
import time
import weakref

import pytest
import trio

from tests.library.helpers.loopback import PATIENCE, join, leaving_nothing_behind
from tests.library.helpers.story import Rank, Wire, at, finish, idle, seeded, simulate
from trio_replica import (
    Arrived,
    AssemblyTimeout,
    BindError,
    Departed,
    JoinRefused,
    LeaderUnreachable,
    Listening,
    NotNeeded,
    RankLost,
    Rendezvous,
    StandingBy,
    open_replica,
    query_status,
)
from trio_replica._core import effects
from trio_replica._util.hosts import is_this_host
from trio_replica._wire.limits import MAX_SPARES
from trio_replica.testing import open_simulation

pytestmark = seeded


def auto(sim, host, body=idle, **settings):
    return Rank(sim, 0, body, host=host, **{"rank": "auto", **settings})


def ranks_of(nodes):
    return [node.replica and node.replica.rank for node in nodes]


async def test_the_host_of_the_address_leads_and_the_rest_are_in_natural_order(autojump_clock):
    async with simulate(5) as sim:
        nodes = []
        for host in "gpu10", "gpu9", "node0", "gpu1b", "gpu1a":
            nodes.append(auto(sim, host))
            await trio.sleep(1)
        assert ranks_of(nodes) == [4, 3, 0, 2, 1]
        assert nodes[0].replica.rendezvous == Rendezvous("node0:29600", 4, 5)
        assert [node.replica.is_leader for node in nodes] == [False, False, True, False, False]


async def test_an_automatic_rank_works_like_any_other(autojump_clock):
    async def body(replica):
        await replica.channel("c").send(replica.rank)
        await replica.barrier()
        heard = []
        with trio.move_on_after(1):
            async for message in replica.channel("c"):
                heard.append(message.value)
        hosts = [member.host for member in await replica.members()]
        gathered = await replica.all_gather(replica.rank)
        await replica.finish()
        return sorted(heard), hosts, gathered

    async with simulate(3) as sim:
        nodes = [auto(sim, host, body, secret="s") for host in ("node0", "b", "a")]
        assert await nodes[1].returns() == ([0, 1], ["node0", "a", "b"], [0, 1, 2])


async def test_fixed_ranks_come_first_and_then_preferred_ones(autojump_clock):
    async with simulate(6) as sim:
        wishes = {"a": 1, "b": 5, "c": 5, "d": 99}
        nodes = [auto(sim, host, preferred_rank=rank) for host, rank in wishes.items()]
        nodes.append(auto(sim, "node0", preferred_rank=3))
        await trio.sleep(1)
        nodes.append(Rank(sim, 1))
        await trio.sleep(1)
        assert ranks_of(nodes) == [2, 5, 3, 4, 0, 1]


async def test_a_process_leads_once_the_name_comes_to_mean_its_host(autojump_clock):
    async with simulate(2) as sim:
        sim.dns("head", None)
        nodes = [auto(sim, host, addr="head") for host in "ab"]
        await trio.sleep(5)
        sim.dns("head", "node1")  # A record that is out of date.
        await trio.sleep(5)
        sim.dns("head", "b")
        await trio.sleep(1)
        assert ranks_of(nodes) == [1, 0]


async def test_with_nobody_on_the_leaders_host_the_error_says_who_may_lead(autojump_clock):
    async with simulate(2) as sim:
        error = await auto(sim, "a", timeout=5).raises(LeaderUnreachable)
        assert "resolves to its own host" in str(error) and "give one node rank 0" in str(error)


async def test_a_port_that_cannot_be_bound_for_another_reason_is_an_error(autojump_clock):
    async with simulate(2) as sim:
        await auto(sim, "node0", bind="192.0.2.99").raises(BindError)


async def test_a_timeout_counts_who_came_and_names_their_hosts(autojump_clock):
    async with simulate(5) as sim:
        timeouts = {"node0": 30, "a": 10, "b": 20, "c": 40}
        nodes = [auto(sim, host, timeout=seconds) for host, seconds in timeouts.items()]
        await trio.sleep(5)
        status = await query_status("node0")
        assert (status.missing, {spare.state for spare in status.spares}) == ((4,), {"waiting"})
        for node in nodes:
            error = await node.raises(AssemblyTimeout)
            assert error.missing == (4,) and "only 3 of 4 workers" in str(error)
            assert set(str(error).rpartition("were on ")[2].split(", ")) == set("abc")


async def test_a_refusal_names_the_host_of_a_process_without_a_rank(autojump_clock):
    async with simulate(2) as sim:
        auto(sim, "node0", config={"dtype": "bf16"})
        error = await auto(sim, "gpu7", config={"dtype": "fp16"}).raises(JoinRefused)
        assert '"fp16" on gpu7' in str(error)


async def test_a_process_that_dials_again_is_not_counted_twice(autojump_clock):
    async with simulate(3) as sim:
        leader = auto(sim, "node0")
        await trio.sleep(1)
        for _ in range(2):
            await (await Wire.join(sim, 65535, ticket="same")).expect("standby")
        await trio.sleep(1)
        assert leader.replica is None
        assert [event.detail for event in leader.saw(Departed)] == ["it dialled again"]


# Spares


async def test_a_spare_outlasts_its_timeout_and_then_is_not_needed(autojump_clock):
    async with simulate(2) as sim:
        nodes = [auto(sim, host, at(1000, finish)) for host in ("node0", "a")]
        await trio.sleep(1)
        spare = auto(sim, "b", timeout=5)
        await spare.raises(NotNeeded)
        assert spare.left_at > 1000 and spare.replica is None
        assert [type(event) for event in spare.events] == [Arrived, StandingBy]
        assert [event.host for event in nodes[0].saw(StandingBy)] == ["b"]


async def test_a_spare_raises_the_failure_if_no_assembly_follows(autojump_clock):
    async with simulate(2) as sim:
        _, worker = [auto(sim, host) for host in ("node0", "a")]
        await trio.sleep(1)
        spare = auto(sim, "b", timeout=20)
        await trio.sleep_until(100)
        worker.node.crash()
        await spare.loses(1, "disconnected")
        assert spare.left_at == pytest.approx(120, abs=0.1)


async def test_a_spare_that_comes_during_an_allowed_silence_is_told_of_it(autojump_clock):
    async def block_later(replica):
        async with replica.allow_silence(200):
            await trio.sleep(5)
            time.sleep(150)  # noqa: ASYNC251
        await replica.finish()

    async with simulate(2) as sim:
        auto(sim, "node0", block_later), auto(sim, "a", finish)
        await trio.sleep(1)
        await auto(sim, "b", timeout=20).raises(NotNeeded)


async def test_a_frozen_spare_delays_neither_a_silence_nor_a_collective(autojump_clock):
    async def body(replica):
        await trio.sleep_until(3)
        async with replica.allow_silence(5):
            await replica.barrier()
        return trio.current_time()

    async with simulate(2) as sim:
        leader, _ = [auto(sim, host, body) for host in ("node0", "a")]
        await trio.sleep(1)
        spare = auto(sim, "b")
        await trio.sleep(1)
        spare.node.freeze()
        assert await leader.returns() < 3.2


@pytest.mark.parametrize(
    "words", [[("seated", {})], [("standby", {}), ("seat", {"rank": 2})]], ids=["seated", "seat"]
)
async def test_a_leader_that_gives_no_valid_rank_is_left_for_the_next(autojump_clock, words):
    async def bad_leader():
        [listener, *_] = await trio.open_tcp_listeners(29600, host="0.0.0.0")
        wire = Wire(await listener.accept())
        await wire.expect("join")
        for word, fields in words:
            await wire.send(word, version=1, host="bad", pid=1, silence_timeout=10, **fields)
        await trio.sleep(1)

    async with simulate(2) as sim:
        bad, worker = sim.start(0, bad_leader), auto(sim, "a")
        await bad.wait()
        auto(sim, "node0")
        await trio.sleep(15)
        assert worker.replica.rank == 1


async def test_the_next_job_on_the_port_is_not_told_that_it_is_not_needed(autojump_clock):
    async def two_jobs(linger):
        ids = []
        for _ in range(2):
            async with open_replica(rank="auto") as replica:
                await replica.finish()
                await trio.sleep(linger)
            ids.append(replica.id)
        return ids

    async with simulate(2) as sim:
        leader, worker = sim.start(0, two_jobs, 5), sim.start(1, two_jobs, 0)
        assert await leader.wait() == await worker.wait()


@pytest.mark.slow
async def test_there_is_room_for_only_so_many_spares(autojump_clock):
    async with simulate(2) as sim:
        auto(sim, "node0"), auto(sim, "a")
        await trio.sleep(1)
        wires = [await Wire.join(sim, 65535, ticket=f"t{n}") for n in range(MAX_SPARES + 1)]
        assert "spares" in (await wires[-1].expect("retry"))["detail"]
        assert len((await query_status("node0")).spares) == MAX_SPARES


# Several processes on the leader's host


async def together(*async_fns):
    async with trio.open_nursery() as nursery:
        for async_fn in async_fns:
            nursery.start_soon(async_fn)


async def test_on_one_host_the_first_to_bind_leads(port):
    ranks = []

    async def process():
        async with join(port, "auto", 4) as replica:
            ranks.append(replica.rank)
            await replica.finish()

    with leaving_nothing_behind(port):
        await together(*[process] * 4)
    assert sorted(ranks) == [0, 1, 2, 3]


@pytest.mark.parametrize("claim", ["preferred_rank", "previous"])
async def test_a_leader_gives_way_to_a_process_with_a_better_claim(port, claim):
    async with open_replica("") as earlier:
        pass
    listening, ranks = trio.Event(), {}

    async def process(name, **settings):
        async with join(port, "auto", 3, **settings) as replica:
            ranks[name] = replica.rank
            await replica.finish()

    def on_event(event):
        if isinstance(event, Listening):
            listening.set()

    with leaving_nothing_behind(port), trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: process("first", preferred_rank=2, on_event=on_event))
            await listening.wait()
            better = {"preferred_rank": 0} if claim == "preferred_rank" else {"previous": earlier}
            nursery.start_soon(lambda: process("better", **better))
            while "better" not in ranks and not await leader_changed(port):  # noqa: ASYNC110
                await trio.sleep(0.01)
            nursery.start_soon(lambda: process("third", preferred_rank=1))
    assert ranks == {"better": 0, "third": 1, "first": 2}


@pytest.mark.parametrize("arrives_at", [0.1, 1.1])
async def test_giving_way_takes_no_more_than_a_few_round_trips(autojump_clock, arrives_at):
    async with simulate(2) as sim:
        first = Rank(sim, "auto", finish, host="node0")
        await trio.sleep(arrives_at)
        better = Rank(sim, "auto", finish, host="node0", preferred_rank=0)
        await first.returns()
    assert ranks_of([better, first]) == [0, 1]
    assert first.entered_at < arrives_at + 0.5


async def leader_changed(port):
    """Whether the first process now waits at another, as a worker."""
    try:
        return bool((await query_status(f"127.0.0.1:{port}")).spares)
    except LeaderUnreachable:
        return False


@pytest.mark.parametrize(
    ("host", "ours"),
    [("localhost", True), ("127.0.1.1", True), ("0.0.0.0", True), ("192.0.2.77", False)],
)
async def test_which_addresses_are_this_hosts(host, ours):
    assert await is_this_host(host) is ours


# Arguments


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"rank": 1, "preferred_rank": 1}, ValueError, 'goes with rank="auto"'),
        ({"preferred_rank": -1}, ValueError, "preferred_rank must be a whole number"),
        ({"previous": 2}, TypeError, "previous must be the Replica of an earlier block"),
        ({"seat_timeout": -1}, ValueError, "seat_timeout must be 0 or more"),
        ({"seat_timeout": "1m"}, TypeError, "seat_timeout must be a number"),
        ({"rank": "any"}, ValueError, 'or it may be "auto"'),
        ({"addr": "node0:0"}, ValueError, "port 0"),
        ({"tls": (None, None)}, TypeError, r"\(server, client\)"),
    ],
)
async def test_bad_arguments_name_their_cause(settings, kind, cause):
    with pytest.raises(kind, match=cause):
        async with open_replica(**{"addr": "127.0.0.1", "rank": "auto", "nnodes": 2, **settings}):
            pass


def test_the_variable_may_say_auto():
    environ = {"TRIO_REPLICA_RANK": " Auto\n", "TRIO_REPLICA_NNODES": "4"}
    assert Rendezvous.from_env(environ, addr="node0").rank == "auto"
    assert Rendezvous.from_env(environ, nnodes=1).rank == 0


async def test_a_block_does_not_keep_the_one_before_it_alive():
    async with open_replica("") as replica:
        replica.shutdown()
    first = weakref.ref(replica)
    async with open_replica("", previous=replica) as replica:
        gc.collect()
        assert first() is None


async def test_a_loss_names_the_ranks_that_gave_notice_and_notice_alone_ends_nothing(
    autojump_clock,
):
    async def give_notice(replica):
        replica.give_notice()
        await trio.sleep_forever()

    async with simulate(3) as sim:
        nodes = [Rank(sim, rank, give_notice if rank == 1 else idle) for rank in range(3)]
        await trio.sleep(100)
        assert nodes[0].replica.ending is None
        nodes[2].node.crash()
        for node in nodes[:2]:
            assert (await node.raises(RankLost)).leaving == (1,)


@pytest.mark.replica_seeds(40)
async def test_a_leader_gives_way_while_others_on_its_host_are_dialling(autojump_clock):
    """With no latency, a connection waits to be accepted just as the listener is closed."""

    async def launch(wish):
        for _ in range(turns.randrange(12)):  # Real processes start a few turns of the loop apart.
            await trio.lowlevel.checkpoint()
        async with open_replica(preferred_rank=wish) as replica:
            await replica.finish()
        return replica.rank

    async with open_simulation(8, latency=0) as sim:
        turns = random.Random(sim.seed)
        nodes = [sim.start("auto", launch, wish, host="node0") for wish in range(8)]
        assert sorted([await node.wait() for node in nodes]) == list(range(8))


def test_a_send_that_was_never_performed_does_not_keep_its_connection_alive():
    class Peer:
        """A real one leads back to the list of effects too, by way of its block's nursery."""

    peer = Peer()
    peer.effects = [effects.Send(peer, b"beat")]
    peer = weakref.ref(peer)
    gc.collect()
    assert peer() is None
