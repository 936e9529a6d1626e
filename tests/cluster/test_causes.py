"""Every node names the RANK that went wrong, in a gloo job that does nothing to help.

`python -m tests.programs.causes` runs the same jobs many times, and under torchrun too.
"""

import pytest

from tests.programs.causes.accounts import mistakes
from tests.programs.causes.faults import FAULTS
from tests.programs.causes.jobs import run_ours

pytestmark = pytest.mark.cluster

# Each RANK is the culprit of one crash and of one hang. RANK 0 differs from the rest: it is on the
# leader, it hosts torch's store, and it alone prints.
CULPRITS = dict(zip(FAULTS, [2, 1, 0, 3, 1, 3, 2, 0], strict=True))


@pytest.mark.parametrize(("fault", "culprit"), CULPRITS.items())
async def test_every_node_names_the_culprit(fault, culprit):
    assert mistakes(await run_ours(FAULTS[fault], culprit)) == []


async def test_a_gloo_timeout_blames_the_deadlocked_rank_and_not_those_that_waited():
    run = await run_ours(FAULTS["deadlock"], 1, hang_timeout=None, gloo_timeout=3)
    assert mistakes(run) == []
