"""The adapters have all that the trio block has, and say so when used in the wrong place."""

import asyncio
import dis
import inspect
import subprocess
import sys

import pytest

import trio_replica
from trio_replica import aio, blocking, testing

CLASSES = ["Replica", "Channel", "Message"]


def own_members(cls):
    """The public names that our classes define, or that their `__init__` assigns."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] == "trio_replica":
            names |= set(vars(base))
            if inspect.isfunction(init := vars(base).get("__init__")):
                steps = dis.get_instructions(inspect.unwrap(init))
                names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name for name in names if not name.startswith("_")}


def parameters(function, *, without=()):
    listed = inspect.signature(function).parameters.values()
    kept = [p for p in listed if p.name not in without]
    # Each module has its own `Replica`, and blocking code's handler is no async function.
    differ = ("previous", "handler")
    return [(p.name, p.kind, p.default, p.name in differ or p.annotation) for p in kept]


def test_the_arguments_are_those_of_the_trio_block():
    expected = parameters(trio_replica.open_replica)
    assert parameters(aio.open_replica) == expected
    assert parameters(blocking.open_replica, without=["on_loss", "exit_after"]) == expected


def test_a_misspelt_option_is_a_type_error():
    async def main():
        async with aio.open_replica(silence_timeot=1):
            pass

    with pytest.raises(TypeError, match="silence_timeot"):
        asyncio.run(main())
    with pytest.raises(TypeError, match="silence_timeot"), blocking.open_replica(silence_timeot=1):
        pass


@pytest.mark.parametrize("adapter", [aio, blocking])
@pytest.mark.parametrize("name", CLASSES)
def test_every_member_is_there_in_the_adapters_style(adapter, name):
    original, adapted = getattr(trio_replica, name), getattr(adapter, name)
    added = {"check"} if adapted is blocking.Replica else set()
    assert own_members(adapted) == own_members(original) | added
    for member in own_members(original):
        theirs, ours = getattr(original, member, None), getattr(adapted, member, None)
        assert type(ours) is type(theirs), member
        if inspect.isfunction(theirs):
            assert parameters(ours, without=["timeout"]) == parameters(theirs), member
            is_async = inspect.iscoroutinefunction(theirs) and adapter is aio
            assert inspect.iscoroutinefunction(ours) == is_async, member


@pytest.mark.parametrize("adapter", [aio, blocking])
def test_help_describes_every_public_name(adapter):
    things = {name: getattr(adapter, name) for name in adapter.__all__}
    for name in CLASSES:
        for member in own_members(things[name]) - {"sender", "value"}:
            things[f"{name}.{member}"] = getattr(things[name], member)
    assert [name for name, thing in things.items() if not thing.__doc__] == []
    for function in adapter.open_replica, adapter.Replica.allow_silence:
        assert "ContextManager" in str(inspect.signature(function).return_annotation)


def test_the_adapters_are_imported_on_first_use():
    code = """
import sys, trio_replica
assert not {"asyncio", "trio_replica.aio", "trio_replica._adapters"} & set(sys.modules)
assert trio_replica.blocking.open_replica and "asyncio" not in sys.modules
assert trio_replica.aio.open_replica and not hasattr(trio_replica, "asyncio")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_wrong_kind_of_with_names_the_right_one():
    with pytest.raises(TypeError, match=r"blocking.open_replica with a plain"), aio.open_replica():
        pass

    async def main():
        async with blocking.open_replica():
            pass

    with pytest.raises(TypeError, match=r"aio.open_replica under asyncio"):
        asyncio.run(main())


async def test_a_simulation_refuses_aio(autojump_clock):
    async def node():
        with pytest.raises(RuntimeError, match=r"in a simulation, use trio_replica.open_replica"):
            async with aio.open_replica():
                pass

    async with testing.open_simulation(1) as sim:
        await sim.start(0, node).wait()


async def test_a_simulation_refuses_blocking(autojump_clock):
    async def node():
        with blocking.open_replica():
            pass

    with pytest.raises(testing.SimulationError, match=r"in a simulation, use trio_replica.open_"):
        async with testing.open_simulation(1) as sim:
            await sim.start(0, node).wait()
