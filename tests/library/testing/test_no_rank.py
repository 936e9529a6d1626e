"""`sim.start("auto", ...)`: where such a node runs, its rank, and how reports tell of it."""

import time

import pytest
import trio

from trio_replica import NotNeeded, RankLost, open_replica, run_replica
from trio_replica.testing import NodeCrashed, SimulationError, open_simulation, run


async def serve(replica):
    await trio.sleep_forever()


def start(sim, *hosts, body=serve):
    return [sim.start("auto", run_replica, body, host=host) for host in hosts]


async def test_nodes_fill_the_idle_machines_and_learn_their_ranks(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = start(sim, None, None, None)
        assert [node.rank for node in nodes] == [None] * 3
        assert str(nodes[1]) == "a node with no rank (node1, pid 1001)"
        await sim.assembled()
        nodes += start(sim, None)
        await trio.sleep(1)
        await sim.assembled()
        assert [(node.host, node.rank) for node in nodes] == [
            ("node0", 0), ("node1", 1), ("node2", 2), ("node3", None),
        ]  # fmt: skip
        assert str(nodes[3]) == "a spare (node3, pid 1003)"

        nodes[1].crash()
        await sim.assembled()
        assert [node.rank for node in nodes] == [0, 1, 2, 1]
        assert start(sim, None)[0].host == "node1"
        seated = [(entry.host, entry.text) for entry in sim.trace if entry.kind == "seated"]
        assert len(seated) == 4 and seated[-1] == ("node3", "as rank 1")


async def test_a_single_node_is_rank_0(autojump_clock):
    async with open_simulation(1) as sim:
        [node] = start(sim, None)
        await sim.assembled()
        assert node.rank == 0


async def test_a_rank_in_a_verb_means_the_machine_that_has_it_now(autojump_clock):
    async with open_simulation(2) as sim:
        _, first, second = start(sim, "node0", "a", "b")
        await sim.assembled()
        holder, spare = sorted([first, second], key=lambda node: node.rank is None)
        sim.partition([1], [0])
        assert sim.trace[-1].text == f"{holder.host} and node0"
        await trio.sleep(20)
        sim.heal()
        await trio.sleep(10)
        assert (holder.rank, spare.rank) == (None, 1)
        sim.slow([1], [0], latency=0.1)
        assert sim.trace[-1].text.startswith(f"{spare.host} and node0")
        assert sim.start(1, run_replica, serve).host == "node1"


async def test_nodes_may_share_a_machine_and_lose_power_together(autojump_clock):
    async with open_simulation(3) as sim:
        nodes = start(sim, "node0", "node0", "node0")
        await sim.assembled()
        assert sorted(node.rank for node in nodes) == [0, 1, 2]
        nodes[1].freeze(1)
        assert str(sim.trace[-1]).endswith("freeze for 1 s (pid 1001)")
        nodes[2].crash()
        assert [node.running for node in nodes] == [True, True, False]
        nodes[0].power_off()
        with pytest.raises(NodeCrashed, match="lost power"):
            await nodes[1].wait()


async def test_a_spare_that_was_not_needed_fails_no_test(autojump_clock):
    async def work(replica):
        await trio.sleep(5)

    async with open_simulation(2) as sim:
        nodes = start(sim, "node0", "a", body=work)
        await sim.assembled()
        nodes += start(sim, "b", "c")
        with pytest.raises(NotNeeded):
            await nodes[2].wait()
        await trio.sleep(1)
        assert not nodes[3].running


async def test_a_wrong_rank_is_told_of_auto(autojump_clock):
    async with open_simulation(2) as sim:
        with pytest.raises(ValueError, match="""from 0 to 1, not 'any'; or it may be "auto"""):
            sim.start("any", serve)


async def test_too_few_nodes_are_counted(autojump_clock):
    with pytest.raises(SimulationError) as caught:
        async with open_simulation(3, max_time=5) as sim:
            start(sim, None, None)
            await sim.assembled()
    assert "a node with no rank (node1, pid 1001): " in str(caught.value)
    assert str(caught.value).endswith("only 2 of 3 nodes were started")


async def once():
    async with open_replica():
        await trio.sleep_forever()


def report_of(story):
    with pytest.raises(RankLost) as caught:
        run(story, seed=0)
    return caught.value.__notes__[0]


def test_the_first_cause_is_no_spare_and_is_found_on_the_ranks_machine(tmp_path):
    async def story():
        async with open_simulation(2) as sim:
            leader, worker = (sim.start("auto", once, host=host) for host in ("node0", "gpu"))
            await sim.assembled()
            spares = [sim.start("auto", once, host=host) for host in ("node1", "x", "y")]
            await trio.sleep(1)
            spares[1].crash()
            spares[0].freeze()
            await trio.sleep(1)
            worker.freeze()
            try:
                await leader.wait()
            finally:
                sim.timeline(tmp_path / "page.html")

    report, page = report_of(story), (tmp_path / "page.html").read_text()
    assert " s: gpu froze\n" in report
    assert "  a spare (y, pid 1004): " in report
    assert "holds x (pid 1003) as a spare" in page
    assert "lost x (pid 1003), which had no seat (disconnected)" in page
    assert page.count('class="span spare"') == 3 and "Arrived" not in page


def test_a_blocking_call_can_be_the_first_cause():
    async def block():
        async with open_replica():
            time.sleep(60)  # noqa: ASYNC251

    async def story():
        async with open_simulation(2) as sim:
            leader = sim.start("auto", once)
            sim.start("auto", block)
            await leader.wait()

    assert " s: node1 blocked for 60 s" in report_of(story)
