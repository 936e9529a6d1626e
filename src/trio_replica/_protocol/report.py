"""The leader's answer to an observer, who asks who is there and takes no seat.

When a launch hangs, the first question is who is missing or who is waiting for whom. Only the
leader knows, so anyone who could have joined may ask it. A report changes nothing.
"""

from collections.abc import Mapping

from .._util.text import to_ranges
from . import messages as wire
from .effects import Peer
from .leader import LeaderPhase, LeaderState
from .link import Link


def report_on(
    state: LeaderState, links: Mapping[Peer, Link], response: wire.Response | None, now: float
) -> wire.Report:
    ranks = []
    for rank, peer in sorted(state.seats.items()):
        join, liveness = state.claims[peer], links[peer].liveness if peer in links else None
        excused = liveness is not None and liveness.silence.peer_is_excused
        doing = _doing(state, rank, excused=excused)
        ranks.append(
            wire.RankReport(rank, join.host, join.pid, doing, _last_word(links, peer, now))
        )
    waits_as = "waiting" if state.assembled is None else "spare"
    spares = [
        wire.SpareReport(join.host, join.pid, waits_as, _last_word(links, peer, now))
        for peer, join in state.bench.joins.items()
        if state.phase is not LeaderPhase.ENDED
    ]
    return wire.Report(
        wire.VERSION,
        state.me.name,
        state.me.nnodes,
        state.phase,
        state.assembled.id if state.assembled else None,
        (state.assembled or state.me).attempt,
        ranks,
        to_ranges(state.missing()),
        spares,
        response,
    )


def _last_word(links: Mapping[Peer, Link], peer: Peer, now: float) -> float:
    liveness = links[peer].liveness if peer in links else None
    return round(now - liveness.last_heard, 3) if liveness else 0.0


def _doing(state: LeaderState, rank: int, *, excused: bool) -> str:
    if state.phase is LeaderPhase.ASSEMBLING:
        return "waiting"
    if state.phase is LeaderPhase.ENDED:
        return state.verdict.kind if state.verdict and state.verdict.rank == rank else "ended"
    if call := state.turn.calls.get(rank):
        return "finished" if call.op == "finish" else f"in {call.op}"
    return "excused" if excused else "running"
