"""What the experiment asks of a script: SCRIPT FAULT CULPRIT, in a folder that the job shares.

The scripts are written as for torchrun, and do nothing to help a launcher. The two files below are
for the experiment, and no launcher knows of them.
"""

import os
import sys
from pathlib import Path

FAULT, CULPRIT = sys.argv[1], int(sys.argv[2])
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BYSTANDER = (CULPRIT + 1) % WORLD_SIZE  # A healthy RANK, which some faults make look suspicious.
FAULTY_STEP = 5


def strikes(step=FAULTY_STEP):
    """Whether this RANK must go wrong now. If so, note the time for the experiment."""
    if RANK != CULPRIT or step != FAULTY_STEP:
        return False
    Path("began").touch()
    return True


def has_been_looked_at():
    """Whether `status --stacks` has answered. An episode that waits for this cannot be missed."""
    return Path("looked").exists()
