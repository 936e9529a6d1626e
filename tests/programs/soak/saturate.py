"""Many ranks at the default settings, on a machine with no idle time: none may be lost.

64 ranks, each a process at the default settings, compete with 8 busy loops of the same priority.
They run a collective every 30 s, so most of the time only heartbeats keep them alive.
"""

import argparse
import os
import time
from pathlib import Path

import trio

from tests.programs.soak.processes import HANG_SECONDS, Processes, cpu_seconds, report, require
from trio_replica import open_replica, query_status

BURNERS_PER_CORE = 4
# Longer than the silence timeout, so that for most of the run only heartbeats keep a rank alive.
SECONDS_BETWEEN_COLLECTIVES = 30


async def run_rank(addr, rank, nnodes):
    async with open_replica(addr, rank=rank, nnodes=nnodes, secret=False) as replica:
        report(entered=rank)
        while True:
            assert await replica.all_gather(rank) == list(range(nnodes))
            await trio.sleep(SECONDS_BETWEEN_COLLECTIVES)


def burn(parent):
    while os.getppid() == parent:
        pass


def idle_and_all_ticks():
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


async def longest_silence(addr):
    status = await query_status(addr, timeout=HANG_SECONDS)
    require(status.state == "running" and not status.missing, status)
    return max(rank.last_word for rank in status.ranks)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.programs.soak.saturate", description=__doc__
    )
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    with Processes() as processes:
        burners = [processes.fork(burn, os.getpid()) for _ in range(BURNERS_PER_CORE * cores)]
        ranks = [
            processes.fork(trio.run, run_rank, processes.addr, rank, args.ranks)
            for rank in range(args.ranks)
        ]
        for _ in ranks:
            processes.next_report()
        began, (idle_before, all_before), silence = time.monotonic(), idle_and_all_ticks(), 0
        used_before = list(map(cpu_seconds, ranks))
        while (elapsed := time.monotonic() - began) < args.seconds:
            processes.poll(0.9)  # A rank that is lost reports its error, which ends the run.
            silence = max(silence, trio.run(longest_silence, processes.addr))
        idle, everything = idle_and_all_ticks()
        used = [cpu_seconds(pid) - before for pid, before in zip(ranks, used_before, strict=True)]
        burnt = sum(map(cpu_seconds, burners))
    busy = 1 - (idle - idle_before) / (everything - all_before)
    print(f"{args.ranks} ranks for {elapsed:.0f} s: no loss; longest silence seen {silence:.2f} s")
    print(f"{cores} cores {busy:.1%} busy; {len(burners)} busy loops used {burnt:.0f} CPU seconds")
    print(f"CPU seconds: the leader {used[0]:.1f}, all workers {sum(used[1:]):.1f}")
    require(busy > 0.98, "the machine was not saturated")


if __name__ == "__main__":
    main()
