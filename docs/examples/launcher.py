"""Run this on every node: python launcher.py ENGINE [ARGUMENT...]

The engine prints "ready" once loaded. SIGHUP on any node reloads all, and SIGTERM drains all.
"""

import os
import sys
from functools import partial
from signal import SIGHUP, SIGTERM
from subprocess import PIPE

import trio

from trio_replica import open_child, run_replica


async def main(*command):
    stop, reloads = trio.Event(), trio.Semaphore(0)
    with trio.open_signal_receiver(SIGTERM, SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(on_signals, signals, {SIGTERM: stop.set, SIGHUP: reloads.release})
            await run_replica(partial(serve, command, reloads), max_restarts=3, stop=stop)
            nursery.cancel_scope.cancel()


async def on_signals(signals, actions):
    async for number in signals:
        actions[number]()


async def serve(command, reloads, replica):
    progress, commands = replica.channel("progress"), replica.channel("commands")
    ready, draining = trio.Event(), trio.Event()

    async def report_progress():
        unfinished = b""
        async for data in engine.stdout:
            *lines, unfinished = (unfinished[-4096:] + data).split(b"\n")
            for line in lines:
                await progress.send(line.decode(errors="replace"), to=0)
                if line == b"ready":
                    ready.set()

    async def show_progress():
        async for message in progress:
            print(f"rank {message.sender}: {message.value!r}", flush=True)

    async def ask_for_reloads():
        while True:
            await reloads.acquire()
            print("reloading:", await commands.ask("reload", to=range(replica.nnodes)), flush=True)

    async def answer_reloads():
        await ready.wait()  # SIGHUP would kill an engine that is still loading.
        async for message in commands:
            engine.send_signal(SIGHUP)
            await message.reply(engine.pid)

    async def drain():
        await replica.stop_requested()
        draining.set()
        if replica.is_leader:  # The other engines run on, since the requests in flight need them.
            await engine.stop(grace=60)

    env = os.environ | {"NODE_RANK": str(replica.rank), "MASTER_ADDR": replica.leader_host}
    async with open_child(command, env=env, stdout=PIPE) as engine, trio.open_nursery() as nursery:
        for task in report_progress, show_progress, ask_for_reloads, answer_reloads, drain:
            nursery.start_soon(task)
        code = await engine.wait()
        if replica.is_leader and draining.is_set() and code in (0, -SIGTERM):
            replica.shutdown("drained")
        elif code != 0 or not draining.is_set():
            replica.fail(f"the engine exited with code {code}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    trio.run(main, *sys.argv[1:])
