"""What the leader says when assembly times out: who is missing, and what may explain it.

The empty seats alone would mislead. Deadlines pass one after another, so by the time that the
leader's does, punctual workers may have given up and left. They are not the cause, and a message
that listed them would hide the one node that is. So they are remembered, and left out.

A worker that was refused or dropped is the likeliest cause, so the last few of those are noted.
"""

from collections.abc import Mapping

from .._util.text import clip, format_ranks, to_ranges
from .._wire import messages as wire
from .plan import plan_seats
from .unseated import UnseatedPeers

_KEPT_NOTES = 8
_NAMED = 32
_NAMED_ADDRESSES = 4


class Absences:
    def __init__(self, leader: wire.Join) -> None:
        self._leader = leader
        self._gave_up: set[int] = set()
        self._gave_up_without_a_rank: dict[str, wire.Join] = {}  # By ticket.
        self._culprits: wire.Ranges = []  # A cache, as thousands may give up at once.
        self._cached_as_overdue = False
        self._notes: dict[str, None] = {}
        self.other_leaders = ""  # Why the missing may be leading too. No later note displaces it.

    def came(self, join: wire.Join) -> None:
        self._gave_up.discard(join.rank)
        self._culprits = []

    def gave_up(self, join: wire.Join) -> None:
        if not join.automatic:
            self._gave_up.add(join.rank)
        elif len(self._gave_up_without_a_rank) < self._leader.nnodes:
            self._gave_up_without_a_rank[join.ticket] = join

    def dropped(self, join: wire.Join, detail: str) -> None:
        if join.rank not in self._gave_up and join.ticket not in self._gave_up_without_a_rank:
            self._culprits = []
            who = join.host
            if not join.automatic:
                who = f"the worker in seat {join.rank} ({join.host}, pid {join.pid})"
            self.note(f"dropped {who}: {detail}")

    def note(self, note: str) -> None:
        self._notes[clip(note, 1000)] = None
        if len(self._notes) > _KEPT_NOTES:
            del self._notes[next(iter(self._notes))]

    def explain(self, seated: Mapping[int, wire.Join], unseated: UnseatedPeers) -> wire.TimedOut:
        rankless = [*self._gave_up_without_a_rank.values(), *unseated.joins.values()]
        if not self._culprits or self._cached_as_overdue != unseated.overdue:
            self._cached_as_overdue = unseated.overdue
            empty = set(range(self._leader.nnodes)) - seated.keys()
            had_all_stayed = plan_seats(
                self._leader, seated, dict(enumerate(rankless)), overdue=unseated.overdue
            )
            never_came = empty - had_all_stayed.keys() - self._gave_up
            self._culprits = to_ranges(never_came or empty - unseated.plan(seated).keys())
        notes = list(self._notes)
        if self.other_leaders:
            notes.insert(0, self.other_leaders)
        if self._gave_up:
            if len(self._gave_up) > _NAMED:
                who = f"{len(self._gave_up)} workers"
            elif len(self._gave_up) > 1:
                who = f"the workers for seats {format_ranks(self._gave_up)}"
            else:
                who = f"the worker for seat {format_ranks(self._gave_up)}"
            notes.append(f"{who} joined, but reached a deadline earlier")
        # With automatic ranks, a missing rank does not say which host is missing.
        if count := len(rankless):
            hosts = ", ".join(join.host[:100] for join in rankless[:_NAMED])
            more = f" and {count - _NAMED} more" if count > _NAMED else ""
            notes.append(f"those that came without a rank were on {hosts}{more}")
        if not unseated.overdue and any(join.last_in_line for join in unseated.joins.values()):
            notes.append("one that had given notice was last in line, and its turn had not come")
        return wire.TimedOut(self._culprits, notes)


def describe_other_leaders(name: str, addresses: list[str]) -> str:
    """For an automatic leader that finds other hosts' `addresses` under the replica's `name`."""
    shown = ", ".join(addresses[:_NAMED_ADDRESSES])
    if len(addresses) > _NAMED_ADDRESSES:
        shown += f" and {len(addresses) - _NAMED_ADDRESSES} more"
    return (
        f"{name} seems to name more than one host: besides this leader's, it resolves to {shown}. "
        "A node with an automatic rank leads if the name resolves to its own host, so several may "
        "be leading, each waiting for the others. Give an address that names one host. In "
        "Kubernetes, a headless Service names all of its pods: put one rank-0 pod behind a Service "
        "of its own, and leave the rest automatic"
    )
