"""Whom do we and torchrun blame for each fault? python -m tests.programs.causes [FAULT...]

Prints a Markdown table, and exits with 1 if any of our nodes gave a wrong or incomplete account.
"""

import argparse
import contextlib
import io
import re
import statistics
import sys
from collections import Counter
from functools import partial
from importlib.metadata import version

import trio

from tests.programs.causes import accounts, jobs
from tests.programs.causes.faults import FAULTS

OURS, TORCHRUN = "trio-replica", "torchrun"
READERS = {OURS: accounts.read_ours, TORCHRUN: accounts.read_torchrun}
COLUMNS = [
    "Fault",
    "Launcher",
    "Every node names the RANK",
    "Its own node does",
    "Nodes that blame another",
    "Fault to last exit",
    "What the next node says",
]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.causes")
    add = parser.add_argument
    add("faults", nargs="*", help=f"any of {', '.join(FAULTS)}; by default, all")
    add("--runs", type=int, default=20, help="of each fault under our launcher")
    add("--torchrun-runs", type=int, default=4, help="of each fault under torchrun")
    add("--jobs", type=int, default=2, help="how many runs may overlap")
    add("--hang-timeout", type=float, default=5, help="our launcher's")
    add("--torchrun-wait", type=float, default=30, help="seconds to wait after the fault")
    options = parser.parse_args()
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    if min(options.runs, options.torchrun_runs) < 0:
        parser.error("a number of runs cannot be negative")
    if min(options.jobs, options.hang_timeout, options.torchrun_wait) <= 0:
        parser.error("--jobs, --hang-timeout and --torchrun-wait must be above 0")
    return options


async def run_all(options):
    """The runs of each fault and launcher. The RANKs take turns at being the culprit."""
    results = {(name, launcher): [] for name in options.faults or FAULTS for launcher in READERS}
    limiter = trio.Semaphore(options.jobs)

    async def run_one(launcher, start):
        run = await start()
        limiter.release()
        results[run.fault.name, launcher].append(run)
        mistakes = accounts.mistakes(run) if launcher == OURS else []
        title = f"{launcher}, {run.fault.name} in RANK {run.culprit}: {duration([run], options)}"
        print(title, *mistakes, *(run.logs if mistakes else []), sep="\n", file=sys.stderr)

    ours = partial(jobs.run_ours, hang_timeout=options.hang_timeout)
    theirs = partial(jobs.run_torchrun, patience=options.torchrun_wait)
    plan = [(OURS, ours, options.runs), (TORCHRUN, theirs, options.torchrun_runs)]
    async with trio.open_nursery() as nursery:
        for launcher, start, count in plan:
            for turn in range(count):
                for name in options.faults or FAULTS:
                    await limiter.acquire()
                    culprit = (turn + 1) % jobs.NODES
                    nursery.start_soon(run_one, launcher, partial(start, FAULTS[name], culprit))
    return results


def duration(runs, options):
    times = [run.seconds for run in runs if run.seconds is not None]
    parts = [f"{statistics.median(times):.1f} s"] if times else []
    if unfinished := len(runs) - len(times):
        parts.append(f"no end in {unfinished} of {len(runs)}")
    return "; ".join(parts)


def typical_words(runs, read):
    """What a node without the culprit says most often, with N for the culprit and M for itself."""
    said = Counter()
    for run in runs:
        node = (run.culprit + 1) % jobs.NODES
        line = read(run.logs[node], run.fault).line
        line = re.sub(r", pid \d+| \(pid: \d+\)| on [^\s:)]+", "", line)
        for number, letter in (run.culprit, "N"), (node, "M"):
            line = re.sub(rf"\b(RANK|rank|node) {number}\b", rf"\1 {letter}", line)
        said[f"`{' '.join(line.split())}`" if line else "nothing"] += 1
    return said.most_common(1)[0][0]


def row(launcher, runs, options):
    read = READERS[launcher]
    every = own = wrong = 0
    for run in runs:
        said = [read(log, run.fault) for log in run.logs]
        is_whole = launcher != OURS or not accounts.mistakes(run)
        every += is_whole and all(accounts.names_culprit(account, run) for account in said)
        own += accounts.names_culprit(said[run.culprit], run)
        wrong += sum(bool(account.ranks - {run.culprit}) for account in said)
    return [
        runs[0].fault.title if launcher == OURS or not options.runs else "",
        launcher,
        f"{every} of {len(runs)}",
        f"{own} of {len(runs)}",
        f"{wrong} of {len(runs) * jobs.NODES}",
        duration(runs, options),
        typical_words(runs, read),
    ]


def main():
    options = parse_options()
    with contextlib.redirect_stdout(io.StringIO()):  # The lab prints every process's output.
        results = trio.run(run_all, options)
    rows = [row(launcher, runs, options) for (_, launcher), runs in results.items() if runs]
    for cells in COLUMNS, ["---"] * len(COLUMNS), *rows:
        print(f"| {' | '.join(cells)} |")
    print(
        f"\nN is the culprit and M is the next node's own RANK. Times are medians, with up to"
        f" {options.jobs} jobs at once.\nOurs ran with `--hang-timeout {options.hang_timeout:g}`."
        f" torchrun {version('torch')} ran with its defaults, and was given"
        f" {options.torchrun_wait:g} s\nafter the fault."
    )
    ours = [run for (_, launcher), runs in results.items() if launcher == OURS for run in runs]
    if bad := sum(bool(accounts.mistakes(run)) for run in ours):
        sys.exit(f"{bad} of our {len(ours)} runs had a wrong or incomplete account; see above")


if __name__ == "__main__":
    main()
