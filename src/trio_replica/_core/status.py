"""Asking a leader who is there, and its answer."""

import contextlib
import math
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

import trio

from .._config.settings import Credentials, check_credentials, check_seconds
from .._net.tcp import current_network
from .._protocol import messages as wire
from .._protocol.codec import ProtocolError, Refusal
from .._protocol.leader import LeaderState, Peer, Phase
from .._protocol.limits import MAX_REPORT_LINE
from .._util.address import Address, parse_address
from .._util.text import from_ranges, to_ranges
from . import explain
from .handshake import dial, introduce
from .link import LinkLost
from .liveness import Lifeline
from .outcome import Outcome


@dataclass(frozen=True, slots=True)
class RankStatus:
    """One seated rank. `last_word` is how many seconds ago the leader heard from it.

    `state` is `waiting`, `running`, `excused` (inside `allow_silence`), `in barrier` and the
    like, `finished`, `ended`, or for the rank that ended the replica, the ending's kind.
    """

    rank: int
    host: str
    pid: int
    state: str
    last_word: float


@dataclass(frozen=True, slots=True)
class Status:
    """A replica as its leader sees it. `state` is `assembling`, `running` or `ended`."""

    name: str
    nnodes: int
    state: str
    id: str | None
    attempt: int
    ranks: tuple[RankStatus, ...]
    missing: tuple[int, ...]


async def query_status(
    addr: str,
    *,
    secret: str | bytes | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: float = 5,
) -> Status:
    """Ask the leader at `addr` who is there, without joining. It is dialled once.

    Raises `LeaderUnreachable`, or `JoinRefused` for a wrong secret or TLS setting.
    """
    leader = parse_address(addr)
    credentials = check_credentials(current_network(), secret, tls, is_leader=False)
    try:
        with trio.fail_after(check_seconds("timeout", timeout)):
            report = await _ask(leader, credentials)
    except trio.TooSlowError:
        raise explain.leader_unreachable(leader, f"no answer within {timeout:g} s") from None
    except Refusal as refusal:
        raise explain.join_refused(leader, refusal.message) from None
    except (OSError, LinkLost, ProtocolError) as error:
        raise explain.leader_unreachable(leader, error, timed_out=False) from None
    return Status(
        report.name,
        report.nnodes,
        report.state,
        report.id,
        report.attempt,
        tuple(RankStatus(r.rank, r.host, r.pid, r.state, r.last_word) for r in report.ranks),
        from_ranges(report.missing),
    )


async def _ask(leader: Address, credentials: Credentials) -> wire.Report:
    network, outcome, answer = current_network(), Outcome(), None
    async with trio.open_nursery() as nursery:
        with outcome.catch():
            link = await dial(network, leader, credentials, nursery.start_soon)
            with contextlib.closing(link):
                link.lines.limit = MAX_REPORT_LINE
                query = wire.Query(wire.VERSION)
                answer = await introduce(link, network, credentials.secret, query, math.inf)
    outcome.raise_if(BaseException)
    if not isinstance(answer, wire.Report):
        raise ProtocolError("what answers there gave no report")
    return answer


def report_on(state: LeaderState, lifelines: Mapping[Peer, Lifeline]) -> wire.Report:
    now = trio.current_time()
    ranks = []
    for rank, peer in sorted(state.seats.items()):
        join, lifeline = state.members[peer], lifelines.get(peer)
        doing = _doing(state, rank, excused=lifeline is not None and lifeline.excuses.peer_has_one)
        last_word = round(now - lifeline.last_heard, 3) if lifeline else 0.0
        ranks.append(wire.RankReport(rank, join.host, join.pid, doing, last_word))
    return wire.Report(
        wire.VERSION,
        state.me.name,
        state.me.nnodes,
        state.phase,
        state.assembled.id if state.assembled else None,
        (state.assembled or state.me).attempt,
        ranks,
        to_ranges(state.missing()),
    )


def _doing(state: LeaderState, rank: int, *, excused: bool) -> str:
    if state.phase is Phase.ASSEMBLING:
        return "waiting"
    if state.phase is Phase.ENDED:
        return state.verdict.kind if state.verdict and state.verdict.rank == rank else "ended"
    if call := state.turn.calls.get(rank):
        return "finished" if call.op == "finish" else f"in {call.op}"
    return "excused" if excused else "running"
