"""Every node names the RANK that went wrong, and no other, in jobs that do nothing to help.

`python -m tests.programs.causes` runs the same jobs many times, and under torchrun too.
"""

import json
from dataclasses import replace

import pytest
import trio

from tests.programs.causes.faults import FAULTS
from tests.programs.causes.jobs import NODES, Run, run_ours
from tests.programs.causes.verdicts import judge

pytestmark = pytest.mark.cluster

# The RANKs take turns at being the culprit. RANK 0 differs from the rest: it is on the leader, it
# hosts torch's store, and it alone prints.
CASES = [(name, turn % NODES) for turn, name in enumerate(FAULTS, 1)]
BATCHES = [CASES[start : start + 8] for start in range(0, len(CASES), 8)]


@pytest.mark.parametrize("batch", BATCHES, ids=lambda batch: f"{batch[0][0]}..{batch[-1][0]}")
async def test_every_node_gives_a_true_account(batch):
    limiter = trio.CapacityLimiter(4)  # A job spends much of its time waiting.
    mistakes = {}

    async def check(name, culprit):
        async with limiter:
            verdict = judge(await run_ours(FAULTS[name], culprit))
        if not verdict.is_right:
            mistakes[f"{name} in RANK {culprit}"] = verdict.mistakes

    async with trio.open_nursery() as nursery:
        for name, culprit in batch:
            nursery.start_soon(check, name, culprit)
    assert not mistakes, json.dumps(mistakes, indent=2)


# The rest of this file tests the judge, on accounts that no launcher gave.

HANG = f"""\
first failure: the job hangs; the suspect is RANK 1
  suspect: RANK 1 (node 1 on b) keeps RANKs 0, 2 waiting: it is at wait, from fetch_the_batch, \
train.py:{FAULTS["event"].place[1]}
  evidence: the record of collectives
  RANKs 0, 2: all_reduce, from model.py:29
"""
CRASH = f"""\
first failure: node 1 on b: train.py (RANK 1, pid 7) exited with code 1
    |   File "/job/train.py", line {FAULTS["exception"].place[1]}, in fetch_the_batch
    | ValueError: bad batch at step 5
  evidence: its exception came first
  then: RANKs 0, 2 failed
"""
SHARED = f"""\
first failure: RANKs 0-2 failed alike, so no host is named; RANK 2 said
    |   File "/job/model.py", line {FAULTS["nan"].place[1]}, in train_on
    | FloatingPointError: loss is NaN
"""
ACCOUNTS = {"event": HANG, "exception": CRASH, "nan": SHARED}


def failed_run(name, last_log):
    logs = [ACCOUNTS[name], ACCOUNTS[name], last_log]
    return Run(FAULTS[name], 1, logs, [""] * NODES, [1] * NODES, seconds=1)


def live_run(name, **changes):
    stacks = [{"ranks": [0, 1, 2], "frames": [{"function": "train_on"}]}]
    status = json.dumps({"stacks": stacks, "suspects": [], "slow": []} | changes)
    return Run(FAULTS[name], 1, [""] * NODES, [""] * NODES, [0] * NODES, 1, status)


@pytest.mark.parametrize("name", ACCOUNTS)
def test_the_judge_takes_a_true_account_only_from_a_job_that_ended(name):
    run = failed_run(name, ACCOUNTS[name])
    assert judge(run).mistakes == []
    assert not judge(replace(run, seconds=None)).is_right
    assert not judge(replace(run, exit_codes=[1, 1, 0])).is_right
    assert not judge(replace(run, fault=replace(run.fault, symptom="never said"))).is_right


@pytest.mark.parametrize(
    ("name", "log", "accuses_healthy"),
    [
        ("event", "", False),
        ("event", "first failure: RANK 0 gave up, and the cause is unknown\n", False),
        ("event", HANG.replace("fetch_the_batch, ", ""), False),
        ("event", HANG.replace("train.py:", "train.py:1"), False),
        ("event", HANG.replace("evidence", "then"), False),
        ("event", HANG + "  suspect: RANK 2 (node 2 on c) is behind\n", True),
        ("event", HANG.replace("the job hangs", "node 0 on a: x (RANK 0, pid 6) exited"), True),
        ("exception", CRASH.replace("bad batch", "closed by peer"), False),
        ("exception", CRASH.replace("RANK 1", "RANK 0"), True),
        ("exception", SHARED, False),
        ("nan", SHARED.replace("0-2", "0-1"), False),
        ("nan", SHARED + "    | FloatingPointError: loss is NaN\n", False),
        ("nan", CRASH, True),
    ],
    ids=lambda value: value if value in FAULTS else "",
)
def test_the_judge_refuses_a_flaw_on_one_node(name, log, accuses_healthy):
    verdict = judge(failed_run(name, log))
    assert not verdict.is_right
    assert verdict.accuses_healthy == accuses_healthy


def test_the_judge_of_a_live_job_needs_a_look_that_saw_something():
    def named(rank):
        return [{"rank": rank, "node": rank, "host": "b", "reason": "is 60 ms behind"}]

    assert judge(live_run("evaluation")).is_right
    assert not judge(live_run("evaluation", stacks=[])).is_right
    assert not judge(replace(live_run("evaluation"), status="")).is_right
    assert judge(live_run("evaluation", suspects=named(1))).accuses_healthy
    assert judge(live_run("evaluation", slow=named(1))).accuses_healthy
    assert judge(live_run("slow", slow=named(1))).is_right
    assert judge(live_run("slow")).is_unknown
    assert judge(live_run("slow", slow=named(1) + named(2))).accuses_healthy
