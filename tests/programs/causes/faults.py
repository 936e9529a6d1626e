"""What can go wrong in the scripts, and what a true account of each fault must hold."""

import enum
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")


class Truth(enum.Enum):
    ONE_RANK = "the job fails, and the culprit is to blame"
    EVERY_RANK = "the job fails, and no host is to blame"
    HEALTHY = "the job succeeds, and nobody is named"
    SLOW = "the job succeeds, and the culprit is named as slow"


@dataclass(frozen=True)
class Fault:
    name: str  # As the script takes it.
    title: str
    script: str = "train.py"
    truth: Truth = Truth.ONE_RANK
    flags: tuple[str, ...] = ()  # For our launcher.
    exit_code: int | None = 1  # Of every node. `None` allows any failure on which they agree.
    words: str = ""  # A pattern for what must be said of the culprit.
    code: str = ""  # The statement to point at, if a launcher can know it.
    code_file: str = ""  # Where that statement is, if not in the script.
    decoy: str = ""  # Harmless words that some RANK writes, and that the account must not quote.
    symptom: str = ""  # A pattern that some other RANK writes, if the fault went as it should.

    @property
    def ends_the_job(self):
        return self.truth in (Truth.ONE_RANK, Truth.EVERY_RANK)

    @property
    def place(self):
        """The file and line of `code`."""
        file = self.code_file or self.script
        lines = enumerate((SCRIPTS / file).read_text().splitlines(), 1)
        (number,) = [number for number, line in lines if self.code in line]
        return file, number


_ERROR = {"words": "ValueError: bad batch at step 5", "code": "raise ValueError"}
_HANG = {"flags": ("--hang-timeout=3",)}
_NO_EXIT = {"flags": ("--grace=2",), "exit_code": None}
_WAITS_FOR_BATCH = {"words": "fetch_the_batch", "code": "batch_is_ready.wait"}
_LOST_PEER = "(closed|reset) by peer|Broken pipe"
_HANDLED = "the metrics server is busy"

_CRASHES = [
    Fault("exception", "An exception", **_ERROR),
    Fault("slow-cleanup", "An exception, then 2 s of cleanup", symptom=_LOST_PEER, **_ERROR),
    Fault(
        "after-handled",
        "The same, just after another RANK's handled error",
        decoy=_HANDLED,
        symptom=_LOST_PEER,
        **_ERROR,
    ),
    Fault(
        "logged",
        "An error logged to stdout, then 2 s of cleanup",
        "endings.py",
        decoy="warmup_ratio is deprecated",
        symptom=_LOST_PEER,
        **_ERROR,
    ),
    Fault("printed", "An error printed before `sys.exit`", "endings.py", words="bad batch at step"),
    Fault("recorded", "An error under `@record`", "endings.py", **_ERROR),
    Fault(
        "helper",
        "An error in a helper process",
        "helper.py",
        words="ValueError: no room for the cache",
        code="raise ValueError",
    ),
    Fault("exit-handler", "An error, then `atexit` blocks", "endings.py", **_NO_EXIT, **_ERROR),
    Fault("thread", "An error, then a thread blocks", "endings.py", **_NO_EXIT, **_ERROR),
    Fault(
        "nan",
        'Every RANK raises "loss is NaN"',
        truth=Truth.EVERY_RANK,
        words="FloatingPointError: loss is NaN",
        code="raise FloatingPointError",
        code_file="model.py",
    ),
    Fault("early-exit", "An early exit with 0", words=r"exited with (code )?0\b"),
    Fault("sigkill", "SIGKILL", exit_code=137, words="SIGKILL"),
    Fault("segfault", "A segmentation fault", exit_code=139, words="SIGSEGV", code="memset"),
]

_HANGS = [
    Fault("deadlock", "A deadlock in Python", code="cache_lock.acquire", **_HANG),
    Fault(
        "gloo-timeout",
        "The same, ended by gloo's timeout",
        code="cache_lock.acquire",
        symptom="Timed out waiting",
    ),
    Fault("event", "A wait for an `Event`", **_WAITS_FOR_BATCH, **_HANG),
    Fault("gil", "A sleep in C that holds the GIL", code=".sleep(3600)", **_HANG),
    Fault("sigstop", "SIGSTOP", words="stopped", **_HANG),
    # The culprit stays one all_reduce behind, so it reaches the barrier while the rest still wait.
    Fault("skip", "A skipped collective", code="dist.barrier", code_file="model.py", **_HANG),
    Fault("worker", "A deadlock in a worker process", "worker.py", code=".acquire", **_HANG),
    Fault("backward", "A hang in `backward`", "backward.py", code="loss.backward", **_HANG),
    Fault("subgroups", "A hang across two groups", "subgroups.py", code="ready.wait", **_HANG),
]

# JAX takes SIGTERM for a notice of preemption and carries on, so its RANKs use all of --grace.
_JAX = [
    Fault("jax-exception", "JAX: an exception", "on_jax.py", **_NO_EXIT, **_ERROR),
    Fault(
        "jax-frozen",
        'JAX: SIGSTOP, and "another task died"',
        "on_jax.py",
        words="stopped",
        symptom="another task died",
        **_NO_EXIT,
    ),
]

_NCCL = [
    Fault(
        "nccl-watchdog",
        "NCCL, replayed: a hang, and the watchdog aborts",
        "on_nccl.py",
        exit_code=None,
        decoy=_HANDLED,
        symptom="Watchdog caught collective operation timeout",
        **_WAITS_FOR_BATCH,
    ),
    Fault(
        "nccl-remote",
        'NCCL, replayed: an error, and "closed by remote peer"',
        "on_nccl.py",
        symptom="Connection closed by remote peer",
        **_ERROR,
    ),
    Fault(
        "nccl-timeout",
        'NCCL, replayed: a hang, and "operation timed out"',
        "on_nccl.py",
        symptom="NCCL operation timed out",
        **_WAITS_FOR_BATCH,
    ),
    Fault(
        "nccl-record",
        "NCCL, replayed: a hang, and only the flight record",
        "on_nccl.py",
        **_WAITS_FOR_BATCH,
        **_HANG,
    ),
]

_SUCCEEDS = {"script": "healthy.py", "exit_code": 0}
_LIVE = [
    Fault("slow", "One RANK is three times slower", truth=Truth.SLOW, **_SUCCEEDS),
    Fault("evaluation", "Healthy: a long evaluation", truth=Truth.HEALTHY, **_SUCCEEDS),
    Fault("checkpoint", "Healthy: a slow checkpoint", truth=Truth.HEALTHY, **_SUCCEEDS),
    Fault("handled", "Healthy: a handled error", truth=Truth.HEALTHY, decoy=_HANDLED, **_SUCCEEDS),
]

FAULTS = {fault.name: fault for fault in [*_CRASHES, *_HANGS, *_JAX, *_NCCL, *_LIVE]}
