"""Thousands of workers dial a leader that gets only part of a core: they must still assemble.

8,192 workers, in two processes, dial a leader that is stopped whenever it has used a quarter of a
core in a tenth of a second.
"""

import argparse
import collections
import contextlib
import logging
import os
import resource
import signal
import time
from pathlib import Path

import trio

from tests.programs.soak.processes import Processes, report, require
from trio_replica import open_replica

PERIOD = 0.1
WORKER_PROCESSES = 2


async def lead(addr, nnodes, timeout):
    events = collections.Counter()

    def count(event):
        events[type(event).__name__] += 1

    async with open_replica(
        addr, rank=0, nnodes=nnodes, timeout=timeout, secret=False, on_event=count
    ) as replica:
        assembled = time.monotonic()
        await replica.finish()
    report(assembled=assembled, events=events)


async def work(addr, ranks, nnodes, timeout):
    async def one(rank):
        async with open_replica(
            addr, rank=rank, nnodes=nnodes, timeout=timeout, secret=False
        ) as replica:
            await replica.finish()

    async with trio.open_nursery() as nursery:
        for rank in ranks:
            nursery.start_soon(one, rank)
    report(finished=len(ranks))


def throttle(pid, share):
    """Stop the process once it has had its share of each period, as a container's limit does."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        while True:
            end, quota = time.monotonic() + PERIOD, cpu_seconds(pid) + share * PERIOD
            os.kill(pid, signal.SIGCONT)
            while time.monotonic() < end and cpu_seconds(pid) < quota:
                time.sleep(0.002)
            os.kill(pid, signal.SIGSTOP)
            time.sleep(max(end - time.monotonic(), 0))


def cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.programs.soak.overload", description=__doc__
    )
    parser.add_argument("--workers", type=int, default=8192)
    parser.add_argument("--share", type=float, default=0.25, help="of a core, for the leader")
    parser.add_argument("--timeout", type=float, default=180)
    args = parser.parse_args()
    logging.disable()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    nnodes, facts = args.workers + 1, []
    with Processes() as processes:
        leader = processes.fork(trio.run, lead, processes.addr, nnodes, args.timeout)
        throttler = processes.fork(throttle, leader, args.share)
        began = time.monotonic()
        for first in range(1, WORKER_PROCESSES + 1):
            ranks = range(first, nnodes, WORKER_PROCESSES)
            processes.fork(trio.run, work, processes.addr, ranks, nnodes, args.timeout)
        for _ in range(WORKER_PROCESSES + 1):
            facts.append(processes.poll(args.timeout + 60))
            require(facts[-1] is not None, "a hang")
        processes.kill(throttler)  # Before the leader's id is free for another process.
    [outcome] = [fact for fact in facts if "assembled" in fact]
    events = outcome["events"]
    print(
        f"{args.workers} workers assembled in {outcome['assembled'] - began:.1f} s, and finished; "
        f"seats given: {events['Joined']}, of which freed again: {events.get('Dropped', 0)}"
    )


if __name__ == "__main__":
    main()
