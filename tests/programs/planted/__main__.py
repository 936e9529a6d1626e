"""Show that chaos finds the bugs of real launchers: python -m tests.programs.planted [NAME...]

Plants each bug of bugs.py in a copy of an example launcher, and runs that example's own test_chaos
on it with 50 seeds. A bug is found if a seed fails that the correct launcher passes, and the
failure shrinks to between one and three faults. Exits with 1 if more than two bugs are not found.

Each seed runs with and without a spare, and neither example's test has a check for any one bug.

A model wrote the bugs: twelve before chaos's faults were aimed at particular stories, four halfway,
and the last four afterwards, without sight of the aiming. So only those four test chaos on bugs
that it was not tuned for. The two that are missed, one in each group of four, leave a launcher
slower to recover or to drain, and neither test demands speed.
"""

import argparse
import functools
import logging
import re
import sys

from tests.programs.planted.bugs import BUGS, EXAMPLES
from tests.programs.planted.judging import SPARES, failure_of, first_line

SEEDS = 50
MOST_FAULTS = 3
MOST_MISSED = 2


@functools.cache
def correct_launcher_fails(launcher, seed, spares):
    error = failure_of(launcher, seed, spares)
    if error is not None:
        print(f"  {launcher}.py itself fails seed {seed}, spares={spares}: {first_line(error)}")
    return error is not None


def failing_runs(bug, seeds):
    """Yield `(seed, spares)` for each seed that fails with the bug and passes without it."""
    for seed in seeds:
        for spares in SPARES:
            if failure_of(bug.launcher, seed, spares, bug=bug) is None:
                continue
            if not correct_launcher_fails(bug.launcher, seed, spares):
                yield seed, spares
                break


def find(bug, seeds, shrink):
    """Return whether the bug was found, and the text that says how."""
    run = next(failing_runs(bug, seeds), None)
    if run is None:
        return False, "no seed fails"
    seed, spares = run
    where = f"seed {seed}, spares={spares}"
    error = failure_of(bug.launcher, seed, spares, bug=bug, shrink=shrink)
    if error is None:
        return False, f"{where}, did not fail a second time"
    shrunk = re.search(r"fails with (\d+) fault", "\n".join(getattr(error, "__notes__", [])))
    if shrunk is None:
        return False, f"{where}, not shrunk: {first_line(error)}"
    faults = int(shrunk[1])
    return 1 <= faults <= MOST_FAULTS, f"{where}, faults={faults}: {first_line(error)}"


def main():
    names = [bug.name for bug in BUGS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--first-seed", type=int, default=0, metavar="SEED")
    parser.add_argument("--shrink", type=float, default=60, metavar="SECONDS", help="for each bug")
    parser.add_argument("--count", action="store_true", help="only count the seeds that fail")
    options = parser.parse_args()
    for name in options.names:
        if name not in names:
            parser.error(f"no bug is called {name}: choose from {', '.join(names)}")
    bugs = [bug for bug in BUGS if not options.names or bug.name in options.names]
    seeds = range(options.first_seed, options.first_seed + SEEDS)

    sys.path.insert(0, str(EXAMPLES))
    logging.disable()  # Every restart is logged as a warning.
    missed = 0
    for bug in bugs:
        if options.count:
            count = len(list(failing_runs(bug, seeds)))
            found, text = count > 0, f"{count} of {SEEDS} seeds fail"
        else:
            found, text = find(bug, seeds, options.shrink)
        if not found:
            missed += 1
        print(f"{bug.name:19} {'found' if found else 'MISSED':7} {text}", flush=True)
    print(f"Found {len(bugs) - missed} of {len(bugs)}.")
    return 1 if missed > MOST_MISSED else 0


if __name__ == "__main__":
    sys.exit(main())
