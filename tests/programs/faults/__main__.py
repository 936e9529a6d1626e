"""A seeded fault simulation of the real protocol: python -m tests.programs.faults --seeds 1000

Exits with 1 at the first seed that breaks an invariant. world.py tells each seed's story,
ranks.py is the program of its ranks, and invariants.py and deadlines.py judge what they saw.
"""

import argparse
import collections
import gc
import itertools
import logging
import sys
import time
import traceback

from tests.programs.faults.ranks import LARGE
from tests.programs.faults.world import World
from trio_replica.testing import run


def run_seed(seed):
    world = World(seed)
    run(world.run, seed=seed)
    return world


def tally(history):
    """What a seed reached, to show that the invariants are not checked on nothing."""
    yield from ("assemblies" for _ in history.assemblies)
    yield from ("slow links" for _ in history.slowdowns)
    yield from ("stalls" for process in history.processes.values() for _ in process.stalls)
    for stay in history.stays:
        yield from ("large values" for size in stay.sizes.values() if size in LARGE)
        yield from ("lists of members" for _ in stay.listed[:1])
        for letter in stay.letters:
            yield from ("replies" if letter.answers else "messages" for _ in letter.read_at)
            if letter.cancelled:
                yield "cancelled sends"
            elif letter.waited and not letter.asks:
                yield "sends that waited"
        if stay.ending is not None:
            yield f"ended {stay.ending.kind}"
        if stay.error is not None:
            yield type(stay.error).__name__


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
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")

    reached = collections.Counter()
    failures = collections.defaultdict(list)
    virtual_seconds = 0
    seeds = (
        seed
        for seed in itertools.count(options.start)
        if not options.channels or World(seed).chatty
    )
    for count, seed in enumerate(itertools.islice(seeds, options.seeds), 1):
        world = World(seed)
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
            reached.update(tally(world.history))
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
