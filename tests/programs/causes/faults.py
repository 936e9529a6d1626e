"""The faults that `train.py` can have, and what a true account of each must hold."""

from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("train.py")


@dataclass(frozen=True)
class Fault:
    name: str  # As the script takes it.
    title: str
    hangs: bool = False
    exit_code: int = 1
    words: str = ""  # What must be said of the culprit.
    code: str = ""  # The script's statement to point at, if a launcher can know it.

    @property
    def line(self):
        lines = enumerate(SCRIPT.read_text().splitlines(), 1)
        (number,) = [number for number, line in lines if self.code in line]
        return number


_ERROR = {"words": "ValueError: bad batch at step 5", "code": "raise ValueError"}
_ALL = [
    Fault("exception", "An exception", **_ERROR),
    Fault("slow-cleanup", "An exception, then 2 s of cleanup", **_ERROR),
    Fault("sigkill", "SIGKILL", exit_code=137, words="SIGKILL"),
    Fault("segfault", "A segmentation fault", exit_code=139, words="SIGSEGV", code="memset"),
    Fault("deadlock", "A deadlock in Python", hangs=True, code="cache_lock.acquire"),
    Fault("gil", "A sleep in C that holds the GIL", hangs=True, code=".sleep(3600)"),
    Fault("sigstop", "SIGSTOP", hangs=True, words="stopped"),
    # The culprit stays one all_reduce behind, so it reaches the barrier while the rest still wait.
    Fault("skip", "A skipped collective", hangs=True, code="dist.barrier"),
]
FAULTS = {fault.name: fault for fault in _ALL}
