"""A program that opens a child, for the tests to kill. Its words say what else it does."""

import os
import signal
import sys
import time

import trio

from trio_replica import open_child
from trio_replica._process import tree

how, *command = sys.argv[1:]
report = os.dup(1)


async def main():
    if "closed-streams" in how:
        os.close(0)
        os.close(2)
    async with open_child(command, stdout=report, grace=600):
        forked = os.fork() if "forks" in how else -1
        if forked == 0:  # As a DataLoader's worker: it holds a copy of each of our descriptors.
            time.sleep(600)  # noqa: ASYNC251
            os._exit(0)
        os.write(report, b"forked %d\n" % forked)
        await trio.sleep_forever()


tree.LINUX = "not-linux" not in how
signal.signal(signal.SIGINT, signal.default_int_handler)
if "ignores-sigchld" in how:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
trio.run(main)
