"""A seeded fault simulation of the real protocol: python -m tests.programs.faults --seeds 1000

Exits with 1 at the first seed that breaks an invariant. world.py tells each seed's story,
ranks.py is the program of its ranks, and invariants.py and deadlines.py judge what they saw.
Every fifth seed tells of automatic ranks and spares instead, and seats/ has all that for it.
"""

import argparse
import collections
import gc
import itertools
import logging
import sys
import time
import traceback

from tests.programs.faults.seats.story import SeatingStory
from tests.programs.faults.world import World
from trio_replica.testing import run


def story_of(seed):
    return SeatingStory(seed) if seed % 5 == 4 else World(seed)


def run_seed(seed, story=World):
    world = story(seed)
    run(world.run, seed=seed)
    return world


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--trace", action="store_true", help="print each seed's whole trace")
    parser.add_argument(
        "--keep-going", action="store_true", help="run every seed, and list those that fail"
    )
    parser.add_argument(
        "--channels", action="store_true", help="skip the seeds in which no rank uses channels"
    )
    parser.add_argument(
        "--seats", action="store_true", help="skip the seeds in which every rank is fixed"
    )
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if options.channels and options.seats:
        parser.error("no seed has both --channels and --seats")

    reached = collections.Counter()
    failures = collections.defaultdict(list)
    virtual_seconds = 0
    seeds = (
        seed
        for seed in itertools.count(options.start)
        if not options.channels or story_of(seed).chatty
        if not options.seats or isinstance(story_of(seed), SeatingStory)
    )
    for count, seed in enumerate(itertools.islice(seeds, options.seeds), 1):
        world = story_of(seed)
        try:
            run(world.run, seed=seed)
        except Exception as error:
            if not options.keep_going:
                traceback.print_exc()
                replay = f"python -m tests.programs.faults --start {seed} --seeds 1 --trace"
                sys.exit(f"FAILED seed {seed}. Replay it with: {replay}")
            print(f"FAILED seed {seed}: {error}", flush=True)
            failures[getattr(error, "invariant", type(error).__name__)].append(seed)
        else:
            reached.update(world.tally())
            virtual_seconds += world.history.end
        finally:
            if options.trace:
                print(world.sim.trace)
        if count % 1000 == 0 or count == options.seeds:
            passed = count - sum(map(len, failures.values()))
            print(
                f"{passed} seeds passed: {virtual_seconds / 3600:.1f} simulated hours "
                f"in {time.process_time():.0f} s of CPU time",
                flush=True,
            )
    print(", ".join(f"{name}: {count}" for name, count in sorted(reached.items())))
    if failures:
        sys.exit(
            "\n".join(f"{len(seeds)} broke {name!r}: {seeds}" for name, seeds in failures.items())
        )


if __name__ == "__main__":
    logging.disable()
    gc.freeze()  # collecting less often saves time
    gc.set_threshold(50_000)
    main()
