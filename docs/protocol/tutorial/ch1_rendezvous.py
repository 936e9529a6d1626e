"""Chapter 1: the smallest rendezvous. Usage: python ch1_rendezvous.py RANK"""

import os
import signal
import sys

import trio

NNODES = 3
HOST, PORT = "127.0.0.1", int(os.environ.get("PORT", 29600))
TIMEOUT = float(os.environ.get("TIMEOUT", 30))


async def dial():
    while True:
        try:
            return await trio.open_tcp_stream(HOST, PORT)
        except OSError:  # The leader may not have started yet.
            await trio.sleep(0.25)


async def join(rank):
    with trio.fail_after(TIMEOUT):
        if rank == 0:
            [listener] = await trio.open_tcp_listeners(PORT, host=HOST)
            async with listener:
                for count in range(1, NNODES):
                    stream = await listener.accept()
                    print(f"{count} of {NNODES - 1} workers are here")
                    await stream.aclose()
        else:
            stream = await dial()
            await stream.aclose()


async def main(rank):
    try:
        await join(rank)
    except trio.TooSlowError:
        sys.exit("failed: not everybody came in time")
    print("working")
    await trio.sleep_forever()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is sudden death, with no cleanup.
    trio.run(main, int(sys.argv[1]))
