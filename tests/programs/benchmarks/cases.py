"""What is measured. Each case yields `(work, unit, system, value)`, taking systems in turn.

Every process that runs ranks collects its garbage once before it starts. A process that runs many
ranks then turns the collector off, for either system, and its ranks share one list of who is
missing.
"""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import trio

from tests.programs.benchmarks.crowd import Crowd, resident_kib
from tests.programs.benchmarks.launchers import SCRIPTS, Job
from tests.programs.benchmarks.recovery import NO_STORE, OURS, TRAINER, Training, first_start
from tests.programs.benchmarks.streams import PLAYERS
from tests.programs.benchmarks.values import LISTS
from trio_replica import RankLost, open_replica
from trio_replica.testing import open_simulation, run

US = "trio-replica"
SIZES = (64, 256, 1024, 4096, 16_384)
GATHER_SIZES = (4096, 16_384)
REST_SECONDS = 10
UNREAD_SECONDS = (10, 10)
FOUR = [[0], [1], [2], [3]]
RECOVERY = "`kill -9` of a rank, until the next step, with `--warm`"
TAKEOVER = "`kill -9` of a whole node, until a warm spare has stepped"
STORELESS = "without the store"
RECOVERERS = {
    US: "warm",
    STORELESS: "warm, no store",
    "without `--warm`": "cold",
    "torchrun": "torchrun",
    "ft_launcher": "ft_launcher",
    "a bare fork": "fork",
}


def recovery(rounds):
    """From the kill until both ranks of `ddp.py` have stepped again, under the same c10d line.

    The kill comes 3 s after the first step, or after the standbys are ready. The peers run with
    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, without which torchrun's restart can take 30 s. The warm
    spare has `--preload torch,torch._dynamo`.
    """
    for _ in range(rounds):
        for system, launcher in RECOVERERS.items():
            with closing(Training(launcher)) as job:
                yield RECOVERY, "s", system, job.seconds_until_next_step()
                if system == US:
                    yield "Memory of `--warm`, per child", "MiB", US, job.warm_mib
        for system, launcher in (US, "preloaded"), ("without `--preload`", "cold"):
            with closing(Training(launcher, spares=1)) as job:
                yield TAKEOVER, "s", system, job.seconds_until_next_step(whole_node=True)


def store(rounds):
    """`ddp.py` under `--standalone --nproc-per-node 2`.

    Memory is the resident size, which counts the libraries that the store shares with the children.
    """
    starters = {US: OURS, STORELESS: [*NO_STORE, *OURS], "torchrun": [SCRIPTS / "torchrun"]}
    for _ in range(rounds):
        for system, launcher in starters.items():
            seconds, mib = first_start(launcher)
            yield "One node of two children, spawn until the first step", "s", system, seconds
            if mib:
                yield "Memory of the store's process", "MiB", system, mib


def trainer(rounds):
    """As `recovery`, with a script for Trainer that resumes from its last checkpoint."""
    work = "`kill -9` of a rank, until Trainer's next step, with `--warm`"
    for _ in range(rounds):
        for system in US, "without `--warm`", "torchrun":
            with closing(Training(RECOVERERS[system], script=TRAINER)) as job:
                yield work, "s", system, job.seconds_until_next_step()
                if job.warm_mib:
                    yield "Memory of `--warm`, per child of Trainer", "MiB", US, job.warm_mib


def launchers(rounds):
    """Four nodes of ours or of a static torchrun, or one `mpirun -n 4`, all at their defaults.

    Each child is a shell that prints and sleeps. Memory is the sum of the resident sizes of all but
    the children.
    """
    for turn in range(rounds):
        for system in (US, "torchrun", "mpirun"):
            with closing(Job(system)) as job:
                yield "Four launchers, spawn until all children run", "s", system, job.start_seconds
                yield "Memory per launcher, with its helpers", "MiB", system, job.mib_per_launcher
                if system != "torchrun" or turn == 0:  # Waiting it out once is enough.
                    seconds = job.seconds_until_gone(signal.SIGKILL)
                    yield "`kill -9` of one child of four, until all is gone", "s", system, seconds


def hook(rounds):
    """One RANK under the launcher. A sample is the mean of 4,000 steps, or of 100,000 prints."""
    script = Path(__file__).with_name("steps.py")
    for _ in range(3 * rounds):
        for system, flags in (US, []), ("with `--no-stacks`", ["--no-stacks"]):
            with tempfile.TemporaryFile() as output:
                command = [sys.executable, "-m", "trio_replica", "run", *flags, script]
                subprocess.run(command, stdout=output, stderr=subprocess.DEVNULL, check=True)
                output.seek(0)
                step, line = map(float, output.readlines()[-1].split())
            yield "A small DDP training step", "µs", system, step
            yield "A `print` to a file, unbuffered", "µs", system, line


def kill(rounds):
    """From the signal until the last of the other three processes has left its block."""
    for _ in range(rounds):
        for system in (US, "bare trio"):
            with closing(Crowd(system, FOUR)) as crowd:
                crowd.play("hold")
                time.sleep(0.2)
                ms = crowd.signal_last(signal.SIGKILL) * 1000
                yield (
                    "`kill -9` of one rank of four, until every block has raised",
                    "ms",
                    system,
                    ms,
                )


def freeze(rounds):
    """As `kill`, with SIGSTOP."""
    for _ in range(rounds):
        with closing(Crowd(US, FOUR)) as crowd:
            # Right after assembly is near the worst case: the victim has only just spoken.
            crowd.play("hold")
            seconds = crowd.signal_last(signal.SIGSTOP)
            yield "A frozen rank of four, until every block has raised", "s", US, seconds


def barriers(rounds):
    """Forked, warm processes, with the leader already listening.

    Assembly runs from releasing the workers until the last is in. Then 3,200 barriers are timed, or
    100 with 64 processes, after 20 that are not. TCPStore's barrier is `add`, `set` and `wait`.
    """
    for size in 2, 64:
        alone = [[rank] for rank in range(size)]
        with ExitStack() as stack:
            crowds = {
                system: stack.enter_context(closing(Crowd(system, alone, "fork")))
                for system in (US, "with a secret", "bare trio", "TCPStore")
            }
            for turn in range(-1, 2 * rounds):
                for system, crowd in crowds.items():
                    assembly, barrier = crowd.play("barriers"), crowd.hear()[0]
                    if turn >= 0:  # The first turn warms up.
                        who = f"{size} ranks, a process each"
                        yield f"Barrier, {who}", "ms", system, barrier * 1000
                        yield f"Assembly, {who}", "ms", system, assembly * 1000


def channels(rounds):
    """Each worker sends 4,000 reports of two numbers, or a lone one 40,000.

    They are timed from the workers' release until the leader has received the last. Then the
    workers send without end to a leader that does not read, and memory is the sum of all resident
    sizes.
    """
    alone = [[rank] for rank in range(64)]
    for _ in range(rounds):
        for system in PLAYERS:
            # The fork server has imported torch already, so that is not timed.
            start = "forkserver" if "TCPStore" in system else "fork"
            with closing(Crowd(system, alone[:2], start)) as crowd:
                crowd.play("stream")
                [rate] = crowd.hear(crowd.pipes[:1])
                yield "Reports from one worker to the leader", "a second", system, rate
        for system in (US, "bare trio"):
            with closing(Crowd(system, alone, "fork")) as crowd:
                crowd.play("stream")
                [rate] = crowd.hear(crowd.pipes[:1])
                yield "Reports from 63 workers to the leader", "a second", system, rate
        with closing(Crowd(US, alone, "fork")) as crowd:
            pids = [process.pid for process in crowd.processes]
            crowd.play("unread stream")
            sizes = [sum(map(resident_kib, pids)) / 1024]
            for seconds in UNREAD_SECONDS:
                time.sleep(seconds)
                sizes.append(sum(map(resident_kib, pids)) / 1024)
            first, then = UNREAD_SECONDS
            work = "The same, unread: growth of all 64 processes"
            yield f"{work} in the first {first} s", "MiB", US, sizes[1] - sizes[0]
            yield f"{work} in the next {then} s", "MiB", US, sizes[2] - sizes[1]


def relay(rounds):
    """CPU time for each of 20 broadcasts by rank 1, of 80,000 numbers or 14,359 records."""
    for _ in range(rounds):
        for kind in LISTS:
            with closing(Crowd(US, [[0], [1], [2]])) as crowd:
                crowd.play(kind)
                leader, _, receiver = crowd.hear()
                work = f"The leader's CPU to relay and receive a 560 KB list of {kind}"
                yield work, "ms", US, leader * 1000
                yield work, "ms", "a rank that only receives it", receiver * 1000


def gather(rounds):
    """As `scale`, from a barrier until the last rank has the list.

    The process with many ranks receives each copy, but does not decode it.
    """
    for _ in range(rounds):
        for size in GATHER_SIZES:
            with closing(Crowd(US, [[0], range(1, size), [size]])) as crowd:
                crowd.play("gather")
                [began, *_], ends = zip(*crowd.hear(), strict=True)
                work = f"`all_gather` of an address each, {size:,} workers"
                yield work, "s", US, max(ends) - began
                yield f"{work}: the leader's peak memory", "MiB", US, crowd.leader_peak_mib()


def scale(rounds):
    """The leader is one process, the workers are tasks in a second, and the victim is a third.

    With 16,384 workers our silence timeout is 120 s, since one process cannot send heartbeats for
    so many at the default rate.
    """
    for _ in range(rounds):
        for size in SIZES:
            for system in (US, "bare trio"):
                with closing(Crowd(system, [[0], range(1, size), [size]])) as crowd:
                    before = crowd.leader_cpu_seconds()
                    yield f"Assembly, {size:,} workers", "ms", system, crowd.play("hold") * 1000
                    if size == SIZES[-1]:
                        ms = (crowd.leader_cpu_seconds() - before) * 1000
                        yield "The leader's CPU for that", "ms", system, ms
                    time.sleep(0.2)
                    ms = crowd.signal_last(signal.SIGKILL) * 1000
                    yield f"One loss until all know, {size:,} workers", "ms", system, ms


def rest(rounds):
    """The leader's CPU time over ten seconds at the default settings, and its growth in size.

    Bare trio pings each worker once a second, from a timer in each task.
    """
    for _ in range(rounds):
        for system in (US, "bare trio, pinging"):
            with closing(Crowd(system, [[0], range(1, 1025)])) as crowd:
                leader = crowd.processes[0].pid
                empty = resident_kib(leader)
                crowd.play("hold")
                time.sleep(3)
                before = crowd.leader_cpu_seconds()
                time.sleep(REST_SECONDS)
                share = (crowd.leader_cpu_seconds() - before) / REST_SECONDS * 100
                kib = (resident_kib(leader) - empty) / 1024
                yield "Leader at rest, 1,024 workers: CPU", "% of a core", system, share
                yield "Leader at rest, 1,024 workers: memory", "KiB per worker", system, kib


def simulation(rounds):
    """One whole `trio_replica.testing.run`, with a new seed each time."""

    async def launcher():
        async with open_replica():
            await trio.sleep_forever()

    async def story():
        async with open_simulation(4) as sim:
            nodes = [sim.start(rank, launcher) for rank in range(4)]
            await sim.assembled()
            await trio.sleep(60)
            nodes[2].crash()
            try:
                await nodes[0].wait()
            except RankLost:
                return
            raise AssertionError("the crash went unnoticed")

    for seed in range(10 * rounds):
        began = time.perf_counter()
        run(story, seed=seed)
        ms = (time.perf_counter() - began) * 1000
        yield "Simulated four ranks: assemble, serve 60 s, crash", "ms", US, ms


_ALL = (
    recovery,
    store,
    trainer,
    launchers,
    hook,
    kill,
    freeze,
    barriers,
    channels,
    relay,
    gather,
    scale,
    rest,
    simulation,
)
CASES = {case.__name__: case for case in _ALL}
