"""A two-node training job under each launcher: the time from a fault until its next step."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.programs.benchmarks.crowd import PORTS, resident_kib
from tests.programs.benchmarks.launchers import SCRIPTS, family

DDP = Path(__file__).with_name("ddp.py")
TRAINER = Path(__file__).with_name("trainer.py")
LAST_IMPORTS = {DDP: "torch._dynamo", TRAINER: "transformers.trainer"}
PATIENCE = 120
SETTLE_SECONDS = 3
ENVIRON = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
NO_STORE = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
OURS = [SCRIPTS / "trio-replica", "run"]
LAUNCHERS = {
    "warm": [*OURS, "--warm"],
    "preloaded": [*OURS, "--preload=torch,torch._dynamo"],
    "cold": OURS,
    "warm, no store": [*NO_STORE, *OURS, "--warm"],
    # With its store, torchrun's restart can meet the old attempt's addresses, and take 30 s.
    "torchrun": [*NO_STORE, SCRIPTS / "torchrun"],
    "ft_launcher": [*NO_STORE, SCRIPTS / "ft_launcher", "--ignore-missing-fault-tol-cfg"],
}

# The limit: no launcher, and a parent that knows at once when to start the ranks again.
FORKER = """
import gc, os, runpy, signal, sys, torch, torch._dynamo
gc.freeze()
for port in sys.argv[2:]:
    children = []
    for rank in "01":
        os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        children.append(os.fork() or runpy.run_path(sys.argv[1], run_name="__main__"))
    os.wait()
    for pid in children:
        try: os.kill(pid, signal.SIGKILL)
        except ProcessLookupError: pass
    os.wait()
"""


def commands(system, spares, script):
    if system == "fork":
        return [[sys.executable, "-c", FORKER, script, str(next(PORTS)), str(next(PORTS))]]
    flags = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=job"]
    flags.append(f"--rdzv-endpoint=127.0.0.1:{next(PORTS)}")
    return [[*LAUNCHERS[system], *flags, script]] * (2 + spares)


def first_start(launcher):
    """Seconds until both ranks of one node have stepped, and the MiB of the store's process."""
    command = [*launcher, "--standalone", "--nproc-per-node=2", DDP]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRON, **streams) as process,
    ):
        ranks = set()
        while len(ranks) < 2:
            ranks.add(process.stdout.readline().split()[1])
        seconds = time.monotonic() - began
        stores = [pid for pid in family(process.pid) if _is_the_store(pid)]
        mib = sum(map(resident_kib, stores)) / 1024
        process.terminate()
    return seconds, mib


def _is_the_store(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"hook/store.py\0")


class Training:
    def __init__(self, system, spares=0, script=DDP):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._launchers = []
        with self._log.open("ab") as log:
            for command in commands(system, spares, script):
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self._launchers.append(
                    subprocess.Popen(
                        command, cwd=self._folder.name, env=os.environ | ENVIRON, **streams
                    )
                )
                time.sleep(1)  # So that the first leads, and the last is the spare.
        self._wait_for(lambda: len(self._first_steps()) == 2)
        warm = rf"the next start is warm: .*{LAST_IMPORTS[script]}.* in (\d+) MiB"
        if system in ("warm", "warm, no store", "preloaded"):
            # The first attempt does not wait for its standbys, so only the later ones say this.
            self._wait_for(lambda: len(re.findall(warm, self._log.read_text())) >= 2 + spares)
        self.warm_mib = max(map(int, re.findall(warm, self._log.read_text())), default=0)
        time.sleep(SETTLE_SECONDS)

    def _first_steps(self):
        """For each pid that has stepped, its rank and the time at which it first did."""
        steps = re.findall(r"stepped (\d) (\d+) (\S+)\n", self._log.read_text())
        return {int(pid): (int(rank), float(at)) for rank, pid, at in reversed(steps)}

    def _wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the job is stuck:\n{self._log.read_text()[-4000:]}")
            time.sleep(0.5)

    def seconds_until_next_step(self, whole_node=False):
        """Kill the process of RANK 1, or all of its node's. Both ranks must have stepped again."""
        old = self._first_steps()
        [child] = [pid for pid, (rank, _) in old.items() if rank == 1]
        [node] = [pids for each in self._launchers if child in (pids := family(each.pid))]
        began = time.monotonic()
        for pid in node if whole_node else [child]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(1)  # Stay off the cores meanwhile.
        self._wait_for(lambda: len(self._first_steps()) >= 4)
        return max(at for _, at in self._first_steps().values()) - began

    def close(self):
        for pid in [pid for launcher in self._launchers for pid in family(launcher.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for launcher in self._launchers:
            launcher.wait()
        self._folder.cleanup()
