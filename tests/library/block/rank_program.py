"""One rank as a real process: `rank_program.py PORT RANK NNODES BODY [SILENCE_TIMEOUT]`."""

import os
import signal
import sys
import time

import trio

from trio_replica import RankLost, open_replica


def say(words):
    os.write(1, f"{words}\n".encode())  # In one piece, which `print` does not promise.


def block_until_told():
    os.read(0, 1)


async def idle(replica):
    say("ready")
    await trio.sleep_forever()


async def spin(replica):
    say("ready")
    while True:
        time.sleep(0.01)  # noqa: ASYNC251


async def exit_3(replica):
    sys.exit(3)


async def fork(replica):
    if os.fork() == 0:
        say("ready")
        block_until_told()
        os._exit(0)
    await trio.sleep_forever()


async def stall(replica):
    block_until_told()
    await trio.sleep_forever()


async def excused_stall(replica):
    async with replica.allow_silence(600):
        say("ready")
        block_until_told()
    await replica.finish()


async def main(port, rank, nnodes, body, silence_timeout=60):
    try:
        async with open_replica(
            f"127.0.0.1:{port}",
            rank=int(rank),
            nnodes=int(nnodes),
            name="",
            timeout=60,
            silence_timeout=float(silence_timeout),
        ) as replica:
            await globals()[body](replica)
    except RankLost as lost:
        say(lost)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    trio.run(main, *sys.argv[1:])
