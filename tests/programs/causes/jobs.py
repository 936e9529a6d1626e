"""Run a script on three launchers, ours or torchrun's, and keep what each of them said."""

import contextlib
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import trio

from tests.commands.launcher.harness import PATIENCE, open_lab
from tests.programs.causes.faults import SCRIPTS, Fault

NODES = 3
_STARTUP = 300  # Several jobs may be importing torch at once, on a slow machine.
_LOOK_AFTER = 2  # Seconds of a live job's episode before `status --stacks` is started.

_ENVIRON = {
    # A warning is output, and would start the hang timer while other RANKs still import torch.
    "PYTHONWARNINGS": "ignore",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "GLOO_SOCKET_IFNAME": "lo",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Run:
    fault: Fault
    culprit: int  # One RANK runs on each node, so this is also its node.
    logs: list[str]  # Each node's standard error.
    outputs: list[str]  # Each node's standard output.
    exit_codes: list[int | None]  # `None` for a node that was still running when we gave up.
    seconds: float | None  # From the fault to the last node's exit, if both came.
    status: str = ""  # What `status --stacks --json` printed, for a fault that ends no job.


async def run_ours(fault, culprit):
    async with _open_job(fault, culprit) as job:
        for node in range(NODES):
            place = [f"--addr={job.lab.addr}", f"--rank={node}"]
            await job.start_node(["trio_replica", "run", *place, *fault.flags])
        await job.wait_for_fault()
        status = "" if fault.ends_the_job else await job.look()
        return await job.finish(PATIENCE, status)


async def run_torchrun(fault, culprit, *, patience):
    async with _open_job(fault, culprit) as job:
        host, port = job.lab.addr.split(":")
        job.environ["COORDINATOR_PORT"] = str(job.lab.reserve_port())
        for node in range(NODES):
            place = [f"--master-addr={host}", f"--master-port={port}", f"--node-rank={node}"]
            await job.start_node(["torch.distributed.run", *place])
        await job.wait_for_fault()
        return await job.finish(patience)


@contextlib.asynccontextmanager
async def _open_job(fault, culprit):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
        async with open_lab() as lab:
            try:
                yield _Job(lab, Path(folder), fault, culprit)
            finally:
                for process in lab.processes:
                    if process.running:
                        _kill_descendants(process.pid)


class _Job:
    """The nodes of one run. `scripts/plan.py` is the other end of "began" and "looked"."""

    def __init__(self, lab, folder, fault, culprit):
        self.lab = lab
        self.environ = _ENVIRON | {"TMPDIR": str(folder), "XDG_CONFIG_HOME": str(folder)}
        self._folder = folder
        self._began = folder / "began"
        self._fault = fault
        self._culprit = culprit
        self._nodes = []

    async def start_node(self, launcher):
        script = [self._fault.script, self._fault.name, self._culprit]
        command = [sys.executable, "-m", *launcher, f"--nnodes={NODES}", *script]
        self._nodes.append(await self.lab.spawn(command, env=self.environ, cwd=self._folder))

    async def wait_for_fault(self):
        def is_too_late():
            return not all(node.running for node in self._nodes)

        await _wait(lambda: self._began.exists() or is_too_late(), _STARTUP)

    async def look(self):
        """Ask for the stacks in the middle of the episode, and only then let the episode end."""
        await trio.sleep(_LOOK_AFTER)
        arguments = ["--stacks", "--json", "--timeout=30", self.lab.addr]
        status = await self.lab.cli("status", *arguments, env=self.environ)
        code = await _exit_code(status, PATIENCE)
        (self._folder / "looked").touch()
        return status.out if code == 0 else status.out + status.err

    async def finish(self, patience, status=""):
        nodes = self._nodes
        has_ended = await _wait(lambda: not any(node.running for node in nodes), patience)
        seconds = None
        if has_ended and self._began.exists():
            seconds = time.time() - self._began.stat().st_mtime
        codes = [None if node.running else await _exit_code(node, 10) for node in nodes]
        logs, outputs = [node.err for node in nodes], [node.out for node in nodes]
        return Run(self._fault, self._culprit, logs, outputs, codes, seconds, status)


async def _exit_code(process, seconds):
    """`None` if it runs on, or has left behind something that holds its output open."""
    with trio.move_on_after(seconds):
        return await process.exit_code(patience=float("inf"), may_crash=True)
    return None


async def _wait(condition, seconds):
    with trio.move_on_after(seconds):
        while not condition():  # noqa: ASYNC110 (a new file gives no event)
            await trio.sleep(0.05)
    return condition()


def _kill_descendants(pid):
    """The lab is about to kill this launcher, and torchrun's children would outlive it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
