"""For the tests that show that a simulation can be freed once it is over."""

import gc

from _trio_replica_pytest import failures
from trio_replica.testing import run


def run_and_collect(story):
    with failures.collecting(None) as kept_for_the_report:
        run(story, seed=0)
    kept_for_the_report.clear()
    gc.collect()
