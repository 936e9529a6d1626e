"""Every error, as the library really raises it, can be caught as one kind and pickled."""

import copy
import enum
import errno
import pickle

import pytest
import trio

from tests.library.helpers.story import Rank, finish, idle, simulate, start
from trio_replica import (
    AssemblyTimeout,
    BindError,
    CollectiveMismatch,
    EndingKind,
    JoinRefused,
    LeaderUnreachable,
    LossReason,
    RankLost,
    RefusalReason,
    ReplicaError,
)


async def fail(replica):
    replica.fail("ECC error", data={"gpu": 3})


def refused(sim):
    Rank(sim, 0)
    return Rank(sim, 1, name="other")


@pytest.mark.parametrize(
    ("kind", "provoke", "fields"),
    [
        (
            AssemblyTimeout,
            lambda sim: Rank(sim, 0, timeout=1),
            {"missing": (1,), "nnodes": 2, "notes": ()},
        ),
        (
            LeaderUnreachable,
            lambda sim: Rank(sim, 1, timeout=1),
            {"missing": (0,), "addr": "node0:29600", "hint": "", "timed_out": True},
        ),
        (
            BindError,
            lambda sim: Rank(sim, 0, bind="192.0.2.7"),
            {"addr": "192.0.2.7:29600", "errno": errno.EADDRNOTAVAIL},
        ),
        (JoinRefused, refused, {"reason": RefusalReason.NAME, "addr": "node0:29600"}),
        (CollectiveMismatch, lambda sim: start(sim, finish, lambda r: r.barrier())[0], {}),
        (
            RankLost,
            lambda sim: start(sim, idle, fail)[0],
            {"rank": 1, "reason": LossReason.RAISED, "detail": "ECC error", "data": {"gpu": 3}},
        ),
    ],
)
async def test_an_error_survives_pickling(autojump_clock, kind, provoke, fields):
    async with simulate(2) as sim:
        error = await provoke(sim).raises(kind)
    error.add_note("a note")
    assert isinstance(error, ReplicaError)
    for twin in error, pickle.loads(pickle.dumps(error)), copy.deepcopy(error):
        assert (type(twin), str(twin), twin.__notes__) == (kind, str(error), ["a note"])
        assert repr({name: getattr(twin, name) for name in fields}) == repr(fields)
    assert b"trio_replica._errors" not in pickle.dumps(kind)


def test_timeouts_are_caught_as_trios_own():
    assert issubclass(LeaderUnreachable, AssemblyTimeout)
    assert issubclass(AssemblyTimeout, trio.TooSlowError)


def test_reasons_and_kinds_compare_as_their_words():
    losses = {"disconnected", "silent", "raised", "cancelled", "left", "protocol"}
    assert set(LossReason) == losses
    assert set(EndingKind) == losses | {"finished", "shutdown"}
    assert all(issubclass(kind, enum.StrEnum) for kind in (LossReason, EndingKind, RefusalReason))
