"""`sim.program()` and `node.children`."""

import contextlib
import os
import shutil
import sys
from signal import SIGKILL, SIGTERM
from subprocess import PIPE

import pytest
import trio

from trio_replica import ChildStuck, RankLost, open_child, open_replica
from trio_replica.testing import NodeCrashed, SimulationError, open_simulation, run


async def idle(process):
    await trio.sleep_forever()


async def wrapper(process):
    async with open_child(process.argv[1:]) as child:
        return await child.wait()


async def supervise(*command):
    async with open_child(command) as child:
        return await child.wait()


async def supervise_for(seconds, *command):
    async with open_child(command) as child:
        await trio.sleep(seconds)
    return child.returncode


@contextlib.asynccontextmanager
async def running(async_fn, *args, **programs):
    """One node, a second after its start."""
    async with open_simulation(1, max_time=1000) as sim:
        for name, program in ({"idle": idle, "wrapper": wrapper} | programs).items():
            sim.program(name, program)
        node = sim.start(0, async_fn, *args)
        await trio.sleep(1)
        yield sim, node


async def test_a_program_sees_its_command_and_variables(autojump_clock):
    async def launcher():
        for env in None, os.environ | {"GPU": "3"}, {"PATH": "/opt"}:
            async with open_child(["idle", "--fast"], env=env):
                await trio.sleep(2)

    async def note(process):
        assert process.env == dict(os.environ)
        seen.append(process)

    seen = []
    async with running(launcher, idle=note) as (_, node):
        await node.wait()
    inherited, extended, replaced = seen
    assert inherited.argv == ["idle", "--fast"]
    assert inherited.env["TRIO_REPLICA_RANK"] == "0"
    assert extended.env == inherited.env | {"GPU": "3"}
    assert replaced.env == {"PATH": "/opt"}
    assert len({node.pid, *(process.pid for process in seen)}) == 4


@pytest.mark.parametrize(("name", "starts"), [("engine", False), ("sh", True), ("./engine", True)])
async def test_without_a_path_a_program_is_found_as_for_real(
    autojump_clock, tmp_path, monkeypatch, name, starts
):
    async def launcher():
        try:
            async with open_child([name], env={"RANK": "1"}, cwd=tmp_path):
                return True
        except FileNotFoundError:
            return False

    (tmp_path / "engine").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert await trio.to_thread.run_sync(trio.run, launcher) == starts
    async with open_simulation(1) as sim:
        sim.program(name, lambda process: trio.Event().wait())
        assert await sim.start(0, launcher).wait() == starts


async def test_a_node_does_not_see_its_child_die_as_the_simulation_closes(autojump_clock):
    async def launcher():
        async with open_child(["idle"]) as child:
            seen.append(await child.wait())

    seen = []
    async with running(launcher):
        await trio.sleep(1)
    assert seen == []


async def test_an_unknown_program_is_missing_with_a_hint(autojump_clock):
    async with running(supervise, "vllm") as (_, node):
        with pytest.raises(FileNotFoundError, match=r"sim.program\('vllm', async_fn\)"):
            await node.wait()


async def test_the_test_can_kill_a_child_and_the_trace_tells(autojump_clock):
    async with running(supervise, "idle", "a b") as (sim, node):
        [child] = node.children
        assert (child.host, child.returncode) == ("node0", None)
        child.kill()
        assert await node.wait() == child.returncode == -SIGKILL
        assert node.children == ()
        assert [entry.text for entry in sim.trace if entry.kind == "child"] == [
            "idle (pid 1001): start idle 'a b'",
            "idle (pid 1001): signal SIGKILL",
            "idle (pid 1001): exit was killed by SIGKILL",
        ]


@pytest.mark.parametrize("end", ["crash", "power_off", "sigterm", "simulation"])
async def test_the_whole_tree_dies_with_its_node(autojump_clock, end):
    async with running(supervise, "wrapper", "idle") as (_, node):
        [child] = node.children
        [grandchild] = child.children
        if end != "simulation":
            node.send_signal(SIGTERM) if end == "sigterm" else getattr(node, end)()
            assert not child.running and not grandchild.running
    assert child.returncode == grandchild.returncode == -SIGKILL
    assert trio.current_time() == 1


async def test_a_child_dies_when_its_node_returns_without_leaving_the_block(autojump_clock):
    async def careless():
        await block.__aenter__()
        await trio.sleep(5)

    block = open_child(["idle"])
    async with running(careless) as (_, node):
        [child] = node.children
        await node.wait()
        assert child.returncode == -SIGKILL
        await block.__aexit__(None, None, None)


async def test_parent_and_child_freeze_apart(autojump_clock):
    async def tick(process):
        for _ in range(3):
            await trio.sleep(2)
            ticks.append(round(trio.current_time()))

    ticks = []
    async with running(supervise, "tick", tick=tick) as (_, node):
        node.freeze(100)
        await trio.sleep(2)
        node.children[0].freeze(10)
        assert await node.wait() == 0
        assert (ticks, trio.current_time()) == ([2, 13, 15], 101)


async def test_the_end_of_the_block_wakes_a_frozen_child(autojump_clock):
    async with running(supervise_for, 5, "idle") as (_, node):
        node.children[0].freeze()
        assert await node.wait() == -SIGTERM
        assert trio.current_time() == 5


@pytest.mark.parametrize("depth", [1, 2])
async def test_an_unkillable_process_is_named_as_stuck(autojump_clock, depth):
    async with running(supervise_for, 5, *["wrapper", "idle"][-depth:]) as (_, node):
        [stuck] = node.children if depth == 1 else node.children[0].children
        stuck.freeze(unkillable=True)
        with pytest.raises(ChildStuck) as caught:
            await node.wait()
        assert (caught.value.pids, trio.current_time()) == ((stuck.pid,), 5 + 10 + 30)
        assert stuck.running
        stuck.thaw()
        assert stuck.returncode == -SIGKILL


async def test_an_unkillable_child_outlives_a_crash_but_no_power_cut(autojump_clock):
    async with running(supervise, "idle") as (sim, node):
        [child] = node.children
        child.freeze(unkillable=True)
        node.crash()
        with pytest.raises(NodeCrashed):
            await node.wait()
        assert node.children == (child,)
        sim.start(0, trio.sleep_forever).power_off()
        assert not child.running


@pytest.mark.parametrize(("result", "error"), [(KeyError(), KeyError), ("done", TypeError)])
async def test_a_bug_in_a_program_fails_the_simulation(autojump_clock, result, error):
    async def buggy(process):
        if isinstance(result, Exception):
            raise result
        return result

    with pytest.raises(error) as caught:
        async with running(supervise, "buggy", buggy=buggy) as (_, node):
            assert await node.wait() == 1
    assert "Raised in buggy (node0, pid 1001)." in caught.value.__notes__


@pytest.mark.parametrize(("argument", "code"), [(None, 0), (3, 3), (256, 0), ("no GPU", 1)])
async def test_sys_exit_is_no_bug(autojump_clock, capsys, argument, code):
    async def leave(process):
        sys.exit(argument)

    async with running(supervise, "leave", leave=leave) as (_, node):
        assert await node.wait() == code
    assert capsys.readouterr().err == ("no GPU\n" if argument == "no GPU" else "")


async def test_programs_form_a_replica_of_their_own(autojump_clock, monkeypatch):
    async def launcher():
        async with open_replica() as replica:
            env = os.environ | {"TRIO_REPLICA_ADDR": f"{replica.leader_host}:7000"}
            async with open_child(["engine"], env=env) as child:
                code = await child.wait()
            await replica.finish()
            return code

    async def engine(process):
        try:
            async with open_replica() as replica:
                await trio.sleep_forever()
        except RankLost as error:
            lost.append((replica.rendezvous.port, replica.name, error.rank))
            raise

    lost = []
    monkeypatch.setenv("TRIO_REPLICA_NAME", "of-the-test-process")
    async with open_simulation(2) as sim:
        sim.program("engine", engine)
        nodes = [sim.start(rank, launcher) for rank in range(2)]
        await trio.sleep(5)
        nodes[1].children[0].kill()
        assert [await node.wait() for node in nodes] == [1, -SIGKILL]
    assert lost == [(7000, "", 1)]


async def test_inherited_output_goes_where_the_parents_does(autojump_clock, capsys):
    async def greet(process):
        await process.stdout.send_all(b"out\n")
        await process.stderr.send_all(b"err\n")

    async def launcher():
        async with open_child(["wrapper", "greet"], stdout=PIPE) as child:
            return b"".join([data async for data in child.stdout])

    async with running(launcher, greet=greet) as (_, node):
        assert await node.wait() == b"out\n"
    assert tuple(capsys.readouterr()) == ("", "err\n")


@pytest.mark.parametrize("how", ["stdout", "pass_fds"])
async def test_a_real_pipe_is_refused(autojump_clock, how):
    async def launcher():
        async with open_child(["idle"], **{how: fds[1] if how == "stdout" else fds}):
            pass

    fds = os.pipe()
    with pytest.raises(SimulationError, match=r"rank 0 .*(real pipe|file descriptors)"):
        async with running(launcher):
            pass
    for fd in fds:
        os.close(fd)


async def test_max_time_says_where_a_program_waits(autojump_clock):
    with pytest.raises(SimulationError, match=r"idle \(node0, pid 1001\): sleep_forever at"):
        async with running(supervise, "idle") as (_, node):
            await node.wait()


async def test_bad_programs_are_named(autojump_clock):
    async with open_simulation(1) as sim:
        with pytest.raises(TypeError, match="first word of the command"):
            sim.program(["vllm", "serve"], idle)
        with pytest.raises(TypeError, match="async function"):
            sim.program("vllm", None)


def test_one_seed_gives_one_trace():
    async def patient(process):
        with trio.open_signal_receiver(SIGTERM) as signals:
            await anext(signals)

    async def launcher():
        async with open_replica(), open_child(["wrapper", "patient"]), open_child(["patient"]):
            await trio.sleep_forever()

    async def story():
        async with open_simulation(3) as sim:
            sim.program("wrapper", wrapper)
            sim.program("patient", patient)
            nodes = [sim.start(rank, launcher) for rank in range(3)]
            await trio.sleep(1)
            nodes[1].send_signal(SIGTERM)
            await trio.sleep(20)
            return sim.trace

    assert run(story, seed=1) == run(story, seed=1) != run(story, seed=2)
