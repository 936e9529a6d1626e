"""What a story of seats reached, to show that its invariants are not checked on nothing."""

from tests.programs.faults.history import NEVER
from tests.programs.faults.seats.invariants import Seating
from trio_replica import Arrived, Listening, StandingBy


def tally(history):
    """Yields the name of each thing that happened, as often as it did."""
    reigns = history.reigns()
    assemblies = [reign for reign in reigns if reign.assembled_at < NEVER]
    for reign in assemblies:
        yield "assemblies with automatic ranks"
        yield from _seats(Seating(history, assemblies, reign))
        yield from ("spares lost" for guest in reign.guests if guest.is_spare and guest.farewell)
    for visit in history.visits:
        if visit.own(Arrived) and any(isinstance(e, Listening) for _, e in visit.events):
            yield "leaders that gave way"
        if visit.own(StandingBy) and visit.id is None and visit.error is not None:
            yield f"spares that raised {type(visit.error).__name__}"
        if "notice" in visit.calls:
            yield "notices"


def _seats(seating):
    if seating.last and seating.last.leader.process is not seating.reign.leader.process:
        yield "seatings under a new leader"
    for guest in seating.reign.at_assembly:
        if guest.rank is None:
            continue
        if seating.claim(guest).fixed is not None:
            yield "seats for fixed ranks"
        elif seating.old_rank(guest) == guest.rank:
            yield "seats for survivors"
        elif seating.claim(guest).is_met:
            yield "seats by wish"
        elif seating.last:
            overdue = seating.reign.assembled_at >= seating.overdue_from
            yield "overdue seats taken" if overdue else "free seats taken"
