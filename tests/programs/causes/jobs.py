"""Run `train.py` on four launchers, ours or torchrun's, and keep what each of them said."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import trio

from tests.launcher.harness import PATIENCE, open_lab
from tests.programs.causes.faults import SCRIPT, Fault

NODES = 4
HANG_TIMEOUT = 3
_STARTUP = 600  # Several jobs may be importing torch at once, on a slow machine.

# A warning is output, and would start the hang timer while other RANKs still import torch.
_ENVIRON = {"PYTHONWARNINGS": "ignore", "TORCH_CPP_LOG_LEVEL": "ERROR", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Run:
    fault: Fault
    culprit: int
    logs: list[str]  # Each node's standard error.
    exit_codes: list[int | None]  # `None` for a node that was still running when we gave up.
    seconds: float | None  # From the fault to the last node's exit, if both came.


async def run_ours(fault, culprit, *, hang_timeout=HANG_TIMEOUT, gloo_timeout=None):
    def launcher(node, addr):
        command = ["trio_replica", "run", f"--addr={addr}", f"--rank={node}"]
        return command + ([f"--hang-timeout={hang_timeout}"] if hang_timeout else [])

    script_options = [f"--gloo-timeout={gloo_timeout}"] if gloo_timeout else []
    return await _run(launcher, fault, culprit, script_options, PATIENCE + (hang_timeout or 0))


async def run_torchrun(fault, culprit, *, patience):
    def launcher(node, addr):
        host, port = addr.split(":")
        master = [f"--master-addr={host}", f"--master-port={port}"]
        return ["torch.distributed.run", *master, f"--node-rank={node}"]

    return await _run(launcher, fault, culprit, [], patience)


async def _run(launcher, fault, culprit, script_options, patience):
    with tempfile.TemporaryDirectory() as folder:
        stamp = Path(folder, "stamp")
        shutil.copy(SCRIPT, folder)
        script = [SCRIPT.name, fault.name, culprit, f"--stamp={stamp}", *script_options]
        environ = _ENVIRON | {"TMPDIR": folder, "XDG_CONFIG_HOME": folder}
        async with open_lab() as lab:
            try:
                for node in range(NODES):
                    command = [sys.executable, "-m", *launcher(node, lab.addr), f"--nnodes={NODES}"]
                    await lab.spawn([*command, *script], env=environ, cwd=folder)
                nodes = lab.processes
                await _wait(lambda: stamp.exists() or not all(n.running for n in nodes), _STARTUP)
                ended = await _wait(lambda: not any(n.running for n in nodes), patience)
                seconds = _age(stamp) if ended else None
                codes = [None if node.running else await node.exit_code() for node in nodes]
                return Run(fault, culprit, [node.err for node in nodes], codes, seconds)
            finally:
                for node in lab.processes:
                    if node.running:
                        _kill_children(node.pid)


def _age(file):
    return time.time() - file.stat().st_mtime if file.exists() else None


async def _wait(condition, seconds):
    with trio.move_on_after(seconds):
        while not condition():  # noqa: ASYNC110 (a new file gives no event)
            await trio.sleep(0.05)
    return condition()


def _kill_children(pid):
    """The lab is about to kill this launcher, and torchrun's children would outlive it."""
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for child in listing.read_text().split():
                os.kill(int(child), signal.SIGKILL)
