"""Processes that play ranks on command. All times are the machine's monotonic clock."""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import resource
import time
from pathlib import Path

import trio

from tests.programs.benchmarks import bare, streams, values
from trio_replica import RankLost, open_replica
from trio_replica._core import member as member_rules
from trio_replica._util.text import from_ranges

WARM_UP_BARRIERS = 20
TIMED_CALLS = 6400  # Of all ranks together.
PORTS = itertools.count(10_000)


def join_ours(port, rank, nnodes, secret=None):
    # One process cannot keep so many ranks beating at the usual rate.
    options = {"silence_timeout": 120} if nnodes > 10_000 else {}
    return open_replica(f"127.0.0.1:{port}", rank=rank, nnodes=nnodes, secret=secret, **options)


JOIN = {
    "trio-replica": join_ours,
    "with a secret": functools.partial(join_ours, secret="x" * 64),
    "bare trio": bare.join,
    "bare trio, pinging": functools.partial(bare.join, ping_every=1),
}


class Crowd:
    """One process for each group of ranks."""

    def __init__(self, system, groups, start="spawn"):
        # Only the fork server imports torch, so that the others do not carry its heap.
        context = multiprocessing.get_context("forkserver" if system == "TCPStore" else start)
        context.set_forkserver_preload(["torch.distributed"])
        nnodes = sum(map(len, groups))
        self.processes, self.pipes = [], []
        for ranks in groups:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, system, ranks, nnodes))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        self.hear()

    def play(self, scene):
        """Have the leader listen, release the workers together, and time the assembly."""
        port, release = next(PORTS), time.monotonic() + 0.5
        for pipe in self.pipes:
            pipe.send((scene, port, release))
        return max(self.hear()) - release

    def hear(self, pipes=None):
        answers = []
        for pipe in pipes or self.pipes:
            if not pipe.poll(120):
                raise TimeoutError("a rank stopped answering the benchmark")
            answers.append(pipe.recv())
        return answers

    def signal_last(self, signum):
        """Return how long it takes until every other block has ended."""
        began = time.monotonic()
        os.kill(self.processes[-1].pid, signum)
        time.sleep(0.1)  # Stay off the cores meanwhile.
        return max(self.hear(self.pipes[:-1])) - began

    def leader_cpu_seconds(self):
        return int(Path(f"/proc/{self.processes[0].pid}/schedstat").read_text().split()[0]) / 1e9

    def leader_peak_mib(self):
        status = Path(f"/proc/{self.processes[0].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def resident_kib(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1024


def spare_the_costs_of_sharing():
    """Two costs grow with the ranks in a process. A real worker is only one."""
    gc.disable()  # It would walk thousands of open blocks.
    # Every few seconds, each worker would spell out the same thousands of missing ranks.
    spell_out = functools.lru_cache(from_ranges)
    member_rules.from_ranges = lambda ranges: spell_out(tuple(ranges))


def serve(pipe, system, ranks, nnodes):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Or the imports would decide in which measurement the first full collection falls.
    gc.collect()
    if len(ranks) > 1:
        spare_the_costs_of_sharing()
    pipe.send("ready")
    while True:
        scene, port, release = pipe.recv()
        if system == "TCPStore":
            play_tcpstore(pipe, ranks[0], nnodes, port, release)
        elif scene in ("stream", "unread stream"):
            trio.run(streams.play, pipe, system, scene, ranks[0], nnodes, port, release)
        else:
            trio.run(play, pipe, JOIN[system], scene, ranks, nnodes, port, release)


async def play(pipe, join, scene, ranks, nnodes, port, release):
    entered, gathered, ended = [], [], []

    async def be(rank):
        with contextlib.suppress(RankLost):
            async with join(port, rank, nnodes) as member:
                entered.append(time.monotonic())
                if scene == "barriers":
                    await trio.sleep(0.2)  # Let the others enter undisturbed.
                    pipe.send(entered[0])
                    pipe.send(await time_barriers(member.barrier, nnodes))
                    await trio.sleep(0.1)
                    return
                if len(entered) == len(ranks):
                    pipe.send(entered[-1])
                if scene in values.LISTS:
                    pipe.send(await values.cpu_per_broadcast(member, values.LISTS[scene]()))
                if scene == "gather":
                    await member.barrier()
                    began = time.monotonic()
                    gathered.append(await values.gather_addresses(member))
                    if len(gathered) == len(ranks):
                        pipe.send((began, gathered[-1]))
                await bare.hold(member)
        ended.append(time.monotonic())
        assert scene != "gather", member.ending

    if scene == "gather" and len(ranks) > 1:
        values.receive_long_results_unread()
    if ranks[0] != 0:
        await trio.sleep(max(release - time.monotonic(), 0))
    async with trio.open_nursery() as nursery:
        for rank in ranks:
            nursery.start_soon(be, rank)
    if scene == "hold":
        await trio.sleep(0.05)
        pipe.send(ended[-1])


async def time_barriers(barrier, nnodes):
    count = TIMED_CALLS // nnodes
    for _ in range(WARM_UP_BARRIERS):
        await barrier()
    began = time.monotonic()
    for _ in range(count):
        await barrier()
    each = (time.monotonic() - began) / count
    await barrier()
    return each


def play_tcpstore(pipe, rank, nnodes, port, release):
    from torch.distributed import TCPStore

    if rank:
        time.sleep(max(release - time.monotonic(), 0))
    store = TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
    turns = itertools.count()

    def barrier():
        turn = next(turns)
        if store.add(f"count/{turn}", 1) == nnodes:
            store.set(f"done/{turn}", "1")
        store.wait([f"done/{turn}"])

    async def blocking_barrier():
        barrier()

    barrier()
    entered = time.monotonic()
    time.sleep(0.2)
    pipe.send(entered)
    pipe.send(trio.run(time_barriers, blocking_barrier, nnodes))
    time.sleep(0.1 if rank else 0.15)  # The server goes last.
