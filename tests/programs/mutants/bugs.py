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


_LEADER, _MEMBER, _TURN = "_protocol/leader.py", "_protocol/member.py", "_protocol/collectives.py"
_LEADERS_END, _WORKER = "_protocol/leader_endpoint.py", "_protocol/worker_endpoint.py"
_LINK, _SILENCE = "_protocol/link.py", "_protocol/allowed_silence.py"
_CHANNELS, _PACING = "_protocol/channels.py", "_protocol/pacing.py"
_SEATING, _BENCH = "_protocol/seating.py", "_protocol/bench.py"

MUTANTS = (
    # In the decisions
    Mutant(
        "the leader assembles with a seat empty",
        _LEADER,
        "        if self.empty_seats:",
        "        if len(self.seats) > 1:\n            return True\n        if self.empty_seats:",
        caught_by="assembly",
    ),
    Mutant(
        "a claimant evicts a holder that answered",
        _LEADER,
        "if answered and self.is_seated(holder):",
        "if answered and self.assembled and self.is_seated(holder):",
        caught_by="assembly",
    ),
    Mutant(
        "the attempt is the leader's, not the highest",
        _LEADER,
        "max(join.attempt for join in joins)",
        "self.me.attempt",
        caught_by="second claimant",
    ),
    Mutant(
        "the verdict reaches only the leader",
        _LEADER,
        "Tell((*self.connected(), LOCAL), self.verdict)",
        "Tell((LOCAL,), self.verdict)",
        caught_by="assembly",
    ),
    Mutant(
        "a deadline that crosses `assembled` is ignored",
        _LEADER,
        'return self._end(EndingKind.CANCELLED, rank, "its deadline passed at assembly")',
        "return []",
        caught_by="assembly",
    ),
    Mutant(
        "a finisher that leaves is counted twice",
        _LEADER,
        "len(self.turn.finishers() | {rank})",
        "len(self.turn.finishers()) + 1",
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
        "self.end = end\n",
        "self.end = self.end or end\n",
        caught_by="finish or return",
    ),
    Mutant(
        "a shutdown succeeds without the leader's answer",
        _MEMBER,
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
        _MEMBER,
        "self.stop_reason = self._own_stop_reason",
        "pass",
        caught_by="finish and stop",
    ),
    Mutant(
        "a request to stop wakes nobody",
        _MEMBER,
        "self.stop_reason = message.detail\n                    return [Wake()]",
        "self.stop_reason = message.detail",
        caught_by="finish and stop",
    ),
    # In the timing
    Mutant(
        "a silent peer gets three times the timeout",
        "_protocol/liveness.py",
        "timeout = me.silence_timeout",
        "timeout = 3 * me.silence_timeout",
        caught_by="silence",
    ),
    Mutant(
        "beats are too rare for the peer's timeout",
        "_protocol/liveness.py",
        "peer_timeout / beats",
        "peer_timeout * 1.1",
        caught_by="slow secret",
    ),
    Mutant(
        "a ping counts as answered when it times out",
        _LEADERS_END,
        "ping.peer in self._links and self._links[ping.peer].has_answered(ping.token)",
        "ping.peer in self.links",
        caught_by="assembly",
    ),
    Mutant(
        "teardown waits 5 s for a goodbye",
        "_protocol/timers.py",
        "GOODBYE_SECONDS = 0.75",
        "GOODBYE_SECONDS = 5",
        caught_by="silence and act",
    ),
    Mutant(
        "the pause between dials grows without limit",
        "_protocol/timers.py",
        "LONGEST_PAUSE_SECONDS = 0.25",
        "LONGEST_PAUSE_SECONDS = 1e9",
        caught_by="late leader",
    ),
    Mutant(
        "a rank that was stalled writes before it has caught up",
        _LINK,
        "if nbytes >= BULK_BYTES:",
        "if False:",
        caught_by="bulk and stall",
    ),
    Mutant(
        "the goodbye ignores what the peer takes",
        _LINK,
        "if unsent <= self._unsent - _PROGRESS_BYTES:",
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
        "start = max(now, excused_until + self.me.silence_timeout)",
        "pass",
        caught_by="silence and act",
    ),
    Mutant(
        "the oldest dial is cancelled",
        _WORKER,
        "self._dials.pop(1)",
        "self._dials.pop(0)",
        caught_by="slow dial",
    ),
    Mutant(
        "the wait for a handshake does not grow",
        _WORKER,
        "self._answer_seconds *= 2",
        "pass",
        caught_by="overloaded leader",
    ),
    Mutant(
        "a connection that has closed is seated",
        _LEADER,
        "if peer_closed:",
        "if False:",
        caught_by="overloaded leader",
    ),
    Mutant(
        "a leader that was stalled assembles without a ping",
        "_protocol/headcount.py",
        "if self.leader_was_stalled and",
        "if False and",
        caught_by="slow assembly",
    ),
    Mutant(
        "a slow proof gets no more time than a first line",
        _LEADERS_END,
        "max(HANDSHAKE_SECONDS, self.me.silence_timeout)",
        "HANDSHAKE_SECONDS",
        caught_by="slow secret",
    ),
    Mutant(
        "the leader sleeps through the end of a goodbye",
        _LEADERS_END,
        "self._contests.pop(link.peer, None)\n        self._schedule(link.deadline)",
        "self._contests.pop(link.peer, None)",
        caught_by="silence and act",
    ),
    Mutant(
        "`hush` is ignored",
        _SILENCE,
        "now + hush.seconds if hush.seconds else None",
        "None",
        caught_by="silence and act",
    ),
    Mutant(
        "an excused peer's host is not watched",
        "_protocol/liveness.py",
        "return self.silence.peer_is_excused and not self.pacer.bulk_may_be_unread",
        "return False",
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
        "return [Wake(message.channel)]\n",
        "return []\n",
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
        "case wire.End(EndingKind.FINISHED):",
        'case wire.End("never"):',
        caught_by="messages and finish",
    ),
    Mutant(
        "a failure's verdict waits its turn",
        _LINK,
        "        ends_well = ",
        # The pacer takes it for `finished`. The line that it writes is still the real verdict.
        "        if type(message) is wire.End:\n"
        '            message = wire.End("finished", 0, "", 0)\n'
        "        ends_well = ",
        caught_by="messages and act",
    ),
    Mutant(
        "the last rank to leave drops its message",
        _PACING,
        "[*posts, _Waiting(line, needs_room=True)]",
        "[_Waiting(line, needs_room=True)]",
        caught_by="parts and return",
    ),
    Mutant(
        "messages follow a worker's last words",
        _PACING,
        "self._close([])\n                return [line]",
        "return [line]",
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
        " and self._silence.peer_is_excused:",
        " and False:",
        caught_by="silence and bulk",
    ),
    # In the seating
    Mutant(
        "a survivor is seated like a newcomer",
        _SEATING,
        "_rank_in(last, join))",
        "None)",
        caught_by="survivor",
    ),
    Mutant(
        "a seat does not wait for its survivor",
        _SEATING,
        "if last is not None and not overdue:",
        "if False:",
        caught_by="survivor",
    ),
    Mutant(
        "a survivor of an earlier assembly keeps its rank",
        _SEATING,
        "if join.previous and join.previous.id == assembly else",
        "if join.previous else",
        caught_by="survivor",
    ),
    Mutant(
        "a spare's wish takes a seat that waits",
        _SEATING,
        "join.prefers if join.previous is None else None",
        "join.prefers",
        caught_by="survivor",
    ),
    Mutant(
        "the leader believes only its own `previous`",
        _SEATING,
        "(attempt, id == leaders, count, id)",
        "(id == leaders, attempt, count, id)",
        caught_by="stale leader",
    ),
    Mutant(
        "the seat of a rank that raised is free",
        _SEATING,
        "(EndingKind.RAISED, EndingKind.FINISHED,",
        "(EndingKind.FINISHED,",
        caught_by="notice",
    ),
    Mutant(
        "a leader never gives way",
        _SEATING,
        "_claim_to_lead(newcomer) > _claim_to_lead(leader)",
        "False",
        caught_by="stepping down",
    ),
    Mutant(
        "overdue seats are left out of the plan",
        _BENCH,
        "self.overdue = True\n        self.forget_plan()",
        "self.overdue = True",
        caught_by="survivor",
    ),
    Mutant(
        "a process that dials again is counted twice",
        _BENCH,
        "self._by_ticket[join.ticket] = peer",
        "pass",
        caught_by="no ranks",
    ),
    Mutant(
        "a fixed rank that comes late is refused",
        _LEADER,
        "(is_late and wire.SEATS in join.features)",
        "False",
        caught_by="fixed and automatic",
    ),
    Mutant(
        "a spare's loss ends the replica",
        _LEADER,
        "        if peer in self.bench.joins:\n",
        "        if peer in self.bench.joins and self.assembled:\n"
        "            return self._end(reason, 0, detail)\n"
        "        if peer in self.bench.joins:\n",
        caught_by="takeover",
    ),
    Mutant(
        "the verdict does not reach the spares",
        _LEADER,
        "Tell((*self.connected(), LOCAL), self.verdict)",
        "self._tell_all(self.verdict)",
        caught_by="spare and ending",
    ),
    Mutant(
        "notice is forgotten",
        _LEADER,
        "self._leaving.add(rank)",
        "pass",
        caught_by="notice",
    ),
    Mutant(
        "a `seat` that crosses `give_up` starts the body",
        _MEMBER,
        "wire.Seat: MemberPhase.GIVING_UP,",
        "wire.Seat: MemberPhase.SEATED,",
        caught_by="no ranks",
    ),
    Mutant(
        "a spare dials again after a shutdown",
        _MEMBER,
        "in (EndingKind.FINISHED, EndingKind.SHUTDOWN):",
        "== EndingKind.FINISHED:",
        caught_by="spare and ending",
    ),
    Mutant(
        "a spare forgets which seats are free",
        _MEMBER,
        "self.previous = replace(self.previous, free=seats_freed_by(verdict))",
        "pass",
        caught_by="takeover",
    ),
    Mutant(
        "a spare without a leader has no deadline",
        _WORKER,
        "self._restart_deadline() + self._remind(now)",
        "self._remind(now)",
        caught_by="takeover",
    ),
    Mutant(
        "a spare's deadline runs in the next assembly",
        _WORKER,
        "self._has_been_a_spare |= ",
        "self._has_been_a_spare = ",
        caught_by="takeover",
    ),
    # In the tasks, which the search does not run
    Mutant(
        "the deadline is not lifted at assembly",
        "_core/block.py",
        "assembly.deadline = math.inf",
        "pass",
        caught_by="simulation",
    ),
    Mutant(
        "a send that is cancelled has sent",
        "_core/outbox.py",
        "await trio.lowlevel.cancel_shielded_checkpoint()",
        "await trio.lowlevel.checkpoint()",
        caught_by="channels",
    ),
    Mutant(
        "a receive that is cancelled loses a message",
        "_core/channel.py",
        "await cancel_shielded_checkpoint()\n        return Message(",
        "await trio.lowlevel.checkpoint()\n        return Message(",
        caught_by="channels",
    ),
)
