"""What a seed reached, to show that the invariants are not checked on nothing."""

from tests.programs.faults.allowances import ONE_ROUND_TRIP, bulk
from tests.programs.faults.history import NEVER
from tests.programs.faults.ranks import LARGE


def tally(history):
    """Yields the name of each thing that happened, as often as it did."""
    yield from ("assemblies" for _ in history.assemblies)
    yield from ("slow links" for _ in history.slowdowns)
    yield from ("partitions" for _ in history.cuts)
    for process in history.processes.values():
        yield from ("stalls" for _ in process.stalls)
        if process.killed_at < NEVER:
            yield "power cuts" if process.lost_power else "crashes"
    for stay in history.stays:
        yield from ("large values" for size in stay.sizes.values() if size in LARGE)
        yield from ("lists of members" for _ in stay.listed[:1])
        for letter in stay.letters:
            yield from ("replies" if letter.answers else "messages" for _ in letter.read_at)
            if letter.cancelled:
                yield "cancelled sends"
            elif letter.waited and not letter.asks:
                yield "sends that waited"
        if stay.ending is not None:
            yield f"ended {stay.ending.kind}"
        if stay.error is not None:
            yield type(stay.error).__name__
    yield from {f"seeds with {race}" for race in _races(history)}


def _races(history):
    faults = [cut.start for cut in history.cuts]
    for process in history.processes.values():
        if process.node.host.startswith("node"):
            faults += [process.killed_at, *(stall.start for stall in process.stalls)]

    def fault_between(start, end):
        return any(start <= at < min(end, history.end) for at in faults)

    for stay in history.stays:
        gone_at = min(stay.left_at, stay.process.killed_at + 1e-9)
        if stay.rank == 0 and fault_between(stay.opened_at, min(stay.entered_at, gone_at)):
            yield "a fault during assembly"
        if stay.id and fault_between(min(stay.unwound_at, stay.ended_at), gone_at):
            yield "a fault during teardown"
    for members in history.assemblies.values():
        if sum(map(_had_its_own_cause, members)) > 1:
            yield "causes that cross"
        for leader in members:
            if leader.rank == 0 and leader.ending and leader.ending.kind != "finished":
                at = leader.ended_at
                if any(it.rank and bulk(members, it, at, at) > ONE_ROUND_TRIP for it in members):
                    yield "a verdict behind a large value"


def _had_its_own_cause(stay):
    """Whether it failed or died before it had heard of any other's doing so."""
    causes = [stay.process.killed_at, *(stay.calls.get(it, NEVER) for it in ("fail", "shutdown"))]
    if stay.raised is not None or stay.gave_up:
        causes.append(stay.unwound_at)
    return min(causes) < NEVER and min(causes) <= stay.ended_at
