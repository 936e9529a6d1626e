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
from .._protocol import messages as wire
from .._protocol.codec import LineBuffer, decode_handshake, encode_lines
from .._protocol.handshake import DiallerHandshake
from .._protocol.limits import MAX_NAME_CHARS, MAX_REPORT_LINE
from .._protocol.losses import PeerLost, ProtocolError, Refusal
from .._util.address import Address, parse_address
from .._util.seconds import check_seconds
from .._util.text import clip, from_ranges
from .._util.unwinding import Outcome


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
class SpareStatus:
    """A process without a seat. `state` is `spare`, or `waiting` while it may yet get one."""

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
    spares: tuple[SpareStatus, ...] = ()


async def query_status(
    addr: str,
    *,
    secret: str | bytes | Literal[False] | None = None,
    tls: TlsContexts | None = None,
    timeout: float = 5,
) -> Status:
    """Ask the leader at `addr` who is there, without joining. It is dialled once.

    `secret` is as for `open_replica`, except that the user's own file is never made.
    Raises `LeaderUnreachable`, or `JoinRefused` for a wrong secret or TLS setting.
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

    Raises what `query_status` does, or a `ReplicaError` that says why there is no answer.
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
    outcome, answer = Outcome(), None
    async with trio.open_nursery() as nursery:
        with outcome.catch():
            handshake = DiallerHandshake(query, credentials.secret, network.random_hex)
            with contextlib.closing(await network.dial(name, leader.port)) as connection:
                transport = Transport(connection, nursery.start_soon, credentials.client_tls, name)
                answer = await _converse(transport, handshake)
    outcome.raise_if(BaseException)
    if not isinstance(answer, wire.Report):
        raise ProtocolError("what answers there gave no report")
    return answer


async def _converse(transport: Transport, handshake: DiallerHandshake) -> wire.Message:
    lines = LineBuffer(MAX_REPORT_LINE)
    transport.send(encode_lines([handshake.last_sent]))
    while True:
        await transport.connection.wait_readable()
        data, loss = transport.receive(check_for_eof=False)
        lines.feed(data or b"")
        while (line := lines.next_line()) is not None:
            message = decode_handshake(line, from_leader=True)
            if (reply := handshake.receive(message)) is None:
                return message
            transport.send(encode_lines([reply]))
        if loss is not None:
            raise loss
