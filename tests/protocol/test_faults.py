import logging

import pytest
import trio

from tests.programs.faults.__main__ import main, run_seed
from tests.programs.faults.reach import tally
from tests.programs.faults.world import World
from tests.programs.promises import Violation
from trio_replica._core.leader import Leader
from trio_replica._services.pacing import Pacer
from trio_replica._wire import messages as wire
from trio_replica.testing import Node
from trio_replica.testing._network.connection import Connection
from trio_replica.testing._network.kernel import Process

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, logger="trio_replica")


def test_a_hundred_seeds_keep_every_invariant_and_reach_every_ending():
    histories = [run_seed(seed).history for seed in range(100)]
    reached = {name for history in histories for name in tally(history)}
    endings = ["finished", "shutdown", "disconnected", "silent", "raised", "cancelled", "left"]
    errors = ["AssemblyTimeout", "LeaderUnreachable", "JoinRefused", "CollectiveMismatch"]
    assert reached >= {*(f"ended {kind}" for kind in endings), *errors}
    assert reached >= {"stalls", "slow links", "large values"}
    assert reached >= {"messages", "replies", "cancelled sends", "sends that waited"}
    assert "lists of members" in reached
    assert reached >= {"crashes", "power cuts", "partitions"}
    races = ["a fault during assembly", "a fault during teardown", "causes that cross"]
    assert reached >= {f"seeds with {it}" for it in (*races, "a verdict behind a large value")}
    sizes = {history.nnodes for history in histories}
    assert min(sizes) == 2 and max(sizes) > 8


RARE_RACES = {
    "a displaced spare is frozen during a headcount": 2564,
    "a survivor misses the assembly, and another prefers its rank": 2589,
    "one stuck worker hangs up while the leader waits for another": 4458,
    "a stalled leader reads the join of a survivor that has given up": 4969,
    "the leader has messages for a worker that is cut off, with no latency": 13937,
}


@pytest.mark.parametrize("race", RARE_RACES)
def test_races_beyond_the_first_thousand_seeds(race):
    assert run_seed(RARE_RACES[race]).history.assemblies  # It raises if a promise is broken.


def test_a_seed_replays_exactly():
    assert run_seed(5).sim.trace == run_seed(5).sim.trace


async def _impatient_dial(process, host, port, dial=Process.dial):
    with trio.move_on_after(5):
        return await dial(process, host, port)
    raise TimeoutError


def _ever_more(_):
    return int(1e9 * trio.current_time())


def _oversleep(node, seconds, freeze=Node.freeze):
    freeze(node, 3 * seconds)


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "start", "invariant"),
    [
        (Connection, "unacknowledged", _ever_more, 147, "a slow link changes no verdict"),
        (Connection, "enlarge_send_buffer", lambda *_: None, 351, "a stall changes no verdict"),
        (Node, "freeze", _oversleep, 146, "slowness ends no replica"),
        (Process, "dial", _impatient_dial, 41, "slowness only ever slows an assembly"),
    ],
    ids=["progress is unseen", "the backlog is dropped", "stalls overrun", "dials give up"],
)
def test_the_invariants_about_slowness_can_fail(
    monkeypatch, owner, name, sabotage, start, invariant
):
    def breaks_it(seed):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, sabotage)
            try:
                run_seed(seed)
            except Violation as violation:
                return violation.invariant == invariant
        return False

    # `start` is a seed that is known to show it, which saves trying all those before.
    assert any(map(breaks_it, range(start, 1000)))


def _overtake(pacer, link, message, line, now, send=Pacer.send):
    if isinstance(message, wire.Result):
        link.write(line, now)
    else:
        send(pacer, link, message, line, now)


def test_a_result_that_overtakes_a_message_is_noticed(monkeypatch):
    monkeypatch.setattr(Pacer, "send", _overtake)
    with pytest.raises(Violation, match="what is sent before a collective is there after it"):
        for seed in range(1000):
            if World(seed).chatty:
                run_seed(seed)


def test_the_command_can_go_on_and_count_the_failures(monkeypatch, capsys):
    monkeypatch.setattr(Leader, "tell_everybody", Leader.hear_leader)
    with pytest.raises(SystemExit, match=r"\d+ broke '.+': \[\d+"):
        main(["--seeds", "10", "--keep-going"])
    assert capsys.readouterr().out.count("FAILED seed") > 1


def test_the_command_fails_with_the_seed_of_a_violation(monkeypatch, capsys):
    monkeypatch.setattr(Leader, "tell_everybody", Leader.hear_leader)
    with pytest.raises(SystemExit, match=r"FAILED seed (\d+)\. Replay .* --start \1 "):
        main(["--seeds", "20"])
    assert "The trace ends" in capsys.readouterr().err
