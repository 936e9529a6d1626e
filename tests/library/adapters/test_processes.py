"""What only real processes can show: a server, kills, Ctrl-C, forks and exits."""

import signal
import sys
import textwrap
from pathlib import Path

import pytest
import trio

from tests.commands.launcher.harness import exit_codes, http

pytestmark = pytest.mark.slow

SERVER = Path(__file__).parents[3] / "docs" / "examples" / "fastapi_server.py"

PRELUDE = """
import asyncio, gc, os, signal, sys, threading, time
import trio_replica
from trio_replica import aio, blocking
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
IDLE = """
with blocking.open_replica() as replica:
    print("inside")
    replica.channel("nothing").receive()
"""


async def start(lab, rank, nnodes, *arguments):
    env = {"ADDR": lab.addr, "RANK": str(rank), "NNODES": str(nnodes)}
    env = {f"TRIO_REPLICA_{name}": value for name, value in env.items()}
    return await lab.spawn([sys.executable, *arguments], env=env)


async def ranks(lab, *programs, flags=("-u",)):
    return [
        await start(lab, rank, len(programs), *flags, "-c", PRELUDE + textwrap.dedent(program))
        for rank, program in enumerate(programs)
    ]


async def serving(lab, nnodes):
    port = lab.reserve_port()
    nodes = [await start(lab, rank, nnodes, SERVER, port) for rank in range(nnodes)]
    await nodes[0].says("Uvicorn running")
    return port, nodes


async def test_a_server_stops_serving_when_a_worker_is_killed(lab):
    async def request_in_flight():
        status, body = await http(port, "/generate?prompt=late")
        assert status == 503 and "rank 2" in body and "disconnected" in body

    port, (server, survivor, victim) = await serving(lab, 3)
    assert await http(port, "/generate?prompt=hi") == (200, '{"1":"HI","2":"HI"}')
    victim.signal(signal.SIGSTOP)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(request_in_flight)
        await survivor.says("working on 'late'")
        await victim.kill()
    assert await exit_codes([server, survivor]) == [1, 1]
    for node in server, survivor:
        await node.says(rf"RankLost: rank 2 \(.*pid {victim.pid}\) disconnected")
    with pytest.raises(OSError):
        await http(port, "/generate?prompt=hi")


async def test_a_server_that_is_stopped_shuts_its_workers_down(lab):
    _, (server, worker) = await serving(lab, 2)
    server.signal(signal.SIGTERM)
    assert await worker.exit_code() == 0
    await server.exit_code()
    assert "Application shutdown complete" in server.err and "Traceback" not in server.err


CTRL_C = {
    "was cancelled": """
        async def main():
            async with aio.open_replica() as replica:
                print("inside")
                await replica.barrier()
        try:
            asyncio.run(main())
        finally:
            print("threads:", threading.active_count())
    """,
    "raised KeyboardInterrupt": """
        sys.tracebacklimit = 0  # Ctrl-C may land in a frame of trio's, which is no crash.
        try:
            with blocking.open_replica() as replica:
                print("inside")
                replica.barrier()
        finally:
            print("threads:", threading.active_count())
    """,
}


@pytest.mark.parametrize("seen_as", CTRL_C)
async def test_ctrl_c(lab, seen_as):
    pressed, other = await ranks(lab, CTRL_C[seen_as], IDLE)
    await pressed.says("inside")
    pressed.signal(signal.SIGINT)
    assert await exit_codes([pressed, other]) == [-signal.SIGINT, 1]
    assert "threads: 1\n" in pressed.out
    assert pressed.err.endswith("KeyboardInterrupt\n")
    await other.says(f"RankLost: rank 0 .* {seen_as}")


async def test_a_stuck_body_ends_its_process_with_the_cause(lab):
    program = """
        def stuck_in_a_collective():
            time.sleep(600)
        with blocking.open_replica(exit_after=0.1, on_loss=lambda _: time.sleep(600)):
            print("still in the buffer")
            os.write(1, b"inside")
            stuck_in_a_collective()
    """
    stuck, victim = await ranks(lab, program, IDLE, flags=["-X", "dev"])
    await stuck.says("inside")
    await victim.kill()
    assert await stuck.exit_code() == 1
    assert "in stuck_in_a_collective" in stuck.err and "still in the buffer" in stuck.out
    assert stuck.err.splitlines()[-1].startswith("trio_replica.RankLost: rank 1 ")


async def test_a_stuck_body_ends_though_nobody_reads_its_output(lab):
    program = """
        from trio_replica._adapters import last_resort
        last_resort._PRINTING_SECONDS = 0.1
        with blocking.open_replica(exit_after=0.1) as replica:
            os.dup2(os.pipe()[1], 2)
            replica.fail("broken")
            print("x" * 10**6, file=sys.stderr)
    """
    assert await exit_codes(await ranks(lab, program)) == [1]


async def test_a_forked_child_does_not_disturb_the_replica(lab):
    program = """
        with blocking.open_replica() as replica, replica.allow_silence(60):
            if os.fork() == 0:
                for call in replica.barrier, replica.check, replica.shutdown:
                    try:
                        call()
                    except RuntimeError as error:
                        print(error)
                gc.collect()
                sys.exit(5)  # It leaves through the block.
            print("the child exited with", os.waitstatus_to_exitcode(os.wait()[1]))
            print("heard", replica.broadcast(root=1))
            replica.finish()
    """
    other = """
        with blocking.open_replica() as replica:
            replica.broadcast("hello", root=1)
            replica.finish()
    """
    parent, other = await ranks(lab, program, other, flags=["-u", "-W", "ignore:This process"])
    assert await exit_codes([parent, other]) == [0, 0]
    assert "heard hello" in parent.out
    assert parent.out.count("a forked child cannot use it") == 3
    assert "exited with 5" in parent.out and parent.err == ""


EXITS = {
    "never left": ("blocking.open_replica().__enter__()", "disconnected"),
    "left at exit": (
        """
        import atexit
        (block := blocking.open_replica()).__enter__()
        atexit.register(block.__exit__, None, None, None)
        """,
        "left",
    ),
    "left as Python collects its garbage": (
        """
        def batches():
            with blocking.open_replica() as replica:
                yield
        next(abandoned := batches())
        """,
        "disconnected",
    ),
}


@pytest.mark.parametrize("how", EXITS)
async def test_the_interpreter_can_exit_with_a_block_open(lab, how):
    program, seen_as = EXITS[how]
    leader, leaver = await ranks(lab, IDLE, program)
    assert await leaver.exit_code() == 0 and leaver.err == ""
    await leader.says(f"RankLost: rank 1 .* {seen_as}")


async def test_allow_silence_covers_work_that_holds_the_gil(lab):
    hold = "ctypes.PyDLL(None).sleep(3)"
    with_blocking = f"""
        import ctypes
        with blocking.open_replica(silence_timeout=2) as replica:
            with replica.allow_silence(60):
                {hold}
            replica.finish()
    """
    with_aio = f"""
        import ctypes
        async def main():
            async with aio.open_replica() as replica:
                async with replica.allow_silence(60):
                    {hold}
                await replica.finish()
        asyncio.run(main())
    """
    watcher = "with blocking.open_replica(silence_timeout=2) as replica: replica.finish()"
    assert await exit_codes(await ranks(lab, watcher, with_blocking, with_aio)) == [0, 0, 0]
