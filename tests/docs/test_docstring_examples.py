"""Each example in a public docstring is run. They are fragments, so each is given its setting."""

import ast
import asyncio
import inspect
import re
import textwrap
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import trio_replica
from tests.docs.test_reference import EVERYTHING
from trio_replica import aio, blocking, open_replica, testing

EXAMPLES = {
    name.removeprefix("trio_replica."): "\n".join(map(textwrap.dedent, found))
    for name, value in EVERYTHING.items()
    if (found := re.findall(r"::\n\n((?:    .*\n?|\n)+)", inspect.getdoc(value)))
}


async def serve(replica):
    await trio.sleep_forever()


async def brief(*_):
    await trio.sleep(1)


async def my_launcher():
    async with open_replica() as replica:
        await serve(replica)


def run(code, **names):
    """Return the names afterwards, and a coroutine if the code awaits outside a function."""
    for module in trio_replica, testing:
        names |= {name: getattr(module, name) for name in module.__all__}
    names |= {"trio": trio, "trio_replica": trio_replica, "pytest": pytest, "Unpack": typing.Unpack}
    names |= {"serve": serve, "my_launcher": my_launcher, "work": trio_replica.Replica.barrier}
    names |= {"my_story": brief, "pick_a_port": lambda: 29500, "batches": [1, 2]}
    for name in "download_the_weights", "load_checkpoint", "load_model", "train":
        names[name] = lambda *_: None
    return names, eval(compile(code, "<docstring>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


async def run_async(code, **names):
    names, coroutine = run(code, **names)
    if coroutine:
        await coroutine
    return names


def on_every_rank(code, node=None):
    async def story():
        async with testing.open_simulation(4) as sim:
            sim.program("vllm", brief)
            start = node or (lambda rank: run_async(code, rank=rank))
            for each in [sim.start(rank, start, rank) for rank in range(4)]:
                await each.wait()

    testing.run(story, seed=0)


def in_a_block(code):
    async def node(rank):
        async with open_replica() as replica, trio.open_nursery() as nursery:
            nursery.start_soon(lambda: run_async(code, replica=replica))
            await trio.sleep(1)
            await replica.finish()

    on_every_rank(code, node)


def beside_a_block(code):
    async def node(rank):
        async with open_replica() as replica:
            await run_async(code)
            await replica.finish()

    on_every_rank(code, node)


def in_a_simulation(code):
    async def story():
        async with testing.open_simulation(34 if "34" in code else 3) as sim:
            node = sim.start(0, my_launcher) if "always" in code else None
            await run_async(code, sim=sim, node=node)
            await trio.sleep(1)

    testing.run(story, seed=0)


def followed_by(call):
    return lambda code: on_every_rank(f"{code}\n{call}")


def as_a_test(code):
    testing.run(run(code)[0]["test_a_crash_is_noticed"], None, seed=0)


def alone(code):
    """The adapters cannot be simulated, so their replicas have one rank."""
    return code.replace('"node0:29400", rank=0, nnodes=2', '""')


def answering_under_asyncio(code):
    async def main():
        async with aio.open_replica("") as replica, asyncio.TaskGroup() as tasks:
            tasks.create_task(run_async(code, replica=replica))
            assert await replica.channel("prompts").ask("hi", to=0) == {0: "HI"}
            await replica.finish()

    asyncio.run(main())


def answering_in_a_thread(code):
    with ThreadPoolExecutor() as pool, blocking.open_replica("") as replica:
        answering = pool.submit(run, code, replica=replica)
        assert replica.channel("prompts").ask("hi", to=0, timeout=60) == {0: "HI"}
        replica.finish()
    answering.result()


SETTINGS = {
    "Channel": in_a_block,
    "Event": followed_by("on_event(Waiting(1, 3, (1, 2)))"),
    "ReplicaOptions": followed_by("await launch('node0', timeout=5)"),
    "Replica.allow_silence": in_a_block,
    "Replica.broadcast": in_a_block,
    "query_status": beside_a_block,
    "aio.Channel": answering_under_asyncio,
    "aio.open_replica": lambda code: asyncio.run(run(alone(code))[0]["main"]()),
    "blocking.Channel": answering_in_a_thread,
    "blocking.open_replica": lambda code: run(alone(code)),
    "testing.open_simulation": as_a_test,
    "testing.run": run,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_runs(name):
    usual = in_a_simulation if name.startswith("testing.Simulation.") else on_every_rank
    SETTINGS.get(name, usual)(EXAMPLES[name])


def test_every_setting_has_its_example():
    assert SETTINGS.keys() <= EXAMPLES.keys()
