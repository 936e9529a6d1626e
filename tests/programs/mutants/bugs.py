"""The bugs that the command plants: each replaces text that occurs exactly once in a file."""

from typing import NamedTuple


class Mutant(NamedTuple):
    bug: str
    file: str
    correct: str
    wrong: str
    # What to try first: the name of one quick search, or of another check. It only saves time.
    caught_by: str = ""

    def plant(self, source):
        if (count := source.count(self.correct)) != 1:
            raise ValueError(
                f"the mutant {self.bug!r} no longer applies: {self.file} has {self.correct!r} "
                f"{count} times. Update it in tests/programs/mutants/bugs.py"
            )
        return source.replace(self.correct, self.wrong)


_LEADER = "_core/leader.py"
_MEMBER = "_core/member.py"
_WORKER = "_core/worker.py"
_LINK = "_core/link.py"
_TURN = "_services/collectives.py"
_NOTICES = "_services/notices.py"
_CHANNELS = "_services/channels.py"
_PACING = "_services/pacing.py"
_PLAN = "_seats/plan.py"
_UNSEATED = "_seats/unseated.py"
_SEATING = "_seats/leader.py"
_SEATLESS = "_seats/worker.py"
_DIALLER = "_admission/dialler.py"
_BLOCK = "_block.py"

MUTANTS = (
    # In the decisions
    Mutant(
        "the leader assembles with a seat empty",
        _LEADER,
        "        if len(self.links) < self.me.nnodes - 1:",
        "        if self.seats:\n"
        "            return True\n"
        "        if len(self.links) < self.me.nnodes - 1:",
        caught_by="assembly",
    ),
    Mutant(
        "a claimant evicts a holder that answered",
        _SEATING,
        "if holder.rank is not None and holder",
        "if self.assembled and holder",
        caught_by="assembly",
    ),
    Mutant(
        "the attempt is the leader's, not the highest",
        _LEADER,
        "max(join.attempt for join in joins)",
        "joins[0].attempt",
        caught_by="second claimant",
    ),
    Mutant(
        "the verdict reaches only the leader",
        _LEADER,
        "link.send_last(verdict, line, now)",
        "pass",
        caught_by="assembly",
    ),
    Mutant(
        "a deadline that crosses `assembled` is ignored",
        _LEADER,
        'deadline passed at assembly")\n            self.end_replica(rank, cause, now)',
        'deadline passed at assembly")',
        caught_by="assembly",
    ),
    Mutant(
        "a finisher that leaves is counted twice",
        _LEADER,
        "len(self.done | {rank})",
        "len(self.done) + 1",
        caught_by="finish or return",
    ),
    Mutant(
        "all_gather is in order of arrival",
        _TURN,
        "[self.calls[rank].value for rank in range(self.nnodes)]",
        "[call.value for call in self.calls.values()]",
        caught_by="two collectives",
    ),
    Mutant(
        "a rank prefers its own cause to the verdict",
        _MEMBER,
        "self._end_with(understood(message))",
        "self._end_with(self.end or message)",
        caught_by="finish or return",
    ),
    Mutant(
        "a shutdown succeeds without the leader's answer",
        _WORKER,
        "if self.end is not None and self.end.kind != EndingKind.SHUTDOWN:",
        "if self.end is not None:",
        caught_by="act and silence",
    ),
    Mutant(
        "a body that another's leaving cut short raises nothing",
        _MEMBER,
        "self.end.kind == EndingKind.LEFT and not cut_short",
        "self.end.kind == EndingKind.LEFT",
        caught_by="finish or return",
    ),
    Mutant(
        "a stop that crosses `finished` is forgotten",
        _NOTICES,
        "return self._own_stop_reason\n",
        "pass\n",
        caught_by="finish and stop",
    ),
    Mutant(
        "a request to stop wakes nobody",
        _NOTICES,
        "stop.detail\n            member.effects.append(Wake())",
        "stop.detail",
        caught_by="finish and stop",
    ),
    # In the timing
    Mutant(
        "a silent peer gets three times the timeout",
        _LINK,
        "self._timeout = me.silence_timeout",
        "self._timeout = 3 * me.silence_timeout",
        caught_by="silence",
    ),
    Mutant(
        "beats are too rare for the peer's timeout",
        _LINK,
        "peer_timeout / beats",
        "peer_timeout * 1.1",
        caught_by="slow network",
    ),
    Mutant(
        "a ping counts as answered when it times out",
        _SEATING,
        " and holder.pings_answered >= claim.token",
        "",
        caught_by="assembly",
    ),
    Mutant(
        "teardown waits 5 s for a goodbye",
        "_wire/timers.py",
        "GOODBYE_SECONDS = 0.75",
        "GOODBYE_SECONDS = 5",
        caught_by="silence and act",
    ),
    Mutant(
        "a rank that was stalled writes before it has caught up",
        _LINK,
        "elif len(data) >= BULK_BYTES:",
        "elif False:",
        caught_by="bulk and stall",
    ),
    Mutant(
        "the goodbye ignores what the peer takes",
        _LINK,
        "if unsent <= self._unsent_before - PROGRESS_BYTES:",
        "if False:",
        caught_by="thin link",
    ),
    Mutant(
        "the goodbye ignores what the peer sends",
        _LINK,
        "self.goodbye.renew(now)",
        "pass",
        caught_by="thin link",
    ),
    Mutant(
        "progress prolongs a goodbye for ever",
        _LINK,
        "self._latest = start + longest",
        "self._latest = math.inf",
        caught_by="thinner link",
    ),
    Mutant(
        "a shutdown does not wait out a silence",
        _WORKER,
        "start = max(now, link.excused_until + timeout)",
        "pass",
        caught_by="silence and act",
    ),
    Mutant(
        "a leader that was stalled assembles without a ping",
        _LEADER,
        "if self.is_needed and",
        "if False and",
        caught_by="slow assembly",
    ),
    Mutant(
        "the leader sleeps through the end of a goodbye",
        _LINK,
        "self._effects.append(MoveDeadline(self.peer, self.deadline))",
        "pass",
        caught_by="silence and act",
    ),
    Mutant(
        "`hush` is ignored",
        _LINK,
        "now + seconds if seconds else None",
        "None",
        caught_by="silence and act",
    ),
    Mutant(
        "an excused peer's host is not watched",
        _LINK,
        "self.excused_until is not None and not has_much_to_read",
        "False",
        caught_by="silence and power cut",
    ),
    # In the channels
    Mutant(
        "credit is never given",
        _CHANNELS,
        "if taken < self._received.least_credit:",
        "if True:",
        caught_by="late reply",
    ),
    Mutant(
        "a sender never waits for credit",
        _CHANNELS,
        "return self._owed.get(account, 0) < self.allowance",
        "return True",
        caught_by="late reply",
    ),
    Mutant(
        "credit wakes nobody",
        _CHANNELS,
        "member.effects.append(Wake(message.channel))\n            return",
        "return",
        caught_by="late reply",
    ),
    Mutant(
        "a reply needs room on a channel",
        _CHANNELS,
        "self._sent.has_room((channel, rank)) for rank in to",
        'self._sent.has_room((channel or "a", rank)) for rank in to',
        caught_by="deaf asker",
    ),
    Mutant(
        "a late reply answers the next ask",
        _CHANNELS,
        "self._questions_asked += 1",
        "self._questions_asked = max(self._questions, default=0) + 1",
        caught_by="late reply",
    ),
    Mutant(
        "a result overtakes messages",
        _PACING,
        "if not self.waiting and not self._is_bulk(line):",
        "if len(line) <= BULK_BYTES:",
        caught_by="parts and return",
    ),
    Mutant(
        "`finished` overtakes messages",
        _PACING,
        "self.waiting = waiting\n",
        "pass\n",
        caught_by="messages and finish",
    ),
    Mutant(
        "a failure's verdict waits its turn",
        _PACING,
        "if message.kind == EndingKind.FINISHED:",
        "if isinstance(message, wire.End):",
        caught_by="messages and act",
    ),
    Mutant(
        "the last rank to leave drops its message",
        _PACING,
        "[each for each in waiting if each.needs_room]",
        "[]",
        caught_by="parts and return",
    ),
    Mutant(
        "messages follow a worker's last words",
        _PACING,
        "waiting, self.waiting = self.waiting, []\n        self._credits, self._closed = {}, True",
        "if isinstance(message, wire.Leave) and message.kind != EndingKind.LEFT:\n"
        "            return link.write(line, now)\n"
        "        waiting, self.waiting = self.waiting, []\n"
        "        self._credits, self._closed = {}, True",
        caught_by="flood and act",
    ),
    Mutant(
        "there is no window",
        _PACING,
        "if self._unread >= WINDOW_BYTES:",
        "if False:",
        caught_by="late reply",
    ),
    Mutant(
        "bulk goes to an excused peer",
        _PACING,
        " and link.excused_until is not None:",
        " and False:",
        caught_by="silence and bulk",
    ),
    # In the seating
    Mutant(
        "a survivor is seated like a newcomer",
        _PLAN,
        "_rank_in(last, join))",
        "None)",
        caught_by="survivor",
    ),
    Mutant(
        "a seat does not wait for its survivor",
        _PLAN,
        "if last is not None and not overdue:",
        "if False:",
        caught_by="survivor",
    ),
    Mutant(
        "a survivor of an earlier assembly keeps its rank",
        _PLAN,
        "if join.previous and join.previous.id == assembly else",
        "if join.previous else",
        caught_by="survivor",
    ),
    Mutant(
        "a spare's wish takes a seat that waits",
        _PLAN,
        "join.prefers if join.previous is None else None",
        "join.prefers",
        caught_by="survivor",
    ),
    Mutant(
        "the leader believes only its own `previous`",
        _PLAN,
        "(attempt, id == leaders, count, id)",
        "(id == leaders, attempt, count, id)",
        caught_by="stale leader",
    ),
    Mutant(
        "the seat of a rank that raised is free",
        _PLAN,
        "(EndingKind.RAISED, EndingKind.FINISHED,",
        "(EndingKind.FINISHED,",
        caught_by="notice",
    ),
    Mutant(
        "a leader never gives way",
        _PLAN,
        "_claim_to_lead(newcomer) > _claim_to_lead(leader)",
        "False",
        caught_by="stepping down",
    ),
    Mutant(
        "overdue seats are left out of the plan",
        _UNSEATED,
        "self.overdue = True\n        self.forget_plan()",
        "self.overdue = True",
        caught_by="survivor",
    ),
    Mutant(
        "a process that dials again is counted twice",
        _UNSEATED,
        "self.by_ticket[join.ticket] = link",
        "pass",
        caught_by="no ranks",
    ),
    Mutant(
        "a fixed rank that comes late is refused",
        _SEATING,
        "(is_late and wire.SEATS in join.features)",
        "False",
        caught_by="fixed and automatic",
    ),
    Mutant(
        "a spare's loss ends the replica",
        _LEADER,
        "        if self.assembled is not None and link.rank is not None:\n"
        "            self.end_replica(link.rank,",
        "        if self.assembled is not None:\n            self.end_replica(link.rank or 0,",
        caught_by="takeover",
    ),
    Mutant(
        "the verdict does not reach the spares",
        _LEADER,
        "for link in self.audience():\n            link.send_last",
        "for link in self.seats.values():\n            link.send_last",
        caught_by="spare and ending",
    ),
    Mutant(
        "notice is forgotten",
        "_services/dispatch.py",
        "leader.leaving.add(rank)",
        "pass",
        caught_by="notice",
    ),
    Mutant(
        "a `seat` that crosses `give_up` starts the body",
        _SEATLESS,
        "wire.Seat: Phase.GIVING_UP,",
        "wire.Seat: Phase.SEATED,",
        caught_by="no ranks",
    ),
    Mutant(
        "a spare dials again after a shutdown",
        _SEATLESS,
        "in (EndingKind.FINISHED, EndingKind.SHUTDOWN):",
        "== EndingKind.FINISHED:",
        caught_by="spare and ending",
    ),
    Mutant(
        "a spare forgets which seats are free",
        _SEATLESS,
        "self.previous = replace(self.previous, free=seats_freed_by(verdict))",
        "pass",
        caught_by="takeover",
    ),
    Mutant(
        "a spare without a leader has no deadline",
        _SEATLESS,
        "self.effects.append(MoveAssemblyDeadline(now + self._restart_timeout))",
        "pass",
        caught_by="takeover",
    ),
    Mutant(
        "a spare's deadline runs in the next assembly",
        _SEATLESS,
        "self._deadline_is_suspended = False\n            self.effects",
        "self._deadline_is_suspended = self._has_been_a_spare = False\n            self.effects",
        caught_by="takeover",
    ),
    # In the tasks, which the search does not run
    Mutant(
        "the deadline is not lifted at assembly",
        _BLOCK,
        "assembly.deadline = math.inf",
        "pass",
        caught_by="simulation",
    ),
    Mutant(
        "a send that is cancelled has sent",
        "_replica/channel.py",
        "session.perform()\n        await cancel_shielded_checkpoint()\n\n",
        "session.perform()\n        await trio.lowlevel.checkpoint()\n\n",
        caught_by="channels",
    ),
    Mutant(
        "a receive that is cancelled loses a message",
        "_replica/channel.py",
        "await cancel_shielded_checkpoint()\n        return Message(",
        "await trio.lowlevel.checkpoint()\n        return Message(",
        caught_by="channels",
    ),
    Mutant(
        "a worker's silence is never noticed",
        _BLOCK,
        "trio.move_on_at(link.deadline)",
        "trio.CancelScope(deadline=link.deadline + 60)",
        caught_by="simulation",
    ),
    Mutant(
        "a loss does not cancel the body",
        _BLOCK,
        "self.body_scope.cancel(reason)",
        "pass",
        caught_by="simulation",
    ),
    Mutant(
        "a task leaves its socket open",
        _BLOCK,
        "with closing(Transport(connection, block.nursery.start_soon, tls)) as transport, "
        "block.task():",
        "transport = Transport(connection, block.nursery.start_soon, tls)\n    with block.task():",
        caught_by="simulation",
    ),
    Mutant(
        "a cancelled rank stops beating and says nothing",
        _BLOCK,
        "scope = trio.CancelScope(shield=True)",
        "scope = trio.CancelScope()",
        caught_by="simulation",
    ),
    # In admission, which it does not run either
    Mutant(
        "the pause between dials grows without limit",
        _DIALLER,
        "min(pause * timers.PAUSE_GROWTH, timers.LONGEST_PAUSE_SECONDS)",
        "pause * timers.PAUSE_GROWTH",
        caught_by="admission",
    ),
    Mutant(
        "the oldest dial is cancelled",
        _DIALLER,
        "dials[1].cancel()",
        "dials[0].cancel()",
        caught_by="admission",
    ),
    Mutant(
        "the wait for a handshake does not grow",
        _DIALLER,
        "self._answer_seconds *= 2",
        "pass",
        caught_by="admission",
    ),
    Mutant(
        "a connection that has closed is seated",
        "_admission/reception.py",
        "if conversation.loss is not None:",
        "if False:",
        caught_by="admission",
    ),
    Mutant(
        "a slow proof gets no more time than a first line",
        "_admission/door.py",
        "max(HANDSHAKE_SECONDS, settings.me.silence_timeout)",
        "HANDSHAKE_SECONDS",
        caught_by="admission",
    ),
)
