"""Where things are under `--log-dir`. These functions block, so they are called in a thread.

    DIR/NAME_TIME/attempt_0/rank_3/stdout.log    a folder for each run, which all its nodes share

Nodes may share DIR and do all of this at the same moment, so each step can be done twice.
"""

import os
import re
import time
from pathlib import Path

from ..placement import Placement


def attempt_folder(log_dir: str, placement: Placement) -> Path:
    name = re.sub(r"[^\w-]", "_", placement.name, flags=re.ASCII)[:64].lstrip("-") or "run"
    seconds, microseconds = divmod(placement.run_started, 1_000_000)
    started = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{microseconds:06}"
    return Path(log_dir, f"{name}_{started}", f"attempt_{placement.attempt}").absolute()


def rank_folder(attempt: Path, rank: int) -> Path:
    return attempt / f"rank_{rank}"


def make_rank_folders(attempt: Path, ranks: range) -> None:
    for rank in ranks:
        rank_folder(attempt, rank).mkdir(parents=True, exist_ok=True)


def open_log(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
