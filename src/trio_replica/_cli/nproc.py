"""`--nproc-per-node`: a number, or as many as this machine has GPUs or CPUs."""

import os
import re
import subprocess
import sys

from trio_replica._launcher.placement import MAX_NPROC


def count_processes(text: str, python: str) -> int:
    text = text.strip()
    if text.isdecimal() and 1 <= int(text) <= MAX_NPROC:
        return int(text)
    if text not in ("auto", "cpu", "gpu"):
        raise ValueError(f"--nproc-per-node takes 1 to {MAX_NPROC}, auto, cpu or gpu, not {text!a}")
    if text != "cpu" and (gpus := _count_gpus(python)):
        return gpus
    if text == "gpu":
        raise ValueError("--nproc-per-node gpu found no GPU; give a number, or auto")
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _count_gpus(python: str) -> int:
    """Ask the children's PyTorch, which knows every vendor, and failing that, NVIDIA's tool."""
    count = "import torch; a = torch.accelerator; print(a.is_available() and a.device_count())"
    if (answer := _output_of([python, "-c", count])) is not None:
        last_word = answer.split()[-1]
        return int(last_word) if last_word.isdecimal() else 0
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(re.findall(r"[^,\s]+", re.split(r"(?:^|,)\s*-", visible)[0]))  # -1 ends it.
    return len(re.findall(r"^GPU ", _output_of(["nvidia-smi", "-L"]) or "", re.MULTILINE))


def _output_of(command: list[str]) -> str | None:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip() or None
