"""A rank for the network tests. It obeys lines of JSON, and reports everything as such."""

import dataclasses
import json
import os
import sys
import time

import trio

from trio_replica import ReplicaError, open_replica


def report(what, **facts):
    print(json.dumps({"what": what, "time": time.monotonic(), **facts}), flush=True)


def read_command():
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(0, 1) or sys.exit("the test has gone")
    return json.loads(line)


async def broadcast(replica, size, root):
    report("broadcasting")
    value = "0123456789" * (size // 10)
    report("broadcast", intact=await replica.broadcast(value, root=root) == value)


async def flood(replica, size):
    while True:
        await replica.channel("flood").send("x" * size)


async def drain(replica):
    async for _ in replica.channel("flood"):
        pass


async def obey(replica, nursery):
    while True:
        await trio.lowlevel.wait_readable(0)
        match read_command():
            case ["gather", times]:
                for turn in range(times):
                    assert await replica.all_gather(turn) == [turn] * replica.nnodes
                report("gathered")
            case ["broadcast", size, root]:
                nursery.start_soon(broadcast, replica, size, root)
            case ["members"]:
                listed = [member.address for member in await replica.members()]
                report("members", own=replica.address, listed=listed)
            case ["flood", size]:
                nursery.start_soon(flood, replica, size)
            case ["drain"]:
                nursery.start_soon(drain, replica)
            case ["block", seconds]:
                async with replica.allow_silence(seconds):
                    report("blocked")
                    read_command()
            case ["stall", seconds]:
                report("stalled")
                time.sleep(seconds)  # noqa: ASYNC251
            case ["fail", detail]:
                replica.fail(detail)
            case ["shutdown"]:
                replica.shutdown()
            case ["finish"]:
                return await replica.finish()


async def main(arguments):
    def on_event(event):
        report(type(event).__name__, **dataclasses.asdict(event))

    try:
        async with open_replica(**arguments, on_event=on_event) as replica:
            report("entered", leader_host=replica.leader_host)
            async with trio.open_nursery() as nursery:
                await obey(replica, nursery)
    except ReplicaError as error:
        report(type(error).__name__, message=str(error), **vars(error))
    else:
        report("finished")


if __name__ == "__main__":
    trio.run(main, json.loads(sys.argv[1]))
