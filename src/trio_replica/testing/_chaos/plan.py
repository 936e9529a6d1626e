"""Which faults a seed injects, and when. This is plain data, drawn before anything runs.

Faults at uniform times would nearly all hit a replica at rest, one at a time. Bugs live elsewhere:
where a second fault lands while the first is being dealt with. So faults come in bursts. The first
of a burst comes at a time, and each of the others either crosses an earlier one within a few
latencies, or waits for a cue, such as the verdict or the next assembly.

Chance alone seldom draws four stories that launchers often get wrong, so some bursts tell those:
a second fault during a restart, a node that returns under another rank, a fault that outlasts any
cleanup, and a child that dies while all else is well.

No fault refers to another, and nothing is drawn during the run. So a plan with one fault removed
has all the others as they were, which is what shrinking needs.
"""

import dataclasses
import random
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from ..._events import Assembled, Ended, Event, Joined, Listening, Restarting

FaultKind = Literal[
    "crash", "power_off", "freeze", "partition", "slow", "dns", "kill_child", "sigterm"
]
KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
USUAL_KINDS = tuple(kind for kind in KINDS if kind != "sigterm")
_NEED_TWO_NODES = "partition", "slow"
# These lose a rank, if they last. The first two leave its process alive, with all that it knows.
_LOSING: list[FaultKind] = ["freeze", "freeze", "partition", "power_off", "crash"]
# These do not, but a launcher may be ready for them only while its replica runs.
_DISTURBING: list[FaultKind] = ["sigterm", "sigterm", "dns", "slow"]

_ASSEMBLY_CUES: list[type[Event]] = [Listening, Joined, Joined, Assembled]
_CUES: list[type[Event]] = [Ended, Ended, Ended, Restarting, *_ASSEMBLY_CUES]
_RESTART_CUES: list[type[Event]] = [Restarting, Joined, Assembled, Assembled]
# In timescales: a blip, less than a silence timeout, about one, and clearly more.
_LENGTHS = (0.001, 0.1), (0.25, 0.6), (0.25, 0.6), (0.6, 1.1), (1.1, 2.2), (1.1, 2.2), (2.2, 6)
_LONG_OUTAGE = 30, 40  # By default, longer than an assembly waits.
_ROOM_FOR_A_STORY = 6  # A loss and the restart after it need this much time.
LONGEST_OVERRUN = 6  # of a fault that is to outlast a cleanup


@dataclasses.dataclass(frozen=True, slots=True)
class Fault:
    """It lands `delay` after the time `at`, or after the first `cue` from then on, on any node."""

    kind: FaultKind
    rank: int  # Here a rank is the N of the machine `nodeN`. With spares, a node's own may differ.
    at: float
    cue: type[Event] | None = None
    delay: float = 0
    seconds: float = 0  # until it is mended, or its victim is replaced
    side: tuple[int, ...] = ()  # of a partition or a slow link. The rest are on the other side.
    one_way: bool = False
    latency: float | None = None  # of a link, or of a lookup
    bytes_per_second: float | None = None
    answers: bool = False  # The name server is only slow.
    child: int = 0  # Counted round and round the node's children.
    by_seat: bool = False  # `rank` and `side` mean whichever machines have those ranks by then.
    outlasts: bool = False  # The healing waits for it to end.


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    starts: tuple[float, ...]  # when each rank first starts
    faults: tuple[Fault, ...]
    replacement_delays: tuple[float, ...]  # Used in turn for each rank's nodes that end unharmed.


def kinds_of(faults: Iterable[str] | None, nnodes: int) -> list[FaultKind]:
    """Check the user's list. The order is fixed, so that a set gives one plan in every process."""
    if isinstance(faults, str):
        raise TypeError(f"faults is a list of kinds, such as [{faults!r}]")
    named = list(USUAL_KINDS if faults is None else faults)
    for kind in named:
        if kind not in KINDS:
            raise ValueError(f"there is no fault {kind!r}: choose among {', '.join(KINDS)}")
    impossible = _NEED_TWO_NODES if nnodes == 1 else ()
    kinds = [kind for kind in KINDS if kind in named and kind not in impossible]
    if named and not kinds:
        raise ValueError(f"{named[0]} needs two nodes or more, and this simulation has one")
    return kinds


class Dice:
    """Draws the plan of one seed. `latency` is the most that a message usually takes."""

    def __init__(
        self, seed: int, nnodes: int, spares: int, timescale: float, latency: float
    ) -> None:
        self._random = random.Random(f"chaos {seed}")
        self._seats = nnodes
        self._machines = nnodes + spares
        self._timescale = timescale
        self._latency = latency
        self._long_outage_chance = 0.0

    def plan(self, kinds: Sequence[FaultKind], seconds: float, outlast: float | None) -> Plan:
        """With `outlast`, some plans end with a fault that holds for longer than that."""
        chance, timescale = self._random, self._timescale
        self._long_outage_chance = 0.03 if outlast is None else 0  # Or the last fault may be one.
        spread = min(chance.choice((0, 3 * self._latency, 0.1 * timescale)), seconds / 2)
        starts = tuple(chance.uniform(0, spread) for _ in range(self._machines))
        delays = tuple(max(self._length(), 0.01 * timescale) for _ in range(5))
        if not kinds:
            return Plan(starts, (), delays)
        losing = [kind for kind in _LOSING if kind in kinds]
        faults: list[Fault] = []
        has_room = bool(losing) and seconds >= _ROOM_FOR_A_STORY * timescale
        # A crashed peer refuses at once, so no cleanup waits for it.
        silent: list[FaultKind] = [kind for kind in losing if kind != "crash"]
        if silent and outlast is not None and chance.random() < 0.3:
            faults.append(self._outlasting(silent, seconds, outlast))
            seconds = faults[0].at  # The rest come first, while there is a replica to hit.
        if has_room and self._machines > self._seats > 2 and chance.random() < 0.4:
            faults += self._change_of_rank(losing, chance.uniform(0.01, 0.2) * seconds)

        # Some faults hide the effects of others, so each seed leaves some kinds out altogether.
        some_kinds = chance.sample(kinds, chance.randint(1, len(kinds)))
        most_bursts = max(2, round(seconds / timescale / 10))
        times = [chance.uniform(0, 0.9 * seconds) for _ in range(chance.randint(1, most_bursts))]
        if chance.random() < 0.4:
            times[0] = 0
        for at in sorted(times):
            # Later faults may wipe out the harm, so the last burst is the one that counts most.
            if has_room and at and chance.random() < (0.7 if at == max(times) else 0.3):
                faults += self._during_a_restart(losing, kinds, at)
            else:
                faults += self._burst(some_kinds, at)
        if "kill_child" in kinds and chance.random() < 0.25:
            # In a burst there is seldom a child to kill, and the next restart would hide its death.
            at = chance.uniform(0.9, 1) * seconds
            faults.append(self._fault(["kill_child"], at, cue=None, delay=0))
        return Plan(starts, tuple(faults), delays)

    def _outlasting(self, losing: list[FaultKind], seconds: float, outlast: float) -> Fault:
        """Cleanup that waits for a lost peer is still waiting when its time is up.

        Every worker knows the leader, so that is the peer most often waited for.
        """
        chance = self._random
        length = round(outlast + self._timescale * chance.uniform(3, LONGEST_OVERRUN), 3)
        rank = 0 if chance.random() < 0.6 else chance.randrange(self._seats)
        at = max(seconds - length, 0.3 * seconds)
        return dataclasses.replace(self._loss(losing, rank, at), seconds=length, outlasts=True)

    def _change_of_rank(self, losing: list[FaultKind], at: float) -> list[Fault]:
        """One worker loses its seat to a spare, returns as a spare, and takes another's seat."""
        first, second = self._random.sample(range(1, self._seats), 2)
        later = at + self._timescale * self._random.uniform(4, 6)
        return [self._loss(losing, first, at), self._loss(losing, second, later)]

    def _during_a_restart(
        self, losing: list[FaultKind], kinds: Sequence[FaultKind], at: float
    ) -> list[Fault]:
        chance = self._random
        first = self._loss(losing, chance.randrange(self._seats), at)
        rank = chance.choice([rank for rank in range(self._seats) if rank != first.rank] or [0])
        disturbing = [kind for kind in _DISTURBING if kind in kinds]
        if disturbing and chance.random() < 0.5:  # between the attempts
            second = self._fault(disturbing, at, chance.choice((Ended, Restarting)), self._moment())
            if second.kind == "sigterm":  # It matters only to a survivor.
                second = dataclasses.replace(second, rank=rank, by_seat=True)
            return [first, second]
        second, cue = self._loss(losing, rank, at), chance.choice(_RESTART_CUES)
        return [first, dataclasses.replace(second, cue=cue, delay=self._moment())]

    def _loss(self, losing: list[FaultKind], rank: int, at: float) -> Fault:
        """A fault that is sure to lose this rank."""
        kind = self._random.choice(losing)
        seconds = _tidy(self._timescale * self._random.uniform(1.5, 2.5))
        return Fault(kind, rank, at, seconds=seconds, side=(rank,), by_seat=True)

    def _burst(self, kinds: Sequence[FaultKind], at: float) -> list[Fault]:
        chance = self._random
        cue = None if at else chance.choice(_ASSEMBLY_CUES)
        burst = [self._fault(kinds, at, cue, self._moment())]
        for _ in range(chance.choice((0, 1, 1, 2, 2, 4))):
            if chance.random() < 0.4:
                other = chance.choice(burst)
                cue, delay = other.cue, other.delay + self._few_hops()
            else:
                cue, delay = chance.choice(_CUES), self._moment()
            burst.append(self._fault(kinds, at, cue, delay))
        return burst

    def _fault(
        self, kinds: Sequence[FaultKind], at: float, cue: type[Event] | None, delay: float
    ) -> Fault:
        chance, timescale = self._random, self._timescale
        rank = 0 if chance.random() < 0.2 else chance.randrange(self._machines)
        fault = Fault(chance.choice(kinds), rank, at, cue, delay, self._length())
        match fault.kind:
            case "partition":
                one_way = chance.random() < 0.4
                return dataclasses.replace(fault, side=self._side(rank), one_way=one_way)
            case "slow":
                far = _tidy(timescale * chance.choice((0.01, 0.03, 0.1, 0.3)))
                thin = chance.choice((2_000, 50_000, 200_000, 500_000, 2_000_000))
                latency, rate = chance.choice(((far, None), (None, thin), (far, thin)))
                return dataclasses.replace(
                    fault, side=self._side(rank), latency=latency, bytes_per_second=rate
                )
            case "dns":
                return dataclasses.replace(
                    fault,
                    rank=chance.choice((0, 0, rank)),
                    seconds=fault.seconds + timescale,  # Only a new connection notices it.
                    latency=_tidy(timescale * chance.choice((0.01, 0.3, 0.6, 1.2))),
                    answers=chance.random() < 0.5,
                )
            case "kill_child":
                return dataclasses.replace(fault, child=chance.randrange(60))
        return fault

    def _side(self, rank: int) -> tuple[int, ...]:
        """Mostly `rank` alone, on either side. Sometimes it has company."""
        chance = self._random
        others = [other for other in range(self._machines) if other != rank]
        company = chance.sample(others, chance.choice((0, 0, chance.randrange(len(others)))))
        side = {rank, *company}
        return tuple(sorted(side if chance.random() < 0.5 else set(others) - side))

    def _few_hops(self) -> float:
        return self._random.choice((0, 1, 1, 3)) * self._random.uniform(0, self._latency)

    def _moment(self) -> float:
        """While messages are in flight, or else during a pause, a cleanup or a load."""
        if self._random.random() < 0.6:
            return self._few_hops()
        return self._timescale * 10 ** self._random.uniform(-3, 0)

    def _length(self) -> float:
        chance = self._random
        is_long = chance.random() < self._long_outage_chance
        least, most = _LONG_OUTAGE if is_long else chance.choice(_LENGTHS)
        return _tidy(self._timescale * chance.uniform(least, most))


def _tidy(seconds: float) -> float:
    """People will read these numbers."""
    return float(f"{seconds:.3g}")
