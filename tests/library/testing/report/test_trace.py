import contextlib
import json
import os
import re
import subprocess
import sys

import pytest
import trio

from trio_replica import RankLost, open_replica
from trio_replica.testing import open_simulation, run


async def reform():
    while True:
        with contextlib.suppress(RankLost):
            async with open_replica(secret="hush") as replica:
                await replica.all_gather(replica.rank)
                await trio.sleep_forever()


async def story(seed=None):
    async with open_simulation(4, seed=seed) as sim:
        nodes = [sim.start(rank, reform) for rank in range(4)]
        await trio.sleep(30)
        nodes[2].crash()
        sim.start(2, reform)
        await sim.assembled()
        sim.partition([0], {"node1", "node3"})
        await trio.sleep(15)
        sim.heal()
        await sim.assembled()
    return sim


@pytest.mark.slow
def test_one_seed_gives_one_trace_in_any_process():
    program = f"from {__name__} import *; print(run(story, seed=7).trace)"
    expected = f"{run(story, seed=7).trace}\n"
    for hash_seed in "1", "2":
        env = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        assert (
            subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == expected
        )
    assert f"{run(story, seed=8).trace}\n" != expected


def test_the_seed_argument_is_enough():
    sim = trio.run(story, 7, clock=trio.testing.MockClock(autojump_threshold=0))
    assert sim.seed == 7
    assert sim.trace == run(story, seed=7).trace


def test_scheduling_follows_the_seed_and_is_then_restored(monkeypatch):
    """This guards the use of trio's private scheduler settings."""

    async def race():
        order = []

        async def racer(number):
            order.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(racer, number)
        return order

    scheduler = trio._core._run
    monkeypatch.setattr(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", False)
    state = scheduler._r.getstate()
    order = run(race, seed=1)
    assert order == run(race, seed=1) != run(race, seed=2)
    assert order not in (sorted(order), sorted(order, reverse=True))
    assert scheduler._r.getstate() == state
    assert scheduler._ALLOW_DETERMINISTIC_SCHEDULING is False


def test_the_trace_tells_the_story_in_order():
    trace = run(story, seed=3).trace
    assert [entry.time for entry in trace] == sorted(entry.time for entry in trace)
    [crash] = [entry for entry in trace if entry.kind == "crash"]
    assert (crash.time, crash.host) == (30, "node2")
    assert sum(entry.text.startswith("Assembled(") for entry in trace) == 12
    assert all(json.loads(entry.text) for entry in trace if entry.kind == "send")


def test_the_diagram_shows_the_same_and_counts_heartbeats():
    sim = run(story, seed=3)
    lines = [line.strip() for line in sim.diagram().splitlines()]
    assert lines[:2] == ["sequenceDiagram", "participant h0 as node0"]
    assert "Note over h2: 30.000 s crash" in lines
    assert any(line.startswith("h1->>h0: ") for line in lines)
    counts = [int(found[1]) for line in lines if (found := re.search(r"(\d+) repeats$", line))]
    assert counts
    assert len(lines) - 5 - len(counts) + sum(counts) == len(sim.trace)


@pytest.mark.parametrize(
    "data",
    [
        b"\x1b[2J\r\nNote over h0: forged; %%{init}%% <script> ``` #35; $$x$$\n",
        "\u2028\u202e\x85".encode(),
        bytes(range(256)) * 100,
        b"\x16\x03\x01\xff",
    ],
    ids=["markup", "unicode", "binary", "tls"],
)
async def test_a_peers_text_stays_text(autojump_clock, data):
    async with open_simulation(2) as sim:
        sim.start(0, reform)
        async with await sim.connect() as stream:
            await stream.send_all(data)
    assert any(entry.kind == "send" and entry.host == "stranger" for entry in sim.trace)
    assert all(str(entry).isprintable() for entry in sim.trace)
    for line in sim.diagram().splitlines():
        if line.startswith("    h2->>"):
            assert not re.search(r"[<>;#%`$&]", re.sub(r"#\d+;", "", line.partition(": ")[2]))
    assert "\n    Note over h0: forged" not in sim.diagram()


async def test_a_note_belongs_to_whoever_makes_it(autojump_clock):
    async def node():
        sim.note("two\nlines")
        try:
            await trio.sleep_forever()
        finally:
            sim.note("a killed process says nothing")

    async with open_simulation(2) as sim:
        sim.start(1, node)
        await trio.sleep(1)
        sim.note("the test's")
        with pytest.raises(TypeError, match="text"):
            sim.note(b"bytes")
    notes = [(entry.time, entry.host, entry.text) for entry in sim.trace if entry.kind == "note"]
    assert notes == [(0, "node1", r"two\nlines"), (1, None, "the test's")]
