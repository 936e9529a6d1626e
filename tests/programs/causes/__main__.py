"""Whom do we and torchrun blame for each fault? python -m tests.programs.causes [FAULT...]

Prints a Markdown table. Exits with 1 if we accused a healthy RANK in any run, or were right in
fewer than 95% of all runs. Each run that was not right is shown on standard error.
"""

import argparse
import contextlib
import os
import statistics
import sys
from collections import defaultdict
from importlib.metadata import version

import trio

from tests.programs.causes import jobs
from tests.programs.causes.accounts import accused_by_torchrun
from tests.programs.causes.faults import FAULTS, Truth
from tests.programs.causes.verdicts import judge

REQUIRED_PERCENT = 95
OUR_COLUMNS = ["Right", "Healthy accused", "Time"]
TORCHRUN_COLUMNS = ["torchrun: right", "torchrun: nodes that blame another"]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.causes")
    add = parser.add_argument
    add("faults", nargs="*", help=f"any of {', '.join(FAULTS)}; by default, all")
    add("--runs", type=int, default=10, help="of each fault under our launcher")
    add("--torchrun-runs", type=int, default=0, help="of each fault under torchrun")
    add("--jobs", type=int, default=4, help="how many runs may overlap")
    add("--torchrun-wait", type=float, default=30, help="seconds to wait after the fault")
    add("--verbose", action="store_true", help="show the logs of right runs too")
    options = parser.parse_args()
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    if options.torchrun_runs < 0:
        parser.error("--torchrun-runs cannot be negative")
    if min(options.runs, options.jobs, options.torchrun_wait) <= 0:
        parser.error("--runs, --jobs and --torchrun-wait must be above 0")
    options.faults = [FAULTS[name] for name in dict.fromkeys(options.faults or FAULTS)]
    return options


async def run_all(options):
    """Each fault's runs under our launcher, and under torchrun."""
    ours, theirs = defaultdict(list), defaultdict(list)
    slots = trio.Semaphore(options.jobs)

    async def run_ours(fault, culprit):
        run = await jobs.run_ours(fault, culprit)
        slots.release()
        ours[fault].append(run)
        show(run, options.verbose)

    async def run_torchrun(fault, culprit):
        run = await jobs.run_torchrun(fault, culprit, patience=options.torchrun_wait)
        slots.release()
        theirs[fault].append(run)
        print(f"torchrun, {fault.name} in RANK {culprit}: {duration([run])}", file=sys.stderr)

    comparable = [fault for fault in options.faults if fault.truth is Truth.ONE_RANK]
    plan = [(run_ours, options.faults, options.runs)]
    plan += [(run_torchrun, comparable, options.torchrun_runs)]
    async with trio.open_nursery() as nursery:
        for start, faults, count in plan:
            for turn in range(count):
                for fault in faults:
                    await slots.acquire()
                    nursery.start_soon(start, fault, (turn + 1) % jobs.NODES)
    return ours, theirs


def show(run, verbose):
    verdict = judge(run)
    word = "right" if verdict.is_right else "WRONG"
    lines = [f"{word}: {run.fault.name} in RANK {run.culprit}: {duration([run])}"]
    lines += [f"  * {mistake}" for mistake in verdict.mistakes]
    if verbose or not verdict.is_right:
        lines += [f"--- node {node}\n{log[-6000:]}" for node, log in enumerate(run.logs)]
        if run.status:
            lines.append(f"--- status\n{run.status}")
    print(*lines, sep="\n", file=sys.stderr)


def duration(runs):
    times = [run.seconds for run in runs if run.seconds is not None]
    parts = [f"{statistics.median(times):.1f} s"] if times else []
    if unfinished := len(runs) - len(times):
        parts.append(f"no end in {unfinished}")
    return "; ".join(parts)


def our_cells(fault, runs):
    verdicts = [judge(run) for run in runs]
    return [
        f"{sum(verdict.is_right for verdict in verdicts)} of {len(runs)}",
        f"{sum(verdict.accuses_healthy for verdict in verdicts)} of {len(runs)}",
        duration(runs) if fault.ends_the_job else "",
    ]


def torchrun_cells(fault, runs):
    """torchrun can only name one RANK of a failed job, so other cases have no score."""
    if fault.truth is not Truth.ONE_RANK:
        return ["", ""]
    right = misled = 0
    for run in runs:
        said = [accused_by_torchrun(log) for log in run.logs]
        right += run.seconds is not None and all(ranks == {run.culprit} for ranks in said)
        misled += sum(bool(ranks - {run.culprit}) for ranks in said)
    score = f"{right} of {len(runs)}"
    if unfinished := sum(run.seconds is None for run in runs):
        score += f"; no end in {unfinished}"
    return [score, f"{misled} of {len(runs) * jobs.NODES}"]


def print_table(ours, theirs, options):
    columns = ["Fault", *OUR_COLUMNS, *(TORCHRUN_COLUMNS if theirs else [])]
    rows = [columns, ["---"] * len(columns)]
    for fault in options.faults:
        compared = torchrun_cells(fault, theirs[fault]) if theirs else []
        rows.append([fault.title, *our_cells(fault, ours[fault]), *compared])
    for cells in rows:
        print(f"| {' | '.join(cells)} |")
    print(
        f"\nEach job has {jobs.NODES} nodes, and up to {options.jobs} jobs ran at once."
        " The time is the median from the fault to the last exit."
    )
    if theirs:
        print(
            f"torchrun {version('torch')} ran with its defaults, and was given"
            f" {options.torchrun_wait:g} s after the fault.\nIt counts as right if every node names"
            " the RANK."
        )


def main():
    options = parse_options()
    # The lab prints every process's output.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        ours, theirs = trio.run(run_all, options)
    print_table(ours, theirs, options)
    verdicts = [judge(run) for runs in ours.values() for run in runs]
    right = sum(verdict.is_right for verdict in verdicts)
    accusing = sum(verdict.accuses_healthy for verdict in verdicts)
    unknown = sum(verdict.is_unknown for verdict in verdicts)
    print(
        f"Of our {len(verdicts)} runs, {right} were right, {accusing} accused a healthy RANK, and"
        f" {unknown} left the cause unknown."
    )
    if accusing or 100 * right < REQUIRED_PERCENT * len(verdicts):
        sys.exit(f"no healthy RANK may be accused, and {REQUIRED_PERCENT}% of runs must be right")


if __name__ == "__main__":
    main()
