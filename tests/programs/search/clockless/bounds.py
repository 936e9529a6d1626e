"""How much may happen in one run. Within that, every order is tried."""

from dataclasses import dataclass

from ..channels import Letter, Talk

FAULTS = ("crash", "power cut", "reset", "false silence", "deadline", "cancel")
CALLS = ("barrier", "broadcast", "all_gather", "finish")
ACTS = ("fail", "shutdown", "request_stop", "roll")
GATHER_OR_FINISH = ("all_gather", "finish")


@dataclass(frozen=True, eq=False)
class Bounds:
    name: str
    assembled: bool = False  # whether to begin just as the leader has sent `assembled`
    faults: int = 0  # in all
    fault_kinds: tuple[str, ...] = FAULTS
    starts: int = 0  # further processes: restarts, and second claimants of a rank
    duplicates: bool = True
    returns: bool = True  # whether a body may return, at any moment
    calls: int = 0  # by each rank
    call_kinds: tuple[str, ...] = CALLS
    acts: int = 0  # in all
    act_kinds: tuple[str, ...] = ACTS
    talk: Talk | None = None  # what the ranks do on channels


def _talking(name, talk, *, returns=False, **bounds):
    return Bounds(name, assembled=True, talk=talk, returns=returns, **bounds)


_BARRIER = {"calls": 1, "call_kinds": ("barrier",)}
_FINISH = {"calls": 1, "call_kinds": ("finish",)}
# The second message waits for credit. On another channel, it waits for the window instead.
_TWO_RELAYED = Talk((Letter(1, (2,)), Letter(1, (2,))))
_TWO_CHANNELS = Talk((Letter(0, (1,)), Letter(0, (1,), "b")), deaf=(1,))
# Credit is given for two at a time, and the fourth waits for it.
_FOUR = Talk((Letter(1, (0,)),) * 4, allowance=300, window=200)
_PARTS_UP = Talk((Letter(1, (0,), padding=60),), deaf=(0,))
_PARTS_RELAYED = Talk((Letter(1, (2,), padding=60),), deaf=(2,))
_TO_SEVERAL = Talk((Letter(1, (0, 1, 2)), Letter(1, (0, 2))))
_CROSSING = Talk((Letter(1, (2,)), Letter(2, (1,))), deaf=(1, 2))
# Rank 1 has no room for another message from the leader, which must still be able to reply.
_DEAF_ASKER = Talk((Letter(0, (1,)), Letter(1, (0,), asks=True)), deaf=(1,))
_TWO_ASKS = Talk((Letter(0, (1,), asks=True),) * 2, cancels=True)
_ASK_ALL = Talk((Letter(0, (1, 2), asks=True),))

QUICK = (
    Bounds("assembly", faults=1, returns=False),
    Bounds("second claimant", starts=1, returns=False),
    Bounds(
        "restart", faults=1, fault_kinds=("power cut",), starts=1, duplicates=False, returns=False
    ),
    Bounds("two collectives", assembled=True, calls=2, call_kinds=GATHER_OR_FINISH, returns=False),
    Bounds("finish or return", assembled=True, calls=1, call_kinds=("finish",)),
    Bounds(
        "finish and stop", assembled=True, calls=1, call_kinds=("finish",), acts=1, returns=False
    ),
    Bounds("two acts", assembled=True, acts=2, returns=False),
    Bounds(
        "act and silence",
        assembled=True,
        acts=1,
        faults=1,
        fault_kinds=("false silence",),
        returns=False,
    ),
    _talking("credit", _TWO_RELAYED),
    _talking("messages and barrier", _TWO_CHANNELS, **_BARRIER),
    _talking("messages and finish", _TWO_CHANNELS, **_FINISH),
    _talking("parts and return", _PARTS_UP, returns=True, **_FINISH),
    _talking("messages and act", _TWO_CHANNELS, acts=1),
    _talking("deaf asker", _DEAF_ASKER),
    _talking("late reply", _TWO_ASKS),
)

FULL = (
    Bounds("fault and newcomer", faults=1, starts=1, returns=False),
    Bounds("two faults", faults=2, returns=False),
    Bounds("fault and act", faults=1, acts=1),
    Bounds("two newcomers", starts=2, returns=False),
    Bounds("every deadline", faults=3, fault_kinds=("deadline",)),
    Bounds(
        "forming again",
        assembled=True,
        faults=1,
        starts=3,
        duplicates=False,
        calls=1,
        call_kinds=("all_gather",),
        returns=False,
    ),
    Bounds("two late faults", assembled=True, faults=2),
    Bounds("call or return", assembled=True, calls=1),
    Bounds("two calls", assembled=True, calls=2, returns=False),
    Bounds(
        "calls and fault",
        assembled=True,
        calls=2,
        call_kinds=GATHER_OR_FINISH,
        faults=1,
        returns=False,
    ),
    Bounds("finish and fault", assembled=True, calls=1, call_kinds=("finish",), faults=1),
    Bounds("finish and act", assembled=True, calls=1, call_kinds=("finish",), acts=1),
    Bounds("three acts", assembled=True, acts=3),
    _talking("several addressees", _TO_SEVERAL),
    _talking("credit and barrier", _FOUR, **_BARRIER),
    _talking("crossing and barrier", _CROSSING, **_BARRIER),
    _talking("relaying and finish", _PARTS_RELAYED, returns=True, **_FINISH),
    _talking("delivering and fault", _TWO_CHANNELS, faults=1, **_FINISH),
    _talking("relaying and act", _TWO_RELAYED, acts=1, returns=True),
    _talking("ask and finish", _ASK_ALL, **_FINISH),
)
