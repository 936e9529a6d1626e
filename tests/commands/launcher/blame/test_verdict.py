"""From the facts about each child to the failure that every node gives."""

import random
from types import SimpleNamespace

import msgspec
import pytest
import trio

from tests.commands.launcher.blame.recorders import NOW, entry, written
from trio_replica import RankLost, open_replica
from trio_replica_commands.launcher.blame.collectives import read_record
from trio_replica_commands.launcher.blame.facts import (
    Blame,
    ChildFacts,
    Error,
    Evidence,
    Frame,
    State,
)
from trio_replica_commands.launcher.blame.failure import Failure, Kind
from trio_replica_commands.launcher.blame.inquiry import Inquirer, Witness
from trio_replica_commands.launcher.blame.stacks import (
    describe_place,
    describe_tree,
    is_in_a_collective,
)
from trio_replica_commands.launcher.blame.verdict import judge, survey

TORCH = "/usr/lib/python3.12/site-packages/torch"
STEP = Frame("/job/train.py", 88, "step")
ALL_REDUCE = (Frame(f"{TORCH}/distributed/distributed_c10d.py", 2810, "all_reduce"), STEP)
BACKWARD = (Frame(f"{TORCH}/autograd/graph.py", 825, "_engine_run_backward"), STEP)
FETCHING = (Frame("/job/data.py", 12, "fetch"), Frame("/job/train.py", 80, "step"))
NEEDS_THE_LOSS = (Frame("/job/train.py", 90, "step"),)
HANG = Failure("the job hangs: no progress", kind=Kind.hang, evidence=Evidence.none)

# Records: of a RANK that waits in collective 6, and of one that has yet to enter it.
IN_SIXTH = [entry(5, age=10), entry(6, age=9, done=False)]
BEHIND = [entry(5, age=10)]


def running(frames=ALL_REDUCE, entries=None, **facts):
    return {
        "state": State.running,
        "frames": frames,
        "place": describe_place(frames) if frames else "no stack",
        "is_in_a_collective": is_in_a_collective(frames),
        "entries": entries,
        **facts,
    }


def ended(exit_code=1, error=None, blame=Blame.itself, entries=None, **facts):
    error = error and Error(error, (), blame, evidence=Evidence.exception)
    return {
        "state": State.ended,
        "returncode": exit_code,
        "exit_code": exit_code,
        "error": error,
        "entries": entries,
        **facts,
    }


def victim(blame=Blame.peer, entries=None):
    return ended(1, "RuntimeError: Connection closed by peer", blame, entries)


def showing(headline, **facts):
    return running(FETCHING, error=Error(headline, ()), **facts)


def facts_of(children, per_node=1):
    facts = []
    for rank, each in enumerate(map(dict, children)):
        entries, groups = each.pop("entries", None), each.pop("groups", "0")
        if entries is not None:
            heading = f"{each.pop('torch_rank', rank)} {groups}"
            each["records"] = (read_record(written(entries, heading), NOW, 2000),)
        node = rank // per_node
        facts.append(ChildFacts(rank=rank, node=node, description=f"RANK {rank} ended", **each))
    return facts


def verdict_on(*children, first=None, per_node=1):
    facts = facts_of(children, per_node)
    return judge(HANG if first is None else facts[first], facts, hosts_of(facts))


def hosts_of(facts):
    return [f"host{node}" for node in range(facts[-1].node + 1)]


def suspects(failure):
    return [suspect.rank for suspect in failure.suspects]


def accused(failure):
    return suspects(failure) or ([] if failure.rank is None else [failure.rank])


# Hangs


def test_the_rank_that_never_entered_the_collective_is_named_with_the_evidence():
    failure = verdict_on(*[running(NEEDS_THE_LOSS, IN_SIXTH)] * 7, running(BACKWARD, BEHIND))
    assert failure.message == "the job hangs: no progress; the suspect is RANK 7"
    assert (failure.node, failure.host, failure.is_alone) == (7, "host7", True)
    assert failure.details() == [
        "suspect: RANK 7 (node 7 on host7) has not entered all_reduce number 6 of group nccl:0, "
        "which others did 9 s ago; it is at _engine_run_backward, from step, train.py:88",
        "evidence: PyTorch's record of each RANK's collectives",
        "RANKs 0-6: step, train.py:90",
        "RANK 7: _engine_run_backward, from step, train.py:88",
    ]


def test_without_evidence_the_cause_is_unknown_and_each_group_is_listed():
    failure = verdict_on(*[running(NEEDS_THE_LOSS)] * 7, running(FETCHING))
    assert failure.message == "the job hangs: no progress; the cause is unknown"
    assert (failure.node, failure.evidence, failure.is_alone) == (None, Evidence.none, False)
    assert failure.details() == ["RANKs 0-6: step, train.py:90", "RANK 7: fetch, data.py:12"]


WAITS = running(NEEDS_THE_LOSS, IN_SIXTH)
IN_A_BARRIER = [entry(6, name="nccl:barrier", done=False)]
IN_A_RECV = [*BEHIND, entry(5, name="nccl:recv 0<-1", done=False, is_p2p=True)]
HANGS = {
    "only one waits": ([WAITS, *[running(FETCHING, BEHIND)] * 2], [1, 2]),
    "before its first collective": ([WAITS, running(FETCHING, [])], [1]),
    "it is in no such group": ([WAITS, WAITS, running(FETCHING, [], groups="7")], []),
    "all have entered": ([WAITS, running(BACKWARD, IN_SIXTH)], []),
    "it is behind, but in a recv": ([WAITS, running(NEEDS_THE_LOSS, IN_A_RECV)], []),
    "another collective": ([running(entries=IN_A_BARRIER), WAITS, WAITS], [0]),
    "another collective, and no majority": ([running(entries=IN_A_BARRIER), WAITS], []),
    "another collective, after an error": ([WAITS, showing("OSError", entries=IN_A_BARRIER)], [1]),
    "most have finished": ([WAITS, *[ended(0, entries=BEHIND)] * 2], []),
    "two worlds": ([WAITS, running(FETCHING, BEHIND, torch_rank=0)], []),
    "two backends count apart": (
        [WAITS, running(entries=[*IN_SIXTH, entry(1, name="gloo:barrier", age=99)])],
        [],
    ),
    "no record, and all others wait": ([running(), running(), running(FETCHING)], [2]),
    "no record, and two do not wait": ([running(), running(FETCHING), running(FETCHING)], []),
    "no record, and one in backward": ([running(NEEDS_THE_LOSS), running(BACKWARD)], []),
    "it holds the GIL": ([WAITS, running(FETCHING)], [1]),
    "stopped": ([running(FETCHING, BEHIND), WAITS, {"state": State.stopped}], [2]),
    "a silent node": ([running(), {"state": State.no_answer}], [1]),
    "the leader hears nobody": ([running(FETCHING), *[{"state": State.no_answer}] * 2], []),
    "it hears too few": ([*[running()] * 4, *[{"state": State.no_answer}] * 3], []),
    "one left early": ([WAITS, ended(0, entries=BEHIND)], [1]),
    "one is left": ([ended(0), running(())], [1]),
    "no touch": ([running(()), running((), is_overdue=True)], [1]),
    "a handled error is no evidence": ([running(FETCHING), showing("OSError")], []),
}


@pytest.mark.parametrize(("children", "expected"), HANGS.values(), ids=HANGS)
def test_who_is_suspected_of_a_hang(children, expected):
    assert suspects(verdict_on(*children)) == expected


PACKAGES = "/venv/lib/python3.12/site-packages"
BUSY_LOOP = Frame(f"{PACKAGES}/vllm/v1/executor/multiproc_executor.py", 1300, "worker_busy_loop")
IDLE_WORKER = running((Frame(f"{PACKAGES}/zmq/sugar/poll.py", 106, "poll"), BUSY_LOOP), [])
IN_THE_MODEL = (Frame(f"{PACKAGES}/vllm/models/llama.py", 20, "forward"), BUSY_LOOP)
STUCK_WORKER = running(IN_THE_MODEL, [])
FAILED_PROBES = {
    "the others are idle": ([IDLE_WORKER, STUCK_WORKER, IDLE_WORKER], [1]),
    "the leader's worker": ([STUCK_WORKER, IDLE_WORKER], [0]),
    "a later stage waits for it": ([IDLE_WORKER, STUCK_WORKER, running(BACKWARD, IN_A_RECV)], [1]),
    "it holds the GIL, and gives no record": ([IDLE_WORKER, running(IN_THE_MODEL)], [1]),
    "all are idle": ([IDLE_WORKER, IDLE_WORKER], []),
    "two are at work": ([IDLE_WORKER, STUCK_WORKER, STUCK_WORKER], []),
    "it gives no stack": ([IDLE_WORKER, running(())], []),
    "the idle one is no worker": ([running(IDLE_WORKER["frames"]), STUCK_WORKER], []),
    "it is alone": ([STUCK_WORKER], []),
}


@pytest.mark.parametrize(("children", "expected"), FAILED_PROBES.values(), ids=FAILED_PROBES)
def test_who_is_suspected_when_a_probe_fails(children, expected):
    facts = facts_of(children)
    probe = Failure.on_node(0, "3 probes failed", kind=Kind.probe)
    assert suspects(judge(probe, facts, hosts_of(facts))) == expected


def test_in_a_job_that_hangs_an_idle_rank_clears_nobody():
    assert suspects(verdict_on(IDLE_WORKER, STUCK_WORKER)) == []


def test_a_rank_that_is_behind_because_it_waits_in_another_group_is_not_blamed():
    first = running(NEEDS_THE_LOSS, [entry(6, group="a", done=False)], groups="a")
    between = [entry(5, group="a", age=2), entry(6, group="b", done=False)]
    stuck = running(FETCHING, [entry(5, group="b")], groups="b")
    assert suspects(verdict_on(first, running(NEEDS_THE_LOSS, between, groups="a b"), stuck)) == [2]


def test_ranks_that_wait_for_each_other_have_no_culprit():
    one = [entry(5, group="b", age=2), entry(6, group="a", done=False)]
    other = [entry(5, group="a", age=2), entry(6, group="b", done=False)]
    assert (
        suspects(verdict_on(*(running(FETCHING, each, groups="a b") for each in (one, other))))
        == []
    )


@pytest.mark.parametrize("data", [b"", b"0 0\n{", b'0 0\n{"entries": [{"a": 1}]}', b"\xff\n\xff"])
def test_a_record_that_we_cannot_read_is_only_less_evidence(data):
    assert read_record(data, NOW) is None


# Failures


def test_a_cause_comes_before_the_victims_that_were_noticed_first():
    failure = verdict_on(victim(), ended(7, "ValueError"), victim(), first=0)
    assert failure.message == "node 1 on host1: RANK 1 ended"
    assert (failure.exit_code, failure.rank, failure.is_alone) == (7, 1, True)
    assert failure.followed[0].startswith("RANKs 0, 2 failed with exit code 1")


def test_a_collective_that_times_out_is_a_hang_of_whoever_it_waited_for():
    failure = verdict_on(victim(), victim(Blame.timeout), running(FETCHING), first=0)
    assert (failure.kind, failure.rank, suspects(failure)) == (Kind.hang, None, [2])


FAILED_SIXTH = [entry(5, age=10), entry(6, age=9)]  # gloo counts it as finished.
FAILURES = {
    "a survivor has closed no connection": ([victim(), running(FETCHING)], []),
    "nor has one that is evaluating": (
        [victim(entries=FAILED_SIXTH), running(FETCHING, BEHIND)],
        [],
    ),
    "one that is cleaning up has": ([victim(), showing("ValueError")], [1]),
    "so has one that left": ([victim(entries=FAILED_SIXTH), ended(0, entries=BEHIND)], [1]),
    "one that did its part has not": (
        [victim(entries=FAILED_SIXTH), ended(0, entries=FAILED_SIXTH), running(FETCHING)],
        [],
    ),
    "one had a batch too many": (
        [victim(entries=FAILED_SIXTH), *[ended(0, entries=BEHIND)] * 2],
        [],
    ),
    "all agreed to stop for one's error": ([ended(age=3), ended(1, "OSError"), ended()], [1]),
    "all are victims": ([victim(), victim()], []),
    "all have timed out": ([victim(Blame.timeout)] * 2, []),
    "a lost database": ([victim(), victim(Blame.unclear), victim()], [1]),
    "a lost connection alone": ([victim(Blame.unclear), running(FETCHING)], []),
    "the earlier error": ([ended(1, "OSError", age=1), ended(1, "KeyError", age=3)], [1]),
    "silent victims are ahead": (
        [ended(entries=FAILED_SIXTH, age=3), ended(entries=BEHIND), ended(entries=FAILED_SIXTH)],
        [1],
    ),
    "most have an unknown victim's words": (
        [*[ended(1, "MPIError: rank 9 has gone", age=1)] * 3, ended(137, age=2)],
        [3],
    ),
}


@pytest.mark.parametrize(("children", "expected"), FAILURES.values(), ids=FAILURES)
def test_who_is_accused_of_a_failure(children, expected):
    failure = verdict_on(*children, first=0)
    assert accused(failure) == expected
    assert ("the cause is unknown" in failure.message) == (failure.node is None) == (not expected)
    assert (failure.evidence == Evidence.none) == (not expected)


def test_an_exit_with_0_is_no_fault_of_a_host():
    failure = verdict_on(victim(entries=FAILED_SIXTH), ended(0, entries=BEHIND), first=0)
    assert (suspects(failure), failure.is_alone) == ([1], False)


def test_an_error_that_most_share_is_the_jobs_own():
    errors = [f"FloatingPointError: loss is NaN on cuda:{rank}" for rank in range(3)]
    children = [ended(9, errors[0]), ended(9, errors[1]), victim(), showing(errors[2])]
    failure = verdict_on(*children, first=0)
    assert failure.message.startswith("RANKs 0-1, 3 failed alike, so no host is named")
    assert (failure.node, failure.rank, failure.is_alone, failure.exit_code) == (
        None,
        None,
        False,
        9,
    )


@pytest.mark.parametrize(("failed", "is_alone"), [((2, 3), True), ((1, 2), False)])
def test_a_host_is_the_only_cause_only_if_no_other_has_failed(failed, is_alone):
    children = [ended(1, "CUDA error") if rank in failed else victim() for rank in range(6)]
    assert verdict_on(*children, first=0, per_node=2).is_alone == is_alone


# A live job


def live(earlier, later=None):
    earlier = facts_of(earlier)
    return survey(earlier, facts_of(later) if later else earlier, hosts_of(earlier))


def test_in_a_live_job_a_suspect_does_not_run_and_has_been_awaited_for_a_while():
    def named(earlier, later=None):
        found = live(earlier, later)
        return suspects(found), [each.rank for each in found.behind]

    waits_long = running(entries=[entry(6, age=60, done=False)])
    at_rest = running(FETCHING, BEHIND, activity=5)
    assert named([waits_long, at_rest]) == ([1], [])
    assert named([WAITS, at_rest]) == ([], [1])
    assert named([waits_long, at_rest], [waits_long, at_rest | {"activity": 6}]) == ([], [1])
    moved_on = [running(entries=[entry(9, done=False)]), running(FETCHING, [entry(8)])]
    assert named([waits_long, at_rest], moved_on) == ([], [])


def steps(lateness, *, count=200, period=0.3, **fields):
    """A RANK that comes to step `n`'s collective `lateness(n)` seconds after the others."""
    return [entry(n, age=(count - n + 9) * period - lateness(n), **fields) for n in range(1, count)]


ON_TIME = steps(lambda n: 0)


def slow_ranks(*records, **facts):
    return [each.rank for each in live([running(FETCHING, r, **facts) for r in records]).slow]


def test_a_rank_that_is_always_late_is_slow_and_by_how_much():
    found = live([running(FETCHING, each) for each in (ON_TIME, steps(lambda n: 0.2), ON_TIME)])
    assert [(each.rank, each.reason) for each in found.slow] == [
        (1, "kept the others waiting for 67% of the last 59 s, typically by 200 ms")
    ]


@pytest.mark.parametrize(
    "lateness",
    [lambda n: 0.25 * (n == 100), lambda n: 0.25 * (n % 50 < 10), lambda n: 0.02],
    ids=["an evaluation", "checkpoints", "a little"],
)
def test_a_rank_that_is_late_at_times_or_by_little_is_not(lateness):
    assert slow_ranks(ON_TIME, steps(lateness)) == []


def test_a_difference_that_may_be_the_clocks_is_no_lateness():
    records = ON_TIME, steps(lambda n: 0.2)
    assert (slow_ranks(*records, uncertainty=0.01), slow_ranks(*records, uncertainty=0.1)) == (
        [1],
        [],
    )


def test_of_two_looks_the_more_exact_one_counts():
    records = ON_TIME, steps(lambda n: 0.2)
    vague, exact = ([running(FETCHING, r, uncertainty=u) for r in records] for u in (0.1, 0.01))
    assert [
        [each.rank for each in live(*looks).slow] for looks in ((vague, exact), (exact, vague))
    ] == [[1], [1]]


def test_a_rank_that_is_late_only_for_having_waited_is_not_slow():
    early, late = (lambda n: 0), (lambda n: 0.2)
    children = [
        running(FETCHING, steps(early, group="data"), groups="data"),
        running(FETCHING, steps(early, group="model") + steps(late, group="data"), groups=""),
        running(FETCHING, steps(late, group="model"), groups="model"),
    ]
    assert [each.rank for each in live(children).slow] == [2]


def test_with_nccls_timing_a_slow_gpu_is_the_one_that_waits_least():
    records = [steps(lambda n: 0, duration_ms=each) for each in (210, 210, 10)]
    assert slow_ranks(*records) == [2]


# Places


def test_a_place_is_the_users_function_and_line_and_what_it_called():
    queue = Frame("/usr/lib/python3.11/queue.py", 171, "get")
    lock = Frame("/usr/lib/python3.11/threading.py", 327, "wait")
    assert describe_place((lock, queue, *FETCHING)) == "get, from fetch, data.py:12"
    assert describe_place((lock, Frame("/job/a.py", 3, "<module>"))) == "wait, from a.py:3"
    assert describe_place((Frame("/a/\x1b[2J.py", 1, "f\n"),)) == r"f\n, \x1b[2J.py:1"


def test_a_process_that_waits_for_work_shows_its_subprocess_too():
    idle = (Frame("/usr/lib/python3.11/selectors.py", 468, "select"), Frame("/a.py", 9, "serve"))
    tracker = (Frame("/usr/lib/python3.11/multiprocessing/resource_tracker.py", 199, "main"),)
    place = "select, from serve, a.py:9; in a subprocess, fetch, data.py:12"
    assert describe_tree([idle, tracker, FETCHING], []) == (place, FETCHING)
    assert describe_tree([NEEDS_THE_LOSS, FETCHING], [])[0] == "step, train.py:90"


@pytest.mark.slow
@pytest.mark.parametrize("places", [2, 40, 1024])
async def test_the_account_of_1024_ranks_fits_a_failure(places):
    def stack(number):
        return tuple(Frame(f"/{'é' * 140}/{number}.py", n, "é" * 60) for n in range(4))

    chance = random.Random(places)
    children = [running(stack(chance.randrange(places)), BEHIND) for _ in range(1023)]
    failure = verdict_on(WAITS, *children)
    assert len(failure.groups) <= 16 and len(suspects(failure)) == 16
    assert len(msgspec.json.encode(failure)) < 60 * 1024
    with pytest.raises(RankLost, match="the suspects are") as caught:
        async with open_replica("") as replica:
            failure.announce(replica)
    assert Failure.from_loss(caught.value, 10).groups == failure.groups


async def test_the_time_that_a_node_takes_over_its_facts_is_no_lateness(autojump_clock):
    class SlowObserver:
        async def examine(self, child, look):
            on_time = steps(lambda n: -trio.current_time())  # They grow older as time passes.
            [*_, facts] = facts_of([running(FETCHING, on_time)] * (child + 1), per_node=2)
            facts = msgspec.structs.replace(facts, seen_at=trio.current_time())
            await trio.sleep(0.2 * child)
            return facts

    await trio.sleep(1)
    async with open_replica("") as replica, trio.open_nursery() as nursery:
        witness = Witness(replica, SimpleNamespace(records=[0, 1]), SlowObserver(), None)
        inquirer = Inquirer(replica, (range(2),), ["host0"], None)
        nursery.start_soon(witness.take_part)
        nursery.start_soon(inquirer.wait_for_a_verdict)
        found = await inquirer.survey()
        nursery.cancel_scope.cancel()
    assert [group.ranks for group in found.groups] == [((0, 1),)] and found.groups[0].frames
    assert found.slow == ()
