"""The wire as another language would speak it, and what it costs."""

import json

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import (
    HOP,
    Rank,
    Wire,
    at,
    finish,
    idle,
    raising,
    seeded,
    simulate,
    start,
)
from trio_replica import AssemblyTimeout, JoinRefused, LeaderUnreachable
from trio_replica._net.seam import simulated_network

pytestmark = seeded


async def test_a_worker_in_any_language_may_add_unknown_fields(autojump_clock):
    async def body(replica):
        gathered = await replica.all_gather("python")
        await replica.finish()
        return gathered

    async with simulate(2) as sim:
        leader = Rank(sim, 0, body)
        worker = await Wire.join(sim, 1, novelty={"a": [1]})
        assert (await worker.expect("seated"))["version"] == 1
        assert (await worker.expect("assembled"))["id"] == leader.replica.id
        await worker.send("call", op="all_gather", value="other", novelty=1)
        assert (await worker.expect("result"))["value"] == ["python", "other"]
        await worker.send("call", op="finish")
        assert (await worker.expect("end"))["kind"] == "finished"
        assert await leader.returns() == ["python", "other"]


async def scripted_leader(*messages):
    listener = simulated_network.get().listen("", 29600, 8)
    while True:
        await listener.wait_acceptable()
        connection = listener.accept_nowait()
        connection.send_nowait(b"".join(json.dumps(m).encode() + b"\n" for m in messages))


SEATED = {"type": "seated", "version": 1, "host": "newer", "pid": 7, "silence_timeout": 10}
ASSEMBLED = {"type": "assembled", "id": "abc", "attempt": 0}


async def test_an_unknown_verdict_still_ends_the_replica_with_its_detail(autojump_clock):
    end = {"type": "end", "kind": "overheated", "rank": 2, "host": "h", "pid": 9, "detail": "97 C"}
    async with simulate(3) as sim:
        sim.start(0, scripted_leader, SEATED, ASSEMBLED, end)
        worker = Rank(sim, 1)
        assert "97 C" in (await worker.loses(2, "protocol")).detail
    assert worker.left_at == 4 * HOP


async def test_a_leader_that_breaks_the_protocol_is_lost(autojump_clock):
    async with simulate(2) as sim:
        sim.start(0, scripted_leader, SEATED, ASSEMBLED, {"type": "result"})
        await Rank(sim, 1).loses(0, "protocol")


@pytest.mark.parametrize(
    ("answer", "reason", "words"),
    [
        ({"type": "refused", "version": 1, "reason": "zone", "detail": "far"}, "other", "far"),
        ({"type": "greetings", "version": 2}, "version", "version 2 and the worker version 1"),
    ],
)
async def test_a_newer_leaders_refusal_is_understood(autojump_clock, answer, reason, words):
    async with simulate(2) as sim:
        sim.start(0, scripted_leader, answer)
        error = await Rank(sim, 1).raises(JoinRefused)
    assert error.reason == reason
    assert words in str(error)


async def test_another_service_on_the_port_is_not_taken_for_a_leader(autojump_clock):
    async with simulate(2) as sim:
        sim.start(0, scripted_leader, "HTTP/1.1 400")
        assert "no leader" in str(await Rank(sim, 1, timeout=1).raises(LeaderUnreachable))


async def run_and_finish(sim):
    for rank in start(sim, at(trio.current_time() + 11, finish)):
        await rank.returns()


async def run_and_fail(sim):
    for rank in start(sim, at(trio.current_time() + 11, raising(OSError())), idle):
        await rank.node.wait()


async def wait_for_the_last_rank(sim):
    for rank in [Rank(sim, rank, timeout=12) for rank in range(sim.nnodes - 1)]:
        await rank.raises(AssemblyTimeout)


@pytest.mark.parametrize("story", [run_and_finish, run_and_fail, wait_for_the_last_rank])
async def test_the_bytes_per_worker_do_not_grow_with_the_replica(autojump_clock, story):
    async def bytes_per_worker(nnodes):
        async with simulate(nnodes) as sim:
            await story(sim)
            sends = [entry for entry in sim.trace if entry.kind == "send"]
        workers = {entry.host for entry in sends} - {"node0"}
        return sum(len(entry.text) for entry in sends) / len(workers)

    few = await bytes_per_worker(4)
    await trio.sleep_until(100)  # So that both runs meet the same heartbeats.
    assert await bytes_per_worker(64) < 1.1 * few
