"""Collectives: a call from every rank, then one answer for all.

Ranks make the same calls in the same order, and each has at most one under way. So calls need no
numbers. The leader collects one from each rank, which makes a turn, answers, and starts afresh.

The usual bug in a program with collectives is that ranks take different branches, and one waits
in `barrier` while another waits in `all_gather`. Matching calls by name would leave both waiting
for ever. Here any call fills its rank's place in the turn, so the turn always completes, and a
mismatch is an answer like any other: it tells every rank who called what. A result that is too
large fails in the same way, for everybody, so that the ranks stay in step.
"""

from .._util.text import clip, name_ranks
from .limits import MAX_DETAIL_CHARS, MAX_RESULT_BYTES
from .losses import ProtocolError
from .messages import NO_VALUE, Call, CallFailed, Result


class Turn:
    def __init__(self, nnodes: int) -> None:
        self.nnodes = nnodes
        self.calls: dict[int, Call] = {}
        self._size = 0

    @property
    def complete(self) -> bool:
        return len(self.calls) == self.nnodes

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

    def finishers(self) -> set[int]:
        return {rank for rank, call in self.calls.items() if call.op == "finish"}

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
