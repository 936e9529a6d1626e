"""A process as a value: one state of one rank, which a step turns into another.

Equal states are the same object, so a world made of them is cheap to hash. Each distinct step runs
the real code once, on a copy, and is remembered.
"""

import hashlib
import io
import pickle

from .driver import Stage
from .memo import memo


def _fingerprint(value):
    """Equal bytes mean equal state, whatever attributes the real classes have."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Or the bytes would depend on which equal objects are also identical.
    pickler.dump(value)
    return buffer.getvalue()


class Process:
    """Of a dead one, only the record is left."""

    def __init__(self, live, record):
        self.live, self.record = live, record
        self.rank, self.pid = record.rank, record.pid
        self.phase = live and live.rules.phase
        self.deadline = live and live.deadline
        frozen_record = _fingerprint(record)
        self.frozen_record = _known().setdefault(frozen_record, frozen_record)

    def thaw(self):
        """A copy of the rank, which may be changed."""
        return pickle.loads(pickle.dumps(self.live))

    def __str__(self):
        return f"rank {self.rank}" + (f" (pid {self.pid})" if self.pid != self.rank else "")


@memo
def _known():
    return {}


def _process(live, record):
    known, key = _known(), hashlib.sha256(_fingerprint(live or record)).digest()
    if key not in known:
        known[key] = Process(live, record)
    return known[key]


def snapshot(rank):
    """The process that `rank` now is, and what it wants of the network."""
    outbox, rank.outbox = rank.outbox, []
    sent = tuple((type(it), *(getattr(it, name) for name in it.__struct_fields__)) for it in outbox)
    return _process(None if rank.stage is Stage.CLOSED else rank, rank.witness.record), sent


@memo
def dead(process):
    return _process(None, process.record.remains())


@memo
def step(process, now, method, args):
    rank = process.thaw()
    rank.step(now, method, args)
    return snapshot(rank)
