"""The promises that both the exhaustive search and the fault simulation check.

Each checker writes down what the ranks did and saw in the plain records here, and keeps for itself
only the promises that the other cannot observe. Nothing here uses the library's rules, so a wrong
rule cannot vouch for itself.

- Nobody enters until all are seated, one process to a rank. All have one id and the highest
  attempt.
- Only a second live claimant is refused, or a process with the wrong settings.
- A collective returns only when all have called it, with that turn's values. Different collectives
  are a mismatch for all.
- All get the same reason to stop, and it is one that a rank gave.
- All that hear the leader report the same cause. A rank that is cut off blames the leader or
  itself.
- A replica finishes only when all work is done, and shuts down only when a rank called
  `shutdown()`.
- A block raises `RankLost` if, and only if, its work was cut short or a rank failed. The error is
  the rank's ending.
- A message arrives once, in order, and where it was sent.
- What is sent before a collective is there after it, unless the replica fails. That includes
  `finish()`, also when the last rank just leaves its block.
- A sender waits for a rank that does not read, which bounds the leader's queues too.
- No rank is seated twice, no process has two places, and a fixed rank wins its seat.
- A survivor keeps its rank, and its seat waits until it is overdue. Anybody else takes only a seat
  that is free, except a new process that prefers that rank.
- Such a process gets its wish, unless another has as good a claim.

Each also checks in its own way, from the wire or from the ranks' programs, that a live holder keeps
its seat, that an `ask` returns its own replies, that a connection holds at most a window of
messages and one part, and that a verdict lists the ranks that gave notice.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trio_replica import Ending


class Violation(AssertionError):
    """A promise was broken."""

    def __init__(self, invariant, *evidence):
        super().__init__(": ".join(map(str, (invariant, *evidence))))
        self.invariant = invariant


def require(condition, promise, *evidence):
    if not condition:
        raise Violation(promise, *evidence)


# The block. `ranks` has a record for each rank of one assembly, or for as many as are known.

MISMATCH = object()  # The result of a collective that raised `CollectiveMismatch`.


class Call(NamedTuple):
    op: str
    root: int = 0
    value: object = None


@dataclass(eq=False, kw_only=True)
class RankRecord:
    rank: int
    own_attempt: int
    attempt: int | None = None  # `replica.attempt`, once it has entered
    collectives: tuple[Call, ...] = ()  # `finish` included
    own_stop_reason: str | None = None
    stop_reason: str | None = None
    own_cause: str | None = None  # how its body ended the replica, or tried to: an `EndingKind`
    ending: Ending | None = None

    def __str__(self):
        return f"rank {self.rank}"


def check_entry(nnodes, seats, entered):
    """`seats` has the leader's process for each rank, and `entered` pairs of rank and process."""
    require(sorted(seats) == [*range(nnodes)], "nobody enters until everybody is seated", seats)
    require(len(dict(entered)) == len(entered), "no rank is seated twice", entered)
    for rank, process in entered:
        require(seats.get(rank) == process, "a process has the rank it was given", entered, seats)


def check_refusal(who, *, has_rival):
    require(has_rival, "nobody is refused but a second live claimant", who)


def check_attempt(nnodes, ranks):
    attempts = {record.attempt for record in ranks} - {None}
    require(len(attempts) == 1, "all have the same id and attempt", attempts)
    [attempt], highest = attempts, max(record.own_attempt for record in ranks)
    right = attempt == highest if len(ranks) == nnodes else attempt >= highest
    require(right, "the attempt is the highest among all", attempt)


def check_result(nnodes, ranks, who, turn, result):
    """`who` has had `result` from its collective number `turn`, counting from 0."""
    calls = {it.rank: it.collectives[turn] for it in ranks if len(it.collectives) > turn}
    require(len(calls) == nnodes, "a collective returns only when all have called", who, [*calls])
    if len({(call.op, call.root) for call in calls.values()}) > 1:
        require(result is MISMATCH, "different collectives are a mismatch for all", who)
        return
    values = [calls[rank].value for rank in range(nnodes)]
    expected = {"broadcast": values[calls[0].root], "all_gather": values}.get(calls[0].op)
    require(result == expected, "a result is made of this turn's values", who)


def check_stop(ranks):
    reasons = {record.stop_reason for record in ranks} - {None}
    asked = {record.own_stop_reason for record in ranks}
    require(len(reasons) <= 1 and reasons <= asked, "all get the same reason to stop", reasons)


def check_finished(nnodes, ranks, who):
    """`who` has learned that the replica finished. The last rank may just have left its block."""
    rest = [it for it in ranks if not it.collectives or it.collectives[-1].op != "finish"]
    done = len(ranks) == nnodes and [record.own_cause for record in rest] in ([], ["left"])
    require(done, "finish() returns only when all work is done", who)


def check_ending(nnodes, ranks, who, verdict, *, hears_leader):
    ending = who.ending
    if hears_leader:
        same = ending == verdict
        require(same, "all that hear the leader report the same cause", who, ending, verdict)
    else:
        own = (ending.kind, ending.rank) == (who.own_cause, who.rank)
        lost_leader = ending.rank == 0 and ending.kind in ("disconnected", "silent")
        promise = "a rank that is cut off blames the leader or itself"
        require(own or lost_leader, promise, who, ending)
        require(ending.kind != "shutdown", "a shutdown needs the leader's word", who)
    if ending.kind == "finished":
        check_finished(nnodes, ranks, who)
    elif ending.kind == "shutdown":
        meant = any(record.own_cause == "shutdown" for record in ranks)
        require(meant, "only shutdown() cuts work short without an error", who)


def check_loss(who, loss):
    """`loss` is the `RankLost` that came out of the block, as an `Ending`, or else `None`."""
    due = ending = who.ending
    if ending.kind == "finished" and who.own_cause in ("raised", "cancelled"):
        due = Ending(who.own_cause, who.rank, "")
    elif ending.kind in ("finished", "shutdown") or ending.kind == who.own_cause == "left":
        due = None
    promise = "a block raises RankLost if, and only if, its work was cut short or a rank failed"
    require(loss == due, promise, who, loss, ending)


# Channels. `awaited` has the messages on one channel that one addressee has yet to get.


@dataclass(eq=False, kw_only=True)
class Sent:
    number: int
    sender: RankRecord
    # Both are infinite until it is known to have been sent. A sender's tasks may send at once, so
    # it need only come before the messages that are numbered from `sent_before`.
    sent_before: float = math.inf
    after_turn: float = math.inf  # how many collectives its sender had called

    def __str__(self):
        return f"message {self.number} of {self.sender}"


def check_arrival(awaited, who, message, sender):
    """`who` has got `message`, which says that it is from the rank `sender`."""
    once = message in awaited and sender == message.sender.rank
    require(once, "a message arrives once, where it was sent", who, message)
    for other in awaited:
        overtaken = other.sender is message.sender and other.sent_before <= message.number
        require(not overtaken, "messages arrive in order", who, message, other)


def check_nothing_is_late(awaited, who, *, results, finished=False):
    """None of `awaited` was there when `who` had the results of this many collectives."""
    for message in awaited:
        due = message.after_turn < results
        require(not due, "what is sent before a collective is there after it", who, message)
        if finished:  # Only a message that was sent during `finish()` can be too late.
            sender = message.sender
            due = message.after_turn <= sum(call.op != "finish" for call in sender.collectives)
            require(not due, "what is sent before finish() is there after it", who, message)


def check_backlog(who, unread_bytes, allowance):
    """This bounds the leader's queues too, since what waits there is sent and unread."""
    promise = "a sender waits for a rank that does not read"
    require(unread_bytes < allowance, promise, who, unread_bytes)


# Seats


class Claim(NamedTuple):
    """What one process was entitled to at an assembly, and the `rank` that it got, if any."""

    pid: int
    rank: int | None
    fixed: int | None = None
    kept: int | None = None  # its rank in the last assembly, if it can show that
    wish: int | None = None  # the rank that it prefers, if it is a new process

    @property
    def is_met(self):
        return self.rank is not None and self.rank in (self.fixed, self.kept, self.wish)


def seats_freed_by(verdict, leaving):
    holder_stays = verdict.kind in ("raised", "finished", "shutdown")
    return {*leaving} if holder_stays else {*leaving, verdict.rank}


def check_seats(claims, free):
    """`free` has the seats that anybody may take: those that were freed, or are overdue."""
    seated = [claim for claim in claims if claim.rank is not None]
    holders = {claim.rank: claim for claim in seated}
    require(len(holders) == len(seated), "no rank is seated twice", seated)
    require(len({it.pid for it in seated}) == len(seated), "no process has two places", seated)
    fixed = {0, *(claim.fixed for claim in claims)}
    for claim in claims:
        if claim.fixed is not None:
            require(claim.rank == claim.fixed, "a fixed rank wins its seat", claim)
        elif claim.kept is not None and claim.kept not in fixed:
            require(claim.rank == claim.kept, "a survivor keeps its rank", claim)
    for claim in claims:
        granted = claim.wish not in holders or holders[claim.wish].is_met
        require(granted, "a wish is granted unless another has as good a claim", claim)
    for claim in seated:
        allowed = claim.is_met or claim.rank in free
        require(allowed, "a seat waits for its holder until that is overdue", claim)
