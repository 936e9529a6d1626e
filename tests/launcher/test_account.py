"""From the facts about each child to the account that every node gives."""

import random

import msgspec
import pytest

from trio_replica import open_replica
from trio_replica_commands.launcher.diagnosis.facts import (
    Alarm,
    Blame,
    ChildFacts,
    Frame,
    Kind,
    Stack,
)
from trio_replica_commands.launcher.inquiry.account import full_account
from trio_replica_commands.launcher.inquiry.suspects import NO_ANSWER
from trio_replica_commands.launcher.stacks.groups import describe_groups
from trio_replica_commands.launcher.stacks.places import describe_place

C10D = "/usr/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"
WAITING = Stack((Frame(C10D, 2810, "all_reduce"), Frame("/job/train.py", 88, "step")))
BARRIER = Stack((Frame(C10D, 4600, "barrier"), Frame("/job/train.py", 99, "main")))
FETCHING = Stack((Frame("/job/data.py", 12, "fetch"), Frame("/job/train.py", 80, "step")))
HANG = Alarm(Kind.hang, 0, "no progress")


def child(stack=WAITING, exit_code=None, **facts):
    return {"stack": stack, "exit_code": exit_code, **facts}


def victim(blame=Blame.peer, stack=WAITING):
    return child(stack, 1, blame=blame, error="RuntimeError: Connection closed by peer")


def account_of(*children, first=None):
    facts = [
        ChildFacts(rank=rank, node=rank, description=f"RANK {rank} ended", **each)
        for rank, each in enumerate(children)
    ]
    hosts = [f"host{node}" for node in range(len(facts))]
    return full_account(HANG if first is None else facts[first], facts, hosts)


def suspects(account):
    return [suspect.rank for suspect in account.data.stacks.suspects]


def test_ranks_at_one_place_are_grouped_and_the_odd_one_is_a_suspect():
    account = account_of(*[child()] * 7, child(FETCHING))
    assert describe_groups(account.data.stacks.groups) == [
        "RANKs 0-6: all_reduce, from train.py:88",
        "RANK 7: fetch, data.py:12",
    ]
    assert account.detail == "the job hangs: no progress; the suspect is RANK 7"
    assert account.data.node == (7, "host7")


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        pytest.param([child(), child(FETCHING)], [1], id="one of two waits"),
        pytest.param([child(), *[child(FETCHING)] * 3], [1, 2, 3], id="only one waits"),
        pytest.param([child(BARRIER), child(), child()], [0], id="another collective"),
        pytest.param([child(BARRIER), child()], [], id="no majority"),
        pytest.param([child()] * 3, [], id="all wait"),
        pytest.param([child(FETCHING)] * 3, [], id="all are stuck alike"),
        pytest.param([child(FETCHING), child(Stack(), is_stopped=True)], [1], id="stopped"),
        pytest.param([child(), child(Stack(problem=NO_ANSWER))], [1], id="a silent node"),
        pytest.param([child(), child(Stack(), 0)], [1], id="one left early"),
        pytest.param([child(Stack(), 0), child(Stack())], [1], id="one is left"),
        pytest.param([child(Stack()), child(Stack(), is_overdue=True)], [1], id="no touch"),
        pytest.param([child(FETCHING), child(FETCHING, error="OSError")], [1], id="a new error"),
        pytest.param([child(FETCHING), child(error="OSError")], [0], id="a handled error"),
        pytest.param(
            [child(FETCHING, error="OSError"), child(FETCHING), child(Stack(BARRIER.frames[1:]))],
            [2],
            id="an error counts for less than standing out",
        ),
    ],
)
def test_who_is_suspected_of_a_hang(children, expected):
    assert suspects(account_of(*children)) == expected


def test_a_cause_comes_before_the_victims_that_were_noticed_first():
    account = account_of(victim(), child(Stack(), 7, error="ValueError"), victim(), first=0)
    assert account.detail == "node 1 on host1: RANK 1 ended"
    assert (account.data.exit_code, account.data.child_rank) == (7, 1)
    assert account.data.followed[0].startswith("RANKs 0, 2 failed with exit code 1")


def test_a_collective_that_times_out_is_a_hang_of_whoever_it_waited_for():
    account = account_of(victim(), victim(Blame.timeout), child(FETCHING), first=0)
    assert (account.data.kind, account.data.child_rank) == (Kind.hang, None)
    assert suspects(account) == [2]


def test_the_survivor_is_a_suspect_even_with_no_stacks():
    assert suspects(account_of(victim(stack=Stack()), child(Stack()), first=0)) == [1]


@pytest.mark.parametrize("first", [0, 1])
def test_a_lost_connection_outside_a_collective_is_a_cause(first):
    account = account_of(victim(), victim(Blame.unclear, FETCHING), victim(), first=first)
    assert (account.data.child_rank, suspects(account)) == (1, [])


@pytest.mark.parametrize("others", [child(Stack(), 0), child(Stack()), child(FETCHING)])
def test_a_lost_connection_of_any_other_kind_casts_no_suspicion(others):
    account = account_of(victim(Blame.unclear, Stack()), others, first=0)
    assert (account.data.child_rank, suspects(account)) == (0, [])


def test_a_victim_that_waited_in_its_own_code_is_no_suspect():
    own_wait = Stack((Frame("/job/train.py", 90, "step"),))
    assert suspects(account_of(victim(Blame.timeout, own_wait), child(FETCHING), first=0)) == [1]
    assert suspects(account_of(victim(Blame.timeout, own_wait), child(), first=0)) == []


def test_with_nobody_else_to_blame_the_first_failure_stands():
    account = account_of(victim(), victim(), first=1)
    assert (account.detail, suspects(account)) == ("node 1 on host1: RANK 1 ended", [])


def test_a_place_is_the_users_line_and_what_it_called():
    queue = Frame("/usr/lib/python3.11/queue.py", 171, "get")
    lock = Frame("/usr/lib/python3.11/threading.py", 327, "wait")
    assert describe_place((lock, queue, *FETCHING.frames)) == "get, from data.py:12"
    assert describe_place((Frame("/a/\x1b[2J.py", 1, "f\n"),)) == r"f\n, \x1b[2J.py:1"


@pytest.mark.slow
@pytest.mark.parametrize("places", [2, 40, 1024])
async def test_the_account_of_1024_ranks_fits_a_failure(places):
    def stack(number):
        frames = [Frame(f"/{'é' * 140}/{number}.py", n, "é" * 60) for n in range(4)]
        return Stack(tuple(frames))

    chance = random.Random(places)
    children = [child(stack(chance.randrange(places))) for _ in range(1023)]
    account = account_of(child(), *children)
    assert len(account.data.stacks.groups) <= 16 and len(suspects(account)) == 16
    assert len(msgspec.json.encode(account.data)) < 60 * 1024
    with pytest.raises(Exception, match="the suspects are") as caught:
        async with open_replica("") as replica:
            account.data.fail_replica(replica, account.detail)
    assert caught.value.data["stacks"]["groups"]
