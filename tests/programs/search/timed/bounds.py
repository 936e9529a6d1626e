"""What the network is like in one search, and how much may happen. Every order is tried."""

import math
from dataclasses import dataclass

from ..channels import Letter, Talk

KIB = 1024


@dataclass(frozen=True, eq=False)
class TimedBounds:
    name: str
    horizon: float  # when the run ends. By then nothing may be owed.
    window: tuple[float, float] = (0, 3)  # when a fault, an act or a newcomer may come

    # The setting
    start_times: tuple[float, ...] = (0, 0)  # by rank
    latency: float = 1 / 64
    dial_seconds: float = 1 / 32
    accept_seconds: float = 0  # how long each connection waits for an overloaded leader
    burst: float = math.inf  # on a thin link: the bytes that it carries each half second
    hopeless: bool = False  # whether the link is too thin for a verdict to arrive in any goodbye

    # Faults
    faults: int = 0  # in all
    victims: tuple[int, ...] = (0, 1, 2)  # the ranks that may stall or lose power
    stalls: tuple[float, ...] = ()
    holds: tuple[float, ...] = ()  # for how long one direction of a connection may carry nothing
    power_cuts: bool = False
    newcomer: bool = False  # whether another process may claim rank 1

    # The bodies
    call: str | None = None  # the one collective that each calls
    calls_at_once: bool = True  # or else at any moment in the window
    padding: int = 0  # added to the value of a broadcast
    acts: int = 0  # in all
    act_kinds: tuple[str, ...] = ("fail", "shutdown")
    silences: int = 0  # how often `allow_silence` may be entered, in all
    allowance: float = 15
    blocks: tuple[float, ...] = (14,)  # for how long a rank may then block
    talk: Talk | None = None  # each rank sends and reads as soon as it can, and calls after that


# More than the rules call bulky, and more than a receive buffer holds.
_BULK = {"call": "broadcast", "padding": 48 * KIB}
# More than it holds twice, so that a stalled rank's first read does not make room for the rest.
_MORE_BULK = {"call": "broadcast", "padding": 80 * KIB}
_ENDINGS = ("fail", "shutdown", "return")
_AT_ENTRY = (0, 0.1)  # until every rank has entered, and one more message has crossed
_THIRD_IS_LATE = (0, 0, 15)
# A window and a part fit a receive buffer, as the real ones do. The whole message does not.
_LIMITS = {"allowance": 32 * KIB, "window": 16 * KIB, "part": 6 * KIB}
_FLOOD_DOWN = {"call": "finish", "talk": Talk((Letter(0, (1,), padding=36 * KIB),), **_LIMITS)}
_FLOOD_UP = {"call": "finish", "talk": Talk((Letter(1, (0,), padding=36 * KIB),), **_LIMITS)}
_ANY_ENDING = {"acts": 1, "act_kinds": _ENDINGS}

QUICK = (
    TimedBounds("overloaded leader", 30, accept_seconds=12),
    TimedBounds("slow network", 35, latency=3),
    TimedBounds("late leader", 15, start_times=(3, 0)),
    TimedBounds("silence and act", 25, _AT_ENTRY, silences=1, acts=1),
    TimedBounds("silence and bulk", 20, _AT_ENTRY, silences=1, calls_at_once=False, **_BULK),
    TimedBounds("silence", 45, silences=1, blocks=(14, 30)),
    TimedBounds(
        "silence and power cut",
        15,
        _AT_ENTRY,
        silences=1,
        allowance=60,
        blocks=(50,),
        faults=1,
        power_cuts=True,
    ),
    TimedBounds("cut off", 25, faults=1, holds=(6, math.inf), power_cuts=True),
    TimedBounds("stall", 35, faults=1, stalls=(6, 12, 25)),
    TimedBounds("thin link", 10, (2.6, 3.6), burst=8 * KIB, acts=1, **_BULK),
    TimedBounds("thinner link", 30, (12, 12.1), burst=2 * KIB, hopeless=True, acts=1, **_BULK),
    TimedBounds("bulk and stall", 8, (0.1, 0.11), faults=1, stalls=(4,), acts=1, **_MORE_BULK),
    TimedBounds("slow assembly", 25, (0, 1.1), latency=1, faults=1, victims=(0,), stalls=(10.5,)),
    TimedBounds(
        "replacement",
        20,
        (0.06, 0.1),
        start_times=_THIRD_IS_LATE,
        faults=1,
        victims=(1,),
        power_cuts=True,
        newcomer=True,
    ),
    TimedBounds("flood and silence", 30, _AT_ENTRY, silences=1, **_FLOOD_DOWN),
    TimedBounds("flood and act", 10, _AT_ENTRY, burst=8 * KIB, acts=1, **_FLOOD_UP),
)

FULL = (
    TimedBounds(
        "two timed faults", 40, faults=2, stalls=(3, 12), holds=(3, math.inf), power_cuts=True
    ),
    TimedBounds("slow leader", 30, (0, 12), faults=2, victims=(0,), stalls=(9,), holds=(4,)),
    TimedBounds(
        "delay at the start",
        40,
        (0, 0.2),
        faults=1,
        stalls=(4, 6, 9.99, 12, 25),
        holds=(4,),
    ),
    TimedBounds(
        "stall and newcomer",
        30,
        (0, 0.1),
        start_times=_THIRD_IS_LATE,
        faults=1,
        stalls=(4, 12),
        holds=(math.inf,),
        power_cuts=True,
        newcomer=True,
    ),
    TimedBounds(
        "delay and act",
        25,
        (0, 5),
        faults=1,
        stalls=(0.5, 4, 12),
        holds=(0.5, 4),
        acts=1,
        act_kinds=_ENDINGS,
    ),
    TimedBounds(
        "three ranks",
        30,
        (0.06, 2.5),
        start_times=(0, 0, 0),
        faults=1,
        stalls=(4, 12),
        power_cuts=True,
        acts=1,
        act_kinds=("fail",),
    ),
    TimedBounds("two silences", 45, silences=2, blocks=(1, 14, 30)),
    TimedBounds("silence and two acts", 45, silences=1, blocks=(1, 14, 30), acts=2),
    TimedBounds("silence and delay", 35, silences=1, faults=1, stalls=(6,), holds=(4,)),
    TimedBounds("silence and newcomer", 25, _AT_ENTRY, silences=1, newcomer=True),
    TimedBounds(
        "silence, bulk and act",
        22,
        (0, 0.15),
        silences=1,
        acts=1,
        act_kinds=_ENDINGS,
        calls_at_once=False,
        **_BULK,
    ),
    TimedBounds(
        "thin link and act", 15, (0, 7), burst=8 * KIB, acts=1, act_kinds=_ENDINGS, **_BULK
    ),
    TimedBounds(
        "thin link, stalled worker",
        15,
        (2.5, 4),
        burst=8 * KIB,
        faults=1,
        victims=(1,),
        stalls=(1, 4),
        acts=1,
        **_BULK,
    ),
    TimedBounds(
        "bulk for three",
        10,
        (0.09, 0.15),
        start_times=(0, 0, 0),
        faults=1,
        stalls=(4,),
        acts=1,
        act_kinds=("fail",),
        **_MORE_BULK,
    ),
    TimedBounds(
        "thin link, stalled leader",
        15,
        (2.5, 4),
        burst=8 * KIB,
        faults=1,
        victims=(0,),
        stalls=(1, 4),
        acts=1,
        **_BULK,
    ),
    TimedBounds("thin link, flood down", 20, burst=8 * KIB, **_ANY_ENDING, **_FLOOD_DOWN),
    TimedBounds("thin link, flood up", 20, burst=8 * KIB, **_ANY_ENDING, **_FLOOD_UP),
    TimedBounds(
        "flood and fault", 30, (0.06, 0.2), faults=1, stalls=(4, 12), power_cuts=True, **_FLOOD_DOWN
    ),
    TimedBounds(
        "flood, stall and act",
        15,
        (0.06, 0.15),
        faults=1,
        stalls=(4,),
        **_ANY_ENDING,
        **_FLOOD_DOWN,
    ),
    TimedBounds(
        "thin flood and stall", 15, (0.06, 2), burst=8 * KIB, faults=1, stalls=(4,), **_FLOOD_DOWN
    ),
    TimedBounds("flood, silence and act", 30, _AT_ENTRY, silences=1, **_ANY_ENDING, **_FLOOD_UP),
)

# The protocol breaks a promise in each of these. docs/protocol/verification.md says how.
FAILING = (
    TimedBounds("accept at the limit", 40, accept_seconds=9.99),
    TimedBounds(
        "failure after a stall",
        12,
        (0.1, 4.2),
        faults=1,
        victims=(1,),
        stalls=(4,),
        acts=2,
        act_kinds=("fail",),
        **_MORE_BULK,
    ),
)
