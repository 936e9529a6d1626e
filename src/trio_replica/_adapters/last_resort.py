"""Ending a process whose body is stuck, so that its last words name the true cause."""

import contextlib
import os
import sys
import threading
import traceback
from typing import NoReturn

from trio_replica import RankLost

_PRINTING_SECONDS = 5


def end_process(loss: RankLost, seconds: float, trio_thread: int) -> NoReturn:
    try:
        report = _describe(loss, seconds, trio_thread)
        # Printing can hang too: on a full pipe, or on a lock that the stuck thread holds.
        printer = threading.Thread(target=_print, args=(report,), daemon=True)
        printer.start()
        printer.join(_PRINTING_SECONDS)
    finally:
        os._exit(1)


def _describe(loss: RankLost, seconds: float, trio_thread: int) -> str:
    lines = [
        f"trio-replica: the body is still inside its block {seconds:g} s after a loss "
        "(exit_after), so this process ends now.\n"
    ]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident not in (threading.get_ident(), trio_thread):  # Ours would only be noise.
            lines.append(f"\nThread {names.get(ident, ident)!r} (most recent call last):\n")
            lines += traceback.format_stack(frame)
    return "".join([*lines, f"\ntrio_replica.RankLost: {loss}\n"])


def _print(report: str) -> None:
    # Not through sys.stderr, whose lock may be held. Then what the program has printed is saved.
    unwritten = report.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while unwritten:
            unwritten = unwritten[os.write(2, unwritten) :]
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
