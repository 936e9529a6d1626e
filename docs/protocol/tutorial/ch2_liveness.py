"""Chapter 2: noticing a dead rank. Usage: python ch2_liveness.py RANK"""

import math
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress

import trio

NNODES = 3
HOST, PORT = "127.0.0.1", int(os.environ.get("PORT", 29600))
TIMEOUT = float(os.environ.get("TIMEOUT", 30))


class Failed(Exception):
    """The replica has failed."""


async def dial():
    while True:
        try:
            return await trio.open_tcp_stream(HOST, PORT)
        except OSError:  # The leader may not have started yet.
            await trio.sleep(0.25)


@asynccontextmanager
async def open_replica(rank):
    losses = []

    async def watch(stream, who):
        async with stream:
            with suppress(trio.BrokenResourceError):
                while await stream.receive_some():
                    pass
            losses.append(f"{who} disconnected")
            nursery.cancel_scope.cancel()

    with trio.fail_after(TIMEOUT) as assembly:
        async with trio.open_nursery() as nursery:
            if rank == 0:
                [listener] = await trio.open_tcp_listeners(PORT, host=HOST)
                async with listener:
                    for count in range(1, NNODES):
                        nursery.start_soon(watch, await listener.accept(), "a worker")
                        print(f"{count} of {NNODES - 1} workers are here")
            else:
                nursery.start_soon(watch, await dial(), "the leader")
            assembly.deadline = math.inf  # It was for assembly, not for the work.
            yield
            nursery.cancel_scope.cancel()  # The work is over, so stop watching.
    if losses:
        raise Failed(losses[0])


async def main(rank):
    try:
        async with open_replica(rank):
            print("working")
            await trio.sleep_forever()
    except trio.TooSlowError:
        sys.exit("failed: not everybody came in time")
    except Failed as error:
        sys.exit(f"failed: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is sudden death, with no cleanup.
    trio.run(main, int(sys.argv[1]))
