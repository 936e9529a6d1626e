"""Who takes part in one search, and how much may happen. Within that, every order is tried."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from trio_replica._wire.messages import NO_RANK, Previous

from ..clockless.bounds import Bounds
from ..driver import join_of


class Node(NamedTuple):
    number: int  # Its host is `gpu` and this.
    rank: int = NO_RANK
    prefers: int | None = None
    previous: Previous | None = None
    at_address: bool = False  # Whether it is on the leader's host, and so may bind the port.
    # Whether it stays away from the first assembly. A late rank 0 replaces the leader.
    late: bool = False

    def join(self, pid, nnodes):
        attempt = self.previous.attempt + 1 if self.previous and self.previous.rank else 0
        return replace(
            join_of(self.rank, nnodes, pid, 10, attempt),
            host=f"gpu{self.number}",
            ticket=f"ticket{pid}" if self.rank == NO_RANK else "",
            prefers=self.prefers,
            previous=self.previous,
        )


@dataclass(frozen=True, eq=False)
class SeatingBounds(Bounds):
    """With `assembled`, it begins when all but the late nodes are ranks or spares."""

    nodes: tuple[Node, ...] = ()
    nnodes: int = 3
    forms_again: bool = False  # Whether a rank enters a second block after a loss.
    returns: bool = False


def _last(rank=None, free=()):
    return Previous("last", 1, rank, [(seat, seat) for seat in free])


_LEADER, _NEW_LEADER = Node(0, rank=0), Node(0, rank=0, late=True)
_TWO, THREE = (_LEADER, Node(5)), (_LEADER, Node(10), Node(9))
_FINISH = {"calls": 1, "call_kinds": ("finish",)}
_AGAIN = {"assembled": True, "forms_again": True}
_WITH_SPARE = {"nnodes": 2, "nodes": (*_TWO, Node(9)), **_AGAIN}
# Rank 2 was lost. Both the spare's wish and the order of hosts would put the spare in seat 1.
_SURVIVOR, _SPARE = Node(9, previous=_last(1, [2])), Node(5, prefers=1, previous=_last(None, [2]))
_OLD_LEADER = Node(0, rank=0, previous=_last(0, [2]))
_STALE = Node(3, previous=Previous("earlier", 0, 1, [(1, 2)]))
_STALE_LEADER = Node(0, rank=0, previous=Previous("earlier", 0, 0))
_ON_ONE_HOST = (Node(0, at_address=True), Node(0, previous=_last(0, [1]), at_address=True))


def _fault(*kinds):
    return {"faults": 1, "fault_kinds": kinds}


QUICK = (
    SeatingBounds("no ranks", nodes=THREE, **_fault("false silence", "deadline")),
    SeatingBounds("deadline and spare", nnodes=2, nodes=THREE, **_fault("deadline", "cancel")),
    SeatingBounds("roll call", nodes=THREE, acts=1, act_kinds=("roll",)),
    SeatingBounds("fixed and automatic", nodes=(*THREE, Node(11, rank=1))),
    SeatingBounds("spare and ending", acts=1, **_WITH_SPARE, **_FINISH),
    SeatingBounds("survivor", nodes=(_OLD_LEADER, _SURVIVOR, _SPARE, _STALE)),
    SeatingBounds("replaced leader", nodes=(_LEADER, _SURVIVOR, _SPARE, _STALE)),
    SeatingBounds("stale leader", nodes=(_STALE_LEADER, _SURVIVOR, _SPARE)),
    SeatingBounds("notice", acts=2, act_kinds=("notice", "fail"), **_WITH_SPARE),
    SeatingBounds("takeover", faults=1, **_WITH_SPARE),
    SeatingBounds("stepping down", nnodes=2, nodes=_ON_ONE_HOST),
)

FULL = (
    SeatingBounds(
        "one too many", nnodes=2, nodes=THREE, faults=1, acts=1, act_kinds=("roll", "shutdown")
    ),
    SeatingBounds("two deadlines", nnodes=2, nodes=THREE, faults=2, fault_kinds=("deadline",)),
    SeatingBounds("dialling again", nodes=THREE, faults=2, fault_kinds=("false silence",)),
    SeatingBounds(
        "mixed ranks and fault",
        nodes=(*THREE, Node(11, rank=1)),
        **_fault("power cut", "deadline"),
    ),
    SeatingBounds("survivor and fault", nodes=(_OLD_LEADER, _SURVIVOR, _SPARE), faults=1),
    SeatingBounds(
        "new leader and fault", nodes=(_LEADER, _SURVIVOR, _SPARE, _STALE), **_fault("crash")
    ),
    SeatingBounds(
        "spare at the end",
        nnodes=2,
        nodes=(*_TWO, Node(9, late=True)),
        assembled=True,
        faults=1,
        returns=True,
        **_FINISH,
    ),
    SeatingBounds(
        "spare or returner", nodes=(*THREE, Node(5)), **_AGAIN, **_fault("crash", "reset")
    ),
    SeatingBounds(
        "leader replaced", nodes=(*THREE, Node(5), _NEW_LEADER), **_AGAIN, **_fault("crash")
    ),
    SeatingBounds(
        "late fixed rank",
        nnodes=2,
        nodes=(*_TWO, Node(9, rank=1, late=True)),
        acts=1,
        act_kinds=("fail",),
        **_AGAIN,
    ),
    SeatingBounds("notice and fault", acts=1, act_kinds=("notice",), faults=1, **_WITH_SPARE),
    SeatingBounds(
        "two losses", nodes=(*THREE, Node(11), Node(12)), faults=2, fault_kinds=("crash",), **_AGAIN
    ),
    SeatingBounds(
        "notice and verdict",
        nodes=(*THREE, Node(11)),
        acts=1,
        act_kinds=("notice",),
        **_fault("crash"),
        **_AGAIN,
    ),
    SeatingBounds("two on one host", nnodes=2, nodes=(*_ON_ONE_HOST, Node(9)), faults=1),
)
