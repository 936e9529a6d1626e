"""The promises about time that need the whole world. The others are in `stopwatch.py`."""

import math

from tests.programs.promises import require

from ..memo import memo

_BLAMES = ("silent", "disconnected", "protocol")


def check_nobody_is_blamed(records, *, leader_was_slow, leader_blocked):
    """For a world in which every rank lives, and nothing was slow for long enough to matter."""
    for record in records:
        # The protocol says so: an unanswered shutdown blames a leader that announced no silence.
        if record.rank and record.own_cause == "shutdown" and leader_was_slow:
            continue
        for ending in filter(None, (record.verdict, record.ending)):
            require(ending.kind not in _BLAMES, "a rank that is only slow is never blamed")
        # A rank's own cause stands if the leader is too busy to answer.
        if record.ending and not (leader_was_slow or leader_blocked):
            require(record.verdict, "a rank that is only slow gets the verdict")


@memo
def check_deadline(process):
    """The tasks sleep until their alarms, so just before those there must be nothing to do."""
    rank = process.thaw()
    just_before = min(rank.deadline, 1e9) - 1e-6
    first = min((link.deadline for link in rank.rules.links.values()), default=math.inf)
    rank.rules.tick(just_before)
    idle = first > just_before and not rank.rules.effects
    require(idle, "`deadline` is never later than something that is due")
