"""The conversations that the specification shows, held by real replicas in the simulation.

Latency is fixed and no two ranks act in the same instant, so that they do not depend on the seed.
"""

import contextlib
import json
import re
from functools import partial

import trio

from tests.docs import tables
from trio_replica import ReplicaError, open_replica, query_status, run_replica, testing


async def idle(replica):
    await trio.sleep_forever()


def rank_that(body=idle, **settings):
    async def rank():
        async with open_replica(**settings) as replica:
            await body(replica)

    return rank


async def start_all(sim, *ranks):
    nodes = []
    for number, rank in enumerate(ranks):
        nodes.append(sim.start(number, rank))
        await trio.sleep(0.1)
    return nodes


async def until_ended(*nodes):
    for node in nodes:
        with contextlib.suppress(ReplicaError, MemoryError):
            await node.wait()


async def whole_life(sim):
    async def body(replica):
        await replica.all_gather(8000 + replica.rank)
        await trio.sleep(3 + replica.rank)
        await replica.finish()

    await until_ended(*await start_all(sim, *[rank_that(body, secret="swordfish")] * 2))


async def first_worker(sim):
    async def leader(replica):
        await trio.sleep(1)
        replica.request_stop("time is up")
        await replica.finish()

    async def worker(replica):
        await replica.stop_requested()
        await replica.finish()

    ranks = [rank_that(body, secret="swordfish") for body in (leader, worker)]
    await until_ended(*await start_all(sim, *ranks))


async def raising(sim):
    async def body(replica):
        await trio.sleep(0.5)
        raise MemoryError

    await until_ended(*await start_all(sim, rank_that(), rank_that(), rank_that(body)))


async def asking(sim):
    async def leader(replica):
        await trio.sleep(0.5)
        await replica.channel("commands").ask("reload")
        replica.shutdown()

    async def worker(replica):
        async for message in replica.channel("commands"):
            await message.reply("ok")

    await until_ended(*await start_all(sim, rank_that(leader), rank_that(worker)))


async def query(sim):
    await start_all(sim, rank_that(), rank_that())
    await sim.start(2, query_status, "node0:29600", host="observer").wait()


async def takeover(sim):
    async def node():
        await run_replica(idle, rank="auto")

    _, worker = await start_all(sim, node, node)
    sim.start(1, node, host="spare")
    await trio.sleep(0.3)
    worker.crash()
    await trio.sleep(0.1)
    await sim.assembled()


def _trace(story, nnodes, seed):
    async def told():
        async with testing.open_simulation(nnodes, latency=0.001) as sim:
            await story(sim)
            await trio.sleep(0.01)
            return sim.trace

    return sorted(testing.run(told, seed=seed), key=lambda entry: (entry.time, entry.host))


def _core_fields(line):
    message = json.loads(line)
    kept = {
        name: value
        for name, value in message.items()
        if tables.layer_of(f"{message['type']}.{name}") == "core"
    }
    return json.dumps(kept, separators=(",", ":"))


def transcript(story, nnodes, *, seed=0, between=("node0", "node1"), since=0, core=False):
    lines = []
    for entry in _trace(story, nnodes, seed):
        theirs = {entry.host, entry.peer} == set(between)
        if theirs and entry.kind in ("send", "close") and entry.time >= since:
            side = "leader" if entry.host == "node0" else re.sub(r"node\d", "worker", entry.host)
            text = _core_fields(entry.text) if core and entry.text else entry.text
            text = re.sub(r'"[0-9a-f]{16,}"', '"…"', text) or "(hangs up)"
            lines.append(f"{entry.time:.3f}  {side:<{max(6, len(between[1]))}}  {text}\n")
    return f"```text\n{''.join(lines)}```"


_TELLING_FIELDS = ("kind", "rank", "reason", "missing", "token")


def _label(entry):
    if entry.kind != "send":
        return "hangs up"
    message = json.loads(entry.text)
    fields = ", ".join(f"{name}: {message[name]}" for name in _TELLING_FIELDS if name in message)
    return f"{message['type']} ({fields})" if fields else message["type"]


def _step(entry):
    if entry.kind in ("send", "close"):
        arrow = "->>" if entry.kind == "send" else "--x"
        return f"{entry.host}{arrow}{entry.peer}: {_label(entry)}"
    what = entry.text.partition(":")[0] if entry.kind == "exit" else entry.kind
    return f"Note over {entry.host}: {what} at {entry.time:.1f} s"


def diagram(story, nnodes, *, seed=0, assembled=False):
    """Terser than `sim.diagram()`, which shows whole messages and would not fit the page."""
    trace = _trace(story, nnodes, seed)
    # The leader stands between its workers, so that no arrow crosses a third party.
    leader, left, right = sorted({entry.host for entry in trace})
    lines = [f"participant {name}" for name in (left, f"{leader} as {leader} (leader)", right)]
    shown = ("send", "close", "crash", "power off", "exit")
    steps = [_step(entry) for entry in trace if entry.kind in shown]
    if assembled:
        start = steps.index(f"{leader}->>{right}: assembled") + 1
        steps = [f"Note over {left},{right}: assembled", *steps[start:]]
    lines += steps
    return "```mermaid\nsequenceDiagram\n" + "".join(f"    {line}\n" for line in lines) + "```"


CONVERSATIONS = {
    "whole-life": partial(transcript, whole_life, 2, core=True),
    "first-worker": partial(transcript, first_worker, 2, core=True),
    "asking": partial(transcript, asking, 2, since=0.5),
    "query": partial(transcript, query, 3, between=("node0", "observer")),
    "takeover": partial(transcript, takeover, 2, between=("node0", "spare")),
    "raising": partial(diagram, raising, 3, assembled=True),
}
