"""Where things are under `--log-dir`. These functions block, so they are called in a thread.

    DIR/NAME_TIME/attempt_0/rank_3/stdout.log    a folder for each run, which all its nodes share
    DIR/attempt_0 -> NAME_TIME/attempt_0         the path of release 0.1.0, for the newest run

Nodes may share DIR and do all of this at the same moment, so each step can be done twice.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from ..placement import Placement

_OUR_LINK = re.compile(r"([^/]+_\d{8}-\d{6}-\d{6})/attempt_\d+")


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


def link_as_newest(attempt: Path) -> Path | None:
    """Point `DIR/attempt_N` at `attempt`, or else return that path, to be written as well.

    It cannot be a link if a real folder is in the way, or if the file system has no links.
    """
    run = attempt.parent
    link = run.parent / attempt.name
    if attempt.name == "attempt_0":
        for other in run.parent.glob("attempt_*"):
            if other != link and _run_of(other) not in (None, run.name):
                with suppress(OSError):  # An earlier run had more attempts than we have had.
                    other.unlink()
    if os.path.lexists(link) and _run_of(link) is None:
        return link
    new_link = attempt / f".link-{os.urandom(8).hex()}"
    try:
        new_link.symlink_to(f"{run.name}/{attempt.name}")
        new_link.replace(link)
    except OSError:
        with suppress(OSError):
            new_link.unlink()
        # Another user's link in a sticky folder leads to their run, which is no place for ours.
        return None if _run_of(link) else link
    return None


def _run_of(link: Path) -> str | None:
    """The run that `link` leads to, if it is a link that a launcher made."""
    try:
        match = _OUR_LINK.fullmatch(os.readlink(link))
    except OSError:
        return None
    return match[1] if match else None


def open_log(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
