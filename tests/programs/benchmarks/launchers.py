"""Four idle children under each launcher: start-up, memory, and the end after a fault."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.programs.benchmarks.crowd import PORTS, resident_kib

NODES = 4
PATIENCE = 45
# Not $$, which torchrun would rewrite.
CHILD = ["sh", "-c", "read pid rest </proc/self/stat; echo $pid; exec sleep 600"]
SCRIPTS = Path(sys.executable).parent


def commands(system):
    port = next(PORTS)
    if system == "mpirun":
        return [["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(NODES), *CHILD]]
    if system == "torchrun":
        start = [SCRIPTS / "torchrun", "--master-addr=127.0.0.1", f"--master-port={port}"]
        flags = [f"--nnodes={NODES}", "--no-python"]
        return [[*start, f"--node-rank={rank}", *flags, *CHILD] for rank in range(NODES)]
    start = [SCRIPTS / "trio-replica", "run", f"--addr=127.0.0.1:{port}", f"--nnodes={NODES}"]
    return [[*start, f"--rank={rank}", "--", *CHILD] for rank in range(NODES)]


def family(pid):
    children = [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    return [pid, *(member for child in children for member in family(child))]


class Job:
    def __init__(self, system):
        reading, writing = os.pipe()
        began = time.monotonic()
        self.launchers = [
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=writing, stderr=subprocess.DEVNULL
            )
            for command in commands(system)
        ]
        os.close(writing)
        self.output = os.fdopen(reading)
        self.children = [int(self.output.readline()) for _ in range(NODES)]
        self.start_seconds = time.monotonic() - began
        time.sleep(0.5)
        pids = [pid for launcher in self.launchers for pid in family(launcher.pid)]
        self.handles = [os.pidfd_open(pid) for pid in pids]
        overhead = sum(resident_kib(pid) for pid in pids if pid not in self.children)
        self.mib_per_launcher = overhead / len(self.launchers) / 1024

    def seconds_until_gone(self, signum):
        """Signal one child. `inf` means that something outlasted our patience."""
        began = time.monotonic()
        os.kill(self.children[-1], signum)
        for handle in self.handles:
            if not select.select([handle], [], [], max(began + PATIENCE - time.monotonic(), 0))[0]:
                return float("inf")
        return time.monotonic() - began

    def close(self):
        for handle in self.handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)
        for launcher in self.launchers:
            launcher.wait()
        self.output.close()
