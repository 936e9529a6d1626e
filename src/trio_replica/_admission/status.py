"""Asking a leader something from outside: who is there, or a question for its program."""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

import trio

from .. import _errors
from .._config.secret import SecretArgument
from .._config.settings import Credentials, TlsContexts, observer_credentials
from .._net.tcp import network_towards
from .._net.transport import Transport
from .._util.address import Address, parse_address
from .._util.seconds import check_seconds
from .._util.text import clip, from_ranges
from .._util.unwinding import HeldError
from .._wire import messages as wire
from .._wire.limits import MAX_NAME_CHARS, MAX_REPORT_LINE
from .._wire.losses import PeerLost, ProtocolError, Refusal
from .handshake import Conversation, make_request


@dataclass(frozen=True, slots=True)
class RankStatus:
    """One seated rank, in a `Status`.

    Attributes:
        rank, host, pid: Which process this is.
        state: `waiting`, `running`, `excused` (inside `allow_silence`), `in barrier` and the like,
            or `finished`. After the verdict, it is the ending's kind for the rank that the verdict
            names. The others are `ended` if the replica is, and otherwise `stopping`.
        last_word: How many seconds ago the leader heard from it. The leader hears nobody after
            the verdict, so from then on this grows for healthy workers too.
    """

    rank: int
    host: str
    pid: int
    state: str
    last_word: float


@dataclass(frozen=True, slots=True)
class SpareStatus:
    """A process without a seat, in a `Status`.

    Attributes:
        host, pid: Which process this is.
        state: `spare`, or `waiting` while it may yet get a seat.
        last_word: How many seconds ago the leader heard from it.
    """

    host: str
    pid: int
    state: str
    last_word: float


@dataclass(frozen=True, slots=True)
class Status:
    """A replica as its leader sees it. `query_status` returns this.

    Attributes:
        name, nnodes: As the leader was given them.
        state: `assembling` or `running`. From the verdict until the leader's body has unwound, it
            is `restarting` if `run_replica` is going to re-form the replica, `stopping` if that
            depends on what its `stable_after` function will say, and otherwise `ended`.
        id, attempt: As in `Replica`. Before assembly, `id` is `None`.
        ranks: Those that are seated, in order.
        missing: The ranks for which nobody has come.
        spares: The processes that wait without a seat. The verdict sends them off to dial again.
    """

    name: str
    nnodes: int
    state: str
    id: str | None
    attempt: int
    ranks: tuple[RankStatus, ...]
    missing: tuple[int, ...]
    spares: tuple[SpareStatus, ...] = ()


async def query_status(
    addr: str,
    *,
    secret: str | bytes | Literal[False] | None = None,
    tls: TlsContexts | None = None,
    timeout: float = 5,
) -> Status:
    """Ask the leader at `addr` who is there, without joining.

    The leader is dialled once. Asking changes nothing, and neither does cancelling::

        status = await query_status("node0:29600")
        print("still missing:", status.missing)

    Args:
        addr: The leader, as `host:port`.
        secret: As for `open_replica`, except that the user's own file is never made.
        tls: A client's context, if the leader uses TLS.
        timeout: Seconds for the whole call.

    Raises:
        LeaderUnreachable: No leader answered in time.
        JoinRefused: The secret or the TLS settings are not the leader's.
    """
    report = await _fetch(parse_address(addr), wire.Query(wire.VERSION), secret, tls, timeout)
    return Status(
        report.name,
        report.nnodes,
        report.state,
        report.id,
        report.attempt,
        tuple(RankStatus(r.rank, r.host, r.pid, r.state, r.last_word) for r in report.ranks),
        from_ranges(report.missing),
        tuple(SpareStatus(s.host, s.pid, s.state, s.last_word) for s in report.spares),
    )


async def ask_leader(
    addr: str,
    question: str,
    *,
    secret: str | bytes | Literal[False] | None = None,
    tls: TlsContexts | None = None,
    timeout: float = 35,
) -> Any:
    """Put `question` to the leader at `addr`, and return what its `answer_questions` says.

    Answering costs the leader's program work. So a leader takes questions only if it has a secret
    or demands client certificates, and only 16 may wait, each for at most 30 seconds. If this call
    is cancelled, so is the handler that is working on it.

    Args:
        question: Text of up to 1,024 characters.
        addr, secret, tls, timeout: As for `query_status`.

    Raises:
        LeaderUnreachable, JoinRefused: As for `query_status`.
        ReplicaError: The leader was reached, but had no answer. The message says why.
    """
    leader = parse_address(addr)
    if not isinstance(question, str):
        raise TypeError(f"question must be a string, not {type(question).__name__}")
    if not question or clip(question, MAX_NAME_CHARS) != question:
        raise ValueError(f"question must be valid text of 1 to {MAX_NAME_CHARS} characters")
    query = wire.Query(wire.VERSION, str.__str__(question))
    response = (await _fetch(leader, query, secret, tls, timeout)).response
    if response is None or response.problem:
        raise _errors.no_answer(leader, question, response)
    return response.answer


async def _fetch(
    leader: Address,
    query: wire.Query,
    secret: SecretArgument,
    tls: TlsContexts | None,
    timeout: float,
) -> wire.Report:
    credentials = observer_credentials(leader, secret, tls)
    try:
        with trio.fail_after(check_seconds("timeout", timeout)):
            return await _ask(leader, query, credentials)
    except trio.TooSlowError:
        raise _errors.leader_unreachable(leader, f"no answer within {timeout:g} s") from None
    except Refusal as refusal:
        raise _errors.join_refused(leader, refusal.message, credentials.secret_advice) from None
    except (OSError, PeerLost) as error:
        raise _errors.leader_unreachable(leader, error, timed_out=False) from None


async def _ask(leader: Address, query: wire.Query, credentials: Credentials) -> wire.Report:
    name = leader.host_to_dial
    network = network_towards(name)
    held, answer = HeldError(), None
    async with trio.open_nursery() as nursery:
        with held.catch(), contextlib.closing(await network.dial(name, leader.port)) as socket:
            transport = Transport(socket, nursery.start_soon, credentials.client_tls, name)
            conversation = Conversation(transport, "dialler")
            conversation.lines.limit = MAX_REPORT_LINE
            answer = await make_request(conversation, query, credentials, network)
    held.raise_if(BaseException)
    if not isinstance(answer, wire.Report):
        raise ProtocolError("what answers there gave no report")
    return answer
