"""Collectives: a call from every rank, then one answer for all.

Ranks make the same calls in the same order, and each has at most one under way. So calls need no
numbers. The leader collects one from each rank, which makes a turn, answers, and starts afresh.

The usual bug in a program with collectives is that ranks take different branches, and one waits
in `barrier` while another waits in `all_gather`. Matching calls by name would leave both waiting
for ever. Here any call fills its rank's place in the turn, so the turn always completes, and a
mismatch is an answer like any other: it tells every rank who called what. A result that is too
large fails in the same way, for everybody, so that the ranks stay in step.
"""

from .._core.effects import Wake
from .._core.leader import Leader
from .._core.member import Member
from .._events import EndingKind
from .._util.text import clip, name_ranks
from .._wire.limits import MAX_DETAIL_CHARS, MAX_RESULT_BYTES
from .._wire.losses import ProtocolError
from .._wire.messages import NO_VALUE, Call, CallFailed, Leave, Result
from .pacing import send_to_leader, send_to_ranks


class Collectives:
    def __init__(self, nnodes: int) -> None:
        self.answer: Result | CallFailed | None = None  # To this rank's latest call.
        self.turn = Turn(nnodes)  # Only the leader fills this.
        self._awaits_answer = False

    def call(self, member: Member, call: Call, now: float) -> None:
        assert not self._awaits_answer
        self._awaits_answer, self.answer = True, None
        send_to_leader(member, call, now)

    def hear_call(self, leader: Leader, rank: int, call: Call, now: float) -> None:
        turn = self.turn
        turn.add(rank, call)
        if call.op == "finish":
            leader.done.add(rank)
        if len(turn.calls) < turn.nnodes:
            return
        self.turn = Turn(turn.nnodes)
        leader.done.clear()
        answer = turn.answer()
        if answer is None:
            leader.end_replica(rank, Leave(EndingKind.FINISHED), now)
        else:
            send_to_ranks(leader, [*leader.seats, 0], answer, now)

    def hear_answer(self, member: Member, answer: Result | CallFailed) -> None:
        if not self._awaits_answer:
            raise ProtocolError("an answer to no call")
        self._awaits_answer, self.answer = False, answer
        member.effects.append(Wake())


class Turn:
    def __init__(self, nnodes: int) -> None:
        self.nnodes = nnodes
        self.calls: dict[int, Call] = {}
        self._size = 0

    def add(self, rank: int, call: Call) -> None:
        if rank in self.calls:
            raise ProtocolError("a second call before the first was answered")
        if call.root >= self.nnodes:
            raise ProtocolError(f"a call with root {call.root}")
        wanted = call.op == "all_gather" or (call.op == "broadcast" and call.root == rank)
        if wanted:
            self._size += call.oversize or len(call.value)
        if call.value != NO_VALUE and (not wanted or self._size > MAX_RESULT_BYTES):
            call = Call(call.op, call.root)  # It will never be sent, so do not hoard it.
        self.calls[rank] = call

    def answer(self) -> Result | CallFailed | None:
        """What a complete turn comes to. `None` means that everybody has finished."""
        first = self.calls[0]
        if any(call.op != first.op or call.root != first.root for call in self.calls.values()):
            return CallFailed("mismatch", clip(self._who_called_what(), MAX_DETAIL_CHARS))
        brackets_and_commas = self.nnodes + 1 if first.op == "all_gather" else 0
        if (size := self._size + brackets_and_commas) > MAX_RESULT_BYTES:
            return CallFailed(
                "too_large",
                f"the result of {_spell(first)} would be {size} bytes, and the limit is "
                f"{MAX_RESULT_BYTES}",
            )
        match first.op:
            case "barrier":
                return Result()
            case "broadcast":
                value = self.calls[first.root].value
                return Result(None if value == NO_VALUE else value)
            case "all_gather":
                return Result([self.calls[rank].value for rank in range(self.nnodes)])
            case "finish":
                return None

    def _who_called_what(self) -> str:
        callers: dict[str, list[int]] = {}
        for rank in sorted(self.calls):
            callers.setdefault(_spell(self.calls[rank]), []).append(rank)
        return "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items())


def _spell(call: Call) -> str:
    return f"broadcast(root={call.root})" if call.op == "broadcast" else f"{call.op}()"
