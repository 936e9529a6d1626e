"""How much the stalls and slow links of one seed can excuse. Without any, these allow nothing.

They restate the documented promises, and so import no number from the library.
"""

from tests.programs.faults.history import NEVER

GOODBYE = 0.75  # seconds that a leaving rank waits for a peer that makes no progress
GRACE = 0.2  # the most by which such a wait is extended when its own rank was stalled
ONE_ROUND_TRIP = 128 * 1024  # the bytes that a simulated connection carries in one
TWO_KERNELS = (128 + 416) * 1024  # what the receiver's buffer and the sender's largest can hold
WINDOW = (32 + 16) * 1024  # the bytes of messages on a connection: a window, and one part more


def _slowdowns(history, host, start, end):
    return [slow for slow in history.slowdowns if host in slow.hosts and slow.overlaps(start, end)]


def was_slowed(history, host, start, end):
    return bool(_slowdowns(history, host, start, end))


def hop(history, host, start, end):
    """The longest that a short line takes between the leader and `host`, in this period."""
    # What was sent just before a link was mended is still on its way afterwards.
    slowdowns = _slowdowns(history, host, start - 2 * history.worst_latency, end)
    latency = max([history.latency, *(slow.latency or 0 for slow in slowdowns)])
    # On a thin link it may wait for a turn of each other connection: a packet, or 10 ms.
    turns = [len(s.hosts) * max(1448 / s.rate, 0.01) for s in slowdowns if s.rate]
    return latency + max(turns, default=0)


def letters_on_the_way(members, stay, start, end):
    """The wire size of each message that may be on its way to or from `stay` in this period."""
    for member in members:
        for letter in member.letters:
            if letter.begun_at <= end and not letter.cancelled:
                to = {*letter.to} if member is stay else {*letter.to} & {stay.rank}
                unread = {rank for rank in to if letter.read_at.get(rank, NEVER) >= start}
                # A worker's message to itself goes to the leader and back.
                trips = bool(unread) + (member is stay and stay.rank in unread)
                yield from [letter.size * 4 // 3 + 100] * trips


def bulk(members, stay, start, end):
    """The most bytes that may be ahead of a line to or from `stay` in this period.

    That is a collective's value, and of any number of messages only a window. A worker whose body
    has returned also sends the rest of its last message, since its leaving may finish the replica.
    """
    sizes = list(letters_on_the_way(members, stay, start, end))
    last = max((letter.size * 4 // 3 for letter in stay.letters), default=0)
    return min(sum(sizes), WINDOW + last * stay.completed) + max(
        (
            size
            for member in members
            for turn, size in member.sizes.items()
            if stay.calls.get(turn, NEVER) <= end and stay.answered.get(turn, NEVER) >= start
        ),
        default=0,
    )


def backlog(history, members, stay, start, end):
    """How long a line to or from `stay` may have to wait behind a value."""
    if stay.rank == 0 or not (size := bulk(members, stay, start, end)):
        return 0
    slowdowns = _slowdowns(history, stay.host, start, end)
    thin = max((size * len(slow.hosts) / slow.rate for slow in slowdowns if slow.rate), default=0)
    round_trips = size // ONE_ROUND_TRIP + last_message_round_trips(stay)
    return thin + round_trips * 2 * hop(history, stay.host, start, end)


def last_message_round_trips(stay):
    """A worker whose body has returned writes its `leave` behind its last message, in windows."""
    if not (stay.rank and stay.completed and stay.letters):
        return 0
    return max(letter.size * 4 // 3 for letter in stay.letters) // (16 * 1024)


def awaited(members, stay):
    """The workers for which `stay` waits, since their `finished` is behind a full window.

    The leader waits for all of those, and a worker only for itself.
    """
    leader = next((member for member in members if member.rank == 0), None)
    if not (leader and leader.ending and leader.ending.kind == "finished"):
        return []
    return [
        worker
        for worker in (members if stay is leader else [stay])
        if worker.rank and sum(letters_on_the_way(members, worker, 0, leader.ended_at)) >= 32 * 1024
    ]


def delivering(history, members, stay):
    """How long the network may take over the messages for a worker that is `awaited`."""
    leader = next(member for member in members if member.rank == 0)
    period = leader.ended_at, min(stay.ended_at, history.end)
    size = sum(letters_on_the_way(members, stay, *period))
    slowdowns = _slowdowns(history, stay.host, *period)
    thin = max((size * len(slow.hosts) / slow.rate for slow in slowdowns if slow.rate), default=0)
    # Each round trip confirms at least half a window.
    return thin + (size // (16 * 1024) + 1) * 2 * hop(history, stay.host, *period)


def stalled(process, start, end):
    """For how many seconds of this period it was frozen."""
    return sum(max(min(stall.end, end) - max(stall.start, start), 0) for stall in process.stalls)


def after(start, seconds, processes, *, grace=0):
    """When something that takes `seconds` is done, if each stall of these processes holds it up.

    A rank whose timer fires late gives its peer as long again, up to `grace`.
    """
    deadline = start + seconds
    stalls = [stall for process in set(processes) for stall in process.stalls]
    for stall in sorted(stalls, key=lambda stall: stall.start):
        if stall.overlaps(start, deadline):
            deadline += stall.end - max(stall.start, start) + min(stall.end - stall.start, grace)
    return deadline


def excused_until(stay, stall):
    """Until when `stay` had told its peers that it might be silent, when this stall began."""
    covering = [e.until for e in stay.excuses if e.start <= stall.start < e.end] if stay else []
    return max(covering, default=-NEVER)


def stalled_too_long(history, process, timeout, host, start, end, stay=None):
    """Whether a peer with this `timeout` may have lost `process`, to a stall in this period.

    `host` is the worker's. Beats go every third of the timeout, so a stall is harmless
    if it leaves that much and a round trip to spare.
    """
    members = history.assemblies.get(stay.id, []) if stay else []
    values = [(member.calls[turn], turn) for member in members for turn in member.sizes]
    quiet_since = woke_at = -NEVER
    for stall in process.stalls:
        # A rank that is in the middle of a large value may put off a beat until it has read it.
        # So two stalls can add up, and one can begin with a beat that is already overdue.
        if stall.start > woke_at + (timeout / 2 if values else 0):
            begun = [at for at, turn in values if stay.answered.get(turn, NEVER) >= stall.start]
            put_off = min(stall.start - min([stall.start, *begun]), timeout / 3)
            quiet_since = stall.start - timeout / 3 - put_off
        woke_at = stall.end
        round_trip = 2 * hop(history, host, quiet_since, woke_at + timeout)
        lost_at = max(quiet_since, excused_until(stay, stall)) + timeout
        if stall.overlaps(start, end) and woke_at + round_trip >= lost_at:
            return True
    return False
