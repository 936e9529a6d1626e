"""Keeping a standby out of the running job's way, and undoing that when it becomes the child.

`nice` would be the usual way, but only root can undo it.
"""

import os
import sys
import time
from contextlib import suppress

_SLICE_SECONDS = 0.02
_OUT_OF_MEMORY_SCORE = "/proc/self/oom_score_adj"


class Background:
    def __init__(self) -> None:
        self._score = ""
        self._is_batch = False
        self._slice_began = time.monotonic(), time.process_time()
        with suppress(OSError), open(_OUT_OF_MEMORY_SCORE) as file:
            self._score = file.read()
        _set_score("1000")  # If memory runs out, the kernel takes us and not the job.
        if sys.platform == "linux":
            with suppress(OSError):
                self._is_batch = os.sched_getscheduler(0) == os.SCHED_OTHER
                if self._is_batch:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def pause(self) -> float:
        """Seconds to rest now. There are some only if we have lately had to wait for the CPU."""
        passed = time.monotonic() - self._slice_began[0]
        worked = time.process_time() - self._slice_began[1]
        if worked < _SLICE_SECONDS:
            return 0
        seconds = min(passed, 3 * worked) if passed > 1.25 * worked else 0
        self._slice_began = time.monotonic() + seconds, time.process_time()
        return seconds

    def end(self) -> None:
        _set_score(self._score)
        if sys.platform == "linux" and self._is_batch:
            with suppress(OSError):
                for thread in os.listdir("/proc/self/task"):  # An import may have started some.
                    with suppress(ProcessLookupError):
                        os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))


def _set_score(score: str) -> None:
    with suppress(OSError), open(_OUT_OF_MEMORY_SCORE, "w") as file:
        file.write(score)
