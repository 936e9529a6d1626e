"""What the story of seats writes down, and the assemblies that can be read from that."""

from dataclasses import dataclass, field

from tests.programs.faults.history import NEVER, History, Process, Span
from tests.programs.promises import require
from trio_replica import (
    Arrived,
    Assembled,
    Departed,
    Dropped,
    Ending,
    Event,
    Joined,
    Listening,
    StandingBy,
)


@dataclass(eq=False)
class Visit:
    """One `open_replica()` of one process, from its first dial to its end."""

    process: Process
    fixed_rank: int | None
    wish: int | None
    timeout: float
    opened_at: float
    events: list[tuple[float, Event]] = field(default_factory=list)

    id: str | None = None
    attempt: int | None = None
    rank: int | None = None
    entered_at: float = NEVER
    calls: dict[str, float] = field(default_factory=dict)  # by verb
    excuses: list[Span] = field(default_factory=list)  # from asking for a silence to having it
    unwound_at: float = NEVER
    ending: Ending | None = None
    ended_at: float = NEVER
    error: BaseException | None = None
    left_at: float = NEVER
    was_the_last: bool = False  # Its process ended with it.

    @property
    def pid(self):
        return self.process.node.pid

    @property
    def over_at(self):
        return min(self.left_at, self.process.killed_at)

    def own(self, kind):
        """The times of the events of this kind that are about itself."""
        return [at for at, e in self.events if isinstance(e, kind) and e.pid == self.pid]

    def __str__(self):
        return f"pid {self.pid} on {self.process.node.host}, from {self.opened_at:.6f} s"


@dataclass(eq=False)
class Guest:
    """A process for as long as one leader had it on one connection."""

    process: Process
    since: float
    until: float = NEVER
    rank: int | None = None
    farewell: Departed | Dropped | None = None
    is_spare: bool = False


@dataclass(eq=False)
class Reign:
    """One leader's time at the port, as its events tell it."""

    leader: Visit
    since: float
    guests: list[Guest] = field(default_factory=list)
    at_assembly: list[Guest] = field(default_factory=list)

    @property
    def assembled_at(self):
        return self.leader.entered_at if self.leader.rank == 0 else NEVER

    @property
    def seats(self):
        workers = {guest.rank: guest.process for guest in self.at_assembly if guest.rank}
        return {0: self.leader.process} | workers

    def __str__(self):
        return f"the assembly at {self.assembled_at:.6f} s"


@dataclass
class SeatingHistory(History):
    silence_timeout: float = 0
    seat_timeout: float | None = None
    visits: list[Visit] = field(default_factory=list)

    def reigns(self):
        """In order of time, since there is one port."""
        reigns = filter(None, map(self._reign_of, self.visits))
        return sorted(reigns, key=lambda reign: reign.since)

    def _reign_of(self, visit):
        reign, here, until = None, {}, min(visit.ended_at, visit.over_at)
        for at, event in visit.events:
            match event:
                case Listening():
                    reign = Reign(visit, at)
                case _ if reign is None:
                    pass
                case Arrived(pid=visit.pid):  # It has given way, and is a worker.
                    until = at
                    break
                case Joined(rank, _, pid) if pid in here and here[pid].rank is None:
                    here[pid].rank = rank
                case Arrived(pid=pid) | Joined(pid=pid):
                    require(pid not in here, "no process has two places", f"{event} on {visit}")
                    here[pid] = Guest(self.processes[pid], at, rank=getattr(event, "rank", None))
                    reign.guests.append(here[pid])
                case StandingBy(pid=pid):
                    here[pid].is_spare = True
                case Departed(pid=pid) | Dropped(pid=pid) if pid in here:
                    guest = here.pop(pid)
                    guest.until, guest.farewell = at, event
                case Assembled():
                    reign.at_assembly = list(here.values())
        for guest in here.values():
            guest.until = until
        return reign

    def undisturbed(self, processes, start, end):
        """Whether no fault touched these processes, or their way to the leader, in this period.

        A fault that ended a little earlier counts too, since what it began may not be over.
        """
        start -= 2 * self.silence_timeout + 2 * self.worst_latency
        for process in processes:
            host = process.node.host
            slowdowns = [slow for slow in self.slowdowns if host in slow.hosts]
            spans = [*process.stalls, *slowdowns, *self.cuts_between("node0", host)]
            if process.killed_at <= end or any(span.overlaps(start, end) for span in spans):
                return False
        return True
