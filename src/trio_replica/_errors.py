"""The errors that come out of a replica, and their wording: what happened, and what to try."""

import errno
import re
import socket
from collections.abc import Iterable
from typing import Any

import trio

from ._events import EndingKind, LossReason, RefusalReason
from ._protocol import messages as wire
from ._util.address import Address, quoted
from ._util.text import from_ranges, name_process, name_ranks, printable


class ReplicaError(Exception):
    """The base of this library's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__(*args), which lacks the subclasses' keywords.
        return _without_init, (type(self), self.args), self.__dict__


def _without_init(kind: type[ReplicaError], args: tuple[object, ...]) -> ReplicaError:
    return kind.__new__(kind, *args)


class AssemblyTimeout(ReplicaError, trio.TooSlowError):
    """The deadline passed before everybody was there. `missing` is who was not, sorted."""

    def __init__(self, message: str, *, missing: tuple[int, ...]) -> None:
        super().__init__(message)
        self.missing = missing


class LeaderUnreachable(AssemblyTimeout):
    """The deadline passed without a leader to talk to."""

    def __init__(self, message: str) -> None:
        super().__init__(message, missing=(0,))


class BindError(ReplicaError):
    """The leader could not listen."""


class JoinRefused(ReplicaError):
    """This worker does not belong with that leader, and trying again would not help."""

    def __init__(self, message: str, *, reason: RefusalReason) -> None:
        super().__init__(message)
        self.reason = reason


class NotNeeded(ReplicaError):
    """This process was a spare, and the replica has finished or shut down without it."""


class RankLost(ReplicaError):
    """A rank was lost after assembly, which ended the replica.

    The message is escaped for display. `detail` and `data` are as that rank sent them.
    `leaving` has the ranks that had called `give_notice()`.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int,
        reason: LossReason,
        detail: str = "",
        data: Any = None,
        host: str = "",
        pid: int = 0,
        leaving: tuple[int, ...] = (),
        final: bool = False,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.reason = reason
        self.detail = detail
        self.data = data
        self.host = host
        self.pid = pid
        self.leaving = leaving
        self.final = final


class CollectiveMismatch(ReplicaError):
    """Ranks called different collectives at the same turn."""


_LOSSES = {
    LossReason.DISCONNECTED: (
        "disconnected",
        "Its process was probably killed: see its log, and its host's for an out-of-memory kill.",
    ),
    LossReason.SILENT: (
        "went silent",
        "It is frozen or cut off, or it blocked its event loop. Run blocking work in a thread or "
        "inside allow_silence(), or raise silence_timeout.",
    ),
    LossReason.CANCELLED: ("was cancelled", "To end a replica on purpose, call shutdown()."),
    LossReason.LEFT: (
        "left",
        "Call finish() on every rank to wait for each other, or shutdown() to end them all on "
        "purpose.",
    ),
    LossReason.PROTOCOL: ("broke the protocol", "Check that all ranks run compatible releases."),
}
# On the wire, an exception and `fail()` are one kind. An exception's detail starts with its class.
_AN_EXCEPTION = re.compile(r"_*[A-Z]\w*[a-z]\w*(: |$| \(and \d+ more\)$)")

_REFUSALS = {
    RefusalReason.VERSION: "Install compatible releases on all nodes.",
    RefusalReason.TLS: "Check the TLS settings and certificates of both sides.",
    RefusalReason.NAME: (
        "If these are two jobs, give each a port of its own. If they are one, give every rank "
        "the same name."
    ),
    RefusalReason.NNODES: "Give every rank the same nnodes, which counts the leader.",
    RefusalReason.RANK: "Number the workers from 1 to nnodes - 1.",
    RefusalReason.CONFIG: "Start every rank with the same settings.",
    RefusalReason.DUPLICATE: "Give each node a rank of its own, or stop the leftover process.",
    RefusalReason.PROTOCOL: "Check that all ranks run compatible releases.",
    RefusalReason.STOPPED: "To run the job again, start it afresh on every node.",
    RefusalReason.OTHER: "See the leader's log.",
}

_BIND_FAILURES = {
    errno.EADDRINUSE: "Stop the process that holds the port, or choose another port.",
    errno.EADDRNOTAVAIL: (
        "This machine does not own that address. If it is forwarded here, give `bind` a local "
        "one, such as ':{port}'; otherwise check that this node is meant to be rank 0."
    ),
    errno.EACCES: "Choose a port above 1023.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


def _sentence(start: str, detail: str) -> str:
    """`detail` may come from a peer, so it may be empty or have a full stop of its own."""
    text = f"{start}: {detail}" if detail else start
    return text if text.endswith((".", "!", "?")) else f"{text}."


def rank_lost(end: wire.End) -> RankLost:
    reason = LossReason(end.kind)
    detail = printable(end.detail).strip()
    if reason is not LossReason.RAISED:
        verb, advice = _LOSSES[reason]
        what = f"{_sentence(verb, detail)} {advice}"
    elif _AN_EXCEPTION.match(detail):
        what = f"raised {detail}"
    else:
        what = f"failed: {detail}" if detail else "failed, without saying why. See its log."
    return RankLost(
        f"{name_process(end.rank, end.host, end.pid)} {what}",
        rank=end.rank,
        reason=reason,
        detail=end.detail,
        data=end.data,
        host=end.host,
        pid=end.pid,
        leaving=from_ranges(end.leaving),
        final=end.final,
    )


def not_needed(end: wire.End) -> NotNeeded:
    how = "finished" if end.kind == EndingKind.FINISHED else "was shut down"
    start = f"this process was a spare, and was not needed. The replica {how}"
    return NotNeeded(_sentence(start, printable(end.detail).strip()))


def join_refused(leader: Address, refused: wire.Refused, secret_advice: str) -> JoinRefused:
    advice = _REFUSALS | {RefusalReason.SECRET: secret_advice}
    reason = RefusalReason(refused.reason) if refused.reason in advice else RefusalReason.OTHER
    what = _sentence(f"refused at {leader}", printable(refused.detail).strip())
    return JoinRefused(f"{what} {advice[reason]}", reason=reason)


def assembly_timeout(nnodes: int, roll: wire.TimedOut | None) -> AssemblyTimeout:
    if roll is None or not roll.missing:
        return AssemblyTimeout(
            "every worker joined, but only as the deadline passed. Raise the timeout.", missing=()
        )
    missing = from_ranges(roll.missing)
    notes = "".join(f"\n  {printable(note)}" for note in roll.notes)
    return AssemblyTimeout(
        f"only {nnodes - 1 - len(missing)} of {nnodes - 1} workers joined before the deadline; "
        f"missing {name_ranks(missing)}. Check that they were started and can reach the leader, "
        f"or raise the timeout.{notes}",
        missing=missing,
    )


def leader_unreachable(
    leader: Address, cause: str | Exception, *, timed_out: bool = True, automatic: bool = False
) -> LeaderUnreachable:
    advice = "Check that rank 0 is running and that this address reaches it"
    advice += ", or raise the timeout." if timed_out else "."
    if automatic:
        advice += (
            " A process without a rank leads only if this address resolves to its own host and, "
            "with TLS, if it has a server's certificate. If the address is forwarded, give one "
            "node rank 0."
        )
    if isinstance(cause, socket.gaierror) or ".svc" in leader.host:
        advice += (
            " In Kubernetes, a pod's name resolves only once the pod is ready, unless its "
            "headless Service sets publishNotReadyAddresses: true."
        )
    what = _sentence(f"could not reach the leader at {leader}", printable(str(cause)).strip())
    return LeaderUnreachable(f"{what} {advice}")


def no_answer(leader: Address, question: str, response: wire.Response | None) -> ReplicaError:
    why = "its release of trio-replica takes no questions. Install 0.2.0 or later there"
    if response is not None:
        why = printable(response.problem).removesuffix(".")
    return ReplicaError(f"the leader at {leader} did not answer {quoted(question)}: {why}.")


def earlier_release(ranks: Iterable[int], feature: str) -> ReplicaError:
    return ReplicaError(
        f"the release of trio-replica on {name_ranks(ranks)} has no {feature}. "
        "Install 0.2.0 or later there."
    )


def bind_error(address: Address, cause: OSError) -> BindError:
    advice = _BIND_FAILURES.get(cause.errno or 0, "Check `addr` and `bind`.")
    return BindError(
        f"binding the rendezvous address {address} failed: {cause.strerror or cause}. "
        + advice.format(port=address.port)
    )
