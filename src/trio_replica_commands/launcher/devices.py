"""This machine's CPUs and GPUs: how many children they make room for, and which each child gets.

PyTorch knows every vendor's devices, but it is large and the launcher may not have it. So we ask
the children's Python, in a process of its own.
"""

import itertools
import logging
import math
import os
import re
import shutil
import subprocess
import sys

from trio_replica import printable

from .cgroups import cpu_quota

logger = logging.getLogger("trio_replica.run")

MAX_NPROC = 1024

_PATIENCE_SECONDS = 120  # Importing PyTorch from a shared file system can be this slow.

_COUNT_ACCELERATORS = """
import torch
print(torch.accelerator.is_available() and torch.accelerator.device_count())
"""
_COUNT_DEVICES_OF_KIND = """
import sys, torch
print(torch.get_device_module(sys.argv[1]).device_count())
"""
# PyTorch has no public call for this. Its own choice is the one that torchrun would make.
# The call takes only keywords, and 2.14 renamed one of them.
_CHOOSE_CPUS = """
import inspect, sys
from torch.numa.binding import AffinityMode, NumaOptions, _get_logical_cpus_to_bind_to as choose
options = NumaOptions(affinity_mode=AffinityMode(sys.argv[1]))
keyword = "gpu_index" if "gpu_index" in inspect.signature(choose).parameters else "device_index"
chosen = [choose(**{keyword: index}, numa_options=options) for index in range(int(sys.argv[2]))]
print(";".join(",".join(map(str, sorted(cpus))) for cpus in chosen))
"""


class _NoAnswer(Exception):
    """A program that we asked has failed. The message is its last line."""


def count_processes(text: str, python: str) -> int:
    """Read `--nproc-per-node`."""
    text = text.strip()
    if text.isdecimal() and 1 <= int(text) <= MAX_NPROC:
        return int(text)
    if text == "cpu":
        return _count_cpus()
    if text == "auto":
        return _count_gpus(python) or _count_cpus()
    if text == "gpu":
        if gpus := _count_gpus(python):
            return gpus
        raise ValueError("found no GPU; give a number, or auto")
    usage = f"give 1 to {MAX_NPROC}, auto, cpu or gpu"
    if not re.fullmatch("[a-z]{1,3}pu|cuda|mlu|mtia|musa", text):
        raise ValueError(f"{usage}, or a PyTorch device such as xpu, not {text!a}")
    try:
        if devices := _number_from(_ask(python, "-c", _COUNT_DEVICES_OF_KIND, text)):
            return devices
    except _NoAnswer as error:
        raise ValueError(f"{usage}; PyTorch could not count {text!a}: {error}") from None
    raise ValueError(f"found no {text} device; give a number, or auto")


def _count_cpus() -> int:
    # A cpuset shows in the affinity. A quota does not: it only slows those who exceed it.
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if (quota := cpu_quota()) <= cpus - 1:
        logger.info(
            f"counting {math.ceil(quota)} of {cpus} CPUs, since the cgroup's quota is {quota:g}"
        )
        cpus = math.ceil(quota)
    return min(cpus, MAX_NPROC)


def _count_gpus(python: str) -> int:
    try:
        return _number_from(_ask(python, "-c", _COUNT_ACCELERATORS))
    except _NoAnswer:
        pass  # The command may have nothing to do with PyTorch.
    if (visible := _visible_gpus()) is not None:
        return len(visible)
    try:
        return len(re.findall(r"^GPU ", _ask("nvidia-smi", "-L"), re.MULTILINE))
    except _NoAnswer:
        return 0


def _visible_gpus() -> list[str] | None:
    """As CUDA reads the list: it ends at an entry such as -1, or Slurm's NoDevFiles."""
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = map(str.strip, text.split(","))
    return list(itertools.takewhile(re.compile("[0-9]|GPU-|MIG-").match, entries))


def one_gpu_each(nproc: int) -> tuple[str, ...]:
    """Each child's CUDA_VISIBLE_DEVICES, under `--virtual-local-rank`."""
    if (visible := _visible_gpus()) is None:
        return tuple(map(str, range(nproc)))
    if len(visible) < nproc:
        raise ValueError(
            f"{nproc} children need a GPU each, but CUDA_VISIBLE_DEVICES names {len(visible)}; "
            "lower --nproc-per-node"
        )
    return tuple(visible[:nproc])


def cpus_near_gpus(mode: str, nproc: int, python: str) -> tuple[str, ...]:
    """Each child's CPUs under `--numa-binding`, as lists for `taskset`."""
    if not shutil.which("taskset"):
        raise ValueError("binding needs the program taskset; install util-linux")
    try:
        answer = _ask(python, "-c", _CHOOSE_CPUS, mode, str(nproc))
    except _NoAnswer as error:
        raise ValueError(
            f"the children's PyTorch could not say which CPUs are near each GPU ({error}); "
            "leave it out, or start the command with numactl"
        ) from None
    lists = tuple(answer.splitlines()[-1].split(";"))
    if len(lists) != nproc or not all(re.fullmatch("[0-9,]+", cpus) for cpus in lists):
        raise ValueError("a GPU is near none of the CPUs that we may use; leave it out")
    return lists


def _number_from(answer: str) -> int:
    last_word = answer.split()[-1]  # Libraries may print warnings before it.
    return int(last_word) if last_word.isdecimal() else 0


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _NoAnswer(f"no answer in {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        raise _NoAnswer(f"cannot run {command[0]!a}: {error.strerror}") from None
    if done.returncode == 0 and (answer := done.stdout.decode(errors="replace").strip()):
        return answer
    complaint = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise _NoAnswer(printable(complaint[:300]) or f"no answer, and exit code {done.returncode}")
