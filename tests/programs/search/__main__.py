"""Try every ordering of delivery and failure for a few ranks: python -m tests.programs.search

Exits with 1, and prints a shortest counterexample, if a promise is broken or a rank is stuck.
"""

import argparse
import os
import sys

from .clockless import bounds as clockless
from .explore import Counterexample, explore
from .seating import bounds as seating
from .timed import bounds as timed

QUICK = clockless.QUICK + timed.QUICK + seating.QUICK
FULL = clockless.FULL + timed.FULL + seating.FULL


def main(arguments=None):
    known = {bounds.name: bounds for bounds in QUICK + FULL + timed.FAILING}
    parser = argparse.ArgumentParser(prog="python -m tests.programs.search", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use the test suite's small bounds")
    parser.add_argument(
        "--only", choices=known, metavar="NAME", help="run one search of a bounds.py"
    )
    options = parser.parse_args(arguments)
    searches = [known[options.only]] if options.only else QUICK if options.quick else FULL

    states = transitions = 0
    print(f"{'search':<28}{'states':>12}{'transitions':>14}{'depth':>7}")
    for bounds in searches:
        try:
            size = explore(bounds)
        except Counterexample as counterexample:
            assembled = isinstance(bounds, clockless.Bounds) and bounds.assembled
            start = ", counting from the leader's `assembled`" if assembled else ""
            sys.exit(f"FAILED search {bounds.name!r}{start}\n{counterexample}")
        states, transitions = states + size.states, transitions + size.transitions
        row = f"{bounds.name:<28}{size.states:>12,}{size.transitions:>14,}{size.depth:>7}"
        print(row, flush=True)
    print(f"{'all':<28}{states:>12,}{transitions:>14,}")
    print(f"No promise broken and nobody stuck, in {sum(os.times()[:2]):.0f} s of CPU time.")


if __name__ == "__main__":
    main()
