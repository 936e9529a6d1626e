"""Kill one process under `trio-replica run`, wait until the replica re-forms, and repeat.

Each of three nodes is a launcher, its guardian, a child and a grandchild. Rank 2's launcher is
never killed, and the leader's not in the first half, so that a leak in either role adds up.

A cycle sends SIGKILL to one process, replaces it if it was a launcher, and waits for new children
on every node. Then all must agree on the attempt, no earlier process or temporary folder may
remain, and no launcher's count of open descriptors may have grown.
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.programs.soak.processes import Processes, descriptors, require, resident_mib, settle
from trio_replica._process import guardian, procfs
from trio_replica_commands.launcher import run

NNODES = 3
CHILD = """
sleep 600 &
printf '{"rank": %d, "attempt": %d, "guardian": %d, "child": %d, "grandchild": %d}\\n' \
    $RANK $TORCHELASTIC_RESTART_COUNT $PPID $$ $!
wait
"""


def launch(addr, rank, log):
    os.dup2(log.fileno(), 2)
    # With so short a --stable-after, the pause between restarts stays at its shortest.
    flags = f"--addr {addr} --rank {rank} --nnodes {NNODES} --max-restarts 99 --stable-after 0.001"
    # A launcher that is killed with a message unread resets its connection. The others then wait
    # for as long as its children could outlive it, which by default would take most of the run.
    flags += " --silence-timeout 3 --grace 1"
    run.main([*flags.split(), "--no-secret", "sh", "-c", CHILD])


def guards_a_folder(pid):
    with suppress(OSError):
        return b"trio-replica-scratch" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


class Job:
    def __init__(self, processes, log):
        self._processes, self._log = processes, log
        self.launchers = [self._launch(rank) for rank in range(NNODES)]
        self.nodes = {}
        self.fewest_descriptors = {}

    def _launch(self, rank):
        return self._processes.fork(launch, self._processes.addr, rank, self._log)

    def kill(self, rank, part):
        if part == "launcher":
            self._processes.kill(self.launchers[rank])
            self.launchers[rank] = self._launch(rank)
        else:
            os.kill(self.nodes[rank][part], signal.SIGKILL)

    def wait_for_attempt(self, attempt):
        reports = [self._processes.next_report() for _ in range(NNODES)]
        self.nodes = {facts["rank"]: facts for facts in reports}
        attempts = {rank: facts["attempt"] for rank, facts in self.nodes.items()}
        require(attempts == dict.fromkeys(range(NNODES), attempt), f"not {attempt}: {reports}")

    def orphans(self):
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # A killed launcher leaves its guardian to us.
                pass
        parts = ("guardian", "child", "grandchild")
        expected = {node[part] for node in self.nodes.values() for part in parts}
        found = {process.pid for process in procfs.descendants(os.getpid())}
        strays = found - expected - {*self.launchers}
        # Each node that runs has one temporary folder, and a shell that guards it.
        shells = set(filter(guards_a_folder, strays))
        folders = os.listdir(tempfile.gettempdir())
        if strays - shells:
            return f"orphans: {sorted(strays - shells)}"
        if not len(shells) == len(folders) == len(self.nodes):
            return f"{len(self.nodes)} nodes have the folders {folders}, guarded by {shells}"
        return None

    def leaks(self):
        for rank, pid in enumerate(self.launchers):
            count = descriptors(pid)
            fewest = self.fewest_descriptors[rank] = min(
                count, self.fewest_descriptors.get(rank, count)
            )
            if count > fewest:
                return f"rank {rank} has {count} descriptors, where {fewest} once did"
        return None


def soak(job, cycles, chance):
    killed, seconds = Counter(), []
    job.wait_for_attempt(0)
    for cycle in range(1, cycles + 1):
        launchers = [1] if cycle <= cycles / 2 else [0, 0, 1]
        part = chance.choice(["launcher", "launcher", "guardian", "child"])
        rank = chance.choice(launchers if part == "launcher" else range(NNODES))
        killed[f"{'worker' if rank else 'leader'}'s {part}"] += 1
        began = time.monotonic()
        job.kill(rank, part)
        job.wait_for_attempt(cycle)
        seconds.append(time.monotonic() - began)
        settle(job.orphans)
        settle(job.leaks)
        if cycle == 1 or cycle % max(cycles // 10, 1) == 0:
            sizes = [f"{descriptors(pid)} ({resident_mib(pid):.1f} MiB)" for pid in job.launchers]
            print(f"cycle {cycle}: descriptors by launcher: {', '.join(sizes)}", flush=True)
    print(f"{cycles} cycles: no hang, orphan or leaked descriptor")
    print("killed:", ", ".join(f"{what} {count}" for what, count in sorted(killed.items())))
    print(f"kill to restart: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.programs.soak.cycles", description=__doc__
    )
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="chooses whom to kill")
    args = parser.parse_args()
    guardian.adopt_orphans()  # So that no process can leave our sight.
    with (
        tempfile.TemporaryFile("a+") as log,
        tempfile.TemporaryDirectory() as tempfile.tempdir,  # The launchers inherit it.
        Processes() as processes,
    ):
        job = Job(processes, log)
        try:
            soak(job, args.cycles, random.Random(args.seed))
        except SystemExit:
            log.seek(0)
            print(*log.readlines()[-40:], sep="")
            raise
        for pid in job.launchers:
            processes.kill(pid)
        job.nodes = {}
        settle(job.orphans)


if __name__ == "__main__":
    main()
